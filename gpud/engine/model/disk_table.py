"""A table too large to load, of which a step needs a few rows. The kernel's page cache keeps the common ones."""

import os
import weakref
from typing import NamedTuple

import numpy as np
from numba import types

from gpud.checkpoint.gguf.blocks import unpack
from gpud.checkpoint.gguf.types import PANELS
from gpud.device.cpu.native import address_of, long_kernel
from gpud.errors import BadCheckpoint
from gpud.formats.format import STORED
from gpud.formats.weight import Span

_WILL_NEED = os.POSIX_FADV_WILLNEED
_advise = types.ExternalFunction("posix_fadvise", types.int32(types.int32, types.int64, types.int64, types.int32))
_pread = types.ExternalFunction("pread", types.int64(types.int32, types.int64, types.int64, types.int64))


class _OpenFile(NamedTuple):
    path: str
    descriptor: int
    stamp: tuple[int, int]


class DiskTable:
    """Its files are kept open, so it outlasts their being replaced, or evicted from a worker's cache."""

    def __init__(self, dtype: str, scale: float) -> None:
        self._dtype, self._scale, self._row_bytes = dtype, np.float32(scale), 0
        self._files: dict[int, _OpenFile] = {}
        """By descriptor."""
        self._shards = np.empty((0, 3), np.int64)
        """Each one's first row, its file's descriptor, and its offset there."""
        self.rows = 0

    def append(self, span: Span, rows: int) -> None:
        descriptor = next((file.descriptor for file in self._files.values() if file.path == span.file), None)
        if descriptor is None:
            descriptor = os.open(span.file, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
            self._files[descriptor] = _OpenFile(span.file, descriptor, _stamp(descriptor))
        self._shards = np.vstack([self._shards, (self.rows, descriptor, span.offset)])
        self.rows, self._row_bytes = self.rows + rows, span.size // rows

    def read(self, rows: np.ndarray) -> np.ndarray:
        """float32 [len(rows), depth]"""
        first_rows, descriptors, offsets = self._shards[np.searchsorted(self._shards[:, 0], rows, "right") - 1].T.copy()
        stored = np.empty((len(rows), self._row_bytes), np.uint8)
        done = _read_rows(descriptors, offsets + (rows - first_rows) * self._row_bytes, stored)
        for file in (self._files[descriptor] for descriptor in set(descriptors.tolist())):
            if _stamp(file.descriptor) != file.stamp:
                raise BadCheckpoint(f"{file.path} changed on disk while the model was reading a table in it")
        if done < len(rows):
            raise BadCheckpoint(f"row {rows[done]} of a table in {self._files[descriptors[done]].path} cannot be read")
        if self._dtype in PANELS:
            values = PANELS[self._dtype].decode(unpack(self._dtype, stored))
        else:
            values = stored.view(STORED[self._dtype]).astype(np.float32)
        values *= self._scale
        return values


def _stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


@long_kernel
def _read_rows(descriptors: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> int:
    """Returns how many were read. All are announced first, so that the disk fetches them side by side."""
    count, size = out.shape
    for n in range(count):
        _advise(descriptors[n], offsets[n], size, _WILL_NEED)
    for n in range(count):
        if _pread(descriptors[n], address_of(out) + n * size, size, offsets[n]) < size:
            return n
    return int(count)
