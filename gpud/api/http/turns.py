"""Shares the interpreter between callers. The decoder needs it after each kernel, and so does every ping."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")
SHARE = 0.1
"""Of the time, in which one caller's bodies may be read and its long replies written."""
BURST_SECONDS = 0.25
"""Of CPU time that a quiet caller saves up, so that a burst of ordinary requests is not slowed."""
RECENT_SECONDS = 3.0
"""A caller is made way for until so long after its last work, since its next request is then likely."""


class NoTurnYet(Exception):
    """It did not come within the timeout."""


@dataclass
class _Account:
    lock: threading.Lock = field(default_factory=threading.Lock)
    paid_until: float = -float("inf")
    """When the CPU time used so far will have been earned."""


class InterpreterTurns:
    """A caller's requests do their own computing one at a time, and rest when they have had their share.

    Python runs one thread at a time anyway. With hundreds that want to run, each of the others would wait for them all.
    A caller rests only while there is another to make way for.
    """

    def __init__(
        self,
        clock: Callable[[], float] = time.monotonic,
        cpu_clock: Callable[[], float] = time.thread_time,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._clock, self._cpu_clock, self._sleep = clock, cpu_clock, sleep
        self._accounts: dict[str, _Account] = {}
        self._lock = threading.Lock()
        self._open: Counter[str] = Counter()
        self._last_active: dict[str, float] = {}
        """Of the callers that have work open, or had some of late."""

    @contextlib.contextmanager
    def open_work(self, caller: str) -> Iterator[None]:
        """For the length of a request. It needs the interpreter also between its turns, for each of its tokens."""
        self._note_work(caller, 1)
        try:
            yield
        finally:
            self._note_work(caller, -1)

    @contextlib.contextmanager
    def take(self, caller: str, timeout: float = threading.TIMEOUT_MAX) -> Iterator[None]:
        account = self._accounts.get(caller) or self._accounts.setdefault(caller, _Account())
        deadline = self._clock() + timeout
        with self.open_work(caller), _locked(account.lock, timeout):
            while (rest := account.paid_until - self._clock()) > 0 and self._has_rival(caller):
                if self._clock() >= deadline:
                    raise NoTurnYet
                self._sleep(min(rest, RECENT_SECONDS / 10))
            began = self._cpu_clock()
            try:
                yield
            finally:
                self.charge(caller, self._cpu_clock() - began)

    def charge(self, caller: str, seconds: float) -> None:
        """CPU time, for a caller that has had a turn."""
        if self._has_rival(caller):
            account, earliest = self._accounts[caller], self._clock() - BURST_SECONDS / SHARE
            account.paid_until = max(account.paid_until, earliest) + seconds / SHARE

    def paced(self, caller: str, items: Iterable[T]) -> Iterator[T]:
        """Each item is made in a turn of its own."""
        iterator = iter(items)
        while True:
            with self.take(caller):
                try:
                    item = next(iterator)
                except StopIteration:
                    return
            yield item

    def _note_work(self, caller: str, change: int) -> None:
        with self._lock:
            self._open[caller] += change
            self._last_active[caller] = self._clock()

    def _has_rival(self, caller: str) -> bool:
        with self._lock:
            long_ago = self._clock() - RECENT_SECONDS
            for gone in [name for name, at in self._last_active.items() if at < long_ago and not self._open[name]]:
                del self._last_active[gone], self._open[gone]
            return any(name != caller for name in self._last_active)


@contextlib.contextmanager
def _locked(lock: threading.Lock, timeout: float) -> Iterator[None]:
    is_taken = lock.acquire(timeout=timeout)
    if not is_taken:
        raise NoTurnYet
    try:
        yield
    finally:
        lock.release()
