"""Models on the CPU, through HTTP, beside ik_llama.cpp and llama.cpp on the same file.

Machines speed up and slow down from minute to minute, so the contenders take turns and each round has its own ratio.
A peer runs with each of its settings, and each figure takes the one that is best for it.
"""

import argparse
import contextlib
import re
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from gpud.checkpoint.manifest import Manifest, read_manifest
from gpud.checkpoint.source import Repository, cached_folder
from gpud.worker.hardware.hardware import usable_cores
from scripts.benchmarks import llama, random_gguf
from scripts.benchmarks.timing import fresh_prompt, spread
from tests.support.daemons import GRANITE, Daemon, Daemons

TOKENS, STREAMS = 64, 8
IK_SETTINGS = ["", "-rtr", "-muge -mqkv -ub 2048"]
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2"}
Contender = Daemon | llama.Server


def request(server: Contender, length: int, tokens: int, vocab: int) -> tuple[float, float]:
    """The seconds until the first token of an answer, and until its end."""
    return answer_times(server, fresh_prompt(length, vocab), tokens)


def answer_times(server: Contender, prompt: str | list[int], tokens: int) -> tuple[float, float]:
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    began = time.perf_counter()
    with server.post("/v1/completions", body, stream=True) as reply:
        events = [
            (time.perf_counter() - began, line) for line in reply.iter_lines(chunk_size=None) if b'"choices"' in line
        ]
    counts = [re.search(rb'"completion_tokens": ?(\d+)', line) for _, line in events]
    assert [int(count[1]) for count in counts if count][-1:] == [tokens], (reply.status_code, events[-1:])
    return events[0][0], events[-1][0]


def one_stream(server: Contender, lengths: list[int], vocab: int) -> Iterator[tuple[str, float]]:
    for length in (8, *lengths):
        first, last = request(server, length, TOKENS + 1, vocab)
        if length in lengths:
            yield f"prefill, {length}", length / first
        yield f"decode at {length}" if length in lengths else "decode", TOKENS / (last - first)


def many_streams(server: Contender, vocab: int) -> Iterator[tuple[str, float]]:
    with ThreadPoolExecutor(STREAMS) as pool:
        began = time.perf_counter()
        list(pool.map(lambda _: request(server, 2, TOKENS, vocab), range(STREAMS)))
        yield f"{STREAMS} streams", STREAMS * TOKENS / (time.perf_counter() - began)


def read_rate(memory: np.ndarray) -> float:
    """Bytes a second that all cores can read."""
    with ThreadPoolExecutor(threads := usable_cores()) as pool:
        began = time.perf_counter()
        list(pool.map(np.max, np.array_split(memory, threads) * 8))
        return 8 * memory.nbytes / (time.perf_counter() - began)


def bytes_per_token(manifest: Manifest) -> int:
    """Of the weights that a step reads. Of an embedding that is not the head, it reads one row."""
    dense, spec = manifest.layout.dense, manifest.spec
    unread = dense["embedding"].size if "head" in dense else 0
    return manifest.dense_bytes - unread + manifest.expert_bytes * spec.top_k // spec.experts


def peak_memory(daemon: Daemon) -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{daemon.process.pid}/status").read_text())[0])


def find_weights(model: str, folder: Path) -> tuple[Path, Path]:
    """gpud's source, and the peers' file."""
    if model == "bf16":
        return cached_folder(Repository(GRANITE, None)), llama.granite(folder, "bf16")
    shape, _, kind = model.rpartition(":")
    path = folder / f"random-{shape}-{kind}.gguf" if shape else llama.granite(folder, kind)
    if not path.exists():
        random_gguf.write(path, random_gguf.SHAPES[shape], kind)
    return path, path


def start_peers(
    options: argparse.Namespace, weights: Path, context: int, streams: int, stack: contextlib.ExitStack
) -> dict[tuple[str, str], Contender]:
    """By peer and setting."""
    programs = {("ik_llama.cpp", setting): options.ik for setting in options.ik_settings if options.ik}
    if options.llama:
        programs["llama.cpp", ""] = llama.build(options.peer_dir, "llama-server")
    servers = {
        key: llama.Server(program, weights, context, streams, key[1].split()) for key, program in programs.items()
    }
    return {key: stack.enter_context(contextlib.closing(server)) for key, server in servers.items()}


