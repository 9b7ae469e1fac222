"""A kernel call, and its compilation by Triton. Neither needs PyTorch, a GPU or a C compiler."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from gpud.errors import GpudError
from gpud.formats.format import DTYPES, STORED
from gpud.formats.weight import Span

TYPE_NAMES = {
    DTYPES["BF16"]: "bf16",
    DTYPES["F16"]: "fp16",
    DTYPES["F32"]: "fp32",
    STORED["U8"]: "u8",
    np.dtype(np.int32): "i32",
    np.dtype(np.int64): "i64",
}


class Buffer(NamedTuple):
    """An array in a GPU's memory. One of floats or of bytes starts on a multiple of 16 bytes."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype
    owner: object
    """Frees the memory when it goes."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Argument = Buffer | int | float | None
_CODES = {Buffer: "Q", int: "i", float: "f"}
_TENSOR_MEMORY = 512  # columns, on sm_100. A kernel that asks for more ruins the CUDA context.


class Variant(NamedTuple):
    """A kernel with its constants."""

    kernel: Any
    constants: tuple[tuple[str, object], ...]
    """Names and values."""
    warps: int
    stages: int


def variant(kernel: Any, warps: int = 4, stages: int = 3, **constants: object) -> Variant:
    return Variant(kernel, tuple(constants.items()), warps, stages)


class Chip(NamedTuple):
    capability: int
    """90 for sm_90."""
    shared_bytes: int
    """The most that a block may have."""
    processors: int
    chained: bool = False
    """Whether kernels are launched as `chain` describes."""


class Owner:
    """Stands for some memory, which a finaliser lets go."""


class GraphMemory:
    """The scratch memory of graphs that never run side by side. No other work gets any of it while this lasts."""

    def __init__(self) -> None:
        self._blocks: list[object] = []
        self._idle: defaultdict[int, list[int]] = defaultdict(list)

    def take(self, size: int, allocate: Callable[[int], tuple[int, object]]) -> tuple[int, object]:
        idle, owner = self._idle[size], Owner()
        if not idle:
            address, block = allocate(size)
            self._blocks.append(block)
            idle.append(address)
        address = idle.pop()
        weakref.finalize(owner, idle.append, address)
        return address, owner


class Driver(Protocol):
    """What `CudaDevice` needs from a GPU. Without one, the tests put Triton's interpreter behind this."""

    chip: Chip

    def reserve(self, size: int) -> tuple[int, object]:
        """The address and owner of memory that returns to the GPU with its owner."""

    def scratch(self, size: int) -> tuple[int, object]:
        """The same for short-lived memory, which is kept for reuse."""

    def pinned(self, size: int) -> np.ndarray:
        """uint8 zeros in the host's memory, which kernels reach at the same address."""

    def read_files(self, weights: Sequence[Sequence[Span]]) -> list[tuple[int, object]]:
        """As `reserve` for each weight, filled with its spans one after another."""

    def write(self, host: np.ndarray, address: int) -> None: ...

    def read(self, *buffers: Buffer) -> list[np.ndarray]: ...

    def launch(self, variant: Variant, grid: tuple[int, ...], *arguments: Argument) -> None: ...

    def pin(self, host: np.ndarray) -> None: ...

    def copy_beside(self, sources: Sequence[np.ndarray], addresses: Sequence[int]) -> Callable[[], None]: ...

    def mark(self) -> Callable[[], None]: ...

    def begin_capture(self, memory: GraphMemory) -> None:
        """From now on this thread's launches go into a graph, and its scratch comes from `memory`."""

    def end_capture(self) -> Callable[[], None]:
        """A function that launches the graph."""


def parameter_codes(arguments: tuple[Argument, ...]) -> list[str]:
    """What the compiled kernel takes, in `struct`'s letters."""
    return [_CODES[type(value)] for value in arguments if value is not None] + ["Q", "Q"]


def parameters(arguments: tuple[Argument, ...]) -> list[float]:
    """Triton adds two pointers, to scratch memory that these kernels do not use."""
    return [value.address if isinstance(value, Buffer) else value for value in arguments if value is not None] + [0, 0]


def compile_variant(variant: Variant, arguments: tuple[Argument, ...], chip: Chip) -> Any:
    """Tiles are chosen on the largest chips. Where shared memory is smaller, the pipeline gets shorter."""
    constants = {**dict(variant.constants), "CHAINED": chip.chained}
    signature = dict.fromkeys(variant.kernel.arg_names, "constexpr")
    aligned = {}
    given = [name for name in variant.kernel.arg_names if name not in constants]
    for n, (name, value) in enumerate(zip(given, arguments, strict=True)):
        if value is None:
            constants[name] = None
        elif isinstance(value, Buffer):
            signature[name] = "*" + TYPE_NAMES[value.dtype]
            if value.dtype.kind != "i":
                aligned[n,] = [["tt.divisibility", 16]]
        else:
            signature[name] = "fp32" if isinstance(value, float) else "i32"
    for stages in range(variant.stages, 0, -1):
        binary = triton.compile(
            ASTSource(variant.kernel, signature, constants, aligned),
            target=GPUTarget("cuda", chip.capability, 32),
            options={"num_warps": variant.warps, "num_stages": stages},
        )
        if binary.metadata.shared <= chip.shared_bytes and (binary.metadata.tmem_size or 0) <= _TENSOR_MEMORY:
            return binary
    raise GpudError(f"kernel {binary.metadata.name} needs more on-chip memory than sm_{chip.capability} has")
