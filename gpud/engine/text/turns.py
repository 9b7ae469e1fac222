"""Shares a few places for slow work between callers."""

import contextlib
import threading
import weakref
from collections.abc import Iterator


class CallerTurns:
    """A caller has one place at a time, and one request in the queue for it, however many it sends."""

    def __init__(self, places: int) -> None:
        self._places = threading.Semaphore(places)
        self._lock = threading.Lock()
        self._callers: weakref.WeakValueDictionary[str, threading.Semaphore] = weakref.WeakValueDictionary()

    @contextlib.contextmanager
    def take(self, caller: str) -> Iterator[None]:
        with self._lock:
            own_turn = self._callers.setdefault(caller, threading.Semaphore())
        with own_turn, self._places:
            yield
