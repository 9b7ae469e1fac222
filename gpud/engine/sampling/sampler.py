"""Picks a token from logits."""

import copy
import functools
import hashlib
import itertools
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpud.errors import GpudError

BLOCK = 256
"""A row of logits is surveyed in blocks of so many."""
_HEAP_TOKENS = 256
"""The largest `top_k` for which a heap is faster than partitioning the row."""
_LOWEST = float(np.finfo(np.float32).min)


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

    @functools.cached_property
    def biases(self) -> tuple[np.ndarray, np.ndarray]:
        return np.fromiter(self.logit_bias, np.int64), np.fromiter(self.logit_bias.values(), np.float32)


class Logits(NamedTuple):
    row: np.ndarray
    """float32 [vocabulary]"""
    maxima: np.ndarray | None = None
    """Of each block, if they are known already. NaN for a block that has one."""


class SampledToken(NamedTuple):
    token: int
    logprob: float = 0.0
    """The model's own, before penalties and temperature."""
    likeliest: Sequence[tuple[int, float]] = ()


class Sampler:
    """Picks the tokens of one sequence, and remembers them for its penalties.

    Its randomness follows from the seed, the choice and the token's place in the answer, and from nothing else. So an
    answer is the same in whatever steps, and at whichever instances, it is written.
    """

    def __init__(self, sampling: Sampling, prompt: Sequence[int], seed: int = 0) -> None:
        from gpud.engine.sampling import kernels  # which imports Numba

        self._kernels, self._sampling = kernels, sampling
        self._seed, self._choice, self._position = seed % 2**64, 0, 0
        self._penalties = tuple(
            map(float, (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty))
        )
        self._penalised = self._penalties != (1, 0, 0)
        penalised_prompt = prompt if sampling.repetition_penalty != 1 else ()
        self._prompt = np.unique(np.asarray(penalised_prompt, np.int64))
        self._history = np.zeros((2, 0), np.int64)
        """The tokens that have been generated, and how often each. It has room to spare."""
        self._places: dict[int, int] = {}

    def fork(self, choice: int, output: Sequence[int] = ()) -> "Sampler":
        """For a choice of the same prompt, which is not copied. It goes on as if it had picked `output`."""
        other = copy.copy(self)
        other._choice, other._history, other._places = choice, self._history.copy(), self._places.copy()
        for token in output:
            other._count(token)
        return other

    def pick(self, logits: np.ndarray, known: np.ndarray | None = None, mask: np.ndarray | None = None) -> SampledToken:
        """From the two parts of `Logits`, and among the tokens that have their bit in `mask`."""
        kernels, sampling = self._kernels, self._sampling
        scores = logits = np.ascontiguousarray(logits, np.float32)
        if self._penalised or sampling.logit_bias:
            generated, counts = self._history[:, : len(self._places)]
            scores = kernels.adjust(logits, *sampling.biases, self._prompt, generated, counts, *self._penalties)
        if mask is not None:
            scores = kernels.masked(scores, mask)
        maxima, best = self._survey(scores, known if scores is logits else None)
        token = self._draw(scores, maxima, float(scores[best])) if sampling.temperature >= 1e-5 else best
        self._count(token)
        return self.score(token, logits, maxima if scores is logits else known)

    def score(self, token: int, logits: np.ndarray, known: np.ndarray | None = None) -> SampledToken:
        """The token with its log probability and the likeliest in its place, as far as they are asked for."""
        kernels, sampling = self._kernels, self._sampling
        if sampling.logprobs is None:
            return SampledToken(token)
        logits = np.ascontiguousarray(logits, np.float32)
        maxima, best = self._survey(logits, known)
        highest = float(logits[best])
        log_total = highest + math.log(kernels.weigh(logits, maxima, highest, 1.0, -math.inf)[1])
        likeliest = []
        if count := min(sampling.logprobs, len(logits)):
            tokens, values = (column.tolist() for column in kernels.largest(logits, maxima, count))
            likeliest = [(n, value - log_total) for n, value in zip(tokens, values, strict=True)]
        return SampledToken(token, float(logits[token]) - log_total, likeliest)

    def _survey(self, scores: np.ndarray, maxima: np.ndarray | None) -> tuple[np.ndarray, int]:
        if maxima is None:
            maxima, best = self._kernels.survey(scores)
        else:
            best = self._kernels.find_best(scores, maxima)
        if best < 0:
            raise GpudError("the model produced logits that are not finite; its weights may be damaged")
        return maxima, best

    def _count(self, token: int) -> None:
        self._position += 1
        if not self._penalised:
            return
        place = self._places.setdefault(token, len(self._places))
        if place == self._history.shape[1]:
            self._history = np.pad(self._history, [(0, 0), (0, place + 256)])
        self._history[0, place] = token
        self._history[1, place] += 1

    def _top_k(self, scores: np.ndarray, maxima: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The best tokens and their scores. Of equals, the lower token wins."""
        count = self._sampling.top_k
        if count <= _HEAP_TOKENS:
            tokens, values = self._kernels.largest(scores, maxima, count)
            return tokens, values
        least = np.partition(scores, -count)[-count]
        better, equal = np.flatnonzero(scores > least), np.flatnonzero(scores == least)
        tokens = np.concatenate([better, equal[: count - len(better)]])
        return tokens, scores[tokens]

    def _draw(self, scores: np.ndarray, maxima: np.ndarray, highest: float) -> int:
        """Top-p needs no sorting: draw, and keep the token if the likelier ones have less than `top_p` together.

        Otherwise it is outside the nucleus, as is every less likely token, so the next draw is among the likelier
        ones. Each round halves the mass on average. Tokens that tie with the least of the nucleus are in it.
        """
        kernels, sampling, tokens = self._kernels, self._sampling, None
        if 0 < sampling.top_k < len(scores):
            tokens, scores = self._top_k(scores, maxima)
            maxima, _ = kernels.survey(scores)
        scale = 1 / sampling.temperature
        floor = highest + math.log(sampling.min_p) / scale if sampling.min_p else _LOWEST
        masses, mass = kernels.weigh(scores, maxima, highest, scale, floor)
        cut = sampling.top_p * mass
        if sampling.min_p and sampling.top_p < 1:
            cut = sampling.top_p * kernels.weigh(scores, maxima, highest, scale, _LOWEST)[1]
        for attempt in itertools.count():
            index, floor = kernels.draw(scores, masses, highest, scale, floor, self._random(attempt) * mass)
            if sampling.top_p == 1 or floor > highest:
                break
            masses, mass = kernels.weigh(scores, maxima, highest, scale, floor)
            if mass < cut:
                break
        return int(index if tokens is None else tokens[index])

    def _random(self, attempt: int) -> float:
        """Uniform in [0, 1), for one draw of the next token."""
        counter = struct.pack("<4Q", self._seed, self._choice, self._position, attempt)
        return (int.from_bytes(hashlib.blake2b(counter, digest_size=8).digest()) >> 11) / 2**53


def compile_kernels() -> None:
    """So that no request waits for Numba."""
    sampler = Sampler(Sampling(top_k=2, presence_penalty=1.0), ())
    sampler.pick(np.zeros(3, np.float32), mask=np.frombuffer(b"\xff" * 4, np.uint32))
    Sampler(Sampling(), ()).pick(np.zeros(3, np.float32), np.zeros(1, np.float32))
