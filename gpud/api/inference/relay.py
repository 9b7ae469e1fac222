"""Passes an OpenAI request on: to another worker's instance, or to an outside engine on this one.

This uses http.client, because another thread must be able to cut a call whose client has left or whose worker is lost.
"""

import contextlib
import http.client
import socket
from collections.abc import Callable, Iterator
from typing import NamedTuple

import flask

from gpud.api.inference.openai.replies import DONE, error_event
from gpud.errors import GpudError, Unavailable
from gpud.http import error_in, open_connection
from gpud.loop import Loop
from gpud.protocol.directory import Server

_BROKEN = (OSError, http.client.HTTPException)


class Upstream(NamedTuple):
    title: str
    address: str
    token: str
    refusal: Callable[[int, bytes], GpudError]
    """What a status other than 200 stands for, with its body."""
    watch: Callable[[bytes], None] = lambda _: None
    """Sees the reply, or each event of it."""


class Relay:
    def __init__(self, is_lost: Callable[[Server], bool] = lambda _: False) -> None:
        self.loop = Loop("relay", self._watch, 5.0)
        self._is_lost = is_lost
        self._calls: dict[socket.socket, Callable[[], bool]] = {}

    def to_worker(self, worker: Server, path: str, body: bytes, abandoned: Callable[[], bool]) -> flask.Response:
        upstream = Upstream(f"worker {worker.name}", worker.address, worker.token, _workers_refusal)
        return self.send(upstream, path, body, lambda: abandoned() or self._is_lost(worker))

    def send(self, upstream: Upstream, path: str, body: bytes, give_up: Callable[[], bool]) -> flask.Response:
        """Raises while nothing has been sent to the client, so that another worker can be tried."""
        headers = {"Content-Type": "application/json"}
        if upstream.token:
            headers["Authorization"] = f"Bearer {upstream.token}"
        with contextlib.ExitStack() as stack:
            connection = stack.enter_context(contextlib.closing(open_connection(upstream.address, timeout=3)))
            try:
                connection.connect()
                line = connection.sock
                line.settimeout(None)
                self._calls[line] = give_up
                stack.callback(self._calls.pop, line)
                self.loop.wake()
                connection.request("POST", path, body, headers)
                reply = stack.enter_context(connection.getresponse())
                kind = reply.getheader("Content-Type", "")
                streamed = reply.status == 200 and kind.startswith("text/event-stream")
                first = _read_event(reply) if streamed else reply.read()
            except _BROKEN as error:
                raise Unavailable(f"{upstream.title} did not answer: {error}") from None
            if reply.status != 200:
                raise upstream.refusal(reply.status, first)
            if not streamed:
                upstream.watch(first)
                return flask.Response(first, content_type=kind)
            response = event_stream(_events(upstream, reply, first))
            response.call_on_close(stack.pop_all().close)
            return response

    def _watch(self) -> float | None:
        for line, give_up in self._calls.copy().items():
            if give_up():
                with contextlib.suppress(OSError):
                    line.shutdown(socket.SHUT_RDWR)
        return 0.1 if self._calls else None


def event_stream(events: Iterator[bytes]) -> flask.Response:
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return flask.Response(events, content_type="text/event-stream; charset=utf-8", headers=headers)


def _workers_refusal(status: int, body: bytes) -> GpudError:
    refusal = error_in(status, body)
    return refusal if status in (400, 429, 500, 503) else Unavailable(str(refusal))


def _read_event(reply: http.client.HTTPResponse) -> bytes:
    """Only whole events are passed on, so that an error can follow any of them."""
    event = b""
    while (line := reply.readline()).endswith(b"\n"):
        if line := line.rstrip(b"\r\n"):
            event += line + b"\n"
        elif event:
            return event + b"\n"
    raise ConnectionError("the stream broke off")


def _events(upstream: Upstream, reply: http.client.HTTPResponse, event: bytes) -> Iterator[bytes]:
    try:
        while event.removeprefix(b"data:").strip() != b"[DONE]":
            upstream.watch(event)
            yield event
            event = _read_event(reply)
    except _BROKEN:
        upstream.watch(event := error_event(Unavailable(f"{upstream.title} was lost while it was answering")))
        yield event
    yield DONE
