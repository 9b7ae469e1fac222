"""Answers a request from an instance of the builtin backend."""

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
from gpud.api.inference.dialect import GeneratingDialect, ImmediateDialect, InferenceRequest
from gpud.api.inference.relay import Interrupted, event_stream
from gpud.api.inference.whole import WHOLE_REPLY_BYTES, WholeChoice, gather
from gpud.engine.generation import Delta, Engine, Generation
from gpud.errors import GpudError, NoLiveCopy, Unavailable
from gpud.worker.instance import BuiltinInstance


class BuiltinBackend:
    """Has a dialect parse the request, runs it, and has the dialect write the reply."""

    def __init__(self, turns: InterpreterTurns) -> None:
        self._turns = turns
        self._whole_replies = Quota(WHOLE_REPLY_BYTES)

    def answer(self, instance: BuiltinInstance, request: InferenceRequest, late: bool) -> flask.Response:
        dialect = request.dialect
        with contextlib.ExitStack() as running:
            engine = running.enter_context(instance.serve(late))
            with self._turns.take(request.caller):
                request.interest.check()  # it may have waited long
                if isinstance(dialect, ImmediateDialect):
                    return respond(dialect.answer(parse_fields(request.fields), engine, request.caller))
                assert isinstance(dialect, GeneratingDialect)
                generation, stream, style = _start(engine, dialect, request)
            running.callback(generation.close)
            request.receipt.read_tokens = lambda: generation.counts
            deltas = _deltas(generation, request)
            if not stream:
                return self._whole(partial(dialect.render_whole, style, generation), deltas, request.caller)
            first = next(deltas)  # a failure up to here still gets its own status
            events = dialect.render_stream(style, generation, itertools.chain([first], deltas))
            return held_until_sent(event_stream(_ending_in_any_error(events, request)), running)

    def _whole(
        self, render: Callable[[list[WholeChoice]], object], deltas: Iterator[Delta], caller: str
    ) -> flask.Response:
        with contextlib.ExitStack() as stack:
            memory = stack.enter_context(contextlib.closing(Holding(self._whole_replies, caller)))
            return held_until_sent(respond_in_pieces(render(gather(deltas, memory)), self._turns, caller), stack)


def _start(engine: Engine, dialect: GeneratingDialect[Any], request: InferenceRequest) -> tuple[Generation, bool, Any]:
    """The parsed body, which may take thirty times its text, does not outlive this call."""
    parsed = dialect.parse(parse_fields(request.fields), engine.default_sampling)
    generation = Generation(engine, dataclasses.replace(parsed.generation, caller=request.caller))
    return generation, parsed.stream, parsed.style


def _deltas(generation: Generation, request: InferenceRequest) -> Iterator[Delta]:
    try:
        yield from generation.deltas(request.interest.check)
    except NoLiveCopy:
        raise
    except Unavailable as error:
        raise Interrupted(str(error)) from None


def _ending_in_any_error(events: Iterator[bytes], request: InferenceRequest) -> Iterator[bytes]:
    first = last = b""
    try:
        for last in events:
            first = first or last
            yield last
    except GpudError as error:
        request.receipt.failed = True
        yield request.dialect.render_stream_error(error, first, last)
