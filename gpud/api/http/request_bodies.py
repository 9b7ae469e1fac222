"""waitress stores a whole body before the application sees its request. Here, one that will be refused is dropped."""

import copy
import io
import weakref
from typing import Any, NamedTuple

import flask
from waitress.buffers import OverflowableBuffer
from waitress.parser import HTTPRequestParser
from waitress.receiver import ChunkedReceiver
from waitress.utilities import BadRequest, Error
from werkzeug.exceptions import RequestEntityTooLarge

from gpud.api.http.access import Access
from gpud.api.http.reply_buffers import DirectChannel
from gpud.api.http.routing import error_body
from gpud.errors import Busy, GpudError, Invalid, Unavailable
from gpud.protocol import wire
from gpud.tokens import WORKER

SMALL_BYTES = 2**18
"""A connection may hold this much of a body whatever the others hold, as it may of its headers."""
FULL_BODIES = 8
"""Larger bodies share the room of so many of the largest size."""
STRANGERS_CHUNKED_BYTES = 2**20
"""Chunks take time to parse even while they are dropped."""


def channel_for(app: flask.Flask) -> Any:
    """The class of a server's connections."""
    most = app.config["MAX_CONTENT_LENGTH"]
    intake = _Intake(app.extensions["access"], _Room(most), _Room(most))

    class Channel(DirectChannel):
        def parser_class(self, adj: Any) -> HTTPRequestParser:  # type: ignore[override]
            return _Parser(adj, intake, self.addr[0])

        def handle_close(self) -> None:
            if self.request:  # which has come only in part
                self.request.close()
            super().handle_close()

    return Channel


class _Room:
    """What large bodies hold together, from their arrival until they are answered. Only waitress's loop asks."""

    def __init__(self, most: int) -> None:
        self.most = most
        self._bodies: weakref.WeakSet[_Body] = weakref.WeakSet()

    def refusal(self, body: "_Body") -> Exception | None:
        if len(body) > self.most:
            return RequestEntityTooLarge()
        if len(body) > SMALL_BYTES:
            self._bodies.add(body)
            if sum(len(other) for other in self._bodies if other.stored) > FULL_BODIES * self.most:
                return Busy(f"open requests have {FULL_BODIES * self.most // 2**20} MiB of bodies; try again shortly")
        return None


class _Body(OverflowableBuffer):
    """One that is dropped is still read to its end: a client that is cut off while it sends never sees the reason."""

    def __init__(self, overflow: int, room: _Room) -> None:
        super().__init__(overflow)
        self.stored = True
        self._room, self._length = room, 0
        self._dropped: _Dropped | None = None

    def __len__(self) -> int:
        return self._length

    def append(self, s: bytes) -> None:
        self._length += len(s)
        if self.stored and (refusal := self._room.refusal(self)):
            self.drop(refusal)
        if self.stored:
            super().append(s)

    def drop(self, refusal: Exception) -> None:
        self.close()
        self._dropped = _Dropped(refusal)

    def getfile(self) -> Any:
        return self._dropped or super().getfile()

    def close(self) -> None:
        self.stored = False
        super().close()


class _Dropped(io.RawIOBase):
    """It must not read as empty, which is a valid body with another meaning: `{"dry_run": true}` would be lost."""

    def __init__(self, refusal: Exception) -> None:
        self._refusal = refusal

    def readinto(self, _: Any) -> int:
        raise self._refusal


class _Intake(NamedTuple):
    access: Access
    callers: _Room
    workers: _Room
    """Apart, so that callers cannot crowd out a heartbeat."""


class _Parser(HTTPRequestParser):
    def __init__(self, adj: Any, intake: _Intake, host: str) -> None:
        super().__init__(adj)
        self._intake, self._host = intake, host

    def parse_header(self, header_plus: bytes) -> None:
        super().parse_header(header_plus)
        if self.body_rcv is None:
            return
        authorization, (access, callers, workers) = self.headers.get("AUTHORIZATION", ""), self._intake
        large = self.chunked or self.content_length > SMALL_BYTES
        room = workers if large and access.role_in(authorization) == WORKER else callers
        self.body_rcv.buf = body = _Body(self.adj.inbuf_overflow, room)
        if self.content_length > room.most:
            body.drop(RequestEntityTooLarge())
        elif not access.may_send_body(authorization, self._host):
            # Only a caller who is let in after all gets to read this, as when a new key has just reached a worker.
            body.drop(Unavailable("this caller was not known here yet when its request began; send it again"))
            if self.chunked:
                self.adj = copy.copy(self.adj)
                self.adj.max_request_body_size = STRANGERS_CHUNKED_BYTES

    def received(self, data: bytes) -> int:
        count, receiver = super().received(data), self.body_rcv
        if isinstance(receiver, ChunkedReceiver) and len(receiver.control_line) + len(receiver.trailer) > SMALL_BYTES:
            self.error, self.completed = BadRequest("a line between the chunks is too long"), True
        if self.error and not isinstance(self.error, _Refusal):
            self.error = _Refusal(self.error, self._intake.callers.most)
        return count


class _Refusal(Error):
    """One of waitress's own, in the shape of every other error."""

    def __init__(self, error: Error, most: int) -> None:
        too_large = f"the body is larger than {most // 2**20} MiB, or comes in chunks without a valid token"
        super().__init__(too_large if error.code == 413 else f"{error.reason.lower()}: {error.body[:200]}")
        self.code, self.reason = error.code, error.reason

    def to_response(self, ident: str | None = None) -> tuple[str, list[tuple[str, str]], Any]:
        body = error_body(self.body, Invalid.type if self.code < 500 else GpudError.type)
        return f"{self.code} {self.reason}", [("Content-Type", "application/json")], wire.encode(body) + b"\n"
