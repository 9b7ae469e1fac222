"""Numba kernels over one row of float32 scores.

A row is read in blocks. Their maxima, found in the one pass that every pick needs, tell the later passes which blocks
to skip. A token's odds are exp((score - highest) * scale). The kernels keep the interpreter lock: NumPy would give it
up at each call, and with many streams open, winning it back takes longer than the arithmetic.
"""

import heapq
import math

import numpy as np
from numba import njit

from gpud.device.cpu.native import kernel
from gpud.device.cpu.rowwise import exp
from gpud.engine.sampling.sampler import BLOCK

_LEAST_EXPONENT = np.float32(-80)
"""Odds below this are far less than a draw can resolve, and near the subnormal numbers, which are slow."""
_INFINITY, _MAGNITUDE = np.int32(0x7F800000), np.int32(0x7FFFFFFF)


@njit(inline="always")
def _odds(score: float, highest: float, scale: float, floor: float) -> float:
    """0 below `floor`."""
    exponent = (score - highest) * scale
    odds = exp(exponent if exponent > _LEAST_EXPONENT else _LEAST_EXPONENT)
    return odds if score >= floor else np.float32(0)  # type: ignore[return-value]


@njit(inline="always")
def _ordered(bits: np.int32) -> np.int32:
    """Turns a float's bits into an integer that sorts as the float does, and back. Only integer maxima vectorise."""
    return np.int32(bits ^ ((bits >> 31) & _MAGNITUDE))


@njit(inline="always")
def _block(scores: np.ndarray, number: int) -> np.ndarray:
    return scores[number * BLOCK : (number + 1) * BLOCK]


@njit(inline="always")
def _repeated(score: float, penalty: float) -> float:
    return score / penalty if score > 0 else score * penalty


@kernel
def find_best(scores: np.ndarray, maxima: np.ndarray) -> int:
    """The first token with the highest score; -1 if that is not finite, or any of the maxima is NaN."""
    best = 0
    for number in range(len(maxima)):
        if math.isnan(maxima[number]):
            return -1
        if maxima[number] > maxima[best]:
            best = number
    return best * BLOCK + int(_block(scores, best).argmax()) if math.isfinite(maxima[best]) else -1


@kernel
def survey(scores: np.ndarray) -> tuple[np.ndarray, int]:
    """Each block's maximum, and `find_best`."""
    maxima = np.empty(-(-len(scores) // BLOCK), np.float32)
    bits, widest = scores.view(np.int32), np.int32(0)
    for number in range(len(maxima)):
        block, top = _block(bits, number), np.int32(-(2**31))
        for n in range(len(block)):
            top, widest = max(top, _ordered(block[n])), max(widest, np.int32(block[n] & _MAGNITUDE))
        maxima[number] = np.int32(_ordered(top)).view(np.float32)
    return maxima, -1 if widest > _INFINITY else find_best(scores, maxima)


@kernel
def weigh(
    scores: np.ndarray, maxima: np.ndarray, highest: float, scale: float, floor: float
) -> tuple[np.ndarray, float]:
    """The odds of the tokens that reach `floor`, summed for each block and in all."""
    masses, total = np.empty(len(maxima), np.float32), 0.0
    top, factor, least = np.float32(highest), np.float32(scale), np.float32(floor)
    for number in range(len(maxima)):
        mass = np.float32(0)
        if maxima[number] >= least:
            block = _block(scores, number)
            for n in range(len(block)):
                mass += _odds(block[n], top, factor, least)
        masses[number] = mass
        total += float(mass)
    return masses, total


@kernel
def draw(
    scores: np.ndarray, masses: np.ndarray, highest: float, scale: float, floor: float, point: float
) -> tuple[int, float]:
    """The token at `point` in the running sum of what `weigh` counted, and the floor that is just above its score."""
    top, factor, least = np.float32(highest), np.float32(scale), np.float32(floor)
    number, rest = 0, point
    for candidate in range(len(masses)):  # if rounding leaves a rest, the last one that counts is taken
        if masses[candidate] > 0:
            number, rest = candidate, point
            point -= masses[candidate]
            if point < 0:
                break
    token = 0
    for candidate in range(number * BLOCK, min((number + 1) * BLOCK, len(scores))):
        if scores[candidate] >= least:
            token = candidate
            rest -= _odds(scores[token], top, factor, least)
            if rest < 0:
                break
    return token, np.nextafter(scores[token], np.float32(np.inf))


@kernel
def largest(scores: np.ndarray, maxima: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The `count` (1 to all) best tokens and their scores, highest first. Of equals, the lower token wins."""
    # At least `count` scores reach the count-th largest of the blocks' maxima, and few others do.
    tops = [np.float32(-np.inf) for _ in range(count)]
    for top in maxima:
        if top > tops[0]:
            heapq.heapreplace(tops, top)
    heap = [(tops[0], -len(scores)) for _ in range(count)]
    for number in range(len(maxima)):
        if (maxima[number], -number * BLOCK) > heap[0]:
            least = heap[0][0]
            for token in range(number * BLOCK, min((number + 1) * BLOCK, len(scores))):
                if scores[token] >= least and (scores[token], -token) > heap[0]:
                    heapq.heapreplace(heap, (scores[token], -token))
                    least = heap[0][0]
    tokens, values = np.empty(count, np.int64), np.empty(count, np.float32)
    for place in range(count - 1, -1, -1):
        values[place], negated = heapq.heappop(heap)
        tokens[place] = -negated
    return tokens, values


@kernel
def masked(scores: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """A copy in which only the tokens whose bits are set can be picked. Most words of a mask are all ones, or none."""
    kept = scores.copy()
    for word in range(-(-len(scores) // 32)):
        bits = mask[word]
        if bits != 0xFFFFFFFF:
            part = kept[word * 32 : (word + 1) * 32]
            for n in range(len(part)):
                part[n] = part[n] if (bits >> n) & 1 else -np.inf
    return kept


@kernel
def adjust(
    logits: np.ndarray,
    biased: np.ndarray,
    biases: np.ndarray,
    prompt: np.ndarray,
    generated: np.ndarray,
    counts: np.ndarray,
    repetition: float,
    presence: float,
    frequency: float,
) -> np.ndarray:
    """A copy with biases and penalties. No token is twice in `prompt`, or in `generated`, which has `counts`."""
    scores = logits.copy()
    for n in range(len(biased)):
        scores[biased[n]] += biases[n]
    unpenalised = scores[generated]  # a token that is in the prompt too is penalised once
    for token in prompt:
        scores[token] = _repeated(scores[token], repetition)
    for n in range(len(generated)):
        scores[generated[n]] = _repeated(unpenalised[n], repetition) - (presence + frequency * counts[n])
    return scores
