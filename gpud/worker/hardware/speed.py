"""Measures the host's speed within a second. NumPy stands in for the kernels, which take long to compile."""

import os
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from gpud.protocol.speeds import Cores, DeviceSpeed

MIB = 2**20
READS = 0.87
"""What the kernels reach, over NumPy's best."""
INTEGERS, INTEGERS_WITH_BYTE_DOTS = 2.8, 4.7
"""Their rate with quantised weights over NumPy's with floats, on processors without and with a dot product of bytes."""
_BYTE_DOTS = {"avx512_vnni", "avx_vnni", "asimddp"}
_SECONDS, _SIDE, _CHUNK = 0.015, 384, 4 * MIB
_BURSTS, _PAUSE = 5, 0.1
"""The best burst counts. Other machines on the same hardware can take half of the memory's rate for a while."""


def own_cores(boot_id: Path = Path("/proc/sys/kernel/random/boot_id")) -> Cores:
    return Cores(boot_id.read_text().strip(), frozenset(os.sched_getaffinity(0)))


def measure_cpu(threads: int, cpuinfo: Path = Path("/proc/cpuinfo")) -> DeviceSpeed:
    """All threads work at once. Each goes by its own CPU clock, so that other work on the machine counts for little."""
    size = min(80 * MIB + 16 * MIB * threads, 512 * MIB)  # more than the caches hold
    memory = np.empty((size // _CHUNK, _CHUNK // 8), np.int64)
    square = np.ones((_SIDE, _SIDE), np.float32)

    def read(start: int, turn: int) -> int:
        memory[(start + turn) % len(memory)].max()
        return _CHUNK

    def multiply(_turn: int) -> int:
        square @ square
        return 2 * _SIDE**3

    with ThreadPoolExecutor(threads, "speed") as pool:
        list(pool.map(lambda chunk: chunk.fill(1), memory))
        reads = floats = 0.0
        for burst in range(_BURSTS):
            time.sleep(random.uniform(0, 2 * _PAUSE) if burst else 0)  # all workers are asked at the same moment
            readers = [partial(read, n * len(memory) // threads) for n in range(threads)]
            reads = max(reads, sum(pool.map(_rate, readers)))
            floats = max(floats, sum(pool.map(_rate, [multiply] * threads)))
    integers = INTEGERS_WITH_BYTE_DOTS if _BYTE_DOTS & set(cpuinfo.read_text().split()) else INTEGERS
    return DeviceSpeed(READS * reads, floats, integers * floats)


def _rate(work: Callable[[int], int]) -> float:
    """The amount that `work` says it did, in a second: the median of its turns."""
    rates: list[float] = []
    spent = 0.0
    while spent < _SECONDS:
        began = time.thread_time()
        amount = work(len(rates))
        seconds = max(time.thread_time() - began, 1e-5)
        rates.append(amount / seconds)
        spent += seconds
    return float(np.median(rates))
