"""What a daemon itself costs for each expert of Qwen3-30B that it loads, on a device that only waits."""

import argparse
import ctypes
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from gpud import cli
from gpud.device.cpu.device import CpuDevice
from gpud.experts import loader
from scripts.benchmarks.gpu_loading import deploy_seconds
from scripts.benchmarks.gpu_model import EXPERTS, write_checkpoint
from scripts.benchmarks.timing import spread
from tests.support.daemons import Daemons

LAYERS = 12


def serve() -> None:
    """As on a GPU, a load is one native call. Its millisecond for each expert is shared among 64 threads."""
    sleep = ctypes.CDLL(None).usleep
    CpuDevice.load_all = lambda _, weights: sleep(1000 * len(weights)) or [np.zeros(8, np.uint8) for _ in weights]
    loader.MOST_EXPERTS = int(os.environ["MOST_EXPERTS"])
    cli.main()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds, launcher = parser.parse_args().rounds, (sys.executable, "-m", __spec__.name)
    with tempfile.TemporaryDirectory() as folder, Daemons(folder) as daemons:
        write_checkpoint(checkpoint := Path(folder) / "random", LAYERS, hollow=True)
        pair = [
            daemons.start(f"most-{most}", devices="cpu=14GiB", launcher=launcher, env={"MOST_EXPERTS": str(most)})
            for most in (1, loader.MOST_EXPERTS)
        ]
        seconds = np.array([[deploy_seconds(daemon, checkpoint) for daemon in pair] for _ in range(rounds + 1)])[1:]
    singly, together = seconds.T * 1e6 / (LAYERS * EXPERTS)
    print(f"microseconds for each expert: {spread(together, 0)}; one to a load, {spread(singly, 0)}")
    print(f"ratio: {spread(singly / together, 2)}")


if __name__ == "__main__":
    serve() if "MOST_EXPERTS" in os.environ else main()
