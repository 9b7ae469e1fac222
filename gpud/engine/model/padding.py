"""Fills a decoding step up to one of a few shapes, so that a GPU needs few recordings."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from gpud.device.batch import NO_SLOT, Run, StateSlots
from gpud.device.interface import PAGE_TOKENS, Phase

_FEWEST_LONGEST = 8


def longest_bound(runs: Sequence[Run]) -> int:
    """Stands in for the length of the longest run, which only sizes a GPU's grids."""
    longest = max(len(run.tokens) for run in runs)
    return 1 if longest == 1 else max(1 << (longest - 1).bit_length(), _FEWEST_LONGEST)


class Padding:
    """Its runs write to a page and a state slot that no sequence has, and their tokens are routed to no expert."""

    def __init__(self, most_tokens: int, page: int, window_page: int, state_slot: int) -> None:
        self._sizes = sorted({size for size in (1, 2, 3, 4, 6, 12, *range(8, most_tokens, 8)) if size < most_tokens})
        self._sizes.append(most_tokens)
        pages, window_pages = np.array([page], np.int32), np.array([window_page], np.int32)
        self._run = Run([], 0, pages, Phase.DECODE, state=StateSlots(NO_SLOT, state_slot), window_pages=window_pages)

    def pad(self, runs: Sequence[Run]) -> list[Run]:
        """Logits follow every token of the result, since their number is part of the shape."""
        runs = [run if run.logit_rows == len(run.tokens) else run._replace(logit_rows=len(run.tokens)) for run in runs]
        tokens, longest = sum(len(run.tokens) for run in runs), min(longest_bound(runs), PAGE_TOKENS)
        extra_tokens = [size - tokens for size in self._sizes if size >= tokens]
        extra_runs = [size - len(runs) for size in self._sizes if size >= len(runs)]
        for extra, count in product(extra_tokens, extra_runs):
            if count <= extra <= count * longest:
                lengths = [(extra + n) // count for n in range(count)]
                return runs + [self._run._replace(tokens=[0] * length, logit_rows=length) for length in lengths]
        return runs
