"""Which daemons the soak's clients call."""

import contextlib
import threading
from collections import Counter


class Entrances:
    """Sends nothing new to a daemon that is to be stopped, as a proxy would. A kill or a freeze comes unannounced."""

    def __init__(self):
        self._changed = threading.Condition()
        self._withdrawn, self._unanswered = None, Counter()

    @contextlib.contextmanager
    def one_of(self, daemons, random):
        """Yields None if none may be called. Leave once the reply has begun."""
        with self._changed:
            open_ones = [daemon for daemon in daemons if daemon is not self._withdrawn]
            chosen = random.choice(open_ones) if open_ones else None
            self._unanswered[chosen] += 1
        try:
            yield chosen
        finally:
            with self._changed:
                self._unanswered[chosen] -= 1
                self._changed.notify_all()

    @contextlib.contextmanager
    def without(self, daemon):
        with self._changed:
            self._withdrawn = daemon
            self._changed.wait_for(lambda: not self._unanswered[daemon])
        try:
            yield
        finally:
            self._withdrawn = None
