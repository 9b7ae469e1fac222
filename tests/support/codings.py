"""Quantises any matrix in the published ways. `library_fixtures` shows that the libraries store them alike."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np

from gpud.formats.format import STORED
from tests.support.quantised import E2M1, E4M3


class Coding(NamedTuple):
    title: str
    config: dict
    encode: Callable
    """A matrix -> its tensors by the ends of their names, and the float32 values that they stand for."""


def by_tile(matrix, tall, wide, reduce):
    rows, depth = matrix.shape
    return reduce.reduceat(reduce.reduceat(matrix, range(0, rows, tall), 0), range(0, depth, wide), 1)


def spread(grid, matrix, tall, wide):
    rows, depth = matrix.shape
    return grid.astype(np.float32)[np.arange(rows) // tall][:, np.arange(depth) // wide]


def words(numbers, bits, order=slice(None)):
    """Packed along each row."""
    count = 32 // bits
    padded = np.pad(numbers.astype(np.uint32), [(0, 0), (0, -numbers.shape[1] % count)])
    shifted = padded.reshape(len(numbers), -1, count)[:, :, order] << np.arange(0, 32, bits, dtype=np.uint32)
    return np.bitwise_or.reduce(shifted, axis=2).view(np.int32)


def integers(matrix, bits, group, symmetric, dtype):
    tile = (1, group if group > 0 else matrix.shape[1])
    peaks, half = by_tile(np.abs(matrix), *tile, np.maximum), 2 ** (bits - 1)
    scales = (peaks / (half - 2)).astype(STORED[dtype])
    zeros = (
        np.full(peaks.shape, half)
        if symmetric
        else np.random.default_rng(bits).integers(half - 2, half + 2, peaks.shape)
    )
    each_scale, each_zero = spread(scales, matrix, *tile), spread(zeros, matrix, *tile)
    codes = np.clip(np.rint(matrix / each_scale) + each_zero, 0, 2**bits - 1)
    return codes, scales, zeros, (codes - each_zero) * each_scale


def awq(group):
    def encode(matrix):
        codes, scales, zeros, values = integers(matrix, 4, group, False, "F16")
        pack = partial(words, bits=4, order=[0, 2, 4, 6, 1, 3, 5, 7])
        return {"qweight": pack(codes.T), "qzeros": pack(zeros.T), "scales": scales.T}, values

    return Coding("AWQ INT4", {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}, encode)


def gptq(version, bits, group):
    def encode(matrix):
        codes, scales, zeros, values = integers(matrix, bits, group, False, "F16")
        order = np.arange(matrix.shape[1], dtype=np.int32) // (group if group > 0 else matrix.shape[1])
        zeros = zeros - 1 if version == "gptq" else zeros
        return {
            "qweight": words(codes, bits).T,
            "qzeros": words(zeros.T, bits),
            "scales": scales.T,
            "g_idx": order,
        }, values

    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "checkpoint_format": version}
    return Coding(f"GPTQ INT{bits}", config, encode)


def compressed(form, **weights):
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": {"weights": weights}}}


def compressed_integers(bits, group, symmetric, packed=True):
    def encode(matrix):
        codes, scales, zeros, values = integers(matrix, bits, group, symmetric, "BF16")
        if packed:
            tensors = {"weight_packed": words(codes, bits), "weight_shape": np.array(matrix.shape)}
        else:
            tensors = {"weight": (codes - 128).astype(np.int8)}
        if not symmetric:
            tensors["weight_zero_point"] = words(zeros.T, bits).T if packed else (zeros - 128).astype(np.int8)
        return tensors | {"weight_scale": scales}, values

    keys = {"strategy": "group", "group_size": group} if group > 0 else {"strategy": "channel"}
    form = "pack-quantized" if packed else "int-quantized"
    return Coding(f"INT{bits}", compressed(form, type="int", num_bits=bits, symmetric=symmetric, **keys), encode)


def e2m1(matrix, each_scale):
    codes = (matrix / each_scale).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4, E2M1[codes].astype(np.float32) * each_scale


def mxfp4(matrix):
    powers = np.ceil(np.log2(by_tile(np.abs(matrix), 1, 32, np.maximum) / 6))
    packed, values = e2m1(matrix, spread(2**powers, matrix, 1, 32))
    return {"weight_packed": packed, "weight_scale": (powers + 127).astype(np.uint8)}, values


def nvfp4(matrix, modelopt):
    whole = np.float32(np.abs(matrix).max() / 2688)
    scales = (by_tile(np.abs(matrix), 1, 16, np.maximum) / 6 / whole).astype(E4M3)
    packed, values = e2m1(matrix, spread(scales, matrix, 1, 16) * whole)
    if modelopt:
        return {
            "weight": packed,
            "weight_scale": scales,
            "weight_scale_2": np.array(whole),
            "input_scale": np.ones((), "f4"),
        }, values
    wholes = {"weight_global_scale": np.array([1 / whole]), "input_global_scale": np.ones(1, "f4")}
    return {"weight_packed": packed, "weight_scale": scales} | wholes, values


def fp8(matrix, tile, name, dtype):
    tall, wide = tile or matrix.shape
    scales = by_tile(np.abs(matrix), tall, wide, np.maximum) / 400
    if dtype != "F32":
        scales = (2 ** np.ceil(np.log2(scales))).astype(STORED["F8_E8M0"])
    each_scale = spread(scales, matrix, tall, wide)
    codes, stored = (matrix / each_scale).astype(E4M3), scales.view(STORED[dtype])
    tensors = {name: stored} if tile else {name: stored.reshape(()), "input_scale": np.ones((), "f4")}
    return {"weight": codes} | tensors, codes.astype(np.float32) * each_scale


CODINGS = {
    "awq": awq(32),
    "gptq": gptq("gptq", 4, 64),
    "gptq-v2-8-rows": gptq("gptq_v2", 8, -1),
    "int4": compressed_integers(4, 32, True),
    "int4-zeros": compressed_integers(4, 128, False),
    "int8": compressed_integers(8, -1, True, packed=False),
    "mxfp4": Coding(
        "MXFP4", compressed("mxfp4-pack-quantized", type="float", num_bits=4, strategy="group", group_size=32), mxfp4
    ),
    "nvfp4": Coding(
        "NVFP4",
        compressed("nvfp4-pack-quantized", type="float", num_bits=4, strategy="tensor_group", group_size=16),
        partial(nvfp4, modelopt=False),
    ),
    "modelopt-nvfp4": Coding(
        "NVFP4", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, partial(nvfp4, modelopt=True)
    ),
    "fp8-tensor": Coding(
        "FP8",
        {"quant_method": "fp8", "activation_scheme": "static"},
        partial(fp8, tile=None, name="weight_scale", dtype="F32"),
    ),
    "fp8-small-tiles": Coding(
        "FP8",
        {"quant_method": "fp8", "weight_block_size": [32, 32], "scale_fmt": "ue8m0"},
        partial(fp8, tile=(32, 32), name="weight_scale_inv", dtype="F8_E8M0"),
    ),
    "mxfp8": Coding("FP8", {"quant_method": "mxfp8"}, partial(fp8, tile=(1, 32), name="weight_scale_inv", dtype="U8")),
}


def encoded(module, matrix, coding):
    """The tensors under their full names, and their values. A stack of experts gives stacked tensors."""
    if matrix.ndim == 2:
        tensors, values = coding.encode(matrix)
    else:
        each, values = zip(*map(coding.encode, matrix), strict=True)
        tensors, values = {end: np.stack([own[end] for own in each]) for end in each[0]}, np.stack(values)
    return {f"{module}.{end}": tensor for end, tensor in tensors.items()}, values.astype(np.float32)
