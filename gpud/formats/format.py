"""What every way of storing a matrix says about itself."""

import ml_dtypes
import numpy as np
from msgspec import Struct

DTYPES: dict[str, np.dtype] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
}
"""The floats, under the names that safetensors gives them."""
STORED = DTYPES | {
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "U8": np.dtype(np.uint8),
    "I8": np.dtype(np.int8),
    "I32": np.dtype(np.int32),
    "I64": np.dtype(np.int64),
}
"""The floats, and the dtypes that quantised weights come in."""


class Format(Struct, frozen=True, cache_hash=True, tag=True):
    """How a matrix [rows, depth] lies in memory: as one run of values, and perhaps a second run of scales."""

    @property
    def name(self) -> str:
        raise NotImplementedError

    @property
    def input_dtype(self) -> np.dtype:
        """Of the activations that a GPU multiplies it by. Quantised models come from bf16 ones, and need its range."""
        return DTYPES["BF16"]

    @property
    def band(self) -> int:
        """How many rows are stored together. A matrix of whole bands and the next one read as a single matrix."""
        return 1

    @property
    def alignment(self) -> tuple[int, int]:
        """The values and the scales start on multiples of these, since a GPU cannot read from just any address."""
        return 1, 1

    def sizes(self, rows: int, depth: int) -> tuple[int, int]:
        """The bytes of the values, and of the scales."""
        raise NotImplementedError

    def dequantise(self, values: np.ndarray, scales: np.ndarray, rows: int, depth: int) -> np.ndarray:
        """float32 [rows, depth] from the two runs of bytes. This is the plain reference that kernels must equal."""
        raise NotImplementedError


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
