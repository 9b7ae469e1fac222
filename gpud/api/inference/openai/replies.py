"""OpenAI's replies, whole or as server-sent events."""

import math
import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from gpud.api.inference.dialect import KEEP_ALIVE
from gpud.api.inference.openai.requests import ReplyOptions
from gpud.api.inference.whole import WholeChoice
from gpud.engine.generation import PAUSE, Delta, EndOfChoice, Generation
from gpud.engine.sampling.sampler import SampledToken
from gpud.engine.text.events import Content, Event, MoreArguments, Reasoning, ToolCall
from gpud.protocol import wire

Tokens = Iterable[tuple[SampledToken, int]]
"""Each with its offset in the text. They can be gone through more than once."""
DONE = b"data: [DONE]\n\n"
_PULSE_TOKENS = 32
"""A free tool call is held back until it is whole. Empty events meanwhile keep clients and proxies from giving up."""


class CompletionUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]


class CalledFunction(Struct, kw_only=True):
    name: str | UnsetType = UNSET
    arguments: str


class ReplyCall(Struct, kw_only=True):
    """In a stream, only the first part of a call has more than an index and arguments."""

    index: int | UnsetType = UNSET
    id: str | UnsetType = UNSET
    type: str | UnsetType = UNSET
    function: CalledFunction


class ReplyMessage(Struct, kw_only=True):
    """Clients know the reasoning under two names."""

    role: str | UnsetType = UNSET
    content: str | None = ""
    reasoning_content: str | UnsetType = UNSET
    reasoning: str | UnsetType = UNSET
    tool_calls: list[ReplyCall] | UnsetType = UNSET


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
    usage: CompletionUsage | UnsetType = UNSET


class Writer(ABC):
    """Writes one reply. A whole one's long lists are iterators, so that it is never in memory at once."""

    id_prefix: str
    whole_object: str
    event_object: str

    def __init__(self, options: ReplyOptions, generation: Generation) -> None:
        self._options, self._generation = options, generation
        self._id, self._created = f"{self.id_prefix}-{secrets.token_hex(12)}", int(time.time())
        self._tokens: Counter[int] = Counter()
        """How many of each choice have been written."""
        self._list: Any = list if options.stream else iter

    def whole(self, choices: Sequence[WholeChoice]) -> Completion:
        written = (self._choice(n, whole.events(), whole, whole.ending, first=True) for n, whole in enumerate(choices))
        return self._reply(written, with_usage=True)

    def events(self, deltas: Iterable[Delta]) -> Iterator[bytes]:
        streaming, begun = self._options.streaming, set()
        every_token = self._generation.with_logprobs or self._options.token_ids
        count = -1
        for delta in deltas:
            if delta is PAUSE:
                yield KEEP_ALIVE
                continue
            count += 1
            first = delta.choice not in begun
            begun.add(delta.choice)
            if first or delta.events or delta.ending or every_token or count % _PULSE_TOKENS == 0:
                choice = self._choice(delta.choice, delta.events, [(delta.token, delta.offset)], delta.ending, first)
                yield event(self._reply([choice], with_usage=bool(streaming.continuous_usage_stats)))
        if streaming.include_usage:
            yield event(self._reply([], with_usage=True))
        yield DONE

    def _reply(self, choices: Iterable[Choice], with_usage: bool) -> Completion:
        kind, model = self.event_object if self._options.stream else self.whole_object, self._options.model
        reply = Completion(id=self._id, object=kind, created=self._created, model=model, choices=self._list(choices))
        if with_usage:
            prompt, cached, output = self._generation.counts
            reply.usage = CompletionUsage(prompt, output, prompt + output, {"cached_tokens": cached})
        return reply

    def _choice(
        self, index: int, events: Sequence[Event], tokens: Tokens, ending: EndOfChoice | None, first: bool
    ) -> Choice:
        choice = Choice(index=index, finish_reason=ending.reason if ending else None)
        self._write(choice, events, first)
        if self._options.token_ids:
            choice.token_ids = self._generated(index, [token.token for token, _ in tokens])
            choice.prompt_token_ids = list(self._generation.prompt_of(index)) if first else UNSET
        if self._generation.with_logprobs:
            choice.logprobs = self._logprobs(tokens)
        return choice

    def _generated(self, index: int, tokens: list[int]) -> list[int]:
        """Those of a choice's next tokens that are not its prompt's."""
        echoed = len(self._generation.prompt_of(index)) if self._generation.scores_prompt else 0
        start = max(echoed - self._tokens[index], 0)
        self._tokens[index] += len(tokens)
        return tokens[start:]

    @abstractmethod
    def _write(self, choice: Choice, events: Sequence[Event], first: bool) -> None: ...

    @abstractmethod
    def _logprobs(self, tokens: Tokens) -> dict[str, Any]: ...


