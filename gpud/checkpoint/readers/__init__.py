"""A reader knows one way in which checkpoints store a matrix, and says how that becomes one of gpud's formats."""

from gpud.checkpoint.readers import floats, fp8, mxfp4
from gpud.checkpoint.tensors import TensorTable, Wanted
from gpud.formats.weight import StoredMatrix

READERS = (mxfp4.read, fp8.read)
"""Each returns None for a matrix that is not its own. One that none of them takes must be floats."""


def read_matrices(table: TensorTable, wanted: Wanted) -> list[StoredMatrix]:
    """One for each that the tensor holds."""
    for read in READERS:
        if found := read(table, wanted):
            return found
    return floats.read(table, wanted)
