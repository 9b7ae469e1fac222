"""What is scheduled: sequences, the prompts that they continue, and the request that they belong to."""

import queue
from array import array
from collections import deque
from collections.abc import Collection, Iterable
from enum import Enum, auto
from typing import Literal, NamedTuple

import numpy as np

from gpud.device.batch import StateSlots
from gpud.device.interface import PAGE_TOKENS, Phase
from gpud.engine.pages import PageLease, page_key
from gpud.engine.sampling.sampler import Logits, SampledToken, Sampler
from gpud.errors import GpudError

MAX_UNREAD = 256
"""A request pauses while its reader is so many tokens behind."""

Finish = Literal["stop", "length"]


class TokenEvent(NamedTuple):
    choice: int
    pick: SampledToken
    finish: Finish | None


class SequenceStatus(Enum):
    WAITING = auto()
    """New or preempted. It has no pages."""
    RUNNING = auto()
    """It has a place in the batch, and pages for all of its tokens."""
    FINISHED = auto()


class Prompt:
    """Stored and hashed once, however many choices continue it."""

    def __init__(self, tokens: Iterable[int], caller: str = "", salt: str = "") -> None:
        """Only prompts with the same caller and salt share pages."""
        self.tokens = array("i", tokens)
        self.shared_pages = (len(self.tokens) - 1) // PAGE_TOKENS
        """One choice computes these for all. Each computes the rest itself, for the logits of the last token."""
        self.page_keys: list[bytes] = []
        """Of its full pages."""
        self.last_key = repr((caller, salt)).encode()
        """What the key of the next page follows from."""
        for end in range(PAGE_TOKENS, len(self.tokens) + 1, PAGE_TOKENS):
            self.last_key = page_key(self.last_key, self.tokens[end - PAGE_TOKENS : end])
            self.page_keys.append(self.last_key)


class SequenceGroup:
    """The sequences of one request, which share their part of the instance and one queue to their reader."""

    def __init__(self, caller: str = "", stop_tokens: Collection[int] = ()) -> None:
        self.caller = caller
        self.stop_tokens = stop_tokens
        self.has_moved = False
        """It has waited its turn at another instance, and so counts as its caller's oldest."""
        self.sequences: list[Sequence] = []
        """By choice."""
        self.prompts: set[Prompt] = set()
        self.events: queue.SimpleQueue[TokenEvent | GpudError] = queue.SimpleQueue()
        self.awaiting_masks: dict[Sequence, list[Logits]] = {}
        """Those whose step is over, and whose reader has yet to say which tokens may come next, with their rows."""
        # The rest is the scheduler's.
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        """In the order of their admission."""
        self.token_at = 0.0
        self.starved_seconds = 0.0
        """For how long it has been first in its caller's line with nothing running, since its last token or turn."""
        self.turns = 0

    def add(self, prompt: Prompt, max_length: int, sampler: Sampler, scored: bool = False) -> None:
        """The next choice. If it is `scored`, its first events are the tokens of the prompt, from the second on."""
        self.prompts.add(prompt)
        sequence = Sequence(self, len(self.sequences), prompt, max_length, sampler)
        sequence.unscored = len(prompt.tokens) - 1 if scored else 0
        self.sequences.append(sequence)

    @property
    def paused(self) -> bool:
        """It waits for its reader."""
        return bool(self.awaiting_masks) or self.events.qsize() >= MAX_UNREAD

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.tokens) for prompt in self.prompts)


class StateLease:
    """One sequence's slots of recurrent state, for a model that has any."""

    def __init__(self, caller: str) -> None:
        self.own = PageLease(caller)
        self.source = PageLease(caller)
        """The saved state that it starts from, or goes back to if a draft is wrong, until its next step is over."""
        self.saving = PageLease(caller)
        """Where the step under way saves a state."""
        self.slots = StateSlots()
        """Those three, for that step."""
        self.milestones: list[int] = []
        """After so many of its tokens, states are yet to be saved that will stay."""
        self.passing: bytes | None = None
        """The key of the state that it saved last, if the next one replaces it."""


