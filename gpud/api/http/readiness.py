"""What /readyz says of a daemon that is told to stop, and whether anybody is listening."""

import math
import time
from collections import deque

from gpud.errors import Unavailable

WATCH_SECONDS = 15.0
"""A proxy asks at least twice in this time."""


class Readiness:
    """Turns false before the daemon refuses anything, so that a proxy in front can send its requests elsewhere."""

    def __init__(self) -> None:
        self.is_stopping = False
        self._confirmed_at = deque([-math.inf], maxlen=2)

    def check(self) -> None:
        if self.is_stopping:
            raise Unavailable("this daemon is stopping")
        self._confirmed_at.append(time.monotonic())

    @property
    def is_watched(self) -> bool:
        """A script that waits for the start is told only once that the daemon is ready."""
        return time.monotonic() - self._confirmed_at[0] < WATCH_SECONDS
