"""Takes a checkpoint's tensors by name, and checks them against config.json."""

from collections.abc import Collection
from typing import NamedTuple

from gpud.checkpoint.refusal import Unsupported
from gpud.checkpoint.shards import Tensor
from gpud.errors import BadCheckpoint
from gpud.formats.format import DTYPES
from gpud.formats.weight import Span


class Wanted(NamedTuple):
    """A matrix [rows, depth] that the model needs, under the name that its tensor has when it is not quantised."""

    name: str
    rows: int
    depth: int
    experts: int | None = None
    """If the tensor holds one for each of so many experts."""
    transposed: bool = False

    def stored_shape(self, rows: int, columns: int) -> tuple[int, ...]:
        """Of a tensor that has such an array for each matrix."""
        shape = (columns, rows) if self.transposed else (rows, columns)
        return shape if self.experts is None else (self.experts, *shape)

    def spans(self, tensor: Tensor) -> list[Span]:
        """Each matrix's part of such a tensor."""
        return [tensor.span] if self.experts is None else list(tensor.span.pieces(tensor.span.size // self.experts))


class TensorTable:
    """A checkpoint's tensors. It remembers which were never asked for."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors
        self.unused = set(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def dtype_of(self, name: str) -> str | None:
        return self._tensors[name].dtype if name in self else None

    def shape_of(self, name: str) -> tuple[int, ...]:
        """Empty if there is no such tensor."""
        return self._tensors[name].shape if name in self else ()

    def take(self, name: str, *shape: int, dtypes: Collection[str] = DTYPES) -> Tensor:
        tensor = self._tensors.get(name)
        if tensor is None:
            raise BadCheckpoint(f"tensor {name} is missing")
        if tensor.dtype not in dtypes:
            raise Unsupported(f"tensor {name} has dtype {tensor.dtype}, where gpud reads {', '.join(dtypes)}")
        if tensor.shape != shape:
            raise BadCheckpoint(f"tensor {name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        self.unused.discard(name)
        return tensor
