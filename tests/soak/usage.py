"""Whether memory, threads and descriptors stay flat."""

import contextlib
from typing import NamedTuple

import numpy as np
import psutil


class Usage(NamedTuple):
    mebibytes: float
    threads: float
    descriptors: float


SLACK = Usage(8, 8, 16)
"""For the pools of threads and of connections, which fill on demand."""
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**17)}
"""Has glibc give large blocks back at once. Otherwise each thread's arena keeps some, up to 25 MiB in all."""
OPENING_SAMPLES = 20


class Gauges:
    def __init__(self, daemons):
        self._daemons = daemons
        self.lives = {}
        """The samples of each process, by its daemon's name and its id."""

    def sample(self):
        for daemon in self._daemons:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(daemon.process.pid)
                usage = Usage(process.memory_info().rss / 2**20, process.num_threads(), process.num_fds())
                if usage.mebibytes:
                    self.lives.setdefault((daemon.name, process.pid), []).append(usage)


def usual(first_lives, kind):
    """What daemons of a kind take once the load has begun. One that leads only late has no such past of its own."""
    return np.max([sample for name in kind for sample in first_lives[name][:OPENING_SAMPLES]], 0)


def trend(samples):
    """The peak of the first half, and the floor of the last quarter. Noise lifts a peak; only a leak lifts a floor."""
    early, late = samples[: len(samples) // 2 + 1], samples[len(samples) * 3 // 4 :]
    return Usage(*np.max(early, 0).round(1).tolist()), Usage(*np.min(late, 0).round(1).tolist())


def growth(samples, usual):
    """What has grown. `usual` is what such a process took at the start, since this one may have begun idle."""
    limits = np.maximum((pair := trend(samples))[0], usual) + SLACK
    return [name for name, late, limit in zip(Usage._fields, pair[1], limits, strict=True) if late > limit]
