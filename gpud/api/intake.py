"""waitress stores a whole body before the application sees its request. Here, one that will be refused is dropped."""

import copy
import io
from collections.abc import Callable
from typing import Any

import flask
from waitress.channel import HTTPChannel
from waitress.parser import HTTPRequestParser
from waitress.utilities import Error

from gpud import wire
from gpud.api.routing import error_body
from gpud.errors import GpudError, Invalid

STRANGERS_CHUNKED_BYTES = 2**20
"""The lines between chunks are stored even while the chunks are dropped."""


def channel_for(app: flask.Flask) -> Any:
    """The class of a server's connections."""
    access, most = app.extensions["access"], app.config["MAX_CONTENT_LENGTH"]

    class Channel(HTTPChannel):
        def parser_class(self, adj: Any) -> HTTPRequestParser:  # type: ignore[override]
            host = self.addr[0]
            return _Parser(adj, most, lambda authorization: access.may_send_body(authorization, host))

    return Channel


class _Parser(HTTPRequestParser):
    def __init__(self, adj: Any, most: int, welcome: Callable[[str], bool]) -> None:
        super().__init__(adj)
        self._most, self._welcome = most, welcome

    def parse_header(self, header_plus: bytes) -> None:
        super().parse_header(header_plus)
        if self.body_rcv is None:
            return
        if self.content_length > self._most or not self._welcome(self.headers.get("AUTHORIZATION", "")):
            self.body_rcv.buf = _Drain()  # type: ignore[assignment]
            if self.chunked:
                self.adj = copy.copy(self.adj)
                self.adj.max_request_body_size = STRANGERS_CHUNKED_BYTES

    def received(self, data: bytes) -> int:
        count = super().received(data)
        if self.error and not isinstance(self.error, _Refusal):
            self.error = _Refusal(self.error, self._most)
        return count


class _Drain:
    """The body is still read to its end: a client that is cut off while it sends never sees the reason."""

    def __init__(self) -> None:
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def append(self, data: bytes) -> None:
        self._length += len(data)

    def getfile(self) -> io.BytesIO:
        return io.BytesIO()

    def close(self) -> None:
        pass


class _Refusal(Error):
    """One of waitress's own, in the shape of every other error."""

    def __init__(self, error: Error, most: int) -> None:
        too_large = f"the body is larger than {most // 2**20} MiB, or comes in chunks without a valid token"
        super().__init__(too_large if error.code == 413 else f"{error.reason.lower()}: {error.body[:200]}")
        self.code, self.reason = error.code, error.reason

    def to_response(self, ident: str | None = None) -> tuple[str, list[tuple[str, str]], Any]:
        body = error_body(self.body, Invalid.type if self.code < 500 else GpudError.type)
        return f"{self.code} {self.reason}", [("Content-Type", "application/json")], wire.encode(body) + b"\n"
