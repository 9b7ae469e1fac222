"""Kernels that treat each token on its own."""

from typing import NamedTuple

import numpy as np
from numba import njit

from gpud.device.cpu.native import fetch_add, floats, ints, kernel, read, routine
from gpud.device.cpu.simd import reinterpret

f32 = np.float32
PIECE_TOKENS = 16
"""In one piece of a job that treats each token on its own."""
ROW_COST = 32
"""Such a job takes about as long for each number as so many products do."""
CAPPED_NUMBERS = 2**14
"""In one piece of `soft_cap`, whose one row may be a whole vocabulary."""


@kernel
def piece_tokens(piece: int, tokens: int) -> range:
    return range(piece * PIECE_TOKENS, min((piece + 1) * PIECE_TOKENS, tokens))


@njit(inline="always")
def exp(x: np.float32) -> np.float32:
    """Within 1e-5 of e**x, in a form that vectorises; libm's does not."""
    power = x * f32(1.442695041)
    power = f32(-126) if power < f32(-126) else power
    power = f32(126) if power > f32(126) else power
    whole = np.floor(power + f32(0.5))
    r = (power - whole) * f32(0.6931471806)
    series = f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720))
    series = f32(1) + r * (f32(1) + r * (f32(0.5) + r * (f32(1 / 6) + r * series)))
    two_to_whole = reinterpret(np.int32((np.int32(whole) + np.int32(127)) << np.int32(23)), np.float32)
    return f32(series * two_to_whole)


@kernel
def rms_norm(x: np.ndarray, gain: np.ndarray, eps: float, out: np.ndarray) -> None:
    squares = f32(0)
    for i in range(len(x)):
        squares += x[i] * x[i]
    scale = f32(1 / np.sqrt(squares / len(x) + eps))
    for i in range(len(x)):
        out[i] = x[i] * scale * gain[i]


class AddCall(NamedTuple):
    """x [tokens, width] += scale * delta"""

    x: int
    delta: int
    scale: float
    tokens: int
    width: int


@routine
def add(arguments: int, piece: int) -> None:
    own = read(arguments, AddCall, 0)
    for t in piece_tokens(piece, own.tokens):
        x, delta = floats(own.x + 4 * t * own.width, own.width), floats(own.delta + 4 * t * own.width, own.width)
        for i in range(own.width):
            x[i] += f32(own.scale) * delta[i]


class SoftCapCall(NamedTuple):
    """x [numbers] = cap * tanh(x / cap)"""

    x: int
    numbers: int
    cap: float


@routine
def soft_cap(arguments: int, piece: int) -> None:
    own = read(arguments, SoftCapCall, 0)
    x = floats(own.x + 4 * piece * CAPPED_NUMBERS, min(CAPPED_NUMBERS, own.numbers - piece * CAPPED_NUMBERS))
    cap, rate = f32(own.cap), f32(2 / own.cap)
    for i in range(len(x)):
        x[i] = cap - f32(2) * cap / (exp(rate * x[i]) + f32(1))


class AddNormCall(NamedTuple):
    """x [tokens, width] += scale * delta, and out = rms_norm(x) * gain"""

    x: int
    delta: int
    """0 for none."""
    scale: float
    gain: int
    eps: float
    tokens: int
    width: int
    out: int


@routine
def add_norm(arguments: int, piece: int) -> None:
    own = read(arguments, AddNormCall, 0)
    for t in piece_tokens(piece, own.tokens):
        start = 4 * t * own.width
        x = floats(own.x + start, own.width)
        if own.delta:
            delta = floats(own.delta + start, own.width)
            for i in range(own.width):
                x[i] += f32(own.scale) * delta[i]
        rms_norm(x, floats(own.gain, own.width), own.eps, floats(own.out + start, own.width))


@kernel
def _best(values: np.ndarray, best: np.ndarray) -> None:
    """An insertion sort. It leaves distinct, valid indices even among NaNs, and the lower one wins a tie."""
    for index in range(len(values)):
        place = min(index, len(best))
        while place > 0 and values[index] > values[best[place - 1]]:
            if place < len(best):
                best[place] = best[place - 1]
            place -= 1
        if place < len(best):
            best[place] = index


@kernel
def _keep_groups(choices: np.ndarray, groups: int, top_groups: int) -> None:
    members, sums = choices.reshape(groups, -1), np.empty(groups, np.float32)
    two, ranked = np.empty(2, np.int32), np.empty(groups, np.int32)
    for group in range(groups):
        _best(members[group], two)
        sums[group] = members[group, two[0]] + members[group, two[1]]
    _best(sums, ranked)
    for group in ranked[top_groups:]:
        members[group] = -np.inf


class RouteCall(NamedTuple):
    """`Device.route`. An array that is absent has the address 0."""

    logits: int
    tokens: int
    experts: int
    top_k: int
    sigmoid: int
    softplus_root: int
    normalise: int
    scale: float
    groups: int
    top_groups: int
    score_bias: int
    scales: int
    ids: int
    weights: int
    tally: int
    given: int
    real_rows: int


@kernel
def _softplus_root(logit: np.float32) -> np.float32:
    return f32(np.sqrt(max(logit, f32(0)) + np.log1p(exp(-abs(logit)))))


@routine
def route(arguments: int, piece: int) -> None:
    own = read(arguments, RouteCall, 0)
    for t in piece_tokens(piece, own.tokens):
        logits = floats(own.logits + 4 * t * own.experts, own.experts)
        best, weights = ints(own.ids + 4 * t * own.top_k, own.top_k), floats(own.weights + 4 * t * own.top_k, own.top_k)
        choices = logits
        if own.score_bias:
            choices, score_bias = np.empty(own.experts, np.float32), floats(own.score_bias, own.experts)
            for expert in range(own.experts):
                choices[expert] = f32(1) / (f32(1) + exp(-logits[expert])) + score_bias[expert]
            for expert in range(own.experts if own.softplus_root else 0):
                choices[expert] = _softplus_root(logits[expert]) + score_bias[expert]
            if own.top_groups < own.groups:
                _keep_groups(choices, own.groups, own.top_groups)
        _best(choices, best)
        for k in range(own.top_k if own.given else 0):
            best[k] = floats(own.given + 4 * t * own.top_k, own.top_k)[k]
        highest, total = logits[best[0]], f32(own.sigmoid)
        for k in range(own.top_k):
            logit = logits[best[k]]
            weights[k] = 1 / (1 + exp(-logit)) if own.sigmoid else exp(logit - highest)
            if own.softplus_root:
                weights[k] = _softplus_root(logit)
        if own.normalise:
            total = weights.sum() + f32(1e-20)
        elif not own.sigmoid:
            for expert in range(own.experts):
                total += exp(logits[expert] - highest)
        for k in range(own.top_k):
            weights[k] *= f32(own.scale) / total
            if own.scales:
                weights[k] *= floats(own.scales, own.experts)[best[k]]
            if own.real_rows and t >= ints(own.real_rows, 1)[0]:
                best[k] = -1
            elif own.tally:
                fetch_add(own.tally + 8 * np.int64(best[k]), 1)
