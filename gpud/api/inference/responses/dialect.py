"""/v1/responses."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from gpud.api.inference.blocks import read_seen
from gpud.api.inference.dialect import GeneratingDialect, Measurement, ParsedRequest
from gpud.api.inference.open_fields import read_request
from gpud.api.inference.openai.errors import openai_error
from gpud.api.inference.responses.replies import ModelResponse, ResponseEvent, ResponseWriter, failure_events
from gpud.api.inference.responses.requests import REFUSED, ResponseRequest, ResponseStyle
from gpud.api.inference.whole import WholeChoice
from gpud.engine.generation import Delta, Generation, TokenCounts
from gpud.engine.sampling.sampler import Sampling
from gpud.errors import ContextExceeded, GpudError


class ResponseDialect(GeneratingDialect[ResponseStyle]):
    path, summary = "/v1/responses", "Answer a chat, as OpenAI's Responses API does"
    request_type, reply_type, event_data = ResponseRequest, ModelResponse, (ResponseEvent,)

    def parse(self, fields: dict[str, Any], defaults: Sampling) -> ParsedRequest[ResponseStyle]:
        request = read_request(fields, ResponseRequest, REFUSED)
        generation, style = request.for_engine(defaults, fields.get("metadata"))
        return ParsedRequest(generation, request.stream, style)

    def render_stream(self, style: ResponseStyle, generation: Generation, deltas: Iterator[Delta]) -> Iterator[bytes]:
        return ResponseWriter(style, generation).stream(deltas)

    def render_whole(self, style: ResponseStyle, generation: Generation, choices: Sequence[WholeChoice]) -> object:
        return ResponseWriter(style, generation).whole(choices[0])

    def render_error(self, error: GpudError) -> object:
        record = openai_error(error)
        if error.code == ContextExceeded.code:  # the engine knows a conversation as `messages`
            record["error"]["param"] = "input"
        return record

    def render_stream_error(self, error: GpudError, first: bytes, last: bytes) -> bytes:
        return failure_events(error, first, last)

    def ends_stream(self, event: bytes) -> bool:
        return read_seen(event, _SeenResponse).type in ("response.completed", "response.incomplete", "response.failed")

    def measure(self, data: bytes) -> Measurement:
        seen: _SeenResponse = read_seen(data, _SeenResponse)
        response = seen.response or seen
        counts = response.usage.counts if response.usage else None
        failed = seen.type == "error" or response.error is not None
        return Measurement([0] if seen.type.endswith(".delta") else [], counts, failed)


class _SeenInputDetails(Struct):
    cached_tokens: int | None = None


class _SeenResponseUsage(Struct):
    input_tokens: int | None = None
    input_tokens_details: _SeenInputDetails | None = None
    output_tokens: int | None = None

    @property
    def counts(self) -> TokenCounts:
        cached = (self.input_tokens_details or _SeenInputDetails()).cached_tokens
        return TokenCounts(prompt=self.input_tokens or 0, cached=cached or 0, output=self.output_tokens or 0)


class _SeenResponse(Struct):
    """As much of another server's reply, or of one event, as is measured."""

    type: str = ""
    response: "_SeenResponse | None" = None
    usage: _SeenResponseUsage | None = None
    error: Any = None
