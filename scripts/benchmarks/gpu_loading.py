"""Loading experts into a GPU, beside safetensors and InstantTensor where PyTorch can reach it."""

import functools
import importlib.util
import os
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from scripts.benchmarks.gpu_model import expert_files
from scripts.benchmarks.timing import spread
from tests.support.daemons import Daemon, wait_for

Load = Callable[[], float]
"""Returns its seconds."""


def remove(daemon: Daemon) -> None:
    daemon.call("DELETE", "/api/v1/models/random")
    wait_for(lambda: not any(device["used_bytes"] for device in daemon.record("workers", "solo")["devices"]))


def _deploy(daemon: Daemon, checkpoint: Path) -> float:
    """From the first expert's allocation to the last one's arrival, as the daemon logs it."""
    start, line = len(daemon.log), re.compile(r"experts \(.*\) in (\S+) s")
    daemon.deploy(checkpoint, backend="experts")
    seconds = float(wait_for(lambda: line.search(daemon.log, start))[1])
    remove(daemon)
    return seconds


def peers(device: str, files: list[str], cold: bool) -> dict[str, Load]:
    if not importlib.util.find_spec("torch"):
        return {}
    import torch
    from safetensors.torch import load_file

    def timed(load: Callable[[], object]) -> float:
        torch.cuda.synchronize(device)
        began = time.perf_counter()
        tensors = load()
        torch.cuda.synchronize(device)
        seconds = time.perf_counter() - began
        del tensors
        torch.cuda.empty_cache()
        return seconds

    def instant(backend: str, **options: int) -> object:
        import instanttensor

        with instanttensor.safe_open(files, "pt", device, backend=instanttensor.Backend[backend], **options) as opened:
            return dict(opened.tensors())

    if not torch.cuda.is_available():
        return {}
    loads: dict[str, Callable[[], object]] = {"safetensors": lambda: [load_file(file, device) for file in files]}
    if importlib.util.find_spec("instanttensor"):
        loads["InstantTensor, MMAP"] = functools.partial(instant, "MMAP")
        if cold:
            loads["InstantTensor, AIO"] = functools.partial(instant, "AIO")
        else:
            more = {"chunk_size": 8 * 2**20, "concurrency": len(os.sched_getaffinity(0))}
            loads["InstantTensor, MMAP, 8 MiB, all cores"] = functools.partial(instant, "MMAP", **more)
    return {name: functools.partial(timed, load) for name, load in loads.items()}


def forget(files: list[Path]) -> None:
    """Drop them from the page cache."""
    for path in files:
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def compare(daemon: Daemon, device: str, checkpoint: Path, pinned: float, cold: bool) -> None:
    files = expert_files(checkpoint)
    size = sum(path.stat().st_size for path in files) / 1e9
    loads: dict[str, Load] = {"gpud": lambda: _deploy(daemon, checkpoint)}
    loads |= peers(device, list(map(str, files)), cold)
    rates: dict[str, list[float]] = {name: [] for name in loads}
    for _ in range(3):
        for name, load in loads.items():
            if cold:
                forget(files)
            rates[name].append(size / load())
    print(f"loading {size:.1f} GB of experts from {'disk' if cold else 'the page cache'}:")
    ours = statistics.median(rates["gpud"])
    for name, found in rates.items():
        rate = statistics.median(found)
        print(f"  {name}: {spread(found)} GB/s, {rate * 1e9 / pinned:.0%} of pinned; gpud is {ours / rate:.2f}x")
