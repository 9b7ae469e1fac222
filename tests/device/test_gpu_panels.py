"""The GPU's kernels for quantised matrices in memory, against each format's plain reference."""

import numpy as np
import pytest

from gpud.device.interface import ExpertTable, Linear
from gpud.errors import GpudError
from gpud.formats.floats import Floats
from gpud.formats.format import DTYPES
from gpud.formats.fp8 import WHOLE, Fp8
from gpud.formats.matrix import Matrix, Stack
from gpud.formats.mlp import Clamp, MlpLayout
from tests.device.test_kernels import BF16, check
from tests.support.matrices import PANELS, mlp_layout, random_memory

pytestmark = pytest.mark.parametrize("device", ["cuda"], indirect=True)
FOUR, SIX, EIGHT, POWERS, ROWS = (
    PANELS[name] for name in ("4 bits, minima", "6 bits", "8 bits", "4 bits, powers", "4 bits, rows")
)
FP8 = {"per tensor": Fp8("F32", WHOLE, WHOLE), "32 x 32": Fp8("BF16", 32, 32), "MXFP8": Fp8("F8_E8M0", 1, 32)}


def slow(*values, id=None):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


every_format = pytest.mark.parametrize(
    "form", [pytest.param(form, id=name) if form is FOUR else slow(form, id=name) for name, form in PANELS.items()]
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def random_linear(device, rng, *matrices):
    stack, memory = Stack(matrices), random_memory(rng, matrices)
    return Linear(stack, device.upload(memory)), stack.dequantise(memory).astype(float)


def inputs(rng, *shape):
    return rng.standard_normal(shape).astype(BF16)


@every_format
def test_an_embedding_gives_the_references_weights(device, rng, form):
    table, weights = random_linear(device, rng, Matrix(form, 37, 1024 + form.block))
    rows = np.int32([36, 9, 19])
    found = device.download(device.embed(table, device.upload(rows), 2.0))
    assert np.allclose(found, 2 * weights[rows], rtol=1e-6, atol=1e-6 * np.abs(weights).max())


@every_format
def test_one_token_meets_weights_that_are_not_rounded(device, rng, form):
    linear, weights = random_linear(device, rng, Matrix(form, 21, 1024 + form.block))
    x = inputs(rng, 1, weights.shape[1])
    check(device, device.linear(device.upload(x), linear), x.astype(float) @ weights.T, limit=1e-4)


@every_format
@pytest.mark.parametrize("tokens", [32, 256])
def test_a_batch_meets_each_weight_as_near_as_bf16_allows(device, rng, form, tokens):
    """Each token is a single 1, so its results are a column of weights. The columns lie all over the depth."""
    depth = 256 + form.block
    linear, weights = random_linear(device, rng, Matrix(form, 21, depth))
    columns = (depth - 1 - 37 * np.arange(tokens)) % depth
    found = device.download(device.linear(device.upload(np.eye(depth, dtype=BF16)[columns]), linear))
    largest = np.abs(weights).reshape(21, -1, form.group).max(-1).repeat(form.group, 1)
    assert (np.abs(found.T - weights[:, columns]) <= largest[:, columns] / 64).all()


@pytest.mark.parametrize("tokens", [slow(1), slow(5), slow(130)])
def test_a_stack_of_mixed_formats(device, rng, tokens):
    parts = ((FOUR, 32), (FOUR, 21), (FOUR, 5), (Floats("BF16"), 3), (SIX, 17))
    linear, weights = random_linear(device, rng, *(Matrix(form, rows, 256) for form, rows in parts))
    x, bias = inputs(rng, tokens, 256), rng.standard_normal(len(weights), np.float32)
    found = device.linear(device.upload(x), linear._replace(bias=device.upload(bias)))
    check(device, found, x.astype(float) @ weights.T + bias, BF16)


@pytest.mark.parametrize("form", FP8.values(), ids=FP8)
@pytest.mark.parametrize(("tokens", "depth"), [(1, 160), slow(130, 256), slow(3, 77)])
def test_fp8_with_any_grid_of_scales(device, rng, form, tokens, depth):
    linear, weights = random_linear(device, rng, Matrix(form, 64, depth), Matrix(form, 37, depth))
    x = inputs(rng, tokens, depth)
    check(device, device.linear(device.upload(x), linear), x.astype(float) @ weights.T, BF16)


def fused(form, hidden, width, **more):
    return MlpLayout((Matrix(form, 2 * width, hidden),), Matrix(form, hidden, width), **more)


GPT_OSS = {"bias": "F32", "clamp": Clamp(1.5, 1.702)}
LAYOUTS = {
    "two formats": mlp_layout(64, 32, EIGHT, down=POWERS),
    "three formats": mlp_layout(256, 48, FOUR, SIX, ROWS),
    "a last panel that is not full": mlp_layout(96, 21, POWERS, down=Floats("BF16")),
    "among others": mlp_layout(80, 32, Floats("F16"), ROWS, FP8["MXFP8"]),
    "fused": fused(ROWS, 48, 80),
    "interleaved": fused(POWERS, 96, 32, interleaved=True, **GPT_OSS),
    "biases": MlpLayout((Matrix(POWERS, 32, 96),) * 2, Matrix(POWERS, 96, 32), **GPT_OSS),
    **{name: mlp_layout(160, 40, form) for name, form in FP8.items()},
}


@pytest.mark.parametrize("tokens", [1, 6, slow(70)])
@pytest.mark.parametrize(
    "layout",
    [pytest.param(one, id=name) if name == "two formats" else slow(one, id=name) for name, one in LAYOUTS.items()],
)
def test_experts(device, rng, layout, tokens):
    places, memories = layout.places, []
    for _ in range(2):
        biases = rng.standard_normal((places.end - places.gate_up_bias) // 4, np.float32)
        memories.append(np.concatenate([random_memory(rng, layout.matrices), biases.view(np.uint8)]))
    x, ids = inputs(rng, tokens, layout.hidden), np.int32([rng.permutation(2) for _ in range(tokens)])
    weights, expected = rng.random((tokens, 2), np.float32), np.zeros(x.shape)
    for n, memory in enumerate(memories):
        both = x.astype(float) @ np.vstack([placed.dequantise(memory) for placed in places.gate_up]).T
        biases = (
            memory[places.gate_up_bias :].view(DTYPES["F32"]) if layout.bias else np.zeros(both.shape[1] + x.shape[1])
        )
        both += biases[: 2 * layout.width]
        gate, up = (both[:, ::2], both[:, 1::2]) if layout.interleaved else np.split(both, 2, axis=1)
        if clamp := layout.clamp:
            gate, up = np.minimum(gate, clamp.limit), np.clip(up, -clamp.limit, clamp.limit) + 1
        inner = gate / (1 + np.exp(-gate * (clamp.alpha if clamp else 1))) * up
        expected += weights[ids == n][:, None] * (inner @ places.down.dequantise(memory).T + biases[2 * layout.width :])
    held = [device.upload(memory) for memory in memories]
    table = ExpertTable(device.upload(np.array([device.address(array) for array in held])), layout)
    check(device, device.experts(*map(device.upload, (x, ids, weights)), table), expected, limit=2e-2)


def test_fused_experts_whose_up_starts_within_eight_rows_are_refused(device):
    layout = MlpLayout((Matrix(EIGHT, 42, 32),), Matrix(Floats("BF16"), 32, 21))
    x, ids, weights = map(device.upload, (np.ones((1, 32), BF16), np.int32([[0]]), np.float32([[1]])))
    with pytest.raises(GpudError, match="fused 8 bits experts 21 wide"):
        device.experts(x, ids, weights, ExpertTable(device.upload(np.zeros(1, np.int64)), layout))
