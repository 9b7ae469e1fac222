"""One real-sized expert layer in each weight format, by number of tokens. The formats take turns within each round."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from gpud.checkpoint.gguf.types import PANELS
from gpud.device import open_device
from gpud.device.interface import Array, CpuOptions, Device, ExpertTable
from gpud.formats.floats import Floats
from gpud.formats.format import DTYPES
from gpud.formats.fp8 import Fp8
from gpud.formats.mlp import MlpLayout
from gpud.formats.mxfp4 import Mxfp4
from gpud.formats.weight import Span, Weight
from tests.support.matrices import mlp_layout, random_memory

SHAPES = {
    "qwen3-30b": (2048, 768, 128, 8),
    "mixtral-8x7b": (4096, 14336, 8, 2),
    "gpt-oss-20b": (2880, 2880, 32, 4),
    "deepseek-v3": (7168, 2048, 256, 8),
}
"""Hidden size, expert width, experts, and experts per token."""
Watch = Callable[[], float]
"""Seconds for one call, out of a recording of many."""


def load(device: Device, layout: MlpLayout, count: int) -> tuple[ExpertTable, list[Array]]:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "expert").write_bytes(random_memory(np.random.default_rng(0), layout.matrices))
        held = [device.load(Weight((Span(str(path), 0, layout.size),))) for _ in range(count)]
    return ExpertTable(device.upload(np.array([device.address(array) for array in held])), layout), held


def random_picks(device: Device, tokens: int, experts: int, top_k: int) -> np.ndarray:
    """int32 [calls, T, K], for one timing. Each call takes other experts, so that no cache holds their weights."""
    calls = max(256 // tokens, 16) if device.is_gpu else max(16 // tokens, 1)
    return np.random.default_rng(0).random((calls, tokens, experts)).argsort()[..., :top_k].astype(np.int32)


def replay_watch(device: Device, call: Callable[[int], Array], calls: int) -> Watch:
    first = device.upload(np.zeros(1, np.int32))

    def work() -> Array:
        for number in range(calls):
            out = call(number)
        return device.gather(out, first)

    assert np.isfinite(device.download(work())).all()
    result, replay = device.recorder().record(work)

    def measure(_inputs: object = work) -> float:  # a recording does not keep its inputs
        began = time.perf_counter()
        replay(0, 1)
        device.download(result)
        return (time.perf_counter() - began) / calls

    return measure


def stopwatch(device: Device, table: ExpertTable, picks: np.ndarray) -> Watch:
    (calls, tokens, top_k), dtype = picks.shape, DTYPES["BF16" if device.is_gpu else "F32"]
    x = device.upload(np.random.default_rng(0).standard_normal((tokens, table.layout.hidden), np.float32).astype(dtype))
    weights, ids = device.upload(np.full((tokens, top_k), 1 / top_k, np.float32)), list(map(device.upload, picks))
    return replay_watch(device, lambda number: device.experts(x, ids[number], weights, table), calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-30b")
    parser.add_argument("--experts", type=int, help="fewer than the model has, to save memory")
    parser.add_argument("--tokens", type=int, nargs="+", help="default: 1 8 64 512, and 4096 on a GPU")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--types", nargs="*", choices=PANELS, default=["Q4_K"], help="of GGUF, beside the others")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    device = open_device(options.device, CpuOptions(options.threads))
    hidden, width, experts, top_k = SHAPES[options.shape]
    experts = options.experts or experts
    formats = [Floats("BF16"), Fp8("F32"), Mxfp4(), *(PANELS[name] for name in options.types)]
    layers = [load(device, mlp_layout(hidden, width, form), experts) for form in formats]

    print(f"{options.shape} on {device.name}: {experts} experts of {hidden} x {width}, {top_k} for each token")
    print("tokens  format  microseconds  GB/s of weights  speed over bf16")
    for tokens in options.tokens or [1, 8, 64, 512, *([4096] if device.is_gpu else [])]:
        picks = random_picks(device, tokens, experts, top_k)
        touched = statistics.mean(len(np.unique(call)) for call in picks)
        watches = [stopwatch(device, table, picks) for table, _ in layers]
        seconds = np.median([[watch() for watch in watches] for _ in range(options.rounds)], axis=0)
        for (table, _), own in zip(layers, seconds, strict=True):
            rate, name = touched * table.layout.size / own / 1e9, table.layout.down.format.name
            print(f"{tokens:6}  {name:6}  {own * 1e6:12.0f}  {rate:15.1f}  {seconds[0] / own:15.2f}", flush=True)


if __name__ == "__main__":
    main()
