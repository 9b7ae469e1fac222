"""Typical steps' choices of experts. A layer waits for its slowest device, so their scatter matters too."""

import functools
from typing import NamedTuple

import numpy as np

from gpud.speed.work import PROMPT, STREAMS

SAMPLES = 24
TYPICAL_SKEW = 0.9
"""The deviation of the logarithm of an expert's load. The hottest half then gets 80% of the tokens, as in Granite."""


class Picks(NamedTuple):
    """Of one layer, in SAMPLES steps."""

    ids: np.ndarray
    """[SAMPLES, streams, K]: each token's experts, while decoding."""
    counts: np.ndarray
    """[SAMPLES, E]: each expert's tokens, in a prompt."""


@functools.lru_cache(32)
def typical_picks(experts: int, top_k: int) -> Picks:
    """For when it is not known which experts are the hot ones."""
    return picks_by_load(np.random.default_rng(0).lognormal(0, TYPICAL_SKEW, (SAMPLES, experts)), top_k)


def picks_by_load(load: np.ndarray, top_k: int) -> Picks:
    """load is [E] or [SAMPLES, E]. The same load gives the same picks."""
    draws, experts = np.random.default_rng(1), load.shape[-1]
    load = np.broadcast_to(load + 1e-9, (SAMPLES, experts))
    # A token takes the experts whose exponential clocks ring first, which draws them without replacement.
    clocks = draws.exponential(size=(SAMPLES, STREAMS.tokens, experts)) / load[:, None]
    ids = np.argpartition(clocks, top_k - 1)[..., :top_k]
    counts = draws.binomial(PROMPT.tokens, np.minimum(top_k * load / load.sum(1, keepdims=True), 1))
    return Picks(ids, counts * (PROMPT.tokens * top_k / counts.sum(1, keepdims=True)))
