"""Gives the sequences of a decode step the drafts that are worth checking."""

from collections.abc import Callable

from gpud.engine.drafts.ngrams import Ngrams
from gpud.engine.drafts.policy import StepCosts, choose_counts
from gpud.engine.sequence import Sequence


class Drafter:
    """One instance's source of drafts, with what it has measured. They change an answer's speed, and nothing else."""

    def __init__(self, is_on: Callable[[], bool] = lambda: True) -> None:
        self.is_on = is_on
        self.costs = StepCosts()
        self._ngrams = Ngrams()

    def draft(self, rooms: dict[Sequence, int], spare: int, recomputes: bool) -> dict[Sequence, list[int]]:
        """For a step of these sequences, with the most drafts that each has room for, and all of them together."""
        if spare <= 0:
            return {}
        most = 2 * spare // len(rooms) + 1
        proposals = [self._ngrams.propose(sequence, min(room, most)) for sequence, room in rooms.items()]
        tokens = sum(sequence.uncomputed for sequence in rooms)
        counts = choose_counts([proposal.chances for proposal in proposals], tokens, spare, self.costs, recomputes)
        chosen = zip(rooms, proposals, counts, strict=True)
        return {sequence: list(proposal.tokens[:count]) for sequence, proposal, count in chosen if count}
