"""Tells a read of weights that hangs from one that is merely slow.

A read may be one system call or one native copy, which reports nothing until it ends. But its thread uses the CPU each
time that bytes arrive, from a disk or from the controller, and a thread that hangs uses none.
"""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

HANG_SECONDS = 60.0
_LONGEST_TURN = 2.0


@dataclass(eq=False)
class _Read:
    model: int
    device: str
    cpu_clock: int
    used: int | None = None
    still: float = 0.0


class ReadWatch:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.hung = Counter[tuple[int, str]]()
        """How many reads hang, by model and device. Replaced, never changed."""
        self._clock, self._looked_at = clock, clock()
        self._lock = threading.Lock()
        self._reads: set[_Read] = set()

    @contextlib.contextmanager
    def reading(self, model: int, device: str) -> Iterator[None]:
        read = _Read(model, device, time.pthread_getcpuclockid(threading.get_ident()))
        with self._lock:
            self._reads.add(read)
        try:
            yield
        finally:
            with self._lock:
                self._reads.remove(read)

    def look(self) -> None:
        """To be called about once a second."""
        now = self._clock()
        turn, self._looked_at = min(now - self._looked_at, _LONGEST_TURN), now  # this process may have been paused
        with self._lock:  # which keeps those threads, and so their clocks, alive
            used = {read: time.clock_gettime_ns(read.cpu_clock) for read in self._reads}
        moving = {read for read in used if read.used not in (None, used[read])}
        for read in used:
            # Reads queue for transfers and for staging buffers, so none begins to hang while another one moves.
            queued = moving and read.still < HANG_SECONDS
            read.used, read.still = used[read], 0.0 if read in moving or queued else read.still + turn
        self.hung = Counter((read.model, read.device) for read in used if read.still >= HANG_SECONDS)
