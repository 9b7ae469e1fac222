"""compressed-tensors' integers: weight_packed with several to a word, or weight with one to a byte.

weight_scale has one scale for each group, each row or the whole matrix, and so has weight_zero_point if there is one.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpud.checkpoint.readers.grouped import block_size, by_block, declared_scheme, integer_format
from gpud.checkpoint.readers.repacking import as_panels, fields, read_array, read_rows
from gpud.checkpoint.refusal import Unsupported
from gpud.checkpoint.tensors import TensorTable, Wanted
from gpud.formats.format import DTYPES, ceil_div
from gpud.formats.panels import Panels, Unpacked
from gpud.formats.weight import Span, StoredMatrix


class _Unpacker(NamedTuple):
    rows: int
    groups: int
    group: int
    packed: bool
    """A packed field is its number plus half the range. A byte is in two's complement."""
    packed_zeros: bool
    """Along the outputs."""

    def unpack(self, spans: Sequence[Span], form: Panels, bands: Sequence[range]) -> Iterator[Unpacked]:
        scales = self._by_row(read_array(spans[1], form.factor_dtype))
        zeros = self._zeros(spans[2], form.bits) if len(spans) > 2 else None
        for band in bands:
            stored, own = read_rows(spans[0], "U8", self.rows, band), slice(band.start, band.stop)
            codes = fields(stored, form.bits) if self.packed else stored ^ 128
            yield by_block(form, self.group, codes, scales[own], None if zeros is None else zeros[own])

    def _zeros(self, span: Span, bits: int) -> np.ndarray:
        if self.packed_zeros:
            return fields(read_array(span, "I32").reshape(-1, self.groups).T, bits).T
        return self._by_row(read_array(span, "U8") + np.uint8(2 ** (bits - 1)))

    def _by_row(self, numbers: np.ndarray) -> np.ndarray:
        """[rows, groups], also from one number for the whole matrix or for each of its halves."""
        grid = numbers.reshape(-1, self.groups)
        return grid if len(grid) == self.rows else grid.repeat(self.rows // len(grid), axis=0)


def read(table: TensorTable, wanted: Wanted) -> list[StoredMatrix] | None:
    module, rows, depth = wanted.module, wanted.rows, wanted.depth
    packed = table.dtype_of(f"{module}.weight_packed") == "I32"
    name = f"{module}.weight_packed" if packed else wanted.name
    if not packed and table.dtype_of(name) != "I8":
        return None
    scale_name, zero_name = f"{module}.weight_scale", f"{module}.weight_zero_point"
    if f"{module}.weight_g_idx" in table:
        raise Unsupported(f"tensor {module}.weight_g_idx reorders the inputs, as actorder does, which is not supported")
    scheme = declared_scheme(
        table,
        name,
        lambda scheme: not packed or table.shape_of(name)[-1:] == (depth * scheme.bits // 32,),
        lambda scheme: table.shape_of(scale_name)[-1:] == (ceil_div(depth, scheme.group),),
        lambda scheme: scheme.zero_points == (zero_name in table),
    )
    bits = scheme.bits if packed else 8
    block, groups = block_size(name, scheme, depth), ceil_div(depth, scheme.group)

    def per_group(name: str, dtypes: Sequence[str]) -> list[Span]:
        whole = table.take_per_matrix(name, wanted, dtypes) if groups == 1 else None
        return whole or wanted.spans(table.take(name, *wanted.leading, rows, groups, dtypes=dtypes))

    row_length, dtype = (depth * bits // 32, "I32") if packed else (depth, "I8")
    tensors = [wanted.spans(table.take(name, *wanted.leading, rows, row_length, dtypes=[dtype]))]
    tensors.append(per_group(scale_name, list(DTYPES)))
    packed_zeros = packed and table.dtype_of(zero_name) == "I32"
    if packed_zeros:
        words = ceil_div(rows * bits, 32)
        tensors.append(wanted.spans(table.take(zero_name, *wanted.leading, words, groups, dtypes=["I32"])))
    elif scheme.zero_points or zero_name in table:
        tensors.append(per_group(zero_name, ["I8"]))
    table.skip(f"{module}.weight_shape")

    zero_points = len(tensors) > 2
    form = integer_format(
        "", bits, block, table.dtype_of(scale_name), 0 if zero_points else 2 ** (bits - 1), zero_points
    )
    return as_panels(wanted, form, _Unpacker(rows, groups, scheme.group, packed, packed_zeros), *tensors)
