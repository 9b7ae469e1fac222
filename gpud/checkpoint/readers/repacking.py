"""What the readers of integers and 4-bit floats share: they become `Panels`, a band of rows at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from gpud.checkpoint.tensors import Wanted
from gpud.formats.format import STORED
from gpud.formats.matrix import Matrix
from gpud.formats.panels import ROWS, Panels, Unpacked
from gpud.formats.weight import Source, Span, StoredMatrix

STRIPE_BYTES = 2**24
"""The most that is held of an array whose columns are wanted."""
_PIECE_BYTES = 2**20


class Unpacker(Protocol):
    """Knows how one matrix lies in its spans."""

    def unpack(self, spans: Sequence[Span], form: Panels, bands: Sequence[range]) -> Iterator[Unpacked]:
        """The numbers of each band of rows. The bands come in order."""


class IntoPanels(NamedTuple):
    """The `Repack` for a matrix whose rows begin at `first_row` of the stored one."""

    unpacker: Unpacker
    form: Panels
    first_row: int
    rows: int
    depth: int

    def write(self, spans: Sequence[Span], target: np.ndarray) -> None:
        from gpud.checkpoint.packer import bands, pack

        own_bands, parts = zip(*bands(self.form, self.rows, self.depth, target), strict=True)
        stored_bands = [range(self.first_row + band.start, self.first_row + band.stop) for band in own_bands]
        for numbers, part in zip(self.unpacker.unpack(spans, self.form, stored_bands), parts, strict=True):
            pack(self.form, numbers, part)


def as_panels(wanted: Wanted, form: Panels, unpacker: Unpacker, *tensors: list[Span]) -> list[StoredMatrix]:
    """Each of `tensors` has a span for each matrix. Gate and up stay one matrix only if up would begin a panel."""
    rows = wanted.rows // 2 if wanted.gate_and_up and wanted.rows // 2 % ROWS else wanted.rows
    matrix = Matrix(form, rows, wanted.depth)
    repacks = [IntoPanels(unpacker, form, first, rows, wanted.depth) for first in range(0, wanted.rows, rows)]
    return [StoredMatrix(matrix, Source(spans, repack)) for spans in zip(*tensors, strict=True) for repack in repacks]


def read_array(span: Span, dtype: str) -> np.ndarray:
    return np.frombuffer(span.read(), STORED[dtype])


def read_rows(span: Span, dtype: str, row_count: int, band: range) -> np.ndarray:
    """Some of the rows of a stored array that has `row_count`."""
    row_bytes = span.size // row_count
    part = Span(span.file, span.offset + band.start * row_bytes, len(band) * row_bytes)
    return read_array(part, dtype).reshape(len(band), -1)


class ColumnReader:
    """Gives a stored array's columns from left to right, and holds one stripe of them at a time."""

    def __init__(self, span: Span, dtype: str, column_count: int) -> None:
        self._span, self._dtype, self._column_count = span, STORED[dtype], column_count
        self._row_count = span.size // (column_count * self._dtype.itemsize)
        self._first, self._stripe = 0, np.empty((self._row_count, 0), self._dtype)

    def take(self, start: int, stop: int) -> np.ndarray:
        """A view [rows, stop - start]."""
        if stop > self._first + self._stripe.shape[1]:
            width = max(STRIPE_BYTES // (self._row_count * self._dtype.itemsize), stop - start)
            self._read_stripe(start, min(start + width, self._column_count))
        return self._stripe[:, start - self._first : stop - self._first]

    def _read_stripe(self, start: int, stop: int) -> None:
        self._first, self._stripe = start, np.empty((self._row_count, stop - start), self._dtype)
        row_bytes = self._span.size // self._row_count
        step = max(_PIECE_BYTES // row_bytes, 1)
        for n, piece in enumerate(self._span.pieces(step * row_bytes)):
            rows = np.frombuffer(piece.read(), self._dtype).reshape(-1, self._column_count)
            self._stripe[n * step : (n + 1) * step] = rows[:, start:stop]


def fields(packed: np.ndarray, bits: int) -> np.ndarray:
    """uint8 [rows, n]: the numbers of 4 or 8 bits in each row of words, lowest first."""
    octets = np.ascontiguousarray(packed).view(np.uint8)
    if bits == 8:
        return octets
    pairs = octets.astype(np.uint16)
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)
