"""E4M3 codes, row after row, and a grid of scales with one for each tile of codes."""

import numpy as np

from gpud.formats.format import STORED, Format, ceil_div

WHOLE = 2**30
"""A side of a tile that covers any matrix."""


class Fp8(Format, frozen=True, cache_hash=True):
    scale_dtype: str
    tile_rows: int = 128
    tile_depth: int = 128
    """Both are powers of two. Tiles at the edges are cut short."""

    @property
    def name(self) -> str:
        return "FP8"

    @property
    def band(self) -> int:
        return self.tile_rows

    @property
    def alignment(self) -> tuple[int, int]:
        return 1, STORED[self.scale_dtype].itemsize

    def grid(self, rows: int, depth: int) -> tuple[int, int]:
        """The shape of the scales."""
        return ceil_div(rows, self.tile_rows), ceil_div(depth, self.tile_depth)

    def sizes(self, rows: int, depth: int) -> tuple[int, int]:
        bands, columns = self.grid(rows, depth)
        return rows * depth, bands * columns * STORED[self.scale_dtype].itemsize

    def dequantise(self, values: np.ndarray, scales: np.ndarray, rows: int, depth: int) -> np.ndarray:
        grid = scales.view(STORED[self.scale_dtype]).reshape(self.grid(rows, depth)).astype(np.float32)
        each_scale = grid[np.arange(rows) // self.tile_rows][:, np.arange(depth) // self.tile_depth]
        decoded: np.ndarray = values.view(STORED["F8_E4M3"]).reshape(rows, depth).astype(np.float32) * each_scale
        return decoded
