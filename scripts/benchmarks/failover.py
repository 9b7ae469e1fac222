"""The leading controller is killed. Part of `scripts/bench cluster`."""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from scripts.benchmarks.timing import fresh_prompt, spread, token_times
from tests.support.cluster import ALL, HEAD, Traffic
from tests.support.controllers import SharedPool
from tests.support.daemons import Daemon, Daemons, wait_for
from tests.support.etcd import EtcdCluster

TOKENS, CALM_SECONDS = 100, 3.0


def leader_losses(rounds: int) -> None:
    """With two controllers and three members of etcd. A worker with second copies dies in the same moment."""
    with tempfile.TemporaryDirectory() as folder, EtcdCluster(folder, size=3) as etcd, Daemons(folder) as daemons:
        pool = SharedPool(daemons, etcd, launcher=(sys.executable, "-m", "gpud"))
        head, *_ = pool.join(head=HEAD, a=ALL, b=ALL, c=ALL)
        pool.deploy(expert_copies=2)
        usual, longest, writes, healed = zip(*(kill_leader(pool, head, turn) for turn in range(rounds)), strict=True)
    print(
        f"the leader is killed: a write is answered after {spread(writes)} s, healing is done after {spread(healed)} s"
    )
    print(
        f"the leader is killed: the longest wait for a token is {spread(longest, 0)} ms; before, {spread(usual, 0)} ms"
    )


def kill_leader(pool: SharedPool, head: Daemon, turn: int) -> tuple[float, float, float, float]:
    """One stream runs through the standby, and one through a worker."""
    leader, holder = pool.leader(), pool.workers[pool.holders()[0]]
    (standby,) = (controller for controller in pool.controllers.values() if controller is not leader)
    pool.controller, waits = standby, []

    def stream(entrance: Daemon) -> None:
        waits.append(1000 * np.diff(token_times(entrance, fresh_prompt(4, 256), TOKENS), prepend=0).max())

    def write() -> float:
        standby.call("POST", "/api/v1/clusters", {"name": f"turn{turn}"})
        return time.perf_counter() - began

    with Traffic(lambda: stream(standby), 1), Traffic(lambda: stream(head), 1), ThreadPoolExecutor() as threads:
        waits.clear()
        time.sleep(CALM_SECONDS + turn * 0.17)  # so that the kills fall into all phases of the lease's renewal
        usual, began = max(waits), time.perf_counter()
        waits.clear()
        leader.kill()
        holder.kill()
        written = threads.submit(write)
        pool.wait_copies(2, without=holder.name)
        healed = time.perf_counter() - began
    for daemon in [leader.launch(), holder.launch()]:
        daemon.wait_ready()
    wait_for(lambda: all(worker["state"] == "ready" for worker in standby.items("workers")))
    pool.wait_copies(2)
    return usual, max(waits), written.result(), healed
