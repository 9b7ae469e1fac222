"""gpud's real GPU driver, over a CuPy whose every call returns at once. What is left is the host's own work."""

import functools
import itertools
import runpy
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np

from gpud.device.cuda import libcuda, staging
from gpud.device.cuda.launch import parameter_codes


def _nothing(*_, **__):
    return 0


class _Pinned(np.ndarray):
    ptr = 0


@functools.cache
def _pinned(size):
    """Small whole numbers, which pass for experts' ids."""
    return (np.arange(-(-size // 4), dtype=np.int32) % 8).view(_Pinned)


class Stream:
    """Notes its graphs' launches, and the events on it, in `log` if that is a list."""

    ptr, log = 0, None
    synchronize = begin_capture = _nothing

    def __init__(self, non_blocking):
        pass

    def end_capture(self):
        return SimpleNamespace(launch=lambda stream: stream.note("graph"))

    def note(self, what):
        if self.log is not None:
            self.log.append(what)


class Event:
    ptr = 0

    def __init__(self, disable_timing):
        self._stream = None

    def record(self, stream):
        self._stream = stream
        stream.note("event")

    def synchronize(self):
        self._stream.note("wait")


def idle_driver():
    addresses, error = itertools.count(2**20, 2**20), type("CudaError", (Exception,), {})
    facts = {"major": 9, "minor": 0, "sharedMemPerBlockOptin": 232448, "multiProcessorCount": 132}
    runtime = SimpleNamespace(
        **dict.fromkeys(("setDevice", "driverGetVersion", "memcpyAsync", "freeAsync"), _nothing),
        **dict.fromkeys(("memcpyHostToDevice", "memcpyDeviceToHost", "streamCaptureModeRelaxed"), 0),
        getDeviceProperties=lambda index: facts,
        mallocAsync=lambda size, stream: next(addresses),
        CUDARuntimeError=error,
    )
    cuda = SimpleNamespace(
        runtime=runtime,
        driver=SimpleNamespace(CUDADriverError=error),
        Stream=Stream,
        Event=Event,
        Device=mock.MagicMock(),
        MemoryPool=lambda: SimpleNamespace(malloc=lambda size: SimpleNamespace(ptr=next(addresses))),
        alloc_pinned_memory=_pinned,
    )
    with (
        mock.patch.dict(sys.modules, {"cupy": SimpleNamespace(cuda=cuda), "cupy.cuda": cuda}),
        mock.patch.object(libcuda, "LibCuda"),
        mock.patch.object(staging, "Lanes"),
    ):
        driver = runpy.run_module("gpud.device.cuda.driver")["CupyDriver"](0)
    library = SimpleNamespace(launch=_nothing)
    driver._load = lambda _, arguments: (
        libcuda.DriverLauncher(library, 0, 32, 0, parameter_codes(arguments), True),
        None,
    )
    driver.read_files = lambda weights: [(next(addresses), None) for _ in weights]
    driver.pinned = lambda size: _pinned(size).view(np.uint8, np.ndarray)[:size].copy()
    return driver
