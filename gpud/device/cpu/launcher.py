"""Runs the CPU's operations at once, or records them, so that a whole step can be replayed without Python."""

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

    def __init__(self) -> None:
        self._free: defaultdict[int, list[np.ndarray]] = defaultdict(list)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        free = self._free[size := math.prod(shape) * dtype.itemsize]
        memory = free.pop() if free else np.empty(size, np.uint8)
        array = np.frombuffer(memory.data, dtype)  # which every view of it refers to
        weakref.finalize(array, self._give_back, memory)
        return array.reshape(shape)

    def _give_back(self, memory: np.ndarray) -> None:
        self._free[memory.size].append(memory)


class _Recording:
    """Operations in order, with the memory that they use."""

    def __init__(self) -> None:
        self.operations: list[_Operation] = []
        self.scratch = _Scratch()
        self._arguments: list[np.ndarray] = []

    def add(self, task: int, arguments: bytes, pieces: int, products: int) -> None:
        self._arguments.append(np.frombuffer(bytearray(arguments), np.uint8))
        self.operations.append(_Operation(task, start_of(self._arguments[-1]), pieces, products))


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

    def record(self, work: Callable[[], np.ndarray]) -> Callable[[], np.ndarray]:
        self._thread.recording = recording = _Recording()
        try:
            result = work()
        finally:
            self._thread.recording = None
        operations = np.array(recording.operations)

        def replay() -> np.ndarray:
            _replay(self._pool.address, start_of(operations), len(recording.operations))
            return result.copy()

        return replay
