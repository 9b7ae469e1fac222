"""The host's time for each split layer of Qwen3-30B-A3B, on a GPU and a CPU whose work takes no time.

All of gpud's own code runs, from the decoder's step to the driver. CUDA's calls and the CPU's kernels return at once.
"""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path

import numpy as np

from gpud.checkpoint.manifest import read_manifest
from gpud.device.batch import Run
from gpud.device.cpu.device import CpuDevice
from gpud.device.cpu.native import pack
from gpud.device.cuda.device import CudaDevice
from gpud.device.interface import CpuOptions, Phase
from gpud.engine.model.decoder import Decoder
from gpud.engine.model.graphs import Form
from gpud.engine.model.limits import Limits
from gpud.experts.channel.client import Channel
from gpud.experts.router import Router
from gpud.experts.store import ExpertStore, Resident
from scripts.benchmarks.gpu_model import EXPERTS, write_checkpoint
from scripts.benchmarks.timing import spread
from tests.support.idle_cupy import idle_driver

STEPS = 10


class Rig:
    """The GPU has every other expert of each layer, and so half of each token's."""

    def __init__(self, folder: Path) -> None:
        manifest, cpu = read_manifest(folder), CpuDevice(CpuOptions(1))
        cpu._launcher.run = lambda task, arguments, *_: pack(arguments)
        self._gpu, self._store = CudaDevice("cuda:0", idle_driver()), ExpertStore(manifest.spec)
        self._layers, self._turn = len(manifest.spec.moe_layers), 0
        self._resident = Resident(None, self._gpu.upload(np.zeros(1)))
        for number in range(manifest.spec.expert_count):
            device, resident = (cpu, Resident(None, np.zeros(1))) if number % 2 else (self._gpu, self._resident)
            self._store.add(device, number, resident)

        def locate(name: str) -> contextlib.AbstractContextManager:
            return contextlib.nullcontext(manifest.weight(name).under(folder))

        router = Router(1, "", self._store, Channel(), 1)
        self._decoder = Decoder(manifest, locate, self._gpu, router, Limits(2048, 64, 2048, 64))

    def microseconds(self, streams: int, recorded: bool = True, changes: int = 0) -> float:
        """A whole step's, over its layers. Before each step, so many layers get another copy in the GPU's cache."""
        runs, seconds = [Run([0], 100, np.arange(4, dtype=np.int32), Phase.DECODE)] * streams, 0.0
        self._decoder._graphs.forms = set(Form) if recorded else set()
        self._decoder.step(runs)
        for _ in range(STEPS):
            for _ in range(changes):
                self._turn += 1
                number = self._turn % self._layers * EXPERTS + EXPERTS - 1
                self._store.add_copies(self._gpu, {number: self._resident}, self._store.originals([number]))
            began = time.perf_counter()
            self._decoder.step(runs)
            seconds += time.perf_counter() - began
        return 1e6 * seconds / STEPS / self._layers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, np.errstate(all="ignore"):
        write_checkpoint(checkpoint := Path(folder) / "random", options.layers, hollow=True)
        rig = Rig(checkpoint)
        for streams in (1, 8):
            ways = [{}, {"changes": 4}, {"recorded": False}]
            times = [[rig.microseconds(streams, **way) for way in ways] for _ in range(options.rounds)]
            segments, changing, plain = np.transpose(times)
            print(f"{streams} streams, microseconds a layer: {spread(segments)} in segments;")
            print(f"  {spread(changing)} while the cache changes 4 layers at each step;")
            print(f"  {spread(plain)} without graphs, a ratio of {spread(plain / segments)}")


if __name__ == "__main__":
    main()
