"""Which experts the cache should hold. `scripts/bench expert_cache` tunes and judges it on a real model's routing.

An expert's heat is the share of recent steps that read it. Arrays are by expert number.
"""

from typing import NamedTuple

import numpy as np

HALF_LIFE = 16
"""In steps."""
MARGIN = 0.25
"""By so much, times the root of the mean heat, must an expert be hotter than the one that it replaces.

The noise in a heat grows with that root, and a copy that only follows noise is wasted.
"""


class Swap(NamedTuple):
    admitted: np.ndarray
    """The hottest first."""
    evicted: np.ndarray


def reheat(heat: np.ndarray, reads: np.ndarray, steps: np.ndarray, half_life: float = HALF_LIFE) -> np.ndarray:
    """After `reads` of each expert in so many `steps` of its layer."""
    kept = 0.5 ** (steps / half_life)
    warmed: np.ndarray = kept * heat + (1 - kept) * reads / np.maximum(steps, 1)
    return warmed


def choose(
    heat: np.ndarray, cached: np.ndarray, on_host: np.ndarray, slots: int, most: int, margin: float = MARGIN
) -> Swap:
    """Admits at most `most` experts, and leaves at most `slots` in the cache. `cached` and `on_host` are masks."""
    inside, outside = np.flatnonzero(cached), np.flatnonzero(on_host & ~cached)
    free = slots - len(inside)
    if free < 0:
        return Swap(outside[:0], lowest(heat, inside, -free))
    hottest, coldest = lowest(-heat, outside, most), lowest(heat, inside, most)
    challengers = hottest[free:][: len(coldest)]
    gains = heat[challengers] - heat[coldest[: len(challengers)]]
    replaced = int((gains > margin * np.sqrt(heat.mean())).sum())
    return Swap(hottest[: free + replaced], coldest[:replaced])


def lowest(values: np.ndarray, numbers: np.ndarray, count: int) -> np.ndarray:
    """Those of the numbers that have the lowest values, in order."""
    if count < len(numbers):
        numbers = numbers[np.argpartition(values[numbers], count)[:count]]
    return numbers[np.argsort(values[numbers], kind="stable")]
