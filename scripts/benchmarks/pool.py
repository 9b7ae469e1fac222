"""What a second worker adds, and how well the dry run foresees it. Granite in Q4_K_M, through HTTP, without drafts.

Each worker is pinned to a core of its own. The contenders take turns, and each round has its own ratio.
"""

import argparse
import contextlib
import os
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from scripts.benchmarks import llama
from scripts.benchmarks.cpu import STREAMS, TOKENS, Contender, answer_times, request
from scripts.benchmarks.timing import spread
from tests.support.daemons import Daemons, wait_for

VOCAB, LAYERS, PROMPT = 49155, 24, 512
ROOMY, TIGHT = "2GB", "750MB"
"""With room for the whole model, and for some two thirds of it."""
PLAIN = ("-m", "gpud")
SLOW_LINK, IN_TURN = ((str(Path(__file__).with_name(name)),) for name in ("slow_link.py", "in_turn.py"))
OPENINGS = [
    "The history of Rome began",
    "def merge_sort(items):",
    "To bake a good loaf of bread,",
    "In quantum mechanics, a state",
    "Dear customer, we regret",
    "SELECT name, total FROM",
    "Die Hauptstadt von Bayern ist",
    "The derivative of x squared",
]
"""On different subjects. Answers to random tokens are alike, and so wake fewer experts together than real ones."""
PEER = "llama.cpp over RPC"


class Setup(NamedTuple):
    workers: int
    budget: str
    program: tuple[str, ...] = PLAIN


PARTS = {
    "loopback": {"two workers": Setup(2, ROOMY), "one worker": Setup(1, ROOMY)},
    "tight": {"two small workers": Setup(2, TIGHT), "one worker": Setup(1, ROOMY)},
    "slow": {
        "two workers at 1 Gbit/s": Setup(2, ROOMY, SLOW_LINK),
        "two small ones": Setup(2, TIGHT, SLOW_LINK),
        "whole layers in turn": Setup(2, TIGHT, IN_TURN),
    },
}
"""Each setup is compared with those after it."""


def start(daemons: Daemons, name: str, setup: Setup, weights: Path) -> tuple[Contender, dict[str, float]]:
    """The daemon with the instance, and what the dry run expected of it."""
    started = []
    for core in sorted(os.sched_getaffinity(0))[: setup.workers]:
        launcher = ("taskset", "-c", str(core), sys.executable, *setup.program)
        joining = ("--join", started[0].url) if started else ()
        started.append(daemons.start(f"{name}-{core}", *joining, launcher=launcher, devices=f"cpu={setup.budget}"))
        started[0].wait_state("workers", started[-1].name, "ready")
    controller, fields = started[0], {"name": "granite", "max_context": 1024, "speculation": "off"}
    split = controller.call("POST", "/api/v1/models", {"source": str(weights), "dry_run": True, **fields})
    controller.deploy(weights, **fields)

    def copies() -> list[dict[str, str]]:
        return [
            copy for e in controller.call("GET", "/api/v1/models/granite/experts")["experts"] for copy in e["copies"]
        ]

    wait_for(lambda: all(copy["state"] == "loaded" for copy in copies()), pause=0.5)
    held = [sum(copy["worker"] == daemon.name for copy in copies()) for daemon in started]
    bounds = ", ".join(f"{each['workload']} by {each['bound']}" for each in split["expected"])
    print(f"  experts on each worker: {held}; expected to be bound: {bounds}", flush=True)
    print("  measured", controller.log.rpartition(" measured ")[2].splitlines()[0])
    (instance,) = controller.items("instances")
    (home,) = (daemon for daemon in started if daemon.name == instance["worker"])
    return home, {each["workload"]: each["tokens_per_second"] for each in split["expected"]}


def start_peer(weights: Path, folder: Path, stack: contextlib.ExitStack) -> Contender:
    """Half of the layers are on each core."""
    first, second = sorted(os.sched_getaffinity(0))[:2]
    remote = stack.enter_context(contextlib.closing(llama.RpcServer(llama.build(folder, "ggml-rpc-server"), second)))
    options = ["--rpc", remote.address, "-ngl", str(LAYERS // 2)]
    server = llama.Server(llama.build(folder, "llama-server"), weights, PROMPT + 128, STREAMS, options, {first})
    return stack.enter_context(contextlib.closing(server))


def rates(server: Contender) -> dict[str, float]:
    first, last = answer_times(server, OPENINGS[0], TOKENS + 1)
    with ThreadPoolExecutor(STREAMS) as pool:
        firsts, lasts = zip(*pool.map(lambda text: answer_times(server, text, TOKENS + 1), OPENINGS), strict=True)
    together = STREAMS * TOKENS / (max(lasts) - np.median(firsts))
    prefill = PROMPT / request(server, PROMPT, 1, VOCAB)[0]
    return {"one stream": TOKENS / (last - first), "8 streams": together, "a prompt": prefill}


def compare(part: str, options: argparse.Namespace, daemons: Daemons, stack: contextlib.ExitStack) -> None:
    weights, servers, expected = llama.granite(options.peer_dir, "Q4_K_M"), {}, {}
    for number, (name, setup) in enumerate(PARTS[part].items()):
        print(name)
        servers[name], expected[name] = start(daemons, f"pool{number}", setup, weights)
    if part == "loopback" and options.llama:
        servers[PEER] = start_peer(weights, options.peer_dir, stack)
    for server in servers.values():
        request(server, 256, 8, VOCAB)
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(options.rounds):
        for name, server in servers.items():
            for workload, rate in rates(server).items():
                found[workload][name].append(rate)
    for workload, by_name in found.items():
        print(f"{workload}: tokens a second, as median (least to most) of {options.rounds} rounds")
        for number, (name, ours) in enumerate(by_name.items()):
            line = f"  {name:26}{spread(ours):28}"
            if name in expected:
                estimate = expected[name][workload]
                line += f"expected {estimate:.1f} ({estimate / np.median(ours) - 1:+.0%})"
            print(line)
            for other in list(by_name)[number + 1 :]:
                print(f"    over {other}: {spread(np.divide(ours, by_name[other]), 2)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--llama", action=argparse.BooleanOptionalAction, default=True, help="llama.cpp as a peer")
    parser.add_argument("--peer-dir", type=Path, default=Path("build/peers"), help="for llama.cpp and the GGUF file")
    options = parser.parse_args()
    if len(os.sched_getaffinity(0)) < 2:
        parser.error("this needs two cores")
    options.peer_dir = options.peer_dir.resolve()
    options.peer_dir.mkdir(parents=True, exist_ok=True)
    for part in options.parts:
        with tempfile.TemporaryDirectory() as folder, Daemons(folder) as daemons, contextlib.ExitStack() as stack:
            compare(part, options, daemons, stack)


if __name__ == "__main__":
    main()
