"""Threads that share out the pieces of a job without the interpreter lock.

Numba's own pools wait at a barrier for every thread, so one core taken by HTTP or another daemon stalls each of a
token's hundred jobs. Here the caller works too, and waits only for pieces that a helper has really begun.
"""

import ctypes
import threading

import numpy as np
from numba import types

from gpud.device.cpu.native import call, exchange, fetch_add, kernel, long_kernel, peek, pointer

# Byte offsets into the board. Words that different threads write have a cache line each.
_UNCLAIMED, _FINISHED, _OWNED, _SLEEPERS, _JOB, _SEMAPHORE, _THREADS = range(0, 448, 64)
_SMALL_JOB = 200_000  # ten microseconds, about what it takes to wake a helper
_SPINS = 1000  # about half a millisecond: longer than the gaps inside a step

_yield_core = types.ExternalFunction("sched_yield", types.int32())
_sleep = types.ExternalFunction("sem_wait", types.int32(types.int64))
_wake = types.ExternalFunction("sem_post", types.int32(types.int64))


class ThreadPool:
    def __init__(self, threads: int) -> None:
        self._words = np.zeros(64, np.int64)
        self.board = self._words.ctypes.data + -self._words.ctypes.data % 64
        ctypes.CDLL(None).sem_init(ctypes.c_void_p(self.board + _SEMAPHORE), 0, 0)
        ctypes.c_int64.from_address(self.board + _THREADS).value = threads
        _help.compile((types.int64,))
        for n in range(1, threads):
            threading.Thread(target=self._help, name=f"cpu-{n}", daemon=True).start()

    def _help(self) -> None:
        _help(self.board)  # a method, so that each thread keeps the board alive


@kernel
def team_size(board: int) -> int:
    return int(peek(board + _THREADS))


@kernel
def _work(board: int) -> None:
    while peek(board + _UNCLAIMED) > 0:
        left = fetch_add(board + _UNCLAIMED, -1)
        if left > 0:
            # Read after the claim: the job cannot be replaced while one of its pieces is unfinished.
            job = pointer(board + _JOB, np.int64)
            call(job[0], (job[1], job[2] - left))
            fetch_add(board + _FINISHED, 1)


@long_kernel
def _help(board: int) -> None:
    while True:
        idle = 0
        while idle < _SPINS:
            if peek(board + _UNCLAIMED) > 0:
                _work(board)
                idle = 0
            else:
                _yield_core()
                idle += 1
        # A wake-up that is missed here costs one job its helper, and nothing more.
        fetch_add(board + _SLEEPERS, 1)
        _sleep(board + _SEMAPHORE)


@kernel
def share(board: int, task: int, arguments: int, pieces: int, products: int) -> None:
    """Run task(arguments, n) for each n below `pieces`, which have about so many `products` in all.

    The caller works alone on a small job, and while the team has another.
    """
    if products < _SMALL_JOB or exchange(board + _OWNED, 1):
        for piece in range(pieces):
            call(task, (arguments, piece))
        return
    job = pointer(board + _JOB, np.int64)
    job[0], job[1], job[2] = task, arguments, pieces
    exchange(board + _FINISHED, 0)
    exchange(board + _UNCLAIMED, pieces)
    for _ in range(exchange(board + _SLEEPERS, 0)):
        _wake(board + _SEMAPHORE)
    _work(board)
    while peek(board + _FINISHED) < pieces:
        _yield_core()
    exchange(board + _OWNED, 0)
