"""From files to a GPU, through pinned memory. A weight is one native call: under the interpreter lock, the threads
that it takes to fill PCIe would mostly wait for each other."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpud.checkpoint.shards import Span
from gpud.device.cpu.native import address_of, long_kernel

PIECE_BYTES = 2 * 2**20
ADVISE = 0
_READING = os.O_RDONLY | os.O_CLOEXEC

_open = types.ExternalFunction("open", types.int32(types.int64, types.int32))
_read = types.ExternalFunction("pread", types.int64(types.int32, types.int64, types.int64, types.int64))
_advise = types.ExternalFunction("posix_fadvise", types.int32(types.int32, types.int64, types.int64, types.int32))
_close = types.ExternalFunction("close", types.int32(types.int32))


class Lane(NamedTuple):
    """Two pinned pieces, each with an event, and a stream: one piece is read while the other crosses to the GPU.

    All are addresses. The last four are those of the CUDA driver's functions.
    """

    first: int
    first_sent: int
    second: int
    second_sent: int
    stream: int
    event_synchronize: int
    memcpy: int
    event_record: int
    stream_synchronize: int

    def copy(self, spans: Sequence[Span], address: int) -> int:
        """Returns the driver's status once the bytes have arrived."""
        paths = b"".join(os.fsencode(span.file) + b"\0" for span in spans)
        ranges = np.array([(span.offset, span.size) for span in spans], np.int64)
        status, left = _copy(tuple(self), np.frombuffer(paths, np.uint8), ranges, address, PIECE_BYTES, ADVISE)
        if left and not status:  # Python's own read finds the cause
            for span in reversed(spans):
                if left <= span.size:
                    Span(span.file, span.offset + span.size - left, min(left, PIECE_BYTES)).read()
                    raise OSError(f"reading {span.file} failed, but only once")
                left -= span.size
        return int(status)


@intrinsic
def _call(_: Any, function: Any, arguments: Any) -> Any:
    """The status of the driver's function at an address."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        signature = ir.FunctionType(ir.IntType(32), [ir.IntType(64)] * len(arguments))
        return builder.call(builder.inttoptr(args[0], signature.as_pointer()), cgutils.unpack_tuple(builder, args[1]))

    return types.int32(types.int64, types.UniTuple(types.int64, len(arguments))), emit


@long_kernel
def _copy(
    lane: tuple[int, ...], paths: np.ndarray, ranges: np.ndarray, address: int, most: int, advise: int
) -> tuple[int, int]:
    """The driver's status, and how many bytes are left because of it or of a read that failed."""
    piece, sent, other, other_sent, stream, event_synchronize, memcpy, event_record, stream_synchronize = lane
    status, left, path = 0, ranges[:, 1].sum(), 0
    for offset, size in ranges:
        file = _open(address_of(paths) + path, _READING)
        path += paths[path:].argmin() + 1
        if advise:
            _advise(file, offset, size, 3)
        while size and not status:
            status = _call(event_synchronize, (sent,))
            count = _read(file, piece, min(size, most), offset)
            if count <= 0:
                break
            if not status:
                status = _call(memcpy, (address, piece, count, stream))
            if not status:
                status = _call(event_record, (sent, stream))
            piece, sent, other, other_sent = other, other_sent, piece, sent
            address, offset, size, left = address + count, offset + count, size - count, left - count
        _close(file)
        if size:
            break
    arrival = _call(stream_synchronize, (stream,))
    return status if status else arrival, left
