"""A reader knows one way in which checkpoints store a matrix, and says how that becomes one of gpud's formats."""

from gpud.checkpoint.readers import awq, compressed, floats, fp4, fp8, gguf, gptq, mxfp4
from gpud.checkpoint.tensors import TensorTable, Wanted
from gpud.formats.weight import StoredMatrix

READERS = (gguf.read, mxfp4.read, fp8.read, fp4.read, compressed.read, awq.read, gptq.read)
"""Each returns None for a matrix that is not its own. One that none of them takes must be floats."""


def is_stored(table: TensorTable, name: str) -> bool:
    """Whether the tensor is there, or what a quantiser makes of it."""
    module = name.removesuffix(".weight")
    return any(one in table for one in (name, f"{name}_blocks", f"{module}.qweight", f"{module}.weight_packed"))


def read_matrices(table: TensorTable, wanted: Wanted) -> list[StoredMatrix]:
    """One for each that the tensor holds, or two where gate and up cannot stay one."""
    for read in READERS:
        if found := read(table, wanted):
            return found
    return floats.read(table, wanted)
