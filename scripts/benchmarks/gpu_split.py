"""Decoding on a GPU that holds half of the experts, before and after `rebalance` has given it the hot ones."""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from scripts.benchmarks.gpu_model import EXPERT_BYTES, EXPERTS, TOP_K, VOCAB, write_checkpoint
from scripts.benchmarks.timing import decode_rate, spread
from tests.support.daemons import DEVICE, Daemon, Daemons, wait_for

MODEL = "/api/v1/models/random"
CONTEXT, ROUNDS = 2048, 3
RUNS = {1: 100, 8: 25}
"""Streams, and the tokens of each."""


def placement(daemon: Daemon) -> tuple[np.ndarray, np.ndarray]:
    """For each expert, whether it is on the GPU, and its tokens so far. It waits for moves to end."""

    def settled() -> list[dict[str, Any]]:
        experts = daemon.call("GET", f"{MODEL}/experts")["experts"]
        return experts if all([copy["state"] for copy in one["copies"]] == ["loaded"] for one in experts) else []

    experts = wait_for(settled, explain=lambda: daemon.log, pause=0.2)
    return np.array([one["copies"][0]["device"] != "cpu" for one in experts]), np.array([e["tokens"] for e in experts])


def measure(daemon: Daemon, title: str) -> list[float]:
    (on_gpu, before), medians = placement(daemon), []
    for streams, length in RUNS.items():
        rates = [decode_rate(daemon, 1, length, VOCAB, streams) for _ in range(ROUNDS)]
        print(f"{title}, {streams} streams: {spread(rates, 0)} tokens a second")
        medians.append(statistics.median(rates))
    pairs = ROUNDS * sum(streams * length for streams, length in RUNS.items()) * TOP_K * len(on_gpu) // EXPERTS
    wait_for(lambda: placement(daemon)[1].sum() >= before.sum() + pairs, pause=0.2)  # counts come with heartbeats
    tokens = placement(daemon)[1] - before
    share = tokens @ on_gpu / tokens.sum()
    print(f"{title}: {on_gpu.sum()} of {len(on_gpu)} experts are on the GPU, with {share:.0%} of the load")
    return medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8, help="each takes 1.25 GB of TMPDIR, and half that of memory")
    parser.add_argument("--device", default=DEVICE if DEVICE != "cpu" else "cuda:0")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Daemons(folder) as daemons:
        write_checkpoint(checkpoint := Path(folder) / "random", options.layers, recorded_load=True)
        probe, body = daemons.start("probe", devices=options.device), {"source": str(checkpoint), "dry_run": True}
        (portion,) = probe.call("POST", "/api/v1/models", body | {"max_context": CONTEXT})["devices"]
        probe.stop()
        budget = portion["instance_bytes"] + (options.layers * EXPERTS // 2 + 1) * EXPERT_BYTES
        # With so long to settle, it does not rebalance by itself.
        daemon = daemons.start(devices=f"{options.device}={budget},cpu", settle_seconds=600)
        daemon.deploy(checkpoint, max_context=CONTEXT)
        even = measure(daemon, "even")
        assert daemon.call("POST", f"{MODEL}/rebalance", {})["moves"]
        hot = measure(daemon, "hot")
        print("hot over even:", " and ".join(f"{after / before:.2f}x" for before, after in zip(even, hot, strict=True)))


if __name__ == "__main__":
    main()
