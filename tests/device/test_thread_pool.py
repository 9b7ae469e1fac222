"""Several jobs at once, and machines with several NUMA nodes."""

import ctypes
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from gpud.device.cpu import device, launcher, memory
from gpud.device.cpu.memory import NODE_STEP, HostMemory, Node, find_nodes
from gpud.device.cpu.thread_pool import ThreadPool
from gpud.device.interface import CpuOptions, ExpertTable
from gpud.formats.format import DTYPES
from gpud.formats.weight import Span, Weight
from tests.support.matrices import float_mlp, random_memory

CPUS = frozenset(os.sched_getaffinity(0))
Task = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)


def share(pool, work, pieces):
    task = Task(lambda _, piece: work(piece))
    task.address = ctypes.cast(task, ctypes.c_void_p).value
    launcher.Launcher(pool).run(task, launcher._Operation(0, 0, 0, 0), pieces, 10**9)


def test_a_second_job_gets_a_helper_while_the_first_is_still_open():
    pool = ThreadPool(2, [Node(0, CPUS)])
    held, release, helped = threading.Event(), threading.Event(), threading.Event()

    def first(_):
        if threading.get_ident() == caller:
            held.set()
            release.wait()

    def second(_):
        if threading.get_ident() != other:
            helped.set()

    def until(event, work):
        while not event.is_set():  # the caller and the helper race for each piece
            share(pool, work, 64)

    with ThreadPoolExecutor(1) as thread:
        caller, other = thread.submit(threading.get_ident).result(), threading.get_ident()
        thread.submit(until, held, first)
        try:
            held.wait()
            until(helped, second)
        finally:
            release.set()
    assert helped.is_set()


def test_a_thread_takes_its_own_nodes_pieces_first_and_then_the_others():
    order = []
    share(ThreadPool(1, [Node(0, frozenset()), Node(1, CPUS), Node(2, frozenset())]), order.append, 7)
    assert order == [2, 3, 4, 5, 6, 0, 1]


def test_nodes_are_those_that_the_process_may_run_on(tmp_path):
    for name in (f"node2/cpu{min(CPUS)}", "node2/cpulist", "node0/cpu4000", "node1/memory0", "power/x"):
        (tmp_path / name).mkdir(parents=True)
    assert find_nodes(tmp_path) == [Node(2, frozenset({min(CPUS)}))]
    assert find_nodes(tmp_path / "absent") == [Node(0, CPUS)]


def test_experts_take_turns_and_dense_weights_are_cut_evenly(monkeypatch):
    asked = []
    monkeypatch.setattr(memory, "prefer_node", lambda number, pages: asked.append((number, pages.nbytes)))
    host = HostMemory([Node(0, CPUS), Node(5, CPUS)])
    assert [host.for_expert(1000).ctypes.data % 4096 // NODE_STEP for _ in range(3)] == [0, 1, 0]
    assert host.for_dense(2**20).nbytes == 2**20
    assert asked == [(0, 1000), (5, 1000 + NODE_STEP), (0, 1000), (0, 2**19), (5, 2**19)]


@pytest.mark.skipif(not Path("/proc/self/numa_maps").exists(), reason="this kernel knows no nodes")
def test_the_kernel_takes_the_preference():
    pages, node = memory.mapped(2**16), find_nodes()[0].number
    memory.prefer_node(node, pages)
    assert f"{pages.ctypes.data:x} prefer:{node}" in Path("/proc/self/numa_maps").read_text()


def test_results_do_not_depend_on_the_nodes(monkeypatch, tmp_path):
    rng, layout = np.random.default_rng(0), float_mlp(256, 96, DTYPES["BF16"])
    (tmp_path / "w").write_bytes(b"".join(random_memory(rng, layout.matrices).tobytes() for _ in range(5)))
    weights = [Weight((Span(str(tmp_path / "w"), n * layout.size, layout.size),)) for n in range(5)]
    x, ids = rng.standard_normal((40, 256), np.float32), rng.integers(5, size=(40, 2), dtype=np.int32)

    def on(nodes):
        monkeypatch.setattr(device, "find_nodes", lambda: [Node(0, CPUS)] * nodes)
        cpu = device.CpuDevice(CpuOptions(2))
        held = cpu.load_all(weights)
        table = ExpertTable(np.array([cpu.address(array) for array in held]), layout)
        return cpu.experts(x, ids, np.ones((40, 2), np.float32), table)

    assert np.array_equal(on(1), on(3))
