"""E4M3 with a scale for each tile, each row or the whole matrix. MXFP8's tiles are 32 columns of a row."""

from gpud.checkpoint.quantisation import PER_ROW, PER_TENSOR, Tile
from gpud.checkpoint.readers.floats import row_major
from gpud.checkpoint.refusal import Unsupported
from gpud.checkpoint.tensors import TensorTable, Wanted
from gpud.formats.format import DTYPES, STORED, ceil_div
from gpud.formats.fp8 import Fp8
from gpud.formats.matrix import Matrix
from gpud.formats.weight import Source, Span, StoredMatrix

_SCALE_DTYPES = {name: name for name in DTYPES} | {"F8_E8M0": "F8_E8M0", "U8": "F8_E8M0"}
"""As stored -> as meant."""


def read(table: TensorTable, wanted: Wanted) -> list[StoredMatrix] | None:
    name, tiles = wanted.name, table.quantisation.tiles
    if table.dtype_of(name) != "F8_E4M3":
        return None
    if not tiles:
        raise Unsupported(f"tensor {name} is FP8, which the quantization_config in config.json does not mention")
    codes = table.take(name, *wanted.stored_shape(wanted.rows, wanted.depth), dtypes=["F8_E4M3"])
    scale_name = table.first_of(f"{name}_scale_inv", f"{name}_scale", f"{name}_weight_scale")
    shape = table.shape_of(scale_name)
    if wanted.transposed and shape == (*codes.shape[:-1], 1):
        raise Unsupported(f"tensor {name} is transposed, with a scale for each input")

    tile = next((tile for tile in tiles if shape in _scale_shapes(wanted, tile)), None)
    if tile is None and PER_TENSOR in tiles:
        scales = table.take_per_matrix(scale_name, wanted, _SCALE_DTYPES)
        if scales:
            return _per_tensor(wanted, row_major(codes, wanted), scales, str(table.dtype_of(scale_name)))
    grid = table.take(scale_name, *(shape if tile else _scale_shapes(wanted, tiles[0])[0]), dtypes=_SCALE_DTYPES)
    assert tile
    matrix = Matrix(Fp8(_SCALE_DTYPES[grid.dtype], *tile), wanted.rows, wanted.depth)
    return [StoredMatrix(matrix, *both) for both in zip(row_major(codes, wanted), row_major(grid, wanted), strict=True)]


def _scale_shapes(wanted: Wanted, tile: Tile) -> list[tuple[int, ...]]:
    """The grid's own shape, and then those that ModelOpt gives it."""
    bands, columns = ceil_div(wanted.rows, tile[0]), ceil_div(wanted.depth, tile[1])
    if wanted.transposed:
        return [wanted.stored_shape(bands, columns)]
    other = (bands,) if tile == PER_ROW else (bands, 1, columns, 1)
    return [wanted.stored_shape(bands, columns), (*wanted.leading, *other)]


def _per_tensor(wanted: Wanted, codes: list[Source], scales: list[Span], dtype: str) -> list[StoredMatrix]:
    """Where gate and up have a scale each, they become two matrices."""
    form, scale_bytes = Fp8(_SCALE_DTYPES[dtype], *PER_TENSOR), STORED[dtype].itemsize
    if scales[0].size > scale_bytes:
        if wanted.transposed:
            raise Unsupported(f"tensor {wanted.name} is transposed, with one scale for gate and another for up")
        wanted = wanted._replace(rows=wanted.rows // 2)
        codes = [Source((half,)) for both in codes for half in both.spans[0].pieces(wanted.rows * wanted.depth)]
        scales = [half for both in scales for half in both.pieces(scale_bytes)]
    matrix = Matrix(form, wanted.rows, wanted.depth)
    return [StoredMatrix(matrix, own, Source((scale,))) for own, scale in zip(codes, scales, strict=True)]
