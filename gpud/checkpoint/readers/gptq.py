"""GPTQ: qweight [inputs / n, outputs], qzeros [groups, outputs / n] and scales [groups, outputs], with n to a word.

Version 1 stores each zero point less one. g_idx names each input's group, which must be the plain order.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpud.checkpoint.readers.grouped import block_size, by_block, declared_scheme, integer_format
from gpud.checkpoint.readers.repacking import ColumnReader, as_panels, fields, read_array
from gpud.checkpoint.refusal import Unsupported
from gpud.checkpoint.shards import Tensor
from gpud.checkpoint.tensors import TensorTable, Wanted
from gpud.formats.format import ceil_div
from gpud.formats.panels import Panels, Unpacked
from gpud.formats.weight import Span, StoredMatrix

_SAMPLED_ORDERS = 256


class _Unpacker(NamedTuple):
    name: str
    rows: int
    group: int

    def unpack(self, spans: Sequence[Span], form: Panels, bands: Sequence[range]) -> Iterator[Unpacked]:
        for span in spans[3:]:
            order = read_array(span, "I32")
            if not np.array_equal(order, np.arange(len(order)) // self.group):
                raise _reordered(f"{self.name}.g_idx")
        per_word = 32 // form.bits
        codes, zeros = (
            ColumnReader(spans[0], "I32", self.rows),
            ColumnReader(spans[1], "I32", ceil_div(self.rows, per_word)),
        )
        scales = ColumnReader(spans[2], form.factor_dtype, self.rows)
        for band in bands:
            own_codes = fields(codes.take(band.start, band.stop).T, form.bits)
            zero_words = zeros.take(band.start // per_word, ceil_div(band.stop, per_word))
            own_zeros = fields(zero_words, form.bits).T[band.start % per_word :][: len(band)]
            yield by_block(form, self.group, own_codes, scales.take(band.start, band.stop).T, own_zeros)


def read(table: TensorTable, wanted: Wanted) -> list[StoredMatrix] | None:
    module, rows, depth = wanted.module, wanted.rows, wanted.depth
    name, packing = f"{module}.qweight", table.quantisation.packing
    if name not in table:
        return None
    if packing not in ("gptq", "gptq_v2"):
        raise Unsupported(f"tensor {name} is quantised by AWQ or GPTQ, but config.json does not say which")
    scheme = declared_scheme(
        table,
        name,
        lambda scheme: table.shape_of(name)[-2:-1] == (depth * scheme.bits // 32,),
        lambda scheme: table.shape_of(f"{module}.scales")[-2:-1] == (ceil_div(depth, scheme.group),),
    )
    block, groups, per_word = block_size(name, scheme, depth), ceil_div(depth, scheme.group), 32 // scheme.bits
    tensors = [
        table.take(name, *wanted.leading, depth // per_word, rows, dtypes=["I32"]),
        table.take(f"{module}.qzeros", *wanted.leading, groups, ceil_div(rows, per_word), dtypes=["I32"]),
        table.take(f"{module}.scales", *wanted.leading, groups, rows),
    ]
    if f"{module}.g_idx" in table:
        tensors.append(table.take(f"{module}.g_idx", *wanted.leading, depth, dtypes=["I32"]))
    table.skip(f"{module}.bias")  # AutoGPTQ writes zeros where the model has none
    zero = 1 if packing == "gptq" else 0
    form = integer_format("GPTQ ", scheme.bits, block, tensors[2].dtype, zero, zero_points=True)
    return as_panels(wanted, form, _Unpacker(module, rows, scheme.group), *map(wanted.spans, tensors))


def check_input_order(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """Refuses reordered inputs before a deploy, from a sample. Each load checks the g_idx of its own matrix."""
    names = [name for name, one in tensors.items() if name.endswith(".g_idx") and one.dtype == "I32" and one.shape]
    for name in names[:: ceil_div(len(names), _SAMPLED_ORDERS) or 1]:
        order = read_array(tensors[name].span.under(folder), "I32").reshape(tensors[name].shape)
        if (np.diff(order) < 0).any():
            raise _reordered(name)


def _reordered(name: str) -> Unsupported:
    return Unsupported(
        f"tensor {name} puts the inputs in groups out of order, as desc_act does, which is not supported"
    )
