"""Random quantised tensors with the values that they stand for, and safetensors files to hold them."""

import json

import ml_dtypes
import numpy as np

from gpud.formats.format import STORED

E4M3 = STORED["F8_E4M3"]
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def write_tensors(path, tensors):
    names, header, end = {dtype: name for name, dtype in STORED.items()}, {}, 0
    for name, array in tensors.items():
        header[name] = {
            "dtype": names[array.dtype],
            "shape": array.shape,
            "data_offsets": [end, end := end + array.nbytes],
        }
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + b"".join(array.tobytes() for array in tensors.values()))


def to_fp8(matrix, by_row=False, scale_dtype=np.float32):
    """(codes, scales, float32 values). Tiles get scales far apart, so that using a neighbour's would show."""
    *lead, rows, depth = matrix.shape
    tall, wide = (1, depth) if by_row else (128, 128)
    spread = 2 ** np.random.default_rng(rows).uniform(0, 5, (*lead, -(-rows // tall), -(-depth // wide)))
    scales = (np.abs(matrix).max() / 400 * spread).astype(scale_dtype)
    factors = scales.astype(np.float32).repeat(tall, -2).repeat(wide, -1)[..., :rows, :depth]
    codes = (matrix / factors).astype(E4M3)
    return codes, scales, codes.astype(np.float32) * factors


def to_mxfp4(matrix):
    """(blocks, scales, float32 values)"""
    groups = matrix.reshape(*matrix.shape[:-1], -1, 32)
    powers = np.ceil(np.log2(np.abs(groups).max(-1) / 6))
    codes = (groups / 2 ** powers[..., None]).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    values = (E2M1[codes] * 2 ** powers[..., None]).reshape(matrix.shape).astype(np.float32)
    return codes[..., ::2] | codes[..., 1::2] << 4, (powers + 127).astype(np.uint8), values
