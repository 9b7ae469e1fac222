"""Answers a coordinator, which cannot be told to send no more without cutting the streams that it has open.

So it hears of a retiring instance only once that has gone, and sends requests until then. It repeats elsewhere any
request whose reply has not begun. Such a late request is therefore answered in one piece or not at all, and the
instance need not wait for it.
"""

import contextlib
import tempfile
from collections.abc import Callable

import flask

from gpud.api.http.access import bearer_token
from gpud.api.http.json_replies import PIECE_BYTES
from gpud.api.http.request_limit import held_until_sent
from gpud.errors import Unavailable
from gpud.protocol.wire import Target
from gpud.worker.open_requests import OpenRequests


def is_coordinator(target: Target, model: str) -> bool:
    """It is known by sending no token. Access has been checked already."""
    return model in target.credentials.coordinated and not bearer_token()


def answer_coordinator(
    requests: OpenRequests, late: bool, answer: Callable[[], flask.Response], abandoned: Callable[[], bool]
) -> flask.Response:
    """`requests` are those of the instance that `answer` asks. `late` says that it is retiring."""
    response = answer()
    if response.mimetype != "text/event-stream":
        return response
    if late:
        response = _completed(response)
    if requests.begin_stream():
        response.call_on_close(requests.end_stream)
        return response
    response.close()
    # Refused any sooner, it would come back here until the coordinator had used up its tries.
    while not (requests.stopped.wait(0.1) or abandoned()):
        pass
    raise Unavailable("the instance has stopped; ask another")


def _completed(stream: flask.Response) -> flask.Response:
    """The same, once all of it has been written. A long one waits on disk."""
    with contextlib.closing(stream), contextlib.ExitStack() as stack:
        file = stack.enter_context(tempfile.SpooledTemporaryFile(2**20))
        for event in stream.iter_encoded():
            file.write(event)
        response = flask.Response(iter(lambda: file.read(PIECE_BYTES), b""), headers=stream.headers)
        response.content_length = file.tell()
        file.seek(0)
        return held_until_sent(response, stack)
