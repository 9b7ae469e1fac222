"""Drafts from a model's multi-token head.

The head has a KV cache of its own, so it follows every step, prompts too. Its first guess comes from the model's hidden
state, and each further one from its own last state and guess.
"""

import time

import numpy as np

from gpud.device.batch import Run, StateSlots
from gpud.device.interface import PAGE_TOKENS, Phase
from gpud.engine.drafts.policy import HitRate, Proposal, StepCosts, choose_depth
from gpud.engine.model.mtp import MtpHead
from gpud.engine.sequence import Sequence, SequenceStatus

MOST_GUESSES = 4
_USUAL_HIT_RATE = 0.7
_PROBE_STEPS = 32
"""While guesses do not pay, one is made in so many steps, to see whether that is still so."""


class _Track:
    """What the head knows of one running sequence."""

    def __init__(self, slot: int) -> None:
        self.slot = slot
        """For a recurrent state. The next one is for that after its guesses, which is thrown away."""
        self.fed = 0
        """So many positions have been through the head."""
        self.rates = [HitRate(memory=64) for _ in range(MOST_GUESSES)]
        self.guesses: list[int] = []
        self.guessed_at = 0
        """The sequence's length then."""


class HeadGuesses:
    """Feeds the head, has it guess as far as that pays, and counts how often it was right."""

    def __init__(self, head: MtpHead, costs: StepCosts) -> None:
        self._head, self._costs = head, costs
        self._rates = [HitRate(memory=256) for _ in range(MOST_GUESSES)]
        """Of all sequences, which is what a new one starts from. For each guess, given that those before were right."""
        self._tracks: dict[Sequence, _Track] = {}
        self._free_slots = list(range(0, 2 * head.limits.sequences, 2))
        self._idle_steps = 0

    def propose(self, sequence: Sequence, most: int) -> Proposal:
        track = self._tracks.get(sequence)
        if not track or track.guessed_at != sequence.length:
            return Proposal()
        guesses = track.guesses[:most]
        return Proposal(guesses, self._chances(track)[: len(guesses)])

    def follow(self, step: dict[Sequence, Run]) -> None:
        """After the step's tokens have been picked, and before its pages can go to another sequence."""
        for sequence in step:
            if sequence not in self._tracks:
                self._forget_stopped(but=step)
                self._tracks[sequence] = _Track(self._free_slots.pop())
            self._score(sequence)
        guessing = [sequence for sequence, run in step.items() if _has_new_token(sequence, run)]
        depth = self._depth(guessing) if len(guessing) == len(step) else 0
        runs, rows, first_row = [], list[int](), 0
        for sequence, run in step.items():
            own = self._shifted(sequence, run)._replace(logit_rows=min(depth, 1))
            skipped = first_row + own.start - run.start
            runs += [own] if own.tokens else []
            rows += range(skipped, skipped + len(own.tokens))
            first_row += len(run.tokens)
        if depth:
            self._guess(guessing, runs, rows, depth)
        elif runs:
            self._head.predict(runs, rows)
        self._head.hidden = []
        self._forget_stopped(but={})

    def _shifted(self, sequence: Sequence, run: Run) -> Run:
        """The run's positions that were right and are new to the head, each with the token that came after it."""
        track, end = self._tracks[sequence], run.start + len(run.tokens)
        start = min(max(run.start, track.fed), end) if run.phase is Phase.DECODE else run.start
        tokens = sequence.tokens(start + 1, end + 1).tolist()
        if sequence in sequence.group.awaiting_masks:  # its hidden states will be gone when its tokens are known
            tokens = [*tokens, *sequence.drafts, 0][: end - start]
        track.fed = min(start + len(tokens), sequence.length - 1)
        return Run(tokens, start, run.pages, run.phase, state=StateSlots(track.slot, track.slot))

    def _guess(self, sequences: list[Sequence], runs: list[Run], rows: list[int], depth: int) -> None:
        began, passes, is_decoding = time.perf_counter(), 0, all(run.phase is Phase.DECODE for run in runs)
        tracks = [self._tracks[sequence] for sequence in sequences]
        for sequence, track in zip(sequences, tracks, strict=True):
            track.guessed_at = sequence.length
        while runs and passes < depth:
            guesses = np.argmax(self._head.predict(runs, rows), axis=1).tolist()
            for track, guess in zip(tracks, guesses, strict=True):
                track.guesses.append(guess)
            further = [_further(run, guess, track) for run, guess, track in zip(runs, guesses, tracks, strict=True)]
            rows = [n for n, run in enumerate(further) if run.start < len(run.pages) * PAGE_TOKENS]
            runs, tracks, passes = [further[n] for n in rows], [tracks[n] for n in rows], passes + 1
        if is_decoding:
            self._costs.measure_guess((time.perf_counter() - began) / passes)

    def _depth(self, sequences: list[Sequence]) -> int:
        """How many tokens to guess for each."""
        most = min(self._head.limits.decode_tokens // len(sequences) - 1, MOST_GUESSES)
        if most <= 0:
            return 0
        depth = choose_depth([self._chances(self._tracks[sequence])[:most] for sequence in sequences], self._costs)
        self._idle_steps = 0 if depth else self._idle_steps + 1
        return 1 if self._idle_steps and self._idle_steps % _PROBE_STEPS == 0 else depth

    def _chances(self, track: _Track) -> list[float]:
        """A depth that has seldom been tried is expected to do as the one before it."""
        chances, chance, shared = [], 1.0, _USUAL_HIT_RATE
        for own, of_all in zip(track.rates, self._rates, strict=True):
            shared = of_all.estimate(shared)
            chance *= own.estimate(shared, weight=8)
            chances.append(chance)
        return chances

    def _score(self, sequence: Sequence) -> None:
        """Its last guesses, as far as tokens have come since."""
        track = self._tracks[sequence]
        tokens = sequence.tokens(track.guessed_at, track.guessed_at + len(track.guesses))
        for guess, token, own, of_all in zip(track.guesses, tokens, track.rates, self._rates, strict=False):
            own.count(guess == token)
            of_all.count(guess == token)
            if guess != token:
                break
        track.guesses = []

    def _forget_stopped(self, but: dict[Sequence, Run]) -> None:
        for sequence in [one for one in self._tracks if one.status is not SequenceStatus.RUNNING and one not in but]:
            self._free_slots.append(self._tracks.pop(sequence).slot)


def _has_new_token(sequence: Sequence, run: Run) -> bool:
    """Whether the step ended by giving it one, from which it goes on."""
    goes_on = sequence.status is SequenceStatus.RUNNING and sequence not in sequence.group.awaiting_masks
    return goes_on and sequence.phase is Phase.DECODE and run.logit_rows > 0


def _further(run: Run, guess: int, track: _Track) -> Run:
    state = StateSlots(run.state.target, track.slot + 1)
    return Run([guess], run.start + len(run.tokens), run.pages, Phase.DECODE, state=state)
