"""Passes a request for an outside engine on, as bytes: to the worker that runs that, and from there to the engine.

This uses http.client, because another thread must be able to cut a call whose client has left or whose worker is lost.
"""

import contextlib
import http.client
import re
import socket
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import flask

from gpud.api.http.access import CALLER_HEADER, ClientLeft
from gpud.api.http.json_bodies import Fields
from gpud.api.http.request_limit import held_until_sent
from gpud.api.inference.dialect import InferenceRequest
from gpud.api.usage.receipt import RECEIPT_HEADER, RECEIPTS_PATH, Receipt
from gpud.dialer import Dialer, PeerConnection
from gpud.engine.generation import TokenCounts
from gpud.errors import GpudError, Unauthorized, Unavailable
from gpud.http import error_in, open_connection
from gpud.loop import Loop
from gpud.protocol import wire
from gpud.protocol.directory import Server

RETRY_HEADER = "X-Should-Retry"
"""OpenAI's and Anthropic's clients repeat a request that got 503, unless this says `false`."""
PIECE_BYTES = 2**18
"""A longer reply is passed on as it is read."""
MAX_EVENT_BYTES = 2**25
BROKEN = (OSError, http.client.HTTPException)
_LEADING_USAGE = re.compile(rb'\{[^{\[]*"usage":\s*\{[^{}]*\}')
"""A reply up to the end of a `usage` that comes before any list or object, as in llama-server's embeddings."""


class Interrupted(Unavailable):
    """An instance had the request, and was lost before it answered. The request may be the reason."""


class Upstream(NamedTuple):
    """Where a request is passed on to."""

    title: str
    address: str
    headers: Mapping[str, str]
    refusal: Callable[[int, bytes], GpudError]
    """What a status other than 200 stands for, with its body."""
    watch: Callable[[bytes], None]
    """Sees a reply that is not streamed. Of a long one it sees the first or the last fields, with `usage`."""
    edit: Callable[[bytes], bytes]
    """Sees each event of a stream, and returns what the client is to get of it."""
    is_lost: Callable[[], bool] = lambda: False
    worker: int | None = None
    """None for an outside engine."""


class Relay:
    """Makes the calls, and cuts those that nobody waits for or that will never be answered."""

    def __init__(self, is_lost: Callable[[Server], bool] = lambda _: False, dialer: Dialer | None = None) -> None:
        self.loop = Loop("relay", self._cut_hopeless_calls, 5.0)
        self._is_lost, self.dialer = is_lost, dialer or Dialer()
        self._calls: dict[Callable[[], None], Callable[[], bool]] = {}
        self._is_watching = False

    def to_worker(self, worker: Server, request: InferenceRequest) -> flask.Response:
        receipt = request.receipt

        def watch(reply: bytes) -> None:
            if tokens := request.dialect.measure(reply).counts:
                receipt.set_tokens(tokens)

        upstream = Upstream(
            title=f"worker {worker.name}",
            address=worker.address,
            headers={
                "Authorization": f"Bearer {worker.token}",
                CALLER_HEADER: request.caller,
                RECEIPT_HEADER: receipt.id,
            },
            refusal=workers_refusal,
            watch=watch,
            edit=receipt.take_annotation,
            is_lost=lambda: self._is_lost(worker),
            worker=worker.id,
        )
        try:
            response = self.send(upstream, request, request.fields)
        except (ClientLeft, Unauthorized):
            _fetch_tokens(self.dialer, worker, receipt)
            raise
        if not response.is_sequence and response.mimetype != "text/event-stream":
            # A long reply may have its usage at the end, which may never be read.
            _fetch_tokens(self.dialer, worker, receipt)
        return response

    def send(self, upstream: Upstream, request: InferenceRequest, fields: Fields) -> flask.Response:
        """Raises while nothing has been sent to the client, so that another worker can be tried."""
        with contextlib.ExitStack() as stack:
            connection = self._connect(upstream, lambda: request.interest.is_over() or upstream.is_lost(), stack)
            try:
                headers = {"Content-Type": "application/json", **upstream.headers}
                connection.request("POST", request.dialect.path, wire.encode(fields), headers)
                reply = stack.enter_context(connection.getresponse())
                kind = reply.getheader("Content-Type", "")
                streamed = reply.status == 200 and kind.startswith("text/event-stream")
                first = _read_event(reply) if streamed else _read_piece(reply)
            except BROKEN as error:
                request.interest.check()
                raise Interrupted(f"{upstream.title} did not answer: {error}") from None
            if reply.status != 200:
                refusal = upstream.refusal(reply.status, first)
                raise Interrupted(str(refusal)) if reply.getheader(RETRY_HEADER) == "false" else refusal
            if streamed:
                return held_until_sent(event_stream(_events(upstream, request, reply, first)), stack)
            if len(first) == PIECE_BYTES:
                if start := _LEADING_USAGE.match(first):
                    upstream.watch(start[0] + b"}")
                return held_until_sent(flask.Response(_pieces(upstream, reply, first), content_type=kind), stack)
            upstream.watch(first)
            return flask.Response(first, content_type=kind)

    def _connect(
        self, upstream: Upstream, is_hopeless: Callable[[], bool], stack: contextlib.ExitStack
    ) -> http.client.HTTPConnection:
        try:
            if upstream.worker is None:
                connection = open_connection(upstream.address, timeout=3)
            else:
                connection = self.dialer.connect(upstream.address, upstream.worker)
            stack.callback(connection.close)
            connection.connect()
        except (*BROKEN, Unavailable) as error:
            raise Unavailable(f"{upstream.title} did not answer: {error}") from None
        connection.sock.settimeout(None)
        cut = (
            connection.cut
            if isinstance(connection, PeerConnection)
            else partial(connection.sock.shutdown, socket.SHUT_RDWR)
        )
        stack.enter_context(self.watch(cut, is_hopeless))
        return connection

    @contextlib.contextmanager
    def watch(self, cut: Callable[[], None], is_hopeless: Callable[[], bool]) -> Iterator[None]:
        """For the length of a call."""
        self._calls[cut] = is_hopeless
        if not self._is_watching:
            self.loop.wake()
        try:
            yield
        finally:
            del self._calls[cut]

    def _cut_hopeless_calls(self) -> float | None:
        for cut, is_hopeless in self._calls.copy().items():
            if is_hopeless():
                with contextlib.suppress(OSError):
                    cut()
        self._is_watching = False  # first, so that a call which begins now is either seen or wakes the loop
        self._is_watching = bool(self._calls)
        return 0.1 if self._is_watching else None


