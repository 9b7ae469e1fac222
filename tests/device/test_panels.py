"""Integer products, against the format's plain reference."""

import numpy as np
import pytest

from gpud.device import open_device
from gpud.device.interface import CpuOptions, ExpertTable, Linear
from gpud.formats.floats import Floats
from gpud.formats.matrix import Matrix, Stack
from tests.device.test_kernels import check
from tests.support.matrices import PANELS, mlp_layout, random_memory, random_numbers

COMMON = ("4 bits, minima", "6 bits", "8 bits")
every_format = pytest.mark.parametrize(
    "form",
    [pytest.param(form, id=name, marks=[] if name in COMMON else pytest.mark.slow) for name, form in PANELS.items()],
)


@pytest.fixture
def cpu():
    return open_device("cpu", CpuOptions(2))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def rounded(x, form):
    """As the CPU rounds a product's inputs."""
    if isinstance(form, Floats):
        return x.astype(float)
    blocks = x.astype(np.float32).reshape(len(x), -1, form.block)
    peaks = np.maximum(np.abs(blocks).max(-1, keepdims=True), 1e-30)
    return (np.rint(blocks * (127 / peaks)) * (peaks.astype(float) / 127)).reshape(x.shape)


def random_linear(device, rng, *matrices):
    stack, memory = Stack(matrices), random_memory(rng, matrices)
    return Linear(stack, device.upload(memory)), stack.dequantise(memory).astype(float)


@pytest.mark.parametrize("form", PANELS.values(), ids=PANELS)
def test_packing_loses_nothing(rng, form):
    numbers = random_numbers(rng, form, 37, 512)
    packed = form.pack(numbers)
    assert packed.size == form.sizes(37, 512)[0]
    for given, found in zip(numbers, form.unpack(packed, 37, 512), strict=True):
        assert found is None if given is None else np.array_equal(given, found)


@every_format
def test_every_weight_is_read_as_the_reference_reads_it(cpu, rng, form):
    linear, weights = random_linear(cpu, rng, Matrix(form, 37, 512))
    tolerance = {"rtol": 1e-6, "atol": 1e-6 * np.abs(weights).max()}
    assert np.allclose(cpu.embed(linear, np.arange(37, dtype=np.int32), 1.0), weights, **tolerance)
    assert np.allclose(cpu.linear(np.eye(512, dtype=np.float32), linear).T, weights, **tolerance)


@every_format
@pytest.mark.parametrize(("tokens", "rows", "depth"), [(1, 1, 256), (5, 83, 768), (400, 1100, 1024)])
def test_products_do_not_depend_on_the_batch(cpu, rng, form, tokens, rows, depth):
    linear, weights = random_linear(cpu, rng, Matrix(form, rows, depth))
    x = rng.standard_normal((tokens, depth), np.float32)
    together = cpu.linear(x, linear)
    check(cpu, together, rounded(x, form) @ weights.T, limit=1e-4)
    for count in range(1, 8):
        assert np.array_equal(cpu.linear(x[-count:], linear), together[-count:])


@every_format
def test_the_largest_codes_and_inputs_overflow_nothing(cpu, rng, form):
    numbers = random_numbers(rng, form, 16, 256)
    numbers.codes[:8], numbers.codes[8:] = 0, 2**form.bits - 1
    linear, x = Linear(Stack((Matrix(form, 16, 256),)), form.pack(numbers)), np.float32([[1] * 256, [-1] * 256])
    check(cpu, cpu.linear(x, linear), x.astype(float) @ form.decode(numbers).T)


def test_zeros_give_zeros_and_a_nan_spoils_its_own_row(cpu, rng):
    linear, _ = random_linear(cpu, rng, Matrix(PANELS["8 bits"], 20, 64))
    x = np.zeros((2, 64), np.float32)
    x[1, 40] = np.nan
    zeros, spoilt = cpu.linear(x, linear)
    assert not zeros.any() and np.isnan(spoilt).all()


@pytest.mark.parametrize("tokens", [1, 50])
def test_a_stack_of_mixed_formats(cpu, rng, tokens):
    four, six, _ = (PANELS[name] for name in COMMON)
    matrices = [Matrix(*both, 512) for both in ((four, 48), (four, 21), (four, 5), (Floats("BF16"), 3), (six, 700))]
    linear, weights = random_linear(cpu, rng, *matrices)
    x, bias = rng.standard_normal((tokens, 512), np.float32), rng.standard_normal(777, np.float32)
    each = np.split(weights, np.cumsum([matrix.rows for matrix in matrices[:-1]]))
    expected = np.hstack([rounded(x, matrix.format) @ own.T for matrix, own in zip(matrices, each, strict=True)])
    check(cpu, cpu.linear(x, linear._replace(bias=bias)), expected + bias, limit=1e-4)


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize(("formats", "width"), [((0, 0, 1), 768), ((1, 2, 2), 96)])
def test_experts_of_mixed_formats(cpu, rng, formats, width, tokens):
    layout = mlp_layout(512, width, *(PANELS[COMMON[n]] for n in formats))
    memories = [random_memory(rng, layout.matrices) for _ in range(3)]
    x, ids = rng.standard_normal((tokens, 512), np.float32), rng.integers(3, size=(tokens, 2), dtype=np.int32)
    weights, expected = rng.random((tokens, 2), np.float32), np.zeros((tokens, 512))

    def times(inputs, placed, memory):
        return rounded(inputs, placed.matrix.format) @ placed.dequantise(memory).T

    for n, memory in enumerate(memories):
        gate, up = (times(x, placed, memory) for placed in layout.places.gate_up)
        shares = (weights * (ids == n)).sum(1)[:, None]
        expected += shares * times(gate / (1 + np.exp(-gate)) * up, layout.places.down, memory)
    table = ExpertTable(np.array([cpu.address(memory) for memory in memories]), layout)
    together = cpu.experts(x, ids, weights, table)
    check(cpu, together, expected, limit=3e-3)  # an activation may round the other way
    assert np.array_equal(cpu.experts(x[-1:], ids[-1:], weights[-1:], table), together[-1:])
