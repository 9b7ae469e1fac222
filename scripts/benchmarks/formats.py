"""One real-sized expert layer in each weight format, by number of tokens. The formats take turns within each round."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from gpud.checkpoint.block import FP8, MXFP4, SCALE_BLOCK, Block, Scales
from gpud.checkpoint.layout import Weight
from gpud.checkpoint.shards import DTYPES, STORED, Span
from gpud.device import open_device
from gpud.device.interface import Array, CpuOptions, Device, ExpertTable

SHAPES = {
    "qwen3-30b": (2048, 768, 128, 8),
    "mixtral-8x7b": (4096, 14336, 8, 2),
    "gpt-oss-20b": (2880, 2880, 32, 4),
    "deepseek-v3": (7168, 2048, 256, 8),
}
"""Hidden size, expert width, experts, and experts per token."""
Watch = Callable[[], float]
"""Seconds for one call, out of a recording of many."""


def random_bytes(block: Block) -> bytes:
    rng, count, scales = np.random.default_rng(0), 3 * block.hidden * block.width, block.size - block.offsets()[1]
    if block.dtype == MXFP4:
        return rng.bytes(count // 2) + rng.integers(117, 121, scales, np.uint8).tobytes()
    values = rng.standard_normal(count, np.float32)
    if block.dtype == FP8:
        return (64 * values).astype(STORED["F8_E4M3"]).tobytes() + np.full(scales // 4, 3e-4, np.float32).tobytes()
    return (0.02 * values).astype(DTYPES[block.dtype]).tobytes()


def load(device: Device, block: Block, count: int) -> tuple[ExpertTable, list[Array]]:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "expert").write_bytes(random_bytes(block))
        held = [device.load(Weight((Span(str(path), 0, block.size),), "U8", (block.size,))) for _ in range(count)]
    return ExpertTable(device.upload(np.array([device.address(array) for array in held])), block), held


def random_picks(device: Device, tokens: int, experts: int, top_k: int) -> np.ndarray:
    """int32 [calls, T, K], for one timing. Each call takes other experts, so that no cache holds their weights."""
    calls = max(256 // tokens, 16) if device.replays else max(16 // tokens, 1)
    return np.random.default_rng(0).random((calls, tokens, experts)).argsort()[..., :top_k].astype(np.int32)


def replay_watch(device: Device, call: Callable[[int], Array], calls: int) -> Watch:
    first = device.upload(np.zeros(1, np.int32))

    def work() -> Array:
        for number in range(calls):
            out = call(number)
        return device.gather(out, first, 1.0)

    assert np.isfinite(device.download(work())).all()
    replay = device.record(work)

    def measure(_inputs: object = work) -> float:  # a recording does not keep its inputs
        began = time.perf_counter()
        device.download(replay())
        return (time.perf_counter() - began) / calls

    return measure


def stopwatch(device: Device, bank: ExpertTable, picks: np.ndarray) -> Watch:
    (calls, tokens, top_k), dtype = picks.shape, DTYPES["BF16" if device.replays else "F32"]
    x = device.upload(np.random.default_rng(0).standard_normal((tokens, bank.block.hidden), np.float32).astype(dtype))
    weights, ids = device.upload(np.full((tokens, top_k), 1 / top_k, np.float32)), list(map(device.upload, picks))
    return replay_watch(device, lambda number: device.experts(x, ids[number], weights, bank), calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-30b")
    parser.add_argument("--experts", type=int, help="fewer than the model has, to save memory")
    parser.add_argument("--tokens", type=int, nargs="+", help="default: 1 8 64 512, and 4096 on a GPU")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    device = open_device(options.device, CpuOptions(options.threads))
    hidden, width, experts, top_k = SHAPES[options.shape]
    experts = options.experts or experts
    fp8 = Block(hidden, width, FP8, Scales("F32", SCALE_BLOCK, -(-width // SCALE_BLOCK) * SCALE_BLOCK))
    layers = [load(device, block, experts) for block in (Block(hidden, width), fp8, Block(hidden, width, MXFP4))]

    print(f"{options.shape} on {device.name}: {experts} experts of {hidden} x {width}, {top_k} for each token")
    print("tokens  format  microseconds  GB/s of weights  speed over bf16")
    for tokens in options.tokens or [1, 8, 64, 512, *[4096] * device.replays]:
        picks = random_picks(device, tokens, experts, top_k)
        touched = statistics.mean(len(np.unique(call)) for call in picks)
        watches = [stopwatch(device, bank, picks) for bank, _ in layers]
        seconds = np.median([[watch() for watch in watches] for _ in range(options.rounds)], axis=0)
        for (bank, _), own in zip(layers, seconds, strict=True):
            rate, name = touched * bank.block.size / own / 1e9, bank.block.dtype
            print(f"{tokens:6}  {name:6}  {own * 1e6:12.0f}  {rate:15.1f}  {seconds[0] / own:15.2f}", flush=True)


if __name__ == "__main__":
    main()
