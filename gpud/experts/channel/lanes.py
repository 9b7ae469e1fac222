"""Where calls wait for a thread to compute them."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

THREADS = 2
MAX_BYTES = 256 * 2**20
"""Of the calls that wait in one lane."""
_LEAST_BYTES = 2**16
"""What a call counts for at least, which bounds their number."""


@dataclass(eq=False)
class QueuedCall:
    caller: int
    nonce: int
    size: int
    patience: float
    """For how long it may compute, and for how long it waits without its caller asking after it."""
    perform: Callable[[], None]
    expires_at: float = math.inf


class CallLane:
    """A bounded queue of calls, in which callers take turns, and the threads that work through it."""

    def __init__(self, name: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._pool = ThreadPoolExecutor(THREADS, name)
        self._lock = threading.Lock()
        self._waiting: dict[int, deque[QueuedCall]] = {}  # by caller, in the order of their turns
        self._waiting_bytes = 0
        self._running: set[QueuedCall] = set()

    def has_room(self, caller: int, size: int) -> bool:
        """There is always room for a caller that has nothing waiting, so that nobody can shut it out."""
        return caller not in self._waiting or self._waiting_bytes + size <= MAX_BYTES

    def add(self, call: QueuedCall) -> None:
        call.size, call.expires_at = max(call.size, _LEAST_BYTES), self._clock() + call.patience
        with self._lock:
            self._waiting.setdefault(call.caller, deque()).append(call)
            self._waiting_bytes += call.size
        self._pool.submit(self._perform_next)

    def renew(self, caller: int, nonce: int) -> bool:
        """The caller still wants this call. Returns whether it is waiting here."""
        with self._lock:
            for call in self._waiting.get(caller, ()):
                if call.nonce == nonce:
                    call.expires_at = self._clock() + call.patience
                    return True
        return False

    @property
    def hangs(self) -> bool:
        """Only computing can be overdue. Waiting, however long, shows no more than that the worker is busy."""
        with self._lock:
            return any(call.expires_at < self._clock() for call in self._running)

    def stop(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _perform_next(self) -> None:
        with self._lock:
            caller = next(iter(self._waiting))
            calls = self._waiting.pop(caller)
            call = calls.popleft()
            if calls:
                self._waiting[caller] = calls
            self._waiting_bytes -= call.size
            if call.expires_at < self._clock():
                return
            call.expires_at = self._clock() + call.patience
            self._running.add(call)
        try:
            call.perform()
        finally:  # one that stayed would fail every ping for good
            with self._lock:
                self._running.remove(call)
