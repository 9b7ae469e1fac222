"""What sparse attention asks of a device. T tokens.

A sequence's tokens are cut into blocks of `span`, counted from its start. An indexer keeps a short key for each block
that is complete, and picks for each query the blocks that score best. Attention then reads only those.
"""

from typing import NamedTuple, Protocol

import numpy as np

from gpud.device.interface import PAGE_TOKENS, Array, Batch, padded_head

SCORED_TOKENS = 64
"""So many queries at a time have a float32 score for each block."""


class Heads(NamedTuple):
    """Runs of `depth` columns in an array."""

    number: int
    depth: int
    first: int = 0
    gap: int = 0
    """The columns between two of them."""


class HeadNorm(NamedTuple):
    """An RMS norm of each head. With a bias it is a layer norm, which subtracts the mean first."""

    eps: float
    gain: Array | None = None
    """float32, for one head or for all of them."""
    bias: Array | None = None
    """float32, like `gain`."""


class Rotation(NamedTuple):
    """RoPE on a part of each head."""

    frequencies: Array
    """float32, for each pair."""
    gain: float
    first: int
    interleaved: bool
    """Whether neighbours are pairs, and not the two halves of the part."""
    back: int = 0
    """A token is rotated as if it stood so much earlier."""


class Rows(NamedTuple):
    """A paged cache with a row for each block. It lies in the page of the block's last token, and is shared with it."""

    array: Array
    """[pages, rows in a page, padded_head(depth)]"""
    depth: int
    span: int


def rows_shape(pages: int, depth: int, span: int) -> tuple[int, int, int]:
    return pages, -(-PAGE_TOKENS // span), padded_head(depth)


class History(NamedTuple):
    """Some columns of an array, for each sequence's last N tokens. `Batch.states` says in which slot."""

    array: Array
    """float32 [slots, N, columns]. A token's row is its position modulo N."""
    first: int = 0


class Pooling(NamedTuple):
    """How a block's tokens become one row: as their mean, or weighted in each column by a softmax of gates."""

    span: int
    depth: int
    gate_bias: Array | None = None
    """float32, added to the gates by a token's place in its block. A token's gates follow its values."""
    overlap: bool = False
    """Whether a token has two rows of values and of gates: the first for the next block, and the second for its own."""


class Picks(NamedTuple):
    """A query with no more than K complete blocks up to itself has them all, and the rest of its row means nothing."""

    blocks: Array
    """int32 [T, K], ascending."""
    span: int


class Context(NamedTuple):
    """What queries attend to."""

    keys: Rows | None
    """The KV heads lie side by side."""
    values: Rows | None = None
    """None if a key's start is its value."""
    picks: Picks | None = None
    """None for all rows. If a block has several rows, those of the unfinished block are seen too."""
    recent: tuple[Array, History] | None = None
    """More keys, which are their own values: those of the last N tokens, from this step's [T, depth] or before it."""


class Softmax(NamedTuple):
    heads: int
    kv_heads: int
    value_depth: int
    scale: float
    dtype: np.dtype
    """Of the model."""
    sinks: Array | None = None
    """As in `AttentionParameters`."""


class Sparse(Protocol):
    """A device's operations for such attention. Arrays of activations are float32."""

    def rows(self, pages: int, depth: int, span: int, dtype: np.dtype) -> Rows:
        """For a model of `dtype`."""

    def prepare(self, x: Array, heads: Heads, norm: HeadNorm | None, rotation: Rotation | None, batch: Batch) -> Array:
        """The heads of x, normalised and then rotated: [T, number * depth]. Only a rotation needs the batch."""

    def pool(self, x: Array, history: History, pooling: Pooling, batch: Batch) -> Array:
        """[T, depth]: for each token that ends a block, that block's row. It reads the history's columns of x."""

    def remember(self, x: Array, history: History, batch: Batch) -> None:
        """Add the step's tokens to the history. This comes after whatever reads it."""

    def store(self, x: Array, first: int, rows: Rows, batch: Batch) -> None:
        """The columns of x from `first`, for each token that ends a block."""

    def select(self, queries: Array, weights: Array | None, keys: Rows, count: int, batch: Batch) -> Picks:
        """The best `count` blocks, and of equals the first. A score is the sum over heads of weight * relu(q · key).

        `queries` are [T, heads * depth]. The weights are the last columns of their array, or else 1.
        """

    def attend(self, queries: Array, context: Context, softmax: Softmax, batch: Batch) -> Array:
        """From [T, heads * depth] to [T, heads * value_depth]."""
