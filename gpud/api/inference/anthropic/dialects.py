"""/v1/messages and /v1/messages/count_tokens."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from gpud.api.http.routing import error_record
from gpud.api.inference.anthropic.replies import AssistantMessage, MessageEvent, MessageWriter, TokenCount
from gpud.api.inference.anthropic.requests import REFUSED, CountRequest, MessageRequest
from gpud.api.inference.blocks import named_event, read_seen
from gpud.api.inference.dialect import Dialect, GeneratingDialect, ImmediateDialect, Measurement, ParsedRequest
from gpud.api.inference.open_fields import read_request
from gpud.api.inference.whole import WholeChoice
from gpud.engine.generation import Delta, Generation, TextModel, TokenCounts, count_tokens
from gpud.engine.sampling.sampler import Sampling
from gpud.errors import GpudError

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class _Anthropic(Dialect):
    """Errors, streams and usage as these routes have them."""

    def render_error(self, error: GpudError) -> object:
        return {"type": "error", "error": _problem(error)}

    def render_stream_error(self, error: GpudError, first: bytes, last: bytes) -> bytes:
        return named_event("error", error=_problem(error))

    def ends_stream(self, event: bytes) -> bool:
        return read_seen(event, _SeenMessage).type in ("message_stop", "error")

    def measure(self, data: bytes) -> Measurement:
        seen: _SeenMessage = read_seen(data, _SeenMessage)
        usage = (seen.message or seen).usage
        choices = [0] if seen.type == "content_block_delta" else []
        return Measurement(choices, usage.counts if usage else None, failed=seen.error is not None)


class MessageDialect(_Anthropic, GeneratingDialect[str]):
    """Its style is the model's name."""

    path, summary = "/v1/messages", "Answer a chat, as Anthropic's Messages API does"
    request_type, reply_type, event_data = MessageRequest, AssistantMessage, (MessageEvent,)

    def parse(self, fields: dict[str, Any], defaults: Sampling) -> ParsedRequest[str]:
        request = read_request(fields, MessageRequest, REFUSED)
        return ParsedRequest(request.for_engine(defaults), request.stream, request.model or "")

    def render_stream(self, style: str, generation: Generation, deltas: Iterator[Delta]) -> Iterator[bytes]:
        return MessageWriter(style, generation).stream(deltas)

    def render_whole(self, style: str, generation: Generation, choices: Sequence[WholeChoice]) -> object:
        return MessageWriter(style, generation).whole(choices[0])


class CountDialect(_Anthropic, ImmediateDialect):
    path, summary = "/v1/messages/count_tokens", "Count the tokens of a request for a message"
    request_type, reply_type = CountRequest, TokenCount

    def answer(self, fields: dict[str, Any], model: TextModel, caller: str) -> TokenCount:
        return TokenCount(count_tokens(model, read_request(fields, CountRequest, REFUSED).conversation(), caller))


def _problem(error: GpudError) -> dict[str, object]:
    """With gpud's `code` and `param`, by which a controller knows a worker's error."""
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    problem: dict[str, object] = {**error_record(error)["error"], "type": kind}
    if error.param:
        problem["param"] = error.param
    if error.param == "thread":  # the client's tool runner asks for one, and on this code goes on without it
        problem["details"] = {"error_code": "thread_unsupported_request"}
    return problem


class _SeenMessageUsage(Struct):
    input_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens: int | None = None

    @property
    def counts(self) -> TokenCounts:
        cached = self.cache_read_input_tokens or 0
        computed = (self.input_tokens or 0) + (self.cache_creation_input_tokens or 0)
        return TokenCounts(prompt=computed + cached, cached=cached, output=self.output_tokens or 0)


class _SeenMessage(Struct):
    """As much of another server's reply, or of one event, as is measured."""

    type: str = ""
    message: "_SeenMessage | None" = None
    usage: _SeenMessageUsage | None = None
    error: Any = None
