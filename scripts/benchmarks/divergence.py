"""How far quantised Granite strays from bf16, in gpud and in llama.cpp, on the same file and text.

The figure is the mean KL divergence that `llama-perplexity --kl-divergence` reports: over the second half of each
chunk, from the probabilities that llama.cpp saved for the bf16 file.
"""

import argparse
import contextlib
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from gpud.checkpoint.manifest import read_manifest
from gpud.device import open_device
from gpud.device.batch import Run
from gpud.device.interface import PAGE_TOKENS, CpuOptions, Phase
from gpud.engine.model.decoder import Decoder
from gpud.engine.model.limits import Limits
from gpud.experts.channel.client import Channel
from gpud.experts.router import Router
from gpud.experts.store import ExpertStore, Resident
from scripts.benchmarks import llama

CHUNK, THREADS = 512, 2
SCORED = CHUNK // 2 - 1
LEAST_LOGPROB = -16
"""llama.cpp saves none below this."""
TEXT = "\n".join(topics[name] for name in ("objects", "execmodel", "naming", "exceptions", "types"))
"""English prose that every Python has: a part of its language reference."""


def perplexity(program: Path, weights: Path, base: Path, *options: object) -> str:
    command = [program, "-m", weights, "-c", CHUNK, "-b", CHUNK, "-t", THREADS, "--kl-divergence-base", base, *options]
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout


def saved_chunks(base: Path) -> Iterator[tuple[list[int], np.ndarray]]:
    """Each one's tokens, and bf16's logprobs [SCORED, vocabulary]. A row is a step, a floor, and 16-bit levels."""
    with base.open("rb") as file:
        _, vocabulary, chunks = np.fromfile(file, np.int32, 3, offset=8).tolist()
        for tokens in np.fromfile(file, np.int32, chunks * CHUNK).reshape(chunks, CHUNK):
            rows = np.fromfile(file, np.uint16, SCORED * (4 + vocabulary + vocabulary % 2)).reshape(SCORED, -1)
            step, floor = rows[:, :4].copy().view(np.float32).T[:, :, None]
            yield tokens.tolist(), floor + step * rows[:, 4 : 4 + vocabulary]


def load(weights: Path) -> Decoder:
    folder, device = weights.parent, open_device("cpu", CpuOptions(THREADS))
    manifest = read_manifest(folder, weights.name)
    store = ExpertStore(manifest.spec)
    for number, weight in enumerate(manifest.layout.experts):
        store.add(device, number, Resident(None, device.load(weight.under(folder))))
    return Decoder(
        manifest,
        lambda name: contextlib.nullcontext(manifest.weight(name).under(folder)),
        device,
        Router(1, "", store, Channel(), 1),
        Limits(CHUNK, CHUNK // PAGE_TOKENS, CHUNK, 1),
    )


def divergences(weights: Path, base: Path) -> np.ndarray:
    """gpud's, for each scored token."""
    decoder, pages, found = load(weights), np.arange(CHUNK // PAGE_TOKENS, dtype=np.int32), []
    for tokens, reference in saved_chunks(base):
        logits = np.array([one.row for one in decoder.step([Run(tokens[:-1], 0, pages, Phase.PREFILL, SCORED)])])
        logits -= logits.max(1, keepdims=True)
        logprobs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
        found.append((np.exp(reference) * (reference - logprobs)).sum(1, float, where=reference > LEAST_LOGPROB))
    return np.concatenate(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", nargs="+", default=["Q8_0", "Q4_K_M", "IQ4_XS"])
    parser.add_argument("--chunks", type=int, default=8, help=f"of {CHUNK} tokens")
    parser.add_argument("--perplexity", type=Path, help="llama-perplexity, if it is built already")
    parser.add_argument("--peer-dir", type=Path, default=Path("build/peers"), help="for llama.cpp and the GGUF files")
    options = parser.parse_args()
    program = options.perplexity or llama.build(options.peer_dir, "llama-perplexity")

    base = options.peer_dir / f"granite-bf16-{options.chunks}.logprobs"
    if not base.exists():
        with tempfile.NamedTemporaryFile("w") as text:
            print(TEXT, file=text, flush=True)
            weights, draft = llama.granite(options.peer_dir, "bf16"), base.with_suffix(".draft")
            perplexity(program, weights, draft, "-f", text.name, "--chunks", options.chunks)
        draft.replace(base)
    for kind in options.types:
        weights = llama.granite(options.peer_dir, kind)
        report = perplexity(program, weights, base, "--kl-divergence")
        ours, theirs = divergences(weights, base), float(re.findall(r"Mean +KLD: +(\S+)", report)[0])
        mean, error = ours.mean(), ours.std() / len(ours) ** 0.5
        print(f"{kind}: gpud {mean:.5f} ± {error:.5f}, llama.cpp {theirs:.5f}, ratio {mean / theirs:.2f}", flush=True)


if __name__ == "__main__":
    main()
