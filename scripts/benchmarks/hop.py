"""What a remote layer adds at one token, on each channel. Granite in Q4_K_M, with tokens on and so encrypted.

Each process is pinned to a core of its own. `layer` times single calls against the same kernel in the caller, and
`model` decodes through HTTP on one worker, and on a worker whose experts are all on a second.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

from gpud.checkpoint.manifest import read_manifest
from gpud.control.placement.footprint import Sizing, measure
from gpud.device import open_device
from gpud.device.interface import CpuOptions
from gpud.experts.channel.client import Channel
from gpud.experts.channel.messages import CONTROLLER, pair_key
from gpud.experts.channel.server import ChannelServer
from gpud.experts.channel.ucx import Ucx, UcxListener
from gpud.experts.dispatch import Dispatcher
from gpud.experts.store import ExpertStore, Resident
from gpud.protocol.expert_set import ExpertSet
from gpud.protocol.wire import Endpoint, Peer, Target
from scripts.benchmarks import llama
from scripts.benchmarks.cpu import request
from scripts.benchmarks.timing import spread
from tests.support.daemons import Daemon, Daemons, wait_for

CHANNELS, SECRET = ("zeromq", "ucx"), b"secret"
VOCAB, LAYERS, TOKENS = 49155, 24, 48
CONTEXT = 16384
"""With so much, the instance does not fit on the worker that has room for just the experts."""
CORES = sorted(os.sched_getaffinity(0))[:2]


def load_experts(weights: Path) -> ExpertStore:
    manifest, device = read_manifest(weights.parent, weights.name), open_device("cpu", CpuOptions(1))
    store = ExpertStore(manifest.spec)
    for number, weight in enumerate(manifest.layout.experts):
        store.add(device, number, Resident(None, device.load(weight.under(weights.parent))))
    store.warm_up(device)
    return store


def serve(weights: Path, pipe: Connection) -> None:
    os.sched_setaffinity(0, CORES[1:])
    listener = UcxListener(Ucx(), "127.0.0.1")
    plain, both = (ChannelServer("127.0.0.1", 0, True, "", lambda: None, ucx) for ucx in (None, listener))
    plain.stores = both.stores = {(1, ""): load_experts(weights)}
    for server, ucx in ((plain, None), (both, listener.endpoint)):
        server.admit(Target(channel_secret=SECRET))
        server.loop.start()
        pipe.send(Endpoint(address=f"tcp://127.0.0.1:{server.port}", ucx=ucx))
    pipe.recv()


def added_microseconds(store: ExpertStore, remote: Dispatcher) -> float:
    """Local and remote layers alternate, so each hop finds its code pushed out of the caches, as in a step."""
    spec, random, differences = store.spec, np.random.default_rng(), []
    x, weights = random.standard_normal((1, spec.hidden), np.float32), np.ones((1, spec.top_k), np.float32)
    for moe_index in list(range(LAYERS)) * 8:
        ids = random.permutation(spec.experts)[None, : spec.top_k].astype(np.int32)
        layer = store.layer("cpu", moe_index)
        expected, replay = layer.device.recorder().record(partial(layer.device.experts, x, ids, weights, layer.table))
        began = time.perf_counter()
        replay(0, 1)
        between = time.perf_counter()
        result = remote.forward(moe_index, x, ids, weights)
        differences.append(time.perf_counter() - 2 * between + began)
        assert np.array_equal(result, expected)
    return 1e6 * float(np.median(differences))


def time_layers(weights: Path, rounds: int) -> None:
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.get_context("spawn").Process(target=serve, args=(weights, theirs), daemon=True)
    server.start()
    os.sched_setaffinity(0, CORES[:1])
    store, channel, key = load_experts(weights), Channel(ucx=Ucx()), pair_key(SECRET, CONTROLLER)
    peers = {name: Peer(id=n, name=name, boot="", endpoint=ours.recv(), key=key) for n, name in enumerate(CHANNELS)}
    channel.set_peers(peers.values())
    channel.links.loop.start()
    wait_for(lambda: channel.links.through_ucx, 30)
    dispatchers = {name: Dispatcher(1, "", ExpertStore(store.spec), channel, 1) for name in peers}
    added: dict[str, list[float]] = {name: [] for name in peers}
    for _ in range(rounds):
        for name, dispatcher in dispatchers.items():
            dispatcher.set_routes({peers[name]: ExpertSet.below(store.spec.expert_count)})
            added[name].append(added_microseconds(store, dispatcher))
    for name, peer in peers.items():
        small, large = (np.median(channel.echo(peer, *how)) for how in ((4096, 1000), (4 << 20, 20)))
        print(
            f"{name}: a layer's call adds {spread(added[name], 0)} us; "
            f"an echo takes {1e6 * small:.0f} us with 4 KiB, and {1e3 * large:.1f} ms with 4 MiB",
            flush=True,
        )
    ours.send(None)
    server.join()
    os.sched_setaffinity(0, CORES)


def start_pool(daemons: Daemons, name: str, weights: Path, budgets: list[int], channel: str) -> Daemon:
    """The first worker has the controller, and must get the instance."""
    started: list[Daemon] = []
    for core, budget in zip(CORES, budgets, strict=False):
        launcher = ("taskset", "-c", str(core), sys.executable, "-m", "gpud")
        joining = ("--join", started[0].url, "--token-file", started[0].folder / "join.token") if started else ()
        settings = {"devices": f"cpu={budget}", "channel": channel, "require_token": True}
        started.append(daemons.start(f"{name}-{core}", *joining, launcher=launcher, **settings))
        started[0].token = (started[0].folder / "admin.token").read_text().strip()
        started[0].wait_state("workers", started[-1].name, "ready")
    head = started[0]
    head.deploy(weights, name="granite", max_context=CONTEXT, speculation="off")
    experts = head.call("GET", "/api/v1/models/granite/experts")["experts"]
    holders = {copy["worker"] for expert in experts for copy in expert["copies"]}
    assert holders == {started[-1].name} and head.items("instances")[0]["worker"] == head.name, holders
    return head


def time_model(weights: Path, rounds: int) -> None:
    footprint = measure(read_manifest(weights.parent, weights.name))
    instance = Sizing(footprint, CONTEXT, drafts=False).instance_memory("cpu", CONTEXT).claim_bytes
    experts = footprint.experts * footprint.largest_expert
    with tempfile.TemporaryDirectory() as folder, Daemons(folder) as daemons:
        pools = {"alone": start_pool(daemons, "alone", weights, [instance + experts], "zeromq")}
        pools |= {name: start_pool(daemons, name, weights, [instance, experts], name) for name in CHANNELS}
        wait_for(lambda: "through UCX" in pools["ucx"].log, 30)
        steps: dict[str, list[float]] = {name: [] for name in pools}
        for _ in range(1 + rounds):
            for name, head in pools.items():
                first, last = request(head, 8, TOKENS + 1, VOCAB)
                steps[name].append(1e3 * (last - first) / TOKENS)
    print(f"one worker: a step takes {spread(steps['alone'][1:], 2)} ms")
    for name in CHANNELS:
        added = np.subtract(steps[name], steps["alone"])[1:] / LAYERS
        print(f"{name}: a step takes {spread(steps[name][1:], 2)} ms, and a remote layer adds {spread(added, 3)} ms")


def main() -> None:
    parts = {"layer": time_layers, "model": time_model}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--peer-dir", type=Path, default=Path("build/peers"), help="for the GGUF file")
    options = parser.parse_args()
    if len(CORES) < 2:
        parser.error("this needs two cores")
    options.peer_dir.mkdir(parents=True, exist_ok=True)
    print("Median (least to most).")
    for part in options.parts:
        parts[part](llama.granite(options.peer_dir.resolve(), "Q4_K_M"), options.rounds)


if __name__ == "__main__":
    main()
