"""Gives the sequences of a decode step the drafts that are worth checking."""

import math
from collections.abc import Callable

from gpud.device.batch import Run
from gpud.engine.drafts.heads import HeadGuesses
from gpud.engine.drafts.policy import Proposal, StepCosts, choose_counts
from gpud.engine.model.mtp import MtpHead
from gpud.engine.sequence import Sequence

SHARED_COST = 1.5
"""Drafts may make a step so many times longer while it serves several callers, since the others wait for it too."""


class Drafter:
    """One instance's source of drafts, with what it has measured. They change an answer's speed, and nothing else."""

    def __init__(self, is_on: Callable[[], bool] = lambda: True, head: MtpHead | None = None) -> None:
        from gpud.engine.drafts.ngrams import Ngrams  # which imports Numba

        self.is_on = is_on
        self.costs = StepCosts()
        self._ngrams, self._heads = Ngrams(), HeadGuesses(head, self.costs) if head else None

    def draft(self, rooms: dict[Sequence, int], spare: int, recomputes: bool) -> dict[Sequence, list[int]]:
        """For a step of these sequences, with the most drafts that each has room for, and all of them together."""
        if spare <= 0:
            return {}
        most = 2 * spare // len(rooms) + 1
        proposals = [self._best_proposal(sequence, min(room, most)) for sequence, room in rooms.items()]
        tokens = sum(sequence.uncomputed for sequence in rooms)
        most_cost = SHARED_COST if len({sequence.group.caller for sequence in rooms}) > 1 else math.inf
        chances = [proposal.chances for proposal in proposals]
        counts = choose_counts(chances, tokens, spare, self.costs, recomputes, most_cost)
        chosen = zip(rooms, proposals, counts, strict=True)
        return {sequence: list(proposal.tokens[:count]) for sequence, proposal, count in chosen if count}

    def follow(self, step: dict[Sequence, Run]) -> None:
        """The step's tokens have been picked."""
        if self._heads:
            self._heads.follow(step)

    def _best_proposal(self, sequence: Sequence, most: int) -> Proposal:
        copied = self._ngrams.propose(sequence, most)
        if not self._heads:
            return copied
        return max(copied, self._heads.propose(sequence, most), key=lambda proposal: sum(proposal.chances))
