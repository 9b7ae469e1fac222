"""Each way of storing weights, from a safetensors file through each device, against NumPy in float64."""

import numpy as np
import pytest

from gpud.checkpoint.finder import find_declared, find_mlps
from gpud.checkpoint.shards import SINGLE, read_tensors
from gpud.checkpoint.tensors import TensorTable
from gpud.device.interface import ExpertTable, Linear
from gpud.formats.format import DTYPES, STORED
from gpud.formats.fp8 import Fp8
from gpud.formats.matrix import Matrix, Stack
from gpud.formats.mlp import Clamp
from gpud.layers.layer import Projection
from tests.device.test_kernels import BF16, check
from tests.support.quantised import E2M1, to_fp8, to_mxfp4, write_tensors

CLAMP = Clamp(1.5, 1.702)


def stored(folder, tensors):
    write_tensors(folder / SINGLE, tensors)
    return TensorTable(read_tensors(folder))


def run(device, folder, mlps, x, ids):
    """The sum of the experts in each row of `ids`."""
    weights, layout = [weight.under(folder) for weight, _ in mlps], mlps[0][1]
    held = [device.load(weight) for weight in weights]
    for weight, array in zip(weights, held, strict=True):
        assert array.nbytes == layout.size and np.array_equal(device.download(array), weight.read())
    table = ExpertTable(device.upload(np.array([device.address(array) for array in held])), layout)
    inputs = (x.astype(np.float32), ids.astype(np.int32), np.ones(ids.shape, np.float32))
    return device.upload(device.download(device.experts(*map(device.upload, inputs), table)))


@pytest.mark.parametrize("tokens", [1, 4, 256])
def test_every_fp8_code(device, tokens):
    codes = np.zeros((256, 256), np.uint8)
    codes[range(256), np.arange(256) % tokens] = range(256)
    x, scales = np.eye(tokens, 256, dtype=np.float32), np.ones((2, 2), np.float32)
    memory = device.upload(np.concatenate([codes, scales.view(np.uint8)], axis=None))
    linear = Linear(Stack((Matrix(Fp8("F32"), 256, 256),)), memory)
    found = device.download(device.linear(device.upload(x), linear))[np.arange(256) % tokens, range(256)]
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
    mlps = find_mlps(source, ["first", "down"], hidden, 32, 1, Clamp(7.0, 60.0))
    found = device.download(run(device, tmp_path, mlps, np.ones((1, hidden)), np.zeros((1, 1))))
    assert np.array_equal(found[0], 2 * E2M1[codes] * 2.0 ** (powers - 127))


@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize(("tokens", "rows", "depth"), [(1, (300,), 390), (5, (200, 24, 130), 77), (150, (128, 9), 260)])
def test_stacked_fp8_matrices(device, tmp_path, by_row, tokens, rows, depth):
    rng, tensors, matrices = np.random.default_rng(0), {}, []
    for n, count in enumerate(rows):
        tensors[f"{n}.weight"], tensors[f"{n}.weight_scale"], values = to_fp8(
            rng.standard_normal((count, depth)), by_row
        )
        matrices.append(values)
    declared = {"w": Projection({f"{n}": count for n, count in enumerate(rows)}, depth)}
    weight, stack, *_ = find_declared(stored(tmp_path, tensors), "", declared)["w"]
    assert np.array_equal(stack.dequantise(weight.under(tmp_path).read()), np.vstack(matrices))
    linear = Linear(stack, device.load(weight.under(tmp_path)))
    x = rng.standard_normal((tokens, depth), np.float32)
    check(device, device.linear(device.upload(x), linear), x @ np.vstack(matrices).T.astype(float), BF16)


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
        ("apart", "F16, FP8 F32, F32", 67, 35, None, 1),
        ("apart", "FP8 BF16, BF16, FP8-rows F32", 67, 35, None, 20),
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
    rng, tensors = np.random.default_rng(0), {}

    def add(name, *shape):
        turned = layout == "transposed"
        matrix = rng.standard_normal(shape) * shape[-1] ** -0.5
        codings = coding.split(", ")
        own = codings["gud".index(name[-1])] if len(codings) > 1 else coding
        found, values = encode(name, matrix.swapaxes(-1, -2) if turned else matrix, own)
        tensors.update(found)
        return (values.swapaxes(-1, -2) if turned else values).astype(float)

    first_bias, down_bias = (rng.standard_normal((3, size)).astype(BF16) for size in (2 * width, hidden))
    if layout == "apart":
        first = np.array([np.vstack([add(f"{n}{part}", width, hidden) for part in "gu"]) for n in range(3)])
        down, source = np.array([add(f"{n}d", hidden, width) for n in range(3)]), stored(tmp_path, tensors)
        mlps = [find_mlps(source, [f"{n}{part}" for part in "gud"], hidden, width)[0] for n in range(3)]
    else:
        first, down = add("first", 3, 2 * width, hidden), add("down", 3, hidden, width)
        source = stored(tmp_path, tensors | ({"first_bias": first_bias, "down_bias": down_bias} if clamp else {}))
        mlps = find_mlps(source, ["first", "down"], hidden, width, 3, clamp)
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
    check(device, run(device, tmp_path, mlps, x, ids), expected, BF16)
