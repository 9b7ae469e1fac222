"""Lays out a step's tokens as the `Batch` that kernels read, in one array so that it takes one copy."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpud.device.interface import PAGE_TOKENS, Array, Batch, Device, Phase

_I32, _F32 = np.dtype(np.int32), np.dtype(np.float32)


NO_SLOT = -1
TOKENS_BEFORE = 7


class StateSlots(NamedTuple):
    """Where a run's recurrent state is read and written. No run of a step writes a slot that another one uses."""

    source: int = 0
    """The state before its tokens. Kernels find NO_SLOT here at a sequence's start, which stands for zeros."""
    target: int = 0
    """For the state after them. It may be `source`."""
    saved: int = NO_SLOT
    saved_after: int = 0
    """The state after so many of them, at least one, also goes to `saved`."""


class Run(NamedTuple):
    """The next tokens of one sequence."""

    tokens: Sequence[int]
    start: int
    """The position of the first."""
    pages: np.ndarray
    """int32: the sequence's pages, at least up to the last of these tokens."""
    phase: Phase
    logit_rows: int = 1
    """Logits are wanted after so many of its tokens, counted from the last. 0 for a chunk in the middle of a prompt."""
    state: StateSlots = StateSlots()
    before: Sequence[int] = ()
    """Up to TOKENS_BEFORE tokens that lead up to these, for a model that looks up n-grams."""
    window_pages: np.ndarray | None = None
    """In place of `pages`, if sliding layers have pages of their own. Those behind the window mean nothing."""


def step_phase(runs: Sequence[Run]) -> Phase:
    return Phase.DECODE if all(run.phase is Phase.DECODE for run in runs) else Phase.PREFILL


class Packer:
    def __init__(self, frequencies: Sequence[float], gain: float) -> None:
        """Both are RoPE's."""
        self._frequencies = np.array(frequencies, np.float32)
        self._gain = np.float32(gain)

    def size(self, tokens: int, logit_rows: int, sequences: int, pages: int) -> int:
        """In int32 words."""
        return tokens * (2 * len(self._frequencies) + 2) + logit_rows + 8 * sequences + pages

    def pack(self, runs: Sequence[Run]) -> np.ndarray:
        tokens: list[int] = []
        positions: list[int] = []
        logit_rows: list[int] = []
        rows, page_count = [], 0
        for run in runs:
            length = run.start + len(run.tokens)
            rows.append((len(tokens), len(run.tokens), length, page_count))
            tokens += run.tokens
            positions += range(run.start, length)
            logit_rows += range(len(tokens) - run.logit_rows, len(tokens))
            page_count += len(run.pages)
        sequences, places = np.array(rows), np.array(positions)
        pages = np.concatenate([run.pages for run in runs])
        slots = (
            pages[sequences[:, 3].repeat(sequences[:, 1]) + places // PAGE_TOKENS] * PAGE_TOKENS + places % PAGE_TOKENS
        )
        angles = places.astype(np.float32)[:, None] * self._frequencies  # in float32, as the models were trained
        rotation = np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * self._gain
        states = [run.state if run.start else run.state._replace(source=NO_SLOT) for run in runs]
        parts = [rotation.view(np.int32), tokens, slots, np.array(logit_rows, np.int32), sequences, states, pages]
        return np.concatenate(parts, axis=None, dtype=np.int32)

    def unpack(self, device: Device, packed: Array, runs: Sequence[Run]) -> Batch:
        """Views of an uploaded pack. Their addresses depend only on the numbers of tokens, logits and sequences."""
        counts = [len(run.tokens) for run in runs]
        tokens, logits, sequences = sum(counts), sum(run.logit_rows for run in runs), len(runs)
        pages = packed.shape[0] - self.size(tokens, logits, sequences, 0)
        shapes = [(tokens,), (tokens,), (logits,), (sequences, 4), (sequences, 4), (pages,)]
        parts = [((tokens, 2 * len(self._frequencies)), _F32), *((shape, _I32) for shape in shapes)]
        rotation, ids, slots, logit_rows, table, states, page_lists = device.split(packed, parts)
        return Batch(ids, rotation, slots, logit_rows, table, page_lists, max(counts), step_phase(runs), states)
