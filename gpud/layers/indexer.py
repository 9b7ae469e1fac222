"""What the layers with sparse attention share: their rotation, and the sizes of an indexer and of its cache."""

import math
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from gpud.device.interface import PAGE_TOKENS, Device
from gpud.device.sparse import SCORED_TOKENS, Rotation, rows_shape

IndexHeads = Annotated[int, Meta(gt=0, le=128)]
IndexDepth = Annotated[int, Meta(gt=0, le=256)]
Span = Annotated[int, Meta(gt=0, le=1024)]
Budget = Annotated[int, Meta(gt=0, le=2**16)]


class Rotary(Struct, frozen=True):
    """RoPE, for layers that rotate at positions or with frequencies of their own."""

    frequencies: tuple[float, ...]
    gain: float
    interleaved: bool = False

    @property
    def size(self) -> int:
        """How many of a head's numbers it turns."""
        return 2 * len(self.frequencies)

    def upload(self, device: Device, first: int = 0) -> Rotation:
        return Rotation(device.upload(np.array(self.frequencies, np.float32)), self.gain, first, self.interleaved)


def row_bytes(depth: int, span: int, dtype: np.dtype) -> int:
    """A token's share of a page of `Rows`."""
    return math.prod(rows_shape(1, depth, span)) * dtype.itemsize // PAGE_TOKENS


class Indexer(Struct, frozen=True, kw_only=True):
    """Picks for each query the blocks of tokens that it attends to, by a small attention of its own."""

    heads: int
    depth: int
    span: int
    """The tokens of a block."""
    picked: int
    """In blocks."""
    rotary: Rotary

    def token_bytes(self, dtype: np.dtype) -> int:
        return row_bytes(self.depth, self.span, dtype)

    def score_bytes(self) -> int:
        """For each token of the cache, while it picks."""
        return math.ceil(4 * SCORED_TOKENS / self.span)

    def scratch_floats(self) -> int:
        return 2 * self.heads * self.depth + 6 * self.depth + self.picked
