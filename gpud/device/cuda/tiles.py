"""Tile sizes for each kind of product. Most won a search on an H200, at Qwen3-30B-A3B's shapes.

Those for panels were chosen from the compiled code alone: its registers, loads and instructions.
"""

from bisect import bisect_left
from typing import NamedTuple


class Tile(NamedTuple):
    tokens: int
    outputs: int
    depth: int
    warps: int
    stages: int = 1
    short: int = 0
    """The tokens of an expert's last tile, if it needs no more."""
    persistent: int = 0
    """If a few programs share all the experts' tiles: how many for each processor. No default has this yet."""

    def sizes(self, depth: int, itemsize: int) -> dict[str, int]:
        """As a kernel's constants. Four-byte inputs take half the depth, to fill the same shared memory."""
        step = max(min(self.depth * 2 // itemsize, 1 << (depth - 1).bit_length()), 32)
        return {"BM": self.tokens, "BN": self.outputs, "BK": step}


SHORT_BESIDE_PERSISTENT = Tile(0, 64, 128, 4, 3)
"""For the short tiles, which persistent programs leave to a kernel of their own."""
VECTOR_INNER, VECTOR_OUTER = Tile(1, 2, 1024, 4, 2), Tile(1, 2, 256, 8, 4)

_LINEAR_TOKENS, _LINEAR_OUTPUTS = (16, 32, 128), (256, 4095, 16383)
"""The most for each row and each column of the next table, but the last."""
_LINEAR = [
    [Tile(16, 16, 512, 2, 3), Tile(16, 16, 512, 2, 3), Tile(16, 64, 128, 4, 4), Tile(16, 64, 128, 4, 4)],
    [Tile(16, 16, 512, 2, 3), Tile(32, 16, 512, 2, 3), Tile(32, 16, 256, 2, 4), Tile(32, 128, 128, 4, 3)],
    [Tile(64, 32, 128, 4, 5), Tile(64, 32, 128, 4, 5), Tile(64, 32, 128, 4, 5), Tile(64, 128, 64, 4, 4)],
    [Tile(64, 32, 128, 4, 5), Tile(128, 128, 64, 4, 3), Tile(128, 128, 64, 8, 3), Tile(128, 128, 64, 8, 4)],
]

_EXPERT_PAIRS = (10, 56)
"""The rows of the next table are for one token, for up to so many pairs on average for each expert, and for more."""
_EXPERTS = {
    "plain": [
        (Tile(16, 32, 256, 4, 4), Tile(16, 32, 128, 4, 4)),
        (Tile(16, 64, 256, 4, 3), Tile(16, 64, 128, 2, 3)),
        (Tile(64, 128, 64, 4, 3), Tile(64, 128, 64, 4, 4)),
        (Tile(128, 256, 64, 8, 4, 16), Tile(128, 256, 64, 8, 4, 16)),
    ],
    "FP8": [
        (Tile(16, 64, 128, 2, 6), Tile(16, 32, 128, 2, 8)),
        (Tile(16, 32, 128, 2, 4), Tile(16, 32, 128, 2, 4)),
        (Tile(32, 64, 128, 2, 3, 16), Tile(32, 64, 128, 2, 3, 16)),
        (Tile(128, 64, 128, 4, 3, 32), Tile(128, 64, 64, 4, 4, 32)),
    ],
    "MXFP4": [
        (Tile(16, 32, 256, 2, 4), Tile(16, 32, 256, 2, 4)),
        (Tile(16, 64, 128, 2, 3), Tile(16, 64, 128, 2, 3)),
        (Tile(32, 64, 128, 2, 3, 16), Tile(32, 64, 128, 2, 3, 16)),
        (Tile(64, 128, 64, 4, 4, 16), Tile(64, 128, 64, 4, 4, 16)),
    ],
    "panels": [
        (Tile(16, 64, 128, 2, 4),) * 2,
        (Tile(16, 64, 128, 2, 4),) * 2,
        (Tile(32, 64, 128, 2, 3, 16),) * 2,
        (Tile(128, 128, 64, 4, 3, 16),) * 2,
    ],
}
_QUANTISED = ("panels", "FP8", "MXFP4")
"""A product with matrices of several codings takes the tiles of the first."""


def vector_tile(depth: int) -> Tile:
    return Tile(1, 2 if depth <= 2048 else 4, 2048, 8, 2)


def panel_vector_tile(depth: int, chunk: int) -> Tile:
    """A panel for each program. A thread takes one chunk of four rows in a step, so its loads are 16 bytes wide."""
    chunks = min(max(1 << (depth // chunk - 1).bit_length(), 8), 32)
    return Tile(1, 16, chunks * chunk, chunks // 8)


def linear_tile(tokens: int, outputs: int, coding: str = "plain") -> Tile:
    if coding == "panels":
        if tokens <= 128:
            return Tile(16 if tokens <= 16 else 32, 32, 256, 2, 4)
        return Tile(128, 128, 64, 4, 3)
    if coding not in _QUANTISED:
        return _LINEAR[bisect_left(_LINEAR_TOKENS, tokens)][bisect_left(_LINEAR_OUTPUTS, outputs)]
    if tokens <= 16:
        return Tile(16, 32, 128, 2, 8) if outputs < 16384 else Tile(16, 64, 128, 2, 4)
    return Tile(64, 64, 128, 4, 4) if tokens <= 128 else Tile(128, 128, 128, 8, 3)


def expert_tiles(tokens: int, pairs_per_expert: float, codings: set[str]) -> tuple[Tile, Tile]:
    """For the inner product and the outer one. Both take the same number of tokens."""
    rows = _EXPERTS[next((coding for coding in _QUANTISED if coding in codings), "plain")]
    row = 0 if tokens == 1 else 1 + bisect_left(_EXPERT_PAIRS, pairs_per_expert)
    return rows[min(row, 2) if codings == {"F32"} else row]  # in float32, the largest overflow sm_100's tensor memory


def latent_tile(decoding: bool, itemsize: int, shared_bytes: int) -> Tile:
    """Query rows by context tokens. Both stay in shared memory, at up to 640 numbers each."""
    if itemsize > 2:
        return Tile(16, 16, 0, 4, 2)
    if decoding or shared_bytes < 160_000:
        return Tile(16 if decoding else 32, 32, 0, 4 if decoding else 8, 2)
    return Tile(64, 32, 0, 8, 2)


def attention_tile(decoding: bool, head_dim: int, itemsize: int) -> Tile:
    """Query rows by context tokens."""
    shrink = 2 if head_dim * itemsize > 256 else 1
    if head_dim > 256:  # as in Gemma 4's global layers
        return Tile(16, 16, head_dim, 4, 2 if itemsize == 2 else 1)
    if head_dim * itemsize > 512:
        return Tile(16, 32, head_dim, 4, 2)
    return Tile(16, 64 // shrink, head_dim, 4, 3) if decoding else Tile(64 // shrink, 64 // shrink, head_dim, 4, 3)
