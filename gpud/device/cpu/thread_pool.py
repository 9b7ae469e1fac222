"""Threads that share out the pieces of jobs without the interpreter lock.

Numba's own pools wait at a barrier for every thread, so one core taken by HTTP or another daemon stalls each of a
token's hundred jobs. Here the caller works too, and waits only for pieces that a helper has really begun. Several
callers can each have a job open, and helpers take pieces from them in turn.
"""

import ctypes
import threading

import numpy as np
from numba import types

from gpud.device.cpu.native import call, exchange, fetch_add, kernel, long_kernel, peek, pointer

# Byte offsets into the pool's state, and into a slot. Words that different threads write have a cache line each.
_SLEEPERS, _SEMAPHORE, _THREADS, _FIRST_SLOT = range(0, 256, 64)
_UNCLAIMED, _FINISHED, _TAKEN, _JOB, _SLOT_BYTES = range(0, 320, 64)
_SLOTS = 4
_STATE_BYTES = _FIRST_SLOT + _SLOTS * _SLOT_BYTES
_SMALL_JOB = 100_000  # a few microseconds, about what it takes to hand a piece to a helper
_SPINS = 1000  # about half a millisecond: longer than the gaps inside a step

_yield_core = types.ExternalFunction("sched_yield", types.int32())
_sleep = types.ExternalFunction("sem_wait", types.int32(types.int64))
_wake = types.ExternalFunction("sem_post", types.int32(types.int64))


class ThreadPool:
    """The helpers, and the memory through which they are given work. Kernels know the pool by `address`."""

    def __init__(self, threads: int) -> None:
        self._state = np.zeros(_STATE_BYTES + 64, np.uint8)
        self.address = self._state.ctypes.data + -self._state.ctypes.data % 64
        ctypes.CDLL(None).sem_init(ctypes.c_void_p(self.address + _SEMAPHORE), 0, 0)
        ctypes.c_int64.from_address(self.address + _THREADS).value = threads
        _help.compile((types.int64,))
        for n in range(1, threads):
            threading.Thread(target=self._help, name=f"cpu-{n}", daemon=True).start()

    def _help(self) -> None:
        _help(self.address)  # a method, so that each thread keeps the state alive


@kernel
def thread_count(pool: int) -> int:
    return int(peek(pool + _THREADS))


@kernel
def _run_a_piece(slot: int) -> bool:
    """Returns whether the slot's job had one left."""
    if peek(slot + _UNCLAIMED) <= 0:
        return False
    left = fetch_add(slot + _UNCLAIMED, -1)
    if left <= 0:
        return False
    # Read after the claim: the job cannot be replaced while one of its pieces is unfinished.
    job = pointer(slot + _JOB, np.int64)
    call(job[0], (job[1], job[2] - left))
    fetch_add(slot + _FINISHED, 1)
    return True


@long_kernel
def _help(pool: int) -> None:
    while True:
        idle = 0
        while idle < _SPINS:
            idle += 1
            for slot in range(pool + _FIRST_SLOT, pool + _STATE_BYTES, _SLOT_BYTES):
                if _run_a_piece(slot):
                    idle = 0
            if idle:
                _yield_core()
        # A wake-up that is missed here costs one job its helper, and nothing more.
        fetch_add(pool + _SLEEPERS, 1)
        _sleep(pool + _SEMAPHORE)


@kernel
def _take_slot(pool: int) -> int:
    """Returns 0 if all are in use."""
    for slot in range(pool + _FIRST_SLOT, pool + _STATE_BYTES, _SLOT_BYTES):
        if not exchange(slot + _TAKEN, 1):
            return slot
    return 0


@kernel
def share(pool: int, task: int, arguments: int, pieces: int, products: int) -> None:
    """Run the routine task(arguments, n) for each n below `pieces`, which have about so many `products` in all."""
    slot = 0
    while pieces:
        if pieces > 1 and products >= _SMALL_JOB:
            slot = _take_slot(pool)
        if slot:
            break
        pieces -= 1
        call(task, (arguments, pieces))
    if not slot:
        return
    job = pointer(slot + _JOB, np.int64)
    job[0], job[1], job[2] = task, arguments, pieces
    exchange(slot + _FINISHED, 0)
    exchange(slot + _UNCLAIMED, pieces)
    if peek(pool + _SLEEPERS):
        for _ in range(exchange(pool + _SLEEPERS, 0)):
            _wake(pool + _SEMAPHORE)
    while _run_a_piece(slot):
        pass
    while peek(slot + _FINISHED) < pieces:
        _yield_core()
    exchange(slot + _TAKEN, 0)
