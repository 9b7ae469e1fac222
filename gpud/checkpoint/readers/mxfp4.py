"""gpt-oss's experts: NAME_blocks and NAME_scales."""

from gpud.checkpoint.readers.floats import row_major
from gpud.checkpoint.tensors import TensorTable, Wanted
from gpud.errors import BadCheckpoint
from gpud.formats.matrix import Matrix
from gpud.formats.mxfp4 import GROUP, Mxfp4
from gpud.formats.weight import StoredMatrix


def read(table: TensorTable, wanted: Wanted) -> list[StoredMatrix] | None:
    if f"{wanted.name}_blocks" not in table:
        return None
    if wanted.depth % GROUP:
        raise BadCheckpoint(f"MXFP4 needs a hidden size and an expert width that {GROUP} divides")
    shape = wanted.stored_shape(wanted.rows, wanted.depth // GROUP)
    codes = table.take(f"{wanted.name}_blocks", *shape, GROUP // 2, dtypes=["U8"])
    scales = table.take(f"{wanted.name}_scales", *shape, dtypes=["U8"])
    matrix = Matrix(Mxfp4(), wanted.rows, wanted.depth)
    return [
        StoredMatrix(matrix, *both) for both in zip(row_major(codes, wanted), row_major(scales, wanted), strict=True)
    ]
