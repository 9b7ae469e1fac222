"""A lane, over a driver that copies as late as it may: when it is waited for."""

import ctypes

import numpy as np
import pytest

from gpud.checkpoint.shards import Span
from gpud.device.cuda.staging import PIECE_BYTES, Lane
from gpud.errors import BadCheckpoint


class Rig:
    def __init__(self, status=0):
        self.queued, self.done, self.marks, self.status = [], 0, {}, status
        self.pieces = np.zeros((2, PIECE_BYTES), np.uint8)
        functions = (self.wait_for_event, self.memcpy, self.mark, self.wait_for_stream)
        self.callbacks = [
            ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * (function.__code__.co_argcount - 1))(function)
            for function in functions
        ]
        addresses = [ctypes.cast(callback, ctypes.c_void_p).value for callback in self.callbacks]
        self.lane = Lane(self.pieces[0].ctypes.data, 1, self.pieces[1].ctypes.data, 2, 3, *addresses)

    def memcpy(self, target, source, size, stream):
        self.queued.append((target, source, size))
        return self.status

    def mark(self, event, stream):
        self.marks[event] = len(self.queued)
        return 0

    def wait_for_event(self, event):
        while self.done < self.marks.get(event, 0):
            ctypes.memmove(*self.queued[self.done])
            self.done += 1
        return 0

    def wait_for_stream(self, stream):
        return self.mark(0, stream) or self.wait_for_event(0)


@pytest.fixture
def files(tmp_path):
    contents = {str(tmp_path / name): np.random.default_rng(len(name)).bytes(5 * PIECE_BYTES) for name in ("a", "bé")}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    return contents


def test_spans_of_several_files_arrive_in_order(files):
    (a, b), rig = files, Rig()
    spans = [Span(b, 7, 3 * PIECE_BYTES + 5), Span(a, 0, 1), Span(a, 9, 0), Span(b, 1, PIECE_BYTES)]
    target = np.zeros(sum(span.size for span in spans), np.uint8)
    assert rig.lane.copy(spans, target.ctypes.data) == 0
    assert target.tobytes() == b"".join(files[span.file][span.offset :][: span.size] for span in spans)


@pytest.mark.parametrize(
    ("suffix", "error", "message"),
    [("", BadCheckpoint, f"ends at byte {5 * PIECE_BYTES}"), (".gone", FileNotFoundError, "a.gone")],
)
def test_a_read_that_fails_names_its_cause_and_leaves_no_copy_under_way(files, suffix, error, message):
    (a, b), rig, target = files, Rig(), np.zeros(6 * PIECE_BYTES, np.uint8)
    with pytest.raises(error, match=message):
        rig.lane.copy(
            [Span(b, 0, 9), Span(a + suffix, PIECE_BYTES + 1, 5 * PIECE_BYTES), Span(b, 0, 9)], target.ctypes.data
        )
    assert rig.done == len(rig.queued) > 0


def test_the_drivers_first_error_ends_the_copy(files):
    rig, target = Rig(status=700), np.zeros(10 * PIECE_BYTES, np.uint8)
    assert rig.lane.copy([Span(file, 0, 5 * PIECE_BYTES) for file in files], target.ctypes.data) == 700
    assert len(rig.queued) == 1
