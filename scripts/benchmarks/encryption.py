"""What encryption costs: the rate of fetching weights, and the time that it and forwarding add to the first token."""

import argparse
import contextlib
import http.client
import json
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator

import numpy as np

from gpud.device.cpu.memory import mapped
from scripts.benchmarks.timing import fresh_prompt, spread
from tests.support.cluster import MODEL, WHOLE, Pool, metric
from tests.support.daemons import GRANITE, Daemon, Daemons, wait_for

FETCHER = {"devices": "cpu=3GB"}


@contextlib.contextmanager
def guarded_pool() -> Iterator[Pool]:
    with tempfile.TemporaryDirectory() as folder, Daemons(folder) as daemons:
        pool = Pool(daemons, launcher=(sys.executable, "-m", "gpud"), require_token=True)
        pool.controller.token = (pool.controller.folder / "admin.token").read_text().strip()
        yield pool


def join(pool: Pool, name: str, room: dict[str, object]) -> Daemon:
    worker: Daemon = pool.join("--token-file", pool.controller.folder / "join.token", **{name: room})[0]
    worker.token = pool.controller.token
    return worker


def fetch_rate(pool: Pool, name: str, copies: int, source: str) -> float:
    """In GB/s, from the first byte's file until all experts are checked, cached and loaded."""
    worker = join(pool, name, FETCHER)
    pool.controller.call("PATCH", f"/api/v1/models/{MODEL}", {"expert_copies": copies, "worker_selector": {}})
    wait_for(lambda: any((worker.folder / "weights").iterdir()), pause=0.005)
    began = time.perf_counter()
    wait_for(lambda: re.search(r"loaded \d+ experts", worker.log), pause=0.02)
    seconds = time.perf_counter() - began
    size = metric(worker, "gpud_expert_load_bytes_total")
    assert metric(worker, "gpud_weight_fetch_bytes_total", source=source) == size > 2e9
    return float(size / seconds / 1e9)


def fresh_memory_rate() -> float:
    """In GB/s: one thread fills the memory of as many experts, which a virtual machine may have to get first."""
    began, experts = time.perf_counter(), [mapped(3 * 2**20) for _ in range(768)]
    for expert in experts:
        np.copyto(expert, 1)
    return sum(expert.size for expert in experts) / (time.perf_counter() - began) / 1e9


def fetch_rates() -> tuple[float, float, float]:
    """From the controller, once it has recorded the hashes, and from another worker's cache; and the scale."""
    with guarded_pool() as pool:
        wish = {"name": MODEL, "source": GRANITE, "backend": "experts", "worker_selector": {"not": "yet"}}
        pool.controller.call("POST", "/api/v1/models", wish)
        wait_for(lambda: "hashed its weights" in pool.controller.log)
        return fetch_rate(pool, "a", 1, "controller"), fetch_rate(pool, "b", 2, "worker"), fresh_memory_rate()


def first_token(connection: http.client.HTTPConnection, token: str) -> float:
    body = {"model": MODEL, "prompt": fresh_prompt(4, 256), "max_tokens": 2, "stream": True, "ignore_eos": True}
    began = time.perf_counter()
    connection.request("POST", "/v1/completions", json.dumps(body), {"Authorization": f"Bearer {token}"})
    with connection.getresponse() as reply:
        assert reply.readline().startswith(b"data:")
        seconds = time.perf_counter() - began
        reply.read()
    return seconds


def added_to_first_token(requests: int) -> dict[str, list[float]]:
    """In ms, by entrance: against asking the instance's own worker, in turns. The client speaks plain HTTP to all."""
    with guarded_pool() as pool:
        daemons = {"own": join(pool, "a", WHOLE), "the controller": pool.controller}
        pool.deploy(speculation="off")
        daemons["another worker"] = join(pool, "b", {"experts": 1})
        lines = {name: http.client.HTTPConnection(d.url.removeprefix("http://")) for name, d in daemons.items()}
        rounds = [
            {name: 1000 * first_token(line, pool.controller.token) for name, line in lines.items()}
            for _ in range(requests + 20)
        ][20:]
    added = {name: [times[name] - times["own"] for times in rounds] for name in lines}
    return added | {"own": [times["own"] for times in rounds]}


def report(rounds: int, only: str | None = None) -> None:
    if only != "real":
        times = added_to_first_token(100 * rounds)
        print(f"first token at the instance's own worker: {statistics.median(times.pop('own')):.2f} ms")
        for entrance, added in times.items():
            print(f"added by encryption and forwarding at {entrance}: {statistics.median(added):.2f} ms", flush=True)
    if only != "small":
        rates = zip(*(fetch_rates() for _ in range(rounds)), strict=True)
        ways = ("fetched encrypted from the controller", "fetched encrypted from a worker", "only their memory filled")
        for way, measured in zip(ways, rates, strict=True):
            print(f"Granite's experts, {way}: {spread(measured, 2)} GB/s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["small", "real"])
    report(**vars(parser.parse_args()))
