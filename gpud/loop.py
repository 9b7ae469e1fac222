"""The thread on which all periodic work runs."""

import logging
import threading
import time
from collections.abc import Callable

from gpud.errors import GpudError, describe

log = logging.getLogger(__name__)

REPEAT_LOG_SECONDS = 60.0
STALL_SECONDS = 120.0
_this_thread = threading.local()


def backoff(failures: int, first: float, longest: float) -> float:
    """The wait after so many failures in a row."""
    return min(first * 2.0 ** min(failures - 1, 30), longest)


def show_life() -> None:
    """For a wait with a deadline of its own, which is no stall of the loop that it may be in."""
    if loop := getattr(_this_thread, "loop", None):
        loop.progress_at = loop._clock()


class Loop:
    """Calls `step` every `interval` seconds, or sooner when woken. `step` may return the next wait instead."""

    def __init__(
        self,
        name: str,
        step: Callable[[], float | None],
        interval: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.name = name
        self.errors = 0
        self.progress_at = clock()
        self._step, self.interval, self._clock = step, interval, clock
        self._woken, self._stopped = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._wait = 0.0
        self._logged: tuple[str, float] = ("", 0.0)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self, timeout: float = 2.0) -> bool:
        """Returns whether the thread has ended."""
        self._stopped.set()
        self._woken.set()
        if self._thread.is_alive():
            self._thread.join(timeout)
        return not self._thread.is_alive()

    @property
    def stalled(self) -> bool:
        return self._clock() - self.progress_at > max(self.interval, self._wait) + STALL_SECONDS

    def _run(self) -> None:
        _this_thread.loop, failures = self, 0
        while not self._stopped.is_set():
            try:
                wait, failures = self._step(), 0
            except Exception as error:
                if self._stopped.is_set():  # whoever stopped it may have closed what the step was using
                    log.debug("%s was stopped during a step: %s", self.name, describe(error))
                    return
                self.errors += 1
                failures += 1
                self._report(error)
                # Wake-ups do not shorten this, so that a step that always fails cannot spin.
                self._stopped.wait(backoff(failures, 0.05, min(self.interval, 2.0)))
                wait = 0
            self._wait, self.progress_at = wait or 0.0, self._clock()
            if wait != 0:
                self._woken.wait(self.interval if wait is None else wait)
                self._woken.clear()

    def _report(self, error: Exception) -> None:
        message, now = describe(error), self._clock()
        if message != self._logged[0] or now - self._logged[1] >= REPEAT_LOG_SECONDS:
            self._logged = message, now
            log.error("%s: %s", self.name, message, exc_info=not isinstance(error, GpudError))
