"""Passes an OpenAI request on to another worker's instance.

This uses http.client, because another thread must be able to cut a call whose client has left or whose worker is lost.
"""

import contextlib
import http.client
import socket
from collections.abc import Callable, Iterator

import flask

from gpud.api.openai_replies import DONE, error_event
from gpud.control.rows import WorkerRow
from gpud.errors import Unavailable
from gpud.http import error_in
from gpud.loop import Loop
from gpud.tokens import forwarding_token

_BROKEN = (OSError, http.client.HTTPException)


class Relay:
    def __init__(self, is_lost: Callable[[WorkerRow], bool]) -> None:
        self.loop = Loop("relay", self._watch, 5.0)
        self._is_lost = is_lost
        self._calls: dict[socket.socket, tuple[WorkerRow, Callable[[], bool]]] = {}

    def send(self, worker: WorkerRow, path: str, body: bytes, abandoned: Callable[[], bool]) -> flask.Response:
        """Raises while nothing has been sent to the client, so that another worker can be tried."""
        with contextlib.ExitStack() as stack:
            connection = stack.enter_context(
                contextlib.closing(http.client.HTTPConnection(worker.introduction.address, timeout=3))
            )
            try:
                connection.connect()
                line = connection.sock
                line.settimeout(None)
                self._calls[line] = worker, abandoned
                stack.callback(self._calls.pop, line)
                self.loop.wake()
                connection.request("POST", path, body, {"Authorization": f"Bearer {forwarding_token(worker.secret)}"})
                reply = stack.enter_context(connection.getresponse())
                kind = reply.getheader("Content-Type", "")
                first = _read_event(reply) if kind.startswith("text/event-stream") else reply.read()
            except _BROKEN as error:
                raise Unavailable(f"worker {worker.name} did not answer: {error}") from None
            if reply.status != 200:
                refusal = error_in(reply.status, first)
                raise refusal if reply.status in (400, 429, 500, 503) else Unavailable(str(refusal))
            if not kind.startswith("text/event-stream"):
                return flask.Response(first, content_type=kind)
            response = event_stream(_events(worker, reply, first))
            response.call_on_close(stack.pop_all().close)
            return response

    def _watch(self) -> float | None:
        for line, (worker, abandoned) in self._calls.copy().items():
            if abandoned() or self._is_lost(worker):
                with contextlib.suppress(OSError):
                    line.shutdown(socket.SHUT_RDWR)
        return 0.1 if self._calls else None


def event_stream(events: Iterator[bytes]) -> flask.Response:
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return flask.Response(events, content_type="text/event-stream; charset=utf-8", headers=headers)


def _read_event(reply: http.client.HTTPResponse) -> bytes:
    """Only whole events are passed on, so that an error can follow any of them."""
    event = reply.readline() + reply.readline()
    if not event.endswith(b"\n\n"):
        raise ConnectionError("the stream broke off")
    return event


def _events(worker: WorkerRow, reply: http.client.HTTPResponse, event: bytes) -> Iterator[bytes]:
    try:
        while event != DONE:
            yield event
            event = _read_event(reply)
    except _BROKEN:
        yield error_event(Unavailable(f"worker {worker.name} was lost while it was answering"))
    yield DONE
