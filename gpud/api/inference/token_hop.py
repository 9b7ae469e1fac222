"""The hop between a request's entrance and a builtin instance on another worker. It carries tokens, and no text.

A job is posted as MessagePack. The reply is a stream of frames, each a length and then a batch or a failure. One comes
at once, and at least every `BEAT_SECONDS` from then on, so silence means a worker that is frozen or cut off.
"""

import contextlib
import math
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from http.client import HTTPResponse
from typing import NamedTuple, TypeVar

import flask
import msgspec
from msgspec import msgpack

from gpud.api.http.access import CALLER_HEADER, Interest, current_caller
from gpud.api.http.request_limit import RequestLimit, held_until_sent
from gpud.api.http.routing import Routes
from gpud.api.http.turns import InterpreterTurns
from gpud.api.inference.balancer import Offer
from gpud.api.inference.instance_stream import InstanceLost, InstanceStream, OwnInstances
from gpud.api.inference.relay import BROKEN, Relay, workers_refusal
from gpud.dialer import Dialer, PeerConnection
from gpud.engine.constraints.guide import BadGrammar
from gpud.engine.token_stream import TokenBatch, TokenJob
from gpud.errors import GpudError, Invalid, Unavailable, from_reply
from gpud.protocol.directory import Server
from gpud.tokens import RELAY

T = TypeVar("T")
TOKENS_PATH = "/api/v1/tokens"
MEDIA_TYPE = "application/msgpack"
BEAT_SECONDS = 0.4
SILENT_SECONDS = 2.0
"""After so long without a frame, a job moves if there is another worker to go to."""
DEAD_SECONDS = 15.0
"""After so long it gives up on this one in any case."""


class _Order(NamedTuple):
    name: str
    """Random, and known only to the entrance."""
    model: int
    instance: str
    job: TokenJob


class _Inquiry(NamedTuple):
    model: int
    instance: str
    prompt: bytes
    cache_salt: str


class _Ending(NamedTuple):
    name: str
    choice: int


class _Failure(NamedTuple):
    status: int
    message: str
    code: str | None
    param: str | None

    def error(self) -> GpudError:
        own = {kind.code: kind for kind in (InstanceLost, BadGrammar)}.get(self.code or "")
        return own(self.message) if own else from_reply(*self)


_FRAME = msgpack.Decoder(TokenBatch | _Failure)


def add_token_hop(route: Routes, instances: OwnInstances, places: RequestLimit, turns: InterpreterTurns) -> None:
    """The worker's end. The entrance sees to the key's limits and its usage."""
    streams: dict[str, InstanceStream] = {}

    @route(f"POST {TOKENS_PATH}", MEDIA_TYPE, body=MEDIA_TYPE, roles=[RELAY])
    def tokens() -> flask.Response:
        caller, order = current_caller().id, _read(_Order)

        def answer() -> flask.Response:
            with contextlib.ExitStack() as stack:
                stack.enter_context(turns.open_work(caller))
                streams[order.name] = stream = instances.open(order.model, order.instance, caller, order.job)
                stack.callback(stream.close)
                stack.callback(streams.pop, order.name, None)
                return held_until_sent(flask.Response(_frames(stream, Interest()), content_type=MEDIA_TYPE), stack)

        return places.through(answer, caller)

    @route(f"POST {TOKENS_PATH}/end", MEDIA_TYPE, body=MEDIA_TYPE, roles=[RELAY])
    def end() -> flask.Response:
        ending = _read(_Ending)
        if stream := streams.get(ending.name):
            stream.end(ending.choice)
        return flask.Response(msgpack.encode(None), content_type=MEDIA_TYPE)

    @route(f"POST {TOKENS_PATH}/offer", MEDIA_TYPE, body=MEDIA_TYPE, roles=[RELAY])
    def offer() -> flask.Response:
        asked = _read(_Inquiry)
        found = instances.offer(asked.model, asked.instance, current_caller().id, asked.prompt, asked.cache_salt)
        return flask.Response(msgpack.encode(found), content_type=MEDIA_TYPE)


def _read(kind: type[T]) -> T:
    try:
        return msgpack.decode(flask.request.get_data(cache=False), type=kind)
    except msgspec.DecodeError as error:
        raise Invalid(f"the body is not what another gpud daemon sends here: {error}") from None


def _frames(stream: InstanceStream, interest: Interest) -> Iterator[bytes]:
    """The first goes before any work, so that the entrance knows where a job was that kills this worker."""
    sent, sent_at = TokenBatch(), time.monotonic()
    yield _frame(sent)
    try:
        while not sent.is_last and not interest.is_over():
            batch = stream.receive()
            is_news = (batch.is_on_trial, batch.is_leaving) != (sent.is_on_trial, sent.is_leaving)
            if batch.events or batch.is_last or is_news or time.monotonic() - sent_at >= BEAT_SECONDS:
                sent, sent_at = batch, time.monotonic()
                yield _frame(batch)
    except GpudError as error:
        yield _frame(_Failure(error.status, str(error), error.code, error.param))


def _frame(content: TokenBatch | _Failure) -> bytes:
    data = msgpack.encode(content)
    return len(data).to_bytes(4) + data


