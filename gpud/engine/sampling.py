"""Picks a token from logits."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpud.errors import GpudError

_BLOCK = 256


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    """How many of the likeliest tokens to report. None skips the picked token's logprob too."""


class Pick(NamedTuple):
    token: int
    logprob: float = 0.0
    """The model's own, before penalties and temperature."""
    likeliest: Sequence[tuple[int, float]] = ()


class Sampler:
    """For one sequence."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int], rng: np.random.Generator) -> None:
        self._sampling, self._rng = sampling, rng
        self._seen = set(prompt) if sampling.repetition_penalty != 1 else set()
        self._counts: Counter[int] = Counter()

    def pick(self, logits: np.ndarray) -> Pick:
        scores = self._adjusted(logits)
        token = int(scores.argmax())  # the first NaN, if there is one
        if not math.isfinite(scores[token]):
            raise GpudError("the model produced logits that are not finite; its weights may be damaged")
        if self._sampling.temperature >= 1e-5:
            token = self._draw(scores, scores[token])
        self._seen.add(token)
        self._counts[token] += 1
        if (count := self._sampling.logprobs) is None:
            return Pick(token)
        highest = logits.max()
        log_total = float(highest) + math.log(np.exp(logits - highest).sum())
        likeliest = [(n, float(logits[n]) - log_total) for n in _largest(logits, count).tolist()]
        return Pick(token, float(logits[token]) - log_total, likeliest)

    def _adjusted(self, logits: np.ndarray) -> np.ndarray:
        sampling = self._sampling
        counted = self._counts and (sampling.presence_penalty or sampling.frequency_penalty)
        if not (counted or sampling.logit_bias or sampling.repetition_penalty != 1):
            return logits
        scores = logits.copy()
        if sampling.logit_bias:
            scores[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
        if (penalty := sampling.repetition_penalty) != 1:
            seen = np.fromiter(self._seen, np.intp)
            scores[seen] *= np.where(scores[seen] > 0, 1 / penalty, penalty)
        if counted:
            counts = np.fromiter(self._counts.values(), np.float32)
            scores[list(self._counts)] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        return scores

    def _draw(self, scores: np.ndarray, highest: np.float32) -> int:
        sampling = self._sampling
        tokens = _largest(scores, sampling.top_k) if 0 < sampling.top_k < len(scores) else None
        # The floor keeps exp() out of subnormal numbers, which are slow, and is far below what a draw can resolve.
        odds = ((scores if tokens is None else scores[tokens]) - highest) * np.float32(1 / sampling.temperature)
        np.exp(np.maximum(odds, -80, out=odds), out=odds)
        if sampling.top_p < 1:
            odds *= _nucleus(odds, sampling.top_p)
        if sampling.min_p:
            odds *= odds >= sampling.min_p
        # In two stages, as a running sum over a large vocabulary is slow.
        block = _choose(np.add.reduceat(odds, np.arange(0, len(odds), _BLOCK)), self._rng) * _BLOCK
        index = block + _choose(odds[block : block + _BLOCK], self._rng)
        return index if tokens is None else int(tokens[index])


def _choose(odds: np.ndarray, rng: np.random.Generator) -> int:
    running = odds.cumsum(dtype=np.float64)
    return int(running.searchsorted((1 - rng.random()) * running[-1]))


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """Their indices, largest first."""
    if not count:
        return np.empty(0, np.intp)
    # At least `count` values reach the count-th largest of the blocks' maxima, and few others do.
    maxima = np.maximum.reduceat(values, np.arange(0, len(values), _BLOCK))
    candidates = np.flatnonzero(values >= (np.partition(maxima, -count)[-count] if count <= len(maxima) else -np.inf))
    return candidates[np.argsort(-values[candidates], kind="stable")[:count]]


def _nucleus(odds: np.ndarray, top_p: float) -> np.ndarray:
    """A mask of the fewest tokens that together reach `top_p`, and those that tie with the least of them."""
    total = float(odds.sum())
    # All tokens below this bound together have less than the mass that is to be cut, so they need no sorting.
    ranked = np.sort(odds[odds >= min((1 - top_p) * total / len(odds), 1)])[::-1]
    last = min(int(ranked.cumsum(dtype=np.float64).searchsorted(top_p * total)), len(ranked) - 1)
    mask: np.ndarray = odds >= ranked[last]
    return mask