class CompletionWriter(Writer):
    id_prefix, whole_object, event_object = "cmpl", "text_completion", "text_completion"

    def _write(self, choice: Choice, events: Sequence[Event], first: bool) -> None:
        choice.text = _text_of(Content, events)
        if first and self._options.echo and not self._generation.scores_prompt:
            choice.text = self._generation.prompt_text(choice.index) + choice.text

    def _logprobs(self, tokens: Tokens) -> dict[str, Any]:
        spelling = self._generation.tokenizer.token_bytes

        def likeliest(token: SampledToken) -> dict[str, float] | None:
            if math.isnan(token.logprob):  # a prompt's first, whose own is written as null too
                return None
            pairs = (*token.likeliest, (token.token, token.logprob))
            return {_label(spelling(number)): logprob for number, logprob in pairs}

        return {
            "tokens": self._list(_label(spelling(token.token)) for token, _ in tokens),
            "token_logprobs": self._list(token.logprob for token, _ in tokens),
            "top_logprobs": self._list(likeliest(token) for token, _ in tokens),
            "text_offset": self._list(offset for _, offset in tokens),
        }


class ChatWriter(Writer):
    id_prefix, whole_object, event_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, options: ReplyOptions, generation: Generation) -> None:
        super().__init__(options, generation)
        self._calls: Counter[int] = Counter()
        """How many each choice has made."""

    def _write(self, choice: Choice, events: Sequence[Event], first: bool) -> None:
        message = ReplyMessage(role="assistant" if first else UNSET, content=_text_of(Content, events))
        if reasoning := _text_of(Reasoning, events):
            message.reasoning_content = message.reasoning = reasoning
        if calls := self._calls_in(choice.index, events):
            message.content, message.tool_calls = message.content or None, calls
        if self._options.stream:
            choice.delta = message
        else:
            choice.message = message

    def _calls_in(self, choice: int, events: Sequence[Event]) -> list[ReplyCall]:
        calls = []
        for event in events:
            if isinstance(event, ToolCall):
                calls.append(self._call(choice, event))
            elif isinstance(event, MoreArguments) and calls:
                calls[-1].function.arguments += event.text
            elif isinstance(event, MoreArguments) and event.text:
                calls.append(ReplyCall(index=self._calls[choice] - 1, function=CalledFunction(arguments=event.text)))
        return calls

    def _call(self, choice: int, call: ToolCall) -> ReplyCall:
        index = self._calls[choice] if self._options.stream else UNSET
        self._calls[choice] += 1
        function = CalledFunction(name=call.name, arguments=call.arguments)
        return ReplyCall(index=index, id=f"call_{secrets.token_hex(12)}", type="function", function=function)

    def _logprobs(self, tokens: Tokens) -> dict[str, Any]:
        spelling = self._generation.tokenizer.token_bytes

        def entry(number: int, logprob: float) -> dict[str, Any]:
            data = spelling(number)
            return {"token": _label(data), "logprob": logprob, "bytes": list(data)}

        content = (
            entry(token.token, token.logprob) | {"top_logprobs": [entry(*pair) for pair in token.likeliest]}
            for token, _ in tokens
        )
        return {"content": self._list(content), "token_logprobs": self._list(token.logprob for token, _ in tokens)}


def _text_of(kind: type[Reasoning | Content], events: Sequence[Event]) -> str:
    return "".join([event.text for event in events if isinstance(event, kind)])


def _label(data: bytes) -> str:
    """A part of a character is spelt out as OpenAI does, so that two such tokens never share a label."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def event(record: object) -> bytes:
    return b"data: " + wire.encode(record) + b"\n\n"
