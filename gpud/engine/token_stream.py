"""A request's tokens, at an instance: a job goes in, and batches of tokens come out. No text is involved."""

import itertools
import queue
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Protocol

import numpy as np
from msgspec import Meta, Struct

from gpud.device.interface import PAGE_TOKENS
from gpud.engine.batcher import Batcher
from gpud.engine.constraints.guide import Guide, Vocabulary
from gpud.engine.pages import page_key
from gpud.engine.sampling.sampler import Sampler, Sampling
from gpud.engine.scheduler import MAX_SEQUENCES
from gpud.engine.sequence import Prompt, Sequence, SequenceGroup, TokenEvent
from gpud.engine.text.tokenizer import Tokenizer
from gpud.errors import ContextExceeded, GpudError, Invalid

WAIT_SECONDS = 0.1
"""The longest that a reader waits for a token, before it looks whether it still wants any."""
_BATCH_TOKENS = 64


class TokenJob(Struct, frozen=True, kw_only=True):
    """All that an instance needs to write an answer, or to go on with one that others have begun.

    Tokens are packed as int32. The choices of all prompts are numbered together, prompt by prompt.
    """

    prompts: list[bytes]
    max_lengths: list[int]
    """Of each prompt and an answer together."""
    choices: Annotated[int, Meta(ge=1, le=MAX_SEQUENCES)] = 1
    """For each prompt."""
    sampling: Sampling
    seed: int = 0
    stop_tokens: frozenset[int] = frozenset()
    cache_salt: str = ""
    grammar: str = ""
    grammar_field: str = ""
    score_prompt: bool = False
    """A choice's first events are its prompt's tokens, from the second on."""
    written: dict[int, bytes] = {}
    """By choice: the tokens of its events so far."""
    ended: frozenset[int] = frozenset()
    """The choices that need no more."""
    is_suspect: bool = False
    """An instance has been lost while it had this job."""
    must_fit: bool = False
    """It can finish where it is, so an instance whose context would cut it short is to refuse it."""


class TokenBatch(Struct, omit_defaults=True):
    """What has come of a job since the last batch, which may be nothing, and how things stand at its instance."""

    events: list[TokenEvent] = []
    cached: int = 0
    """Of the prompts that have their first event here, so many tokens were not computed again."""
    is_last: bool = False
    is_leaving: bool = False
    """The instance is to go, so the job should move if it can."""
    is_on_trial: bool = False
    """If the instance is lost now, this job is taken for the cause."""


class TokenSource(Protocol):
    """Where a job's tokens come from."""

    def receive(self) -> TokenBatch:
        """It returns soon, with or without tokens. Raises what has ended the job."""

    def end(self, choice: int) -> None:
        """No more of it is wanted."""

    def close(self) -> None:
        """No more of any is."""


@dataclass(frozen=True)
class Engine:
    """What a job needs of a running instance."""

    text: Tokenizer
    batcher: Batcher
    vocab: int
    context: int
    vocabulary: Vocabulary
    cache_epoch: int = 0
    """Only requests of one epoch share KV pages."""

    def prompt(self, tokens: "array[int]", caller: str, salt: str) -> Prompt:
        return Prompt(tokens, caller, f"{self.cache_epoch} {salt}")

    def cached_tokens(self, prompt: bytes, caller: str, salt: str) -> int:
        """How long a start of it is in the KV cache, for this caller."""
        key, tokens = self.prompt(array("i"), caller, salt).last_key, _unpack(prompt, self.vocab)
        for start in range(0, len(tokens), PAGE_TOKENS):
            key = page_key(key, tokens[start : start + PAGE_TOKENS])
            if not self.batcher.pages.has(key):
                return start
        return len(tokens)


