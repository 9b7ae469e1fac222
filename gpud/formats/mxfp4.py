"""gpt-oss's MXFP4: two E2M1 codes to a byte, the even column low, and a power of two for each GROUP of a row."""

import ml_dtypes
import numpy as np

from gpud.formats.format import STORED, Format

GROUP = 32


class Mxfp4(Format, frozen=True, cache_hash=True):
    @property
    def name(self) -> str:
        return "MXFP4"

    def sizes(self, rows: int, depth: int) -> tuple[int, int]:
        return rows * depth // 2, rows * depth // GROUP

    def dequantise(self, values: np.ndarray, scales: np.ndarray, rows: int, depth: int) -> np.ndarray:
        codes = np.stack([values & 15, values >> 4], axis=-1).view(ml_dtypes.float4_e2m1fn).reshape(-1, GROUP)
        decoded: np.ndarray = np.multiply(codes, scales.view(STORED["F8_E8M0"])[:, None], dtype=np.float32)
        return decoded.reshape(rows, depth)
