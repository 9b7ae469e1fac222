"""From files to a GPU, through pinned memory.

Waiting for a lane, allocating and copying are one native call, so that no lane waits for the interpreter lock.
"""

import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpud.device.cpu.native import address_of, keep_alive, long_kernel
from gpud.formats.weight import Span

PIECE_BYTES = 4 * 2**20
FUNCTIONS = ("cuMemAllocAsync", "cuEventSynchronize", "cuMemcpyHtoDAsync_v2", "cuEventRecord", "cuStreamSynchronize")
_READING = os.O_RDONLY | os.O_CLOEXEC

_int, _long = types.int32, types.int64
_open, _close = types.ExternalFunction("open", _int(_long, _int)), types.ExternalFunction("close", _int(_int))
_read, _write = (types.ExternalFunction(name, _long(_int, _long, _long)) for name in ("read", "write"))
_read_at = types.ExternalFunction("pread", _long(_int, _long, _long, _long))


class Lane(NamedTuple):
    """Addresses of two pinned pieces, their events, and a stream. One piece is read while the other crosses."""

    first: int
    first_sent: int
    second: int
    second_sent: int
    stream: int


class Arrival(NamedTuple):
    address: int
    """Of new memory, which the caller must free; 0 if there is none."""
    status: int
    """The driver's."""
    left: int
    """The bytes that did not arrive."""

    def check_reads(self, spans: Sequence[Span]) -> None:
        """Python's own read of the piece that failed finds the cause."""
        left = self.left
        for span in reversed(spans):
            if 0 < left <= span.size:
                Span(span.file, span.offset + span.size - left, min(left, PIECE_BYTES)).read()
                raise OSError(f"reading {span.file} failed, but only once")
            left -= span.size


class Lanes:
    def __init__(self, lanes: Sequence[Lane], allocating: int, address: Callable[[str], int]) -> None:
        """`allocating` is a stream with no other work. `address` finds each of the driver's FUNCTIONS."""
        self._lanes, self._driver = np.array(lanes, np.int64), (allocating, *map(address, FUNCTIONS))
        self._idle = os.pipe()  # with the number of each idle lane: a queue that native code can wait on
        os.write(self._idle[1], bytes(range(len(lanes))))
        for end in self._idle:
            weakref.finalize(self, os.close, end).atexit = False

    def copy(self, weights: Sequence[Sequence[Span]]) -> list[Arrival]:
        """One for each weight, up to the first that fails."""
        spans = [span for weight in weights for span in weight]
        paths = np.array([os.fsencode(span.file) + b"\0" for span in spans]).view(np.uint8).reshape(len(spans), -1)
        ranges = np.array([(span.offset, span.size) for span in spans], np.int64)
        counts, arrivals = np.array(list(map(len, weights))), np.empty((len(weights), 3), np.int64)
        tried = _copy_all(self._driver, self._lanes, self._idle, paths, ranges, counts, arrivals)
        return list(map(Arrival._make, arrivals[:tried].tolist()))


@intrinsic
def _call(_: Any, function: Any, arguments: Any) -> Any:
    """The status of the driver's function at an address."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        signature = ir.FunctionType(ir.IntType(32), [ir.IntType(64)] * len(arguments))
        return builder.call(builder.inttoptr(args[0], signature.as_pointer()), cgutils.unpack_tuple(builder, args[1]))

    return types.int32(types.int64, types.UniTuple(types.int64, len(arguments))), emit


@long_kernel
def _copy_all(
    driver: tuple[int, ...],
    lanes: np.ndarray,
    idle: tuple[int, int],
    paths: np.ndarray,
    ranges: np.ndarray,
    counts: np.ndarray,
    arrivals: np.ndarray,
) -> int:
    """Each weight waits for a lane again, so that a few threads with much to do cannot keep the others out."""
    first = 0
    for n, count in enumerate(counts):
        address, status, left = _copy(driver, lanes, idle, paths[first : first + count], ranges[first : first + count])
        arrivals[n, 0], arrivals[n, 1], arrivals[n, 2] = address, status, left
        if status or left:
            return n + 1
        first += count
    return len(counts)


@long_kernel
def _copy(
    driver: tuple[int, ...], lanes: np.ndarray, idle: tuple[int, int], paths: np.ndarray, ranges: np.ndarray
) -> tuple[int, int, int]:
    allocating, allocate, event_synchronize, memcpy, event_record, stream_synchronize = driver
    lane, memory, left = np.zeros(1, np.uint8), np.zeros(1, np.int64), ranges[:, 1].sum()
    while _read(idle[0], address_of(lane), 1) != 1:
        pass  # a signal
    piece, sent, other, other_sent, stream = lanes[lane[0]]
    status = _call(allocate, (address_of(memory), left, allocating))
    if not status:
        status = _call(stream_synchronize, (allocating,))
    target = memory[0]
    for n, (offset, size) in enumerate(ranges):
        file = _open(address_of(paths[n]), _READING)
        while size and not status:
            status = _call(event_synchronize, (sent,))
            count = _read_at(file, piece, min(size, PIECE_BYTES), offset)
            if count <= 0:
                break
            if not status:
                status = _call(memcpy, (target, piece, count, stream))
            if not status:
                status = _call(event_record, (sent, stream))
            piece, sent, other, other_sent = other, other_sent, piece, sent
            target, offset, size, left = target + count, offset + count, size - count, left - count
        _close(file)
        if size:
            break
    arrival = _call(stream_synchronize, (stream,))
    _write(idle[1], address_of(lane), 1)
    keep_alive(lane, memory)
    return memory[0], status if status else arrival, left
