"""Runs the CPU's operations at once, or records them, so that a step can be replayed without Python."""

import ctypes
import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpud.device.cpu.native import pack, read, routine, start_of
from gpud.device.cpu.thread_pool import ThreadPool, share
from gpud.device.interface import ExpertTable
from gpud.device.recording import Pairs, Replay, Result

_SHORT_PRODUCTS = 200_000
"""A smaller operation keeps the interpreter lock, which costs less than winning it back."""
_LARGE_NUMBERS = 2**17
"""malloc may give a larger array back to the kernel, which would clear it again for each layer."""
_WORD = ctypes.c_int64


class _Operation(NamedTuple):
    task: int
    arguments: int
    pieces: int
    products: int


@routine
def _run_one(pool: int, task: int, arguments: int, pieces: int, products: int) -> None:
    share(pool, task, arguments, pieces, products)


@routine
def _run_all(pool: int, operations: int, count: int) -> None:
    for n in range(count):
        operation = read(operations, _Operation, n)
        share(pool, operation.task, operation.arguments, operation.pieces, operation.products)


_ONE = (None, _WORD, _WORD, ctypes.c_char_p, _WORD, _WORD)
_run_short, _run_long = ctypes.PYFUNCTYPE(*_ONE)(_run_one.address), ctypes.CFUNCTYPE(*_ONE)(_run_one.address)
_replay = ctypes.CFUNCTYPE(None, _WORD, _WORD, _WORD)(_run_all.address)


class _Scratch:
    """Memory for results. Once an array and its views are let go, no later operation reads it, so it is used again."""

    def __init__(self, rounded: bool = False) -> None:
        """`rounded` sizes are few, so that steps of many shapes share the memory."""
        self._rounded = rounded
        self._free: defaultdict[int, list[np.ndarray]] = defaultdict(list)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        count = math.prod(shape)
        size = 1 << (count * dtype.itemsize - 1).bit_length() if self._rounded else count * dtype.itemsize
        free = self._free[size]
        memory = free.pop() if free else np.empty(size, np.uint8)
        array = np.frombuffer(memory.data, dtype, count)  # which every view of it refers to
        weakref.finalize(array, self._give_back, memory)
        return array.reshape(shape)

    def _give_back(self, memory: np.ndarray) -> None:
        self._free[memory.size].append(memory)


class _Recording:
    """Operations in order, with the memory that they use."""

    def __init__(self, scratch: _Scratch) -> None:
        self.scratch = scratch
        self._operations: list[_Operation] = []
        """Until it is finished, their arguments are offsets."""
        self._arguments = bytearray()
        self._starts = [0]
        """Of the segments."""

    def add(self, task: int, arguments: bytes, pieces: int, products: int) -> None:
        self._operations.append(_Operation(task, len(self._arguments), pieces, products))
        self._arguments += arguments

    def cut(self) -> None:
        self._starts.append(len(self._operations))

    def finish(self, pool: int) -> Replay:
        self.cut()
        base = start_of(np.frombuffer(self._arguments, np.uint8))
        table = np.array([(task, base + offset, *sizes) for task, offset, *sizes in self._operations], np.int64)
        self._operations, address, row_bytes = [], start_of(table), 8 * len(_Operation._fields)
        self._table = table

        def replay(first: int, stop: int) -> None:
            start = self._starts[first]
            _replay(pool, address + start * row_bytes, self._starts[stop] - start)

        return replay


class _ThisThread(threading.local):
    recording: _Recording | None = None
    scratch: weakref.ref[_Scratch] | None = None
    """It lasts while any of its arrays does, which is for one step."""


class Launcher:
    def __init__(self, pool: ThreadPool) -> None:
        self._pool, self._thread = pool, _ThisThread()

    def empty(self, dtype: np.dtype, *shape: int) -> np.ndarray:
        """For an operation's result."""
        thread = self._thread
        if thread.recording:
            return thread.recording.scratch.empty(shape, dtype)
        if math.prod(shape) < _LARGE_NUMBERS:
            return np.empty(shape, dtype)
        scratch = (thread.scratch and thread.scratch()) or _Scratch()
        thread.scratch = weakref.ref(scratch)
        return scratch.empty(shape, dtype)

    def run(self, task: Any, arguments: tuple[Any, ...], pieces: int, products: int) -> None:
        """The routine task(arguments, n) for each n below `pieces`. `products` tell how long that takes."""
        if recording := self._thread.recording:
            recording.add(task.address, pack(arguments), pieces, products)
        else:
            run = _run_short if products < _SHORT_PRODUCTS else _run_long
            run(self._pool.address, task.address, pack(arguments), pieces, products)

    def record(self, recording: _Recording, work: Callable[[], Result]) -> tuple[Result, Replay]:
        self._thread.recording = recording
        try:
            return work(), recording.finish(self._pool.address)
        finally:
            self._thread.recording = None

    def cut(self) -> None:
        assert self._thread.recording
        self._thread.recording.cut()


class CpuRecorder:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._scratch = launcher, _Scratch(rounded=True)

    def record(self, work: Callable[[], Result]) -> tuple[Result, Replay]:
        return self._launcher.record(_Recording(self._scratch), work)

    def cut(self) -> None:
        self._launcher.cut()

    def borrow(self, array: np.ndarray) -> np.ndarray:
        memory = (ctypes.c_char * array.nbytes).from_address(start_of(array))
        memory.scratch = self._scratch  # type: ignore[attr-defined]
        return np.frombuffer(memoryview(memory), array.dtype).reshape(array.shape)


class CpuHandover:
    """The host reads and adds to the recording's own arrays."""

    def send(self, x: np.ndarray, ids: np.ndarray, weights: np.ndarray, table: ExpertTable) -> Pairs:
        return Pairs(x, ids, weights)

    def receive(self, total: np.ndarray, ids: np.ndarray, table: ExpertTable) -> Callable[[np.ndarray], None]:
        def add(sums: np.ndarray) -> None:
            total[: len(sums)] += sums

        return add
