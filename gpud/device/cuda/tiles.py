"""Tile sizes for each kind of product. They suit Hopper and Qwen3-30B-A3B's shapes by design, and are untuned.

A quantised tile is never deeper than one FP8 scale reaches. For few tokens it has two warps: with four, Triton takes
Hopper's wgmma, and needs half as many instructions again to get each byte into place.
"""

from typing import NamedTuple

from gpud.checkpoint.block import FP8, MXFP4


class Tile(NamedTuple):
    tokens: int
    outputs: int
    depth: int
    warps: int
    stages: int = 1
    short: int = 0
    """The tokens of an expert's last tile, if it needs no more."""

    def sizes(self, depth: int, itemsize: int) -> tuple[int, int, int]:
        """BM, BN and BK. Four-byte inputs take half the depth, to fill the same shared memory."""
        return self.tokens, self.outputs, max(min(self.depth * 2 // itemsize, 1 << (depth - 1).bit_length()), 32)


VECTORS = True
VECTOR_INNER, VECTOR_OUTER = Tile(1, 4, 256, 4, 8), Tile(1, 2, 256, 8, 4)


def vector_tile(outputs: int, depth: int) -> Tile:
    return Tile(1, 1, 1024, 4, 4) if outputs < 1024 else Tile(1, 4, 1024, 4, 4)


def linear_tile(tokens: int, outputs: int, quantised: bool = False) -> Tile:
    if tokens <= 16:
        if quantised:
            return Tile(16, 32, 128, 2, 8) if outputs < 16384 else Tile(16, 64, 128, 2, 4)
        return Tile(16, 16, 256, 2, 5) if outputs < 16384 else Tile(16, 64, 128, 4, 4)
    if quantised:
        return Tile(64, 64, 128, 4, 4) if tokens <= 128 else Tile(128, 128, 128, 8, 3)
    if tokens <= 128:
        return Tile(64, 32, 128, 4, 5) if outputs < 16384 else Tile(64, 128, 64, 4, 4)
    return Tile(128, 128, 64, 8, 4) if outputs > 256 else Tile(64, 32, 128, 4, 5)


def expert_tiles(tokens: int, pairs_per_expert: float, dtype: str) -> tuple[Tile, Tile]:
    """For the inner product and the outer one. Both must take the same number of tokens."""
    quantised = dtype in (FP8, MXFP4)
    if tokens == 1:
        return (Tile(16, 32, 128, 2, 8),) * 2 if quantised else (Tile(16, 32, 256, 4, 4), Tile(16, 32, 128, 4, 4))
    if pairs_per_expert <= 10:
        return (Tile(16, 64, 128, 2, 3) if quantised else Tile(16, 128, 128, 4, 3),) * 2
    if pairs_per_expert <= 56:
        return (Tile(64, 128, 128, 8, 3),) * 2 if quantised else (Tile(64, 128, 64, 4, 4), Tile(64, 128, 64, 4, 3))
    return (Tile(128, 128, 128, 8, 3),) * 2 if quantised else (Tile(128, 256, 64, 8, 4), Tile(128, 128, 64, 8, 3))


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
    if head_dim * itemsize > 512:
        return Tile(16, 32, head_dim, 4, 2)
    return Tile(16, 64 // shrink, head_dim, 4, 3) if decoding else Tile(64 // shrink, 64 // shrink, head_dim, 4, 3)
