"""A model that fits whole, through HTTP: random weights of Qwen3-30B-A3B's shape, in bf16 and in Q4_K_M."""

import argparse
import re
import statistics
import sys
import tempfile
from pathlib import Path

from gpud.checkpoint.manifest import Manifest, read_manifest
from scripts.benchmarks import gpu_limits, random_gguf
from scripts.benchmarks.gpu_model import KV_BYTES, write_checkpoint
from scripts.benchmarks.timing import decode_rate, prefill_rate, spread
from tests.support.daemons import DEVICE, Daemon, Daemons, wait_for

ROUNDS, TOKENS, SHORT, LONG = 3, 200, 16, 2048
DECODING = ((1, SHORT), (1, LONG), (8, SHORT), (32, SHORT))
"""Streams, and the context that they start from."""
Rates = dict[tuple[int, int], float]


def experts_read(daemon: Daemon, manifest: Manifest, streams: int) -> float:
    """The bytes of one step of independent streams, going by the tokens that each expert has had."""

    def counts() -> list[int]:
        found = [expert["tokens"] for expert in daemon.call("GET", "/api/v1/models/random/experts")["experts"]]
        return found if any(found) else []

    spec, found = manifest.spec, wait_for(counts)
    tokens = sum(found) / (len(spec.moe_layers) * spec.top_k)
    return sum((1 - (1 - count / tokens) ** streams) * spec.expert_bytes(n) for n, count in enumerate(found))


def serve(daemon: Daemon, weights: Path, bandwidth: float, **fields: str) -> Rates:
    manifest = read_manifest(weights) if weights.is_dir() else read_manifest(weights.parent, weights.name)
    vocab, token_bytes, medians = manifest.spec.vocab, manifest.spec.layers * KV_BYTES, {}
    dense = manifest.dense_bytes - manifest.weight("embedding").size
    daemon.deploy(weights, name="random", kv_cache_bytes=token_bytes * 32768, **fields)
    wait_for(lambda: " runs on " in daemon.log)
    print("  first deploy:", *re.findall(r"runs on .*|\S+ failed a trial .*", daemon.log), sep="\n    ")
    rates = [prefill_rate(daemon, LONG, vocab) for _ in range(ROUNDS)]
    print(f"  prefill, {LONG} tokens: {spread(rates, 0)} tokens a second")
    for streams, context in DECODING:
        rates = [decode_rate(daemon, context, TOKENS, vocab, streams) for _ in range(ROUNDS)]
        size = dense + experts_read(daemon, manifest, streams) + streams * (context + TOKENS / 2) * token_bytes
        medians[streams, context] = statistics.median(rates)
        rate = size * medians[streams, context] / streams
        print(
            f"  decode, {streams} streams from {context} tokens: {spread(rates, 0)} tokens a second; "
            f"{size / 1e9:.1f} GB a step, {rate / 1e9:.0f} GB/s, {rate / bandwidth:.0%} of a copy's rate"
        )
    daemon.stop()
    return medians


def compare(title: str, ours: Rates, theirs: Rates) -> None:
    ratios = (f"{ours[key] / theirs[key]:.2f}x with {key[0]} from {key[1]}" for key in ours)
    print(f"{title}, by streams and context:", ", ".join(ratios))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8, help="of 48. Each takes 1.25 GB of the device")
    parser.add_argument("--device", default=DEVICE if DEVICE != "cpu" else "cuda:0")
    parser.add_argument("--before", type=Path, help="a checkout of release 0.1.0, to be timed in bf16 too")
    options = parser.parse_args()
    bandwidth, _ = gpu_limits.measure(options.device)
    print(f"{options.layers} layers; a copy on the device moves {bandwidth / 1e9:.0f} GB/s")
    with tempfile.TemporaryDirectory() as folder, Daemons(folder) as daemons:
        write_checkpoint(checkpoint := Path(folder) / "random", options.layers)
        daemon = daemons.start("bf16", devices=options.device)
        print(f"bf16 on {daemon.record('workers', 'bf16')['devices'][0]['product']}:")
        bf16 = baseline = serve(daemon, checkpoint, bandwidth, speculation="off")
        if options.before:
            print("bf16 in release 0.1.0:")
            launcher, path = (sys.executable, "-P", "-m", "gpud"), {"PYTHONPATH": options.before.resolve()}
            daemon = daemons.start("before", devices=options.device, launcher=launcher, env=path)
            baseline = serve(daemon, checkpoint, bandwidth)
            compare("bf16 over release 0.1.0", bf16, baseline)
        print("Q4_K_M:")
        shape = random_gguf.SHAPES["qwen3-30b"]._replace(layers=options.layers)
        random_gguf.write(packed := Path(folder) / "random.gguf", shape, "Q4_K_M")
        four_bits = serve(daemons.start("packed", devices=options.device), packed, bandwidth, speculation="off")
        compare(f"Q4_K_M over bf16{' in release 0.1.0' if options.before else ''}", four_bits, baseline)


if __name__ == "__main__":
    main()
