"""What /readyz says of a daemon that is told to stop, and whether anybody is listening."""

import math
import time
from collections import deque
from collections.abc import Callable

from gpud.errors import Unavailable

WATCH_SECONDS = 15.0
"""A proxy asks at least twice in this time."""
SHORTEST_NOTICE, LONGEST_NOTICE = 2.0, 10.0
"""In seconds: how long a daemon that is watched goes on taking requests."""
REFUSALS = 3
"""By default, HAProxy and Kubernetes give a server up after so many failed checks."""


class Readiness:
    """Turns false before the daemon refuses anything, so that a proxy in front can send its requests elsewhere."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._confirmed_at = deque([-math.inf, -math.inf], maxlen=2)
        self._withdrawn_at: float | None = None
        self._refusals = 0

    def check(self) -> None:
        if self._withdrawn_at is not None:
            self._refusals += 1
            raise Unavailable("this daemon is stopping")
        self._confirmed_at.append(self._clock())

    def withdraw(self) -> None:
        self._withdrawn_at = self._clock()

    def is_withdrawal_known(self) -> bool:
        """Whether a proxy has had its time. A script that waited for the start is none: it was told yes only once."""
        assert self._withdrawn_at is not None
        if self._withdrawn_at - self._confirmed_at[0] > WATCH_SECONDS:
            return True
        notice = SHORTEST_NOTICE if self._refusals >= REFUSALS else LONGEST_NOTICE
        return self._clock() - self._withdrawn_at >= notice
