"""Each way of storing weights, from a safetensors file through each device, against NumPy in float64."""

import hashlib
import os
import platform
import subprocess
import sys

import numpy as np
import pytest

from gpud.checkpoint.block import Block, Clamp
from gpud.checkpoint.shards import DTYPES, SINGLE, STORED, read_tensors
from gpud.checkpoint.tensors import Tensors
from gpud.device.interface import ExpertTable
from tests.device.test_kernels import BF16, check
from tests.support.quantised import E2M1, E4M3, to_fp8, to_mxfp4, write_tensors

CLAMP = Clamp(1.5, 1.702)


def stored(folder, tensors):
    write_tensors(folder / SINGLE, tensors)
    return Tensors(read_tensors(folder))


def run(device, folder, weights, block, x, ids):
    """The sum of the experts in each row of `ids`."""
    weights = [weight.under(folder) for weight in weights]
    held = [device.load(weight) for weight in weights]
    for weight, array in zip(weights, held, strict=True):
        assert array.nbytes == block.size and hashlib.sha256(device.download(array)).hexdigest() == weight.sha256()
    bank = ExpertTable(device.upload(np.array([device.address(array) for array in held])), block)
    inputs = (x.astype(np.float32), ids.astype(np.int32), np.ones(ids.shape, np.float32))
    return device.upload(device.download(device.experts(*map(device.upload, inputs), bank)))


@pytest.mark.parametrize("tokens", [1, 4, 256])
def test_every_fp8_code(device, tokens):
    codes = np.zeros((256, 256), np.uint8)
    codes[range(256), np.arange(256) % tokens] = range(256)
    x, scales = np.eye(tokens, 256, dtype=np.float32), np.ones((2, 2), np.float32)
    x, weight, scales = map(device.upload, (x, codes.view(E4M3), scales))
    found = device.download(device.linear(x, weight, None, scales))[np.arange(256) % tokens, range(256)]
    exponent, mantissa = np.arange(128) >> 3, np.arange(128) % 8 / 8
    sizes = np.where(exponent, (1 + mantissa) * 2.0 ** (exponent - 7), mantissa / 64)
    sizes[127] = np.nan
    assert np.array_equal(found, np.concatenate([sizes, -sizes]), equal_nan=True)


