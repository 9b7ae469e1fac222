"""Sends activations no wider than the kernel at the other end will use them, so that no result changes.

The CPU's kernels for quantised weights round a token's values to int8, a block at a time, relative to the block's peak.
Values that were so rounded and widened again have the same peak, and round to the same integers.
"""

from typing import Literal, NamedTuple

import numpy as np

from gpud.formats.format import DTYPES
from gpud.formats.mlp import MlpLayout
from gpud.formats.panels import Panels

Width = Literal["F32", "BF16", "F16", "I8"]

LEAST_BYTES = 32 * 1024
"""Rounding less than this takes longer than sending it at 10 Gbit/s."""
_SMALLEST_PEAK = np.uint32(0x0D000000).view(np.float32)  # as in the kernels
_HALVES: dict[np.dtype, Width] = {DTYPES["BF16"]: "BF16", DTYPES["F16"]: "F16"}
_STEPS = np.float32(127)


class Narrowed(NamedTuple):
    width: Width
    block: int
    """Of I8."""
    arrays: tuple[np.ndarray, ...]
    """Each has a row for each token: the values, or for I8 the blocks' float32 peaks and then the values."""


def rounding_block(layout: MlpLayout) -> int:
    """How many inputs the CPU rounds together for such an expert, or 0 if it has no one way of rounding them."""
    blocks = {matrix.format.block if isinstance(matrix.format, Panels) else 0 for matrix in layout.gate_up}
    return blocks.pop() if len(blocks) == 1 else 0


def narrow(x: np.ndarray, block: int) -> Narrowed:
    """x [T,H] for a kernel that rounds blocks of that size, or with 0 for any kernel."""
    if block:
        blocks = x.astype(np.float32, copy=False).reshape(len(x), -1, block)
        scaled = np.abs(blocks)
        peaks = np.maximum(scaled.view(np.int32).max(2).view(np.float32), _SMALLEST_PEAK)
        if np.isfinite(peaks).all():
            np.rint(np.multiply(blocks, (_STEPS / peaks)[:, :, None], out=scaled), out=scaled)
            return Narrowed("I8", block, (peaks, scaled.astype(np.int8).reshape(x.shape)))
    if x.dtype in _HALVES and x.shape[1] % 2 == 0:  # which leaves what follows aligned
        return Narrowed(_HALVES[x.dtype], 0, (x.view(np.uint16),))
    return Narrowed("F32", 0, (x.astype(np.float32, copy=False),))


def token_bytes(width: Width, block: int, hidden: int) -> int | None:
    """None for what `narrow` never makes."""
    if width == "I8":
        return hidden + 4 * hidden // block if block and block % 4 == hidden % block == 0 else None
    size: int = hidden * DTYPES[width].itemsize
    return None if size % 4 else size


def widen(width: Width, block: int, tokens: int, hidden: int, payload: memoryview) -> np.ndarray:
    """float32 [T,H], from the start of a payload."""
    if width != "I8":
        return np.ndarray((tokens, hidden), DTYPES[width], payload).astype(np.float32, copy=False)
    peaks = np.ndarray((tokens, hidden // block, 1), np.float32, payload)
    x: np.ndarray = np.ndarray((tokens, hidden // block, block), np.int8, payload, peaks.nbytes).astype(np.float32)
    x /= _STEPS  # first, so that a peak comes out exactly
    with np.errstate(all="ignore"):
        x *= peaks
    return x.reshape(tokens, hidden)
