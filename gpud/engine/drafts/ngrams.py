"""Drafts from a sequence's own text: what followed when its last tokens stood there before."""

from bisect import bisect_right
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from gpud.device.cpu.native import kernel
from gpud.engine.drafts.policy import HitRate, Proposal
from gpud.engine.sequence import Sequence

LONGEST_MATCH = 64
_MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 32, LONGEST_MATCH)
"""The longer a match, the likelier it goes on. Matches from each of these lengths on have a hit rate of their own."""
_KIND_OF = [bisect_right(_MATCH_LENGTHS, length) - 1 for length in range(LONGEST_MATCH + 1)]
_LEAST_CHANCE = 0.1


class _Match(NamedTuple):
    end: int
    """The length of the sequence when its end was looked up."""
    source: int
    """The position of the token that followed the match."""
    length: int


class _Copying:
    """How one sequence has been repeating itself."""

    def __init__(self) -> None:
        self.rates = [HitRate(memory=64) for _ in _MATCH_LENGTHS]
        self.match = _Match(0, 0, 0)
        self.place = 0
        """Where its last long match led to."""


class Ngrams:
    """Every guess is compared with what then came, so hit rates are known also while no draft is checked."""

    def __init__(self) -> None:
        self._rates = [HitRate(memory=512) for _ in _MATCH_LENGTHS]
        """Of all sequences, which is what a new one starts from."""
        self._sequences: WeakKeyDictionary[Sequence, _Copying] = WeakKeyDictionary()
        find_match(np.zeros(2, np.int32), np.zeros(1, np.int32), 0)  # so that no request waits for Numba

    def propose(self, sequence: Sequence, most: int) -> Proposal:
        copying = self._sequences.get(sequence) or self._sequences.setdefault(sequence, _Copying())
        self._score(sequence, copying)
        prompt, output = np.frombuffer(sequence.prompt.tokens, np.int32), np.frombuffer(sequence.output, np.int32)
        source, length = find_match(prompt, output, copying.place)
        copying.match = _Match(sequence.length, source, length)
        if not length:
            return Proposal()
        chances, chance = [], 1.0
        for matched in range(length, length + most):
            chance *= self._hit_rate(copying, matched)
            if chance < _LEAST_CHANCE:
                break
            chances.append(chance)
        following = sequence.tokens(source, source + len(chances))
        # A match that runs into the end of the text is a loop, and goes on with its own start.
        return Proposal([following[n % len(following)] for n in range(len(chances))], chances)

    def _hit_rate(self, copying: _Copying, matched: int) -> float:
        kind = _KIND_OF[min(matched, LONGEST_MATCH)]
        at_first = _MATCH_LENGTHS[kind] / (_MATCH_LENGTHS[kind] + 2)
        return copying.rates[kind].estimate(self._rates[kind].estimate(at_first))

    def _score(self, sequence: Sequence, copying: _Copying) -> None:
        end, source, length = copying.match
        if not length:
            return
        count = min(sequence.length - end, LONGEST_MATCH)
        pairs = zip(sequence.tokens(source, source + count), sequence.tokens(end, end + count), strict=True)
        for n, (guess, token) in enumerate(pairs):
            kind = _KIND_OF[min(length + n, LONGEST_MATCH)]
            copying.rates[kind].count(guess == token)
            self._rates[kind].count(guess == token)
            if guess != token:
                return
            if length + n >= 4:
                copying.place = source + n + 1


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
