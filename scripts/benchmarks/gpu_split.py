"""One GPU with room for a quarter or a half of the experts, beside host memory: the cache, and streamed prompts.

The even split has whole layers on the GPU and the others on the CPU, as when the host has no room for more.
"""

import argparse
import contextlib
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from gpud.checkpoint.manifest import read_manifest
from scripts.benchmarks import gpu_limits, llama, shifting_gguf
from scripts.benchmarks.timing import fresh_prompt, spread
from tests.support.daemons import DEVICE, Daemon, Daemons, wait_for

ROUNDS, STEP_TOKENS = 3, 2048
Contender = Daemon | llama.Server


def seconds_to_answer(server: Contender, prompt: list[int], tokens: int) -> float:
    began = time.perf_counter()
    reply = server.post("/v1/completions", {"prompt": prompt, "max_tokens": tokens, "temperature": 0})
    assert reply.json()["usage"]["completion_tokens"] == tokens, reply.text
    return time.perf_counter() - began


def rates(server: Contender, title: str, options: argparse.Namespace) -> tuple[float, float]:
    """Tokens a second of one stream, which goes on through the texts from round to round, and of a long prompt."""
    starts = [shifting_gguf.FIRST + n * options.tokens for n in range(ROUNDS)]
    steps = len(shifting_gguf.picks())
    prompts = [[shifting_gguf.FIRST + n for n in fresh_prompt(options.prompt, steps)] for _ in range(ROUNDS + 1)]
    seconds_to_answer(server, prompts.pop(), 8)
    prefill = [options.prompt / seconds_to_answer(server, prompt, 1) for prompt in prompts]
    decode = [options.tokens / seconds_to_answer(server, [start], options.tokens) for start in starts]
    print(f"  {title}: one stream {spread(decode, 0)}, prefill {spread(prefill, 0)} tokens a second", flush=True)
    return statistics.median(decode), statistics.median(prefill)


@contextlib.contextmanager
def serving(daemons: Daemons, weights: Path, devices: str, context: int) -> Iterator[Daemon]:
    daemon = daemons.start(f"daemon-{len(daemons.all)}", devices=devices, settle_seconds=600)
    daemon.deploy(weights, max_context=context, speculation="off")
    yield daemon
    daemon.stop()


def llama_settings(layers: int, part: int, room: int) -> list[str]:
    cache = f"--cpu-moe --moe-cache-mib {room // 2**20} --moe-cache-cpu-share"
    return [f"--n-cpu-moe {layers - layers // part}", *(f"{cache} {share}" for share in (0, 0.5, 1))]


def compare(daemons: Daemons, weights: Path, part: int, instance_bytes: int, options: argparse.Namespace) -> None:
    manifest, context = read_manifest(weights.parent, weights.name), options.prompt + 32
    room, slack = manifest.expert_bytes // part, 4 * manifest.spec.expert_bytes(0)
    gpu = f"{options.device}={instance_bytes + room}"
    print(f"room for 1/{part} of the experts:")
    with serving(daemons, weights, f"{gpu},cpu={manifest.expert_bytes - room + slack}", context) as daemon:
        even, _ = rates(daemon, "even split", options)
    with serving(daemons, weights, f"{gpu},cpu={manifest.expert_bytes + slack}", context) as daemon:
        wait_for(lambda: "caches the host's experts" in daemon.log, 60, lambda: daemon.log)
        decode, prefill = rates(daemon, "cache", options)
        print(*(f"  {line}" for line in daemon.get("/metrics").text.splitlines() if "_cache_" in line[:20]), sep="\n")
    print(f"  one stream is {decode / even:.2f}x the even split")
    one_pass = (manifest.expert_bytes - room) / gpu_limits.measure(options.device)[1]
    print(f"  prefill is {prefill * one_pass / STEP_TOKENS:.0%} of a pinned copy for each step,", end=" ")
    print(f"and {prefill * one_pass / options.prompt:.0%} of a single one for the whole prompt")
    peers = []
    for setting in llama_settings(options.layers, part, room) if options.llama else ():
        arguments = f"-ngl 999 -fa on -b {STEP_TOKENS} -ub {STEP_TOKENS} {setting}".split()
        with contextlib.closing(llama.Server(options.llama, weights, context, 1, arguments)) as server:
            peers.append(rates(server, f"llama.cpp {setting}", options)[0])
    print(f"  one stream is {decode / max(peers):.2f}x llama.cpp's best" if peers else "  llama.cpp was not run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12, help="each takes 0.4 GB of TMPDIR, and as much memory")
    parser.add_argument("--device", default=DEVICE if DEVICE != "cpu" else "cuda:0")
    parser.add_argument("--tokens", type=int, default=1024, help="of each answer")
    parser.add_argument("--prompt", type=int, default=8192)
    parser.add_argument("--llama", type=Path, help="a llama-server that was built for CUDA")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Daemons(folder) as daemons:
        shifting_gguf.write(weights := Path(folder) / "shifting.gguf", options.layers)
        probe = daemons.start("probe", devices=f"{options.device},cpu")
        body = {"source": str(weights), "dry_run": True, "max_context": options.prompt + 32}
        instance_bytes = max(each["instance_bytes"] for each in probe.call("POST", "/api/v1/models", body)["devices"])
        probe.stop()
        for part in (4, 2):
            compare(daemons, weights, part, instance_bytes, options)


if __name__ == "__main__":
    main()