class NoAnswer(Unavailable):
    """The connection to a worker has failed."""

    def __init__(self, message: str, waited_since: float) -> None:
        super().__init__(message)
        self.was_silent = time.monotonic() - waited_since >= SILENT_SECONDS
        """It was neither refused nor closed, so the worker may be frozen."""


class _StreamLost(NoAnswer, InstanceLost):
    """That, after the worker had taken the job."""


class _Call:
    """One request to a worker, which is sent at once. Its reply is read when it is needed."""

    def __init__(self, dialer: Dialer, server: Server, caller: str, path: str, body: object) -> None:
        self._server = server
        headers = {"Authorization": f"Bearer {server.token}", CALLER_HEADER: caller, "Content-Type": MEDIA_TYPE}
        self._began = time.monotonic()
        with self._reaching():
            self.connection: PeerConnection = dialer.connect(server.address, server.id, SILENT_SECONDS)
        with contextlib.ExitStack() as stack, self._reaching():
            stack.callback(self.close)
            self.connection.request("POST", TOKENS_PATH + path, msgpack.encode(body), headers)
            stack.pop_all()

    def reply(self) -> HTTPResponse:
        with self._reaching():
            reply = self.connection.getresponse()
            refusal = reply.read() if reply.status != 200 else None
        if refusal is not None:
            raise workers_refusal(reply.status, refusal)
        return reply

    def result(self, kind: type[T]) -> T:
        with contextlib.closing(self), self.reply() as reply, self._reaching():
            return msgpack.decode(reply.read(), type=kind)

    def close(self) -> None:
        self.connection.close()

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (*BROKEN, Unavailable, msgspec.DecodeError) as error:
            raise NoAnswer(f"worker {self._server.name} did not answer: {error}", self._began) from None


def ask_for_offers(
    dialer: Dialer,
    servers: Iterable[Server],
    model: int,
    caller: str,
    job: TokenJob,
    on_failure: Callable[[Server, GpudError], None],
) -> dict[Server, Offer]:
    """All at once. Those that make none are left out."""

    @contextlib.contextmanager
    def left_out_on_failure(server: Server) -> Iterator[None]:
        try:
            yield
        except GpudError as error:
            on_failure(server, error)

    calls, offers = {}, {}
    for server in servers:
        with left_out_on_failure(server):
            calls[server] = _Call(
                dialer, server, caller, "/offer", _Inquiry(model, server.instance, job.prompts[0], job.cache_salt)
            )
    for server, call in calls.items():
        with left_out_on_failure(server):
            offers[server] = call.result(Offer)
    return offers


class RemoteStream:
    """The entrance's end: a `TokenSource` that is an `InstanceStream` on another worker."""

    def __init__(
        self, relay: Relay, server: Server, model: int, caller: str, job: TokenJob, give_up: Callable[[bool], bool]
    ) -> None:
        """Returns once the worker has taken the job. Another thread asks `give_up`, saying whether that is silent."""
        self._dialer, self._server, self._caller, self._name = relay.dialer, server, caller, secrets.token_hex(16)
        self._unfinished = set(range(len(job.prompts) * job.choices)) - job.ended
        self._is_over, self._waits_since = False, time.monotonic()
        with contextlib.ExitStack() as stack:
            call = _Call(relay.dialer, server, caller, "", _Order(self._name, model, server.instance, job))
            stack.callback(call.close)
            self._line = call.connection.sock
            self._line.settimeout(DEAD_SECONDS)
            stack.enter_context(relay.watch(call.connection.cut, lambda: give_up(self._is_silent)))
            self._reply = stack.enter_context(call.reply())
            self._held = stack.pop_all()
        self._waits_since = math.inf

    @property
    def _is_silent(self) -> bool:
        return time.monotonic() - self._waits_since >= SILENT_SECONDS

    def receive(self) -> TokenBatch:
        self._waits_since = time.monotonic()
        try:
            frame = _FRAME.decode(self._reply.read(int.from_bytes(self._reply.read(4))))
        except (*BROKEN, msgspec.DecodeError):
            raise _StreamLost(
                f"worker {self._server.name} was lost while it was answering", self._waits_since
            ) from None
        self._waits_since = math.inf
        if isinstance(frame, _Failure):
            self._is_over = True
            raise frame.error()
        self._is_over = frame.is_last
        self._unfinished.difference_update(event.choice for event in frame.events if event.finish)
        batch: TokenBatch = frame
        return batch

    def end(self, choice: int) -> None:
        """Hanging up ends the last one. If the call for another fails, the stream will show why."""
        if choice not in self._unfinished:
            return
        self._unfinished.remove(choice)
        if not self._unfinished:
            self.close()
            return
        try:
            _Call(self._dialer, self._server, self._caller, "/end", _Ending(self._name, choice)).result(type(None))
        except GpudError:
            self._unfinished.clear()  # so that no other choice waits for such a call

    def close(self) -> None:
        """A reply that is read to its end leaves the connection open for the next job."""
        with self._held, contextlib.suppress(*BROKEN):
            if self._is_over:
                self._is_over = False
                self._line.settimeout(BEAT_SECONDS)
                self._reply.read()