def compare(model: str, options: argparse.Namespace, daemons: Daemons) -> None:
    source, weights = find_weights(model, options.peer_dir)
    manifest = read_manifest(source) if source.is_dir() else read_manifest(source.parent, source.name)
    longest = max(options.lengths) + 2 * TOKENS
    resident, vocab = manifest.dense_bytes + manifest.expert_bytes, manifest.spec.vocab
    settings = {"devices": f"cpu={resident + 3 * 2**30}", "cpu_bf16_prefill": options.bf16_prefill}
    ours = daemons.start("ours", env=AVX2 if options.avx2 else None, **settings)
    ours.call("DELETE", "/api/v1/models/" + ours.deploy(source, max_context=longest)["name"])  # which warms the caches
    ours.stop()
    ours.start()
    began = time.perf_counter()
    ours.deploy(source, max_context=longest, speculation="off")  # answers to random prompts run in loops
    deploy_seconds, gpuds = time.perf_counter() - began, {("gpud", ""): ours}
    if options.baseline:
        launcher, path = (sys.executable, "-P", "-m", "gpud"), {"PYTHONPATH": str(options.baseline.resolve())}
        gpuds["baseline", ""] = daemons.start("baseline", launcher=launcher, env=path, **settings)
        name = gpuds["baseline", ""].deploy(source, max_context=longest)["name"]
        gpuds["baseline", ""].request("PATCH", f"/api/v1/models/{name}", {"speculation": "off"})  # if it has drafts

    rates: dict[str, dict[tuple[str, str], list[float]]] = defaultdict(lambda: defaultdict(list))
    memory = np.ones(2**27, np.int64)
    for context, streams in [(longest, 1), *([(2 * TOKENS, STREAMS)] if options.streams else [])]:
        with contextlib.ExitStack() as stack:
            servers = gpuds | start_peers(options, weights, context, streams, stack)
            for server in servers.values():
                request(server, 64, 2, vocab)
            for _ in range(options.rounds):
                if streams == 1:
                    rates["decode"]["memory's limit", ""].append(read_rate(memory) / bytes_per_token(manifest))
                for key, server in servers.items():
                    for case, rate in (
                        one_stream(server, options.lengths, vocab) if streams == 1 else many_streams(server, vocab)
                    ):
                        rates[case][key].append(rate)

    print(f"{model}: tokens a second, as median (least to most) of {options.rounds} rounds on {usable_cores()} cores")
    for case, contenders in rates.items():
        show(case, contenders)
    cache = longest * manifest.kv_token_bytes
    print(f"deploy: {deploy_seconds:.2f} s; weights: {resident / weights.stat().st_size:.3f}x the file")
    print(
        f"peak memory beyond the weights and the KV cache in use: {(peak_memory(ours) - resident - cache) / 1e9:.2f} GB"
    )


def show(case: str, rates: dict[tuple[str, str], list[float]]) -> None:
    ours = np.array(rates.pop(("gpud", "")))
    print(f"  {case:16}{spread(ours)}")
    for peer in dict.fromkeys(name for name, _ in rates):
        best = max((key for key in rates if key[0] == peer), key=lambda key: np.median(rates[key]))
        print(f"    {' '.join(best):38}{spread(rates[best]):28}ratio {spread(ours / rates[best], 2)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    shapes = ", ".join(random_gguf.SHAPES)
    parser.add_argument(
        "models",
        nargs="*",
        default=["Q4_K_M"],
        help=f"Granite as bf16 or a GGUF type; or SHAPE:TYPE, random, for {shapes}",
    )
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's llama-server, built for this processor")
    parser.add_argument("--ik-settings", nargs="+", default=IK_SETTINGS, help="each is some options, in one string")
    parser.add_argument("--llama", action=argparse.BooleanOptionalAction, default=True, help="llama.cpp as a peer")
    parser.add_argument("--baseline", type=Path, help="a checkout of another gpud, as a peer")
    parser.add_argument("--lengths", type=int, nargs="+", default=[512, 4096], help="of the prompts")
    parser.add_argument("--streams", action=argparse.BooleanOptionalAction, default=True, help=f"{STREAMS} at once")
    parser.add_argument("--avx2", action="store_true", help="keep gpud to AVX2; --ik should be built so too")
    parser.add_argument("--bf16-prefill", action="store_true", help="turn cpu_bf16_prefill on")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer-dir", type=Path, default=Path("build/peers"), help="for llama.cpp and the GGUF files")
    options = parser.parse_args()
    options.peer_dir = options.peer_dir.resolve()
    options.peer_dir.mkdir(parents=True, exist_ok=True)
    for model in options.models:
        with tempfile.TemporaryDirectory() as folder, Daemons(folder) as daemons:
            compare(model, options, daemons)


if __name__ == "__main__":
    main()
