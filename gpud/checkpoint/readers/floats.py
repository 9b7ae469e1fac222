"""Unquantised matrices."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpud.checkpoint.shards import Tensor
from gpud.checkpoint.tensors import TensorTable, Wanted
from gpud.formats.floats import Floats
from gpud.formats.matrix import Matrix
from gpud.formats.weight import Source, Span, StoredMatrix


class Transpose(NamedTuple):
    """From a stored [rows, columns]."""

    rows: int
    columns: int

    def write(self, spans: Sequence[Span], target: np.ndarray) -> None:
        """A few rows at a time, which stay in cache while their columns are picked out."""
        (span,), band = spans, 64
        element = np.dtype(f"u{span.size // (self.rows * self.columns)}")
        transposed = target.view(element).reshape(self.columns, self.rows)
        for n, piece in enumerate(span.pieces(band * self.columns * element.itemsize)):
            transposed[:, n * band : (n + 1) * band] = np.frombuffer(piece.read(), element).reshape(-1, self.columns).T


def read(table: TensorTable, wanted: Wanted) -> list[StoredMatrix]:
    tensor = table.take(wanted.name, *wanted.stored_shape(wanted.rows, wanted.depth))
    matrix = Matrix(Floats(tensor.dtype), wanted.rows, wanted.depth)
    return [StoredMatrix(matrix, source) for source in row_major(tensor, wanted)]


def row_major(tensor: Tensor, wanted: Wanted) -> list[Source]:
    """Each of the tensor's matrices, row after row."""
    repack = Transpose(*tensor.shape[-2:]) if wanted.transposed else None
    return [Source((span,), repack) for span in wanted.spans(tensor)]
