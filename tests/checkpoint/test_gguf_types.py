"""Each quantised type, from a file's bytes to a device, against the gguf package's dequantiser."""

import gguf
import numpy as np
import pytest

from gpud.checkpoint import packer
from gpud.checkpoint.gguf.types import BY_NUMBER, PANELS, TYPES
from gpud.checkpoint.readers.gguf import ToPanels
from gpud.device import open_device
from gpud.device.interface import CpuOptions, Linear
from gpud.formats.matrix import Matrix, Stack
from gpud.formats.weight import Span
from tests.support.gguf_files import random_blocks

ROWS, DEPTH = 120, 512


def repacked(tmp_path, kind, head_rows=0):
    data, values = random_blocks(np.random.default_rng(0), kind, (ROWS, DEPTH))
    (tmp_path / "tensor").write_bytes(b"odd" + data.tobytes())
    stack = Stack((Matrix(PANELS[kind], ROWS, DEPTH),))
    memory = np.full(stack.size, 0xAA, np.uint8)
    ToPanels(kind, DEPTH, head_rows).write([Span(str(tmp_path / "tensor"), 3, data.size)], memory)
    return Linear(stack, memory), values


@pytest.fixture(autouse=True)
def small_bands(monkeypatch):
    monkeypatch.setattr(packer, "BAND_WEIGHTS", 32 * DEPTH)


def test_the_table_of_types_is_the_librarys():
    known = {kind.value: (kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
    shared = known.keys() & BY_NUMBER.keys()
    assert {n: known[n] for n in shared} == {n: BY_NUMBER[n] for n in shared}
    assert PANELS.keys() <= {known[n][0] for n in shared}


@pytest.mark.parametrize("kind", PANELS)
def test_repacking_loses_nothing_and_adds_little(tmp_path, kind):
    linear, values = repacked(tmp_path, kind)
    np.testing.assert_array_equal(linear.stack.dequantise(linear.memory), values)
    assert len(np.unique(PANELS[kind].unpack(linear.memory, ROWS, DEPTH).codes)) == 2 ** PANELS[kind].bits
    growth = PANELS[kind].sizes(16, DEPTH)[0] / TYPES[kind].bytes_of(16 * DEPTH)
    assert growth <= {"IQ3_S": 1.26, "IQ3_XXS": 1.41}.get(kind, 1.04)


@pytest.mark.slow
@pytest.mark.parametrize("kind", PANELS)
def test_the_cpu_reads_every_weight_as_the_library_does(tmp_path, kind):
    (linear, values), cpu = repacked(tmp_path, kind), open_device("cpu", CpuOptions(2))
    tolerance = {"rtol": 1e-6, "atol": 1e-6 * np.abs(values).max()}
    assert np.allclose(cpu.embed(linear, np.arange(ROWS, dtype=np.int32), 1.0), values, **tolerance)
    assert np.allclose(cpu.linear(np.eye(DEPTH, dtype=np.float32), linear).T, values, **tolerance)


def test_paired_rows_go_back_to_their_halves(tmp_path):
    linear, values = repacked(tmp_path, "Q4_K", head_rows=24)
    heads = values.reshape(-1, 24, DEPTH)
    halves = np.concatenate([heads[:, ::2], heads[:, 1::2]], axis=1).reshape(ROWS, DEPTH)
    np.testing.assert_array_equal(linear.stack.dequantise(linear.memory), halves)
