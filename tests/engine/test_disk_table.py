"""The n-gram table: which rows a token has, and how they are read."""

import os

import gguf
import numpy as np
import pytest

from gpud.device.batch import Run
from gpud.device.interface import Phase
from gpud.engine.model.disk_table import DiskTable
from gpud.errors import BadCheckpoint
from gpud.formats.weight import Span
from gpud.layers.ngram import NgramHash

ROWS = np.arange(30, dtype=np.float16).reshape(10, 3)


@pytest.fixture
def table(tmp_path):
    """Three shards in two files, out of order."""
    (tmp_path / "a").write_bytes(b"x" + ROWS[7:].tobytes() + ROWS[:2].tobytes())
    (tmp_path / "b").write_bytes(ROWS[2:7].tobytes())
    made = DiskTable("F16", 0.5)
    for file, offset, rows in (("a", 19, 2), ("b", 0, 5), ("a", 1, 3)):
        made.append(Span(str(tmp_path / file), offset, 6 * rows), rows)
    return made


def test_rows_come_from_their_shards_even_once_a_file_is_evicted(table, tmp_path):
    (tmp_path / "a").unlink()
    rows = np.array([9, 0, 2, 1, 7, 6, 9])
    assert np.array_equal(table.read(rows), ROWS[rows] / 2)


def test_rows_of_a_gguf_type_are_decoded(tmp_path):
    blocks = np.random.default_rng(0).integers(256, size=(7, 5, 18), dtype=np.uint8)
    blocks[..., 1] = 0x30  # the high byte of each block's scale
    (tmp_path / "a").write_bytes(blocks.tobytes())
    table, rows = DiskTable("IQ4_NL", 1.0), np.array([6, 0, 3])
    table.append(Span(str(tmp_path / "a"), 0, blocks.size), 7)
    wanted = gguf.dequantize(blocks.reshape(7, -1), gguf.GGMLQuantizationType.IQ4_NL)
    np.testing.assert_allclose(table.read(rows), wanted[rows], rtol=1e-6)


def test_a_file_that_is_written_to_is_not_trusted(table, tmp_path):
    os.truncate(tmp_path / "b", 6)
    with pytest.raises(BadCheckpoint, match="b changed on disk"):
        table.read(np.array([2]))


def test_an_ngram_reaches_into_earlier_steps_and_stops_at_the_end_of_a_text():
    hashing, end = NgramHash((1, 16, 256), (4093, 4091), (0, 5000)), 15
    runs = [Run([1, 2], 0, None, Phase.PREFILL), Run([3, end, 4, 5], 9, None, Phase.PREFILL, before=[8, 7, 6])]
    pairs, triples = hashing.rows(runs, end).T
    assert pairs.tolist() == [0xF1, 0x12, 0x63, 0x3F, 0xF4, 0x45]
    assert (triples - 5000).tolist() == [0xFF1, 0xF12, 0x763, 0x63F, 0xFF4, 0xF45]
