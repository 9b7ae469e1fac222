"""A feed-forward block as it lies in memory. H is the hidden size and I the block's width.

Its bytes are the weights of gate [I,H], up [I,H] and down [H,I]; then their scales, if they are quantised; then their
biases, if they have any.
"""

from typing import Any

import numpy as np
from msgspec import Struct

from gpud.checkpoint.shards import DTYPES

FP8, MXFP4 = "FP8", "MXFP4"
"""E4M3 with a float scale for each tile or row; and two E2M1 to a byte, with a power of two for each MX_GROUP."""
SCALE_BLOCK, MX_GROUP = 128, 32
SCALE_ALIGNMENT = 4
"""Padding after odd-sized FP8 weights, since a GPU cannot read a float from just any address."""
_BITS = {FP8: 8, MXFP4: 4} | {name: 8 * dtype.itemsize for name, dtype in DTYPES.items()}


class Scales(Struct, frozen=True):
    """How an FP8 block's scales are stored."""

    dtype: str
    rows: int
    """SCALE_BLOCK for one scale to a square tile, or 1 for one to a whole row."""
    up_row: int
    """Gate and up share one grid of scales, in which up starts at this row of weights."""

    def columns(self, depth: int) -> int:
        return 1 if self.rows == 1 else -(-depth // SCALE_BLOCK)


class Clamp(Struct, frozen=True):
    """gpt-oss's block: gate and up rows alternate, and give (up + 1) * gate * sigmoid(alpha * gate), within `limit`."""

    limit: float
    alpha: float


class Block(Struct, frozen=True):
    hidden: int
    width: int
    dtype: str = "BF16"
    scales: Scales | None = None
    bias: str | None = None
    """The dtype of the biases."""
    clamp: Clamp | None = None
    """None for up * silu(gate)."""

    def offsets(self) -> tuple[int, int, int, int, int, int]:
        """In bytes: down's weights, the scales of gate and up, down's scales, the same two for biases, and the end."""
        matrix = self.hidden * self.width * _BITS[self.dtype] // 8
        first = second = 0
        if scales := self.scales:
            size = DTYPES[scales.dtype].itemsize
            first = -(-(scales.up_row + self.width) // scales.rows) * scales.columns(self.hidden) * size
            second = -(-self.hidden // scales.rows) * scales.columns(self.width) * size
        elif self.dtype == MXFP4:
            second = self.hidden * self.width // MX_GROUP
            first = 2 * second
        end = 3 * matrix + (-3 * matrix % SCALE_ALIGNMENT if scales else 0)
        biases, size = end + first + second, DTYPES[self.bias].itemsize if self.bias else 0
        down_bias = biases + 2 * self.width * size
        return 2 * matrix, end, end + first, biases, down_bias, down_bias + self.hidden * size

    @property
    def size(self) -> int:
        return self.offsets()[-1]


def scale_tile(values: Any, scales: Any) -> tuple[int, int]:
    """How many rows and columns of an FP8 matrix share a scale, going by the shapes of the two arrays."""
    (rows, depth), (bands, columns) = values.shape, scales.shape
    return 1 << (-(-rows // bands) - 1).bit_length(), SCALE_BLOCK if columns > 1 else depth


def activation_dtype(weights: str | np.dtype) -> np.dtype:
    """What goes with weights of a dtype. Quantised models are made from bf16 ones, and need its range."""
    if isinstance(weights, str):
        return DTYPES.get(weights, DTYPES["BF16"])
    return weights if weights.itemsize > 1 else DTYPES["BF16"]
