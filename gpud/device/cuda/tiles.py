"""Tile sizes for each kind of product. They suit Hopper and Qwen3-30B-A3B's shapes by design, and are untuned."""

from typing import NamedTuple


class Tile(NamedTuple):
    tokens: int
    outputs: int
    depth: int
    warps: int
    stages: int

    def sizes(self, depth: int, itemsize: int) -> tuple[int, int, int]:
        """BM, BN and BK. Four-byte weights take half the depth, to fill the same shared memory."""
        return self.tokens, self.outputs, max(min(self.depth * 2 // itemsize, 1 << (depth - 1).bit_length()), 16)


def linear_tile(tokens: int, outputs: int) -> Tile:
    if tokens <= 16:
        return Tile(16, 16, 256, 2, 5) if outputs < 16384 else Tile(16, 64, 128, 4, 4)
    if tokens <= 128:
        return Tile(64, 32, 128, 4, 5) if outputs < 16384 else Tile(64, 128, 64, 4, 4)
    return Tile(128, 128, 64, 8, 4) if outputs > 256 else Tile(64, 32, 128, 4, 5)


def expert_tiles(tokens: int, pairs_per_expert: float) -> tuple[Tile, Tile]:
    """For the inner product and the outer one. Both must take the same number of tokens."""
    if tokens == 1:
        return Tile(16, 32, 256, 4, 4), Tile(16, 32, 128, 4, 4)
    if pairs_per_expert <= 10:
        return Tile(16, 128, 128, 4, 3), Tile(16, 128, 128, 4, 3)
    if pairs_per_expert <= 56:
        return Tile(64, 128, 64, 4, 4), Tile(64, 128, 64, 4, 3)
    return Tile(128, 256, 64, 8, 4), Tile(128, 128, 64, 8, 3)


def attention_tile(decoding: bool, head_dim: int, itemsize: int) -> Tile:
    """Query rows by context tokens."""
    shrink = 2 if head_dim * itemsize > 256 else 1
    if head_dim * itemsize > 512:
        return Tile(16, 32, head_dim, 4, 2)
    return Tile(16, 64 // shrink, head_dim, 4, 3) if decoding else Tile(64 // shrink, 64 // shrink, head_dim, 4, 3)
