"""Decoding on a GPU that holds half of the experts, before and after `rebalance` has given it the hot ones."""

import argparse
import statistics
import tempfile
from pathlib import Path

from scripts.benchmarks.gpu_model import EXPERT_BYTES, EXPERTS, VOCAB, write_checkpoint
from scripts.benchmarks.timing import decode_rate, prefill_rate, spread
from tests.support.daemons import DEVICE, Daemon, Daemons, wait_for

MODEL = "/api/v1/models/random"
CONTEXT = 2048


def placement(daemon: Daemon) -> tuple[int, float]:
    """How many experts are on the GPU, and their share of the tokens so far."""
    experts = daemon.call("GET", f"{MODEL}/experts")["experts"]
    tokens = [expert["tokens"] for expert in experts if any(copy["device"] != "cpu" for copy in expert["copies"])]
    return len(tokens), sum(tokens) / max(sum(expert["tokens"] for expert in experts), 1)


def settled(daemon: Daemon) -> bool:
    experts = daemon.call("GET", f"{MODEL}/experts")["experts"]
    return all([copy["state"] for copy in expert["copies"]] == ["loaded"] for expert in experts)


def measure(daemon: Daemon, title: str) -> list[float]:
    count, share = placement(daemon)
    print(f"{title}: {count} experts on the GPU take {share:.0%} of the tokens")
    medians = []
    for streams in (1, 8):
        rates = [decode_rate(daemon, 16, 200 // streams, VOCAB, streams) for _ in range(3)]
        print(f"  {streams} streams: {spread(rates, 0)} tokens a second")
        medians.append(statistics.median(rates))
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
        prefill_rate(daemon, 1024, VOCAB)
        wait_for(lambda: placement(daemon)[1])
        even = measure(daemon, "even")
        assert daemon.call("POST", f"{MODEL}/rebalance", {})["moves"]
        wait_for(lambda: placement(daemon)[1] > 0.6 and settled(daemon), explain=lambda: daemon.log, pause=0.2)
        hot = measure(daemon, "hot")
        print("hot over even:", " and ".join(f"{after / before:.2f}x" for before, after in zip(even, hot, strict=True)))


if __name__ == "__main__":
    main()
