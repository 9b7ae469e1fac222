"""Stalls when workers fail, and the cost of remote experts. Real daemons on loopback, with default settings."""

import argparse
import contextlib
import itertools
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from scripts.benchmarks import encryption
from scripts.benchmarks.failover import leader_losses
from scripts.benchmarks.restarts import rolling_restarts
from scripts.benchmarks.timing import decode_rate, fresh_prompt, prefill_rate, spread, token_times
from tests.support.cluster import ALL, HEAD, MODEL, Pool, Traffic, metric
from tests.support.daemons import GRANITE, Daemon, Daemons

GRANITE_VOCAB = 49155
SLOW_LINK = (sys.executable, str(Path(__file__).with_name("slow_link.py")))


@contextlib.contextmanager
def new_pool() -> Iterator[Pool]:
    with tempfile.TemporaryDirectory() as folder, Daemons(folder) as daemons:
        yield Pool(daemons, launcher=(sys.executable, "-m", "gpud"))


def stall(pool: Pool, strike: Callable[[], None], tokens: int, streams: int = 2) -> float:
    """The longest that any of the streams waits for a token, once its answer has begun or after the strike."""
    waits, struck = [], threading.Event()

    def ask() -> None:
        gaps = np.diff(token_times(pool.controller, fresh_prompt(4, 256), tokens), prepend=0)
        if struck.is_set():
            waits.append(gaps.max())

    with Traffic(ask, streams):
        time.sleep(0.1)
        struck.set()
        strike()
    return 1000 * max(waits)


def expert_losses(copies: int, loss: str, rounds: int) -> list[float]:
    stalls: list[float] = []
    with new_pool() as pool:
        head, *_ = pool.join(head=HEAD, a=ALL, b=ALL, c=ALL)
        for _ in range(rounds):
            pool.deploy(expert_copies=copies, speculation="off")
            # Routers prefer one of two equal copies, so both holders are struck and the worse stall counts.
            stalls.append(max(strike_holder(pool, head, name, copies, loss) for name in pool.holders()))
            pool.controller.call("DELETE", f"/api/v1/models/{MODEL}")
    return stalls


def strike_holder(pool: Pool, head: Daemon, name: str, copies: int, loss: str) -> float:
    victim, failovers = pool.workers[name], metric(head, "gpud_expert_failovers_total")

    def strike() -> None:
        getattr(victim, loss)()
        pool.wait_copies(copies, without=name)

    result = stall(pool, strike, 100)
    assert metric(head, "gpud_expert_failovers_total") > failovers
    victim.start() if loss == "kill" else victim.thaw()
    pool.controller.wait_state("workers", name, "ready")
    pool.wait_copies(copies)
    return result


def instance_loss(replicas: int, loss: str, streams: int) -> float | None:
    """Each expert has a copy for each replica, and one worker is spare. None if the strike hit no stream."""
    with new_pool() as pool:
        pool.join(**{name: {"devices": "cpu=1GB"} for name in "abc"[: replicas + 1]})
        pool.deploy(replicas=replicas, expert_copies=replicas, speculation="off", kv_cache_bytes=2**24)
        victim = pool.workers[next(iter(pool.instances().values()))]
        milliseconds = stall(pool, getattr(victim, loss), 100, streams)
        return milliseconds if "goes on elsewhere" in pool.controller.log else None


def instance_losses(rounds: int) -> None:
    for replicas, loss, streams in ((2, "kill", 4), (2, "kill", 32), (1, "kill", 4), (2, "freeze", 4)):
        tries = (instance_loss(replicas, loss, streams) for _ in range(3 * rounds))
        stalls = list(itertools.islice(filter(None, tries), rounds))
        case = f"{replicas} replicas, {loss}, {streams} streams"
        print(f"stall, an instance's worker, {case}: {spread(stalls, 0)} ms", flush=True)


def granite_pool(pool: Pool, names: str, size: str, **options: object) -> None:
    pool.join(**{name: {"devices": f"cpu={size}", **options} for name in names})
    pool.deploy(source=GRANITE, max_context=1024, speculation="off")


def real_model(rounds: int) -> None:
    with new_pool() as alone, new_pool() as near, new_pool() as far:
        granite_pool(alone, "a", "4GB", local_weights=True)
        granite_pool(near, "abc", "1100MB", local_weights=True)
        granite_pool(far, "abc", "1100MB", local_weights=True, launcher=SLOW_LINK)
        pools = {"one worker": alone, "three workers on loopback": near, "three workers at 1 Gbit/s, 0.2 ms": far}
        decode = np.array(
            [[decode_rate(p.controller, 8, 32, GRANITE_VOCAB) for p in pools.values()] for _ in range(rounds)]
        ).T
        prefill = np.array(
            [[prefill_rate(p.controller, 128, GRANITE_VOCAB) for p in pools.values()] for _ in range(rounds)]
        ).T
        for n, name in enumerate(pools):
            print(f"Granite, {name}: decode {spread(decode[n])}, prefill {spread(prefill[n])} tokens a second")
    for local in (True, False):
        with new_pool() as pool:
            granite_pool(pool, "abcd", "1100MB", local_weights=local)
            name = max(set(pool.holders()) - set(pool.instances().values()), key=lambda n: pool.copies().count([n]))
            lost = pool.copies().count([name])
            seconds = stall(pool, pool.workers[name].kill, 8) / 1000
            how = "read from disk" if local else "fetched"
            print(f"Granite, one copy, kill -9: {lost} experts are {how} again, stall {seconds:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["small", "real", "instances", "leader", "restarts"])
    options = parser.parse_args()
    if options.only == "instances":
        instance_losses(options.rounds)
        return
    if options.only == "leader":
        leader_losses(options.rounds)
        return
    if options.only == "restarts":
        rolling_restarts()
        return
    print("Median (least to most). Stalls are with two streams running without pause, unless stated.")
    if options.only != "real":
        for copies, loss in ((2, "kill"), (2, "freeze"), (1, "kill"), (1, "freeze")):
            print(
                f"stall, {copies} copies, {loss}: {spread(expert_losses(copies, loss, options.rounds), 0)} ms",
                flush=True,
            )
        instance_losses(options.rounds)
        leader_losses(options.rounds)
        rolling_restarts()
    if options.only != "small":
        real_model(options.rounds)
    encryption.report(options.rounds, options.only)


if __name__ == "__main__":
    main()
