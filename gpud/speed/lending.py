"""How much of what an instance's worker holds is best left to idle workers' copies, and how fast steps then are."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpud.speed.step_time import Estimate, Layers, PromptPlan, StepModel
from gpud.speed.work import STREAMS

CLEAR_GAIN = 1.03
"""Less is not worth the messages."""
GAIN_FOR_SEVERAL = 1.15
"""Lending only for several streams makes a token's rounding depend on their number, so it must bring more."""
_LAG_SHARES = (1.0, 0.4, 0.0)
"""A token's division ignores what else is in the step. Reckoning with less than the true delay suits many streams."""
_BALANCING_ROUNDS = 6
_NEXT_TO_NOTHING = 1e-4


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


class DecodingPlan(NamedTuple):
    """How the work of decoding is divided among D members."""

    borrowers: np.ndarray
    """bool [D]: those that may compute what the instance's worker holds too."""
    lags: np.ndarray
    """[D]: the seconds that a router reckons a call to take, besides computing."""
    fewest_streams: int = 1
    """With fewer, nobody borrows."""


class Lending(NamedTuple):
    """What a router is told, and what that brings."""

    decoding: DecodingPlan
    prompts: PromptPlan
    outlook: Outlook


def best_lending(model: StepModel, layers: Sequence[Layers]) -> Lending:
    """No kind of step is slower with it than without."""
    idle = model.apart & [member.idle for member in model.members]
    willing = np.zeros(len(model.members), bool)
    for group in layers:
        willing |= idle & group.held[group.held[:, ~model.remote].any(1)].any(0)
    decoding, one, several = _best_decoding(model, layers, willing)
    (plan, prompt), *others = ((plan, model.prompt(layers, plan)) for plan in _prompt_plans(model, layers, willing))
    for other_plan, other in others:
        if CLEAR_GAIN * other.seconds < prompt.seconds:
            plan, prompt = other_plan, other
    return Lending(decoding, plan, Outlook(one, several, prompt))


def _best_decoding(
    model: StepModel, layers: Sequence[Layers], willing: np.ndarray
) -> tuple[DecodingPlan, Estimate, Estimate]:
    """With its estimates for one stream and for several."""
    true_lags = model.delays + model.token_seconds
    plain = DecodingPlan(np.zeros_like(willing), true_lags)
    plain_one, plain_several = model.decoding(layers, plain.borrowers, plain.lags)
    best, bar = (plain, plain_one, plain_several), plain_one.seconds * plain_several.seconds / CLEAR_GAIN**2
    for share in _LAG_SHARES if willing.any() else ():
        plan = DecodingPlan(willing, share * true_lags)
        one, several = model.decoding(layers, plan.borrowers, plan.lags)
        loss, gain = CLEAR_GAIN * one.seconds - plain_one.seconds, plain_several.seconds - several.seconds
        if loss > 0:
            if GAIN_FOR_SEVERAL * several.seconds > plain_several.seconds:
                continue
            # Somewhere between one stream and several, lending begins to pay.
            fewest = 1 + math.ceil((STREAMS.sequences - 1) * loss / (loss + gain))
            plan, one = plan._replace(fewest_streams=fewest), plain_one
        if gain > 0 and one.seconds * several.seconds < bar:
            best, bar = (plan, one, several), one.seconds * several.seconds
    return best


def _prompt_plans(model: StepModel, layers: Sequence[Layers], willing: np.ndarray) -> Iterator[PromptPlan]:
    """The plainest first."""
    nobody = np.zeros_like(willing)
    calls_others = any(model.options(group.held, nobody)[:, model.remote].any() for group in layers)
    for chunks in (1, 2) if calls_others else (1,):
        yield PromptPlan(nobody, model.speeds / model.speeds[0], chunks)
    for chunks in (1, 2) if willing.any() else ():
        plan = _balanced(model, layers, PromptPlan(willing, model.pair_seconds[0] / model.pair_seconds, chunks))
        yield plan
        # Where reading the weights is what takes the time, even a few tokens at home cost as much as all.
        yield plan._replace(weights=np.where(model.remote, plan.weights, _NEXT_TO_NOTHING * plan.weights))


def _balanced(model: StepModel, layers: Sequence[Layers], plan: PromptPlan) -> PromptPlan:
    """With weights that keep all busy about equally long. The instance's device gets less, as it has attention too."""
    shared = [group for group in layers if model.options(group.held, plan.borrowers).sum(1).max() > 1]
    hidden = model.hidden_seconds(layers, plan)
    for _ in range(_BALANCING_ROUNDS):
        times = [each.sum(-1).mean(0) for each in model.prompt_times(shared, plan)]
        busy = np.average(times, 0, [group.number for group in shared]) + hidden.max() - hidden
        plan = plan._replace(weights=plan.weights * np.clip(busy[0] / np.maximum(busy, 1e-12), 0.25, 4))
    return plan
