"""Answers a coordinator, which cannot be told to send no more without cutting the streams that it has open.

So it hears of a retiring instance only once that has gone, and sends requests until then. It repeats elsewhere any
request whose reply has not begun. Such a late request is therefore answered in one piece or not at all, and the
instance need not wait for it.
"""

import contextlib
from collections.abc import Callable

import flask

from gpud.errors import Unavailable
from gpud.protocol.wire import Target
from gpud.worker.open_requests import OpenRequests


def is_coordinator(target: Target, model: str) -> bool:
    """It is known by sending no token. Access has been checked already."""
    return model in target.credentials.coordinated and "Authorization" not in flask.request.headers


def answer_coordinator(
    requests: OpenRequests, late: bool, answer: Callable[[], flask.Response], abandoned: Callable[[], bool]
) -> flask.Response:
    """`requests` are those of the instance that `answer` asks. `late` says that it is retiring."""
    response = answer()
    if response.mimetype != "text/event-stream":
        return response
    if late:
        with contextlib.closing(response):
            response = flask.Response(b"".join(response.iter_encoded()), headers=response.headers)
    if requests.begin_stream():
        response.call_on_close(requests.end_stream)
        return response
    response.close()
    # Refused any sooner, it would come back here until the coordinator had used up its tries.
    while not (requests.stopped.wait(0.1) or abandoned()):
        pass
    raise Unavailable("the instance has stopped; ask another")
