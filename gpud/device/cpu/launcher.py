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


class _Recording:
    """Operations in order, with the memory that they use."""

    def __init__(self) -> None:
        self.operations: list[_Operation] = []
        self.memory: list[np.ndarray] = []
        self._free: defaultdict[int, list[np.ndarray]] = defaultdict(list)

    def add(self, task: int, arguments: bytes, pieces: int, products: int) -> None:
        self.memory.append(np.frombuffer(bytearray(arguments), np.uint8))
        self.operations.append(_Operation(task, start_of(self.memory[-1]), pieces, products))

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Once the caller lets go of an array, no later operation can read it, so its memory is used again."""
        free = self._free[math.prod(shape) * dtype.itemsize]
        if not free:
            self.memory.append(np.empty(math.prod(shape) * dtype.itemsize, np.uint8))
            free.append(self.memory[-1])
        memory = free.pop()
        array = np.ndarray(shape, dtype, memory)
        weakref.finalize(array, free.append, memory)
        return array


class _ThisThread(threading.local):
    recording: _Recording | None = None


class Launcher:
    def __init__(self, pool: ThreadPool) -> None:
        self._pool, self._thread = pool, _ThisThread()

    def empty(self, dtype: np.dtype, *shape: int) -> np.ndarray:
        """For an operation's result. Keep the array itself while it is needed, and not just a view of it."""
        recording = self._thread.recording
        return recording.empty(shape, dtype) if recording else np.empty(shape, dtype)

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
