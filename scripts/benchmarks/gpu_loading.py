"""Loading experts into a GPU, beside those of safetensors, InstantTensor and fastsafetensors that are installed."""

import argparse
import functools
import importlib.util
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from scripts.benchmarks import gpu_limits
from scripts.benchmarks.gpu_model import expert_files, write_checkpoint
from scripts.benchmarks.timing import spread
from tests.support.daemons import DEVICE, Daemon, Daemons, wait_for

Load = Callable[[], float]
"""Returns its seconds."""


def deploy_seconds(daemon: Daemon, checkpoint: Path) -> float:
    """From the first expert's allocation to the last one's arrival, as the daemon logs it."""
    start, line = len(daemon.log), re.compile(r"experts \(.*\) in (\S+) s")
    daemon.deploy(checkpoint, backend="experts")
    seconds = float(wait_for(lambda: line.search(daemon.log, start))[1])
    daemon.call("DELETE", "/api/v1/models/random")
    wait_for(lambda: not daemon.record("workers", daemon.name)["devices"][0]["used_bytes"])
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

    def fast() -> object:
        from fastsafetensors import fastsafe_open

        with fastsafe_open(files, device=device, nogds=True) as opened:
            return list(map(opened.get_tensor, opened.keys()))

    if not torch.cuda.is_available():
        return {}
    loads: dict[str, Callable[[], object]] = {"safetensors": lambda: [load_file(file, device) for file in files]}
    if cold and importlib.util.find_spec("fastsafetensors"):
        loads["fastsafetensors"] = fast
    if importlib.util.find_spec("instanttensor"):
        if cold:
            loads["InstantTensor, AIO"] = functools.partial(instant, "AIO")
        else:
            more = {"chunk_size": 8 * 2**20, "concurrency": len(os.sched_getaffinity(0))}
            loads["InstantTensor, MMAP, 8 MiB, all cores"] = functools.partial(instant, "MMAP", **more)
        # After this one, the files' pages can no longer be dropped. So it comes last, and cold loads have one turn.
        loads["InstantTensor, MMAP"] = functools.partial(instant, "MMAP")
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
    loads: dict[str, Load] = {"gpud": lambda: deploy_seconds(daemon, checkpoint)}
    loads |= peers(device, list(map(str, files)), cold)
    rates: dict[str, list[float]] = {name: [] for name in loads}
    for turn in range(1 if cold else 4):
        for name, load in list(loads.items()):
            if cold:
                forget(files)
            try:
                rate = size / load()
            except Exception as error:
                if name == "gpud":
                    raise
                print(f"{name} does not run here: {error!r}")
                del loads[name], rates[name]
            else:
                rates[name] += [rate] if cold or turn else []  # pages that were only written are slower to read
    print(f"loading {size:.1f} GB of experts from {'disk' if cold else 'the page cache'}:")
    ours = statistics.median(rates["gpud"])
    for name, found in rates.items():
        rate = statistics.median(found)
        print(f"  {name}: {spread(found)} GB/s, {rate * 1e9 / pinned:.0%} of pinned; gpud is {ours / rate:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8, help="each takes 1.25 GB of TMPDIR and of the device")
    parser.add_argument("--device", default=DEVICE if DEVICE != "cpu" else "cuda:0")
    parser.add_argument("--disk", default="/var/tmp", help="a folder on a disk with 5 GB free, for cold loads")
    options = parser.parse_args()
    _, pinned = gpu_limits.measure(options.device)
    print(f"a copy from pinned memory moves {pinned / 1e9:.1f} GB/s")
    with tempfile.TemporaryDirectory() as folder, Daemons(folder) as daemons:
        daemon = daemons.start(devices=options.device)
        for place, layers in ((None, options.layers), (options.disk, 3)):
            with tempfile.TemporaryDirectory(dir=place) as store:
                write_checkpoint(checkpoint := Path(store) / "random", layers)
                compare(daemon, options.device, checkpoint, pinned, cold=place is not None)


if __name__ == "__main__":
    main()
