"""Host memory for weights, on the NUMA node of the threads that will read it.

The thread pool gives each node's threads an equal run of a job's pieces, in order. So a dense weight is cut into equal
runs, one on each node; and an expert lies whole on one node, by which a call's experts are sorted.
"""

import contextlib
import ctypes
import itertools
import mmap
import os
import platform
from pathlib import Path
from typing import NamedTuple

import numpy as np

MAX_NODES = 8
NODE_STEP = 64
"""An expert starts so many bytes into its page for each node before its own, so that its address tells the node."""
_SYSFS = Path("/sys/devices/system/node")
_MBIND = {"x86_64": 237, "aarch64": 235}
_MPOL_PREFERRED = 1
_LIBC = ctypes.CDLL(None)


class Node(NamedTuple):
    number: int
    cpus: frozenset[int]


def find_nodes(folder: Path = _SYSFS) -> list[Node]:
    """Those on which this process may run. With more than MAX_NODES, or none known, the machine counts as one."""
    allowed, nodes = frozenset(os.sched_getaffinity(0)), []
    for path in folder.glob("node[0-9]*"):
        if cpus := allowed & {int(cpu.name[3:]) for cpu in path.glob("cpu[0-9]*")}:
            nodes.append(Node(int(path.name[4:]), cpus))
    return sorted(nodes) if 0 < len(nodes) <= MAX_NODES else [Node(0, allowed)]


class HostMemory:
    def __init__(self, nodes: list[Node]) -> None:
        self._nodes, self._turns = nodes, itertools.count()

    def for_dense(self, size: int) -> np.ndarray:
        memory = mapped(size)
        run = -(-size // (len(self._nodes) * mmap.PAGESIZE)) * mmap.PAGESIZE
        for node, start in zip(self._nodes, range(0, size, run), strict=False):
            self._prefer(node, memory[start : start + run])
        return memory

    def for_expert(self, size: int) -> np.ndarray:
        """The nodes take turns."""
        turn = next(self._turns) % len(self._nodes)
        memory = mapped(size + turn * NODE_STEP)
        self._prefer(self._nodes[turn], memory)
        return memory[turn * NODE_STEP :]

    def _prefer(self, node: Node, memory: np.ndarray) -> None:
        if len(self._nodes) > 1:
            prefer_node(node.number, memory)


def mapped(size: int) -> np.ndarray:
    """Bytes straight from the kernel. Unlike malloc's, they always go back to it."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # a kernel built without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def prefer_node(number: int, memory: np.ndarray) -> None:
    """For pages that are not yet touched. A full node gives way to another, and a refusal costs only speed."""
    if call := _MBIND.get(platform.machine()):
        mask = (ctypes.c_ulong * 16)()
        mask[number // 64] = 1 << number % 64
        arguments = (call, memory.ctypes.data, memory.nbytes, _MPOL_PREFERRED, ctypes.addressof(mask), 1024, 0)
        _LIBC.syscall(*map(ctypes.c_long, arguments))


def return_free_memory() -> None:
    """Gives the kernel what malloc keeps for reuse, such as each loading thread's scratch memory."""
    _LIBC.malloc_trim(0)