class TokenStream:
    """A job that the batcher has taken. Its reader's thread works out the masks of a constrained one."""

    def __init__(self, engine: Engine, job: TokenJob, caller: str) -> None:
        if len(job.prompts) != len(job.max_lengths) or not all(0 <= n < engine.vocab for n in job.sampling.logit_bias):
            raise Invalid("the job needs a length for each prompt, and biases within the vocabulary")
        self._batcher, self._group = engine.batcher, SequenceGroup(caller, job.stop_tokens)
        self._group.has_moved = job.is_suspect or bool(job.written)
        self._choices: list[int] = []
        """The job's number for each sequence of the group."""
        self._unfinished: dict[int, Sequence] = {}
        self._uncounted: set[int] = set()
        """The first choices of the prompts whose cached tokens are yet to be told."""
        for number in range(len(job.prompts)):
            self._add_prompt(engine, job, number)
        self._guides = self._constrain(Guide(engine.vocabulary, job.grammar, job.grammar_field)) if job.grammar else {}
        self._unscored = {choice: sequence.unscored for choice, sequence in self._unfinished.items()}
        """So many of each one's next events are of its prompt, which no guide follows."""
        self._failure: GpudError | None = None
        if not self._unfinished:
            raise Invalid("the job has no choice that is still to be written")
        engine.batcher.submit(self._group)

    def _add_prompt(self, engine: Engine, job: TokenJob, number: int) -> None:
        first = number * job.choices
        choices = [choice for choice in range(first, first + job.choices) if choice not in job.ended]
        if not choices:
            return
        prompt = engine.prompt(_unpack(job.prompts[number], engine.vocab), self._group.caller, job.cache_salt)
        if not prompt.tokens:
            raise Invalid("the job has an empty prompt")
        sampler, max_length = Sampler(job.sampling, prompt.tokens, job.seed), job.max_lengths[number]
        scored = len(prompt.tokens) - 1 if job.score_prompt else 0
        for choice in choices:
            written = _unpack(job.written.get(choice, b""), engine.vocab)
            output = written[scored:]
            if min(len(prompt.tokens) + len(output) + 1, max(max_length, len(prompt.tokens))) > engine.context:
                raise ContextExceeded(f"the prompt is too long: this instance's context is {engine.context} tokens")
            own = sampler.fork(choice - first, output)
            self._group.add(prompt, min(max_length, engine.context), own, job.score_prompt)
            self._unfinished[choice] = sequence = self._group.sequences[-1]
            self._choices.append(choice)
            sequence.unscored = max(scored - len(written), 0)
            for token in output:
                sequence.append(token)
        if first not in job.written:
            self._uncounted.add(first)

    def _constrain(self, start: Guide) -> dict[int, Guide]:
        guides = {}
        for choice, sequence in self._unfinished.items():
            guides[choice] = guide = start.fork()
            if sequence.output:
                guide.advance(*sequence.output)
            sequence.is_constrained, sequence.mask = True, guide.mask
        return guides

    def receive(self) -> TokenBatch:
        """The tokens that came before a failure are given first."""
        batch = TokenBatch([])
        if not self._failure:
            try:
                for event in itertools.islice(self._events(), _BATCH_TOKENS):
                    self._take(event, batch)
            except GpudError as error:
                self._failure = error.with_traceback(None)
        if self._failure and not batch.events:
            raise self._failure
        batch.is_last = not self._unfinished
        return batch

    def _events(self) -> Iterator[TokenEvent]:
        """It waits only for the first."""
        try:
            yield self._batcher.receive(self._group, WAIT_SECONDS)
        except queue.Empty:
            return
        while not self._group.events.empty():
            yield self._batcher.receive(self._group, WAIT_SECONDS)

    def _take(self, event: TokenEvent, batch: TokenBatch) -> None:
        choice = self._choices[event.choice]
        sequence = self._unfinished.get(choice)
        if sequence is None:
            return
        if event.finish:
            self._unfinished.pop(choice, None)
        elif self._guides:
            self._advance_guide(choice, sequence, event)
        if choice in self._uncounted:
            self._uncounted.remove(choice)
            batch.cached += sequence.reused or 0
        batch.events.append(TokenEvent(choice, event.pick, event.finish))

    def _advance_guide(self, choice: int, sequence: Sequence, event: TokenEvent) -> None:
        if self._unscored[choice]:
            self._unscored[choice] -= 1
            return
        guide = self._guides[choice]
        guide.advance(event.pick.token)
        self._batcher.allow(sequence, guide.mask)

    def end(self, choice: int) -> None:
        """Any thread may call this."""
        if sequence := self._unfinished.pop(choice, None):
            self._batcher.cancel([sequence])

    def close(self) -> None:
        if self._unfinished:
            self._batcher.cancel(self._group.sequences)


def _unpack(packed: bytes, vocab: int) -> "array[int]":
    if len(packed) % 4 or (packed and np.frombuffer(packed, np.uint32).max() >= vocab):
        raise Invalid(f"the job's tokens must be int32, within the vocabulary of {vocab}")
    return array("i", packed)
