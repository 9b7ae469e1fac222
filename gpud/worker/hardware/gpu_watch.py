"""Keeps recent readings of the GPUs, so that nothing else ever waits for their driver."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Collection

import pynvml

from gpud.errors import describe
from gpud.loop import Loop

log = logging.getLogger(__name__)

READ_SECONDS = 5.0
STALE_SECONDS = 3 * READ_SECONDS

Reading = dict[str, float]

_QUESTIONS: dict[str, Callable[[object], float]] = {
    "memory_total_bytes": lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).total,
    "memory_used_bytes": lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).used,
    "utilization_ratio": lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
    "temperature_celsius": lambda gpu: pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU),
    "power_watts": lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
}


def read_gpu(uuid: str) -> Reading:
    """Leaves out what this kind of GPU cannot tell."""
    _start_nvml()
    gpu, reading = pynvml.nvmlDeviceGetHandleByUUID(uuid), {}
    for name, ask in _QUESTIONS.items():
        with contextlib.suppress(pynvml.NVMLError_NotSupported, pynvml.NVMLError_NoPermission):
            reading[name] = ask(gpu)
    return reading


@functools.cache
def _start_nvml() -> None:
    pynvml.nvmlInit()


class GpuWatch:
    """A sick driver can hang in a call that nothing interrupts. The loop only starts threads, and so never stalls."""

    def __init__(
        self,
        uuids: Collection[str],
        read: Callable[[str], Reading] = read_gpu,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.loop = Loop("gpu-watch", self.ask, READ_SECONDS)
        self._uuids, self._read, self._clock = uuids, read, clock
        self._readers: dict[str, threading.Thread] = {}
        self._readings: dict[str, tuple[Reading, float]] = {}
        self._failures: dict[str, str] = {}

    def reading(self, uuid: str) -> Reading | None:
        """None if the GPU has not answered of late."""
        reading, taken_at = self._readings.get(uuid, (None, 0.0))
        return reading if self._clock() - taken_at <= STALE_SECONDS else None

    def ask(self) -> None:
        for uuid in self._uuids:
            if uuid not in self._readers or not self._readers[uuid].is_alive():
                self._readers[uuid] = threading.Thread(target=self._take, args=[uuid], name="gpu-read", daemon=True)
                self._readers[uuid].start()

    def _take(self, uuid: str) -> None:
        try:
            self._readings[uuid] = self._read(uuid), self._clock()
            self._failures.pop(uuid, None)
        except Exception as error:
            self._readings.pop(uuid, None)
            if describe(error) != self._failures.get(uuid):
                log.warning("cannot read %s: %s", uuid, describe(error))
            self._failures[uuid] = describe(error)
