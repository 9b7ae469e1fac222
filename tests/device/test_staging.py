"""Lanes, over a driver that copies as late as it may: when it is waited for."""

import ctypes
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpud.device.cuda.staging import FUNCTIONS, PIECE_BYTES, Lane, Lanes
from gpud.errors import BadCheckpoint
from gpud.formats.weight import Span


class Rig:
    """It has two lanes. Each event is the address of its piece."""

    def __init__(self, allocating=0, copying=0):
        self.queued, self.memory, self.copies = defaultdict(list), {}, 0
        self.allocating, self.copying = allocating, copying
        self.pieces = np.zeros((2, 2, PIECE_BYTES), np.uint8)
        functions = (self.allocate, self.wait_for_event, self.memcpy, self.record, self.wait_for_stream)
        self.callbacks = {
            name: ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * (function.__code__.co_argcount - 1))(function)
            for name, function in zip(FUNCTIONS, functions, strict=True)
        }
        lanes = [Lane(*[a.ctypes.data] * 2, *[b.ctypes.data] * 2, n) for n, (a, b) in enumerate(self.pieces)]
        self.lanes = Lanes(lanes, 2, lambda name: ctypes.cast(self.callbacks[name], ctypes.c_void_p).value)

    def allocate(self, result, size, stream):
        if not self.allocating:
            memory = np.zeros(size, np.uint8)
            self.memory[memory.ctypes.data] = memory
            ctypes.c_int64.from_address(result).value = memory.ctypes.data
        return self.allocating

    def memcpy(self, target, source, size, stream):
        self.queued[source].append((target, source, size))
        self.copies += 1
        return self.copying

    def record(self, event, stream):
        return 0

    def wait_for_event(self, event):
        for copy in self.queued.pop(event, ()):
            ctypes.memmove(*copy)
        return 0

    def wait_for_stream(self, stream):
        return sum(self.wait_for_event(piece.ctypes.data) for lane in self.pieces[stream:][:1] for piece in lane)


@pytest.fixture
def files(tmp_path):
    contents = {str(tmp_path / name): np.random.default_rng(len(name)).bytes(4 * PIECE_BYTES) for name in ("a", "bé")}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    return contents


def test_spans_of_several_files_arrive_in_order_with_more_threads_than_lanes(files):
    (a, b), rig = files, Rig()
    weights = [[Span(b, n, 2 * PIECE_BYTES + 5), Span(a, n, 1), Span(a, 9, 0), Span(b, 1, 99)] for n in range(6)]
    weights[3] = weights[3][1:2]
    with ThreadPoolExecutor(6) as pool:
        groups = pool.map(rig.lanes.copy, (weights[:1], weights[1:2], weights[2:5], weights[5:]))
        arrivals = [arrival for group in groups for arrival in group]
    for spans, arrival in zip(weights, arrivals, strict=True):
        arrival.check_reads(spans)
        assert arrival.status == 0
        assert rig.memory[arrival.address].tobytes() == b"".join(files[s.file][s.offset :][: s.size] for s in spans)


@pytest.mark.parametrize(
    ("suffix", "error", "message"),
    [("", BadCheckpoint, f"ends at byte {4 * PIECE_BYTES}"), (".gone", FileNotFoundError, "a.gone")],
)
def test_a_read_that_fails_names_its_cause_and_frees_its_lane(files, suffix, error, message):
    (a, b), rig = files, Rig()
    spans = [Span(b, 0, 9), Span(a + suffix, 3 * PIECE_BYTES - 1, 2 * PIECE_BYTES), Span(b, 0, 9)]
    for _ in range(3):
        sound, failed = rig.lanes.copy([spans[:1], spans, spans[:1]])
        assert not sound.left
        with pytest.raises(error, match=message):
            failed.check_reads(spans)
    assert rig.copies and not rig.queued


@pytest.mark.parametrize(("allocating", "copying"), [(2, 0), (0, 700)])
def test_the_drivers_first_error_ends_the_copy(files, allocating, copying):
    rig = Rig(allocating, copying)
    (arrival,) = rig.lanes.copy([[Span(file, 0, 4 * PIECE_BYTES) for file in files]] * 2)
    assert (arrival.status, bool(arrival.address), rig.copies) == (allocating + copying, not allocating, not allocating)
