"""A request's text, at its entrance: prompts or a conversation become a job, and the job's tokens become events.

None of this belongs to an API, or depends on which instances write the tokens.
"""

import math
import secrets
import time
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from gpud.engine.constraints.grammar import AnswerGrammar
from gpud.engine.constraints.guide import BadGrammar, refusal_of
from gpud.engine.constraints.kinds import Constraint
from gpud.engine.constraints.layout import AnswerLayout
from gpud.engine.constraints.parser import ConstrainedParser
from gpud.engine.sampling.sampler import SampledToken, Sampling
from gpud.engine.sequence import TokenEvent
from gpud.engine.text import fill_in
from gpud.engine.text.chat import Conversation
from gpud.engine.text.chat_formats import ChatFormat
from gpud.engine.text.detokenizer import Detokenizer
from gpud.engine.text.events import Content, Event, Reasoning
from gpud.engine.text.output_parser import OutputParser, OutputSpec
from gpud.engine.text.tokenizer import Tokenizer
from gpud.engine.token_stream import TokenJob, TokenSource
from gpud.errors import ContextExceeded, Invalid

SAMPLING_NUMBERS = (
    *("temperature", "top_p", "top_k", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
"""The fields of `Sampling` that checkpoints and APIs know by the same names."""
_EXACTLY_COUNTED_TOKENS = 2**17
_TOPIC_LENGTH = 64
PAUSE_SECONDS = 3.0


@dataclass(frozen=True)
class TextModel:
    """What an entrance needs of a model."""

    text: Tokenizer
    vocab: int
    context: int

    @property
    def default_sampling(self) -> Sampling:
        """The checkpoint's."""
        defaults = self.text.defaults
        given = {name: value for name in SAMPLING_NUMBERS if (value := getattr(defaults, name)) is not None}
        if defaults.do_sample is False:
            given["temperature"] = 0.0
        suppressed = {token: -np.inf for token in defaults.suppress_tokens or () if 0 <= token < self.vocab}
        return Sampling(**given, logit_bias=suppressed)


@dataclass(frozen=True)
class GenerationRequest:
    """What a caller asks of a model, whichever API it spoke."""

    prompts: Conversation | Sequence[str | list[int]]
    """A conversation's answer is split into reasoning, content and calls. All that follows a prompt is content."""
    sampling: Sampling
    choices: int = 1
    """For each prompt."""
    max_tokens: int | None = None
    """Without it, the checkpoint's own limit holds, then `default_max_tokens`, then the context."""
    max_tokens_must_fit: bool = True
    """In the context. If not, the end of the context ends the answer."""
    default_max_tokens: int | None = None
    seed: int | None = None
    stops: Sequence[str] = ()
    stop_tokens: Collection[int] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool | None = None
    """By default as the checkpoint says, or else yes."""
    caller: str = ""
    """An opaque id of the key that asks. Callers share no KV pages."""
    cache_salt: str = ""
    """Of one caller's requests, only those with the same salt share KV pages."""
    constraint: Constraint | None = None
    """What the answer must be, after its reasoning."""
    suffix: str = ""
    """With this, the answer fills the gap between a prompt and it."""
    score_prompt: bool = False
    """A choice's first deltas are its prompt's tokens, with their log probabilities. `max_tokens` may then be 0."""


class EndOfChoice(NamedTuple):
    reason: Literal["stop", "length", "tool_calls"]
    stop_string: str | None = None


class Delta(NamedTuple):
    """What one token adds to one choice."""

    choice: int
    events: Sequence[Event]
    """In the order in which they were written. Empty while text is held back."""
    token: SampledToken
    offset: int
    """Of the token, in the choice's text."""
    ending: EndOfChoice | None


PAUSE = Delta(-1, (), SampledToken(-1), 0, None)
"""Stands among the deltas for each `PAUSE_SECONDS` without a token, so that the connection can be kept alive."""


class TokenCounts(NamedTuple):
    prompt: int
    cached: int
    """The part of `prompt` that was not computed again."""
    output: int


class _Echo:
    """How much of a scored prompt one choice has given."""

    def __init__(self, decode: Callable[[Sequence[int]], str], tokens: Sequence[int]) -> None:
        self.tokens, self.count = tokens, 0
        self.text = Detokenizer(decode, prompt=(), stops=())

    @property
    def is_over(self) -> bool:
        return self.count == len(self.tokens)


class Generation:
    """One request, with the `job` that instances are to do for it. Its own thread makes events of their tokens."""

    def __init__(self, model: TextModel, request: GenerationRequest) -> None:
        _check_range(model, "logit_bias", request.sampling.logit_bias)
        _check_range(model, "stop_token_ids", request.stop_tokens)
        self.tokenizer, self.with_logprobs = model.text, request.sampling.logprobs is not None
        self.scores_prompt, self._only_prompt = request.score_prompt, request.max_tokens == 0
        self.reasoning_tokens = 0
        """The part of the output so far that went into reasoning."""
        self._silent_tokens: Counter[int] = Counter()
        """By choice: those since its last event."""
        self._choices, self._cached_tokens, self._output_tokens = request.choices, 0, 0
        wishes = (request.skip_special_tokens, model.text.defaults.skip_special_tokens, True)
        self._skip_special_tokens = next(wish for wish in wishes if wish is not None)

        self._prompts, spec = _prompts(model, request)
        self._prompt_tokens = sum(map(len, self._prompts))
        layout = _layout(request, spec)
        markers = spec.format.spelling(spec.schemas is not None) if spec else ""
        decode = model.text.decoder(self._skip_special_tokens, markers)
        self._detokenizers: list[Detokenizer] = []
        for prompt in self._prompts:
            spell, context = (model.text.spell, ()) if layout else (decode, prompt)
            self._detokenizers += [Detokenizer(spell, context, request.stops) for _ in range(request.choices)]
        self._parsers: list[OutputParser | ConstrainedParser] = []
        if spec:
            self._parsers = [ConstrainedParser(layout) if layout else OutputParser(spec) for _ in self._detokenizers]
        self._echoes = [_Echo(decode, self.prompt_of(n)) for n in range(len(self._detokenizers)) if self.scores_prompt]
        self._grammar = grammar = AnswerGrammar(layout) if layout else None
        ends = {*request.stop_tokens, *model.text.end_tokens} if layout else _stop_tokens(model, request, spec)
        self.topic = _topic(request, self._prompts[0])
        """The same for all turns of a chat."""
        self.job = TokenJob(
            prompts=[prompt.tobytes() for prompt in self._prompts],
            max_lengths=[_max_length(model, request, len(prompt)) for prompt in self._prompts],
            choices=request.choices,
            sampling=replace(request.sampling, top_k=min(max(request.sampling.top_k, 0), model.vocab)),
            seed=secrets.randbits(64) if request.seed is None else request.seed % 2**64,
            stop_tokens=frozenset(token for token in ends if 0 <= token < model.vocab),
            cache_salt=request.cache_salt,
            grammar=grammar.text if grammar else "",
            grammar_field=grammar.field if grammar else "",
            score_prompt=request.score_prompt,
        )

    @property
    def counts(self) -> TokenCounts:
        """So far."""
        return TokenCounts(self._prompt_tokens, self._cached_tokens, self._output_tokens)

    def prompt_of(self, choice: int) -> Sequence[int]:
        return self._prompts[choice // self._choices]

    def prompt_text(self, choice: int) -> str:
        return self.tokenizer.decode(self.prompt_of(choice), self._skip_special_tokens)

    def deltas(self, source: TokenSource, check: Callable[[], None] = lambda: None) -> Iterator[Delta]:
        """Until every choice has ended. `check` is called often, and raises when the caller wants no more."""
        unfinished, paused_at = set(range(len(self._detokenizers))), time.monotonic()
        while unfinished:
            check()
            batch = source.receive()
            self._cached_tokens += batch.cached
            if batch.events:
                paused_at = time.monotonic()
            elif time.monotonic() - paused_at >= PAUSE_SECONDS:
                paused_at = time.monotonic()
                yield PAUSE
            for sampled in batch.events:
                if sampled.choice not in unfinished:
                    continue  # generated while a stop string was being noticed
                for delta in self._deltas_of(sampled):
                    if delta.ending:
                        unfinished.remove(sampled.choice)
                        source.end(sampled.choice)
                    yield delta

    def explain(self, fault: BadGrammar) -> Invalid:
        """In the words of the request, of which an instance has only the grammar."""
        assert self._grammar
        return refusal_of(self._grammar, str(fault))

    def _deltas_of(self, sampled: TokenEvent) -> Iterator[Delta]:
        if not self.scores_prompt:
            yield self._counted(self._delta(sampled))
            return
        echo = self._echoes[sampled.choice]
        if not echo.count:  # nothing comes before the first token, so it has no probability
            yield self._echoed(sampled.choice, SampledToken(echo.tokens[0], math.nan))
        if not echo.is_over:
            yield self._echoed(sampled.choice, sampled.pick)
        elif not self._only_prompt:
            delta = self._counted(self._delta(sampled))
            yield delta._replace(offset=echo.text.length + delta.offset)

    def _echoed(self, choice: int, token: SampledToken) -> Delta:
        echo = self._echoes[choice]
        echo.count += 1
        offset, text = echo.text.length, echo.text.add(token.token, last=echo.is_over)
        ending = EndOfChoice("length") if echo.is_over and self._only_prompt else None
        return Delta(choice, [Content(text)] if text else [], token, offset, ending)

    def _counted(self, delta: Delta) -> Delta:
        """A token that gives no text, such as a marker, counts with the text that follows it."""
        self._output_tokens += 1
        self._silent_tokens[delta.choice] += 1
        if delta.events:
            tokens = self._silent_tokens.pop(delta.choice)
            self.reasoning_tokens += tokens if isinstance(delta.events[0], Reasoning) else 0
        return delta

    def _delta(self, sampled: TokenEvent) -> Delta:
        detokenizer, is_stop_token = self._detokenizers[sampled.choice], sampled.finish == "stop"
        offset = detokenizer.length
        text = detokenizer.add(None if is_stop_token else sampled.pick.token, last=sampled.finish is not None)
        reason = "stop" if detokenizer.stopped else sampled.finish
        ending = EndOfChoice(reason, detokenizer.stop_string) if reason else None
        if not self._parsers:
            return Delta(sampled.choice, [Content(text)] if text else [], sampled.pick, offset, ending)
        parser = self._parsers[sampled.choice]
        events = parser.feed(text, last=ending is not None, cut_short=not is_stop_token or detokenizer.stopped)
        if parser.over or (reason == "stop" and parser.calls and not parser.in_call):
            ending = EndOfChoice("tool_calls")
        return Delta(sampled.choice, events, sampled.pick, offset, ending)


def count_tokens(model: TextModel, conversation: Conversation, caller: str) -> int:
    """Of its prompt, even one that is past the context: that is how a client learns how much to cut."""
    text, _ = model.text.chat(bool(conversation.functions)).prompt(conversation, caller)
    most = max(model.context, _EXACTLY_COUNTED_TOKENS)
    if model.text.is_far_longer(text, most, caller):
        raise _too_long(model, f"more than {2 * most} tokens", "messages")
    return len(model.text.encode(text, add_special_tokens=False, caller=caller))


def _too_long(model: TextModel, size: str, param: str) -> ContextExceeded:
    limit = f"this model's context is {model.context} tokens"
    return ContextExceeded(f"the prompt is too long: it has {size}, but {limit}", param)


def _prompts(model: TextModel, request: GenerationRequest) -> tuple[list["array[int]"], OutputSpec | None]:
    given, spec = request.prompts, None
    if isinstance(given, Conversation):
        text, spec = model.text.chat(bool(given.functions)).prompt(given, request.caller)
        given = [text]
    elif request.suffix:
        given = [fill_in.fill_in_prompt(model.text, prefix, request.suffix) for prefix in given]
    # A chat template writes its own special tokens.
    tokenised = (_tokens(model, request, prompt, add_special_tokens=spec is None) for prompt in given)
    return [array("i", tokens) for tokens in tokenised], spec


def _topic(request: GenerationRequest, prompt: "array[int]") -> bytes:
    """Many chats share their system prompt, so it is the user's first words that tell one from another."""
    if isinstance(request.prompts, Conversation):
        words = (str(message.get("content")) for message in request.prompts.messages if message["role"] == "user")
        return next(words, "")[:_TOPIC_LENGTH].encode()
    return prompt[:_TOPIC_LENGTH].tobytes()


def _layout(request: GenerationRequest, spec: OutputSpec | None) -> AnswerLayout | None:
    """Of a constrained answer."""
    if spec and isinstance(request.prompts, Conversation):
        return AnswerLayout.of_chat(request.prompts, spec, request.constraint)
    return AnswerLayout(ChatFormat.of(""), "content", request.constraint) if request.constraint else None


def _tokens(
    model: TextModel, request: GenerationRequest, prompt: str | list[int], add_special_tokens: bool
) -> list[int]:
    field = "messages" if isinstance(request.prompts, Conversation) else "prompt"
    if isinstance(prompt, str):
        if model.text.is_far_longer(prompt, model.context, request.caller):
            raise _too_long(model, f"more than {2 * model.context} tokens", field)
        prompt = model.text.encode(prompt, add_special_tokens, request.caller)
    if not prompt:
        raise Invalid("prompt is empty", field)
    needed = request.max_tokens if request.max_tokens_must_fit else None
    if len(prompt) + (1 if needed is None else needed) > model.context:
        asked = f" and max_tokens is {needed}" if needed else ""
        raise _too_long(model, f"{len(prompt)} tokens{asked}", field)
    _check_range(model, "prompt", prompt)
    return prompt


def _max_length(model: TextModel, request: GenerationRequest, prompt_tokens: int) -> int:
    """Of a prompt and its answer together."""
    if request.max_tokens == 0:
        return prompt_tokens
    most = request.max_tokens or model.text.defaults.max_tokens(prompt_tokens) or request.default_max_tokens
    return min(prompt_tokens + most, model.context) if most else model.context


def _stop_tokens(model: TextModel, request: GenerationRequest, spec: OutputSpec | None) -> set[int]:
    ends = set(model.text.eos_tokens)
    if spec:
        ends.add(model.text.token_id(spec.format.calls.stop_token or ""))
    elif request.suffix:
        ends.update(map(model.text.token_id, fill_in.ENDS))
    return {token for token in (*request.stop_tokens, *(() if request.ignore_eos else ends)) if token is not None}


def _check_range(model: TextModel, field: str, tokens: Collection[int]) -> None:
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < model.vocab:
            size = f"the vocabulary has {model.vocab} tokens"
            raise Invalid(f"{field}: token id {token} is out of range; {size}", field)
