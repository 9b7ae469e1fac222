"""E2M1, two codes to a byte with the even column low, as compressed-tensors and ModelOpt store it.

MXFP4 has a power of two for each 32 columns. NVFP4 has an E4M3 scale for each 16, and one more for the matrix.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpud.checkpoint.readers.repacking import as_panels, fields, read_array, read_rows
from gpud.checkpoint.tensors import TensorTable, Wanted
from gpud.errors import BadCheckpoint
from gpud.formats.panels import Panels, Unpacked
from gpud.formats.weight import Span, StoredMatrix

_HALVES = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
MXFP4 = Panels(title="MXFP4", bits=4, block=32, group=32, levels=_HALVES, gain=0.5, factor_dtype="F8_E8M0")
NVFP4 = Panels(
    title="NVFP4", bits=4, block=16, group=16, levels=_HALVES, gain=0.5, factor_dtype="F8_E4M3", row_factors=True
)


class _Unpacker(NamedTuple):
    rows: int
    divides: bool = False
    """compressed-tensors divides by the matrix's scale, and ModelOpt multiplies."""

    def unpack(self, spans: Sequence[Span], form: Panels, bands: Sequence[range]) -> Iterator[Unpacked]:
        if form.row_factors:
            whole = read_array(spans[2], "F32")
            row_factors = (1 / whole if self.divides else whole).repeat(self.rows // len(whole))
        for band in bands:
            yield Unpacked(
                codes=fields(read_rows(spans[0], "U8", self.rows, band), 4),
                factors=read_rows(spans[1], form.factor_dtype, self.rows, band),
                row_factors=row_factors[band.start : band.stop] if form.row_factors else None,
            )


def read(table: TensorTable, wanted: Wanted) -> list[StoredMatrix] | None:
    name = table.first_of(f"{wanted.module}.weight_packed", wanted.name)
    scale_name = table.first_of(f"{wanted.module}.weight_scale", f"{wanted.name}_weight_scale")
    if table.dtype_of(name) != "U8" or scale_name not in table:
        return None
    form = NVFP4 if table.dtype_of(scale_name) == "F8_E4M3" else MXFP4
    if wanted.depth % form.block:
        raise BadCheckpoint(
            f"tensor {name} has {wanted.depth} inputs, but {form.name} needs a multiple of {form.block}"
        )
    shape = (*wanted.leading, wanted.rows)
    codes = table.take(name, *shape, wanted.depth // 2, dtypes=["U8"])
    scales = table.take(scale_name, *shape, wanted.depth // form.block, dtypes=["F8_E4M3", "F8_E8M0", "U8"])
    tensors = [wanted.spans(codes), wanted.spans(scales)]
    if form is MXFP4:
        return as_panels(wanted, form, _Unpacker(wanted.rows), *tensors)

    divides = name.endswith("_packed")
    whole_name = f"{wanted.module}.weight_global_scale" if divides else f"{scale_name}_2"
    whole = table.take_per_matrix(whole_name, wanted, ["F32"])
    whole = whole or wanted.spans(table.take(whole_name, *wanted.leading, 1, dtypes=["F32"]))
    return as_panels(wanted, form, _Unpacker(wanted.rows, divides), *tensors, whole)
