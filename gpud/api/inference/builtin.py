"""Answers a request for a model of the builtin backend. All its text is handled here, at its entrance."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import flask

from gpud.api.http.json_bodies import parse_fields
from gpud.api.http.json_replies import respond_in_pieces
from gpud.api.http.quota import Holding, Quota
from gpud.api.http.request_limit import held_until_sent
from gpud.api.http.routing import respond
from gpud.api.http.turns import InterpreterTurns
from gpud.api.inference.dialect import KEEP_ALIVE, GeneratingDialect, ImmediateDialect, InferenceRequest
from gpud.api.inference.instance_stream import InstanceLost, InstanceStream
from gpud.api.inference.journey import Journey, Outage, Roads
from gpud.api.inference.relay import Interrupted, event_stream
from gpud.api.inference.text_models import TextModels
from gpud.api.inference.whole import WHOLE_REPLY_BYTES, WholeChoice, WholeReply
from gpud.engine.constraints.guide import BadGrammar
from gpud.engine.generation import PAUSE, Delta, Generation, TextModel
from gpud.engine.token_stream import TokenSource
from gpud.errors import GpudError, Unavailable
from gpud.protocol import wire
from gpud.protocol.directory import DirectoryEntry
from gpud.worker.instance import BuiltinInstance


class BuiltinBackend:
    """Has a dialect parse the request, gets its tokens from instances, and has the dialect write the reply."""

    def __init__(self, roads: Roads, texts: TextModels, turns: InterpreterTurns) -> None:
        self._roads, self._texts, self._turns = roads, texts, turns
        self._whole_replies = Quota(WHOLE_REPLY_BYTES)

    def answer(self, entry: DirectoryEntry, request: InferenceRequest) -> flask.Response:
        """From whichever instances it takes."""

        def set_out(generation: Generation) -> Journey:
            return Journey(self._roads, request, entry.id, generation.job, generation.topic)

        return self._answer(self._await_text(entry, request), request, set_out)

    def answer_at(self, instance: BuiltinInstance, request: InferenceRequest, late: bool) -> flask.Response:
        """For a caller who has chosen this instance, and sees to its loss. See `OpenRequests.admit` for `late`."""
        if (engine := instance.engine) is None:
            raise Unavailable(f"instance {instance.target.name} is stopping")

        def set_out(generation: Generation) -> InstanceStream:
            return InstanceStream(instance, generation.job, request.caller, self._turns, late)

        return self._answer(TextModel(engine.text, engine.vocab, engine.context), request, set_out)

    def _await_text(self, entry: DirectoryEntry, request: InferenceRequest) -> TextModel:
        """A daemon that has yet to load the tokenizer may have to wait for an instance, to get it from."""
        outage = Outage(self._roads, request.model, entry.id)
        while True:
            try:
                return self._texts.of(request.model, entry)
            except Unavailable as cause:
                request.interest.check()
                entry = outage.wait(cause)

    def _answer(
        self, model: TextModel, request: InferenceRequest, set_out: Callable[[Generation], TokenSource]
    ) -> flask.Response:
        dialect = request.dialect
        with self._turns.take(request.caller):
            request.interest.check()  # it may have waited long
            if isinstance(dialect, ImmediateDialect):
                return respond(dialect.answer(parse_fields(request.fields), model, request.caller))
            assert isinstance(dialect, GeneratingDialect)
            generation, stream, style = _start(model, dialect, request)
        request.receipt.read_tokens = lambda: generation.counts
        with contextlib.ExitStack() as stack:
            source = stack.enter_context(contextlib.closing(set_out(generation)))
            deltas = self._deltas(generation, source, request)
            if stream:
                first = next(delta for delta in deltas if delta is not PAUSE or _awaits_replacement(source))
                events = dialect.render_stream(style, generation, itertools.chain([first], deltas))
                return held_until_sent(event_stream(_ending_in_any_error(events, request)), stack)
            memory = stack.enter_context(contextlib.closing(Holding(self._whole_replies, request.caller)))
            reply, render = WholeReply(memory), partial(dialect.render_whole, style, generation)
            while not reply.gather(deltas):
                if _awaits_replacement(source):
                    pieces = self._after_blanks(reply, deltas, render, request)
                    return held_until_sent(flask.Response(pieces, content_type="application/json"), stack)
            return held_until_sent(respond_in_pieces(render(reply.choices), self._turns, request.caller), stack)

    def _deltas(self, generation: Generation, source: TokenSource, request: InferenceRequest) -> Iterator[Delta]:
        try:
            deltas = generation.deltas(source, request.interest.check)
            # A coordinator reads the stream that it passes on, and is sent nothing but events.
            yield from deltas if isinstance(source, Journey) else (delta for delta in deltas if delta is not PAUSE)
        except InstanceLost as error:
            raise Interrupted(str(error)) from None
        except BadGrammar as fault:
            with self._turns.take(request.caller):
                raise generation.explain(fault) from None
        finally:
            source.close()  # a reply that is read slowly keeps no instance waiting

    def _after_blanks(
        self,
        reply: WholeReply,
        deltas: Iterator[Delta],
        render: Callable[[list[WholeChoice]], object],
        request: InferenceRequest,
    ) -> Iterator[bytes]:
        """JSON may begin with blanks. Its status has then been sent, so a failure must break the connection."""
        try:
            yield from (b" ", b" ")  # a piece is sent only once another follows
            while not reply.gather(deltas):
                yield b" "
        except GpudError as error:
            request.receipt.failed = True
            yield from (wire.encode(request.dialect.render_error(error)), b"\n")
            raise
        yield from respond_in_pieces(render(reply.choices), self._turns, request.caller).iter_encoded()


def _awaits_replacement(source: TokenSource) -> bool:
    """Only then is a reply begun without a token. Until it is begun, a failure still gets its own status."""
    return isinstance(source, Journey) and source.awaits_replacement


def _start(
    model: TextModel, dialect: GeneratingDialect[Any], request: InferenceRequest
) -> tuple[Generation, bool, Any]:
    """The parsed body, which may take thirty times its text, does not outlive this call."""
    parsed = dialect.parse(parse_fields(request.fields), model.default_sampling)
    generation = Generation(model, dataclasses.replace(parsed.generation, caller=request.caller))
    return generation, parsed.stream, parsed.style


def _ending_in_any_error(events: Iterator[bytes], request: InferenceRequest) -> Iterator[bytes]:
    first = last = b""
    try:
        for event in events:
            if event is not KEEP_ALIVE:
                first, last = first or event, event
            yield event
    except GpudError as error:
        request.receipt.failed = True
        yield request.dialect.render_stream_error(error, first, last)
