import numpy as np
import pytest

from gpud.device import open_device
from gpud.device.interface import CpuOptions, ExpertTable
from gpud.experts.channel import messages, widths
from gpud.experts.channel.messages import ExpertCall
from gpud.formats.floats import Floats
from gpud.formats.format import DTYPES
from tests.support.matrices import PANELS, mlp_layout

HIDDEN = 512


def sent_and_received(x, block):
    """What the worker computes on, and the bytes that it took."""
    width, block, arrays = widths.narrow(x, block)
    ids, weights = np.zeros((len(x), 1), np.int32), np.ones((len(x), 1), np.float32)
    call = ExpertCall(protocol=1, tokens=len(x), top_k=1, width=width, block=block)
    call, payload = messages.unpack(memoryview(b"".join(messages.pack(call, (*arrays, ids, weights)))), ExpertCall)
    return messages.call_arrays(call, payload, HIDDEN)[0], sum(array.nbytes for array in arrays)


def hard_inputs():
    random = np.random.default_rng(0)
    x = random.standard_normal((40, HIDDEN), np.float32) * np.float32(10) ** random.integers(-3, 3, (40, 1))
    x = x.astype(np.float32)
    x[0], x[1], x[2, ::7] = 0, x[1] * np.float32(1e-33), 1000
    x[3], x[3, ::16] = np.arange(HIDDEN) % 127 + 0.5, 127  # ties
    return x


@pytest.mark.parametrize(
    "title", ["4 bits, minima", *(pytest.param(title, marks=pytest.mark.slow) for title in ("4 bits, rows", "8 bits"))]
)
def test_the_cpu_gives_the_same_bits_for_inputs_that_travelled_as_int8(title):
    device, layout, x = open_device("cpu", CpuOptions(1)), mlp_layout(HIDDEN, 256, PANELS[title]), hard_inputs()
    memory = np.random.default_rng(1).integers(0, 48, layout.size, np.uint8)  # which are small and finite as factors
    table, ids = ExpertTable(np.array([device.address(memory)]), layout), np.zeros((len(x), 1), np.int32)
    received, size = sent_and_received(x, widths.rounding_block(layout))
    plain, narrowed = (device.experts(each, ids, np.ones(ids.shape, np.float32), table) for each in (x, received))
    assert np.isfinite(plain).all() and plain.any(1).sum() > 30 and plain.tobytes() == narrowed.tobytes()
    assert size <= x.nbytes * 5 / 16 and not np.array_equal(received, x)


@pytest.mark.parametrize("dtype", ["BF16", "F16"])
def test_a_gpus_inputs_travel_in_their_16_bits(dtype):
    x = hard_inputs().astype(DTYPES[dtype])
    received, size = sent_and_received(x, 0)
    assert size == x.nbytes and np.array_equal(received, x.astype(np.float32))


@pytest.mark.parametrize("odd", [np.nan, -np.inf])
def test_what_is_not_finite_travels_as_it_is(odd):
    x = hard_inputs()
    x[5, 5] = odd
    assert sent_and_received(x, 32)[0].tobytes() == x.tobytes()


def test_nothing_is_rounded_for_an_expert_that_reads_its_inputs_otherwise_too():
    small, large = PANELS["4 bits"], PANELS["6 bits"]
    layouts = [
        mlp_layout(HIDDEN, 256, *forms) for forms in ((small, large), (small, Floats("F32")), (large, large, small))
    ]
    assert list(map(widths.rounding_block, layouts)) == [0, 0, 256]
