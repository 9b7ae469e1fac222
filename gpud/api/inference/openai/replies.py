"""OpenAI's replies, whole or as server-sent events."""

import secrets
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from gpud.api.http.routing import error_body
from gpud.api.inference.openai.requests import ChatRequest, CompletionRequest, StreamOptions
from gpud.engine.generation import Delta, Generation, GenerationRequest
from gpud.engine.text.output_parser import Parts
from gpud.engine.text.tokenizer import Tokenizer
from gpud.errors import GpudError
from gpud.protocol import wire

DONE = b"data: [DONE]\n\n"
_NOTHING = Parts()
_PULSE_TOKENS = 32
"""A long tool call is held back until it is whole. Empty events meanwhile keep clients and proxies from giving up."""


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]


class CalledFunction(Struct):
    name: str
    arguments: str


class ToolCall(Struct, kw_only=True):
    index: int | UnsetType = UNSET
    id: str
    type: str = "function"
    function: CalledFunction


class ReplyMessage(Struct, kw_only=True):
    """Clients know the reasoning under two names. A call is never split between deltas."""

    role: str | UnsetType = UNSET
    content: str | None = ""
    reasoning_content: str | UnsetType = UNSET
    reasoning: str | UnsetType = UNSET
    tool_calls: list[ToolCall] | UnsetType = UNSET


class Choice(Struct, kw_only=True):
    """A completion's has `text`. A chat's has `message`, or `delta` in a stream."""

    index: int
    text: str | UnsetType = UNSET
    message: ReplyMessage | UnsetType = UNSET
    delta: ReplyMessage | UnsetType = UNSET
    logprobs: dict[str, Any] | None = None
    finish_reason: str | None = None
    token_ids: list[int] | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET


class Completion(Struct, kw_only=True):
    id: str
    object: str
    created: int
    model: str
    choices: list[Choice]
    usage: Usage | UnsetType = UNSET


class Writer:
    def __init__(
        self,
        model: str,
        request: CompletionRequest | ChatRequest,
        order: GenerationRequest,
        text: Tokenizer,
        generation: Generation,
    ) -> None:
        self._request, self._order, self._text, self._generation = request, order, text, generation
        self._chat = isinstance(request, ChatRequest)
        kind = "chat.completion" + ".chunk" * request.stream if self._chat else "text_completion"
        prefix = "chatcmpl" if self._chat else "cmpl"
        self._head = {
            "id": f"{prefix}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        self._calls: Counter[int] = Counter()

    def whole(self, pieces: Iterable[Delta]) -> Completion:
        groups: dict[int, list[Delta]] = {}
        for piece in pieces:
            groups.setdefault(piece.choice, []).append(piece)
        return self._reply([self._choice(groups[n], first=True) for n in sorted(groups)], usage=True)

    def events(self, pieces: Iterable[Delta]) -> Iterator[bytes]:
        options, begun = self._request.stream_options or StreamOptions(), set()
        silent = self._order.sampling.logprobs is None and not self._request.return_token_ids
        try:
            for count, piece in enumerate(pieces):
                first = piece.choice not in begun
                begun.add(piece.choice)
                if first or piece.parts != _NOTHING or piece.finish or not silent or not count % _PULSE_TOKENS:
                    yield event(self._reply([self._choice([piece], first)], bool(options.continuous_usage_stats)))
            if options.include_usage:
                yield event(self._reply([], usage=True))
        except GpudError as error:
            yield error_event(error)
        yield DONE

    def _reply(self, choices: list[Choice], usage: bool) -> Completion:
        reply = Completion(**self._head, choices=choices)  # type: ignore[arg-type]
        if usage:
            read, written = self._generation.prompt_tokens, self._generation.completion_tokens
            reply.usage = Usage(read, written, read + written, {"cached_tokens": self._generation.cached_tokens})
        return reply

    def _choice(self, pieces: Sequence[Delta], first: bool) -> Choice:
        request, parts = self._request, pieces[0].parts if len(pieces) == 1 else _joined([p.parts for p in pieces])
        choice = Choice(index=pieces[0].choice, finish_reason=pieces[-1].finish)
        prompt = self._generation.prompts[choice.index // self._order.choices]
        if isinstance(request, CompletionRequest):
            echo = self._text.decode(prompt, self._order.skip_special_tokens) if request.echo and first else ""
            choice.text = echo + parts.content
        elif request.stream:
            choice.delta = self._message(choice.index, parts, first)
        else:
            choice.message = self._message(choice.index, parts, first)
        if request.return_token_ids:
            choice.token_ids = [piece.pick.token for piece in pieces]
            choice.prompt_token_ids = prompt if first else UNSET
        if self._order.sampling.logprobs is not None:
            choice.logprobs = self._chat_logprobs(pieces) if self._chat else self._completion_logprobs(pieces)
        return choice

    def _message(self, choice: int, parts: Parts, first: bool) -> ReplyMessage:
        message = ReplyMessage(role="assistant" if first else UNSET, content=parts.content)
        if parts.reasoning:
            message.reasoning_content = message.reasoning = parts.reasoning
        if parts.calls:
            message.content = parts.content or None
            message.tool_calls = [
                ToolCall(
                    index=index if self._request.stream else UNSET,
                    id=f"call_{secrets.token_hex(12)}",
                    function=CalledFunction(call.name, call.arguments),
                )
                for index, call in enumerate(parts.calls, self._calls[choice])
            ]
            self._calls[choice] += len(parts.calls)
        return message

    def _chat_logprobs(self, pieces: Sequence[Delta]) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            return {"token": self._label(token), "logprob": logprob, "bytes": list(self._text.token_bytes(token))}

        picks = [piece.pick for piece in pieces]
        content = [entry(p.token, p.logprob) | {"top_logprobs": [entry(*pair) for pair in p.likeliest]} for p in picks]
        return {"content": content, "token_logprobs": [pick.logprob for pick in picks]}

    def _completion_logprobs(self, pieces: Sequence[Delta]) -> dict[str, Any]:
        picks = [piece.pick for piece in pieces]
        return {
            "tokens": [self._label(pick.token) for pick in picks],
            "token_logprobs": [pick.logprob for pick in picks],
            "top_logprobs": [
                {self._label(token): logprob for token, logprob in (*pick.likeliest, (pick.token, pick.logprob))}
                for pick in picks
            ],
            "text_offset": [piece.offset for piece in pieces],
        }

    def _label(self, token: int) -> str:
        """A part of a character is spelt out as OpenAI does, so that two such tokens never share a label."""
        data = self._text.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _joined(parts: list[Parts]) -> Parts:
    reasoning, content = "".join(part.reasoning for part in parts), "".join(part.content for part in parts)
    return Parts(reasoning, content, [call for part in parts for call in part.calls])


def event(record: object) -> bytes:
    return b"data: " + wire.encode(record) + b"\n\n"


def error_event(error: GpudError) -> bytes:
    return event(error_body(str(error), error.type))