def event_stream(events: Iterator[bytes]) -> flask.Response:
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return flask.Response(events, content_type="text/event-stream; charset=utf-8", headers=headers)


def _fetch_tokens(dialer: Dialer, worker: Server, receipt: Receipt) -> None:
    """For a request whose reply will not tell them."""
    with (
        contextlib.suppress(GpudError),
        contextlib.closing(dialer.client(worker.address, worker.id, worker.token, 1.0)) as client,
    ):
        reply = client.send("GET", f"{RECEIPTS_PATH}/{receipt.id}", allow_redirects=False)
        receipt.set_tokens(wire.decode(reply.content, TokenCounts))


def workers_refusal(status: int, body: bytes) -> GpudError:
    refusal = error_in(status, body)
    return refusal if status in (400, 429, 500, 503) else Unavailable(str(refusal))


def _read_piece(reply: http.client.HTTPResponse) -> bytes:
    """Only the last one is short."""
    piece = reply.read(PIECE_BYTES)
    if len(piece) < PIECE_BYTES and reply.length:
        raise ConnectionError("the reply broke off")
    return piece


def _pieces(upstream: Upstream, reply: http.client.HTTPResponse, piece: bytes) -> Iterator[bytes]:
    """An error here closes the client's connection, which tells it that the reply is not whole."""
    before = b""
    while len(piece) == PIECE_BYTES:
        yield piece
        before, piece = piece, _read_piece(reply)
    end = before + piece
    upstream.watch(b"{" + end[end.rfind(b'"usage":') :])
    yield piece


def _read_event(reply: http.client.HTTPResponse) -> bytes:
    """Only whole events are passed on, so that an error can follow any of them."""
    event = bytearray()
    while (line := reply.readline(max(MAX_EVENT_BYTES - len(event), 1))).endswith(b"\n"):
        if content := line.rstrip(b"\r\n"):
            event += content + b"\n"
        elif event:
            return bytes(event) + b"\n"
    raise ConnectionError("the stream broke off")


def _events(
    upstream: Upstream, request: InferenceRequest, reply: http.client.HTTPResponse, first: bytes
) -> Iterator[bytes]:
    event = first = upstream.edit(first)
    try:
        while not request.dialect.ends_stream(event):
            if event:
                yield event
            event = upstream.edit(_next_event(upstream, request, reply))
    except GpudError as error:
        event = upstream.edit(request.dialect.render_stream_error(error, first, event))
        request.receipt.failed = True
    yield event


def _next_event(upstream: Upstream, request: InferenceRequest, reply: http.client.HTTPResponse) -> bytes:
    try:
        return _read_event(reply)
    except BROKEN:
        request.interest.check()
        raise Unavailable(f"{upstream.title} was lost while it was answering") from None
