"""One request's way through the engine: prompts in, pieces of text out."""

import queue
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from gpud.engine.batcher import Batcher
from gpud.engine.sampling.sampler import SampledToken, Sampler, Sampling
from gpud.engine.sequence import Finish, Prompt, SequenceGroup, TokenEvent
from gpud.engine.text.detokenizer import Detokenizer
from gpud.engine.text.output_parser import OutputParser, OutputSpec, Parts
from gpud.engine.text.tokenizer import Tokenizer
from gpud.errors import Invalid


@dataclass(frozen=True)
class Engine:
    text: Tokenizer
    batcher: Batcher
    vocab: int
    context: int


@dataclass(frozen=True)
class GenerationRequest:
    prompts: Sequence[str | list[int]]
    sampling: Sampling
    choices: int = 1
    """For each prompt."""
    max_tokens: int | None = None
    """Must fit in the context. Without it, the checkpoint's own limit holds, then the next field, then the context."""
    default_max_tokens: int | None = None
    seed: int | None = None
    stops: Sequence[str] = ()
    stop_tokens: Collection[int] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool = True
    """To a prompt that is text. A chat template writes its own."""
    caller: str = ""
    """An opaque id of the key that asks. Callers share no KV pages."""
    cache_salt: str = ""
    """Of one caller's requests, only those with the same salt share KV pages."""
    expectation: OutputSpec | None = None
    """Of a chat's answer. Without it, all text is content."""


class Delta(NamedTuple):
    choice: int
    parts: Parts
    pick: SampledToken
    offset: int
    """Of the token, in the choice's text."""
    finish: Finish | Literal["tool_calls"] | None


class Generation:
    def __init__(self, engine: Engine, order: GenerationRequest) -> None:
        _check_range(engine, "logit_bias", order.sampling.logit_bias)
        _check_range(engine, "stop_token_ids", order.stop_tokens)
        self.prompts = [_tokens(engine, order, prompt) for prompt in order.prompts]
        self.prompt_tokens = sum(map(len, self.prompts))
        self.completion_tokens = 0
        self._order = order
        self._batcher = engine.batcher
        self._transcripts: list[Detokenizer] = []
        self._answers: list[OutputParser] = []
        ends, markers = set(engine.text.eos_tokens), ""
        if expectation := order.expectation:
            markers = expectation.format.spelling(expectation.schemas is not None)
            ends.add(engine.text.token_id(expectation.format.calls.stop_token or ""))
        stop_tokens = {
            token for token in (*order.stop_tokens, *(() if order.ignore_eos else ends)) if token is not None
        }
        decode = engine.text.decoder(order.skip_special_tokens, markers)
        self._group = SequenceGroup(order.caller, stop_tokens)
        for tokens in self.prompts:
            own_limit = engine.text.defaults.max_tokens(len(tokens))
            most = order.max_tokens or own_limit or order.default_max_tokens or engine.context
            prompt = Prompt(tokens, order.caller, order.cache_salt)
            sampler = Sampler(order.sampling, prompt.tokens, np.random.default_rng())
            for n in range(order.choices):
                rng = np.random.default_rng(None if order.seed is None else [order.seed % 2**64, n])
                self._group.add(prompt, min(len(tokens) + most, engine.context), sampler.fork(rng))
                self._transcripts.append(Detokenizer(decode, tokens, order.stops))
                self._answers += [OutputParser(expectation)] if expectation else []
        engine.batcher.submit(self._group)

    @property
    def cached_tokens(self) -> int:
        return sum(sequence.reused or 0 for sequence in self._group.sequences[:: self._order.choices])

    def pieces(self, abandoned: Callable[[], bool]) -> Iterator[Delta]:
        """A piece for each token, until every choice is finished or the caller has left."""
        unfinished = set(range(len(self._group.sequences)))
        while unfinished and not abandoned():
            try:
                step = self._batcher.receive(self._group, timeout=0.1)
            except queue.Empty:
                continue
            if step.choice not in unfinished:
                continue  # generated while a stop string was being noticed
            if (piece := self._piece(step)).finish:
                self._batcher.cancel([self._group.sequences[step.choice]])
                unfinished.remove(step.choice)
            self.completion_tokens += 1
            yield piece

    def _piece(self, step: TokenEvent) -> Delta:
        transcript = self._transcripts[step.choice]
        offset = transcript.length
        text = transcript.add(None if step.finish == "stop" else step.pick.token, last=step.finish is not None)
        finish: Finish | None = "stop" if transcript.stopped else step.finish
        if not self._answers:
            return Delta(step.choice, Parts(content=text), step.pick, offset, finish)
        answer = self._answers[step.choice]
        parts = answer.add(text, finish is not None, cut_short=step.finish != "stop" or transcript.stopped)
        called = answer.over or (finish == "stop" and answer.calls)
        return Delta(step.choice, parts, step.pick, offset, "tool_calls" if called else finish)

    def close(self) -> None:
        """Free the slots of the choices that are still going."""
        self._batcher.cancel(self._group.sequences)


def _tokens(engine: Engine, order: GenerationRequest, prompt: str | list[int]) -> list[int]:
    limit = f"this model's context is {engine.context} tokens"
    if isinstance(prompt, str):
        if engine.text.is_far_longer(prompt, engine.context, order.caller):
            raise Invalid(f"the prompt has more than {2 * engine.context} tokens, but {limit}")
        prompt = engine.text.encode(prompt, order.add_special_tokens, order.caller)
    if not prompt:
        raise Invalid("prompt is empty")
    if len(prompt) + (order.max_tokens or 1) > engine.context:
        asked = f" and max_tokens is {order.max_tokens}" if order.max_tokens else ""
        raise Invalid(f"the prompt has {len(prompt)} tokens{asked}, but {limit}")
    _check_range(engine, "prompt", prompt)
    return prompt


def _check_range(engine: Engine, field: str, tokens: Iterable[int]) -> None:
    if wrong := [token for token in tokens if not 0 <= token < engine.vocab]:
        raise Invalid(f"{field}: token id {wrong[0]} is out of range; the vocabulary has {engine.vocab} tokens")
