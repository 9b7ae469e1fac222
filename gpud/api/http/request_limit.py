"""A limit on open requests of one kind. Each holds an HTTP thread, and heartbeats and health checks need some too."""

import threading
from collections.abc import Callable

import flask

from gpud.errors import Busy


class RequestLimit:
    def __init__(self, limit: int, what: str) -> None:
        self._places = threading.BoundedSemaphore(limit)
        self._refusal = f"the queue is full: {limit} {what} are open; try again shortly"

    def through(self, answer: Callable[[], flask.Response]) -> flask.Response:
        """The place is held until the response has been sent, or its client has left."""
        if not self._places.acquire(blocking=False):
            raise Busy(self._refusal)
        try:
            response = answer()
        except BaseException:
            self._places.release()
            raise
        response.call_on_close(self._places.release)
        return response
