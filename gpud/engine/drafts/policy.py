"""How many drafts are worth checking, from what steps have cost and how often drafts were right. Pure.

In an MoE model each further token of a step wakes more experts, so a draft is never free.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

LEAST_GAIN = 0.01
"""Drafts must promise to make the step's sequences faster by this share."""
_USUAL_SLOPE = 0.6
_STEEPEST_SLOPE = 1.2
_OCTAVES = 9
_LEARNING_RATE = 0.15
_LARGEST_SURPRISE = 0.3
"""A step that something else held up teaches no more than one that took this much longer than expected."""
_FORGETTING = 0.001
"""In each step. It brings back drafts that once seemed too dear, so that their cost is measured again."""


class Proposal(NamedTuple):
    """A guess at a sequence's next tokens."""

    tokens: Sequence[int] = ()
    chances: Sequence[float] = ()
    """For each token, that it and all before it are right."""


class HitRate:
    """How often guesses of one kind have been right of late."""

    def __init__(self, memory: int) -> None:
        """It remembers about so many."""
        self._kept = 1 - 1 / memory
        self._hits = self._guesses = 0.0

    def count(self, is_hit: bool) -> None:
        self._hits = self._kept * self._hits + is_hit
        self._guesses = self._kept * self._guesses + 1

    def estimate(self, prior: float, weight: float = 4.0) -> float:
        """`prior` counts as much as `weight` guesses."""
        return (self._hits + weight * prior) / (self._guesses + weight)


class StepCosts:
    """How the time of a decode step grows with its tokens: as a power of them, with a slope for each doubling.

    It learns only from steps that follow each other with as many sequences, so that neither the length of the contexts
    nor the machine's load enters into it.
    """

    def __init__(self) -> None:
        self._slopes = [_USUAL_SLOPE] * _OCTAVES
        self._seen: set[tuple[int, int]] = set()
        self._last = (0, 0, 0.0)
        self.guess_cost = 0.1
        """Of a pass through a multi-token head, as a share of a step without drafts."""

    def log_cost(self, tokens: float) -> float:
        """The logarithm of a step's time over that of a step with one token."""
        whole, part = divmod(math.log2(tokens), 1)
        octave = min(int(whole), _OCTAVES - 1)
        return math.log(2) * (sum(self._slopes[:octave]) + (whole - octave + part) * self._slopes[octave])

    def measure(self, sequences: int, tokens: int, seconds: float) -> None:
        if (sequences, tokens) not in self._seen or seconds <= 0:  # the first of a shape is recorded, which takes long
            self._seen.add((sequences, tokens))
            return
        (last_sequences, last_tokens, last_seconds), self._last = self._last, (sequences, tokens, seconds)
        self._slopes = [slope + _FORGETTING * (_USUAL_SLOPE - slope) for slope in self._slopes]
        if sequences == last_sequences and tokens != last_tokens:
            self._learn(last_tokens, tokens, math.log(seconds / last_seconds))

    def measure_guess(self, seconds: float) -> None:
        """Of such a pass, for the sequences of the last step."""
        sequences, tokens, step_seconds = self._last
        if sequences:
            share = seconds / step_seconds * math.exp(self.log_cost(tokens) - self.log_cost(sequences))
            self.guess_cost += _LEARNING_RATE * (min(share, self.guess_cost + _LARGEST_SURPRISE) - self.guess_cost)

    def _learn(self, before: int, after: int, log_ratio: float) -> None:
        """By normalised least mean squares."""
        surprise = log_ratio - (self.log_cost(after) - self.log_cost(before))
        surprise = min(max(surprise, -_LARGEST_SURPRISE), _LARGEST_SURPRISE)
        spans = [_log_within(after, octave) - _log_within(before, octave) for octave in range(_OCTAVES)]
        step = _LEARNING_RATE * surprise / (sum(span * span for span in spans) + 0.25)
        for octave, span in enumerate(spans):
            self._slopes[octave] = min(max(self._slopes[octave] + step * span, 0.0), _STEEPEST_SLOPE)


def _log_within(tokens: int, octave: int) -> float:
    """The part of log(tokens) that lies between 2 ** octave and twice that."""
    return math.log(2) * min(max(math.log2(tokens) - octave, 0.0), 1.0)


class _Offer(NamedTuple):
    """One more draft for one sequence."""

    gain: float
    sequence: int
    tokens: float
    """What it adds to this step and the next."""


def choose_counts(
    chances: Sequence[Sequence[float]],
    tokens: int,
    spare: int,
    costs: StepCosts,
    recomputes: bool = False,
    most_cost: float = math.inf,
) -> list[int]:
    """How many drafts to check for each sequence of a step that has `tokens` already, and room for `spare` more.

    It makes the geometric mean of the sequences' speeds greatest, so none is slowed by more than another gains.
    A model that `recomputes` takes the right drafts through the next step again, unless all were right.
    The step takes at most `most_cost` times as long as without drafts.
    """
    offers = []
    for sequence, own in enumerate(chances):
        expected, before = 1.0, 1.0
        for earlier, chance in enumerate(own):
            again = earlier * (before - chance) if recomputes else 0.0
            offers.append(_Offer(math.log1p(chance / expected), sequence, 1 + again))
            expected, before = expected + chance, chance
    offers.sort(key=lambda offer: -offer.gain)
    plain, gain, total = costs.log_cost(tokens), 0.0, float(tokens)
    best, taken = LEAST_GAIN, 0
    for count, offer in enumerate(offers[:spare], 1):
        gain, total = gain + offer.gain, total + offer.tokens
        cost = costs.log_cost(total) - plain
        if cost > math.log(most_cost):
            break
        worth = gain / len(chances) - cost
        if worth > best:
            best, taken = worth, count
    counts = [0] * len(chances)
    for offer in offers[:taken]:
        counts[offer.sequence] += 1
    return counts


def choose_depth(chances: Sequence[Sequence[float]], costs: StepCosts) -> int:
    """How many tokens a multi-token head should guess for every sequence, if those would have these chances."""
    sequences = len(chances)

    def worth(depth: int) -> float:
        gain = sum(math.log1p(sum(own[:depth])) for own in chances) / sequences
        checking = math.exp(costs.log_cost(sequences * (1 + depth)) - costs.log_cost(sequences))
        return gain - math.log(checking + depth * costs.guess_cost) if depth else LEAST_GAIN

    return max(range(len(chances[0]) + 1), key=worth)
