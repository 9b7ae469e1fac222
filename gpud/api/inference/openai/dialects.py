"""/v1/completions and /v1/chat/completions, and the two routes that only outside engines answer."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from gpud.api.http.json_bodies import Fields, as_field, parse_field
from gpud.api.http.openapi import Error
from gpud.api.inference.dialect import Dialect, GeneratingDialect, ImmediateDialect, Measurement, ParsedRequest
from gpud.api.inference.openai.errors import openai_error
from gpud.api.inference.openai.replies import DONE, ChatWriter, Completion, CompletionWriter, Writer, event
from gpud.api.inference.openai.requests import ChatRequest, CompletionRequest, ReplyOptions, parse_request
from gpud.api.inference.whole import WholeChoice
from gpud.engine.generation import Delta, Generation, TextModel, TokenCounts
from gpud.engine.sampling.sampler import Sampling
from gpud.errors import GpudError, Invalid


class _OpenAi(Dialect):
    """Errors, streams and usage as these routes have them."""

    def render_error(self, error: GpudError) -> object:
        return openai_error(error)

    def render_stream_error(self, error: GpudError, first: bytes, last: bytes) -> bytes:
        return event(openai_error(error)) + DONE

    def ends_stream(self, event: bytes) -> bool:
        return event.removeprefix(b"data:").strip() == b"[DONE]"

    def measure(self, data: bytes) -> Measurement:
        reply = _read_seen(data)
        choices = [choice.index for choice in reply.choices if choice.has_token] if data.startswith(b"data:") else []
        return Measurement(choices, reply.usage.counts if reply.usage else None, failed=reply.error is not None)


class _Writing(_OpenAi, GeneratingDialect[ReplyOptions]):
    request_type: type[CompletionRequest | ChatRequest]
    reply_type = Completion
    event_data = (Completion, Error, "[DONE]")
    writer: type[Writer]

    def parse(self, fields: dict[str, Any], defaults: Sampling) -> ParsedRequest[ReplyOptions]:
        request = parse_request(fields, self.request_type)
        return ParsedRequest(request.for_engine(defaults), request.stream, request.reply_options())

    def render_stream(self, style: ReplyOptions, generation: Generation, deltas: Iterator[Delta]) -> Iterator[bytes]:
        return self.writer(style, generation).events(deltas)

    def render_whole(self, style: ReplyOptions, generation: Generation, choices: Sequence[WholeChoice]) -> object:
        return self.writer(style, generation).whole(choices)

    def fields_for_usage(self, fields: Fields) -> Fields:
        options = parse_field(fields, "stream_options") or {}
        if parse_field(fields, "stream") is not True or not isinstance(options, dict) or options.get("include_usage"):
            return {}
        return {"stream_options": as_field(options | {"include_usage": True})}

    def is_only_usage(self, event: bytes) -> bool:
        reply = _read_seen(event)
        return reply.usage is not None and not reply.choices and reply.error is None


class CompletionDialect(_Writing):
    path, summary = "/v1/completions", "Continue a prompt"
    request_type, writer = CompletionRequest, CompletionWriter


class ChatDialect(_Writing):
    path, summary = "/v1/chat/completions", "Answer a chat"
    request_type, writer = ChatRequest, ChatWriter


class _PassedOn(_OpenAi, ImmediateDialect):
    request_type = reply_type = dict[str, Any]

    def answer(self, fields: dict[str, Any], model: TextModel, caller: str) -> object:
        raise Invalid(
            f"{fields['model']} has the builtin backend, which only writes text; "
            f"{self.path} needs a model that is deployed with an outside engine, such as llama.cpp",
            "model",
        )


class EmbeddingDialect(_PassedOn):
    path, summary = "/v1/embeddings", "Embed texts, with an outside engine"


class RerankDialect(_PassedOn):
    path, summary = "/v1/rerank", "Rank documents for a query, with an outside engine"


class _SeenDetails(Struct):
    cached_tokens: int | None = None


class _SeenUsage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _SeenDetails | None = None

    @property
    def counts(self) -> TokenCounts:
        cached = (self.prompt_tokens_details or _SeenDetails()).cached_tokens
        return TokenCounts(prompt=self.prompt_tokens or 0, cached=cached or 0, output=self.completion_tokens or 0)


class _SeenChoice(Struct):
    index: int = 0
    text: str | None = None
    delta: dict[str, Any] | None = None

    @property
    def has_token(self) -> bool:
        return bool(self.text) or any(value for key, value in (self.delta or {}).items() if key != "role")


class _SeenReply(Struct):
    """As much of an outside engine's reply, or of one event, as is measured."""

    choices: list[_SeenChoice] = []
    usage: _SeenUsage | None = None
    error: Any = None


def _read_seen(data: bytes) -> _SeenReply:
    try:
        return msgspec.json.decode(data.removeprefix(b"data:").removesuffix(DONE), type=_SeenReply)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return _SeenReply()  # a comment, or something else that the client gets all the same
