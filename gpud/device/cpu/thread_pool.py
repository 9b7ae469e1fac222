"""Threads that share out the pieces of jobs without the interpreter lock.

Numba's own pools wait at a barrier for every thread, so one core taken by HTTP or another daemon stalls each of a
token's hundred jobs. Here the caller works too, and waits only for pieces that a helper has really begun. Several
callers can each have a job open, and helpers take pieces from them in turn.

A job's pieces are cut into equal runs, one for each NUMA node. A thread takes from its own node's run first.
"""

import ctypes
import os
import threading

import numpy as np
from numba import types

from gpud.device.cpu.memory import MAX_NODES, Node
from gpud.device.cpu.native import call, exchange, fetch_add, kernel, long_kernel, pause, peek, pointer

# Byte offsets into the pool's state, and into a slot. Words that different threads write have a cache line each.
_LINE, _SLOTS, _MOST_CPUS = 64, 4, 4096
_FINISHED, _TAKEN, _JOB, _UNCLAIMED = range(0, 4 * _LINE, _LINE)
"""The last is a count for each node."""
_SLOT_BYTES = _UNCLAIMED + MAX_NODES * _LINE
_SLEEPERS, _SEMAPHORE, _THREADS, _NODES, _NODE_OF_CPU = range(0, 5 * _LINE, _LINE)
_FIRST_SLOT = _NODE_OF_CPU + _MOST_CPUS
_STATE_BYTES = _FIRST_SLOT + _SLOTS * _SLOT_BYTES
_SMALL_JOB = 100_000  # a few microseconds, about what it takes to hand a piece to a helper
_SPINS = 6000
"""About 0.1 ms: longer than the gaps inside a step. Yielding sooner would lose the core to any idle-time job."""

_yield_core = types.ExternalFunction("sched_yield", types.int32())
_current_cpu = types.ExternalFunction("sched_getcpu", types.int32())
_sleep = types.ExternalFunction("sem_wait", types.int32(types.int64))
_wake = types.ExternalFunction("sem_post", types.int32(types.int64))


class ThreadPool:
    """The helpers, and the memory through which they are given work. Kernels know the pool by `address`."""

    def __init__(self, threads: int, nodes: list[Node]) -> None:
        memory = np.zeros(_STATE_BYTES + _LINE, np.uint8)
        self._state = memory[-memory.ctypes.data % _LINE :][:_STATE_BYTES]
        self.address = self._state.ctypes.data
        ctypes.CDLL(None).sem_init(ctypes.c_void_p(self.address + _SEMAPHORE), 0, 0)
        self._state.view(np.int64)[[_THREADS // 8, _NODES // 8]] = threads, len(nodes)
        for index, node in enumerate(nodes):
            self._state[[_NODE_OF_CPU + cpu % _MOST_CPUS for cpu in node.cpus]] = index
        _help.compile((types.int64,))
        for n in range(1, threads):
            cpus = nodes[n % len(nodes)].cpus if len(nodes) > 1 else None
            threading.Thread(target=self._help, args=(cpus,), name=f"cpu-{n}", daemon=True).start()

    def _help(self, cpus: frozenset[int] | None) -> None:
        if cpus:
            os.sched_setaffinity(0, cpus)
        _help(self.address)  # from a method, so that each thread keeps the state alive


@kernel
def thread_count(pool: int) -> int:
    return int(peek(pool + _THREADS))


@kernel
def node_count(pool: int) -> int:
    return int(peek(pool + _NODES))


@kernel
def _run_a_piece(pool: int, slot: int) -> bool:
    """Returns whether the slot's job had one left."""
    nodes = node_count(pool)
    own = np.int64(pointer(pool + _NODE_OF_CPU, np.uint8)[_current_cpu() % _MOST_CPUS]) if nodes > 1 else 0
    for turn in range(own, own + nodes):
        node = turn if turn < nodes else turn - nodes
        unclaimed = slot + _UNCLAIMED + node * _LINE
        left = fetch_add(unclaimed, -1) if peek(unclaimed) > 0 else 0
        if left > 0:
            # Read after the claim: the job cannot be replaced while one of its pieces is unfinished.
            job = pointer(slot + _JOB, np.int64)
            call(job[0], (job[1], (node + 1) * job[2] // nodes - left))
            fetch_add(slot + _FINISHED, 1)
            return True
    return False


@long_kernel
def _help(pool: int) -> None:
    while True:
        idle = 0
        while idle < _SPINS:
            idle += 1
            for slot in range(pool + _FIRST_SLOT, pool + _STATE_BYTES, _SLOT_BYTES):
                if _run_a_piece(pool, slot):
                    idle = 0
            pause()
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
    nodes = node_count(pool)
    for node in range(nodes):
        exchange(slot + _UNCLAIMED + node * _LINE, (node + 1) * pieces // nodes - node * pieces // nodes)
    if peek(pool + _SLEEPERS):
        for _ in range(exchange(pool + _SLEEPERS, 0)):
            _wake(pool + _SEMAPHORE)
    while _run_a_piece(pool, slot):
        pass
    spins = 0
    while peek(slot + _FINISHED) < pieces:
        spins += 1
        if spins < _SPINS:
            pause()
        else:  # the helper may be waiting for this very core
            _yield_core()
    exchange(slot + _TAKEN, 0)
