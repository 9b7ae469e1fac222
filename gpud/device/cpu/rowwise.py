"""Kernels that treat each token on its own."""

import numpy as np
from numba import njit

from gpud.device.cpu.native import kernel
from gpud.device.cpu.simd import reinterpret

f32 = np.float32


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


@kernel
def add_norm(x: np.ndarray, delta: np.ndarray, scale: float, gain: np.ndarray, eps: float, out: np.ndarray) -> None:
    for t in range(len(x)):
        if scale:
            for i in range(x.shape[1]):
                x[t, i] += f32(scale) * delta[t, i]
        rms_norm(x[t], gain, eps, out[t])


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


@kernel
def route(
    logits: np.ndarray,
    sigmoid: bool,
    normalise: bool,
    scale: float,
    groups: int,
    top_groups: int,
    preference: np.ndarray,
    ids: np.ndarray,
    weights: np.ndarray,
    tally: np.ndarray,
) -> None:
    count, top_k = logits.shape[1], ids.shape[1]
    for t in range(len(logits)):
        row, best = logits[t], ids[t]
        choices = row
        if len(preference):
            choices = np.empty(count, np.float32)
            for expert in range(count):
                choices[expert] = f32(1) / (f32(1) + exp(-row[expert])) + preference[expert]
            if top_groups < groups:
                _keep_groups(choices, groups, top_groups)
        _best(choices, best)
        highest, total = row[best[0]], f32(sigmoid)
        for k in range(top_k):
            logit = row[best[k]]
            weights[t, k] = 1 / (1 + exp(-logit)) if sigmoid else exp(logit - highest)
        if normalise:
            total = weights[t].sum() + f32(1e-20)
        elif not sigmoid:
            for expert in range(count):
                total += exp(row[expert] - highest)
        for k in range(top_k):
            weights[t, k] *= f32(scale) / total
            if len(tally):
                tally[best[k]] += 1
