"""AWQ's `gemm` packing: qweight [inputs, outputs / 8], qzeros [groups, outputs / 8] and scales [groups, outputs]."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpud.checkpoint.readers.grouped import block_size, by_block, declared_scheme, integer_format
from gpud.checkpoint.readers.repacking import ColumnReader, as_panels
from gpud.checkpoint.tensors import TensorTable, Wanted
from gpud.formats.format import ceil_div
from gpud.formats.panels import Panels, Unpacked
from gpud.formats.weight import Span, StoredMatrix

_OUTPUTS = (0, 2, 4, 6, 1, 3, 5, 7)
"""Those that a word's fields hold, from the lowest."""


class _Unpacker(NamedTuple):
    rows: int
    group: int

    def unpack(self, spans: Sequence[Span], form: Panels, bands: Sequence[range]) -> Iterator[Unpacked]:
        codes, zeros = (ColumnReader(span, "I32", ceil_div(self.rows, 8)) for span in spans[:2])
        scales = ColumnReader(spans[2], form.factor_dtype, self.rows)
        for band in bands:
            own_scales = scales.take(band.start, band.stop).T
            yield by_block(form, self.group, _outputs(codes, band), own_scales, _outputs(zeros, band))


def _outputs(packed: ColumnReader, band: range) -> np.ndarray:
    """uint8 [outputs, n]"""
    words = np.ascontiguousarray(packed.take(band.start // 8, ceil_div(band.stop, 8)).T)
    outputs = np.empty((len(words), 8, words.shape[1]), np.uint8)
    for byte in range(4):
        pairs = (words >> 8 * byte).astype(np.uint8)
        np.bitwise_and(pairs, 15, out=outputs[:, _OUTPUTS[2 * byte]])
        np.right_shift(pairs, 4, out=outputs[:, _OUTPUTS[2 * byte + 1]])
    return outputs.reshape(-1, words.shape[1])[band.start % 8 :][: len(band)]


def read(table: TensorTable, wanted: Wanted) -> list[StoredMatrix] | None:
    name = f"{wanted.module}.qweight"
    if table.quantisation.packing != "awq" or name not in table:
        return None
    scheme = declared_scheme(table, name)
    block, groups, words = (
        block_size(name, scheme, wanted.depth),
        ceil_div(wanted.depth, scheme.group),
        ceil_div(wanted.rows, 8),
    )
    codes = table.take(name, *wanted.leading, wanted.depth, words, dtypes=["I32"])
    zeros = table.take(f"{wanted.module}.qzeros", *wanted.leading, groups, words, dtypes=["I32"])
    scales = table.take(f"{wanted.module}.scales", *wanted.leading, groups, wanted.rows)
    form = integer_format("AWQ ", 4, block, scales.dtype, zero=0, zero_points=True)
    return as_panels(wanted, form, _Unpacker(wanted.rows, scheme.group), *map(wanted.spans, (codes, zeros, scales)))
