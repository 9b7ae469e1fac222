"""A stored matrix with its format, and several of them in one run of memory."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from gpud.formats.floats import Floats
from gpud.formats.fp8 import Fp8
from gpud.formats.mxfp4 import Mxfp4
from gpud.formats.panels import Panels

AnyFormat = Floats | Fp8 | Mxfp4 | Panels
"""The table of formats. Each device has kernels for every one."""


class Matrix(Struct, frozen=True, cache_hash=True):
    """It takes a vector of `depth` numbers to one of `rows`."""

    format: AnyFormat
    rows: int
    depth: int

    @property
    def sizes(self) -> tuple[int, int]:
        """The bytes of its values, and of its scales."""
        return self.format.sizes(self.rows, self.depth)


class Placed(NamedTuple):
    """A matrix, and the byte offsets of its values and its scales in the memory that it shares with others."""

    matrix: Matrix
    values: int
    scales: int

    def dequantise(self, memory: np.ndarray) -> np.ndarray:
        """float32 [rows, depth], from that memory as uint8."""
        matrix, (value_bytes, scale_bytes) = self.matrix, self.matrix.sizes
        values, scales = memory[self.values :][:value_bytes], memory[self.scales :][:scale_bytes]
        return matrix.format.dequantise(values, scales, matrix.rows, matrix.depth)


class Stack(Struct, frozen=True, cache_hash=True):
    """Matrices that multiply the same input, such as q, k and v. Their results lie side by side."""

    matrices: tuple[Matrix, ...]

    @property
    def rows(self) -> int:
        return sum(matrix.rows for matrix in self.matrices)

    @property
    def depth(self) -> int:
        return self.matrices[0].depth

    @property
    def size(self) -> int:
        return lay_out(self.matrices)[1]

    @property
    def placed(self) -> tuple[Placed, ...]:
        """As few matrices as kernels can take it for."""
        return merged(lay_out(self.matrices)[0])

    def dequantise(self, memory: np.ndarray) -> np.ndarray:
        return np.concatenate([placed.dequantise(memory) for placed in self.placed])


@functools.cache
def lay_out(matrices: tuple[Matrix, ...]) -> tuple[tuple[Placed, ...], int]:
    """All the values come first, and then all the scales. Also returns where they end."""
    starts: list[list[int]] = [[] for _ in matrices]
    end = 0
    for run in range(2):
        for matrix, own in zip(matrices, starts, strict=True):
            own.append(aligned(end, matrix.format.alignment[run]))
            end = own[-1] + matrix.sizes[run]
    return tuple(Placed(matrix, *own) for matrix, own in zip(matrices, starts, strict=True)), end


@functools.cache
def merged(stacked: Sequence[Placed]) -> tuple[Placed, ...]:
    """Joins neighbours of one format, where the first has whole bands."""
    result = [stacked[0]]
    for following in stacked[1:]:
        first, second = result[-1].matrix, following.matrix
        if first.format == second.format and first.rows % first.format.band == 0:
            result[-1] = result[-1]._replace(matrix=Matrix(first.format, first.rows + second.rows, first.depth))
        else:
            result.append(following)
    return tuple(result)


def aligned(offset: int, alignment: int) -> int:
    return offset + -offset % alignment
