"""What an instance waits for before it goes."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator

from gpud.errors import Unavailable
from gpud.protocol.wire import InstanceTarget

LINGER_SECONDS = 2.0
"""For a coordinator to pass on the end of a stream, which gpud may have written long before it was read."""


class OpenRequests:
    """Counts the requests that one instance is answering, and among them the streams that a coordinator carries."""

    def __init__(
        self,
        target: Callable[[], InstanceTarget],
        on_change: Callable[[], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.count = 0
        self.leaving = False
        """Its daemon is stopping, so whatever can go on at another instance should."""
        self.stopped = threading.Event()
        self._target, self._on_change, self._clock = target, on_change, clock
        self._lock = threading.Lock()
        self._streams, self._linger_until = 0, -math.inf

    @property
    def streaming(self) -> bool:
        """Whether a coordinator would cut a stream if it were told now that the instance has gone."""
        return self._streams > 0 or self._clock() < self._linger_until

    @property
    def idle(self) -> bool:
        """Asked to retire, and nothing is left to wait for."""
        with self._lock:
            return self._target().retiring and not self.count and not self.streaming

    @contextlib.contextmanager
    def admit(self, late: bool = False) -> Iterator[None]:
        """For the length of one request. A retiring instance takes only `late` ones, and does not wait for those."""
        counted = 0 if late else 1
        with self._lock:
            if self.stopped.is_set() or (self._target().retiring and not late):
                raise Unavailable(f"instance {self._target().name} is stopping")
            self.count += counted
        try:
            yield
        finally:
            with self._lock:
                self.count -= counted
            if self._target().retiring:
                self._on_change()

    def begin_stream(self) -> bool:
        """Whether one to a coordinator may begin, which it may while the instance has a request to wait for anyway."""
        with self._lock:
            if self.stopped.is_set() or not self.count:
                return False
            was_streaming = self.streaming
            self._streams += 1
        if not was_streaming:
            self._on_change()
        return True

    def end_stream(self) -> None:
        with self._lock:
            self._linger_until = self._clock() + LINGER_SECONDS
            self._streams -= 1
