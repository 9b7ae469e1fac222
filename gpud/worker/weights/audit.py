"""Checks what was loaded from a worker's own disk, afterwards, so that a load need not wait for hashing."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable

from gpud.errors import GpudError, describe
from gpud.loop import backoff

log = logging.getLogger(__name__)


class Audit:
    """Goes through the names of weights in the background, on a thread that ends whenever there are none."""

    def __init__(self, check: Callable[[str], None]) -> None:
        """If `check` raises, as it does while the controller is away, it gets that name again later."""
        self._check = check
        self._lock = threading.Lock()
        self._queue: deque[str] = deque()
        self._closed = threading.Event()
        self._running = False

    def add(self, names: Iterable[str]) -> None:
        with self._lock:
            self._queue.extend(names)
            if self._queue and not self._running:
                threading.Thread(target=self._run, name="audit", daemon=True).start()
                self._running = True

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        failures = 0
        while name := self._next():
            try:
                self._check(name)
                failures = 0
            except Exception as error:
                if not failures:
                    log.info(
                        "cannot check %s yet: %s", name, describe(error), exc_info=not isinstance(error, GpudError)
                    )
                failures += 1
                self.add([name])
                self._closed.wait(backoff(failures, 0.1, 10.0))

    def _next(self) -> str | None:
        with self._lock:
            self._running = bool(self._queue) and not self._closed.is_set()
            return self._queue.popleft() if self._running else None
