"""Watches whether peers that take some of the caller's experts really save it time."""

import logging

from gpud.loop import backoff

log = logging.getLogger(__name__)

WINDOW_SECONDS = 1.0
"""Of layers' time, over which it judges."""
CLEAR_LOSS = 2.0
FIRST_PAUSE, LONGEST_PAUSE = 10.0, 600.0


class ReliefWatch:
    """Speeds are measured seldom, and other programs may take a peer's cores meanwhile. Lending then pauses.

    A pause changes the order in which sums are rounded, so only a clear loss brings one.
    """

    def __init__(self) -> None:
        self._paused_until, self._pauses = 0.0, 0
        self._spent = self._alone = 0.0

    def is_paused(self, now: float) -> bool:
        return now < self._paused_until

    def note(self, spent: float, alone: float, now: float) -> None:
        """Of one layer: the seconds that the caller spent on it, and about those that it would have needed alone."""
        # So that one stall, such as a peer's death, does not decide.
        self._spent += min(spent, alone + WINDOW_SECONDS / 20)
        self._alone += alone
        if self._spent < WINDOW_SECONDS:
            return
        if self._spent > CLEAR_LOSS * self._alone:
            self._pauses += 1
            pause = backoff(self._pauses, FIRST_PAUSE, LONGEST_PAUSE)
            self._paused_until = now + pause
            log.info(
                "other workers' help took %.1f times as long as doing without; pausing it for %g s",
                self._spent / self._alone,
                pause,
            )
        else:
            self._pauses = 0
        self._spent = self._alone = 0.0
