"""E4M3 with a scale for each tile of 128 by 128, or for each row."""

from gpud.checkpoint.readers.floats import row_major
from gpud.checkpoint.refusal import Unsupported
from gpud.checkpoint.tensors import TensorTable, Wanted
from gpud.formats.format import ceil_div
from gpud.formats.fp8 import WHOLE, Fp8
from gpud.formats.matrix import Matrix
from gpud.formats.weight import StoredMatrix

TILE = 128


def read(table: TensorTable, wanted: Wanted) -> list[StoredMatrix] | None:
    name, rows, depth = wanted.name, wanted.rows, wanted.depth
    if table.dtype_of(name) != "F8_E4M3":
        return None
    codes = table.take(name, *wanted.stored_shape(rows, depth), dtypes=["F8_E4M3"])
    scale_name = f"{name}_scale" if f"{name}_scale" in table else f"{name}_scale_inv"
    by_row = table.shape_of(f"{name}_scale") == (*codes.shape[:-1], 1)
    if by_row and wanted.transposed:
        raise Unsupported(f"tensor {name} is transposed, with a scale for each input")
    tile_rows, tile_depth = (1, WHOLE) if by_row else (TILE, TILE)
    scales = table.take(scale_name, *wanted.stored_shape(ceil_div(rows, tile_rows), ceil_div(depth, tile_depth)))
    matrix = Matrix(Fp8(scales.dtype, tile_rows, tile_depth), rows, depth)
    return [
        StoredMatrix(matrix, *both) for both in zip(row_major(codes, wanted), row_major(scales, wanted), strict=True)
    ]
