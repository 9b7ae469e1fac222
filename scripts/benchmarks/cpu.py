"""The real Granite model through HTTP, beside llama.cpp and the machine's own limits.

Machines speed up and slow down from minute to minute, so the contenders take turns and each round has its own ratio.
"""

import argparse
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from gpud.checkpoint.manifest import read_manifest
from gpud.checkpoint.source import Repository, cached_folder
from gpud.control.placement.footprint import measure
from gpud.device.cpu.float_tiles import PAIRED
from gpud.worker.hardware.hardware import usable_cores
from scripts.benchmarks import llama
from scripts.benchmarks.timing import decode_rate, prefill_rate, spread
from tests.support.daemons import GRANITE, Daemon, Daemons

TOKENS = 48
LONGEST = 1024 + TOKENS


def read_rate(memory: np.ndarray, threads: int) -> float:
    """Bytes a second that all cores can read."""
    with ThreadPoolExecutor(threads) as pool:
        began = time.perf_counter()
        list(pool.map(np.max, np.array_split(memory, threads) * 3))
        return 3 * memory.nbytes / (time.perf_counter() - began)


def transformers_prefill(length: int, threads: int) -> Callable[[], float]:
    import torch
    import transformers

    torch.set_num_threads(threads)
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)

    @torch.inference_mode()
    def rate() -> float:
        began = time.perf_counter()
        model(torch.randint(model.config.vocab_size, (1, length)), logits_to_keep=1)
        return length / (time.perf_counter() - began)

    rate()
    return rate


def peak_memory(daemon: Daemon) -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{daemon.process.pid}/status").read_text())[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer-dir", type=Path, default=Path("build/peers"), help="for llama.cpp and its weights")
    parser.add_argument("--transformers", action=argparse.BooleanOptionalAction, default=True, help="in float32")
    options, threads = parser.parse_args(), usable_cores()
    options.peer_dir.mkdir(parents=True, exist_ok=True)
    program, gguf = llama.build(options.peer_dir), options.peer_dir / "granite-bf16.gguf"

    with tempfile.TemporaryDirectory() as folder, Daemons(folder) as daemons:
        exact = daemons.start("exact", devices="cpu=4GiB")
        exact.deploy(GRANITE)
        manifest = read_manifest(checkpoint := cached_folder(Repository(GRANITE, None)))
        if not gguf.exists():
            llama.write_granite_gguf(checkpoint, gguf)
        spec, peer = manifest.spec, partial(llama.rate, program, gguf, threads)
        decode = partial(decode_rate, tokens=TOKENS, vocab=spec.vocab)
        prefill = partial(prefill_rate, vocab=spec.vocab)
        token_bytes, memory = (
            manifest.dense_bytes + manifest.expert_bytes * spec.top_k // spec.experts,
            np.ones(2**27, np.int64),
        )
        cases: dict[str, tuple[Callable[[], float], Callable[[], float]]] = {
            "decode": (partial(decode, exact, 8), partial(peer, tokens=TOKENS)),
            "decode at 1,024 of context": (partial(decode, exact, 1024), partial(peer, tokens=TOKENS, context=1024)),
            "prefill, 128 tokens": (partial(prefill, exact, 128), partial(peer, prompt=128)),
            "prefill, 512 tokens": (partial(prefill, exact, 512), partial(peer, prompt=512)),
            "decode / memory's read rate": (
                partial(decode, exact, 8),
                lambda: read_rate(memory, threads) / token_bytes,
            ),
            "8 streams / 1 stream": (partial(decode, exact, 8, streams=8), partial(decode, exact, 8)),
        }
        if options.transformers:
            cases["prefill, 128 / transformers"] = (partial(prefill, exact, 128), transformers_prefill(128, threads))
        if PAIRED:
            rounded = daemons.start("rounded", devices="cpu=4GiB", cpu_bf16_prefill=True)
            rounded.deploy(GRANITE)
            for length in (128, 512):
                cases[f"prefill, {length}, cpu_bf16_prefill"] = (
                    partial(prefill, rounded, length),
                    partial(peer, prompt=length),
                )

        print(f"{threads} threads; tokens a second, as median (least to most) of {options.rounds} rounds")
        print(f"{'':34}{'gpud':26}{'llama.cpp, or as named':26}ratio")
        for name, contenders in cases.items():
            ours, theirs = np.array([[contender() for contender in contenders] for _ in range(options.rounds)]).T
            print(f"{name:34}{spread(ours):26}{spread(theirs):26}{spread(ours / theirs, 2)}", flush=True)
        weights = sum(size for size, _ in manifest.stamps.values())
        peak, cache = peak_memory(exact), LONGEST * measure(manifest).kv_token_bytes
        print(f"peak memory: {peak / 1e9:.2f} GB, or {peak / weights:.2f}x the weights")
        print(
            f"less the {cache / 1e9:.2f} GB of KV cache that the longest request uses: {(peak - cache) / weights:.2f}x"
        )


if __name__ == "__main__":
    main()
