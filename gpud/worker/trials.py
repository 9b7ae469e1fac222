"""Finds which of the requests that shared a lost instance has killed it."""

import math
import threading
import time
from collections.abc import Callable

TRIAL_TOKENS = 3
"""A request that gets so far past the point where its instance was lost is not what killed it there."""
TRIAL_SECONDS = 5.0
"""The longest that one trial holds up the next."""


class Trials:
    """Lets the suspects at one instance go on one at a time, the shortest first. Other requests take no notice of it.

    A request does the same wherever it runs. So the one that killed an instance kills the next within its first tokens
    there, and is then the only one on trial.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.current: object = None
        """The suspect that is on trial."""
        self._clock, self._began = clock, -math.inf
        self._waiting: dict[object, int] = {}
        self._changed = threading.Condition()

    def begin(self, suspect: object, size: int, timeout: float) -> bool:
        """Returns whether its turn has come. If not, it keeps its place in the line until `end`."""

        def is_next() -> bool:
            is_free = self.current is None or self._clock() - self._began >= TRIAL_SECONDS
            return is_free and min(self._waiting, key=self._waiting.__getitem__) is suspect

        with self._changed:
            self._waiting[suspect] = size
            if not self._changed.wait_for(is_next, timeout):
                return False
            del self._waiting[suspect]
            self.current, self._began = suspect, self._clock()
            return True

    def end(self, suspect: object) -> None:
        with self._changed:
            self._waiting.pop(suspect, None)
            if self.current is suspect:
                self.current = None
            self._changed.notify_all()
