"""Every daemon is restarted in turn, behind HAProxy with the shipped config. It is a part of `cluster`."""

import itertools
import sys
import tempfile
import time

from scripts.benchmarks.timing import fresh_prompt, token_times
from tests.support.cluster import WHOLE, GuardedPool, Traffic
from tests.support.daemons import Daemons
from tests.support.proxy import haproxy, restart_in_turn

STREAMS, TOKENS = 4, 100


def rolling_restart(replicas: int) -> str:
    failures: list[Exception] = []
    waits: list[float] = []

    def ask() -> None:
        try:
            times = token_times(proxy, fresh_prompt(4, 256), TOKENS)
            waits.append(max(later - earlier for earlier, later in itertools.pairwise([0.0, *times])))
        except (AssertionError, OSError) as error:
            failures.append(error)

    with tempfile.TemporaryDirectory() as folder, Daemons(folder) as daemons:
        pool = GuardedPool(daemons, launcher=(sys.executable, "-m", "gpud"))
        workers = pool.join(a=WHOLE, b=WHOLE, c=WHOLE)
        pool.deploy(replicas=replicas, expert_copies=replicas, speculation="off")
        with haproxy(pool.controller, workers) as proxy, Traffic(ask, STREAMS) as traffic:
            began = time.monotonic()
            restart_in_turn(pool, proxy, traffic.flows)
            seconds = time.monotonic() - began
    outcome = f"{len(failures)} of {len(failures) + len(waits)} streams failed in {seconds:.0f} s"
    return f"{outcome}, longest wait for a token {max(waits):.2f} s" + (f" ({failures[0]})" if failures else "")


def rolling_restarts() -> None:
    for replicas in (2, 1):
        print(f"every daemon is restarted in turn, replicas = {replicas}: {rolling_restart(replicas)}", flush=True)
