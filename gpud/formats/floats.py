"""Unquantised weights, row after row."""

import numpy as np

from gpud.formats.format import DTYPES, Format


class Floats(Format, frozen=True, cache_hash=True):
    dtype: str

    @property
    def name(self) -> str:
        return self.dtype

    @property
    def input_dtype(self) -> np.dtype:
        return DTYPES[self.dtype]

    @property
    def alignment(self) -> tuple[int, int]:
        return DTYPES[self.dtype].itemsize, 1

    def sizes(self, rows: int, depth: int) -> tuple[int, int]:
        return rows * depth * DTYPES[self.dtype].itemsize, 0

    def dequantise(self, values: np.ndarray, scales: np.ndarray, rows: int, depth: int) -> np.ndarray:
        return values.view(DTYPES[self.dtype]).reshape(rows, depth).astype(np.float32)
