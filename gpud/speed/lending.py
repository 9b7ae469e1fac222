"""How much of what an instance's worker holds is best left to idle workers' copies, and how fast steps then are."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpud.speed.step_time import Estimate, Layers, StepModel

CLEAR_GAIN = 1.03
"""Less is not worth the messages."""
_LAG_SHARES = (1.0, 0.5, 0.0)
"""A token's division ignores what else is in the step. Reckoning with less than the true delay suits many streams."""
_BALANCING_ROUNDS = 6


class Outlook(NamedTuple):
    """What to expect of an instance."""

    one_stream: Estimate
    streams: Estimate
    prompt: Estimate

    def gain_over(self, other: "Outlook") -> float:
        """The geometric mean of the three."""
        return math.exp(np.log(self.gains_over(other)).mean())

    def loses_to(self, other: "Outlook") -> bool:
        """Whether any kind of step is slower."""
        return bool(CLEAR_GAIN * min(self.gains_over(other)) < 1)

    def gains_over(self, other: "Outlook") -> list[float]:
        return [theirs.seconds / ours.seconds for ours, theirs in zip(self, other, strict=True)]


class Lending(NamedTuple):
    """What a router is told of each of D members, and what that brings."""

    decoding_borrowers: np.ndarray
    """bool [D]: those that may compute what the instance's worker holds too."""
    lags: np.ndarray
    """[D]: the seconds that it reckons a call to take, besides computing."""
    prompt_borrowers: np.ndarray
    prompt_weights: np.ndarray
    """[D]: by which an expert's copies divide its tokens."""
    outlook: Outlook


def best_lending(model: StepModel, layers: Sequence[Layers]) -> Lending:
    """No kind of step is slower with it than without."""
    nobody = np.zeros(len(model.members), bool)
    idle = model.apart & [member.idle for member in model.members]
    borrowers = nobody.copy()
    for group in layers:
        borrowers |= idle & group.held[group.held[:, ~model.remote].any(1)].any(0)

    true_lags = model.delays + model.token_seconds
    decoding, lags, (one, several) = nobody, true_lags, model.decoding(layers, nobody, true_lags)
    bar, longest = one.seconds * several.seconds / CLEAR_GAIN**2, one.seconds
    for share in _LAG_SHARES if borrowers.any() else ():
        alone, together = model.decoding(layers, borrowers, share * true_lags)
        if alone.seconds <= longest and alone.seconds * together.seconds < bar:
            decoding, lags, one, several = borrowers, share * true_lags, alone, together
            bar = alone.seconds * together.seconds

    prompting, weights = nobody, model.speeds / model.speeds[0]
    prompt = model.prompt(layers, nobody, weights)
    if borrowers.any():
        balanced = _balanced_weights(model, layers, borrowers)
        shared = model.prompt(layers, borrowers, balanced)
        if CLEAR_GAIN * shared.seconds < prompt.seconds:
            prompting, weights, prompt = borrowers, balanced, shared
    return Lending(decoding, lags, prompting, weights, Outlook(one, several, prompt))


def _balanced_weights(model: StepModel, layers: Sequence[Layers], borrowers: np.ndarray) -> np.ndarray:
    """With which all are busy about equally long. The instance's device gets less, as it also computes attention."""
    shared = [group for group in layers if model.options(group.held, borrowers).sum(1).max() > 1]
    weights: np.ndarray = model.pair_seconds[0] / model.pair_seconds
    attention = ~model.apart * model.attention_seconds(layers)
    for _ in range(_BALANCING_ROUNDS):
        times = [each.sum(-1).mean(0) for each in model.prompt_times(shared, borrowers, weights)]
        busy = np.average(times, 0, [group.number for group in shared]) + attention
        weights = weights * np.clip(busy[0] / np.maximum(busy, 1e-12), 0.25, 4)
    return weights
