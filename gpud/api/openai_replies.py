"""OpenAI's replies, whole or as server-sent events."""

import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from gpud import wire
from gpud.api.openai_requests import ChatRequest, CompletionRequest, StreamOptions
from gpud.api.routing import error_body
from gpud.engine.generation import Generation, Order, Piece
from gpud.engine.text import Text
from gpud.errors import GpudError

DONE = b"data: [DONE]\n\n"


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]


class Choice(Struct, kw_only=True):
    """A completion's has `text`. A chat's has `message`, or `delta` in a stream."""

    index: int
    text: str | UnsetType = UNSET
    message: dict[str, str] | UnsetType = UNSET
    delta: dict[str, str] | UnsetType = UNSET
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
        self, model: str, request: CompletionRequest | ChatRequest, order: Order, text: Text, generation: Generation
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

    def whole(self, pieces: Iterable[Piece]) -> Completion:
        groups: dict[int, list[Piece]] = {}
        for piece in pieces:
            groups.setdefault(piece.choice, []).append(piece)
        return self._reply([self._choice(groups[n], first=True) for n in sorted(groups)], usage=True)

    def events(self, pieces: Iterable[Piece]) -> Iterator[bytes]:
        options, begun = self._request.stream_options or StreamOptions(), set()
        silent = self._order.sampling.logprobs is None and not self._request.return_token_ids
        try:
            for piece in pieces:
                first = piece.choice not in begun
                begun.add(piece.choice)
                if first or piece.text or piece.finish or not silent:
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

    def _choice(self, pieces: Sequence[Piece], first: bool) -> Choice:
        request, text = self._request, "".join(piece.text for piece in pieces)
        choice = Choice(index=pieces[0].choice, finish_reason=pieces[-1].finish)
        prompt = self._generation.prompts[choice.index // self._order.choices]
        if isinstance(request, CompletionRequest):
            choice.text = (
                self._text.decode(prompt, request.skip_special_tokens) + text if request.echo and first else text
            )
        elif not request.stream:
            choice.message = {"role": "assistant", "content": text}
        else:
            choice.delta = {"role": "assistant", "content": text} if first else {"content": text}
        if request.return_token_ids:
            choice.token_ids = [piece.pick.token for piece in pieces]
            choice.prompt_token_ids = prompt if first else UNSET
        if self._order.sampling.logprobs is not None:
            choice.logprobs = self._chat_logprobs(pieces) if self._chat else self._completion_logprobs(pieces)
        return choice

    def _chat_logprobs(self, pieces: Sequence[Piece]) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            return {"token": self._label(token), "logprob": logprob, "bytes": list(self._text.token_bytes(token))}

        picks = [piece.pick for piece in pieces]
        content = [entry(p.token, p.logprob) | {"top_logprobs": [entry(*pair) for pair in p.likeliest]} for p in picks]
        return {"content": content, "token_logprobs": [pick.logprob for pick in picks]}

    def _completion_logprobs(self, pieces: Sequence[Piece]) -> dict[str, Any]:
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


def event(record: object) -> bytes:
    return b"data: " + wire.encode(record) + b"\n\n"


def error_event(error: GpudError) -> bytes:
    return event(error_body(str(error), error.type))
