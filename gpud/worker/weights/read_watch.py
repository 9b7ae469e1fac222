"""Tells a read of weights that hangs from one that is merely slow.

A read may be one system call or one native copy, which reports nothing until it ends. But its thread uses the CPU each
time that bytes arrive, from a disk or from the controller, and a thread that hangs uses none.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

HANG_SECONDS = 60.0
_LONGEST_TURN = 2.0


@dataclass(eq=False)
class _Read:
    model: int
    device: str
    in_loader: bool
    cpu_clock: int
    used: int | None = None
    still: float = 0.0


class ReadWatch:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.hung = frozenset[tuple[int, str]]()
        """The models and devices with a read that hangs."""
        self.hung_loads = 0
        """How many of the loader's threads those hold. An instance reads on threads of its own."""
        self._clock, self._looked_at = clock, clock()
        self._lock = threading.Lock()
        self._reads: set[_Read] = set()

    @contextlib.contextmanager
    def reading(self, model: int, device: str, in_loader: bool = False) -> Iterator[None]:
        read = _Read(model, device, in_loader, time.pthread_getcpuclockid(threading.get_ident()))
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
        hung = [read for read in used if read.still >= HANG_SECONDS]
        self.hung = frozenset((read.model, read.device) for read in hung)
        self.hung_loads = sum(read.in_loader for read in hung)
