"""Shares the interpreter between callers. The decoder needs it after each kernel, and so does every ping."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")
SHARE = 0.1
"""Of the time, in which one caller's bodies may be read and its long replies written."""
BURST_SECONDS = 0.25
"""Of CPU time that a quiet caller saves up, so that a burst of ordinary requests is not slowed."""


@dataclass
class _Account:
    lock: threading.Lock = field(default_factory=threading.Lock)
    paid_until: float = -float("inf")
    """When the CPU time used so far will have been earned."""


class Turns:
    """A caller's requests do their own computing one at a time, and rest when they have had their share.

    Python runs one thread at a time anyway. With hundreds that want to run, each of the others would wait for them all.
    """

    def __init__(
        self,
        clock: Callable[[], float] = time.monotonic,
        cpu_clock: Callable[[], float] = time.thread_time,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._clock, self._cpu_clock, self._sleep = clock, cpu_clock, sleep
        self._accounts: dict[str, _Account] = {}

    @contextlib.contextmanager
    def take(self, caller: str) -> Iterator[None]:
        account = self._accounts.get(caller) or self._accounts.setdefault(caller, _Account())
        with account.lock:
            if (rest := account.paid_until - self._clock()) > 0:
                self._sleep(rest)
            began = self._cpu_clock()
            try:
                yield
            finally:
                self.charge(caller, self._cpu_clock() - began)

    def charge(self, caller: str, seconds: float) -> None:
        """CPU time, for a caller that has had a turn."""
        if len(self._accounts) > 1:  # a daemon's only caller has nobody to make way for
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
