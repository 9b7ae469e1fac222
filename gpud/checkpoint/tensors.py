"""Takes a checkpoint's tensors by name, and checks them against config.json."""

from collections.abc import Collection
from typing import NamedTuple

from gpud.checkpoint.quantisation import Quantisation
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
    gate_and_up: bool = False
    """Whether its rows are all of gate's and then all of up's. A reader may then give them as two matrices."""

    @property
    def module(self) -> str:
        """What the names of a quantised matrix's tensors begin with."""
        return self.name.removesuffix(".weight")

    @property
    def leading(self) -> tuple[int, ...]:
        """The dimensions of its tensors that come before those of one matrix."""
        return () if self.experts is None else (self.experts,)

    def stored_shape(self, rows: int, columns: int) -> tuple[int, ...]:
        """Of a tensor that has such an array for each matrix."""
        return (*self.leading, columns, rows) if self.transposed else (*self.leading, rows, columns)

    def spans(self, tensor: Tensor) -> list[Span]:
        """Each matrix's part of such a tensor."""
        return [tensor.span] if self.experts is None else list(tensor.span.pieces(tensor.span.size // self.experts))


class TensorTable:
    """A checkpoint's tensors. It remembers which were never asked for."""

    def __init__(self, tensors: dict[str, Tensor], quantisation: Quantisation | None = None) -> None:
        self._tensors = tensors
        self.quantisation = quantisation or Quantisation()
        self.unused = set(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def first_of(self, *names: str) -> str:
        """The spelling that the checkpoint has, or else the first."""
        return next((name for name in names if name in self), names[0])

    def peek(self, name: str) -> Tensor:
        return self._tensors[name]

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

    def take_per_matrix(self, name: str, wanted: Wanted, dtypes: Collection[str]) -> list[Span] | None:
        """Each matrix's one number, or two for gate and up. None if the tensor has no such shape."""
        shape, own_shapes = self.shape_of(name), [(), (1,), (1, 1), *([(2,)] if wanted.gate_and_up else [])]
        if shape in [(*wanted.leading, *own) for own in own_shapes]:
            return wanted.spans(self.take(name, *shape, dtypes=dtypes))
        if wanted.experts and shape in ((), (1,)):
            return [self.take(name, *shape, dtypes=dtypes).span] * wanted.experts
        return None

    def skip(self, name: str) -> None:
        """For a tensor that says nothing new."""
        self.unused.discard(name)