class WindowLease:
    """One sequence's pages of the sliding layers, for a model that gives those their own."""

    def __init__(self, caller: str) -> None:
        self.held = PageLease(caller)
        self.first = 0
        """The place of the first of those among all the sequence's pages."""
        self.milestones: set[int] = set()
        """The windows that end after so many pages are worth keeping."""

    def table(self, pages: int) -> np.ndarray | None:
        """`Run.window_pages`, for a sequence of so many."""
        if not self.held.pages:
            return None
        table = np.zeros(pages, np.int32)
        table[self.first :][: len(self.held.pages)] = self.held.pages
        return table


class Sequence:
    """One choice: a prompt, the tokens generated after it, and how much of both is in the KV cache."""

    def __init__(self, group: SequenceGroup, choice: int, prompt: Prompt, max_length: int, sampler: Sampler) -> None:
        self.group, self.choice, self.prompt = group, choice, prompt
        self.max_length, self.sampler = max_length, sampler
        self.status = SequenceStatus.WAITING
        self.phase = Phase.PREFILL
        self.lease = PageLease(group.caller)
        self.state = StateLease(group.caller)
        self.window = WindowLease(group.caller)
        self.length = len(prompt.tokens)
        self.computed = 0
        """How many of its tokens are in the KV cache. While it waits, how many were when that was last looked up."""
        self.reused: int | None = None
        """How many tokens of the prompt were found there when it first ran."""
        self.unscored = 0
        """So many of the prompt's last tokens are yet to be given their log probabilities."""
        self.output = array("i")
        self.drafts: deque[int] = deque()
        """Guesses at its next tokens, from their step until they have been checked."""
        self.is_constrained = False
        self.mask: np.ndarray | None = None
        """A bit for each token that may come next. The reader of a constrained sequence sets it after each token."""
        self._output_keys: list[bytes] = []

    @property
    def uncomputed(self) -> int:
        return self.length - self.computed

    @property
    def logits_from(self) -> int:
        """The position of the first token whose logits are needed. All later ones' are, too."""
        return self.length - 1 - self.unscored

    @property
    def missing_pages(self) -> int:
        """Drafts that were wrong may have left it a page ahead."""
        return max(-(-(self.length + len(self.drafts)) // PAGE_TOKENS) - len(self.lease.pages), 0)

    def tokens(self, start: int, end: int) -> "array[int]":
        split = len(self.prompt.tokens)
        return self.prompt.tokens[start:end] + self.output[max(start - split, 0) : max(end - split, 0)]

    def page_keys(self, start: int, end: int) -> list[bytes]:
        """Of its full pages with these numbers."""
        split = len(self.prompt.page_keys)
        return self.prompt.page_keys[start:end] + self._output_keys[max(start - split, 0) : max(end - split, 0)]

    def reusable_keys(self) -> list[bytes]:
        """A token whose logits are needed is left to compute."""
        return self.page_keys(0, self.logits_from // PAGE_TOKENS)

    def append(self, token: int) -> Finish | None:
        """Returns why that was the last token, if it was."""
        self.output.append(token)
        self.length += 1
        self.phase = Phase.DECODE
        if self.length % PAGE_TOKENS == 0:
            before = self._output_keys[-1] if self._output_keys else self.prompt.last_key
            self._output_keys.append(page_key(before, self.tokens(self.length - PAGE_TOKENS, self.length)))
        if token in self.group.stop_tokens:
            return "stop"
        return "length" if self.length >= self.max_length else None


def pages_held(sequences: Iterable[Sequence]) -> int:
    """What the choices of a prompt share counts once."""
    shared: dict[Prompt, int] = {}
    own = 0
    for sequence in sequences:
        prompt, count = sequence.prompt, len(sequence.lease.pages)
        shared[prompt] = max(shared.get(prompt, 0), min(count, prompt.shared_pages))
        own += max(count - prompt.shared_pages, 0)
    return sum(shared.values()) + own