def test_every_mxfp4_code_at_every_scale(device, tmp_path):
    """Biases hold each inner activation at 2, so that a row of down that has one code gives twice its value."""
    codes, powers = (grid.ravel() for grid in np.meshgrid(np.arange(16), np.arange(2, 252)))
    hidden = len(codes)
    down = np.zeros((hidden, 32), np.uint8)
    down[range(hidden), np.arange(hidden) % 31] = codes
    source = stored(
        tmp_path,
        {
            "first_blocks": np.zeros((1, 64, hidden // 32, 16), np.uint8),
            "first_scales": np.zeros((1, 64, hidden // 32), np.uint8),
            "first_bias": np.tile(np.float32([1, 1]), (1, 32)),
            "down_blocks": (down[:, ::2] | down[:, 1::2] << 4).reshape(1, hidden, 1, 16),
            "down_scales": powers.astype(np.uint8).reshape(1, hidden, 1),
            "down_bias": np.zeros((1, hidden), np.float32),
        },
    )
    weights, block = source.fused(["first", "down"], Block(hidden, 32, clamp=Clamp(7.0, 60.0)), 1)
    found = device.download(run(device, tmp_path, weights, block, np.ones((1, hidden)), np.zeros((1, 1))))
    assert np.array_equal(found[0], 2 * E2M1[codes] * 2.0 ** (powers - 127))


@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize(("tokens", "rows", "depth"), [(1, (300,), 390), (5, (200, 24, 130), 77), (150, (128, 9), 260)])
def test_stacked_fp8_matrices(device, tmp_path, by_row, tokens, rows, depth):
    rng, tensors, matrices = np.random.default_rng(0), {}, []
    for n, count in enumerate(rows):
        tensors[f"{n}"], tensors[f"{n}_scale"], values = to_fp8(rng.standard_normal((count, depth)), by_row)
        matrices.append(values)
    found = stored(tmp_path, tensors).linear("w", {f"{n}": count for n, count in enumerate(rows)}, depth)
    weight, scales = (device.load(found[name].under(tmp_path)) for name in ("w", "w_scales"))
    x = rng.standard_normal((tokens, depth), np.float32)
    check(device, device.linear(device.upload(x), weight, None, scales), x @ np.vstack(matrices).T.astype(float), BF16)


def encode(name, matrix, coding):
    """The tensors that store it, and its values."""
    kind, _, scale_dtype = coding.partition(" ")
    if kind == "MXFP4":
        blocks, scales, values = to_mxfp4(matrix)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values
    if kind in DTYPES:
        return {name: matrix.astype(DTYPES[kind])}, matrix.astype(DTYPES[kind])
    codes, scales, values = to_fp8(matrix, kind == "FP8-rows", STORED[scale_dtype])
    return {name: codes, name + ("_scale" if kind == "FP8-rows" else "_scale_inv"): scales}, values


@pytest.mark.parametrize(
    ("layout", "coding", "hidden", "width", "clamp", "tokens"),
    [
        ("apart", "FP8 F32", 301, 141, None, 1),
        ("apart", "FP8 BF16", 130, 257, None, 9),
        ("apart", "FP8-rows F16", 150, 41, None, 40),
        ("fused", "FP8 F32", 133, 131, None, 130),
        ("transposed", "FP8 F32", 135, 139, None, 2),
        ("transposed", "BF16", 150, 75, None, 1),
        ("transposed", "F32", 70, 70, None, 5),
        ("transposed", "F16", 70, 70, CLAMP, 9),
        ("fused", "MXFP4", 352, 160, CLAMP, 1),
        ("fused", "MXFP4", 96, 288, CLAMP, 9),
        ("fused", "MXFP4", 64, 32, CLAMP, 130),
    ],
)
def test_experts(device, tmp_path, layout, coding, hidden, width, clamp, tokens):
    rng, like, tensors = np.random.default_rng(0), Block(hidden, width, clamp=clamp), {}

    def add(name, *shape):
        turned = layout == "transposed"
        matrix = rng.standard_normal(shape) * shape[-1] ** -0.5
        found, values = encode(name, matrix.swapaxes(-1, -2) if turned else matrix, coding)
        tensors.update(found)
        return (values.swapaxes(-1, -2) if turned else values).astype(float)

    first_bias, down_bias = (rng.standard_normal((3, size)).astype(BF16) for size in (2 * width, hidden))
    if layout == "apart":
        first = np.array([np.vstack([add(f"{n}{part}", width, hidden) for part in "gu"]) for n in range(3)])
        down, source = np.array([add(f"{n}d", hidden, width) for n in range(3)]), stored(tmp_path, tensors)
        weights, (block, *_) = zip(
            *(source.block([f"{n}{part}" for part in "gud"], like) for n in range(3)), strict=True
        )
    else:
        first, down = add("first", 3, 2 * width, hidden), add("down", 3, hidden, width)
        source = stored(tmp_path, tensors | ({"first_bias": first_bias, "down_bias": down_bias} if clamp else {}))
        weights, block = source.fused(["first", "down"], like, 3)
    assert not source.unused

    x, ids = rng.standard_normal((tokens, hidden)), rng.integers(3, size=(tokens, 2))
    both = np.einsum("th,tkih->tki", x, first[ids])
    if clamp:
        both += first_bias[ids].astype(float)
        gate, up = np.minimum(both[..., ::2], clamp.limit), np.clip(both[..., 1::2], -clamp.limit, clamp.limit)
        inner = (up + 1) * gate / (1 + np.exp(-clamp.alpha * gate))
    else:
        inner = both[..., :width] / (1 + np.exp(-both[..., :width])) * both[..., width:]
    expected = np.einsum("tki,tkhi->th", inner, down[ids]) + (down_bias[ids].astype(float).sum(1) if clamp else 0)
    check(device, run(device, tmp_path, weights, block, x, ids), expected, BF16)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 features")
@pytest.mark.parametrize("features", ["+avx,+avx2,+fma,+f16c", "+f16c"], ids=["8 lanes", "4 lanes"])
def test_narrower_processors_decode_alike(features):
    """Each vector width has its own code. The narrowest is the one that ARM gets too."""
    environment = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "cpu and (fp8 or mxfp4)"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
