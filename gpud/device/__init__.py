"""cpu and cuda behind one small interface, with their kernels."""

import functools
import threading

from gpud.device.interface import CpuOptions, Device
from gpud.errors import GpudError

_opening = threading.Lock()


def open_device(name: str, cpu: CpuOptions) -> Device:
    """The process's one handle on `cpu` or `cuda:N`. Numba, CuPy and Triton are imported here, on first use."""
    with _opening:
        return _open(name, cpu)


@functools.cache
def _open(name: str, cpu: CpuOptions) -> Device:
    if name == "cpu":
        from gpud.device.cpu.device import CpuDevice

        return CpuDevice(cpu)
    try:
        from gpud.device.cuda.driver import CupyDriver
        from gpud.device.cuda.proof import ProvenDevice
    except ImportError as error:
        raise GpudError(f"{name} needs gpud's `cuda12` or `cuda13` extra: {error}") from None
    return ProvenDevice(name, CupyDriver(int(name.removeprefix("cuda:"))))
