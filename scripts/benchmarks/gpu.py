"""Serving through HTTP, on random weights of Qwen3-30B-A3B's shape. The whole model has 48 layers."""

import argparse
import re
import statistics
import tempfile
from pathlib import Path

from scripts.benchmarks import gpu_limits
from scripts.benchmarks.gpu_model import EXPERT_BYTES, EXPERTS, KV_BYTES, TOP_K, VOCAB, dense_bytes, write_checkpoint
from scripts.benchmarks.timing import decode_rate, prefill_rate, spread
from tests.support.daemons import DEVICE, Daemon, Daemons, wait_for

ROUNDS, TOKENS, PROMPT = 3, 200, 16


def experts_read(daemon: Daemon, streams: int) -> float:
    """In one step of independent streams, over all layers, going by the tokens that each expert has had."""
    found = daemon.call("GET", "/api/v1/models/random/experts")["experts"]
    tokens = sum(expert["tokens"] for expert in found) / (len(found) // EXPERTS * TOP_K)
    return sum(1 - (1 - expert["tokens"] / tokens) ** streams for expert in found)


def serve(daemon: Daemon, checkpoint: Path, layers: int, bandwidth: float) -> None:
    daemon.deploy(checkpoint, kv_cache_bytes=layers * KV_BYTES * 32768, speculation="off")
    wait_for(lambda: " runs on " in daemon.log)
    print("first deploy:", re.findall(r"runs on .*", daemon.log)[0])
    rates = [prefill_rate(daemon, 2048, VOCAB) for _ in range(ROUNDS)]
    print(f"prefill, 2048 tokens: {spread(rates, 0)} tokens a second")
    wait_for(lambda: any(expert["tokens"] for expert in daemon.call("GET", "/api/v1/models/random/experts")["experts"]))
    for streams, context in ((1, PROMPT), (1, 2048), (8, PROMPT), (32, PROMPT)):
        rates = [decode_rate(daemon, context, TOKENS, VOCAB, streams) for _ in range(ROUNDS)]
        cache = streams * (context + TOKENS / 2) * layers * KV_BYTES
        size = dense_bytes(layers) + experts_read(daemon, streams) * EXPERT_BYTES + cache
        rate = size * statistics.median(rates) / streams
        print(
            f"decode, {streams} streams from {context} tokens: {spread(rates, 0)} tokens a second; "
            f"{size / 1e9:.1f} GB a step, {rate / 1e9:.0f} GB/s, {rate / bandwidth:.0%} of a copy's rate"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8, help="each takes 1.25 GB of TMPDIR and of the device")
    parser.add_argument("--device", default=DEVICE if DEVICE != "cpu" else "cuda:0")
    options = parser.parse_args()
    bandwidth, _ = gpu_limits.measure(options.device)
    with tempfile.TemporaryDirectory() as folder, Daemons(folder) as daemons:
        write_checkpoint(checkpoint := Path(folder) / "random", options.layers)
        daemon = daemons.start(devices=options.device)
        print(f"{daemon.record('workers', 'solo')['devices'][0]['product']}, {options.layers} layers")
        print(f"a copy on the GPU moves {bandwidth / 1e9:.0f} GB/s")
        serve(daemon, checkpoint, options.layers, bandwidth)


if __name__ == "__main__":
    main()
