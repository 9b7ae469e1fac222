"""A limit on open requests of one kind. Each holds an HTTP thread, and heartbeats and health checks need some too."""

import contextlib
from collections.abc import Callable

import flask

from gpud.api.http.quota import Quota
from gpud.errors import Busy


class RequestLimit:
    def __init__(self, limit: int, what: str) -> None:
        self._places = Quota(limit)
        self._refusal = f"the queue is full: this caller has its share of {what} open, of at most {limit}"

    def through(self, answer: Callable[[], flask.Response], caller: str = "") -> flask.Response:
        """The place is held until the response has been sent, or its client has left."""
        if not self._places.take(caller, 1):
            raise Busy(f"{self._refusal}; try again shortly")
        with contextlib.ExitStack() as stack:
            stack.callback(self._places.give_back, caller, 1)
            return held_until_sent(answer(), stack)


def held_until_sent(response: flask.Response, stack: contextlib.ExitStack) -> flask.Response:
    """Hands what is on the stack over to the response."""
    response.call_on_close(stack.pop_all().close)
    return response
