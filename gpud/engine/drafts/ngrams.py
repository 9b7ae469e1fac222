"""Drafts from a sequence's own text: what followed when its last tokens stood there before.

The longer a match, the likelier it goes on. How likely depends on the answer: an edit of code copies eagerly, and prose
hardly at all. So each sequence has a belief over a few such manners. Every guess is compared with what then came, and
corrects the belief, also while no draft is checked.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from gpud.device.cpu.native import kernel
from gpud.engine.drafts.policy import Proposal
from gpud.engine.sequence import Sequence

LONGEST_MATCH = 64
_RELUCTANCES = np.array([0.5, 2, 6, 15, 60])
"""One for each manner, from the most eager. See `_hit_rate`."""
_FIRST_BELIEF = np.array([0.25, 0.25, 0.25, 0.2, 0.05])
_MANNER_LASTS = 0.97
"""From one guess to the next."""
_COPY_LASTS = 0.985
"""From one token to the next, however long the copy is."""
_COPY_LENGTH = 4
"""A match of so many tokens is taken for a copy."""
_EDIT_TOKENS, _RESUMED_WORTH = 12, 3
"""A match at most so far past where a copy broke off counts as so many tokens longer."""
_LEAST_CHANCE = 0.3
"""Less likely drafts gain little even where steps are cheap, and lose much if their cost was measured too low."""


class _Match(NamedTuple):
    end: int = 0
    """The length of the sequence when its end was looked up."""
    source: int = 0
    """The position of the token that followed the match."""
    length: int = 0


class _Copying:
    """How one sequence has been repeating itself."""

    def __init__(self) -> None:
        self.belief = _FIRST_BELIEF.copy()
        self.match = _Match()
        self.place = 0
        """How far in the text its last copy has come."""

    def learn(self, sequence: Sequence) -> None:
        """From the tokens that have come since its last match."""
        end, source, length = self.match
        count = min(sequence.length - end, LONGEST_MATCH) if length else 0
        if not count:
            return
        guesses, tokens = sequence.tokens(source, source + count), sequence.tokens(end, end + count)
        hits = next((n for n in range(count) if guesses[n] != tokens[n]), count)
        _correct(self.belief, length, hits, hits < count)
        if hits and length + hits > _COPY_LENGTH:
            self.place = source + hits

    def look_up(self, sequence: Sequence) -> None:
        prompt, output = np.frombuffer(sequence.prompt.tokens, np.int32), np.frombuffer(sequence.output, np.int32)
        source, length = find_match(prompt, output, self.place)
        resumes = 0 < self.place <= source <= self.place + _EDIT_TOKENS
        self.match = _Match(sequence.length, source, length + _RESUMED_WORTH if length and resumes else length)


class Ngrams:
    def __init__(self) -> None:
        self._sequences: WeakKeyDictionary[Sequence, _Copying] = WeakKeyDictionary()
        find_match(np.zeros(2, np.int32), np.zeros(1, np.int32), 0)  # so that no request waits for Numba
        _correct(_FIRST_BELIEF.copy(), 1, 1, True)
        _chances(_FIRST_BELIEF, 1, 1)

    def propose(self, sequence: Sequence, most: int) -> Proposal:
        copying = self._sequences.get(sequence) or self._sequences.setdefault(sequence, _Copying())
        copying.learn(sequence)
        copying.look_up(sequence)
        _, source, length = copying.match
        if not length:
            return Proposal()
        chances = _chances(copying.belief, length, most).tolist()
        following = sequence.tokens(source, source + len(chances))
        # A match that runs into the end of the text is a loop, and goes on with its own start.
        return Proposal([following[n % len(following)] for n in range(len(chances))], chances)


@kernel
def _hit_rate(manner: int, length: int) -> float:
    """That a match of this length goes on by one token."""
    pull = length * np.sqrt(length)
    return float(_COPY_LASTS * pull / (pull + _RELUCTANCES[manner]))


@kernel
def _chances(belief: np.ndarray, length: int, most: int) -> np.ndarray:
    """That it goes on by one token, by two, and so on."""
    alive, chances = belief.copy(), np.empty(most)
    for n in range(most):
        for manner in range(len(alive)):
            alive[manner] *= _hit_rate(manner, length + n)
        chances[n] = alive.sum()
        if chances[n] < _LEAST_CHANCE:
            return chances[:n]
    return chances


@kernel
def _correct(belief: np.ndarray, length: int, hits: int, missed: bool) -> None:
    """By Bayes' rule, for a match that went on by `hits` tokens, and then perhaps no further."""
    for n in range(hits + missed):
        for manner in range(len(belief)):
            rate = _hit_rate(manner, length + n)
            belief[manner] *= rate if n < hits else 1 - rate
        total = belief.sum()
        for manner in range(len(belief)):
            belief[manner] = _MANNER_LASTS * belief[manner] / total + (1 - _MANNER_LASTS) * _FIRST_BELIEF[manner]


@kernel
def find_match(prompt: np.ndarray, output: np.ndarray, place: int) -> tuple[int, int]:
    """The longest end of the text that stands in it earlier too: the position after it there, and its length.

    Of equals it takes the first from `place` on, since an edited copy goes on soon after where it left off, and
    otherwise the last.
    """
    split, size = len(prompt), len(prompt) + len(output)
    ending = np.empty(min(LONGEST_MATCH, size), np.int32)  # backwards
    for back in range(len(ending)):
        at = size - 1 - back
        ending[back] = prompt[at] if at < split else output[at - split]
    source, longest = 0, 0
    for after in range(size - 1, 0, -1):
        length = 0
        while length < min(len(ending), after):
            at = after - 1 - length
            if (prompt[at] if at < split else output[at - split]) != ending[length]:
                break
            length += 1
        if length > longest or (length == longest and 0 < place <= after):
            source, longest = after, length
        if longest == LONGEST_MATCH and (after <= place or not place):
            break
    return source, longest
