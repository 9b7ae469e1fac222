"""Searches for an expert layer's tiles where the defaults miss a target, or have never been timed.

Each candidate must give the default's result. A winner belongs in `_EXPERTS` of gpud/device/cuda/tiles.py.
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple
from unittest import mock

import numpy as np

from gpud.checkpoint.gguf.types import PANELS
from gpud.device import open_device
from gpud.device.cuda import tiles
from gpud.device.cuda.storage import mlp_storage
from gpud.device.cuda.tiles import Tile
from gpud.device.interface import CpuOptions, Device, ExpertTable
from gpud.formats.floats import Floats
from gpud.formats.format import DTYPES
from gpud.formats.fp8 import Fp8
from gpud.formats.matrix import AnyFormat
from gpud.formats.mxfp4 import Mxfp4
from scripts.benchmarks.formats import SHAPES, load, random_picks, stopwatch
from tests.support.daemons import DEVICE
from tests.support.matrices import mlp_layout

Both = tuple[Tile, Tile]
"""For the inner product and the outer one, which take the same number of tokens."""


class Case(NamedTuple):
    form: AnyFormat
    tokens: int
    candidates: list[Tile]
    """Those with the same number of tokens are neighbours."""


_FEW_TOKENS = [
    Tile(tokens, *rest)
    for tokens in (8, 16)
    for rest in ((32, 128, 2, 4), (32, 128, 1, 6), (64, 128, 2, 4), (64, 128, 4, 6), (64, 256, 4, 3))
]
_LONG_PROMPT = [
    Tile(128, 256, 64, 8, 4, 16),
    Tile(128, 256, 64, 8, 4, 32),
    Tile(128, 256, 64, 8, 3, 16, persistent=1),
    Tile(128, 256, 64, 8, 4, 32, persistent=1),
    Tile(128, 256, 64, 8, 4, 64, persistent=1),
    Tile(128, 128, 64, 8, 5, 32, persistent=1),
    Tile(128, 128, 64, 4, 3, 32, persistent=2),
]
_LONG_QUANTISED = [
    Tile(64, 128, 64, 4, 4, 16),
    Tile(128, 128, 64, 4, 3, 16),
    Tile(128, 128, 64, 8, 3, 16),
    Tile(128, 64, 128, 4, 3, 32),
    Tile(256, 128, 64, 8, 3, 32),
]
CASES = {
    "bf16-4096": Case(Floats("BF16"), 4096, _LONG_PROMPT),
    "fp8-8": Case(Fp8("F32"), 8, _FEW_TOKENS),
    "q4_k-8": Case(PANELS["Q4_K"], 8, _FEW_TOKENS),
    "q4_k-64": Case(PANELS["Q4_K"], 64, _FEW_TOKENS),
    "q4_k-4096": Case(PANELS["Q4_K"], 4096, _LONG_QUANTISED),
    "mxfp4-4096": Case(Mxfp4(), 4096, _LONG_QUANTISED),
}


class Layer:
    """One expert layer with its inputs, to be timed with any tiles."""

    def __init__(self, device: Device, table: ExpertTable, picks: np.ndarray, rounds: int) -> None:
        self._device, self._table, self._picks, self._rounds = device, table, picks, rounds
        (_, tokens, top_k), rng = picks.shape, np.random.default_rng(0)
        x = rng.standard_normal((tokens, table.layout.hidden), np.float32).astype(DTYPES["BF16"])
        self._inputs = [device.upload(array) for array in (x, picks[0], rng.random((tokens, top_k), np.float32))]
        coding = mlp_storage(table.layout, top_k).gate.coding
        self.default = tiles.expert_tiles(tokens, tokens * top_k / table.addresses.shape[0], {coding})
        self._expected = self._result()

    def seconds(self, both: Both) -> float:
        """Infinite, with the reason printed, if the tiles do not compile or compute something else."""
        with mock.patch.object(tiles, "expert_tiles", return_value=both):
            try:
                misses = np.linalg.norm(self._result() - self._expected, axis=1)
            except Exception as error:
                print(f"  left out, as it does not run: {both}: {error}")
                return np.inf
            if not (misses <= 0.02 * np.linalg.norm(self._expected, axis=1)).all():
                print(f"  left out, as its result is WRONG: {both}")
                return np.inf
            watch = stopwatch(self._device, self._table, self._picks)
        return statistics.median(watch() for _ in range(self._rounds))

    def _result(self) -> np.ndarray:
        return self._device.download(self._device.experts(*self._inputs, self._table))


def trials(layer: Layer, candidates: list[Tile]) -> Iterator[tuple[float, Both]]:
    """For each number of tokens: every tile for both products, and then the best of those beside each other one."""
    for _, group in groupby(candidates, lambda tile: tile.tokens):
        alike = {}
        for tile in group:
            alike[tile] = layer.seconds((tile, tile))
            yield alike[tile], (tile, tile)
        best = min(alike, key=alike.__getitem__)
        others = [tile for tile in alike if tile != best and alike[tile] < np.inf]
        inner = min([best, *others], key=lambda tile: layer.seconds((tile, best)))
        for outer in [best, *others]:
            yield layer.seconds((inner, outer)), (inner, outer)


def search(layer: Layer, name: str, candidates: list[Tile], deadline: float) -> None:
    found = [(layer.seconds(layer.default), layer.default)]
    for trial in trials(layer, candidates):
        found.append(trial)
        if time.monotonic() > deadline:
            print(f"{name}: cut short, as its time is up")
            break
    _, best = min(found)
    default, winner = layer.seconds(layer.default), layer.seconds(best)  # again, since the least of many is lucky
    print(f"{name}: {1e6 * default:.1f} microseconds by default, {1e6 * winner:.1f} at best, {default / winner:.2f}x")
    print(f"  inner {best[0]}\n  outer {best[1]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"of: {' '.join(CASES)}")
    parser.add_argument("--device", default=DEVICE if DEVICE != "cpu" else "cuda:0")
    parser.add_argument("--seconds", type=float, default=480, help="for all cases; most go to compiling")
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"there is no case {min(unknown)}")
    device, end = open_device(options.device, CpuOptions(1)), time.monotonic() + options.seconds
    hidden, width, experts, top_k = SHAPES["qwen3-30b"]
    for done, name in enumerate(options.cases):
        form, tokens, candidates = CASES[name]
        table, _held = load(device, mlp_layout(hidden, width, form), experts)
        deadline = time.monotonic() + (end - time.monotonic()) / (len(options.cases) - done)
        search(Layer(device, table, random_picks(device, tokens, experts, top_k), 7), name, candidates, deadline)


if __name__ == "__main__":
    main()
