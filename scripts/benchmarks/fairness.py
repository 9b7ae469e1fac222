"""What one key's worst requests cost another key's streams and health checks, and the daemon in memory."""

import argparse
import contextlib
import copy
import functools
import json
import multiprocessing
import random
import re
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from gpud.api.app import MAX_BODY_BYTES
from scripts.benchmarks.timing import fresh_prompt, token_times
from tests.support import hogs
from tests.support.daemons import GRANITE, Daemon, Daemons
from tests.support.hogs import Abuse, Hog

PROMPT_TOKENS, ANSWER_TOKENS = 32, 8
ORDINARY = "one ordinary stream"
MOST_TIMES = 3
BUDGET_BYTES, ALLOWANCE_BYTES = 4 * 2**30, 2**30
"""The daemon may grow by the allowance, over what it took when the model was ready."""
STACK_BYTES = 320 * 8 * 2**20
"""The cap counts each thread's stack in full, though it touches little of it."""


def abuses(context: int, vocab: int, hidden: int) -> dict[str, Abuse]:
    def completion(length: int, **fields: Any) -> Callable[[], bytes]:
        """Each request has a new prompt."""
        fields = {"stream": True, "ignore_eos": True, "max_tokens": context // 2} | fields
        return lambda: json.dumps(fields | {"prompt": fresh_prompt(length, vocab)}).encode()

    def forward() -> bytes:
        ids = np.arange(2048 * 2).reshape(2048, 2) % 8
        arrays = {"hidden_states": np.ones((2048, hidden), np.float32), "topk_weights": np.ones(ids.shape, np.float32)}
        return safetensors.numpy.save(arrays | {"topk_ids": ids})

    sampling = {
        "logit_bias": dict.fromkeys(map(str, range(min(vocab, 2**14))), 1),
        "stop": [f"{n:02}" * 512 for n in range(64)],
        "temperature": 100,
        "top_k": vocab - 1,
        "top_p": 0.001,
        "repetition_penalty": 2,
        "logprobs": 20,
    }
    text = functools.cache(lambda: hogs.longest_text(MAX_BODY_BYTES))
    return {
        ORDINARY: Abuse(completion(PROMPT_TOKENS)),
        "128 choices, the costliest sampling": Abuse(completion(PROMPT_TOKENS, n=128, **sampling)),
        "128 choices of a long prompt": Abuse(completion(context // 2, n=128)),
        "128 choices with logprobs, not streamed": Abuse(completion(PROMPT_TOKENS, n=128, logprobs=20, stream=False)),
        "a prompt that fills the cache": Abuse(completion(context - 1, max_tokens=1)),
        "300 streams that nobody reads": Abuse(completion(PROMPT_TOKENS, logprobs=20), 300, manner="never reads"),
        "8 bodies of two million lists": Abuse(functools.cache(hogs.too_many_lists), 8),
        "8 bodies of the costliest values": Abuse(functools.cache(hogs.costliest_values), 8),
        "8 bodies of 64 MiB of text": Abuse(text, 8),
        "8 chats of 16,384 messages": Abuse(functools.cache(hogs.most_messages), 8, "/v1/chat/completions"),
        "8 uploads that stall at 64 MiB": Abuse(text, 8, manner="stalls"),
        "32 connections of small bad requests": Abuse(lambda: b'{"prompt": ""}', 32),
        "48 forward calls of 2,048 tokens": Abuse(
            functools.cache(forward),
            48,
            "/api/v1/models/model/layers/0/forward",
            content_type="application/octet-stream",
        ),
    }


def with_key(daemon: Daemon, name: str) -> Daemon:
    caller = copy.copy(daemon)
    caller.token = daemon.call("POST", "/api/v1/keys", {"name": name})["key"]
    return caller


@contextlib.contextmanager
def suffering(caller: Daemon, abuse: Abuse) -> Iterator[dict[int, int]]:
    """From a process of its own, so that it does not hold up the timing. Afterwards the dict has its statuses."""

    def run(pipe: Connection) -> None:
        abuse.body()
        pipe.send("begun")
        with contextlib.closing(Hog(caller.url, caller.token, abuse)) as hog:
            pipe.recv()
        pipe.send(hog.statuses)

    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=run, args=[theirs], daemon=True)
    process.start()
    ours.recv()
    statuses: dict[int, int] = {}
    try:
        yield statuses
    finally:
        ours.send("stop")
        statuses.update(ours.recv())
        process.join()


def memory_bytes(daemon: Daemon, name: str) -> int:
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(status.split(f"{name}:")[1].split()[0]) * 1024


def health_seconds(daemon: Daemon) -> float:
    began = time.perf_counter()
    assert daemon.get("/healthz").ok
    return time.perf_counter() - began


def observe(caller: Daemon, vocab: int, repeats: int) -> tuple[list[list[float]], list[float]]:
    """The times of its streams' tokens, and those of health checks. A stream that is not whole raises."""
    streams, checks = [], []
    for _ in range(repeats):
        for _ in range(random.randint(2, 8)):  # so as to come at any moment of a step
            time.sleep(0.05)
            checks.append(health_seconds(caller))
        streams.append(token_times(caller, fresh_prompt(PROMPT_TOKENS, vocab), ANSWER_TOKENS))
    return streams, checks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--vocab", type=int, default=49152, help="at most the model's")
    parser.add_argument("--hidden", type=int, default=1024, help="the model's")
    parser.add_argument("--context", type=int, default=2048)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--only", default="", help="a regular expression for the rows' names")
    options = parser.parse_args()
    rows = abuses(options.context, options.vocab, options.hidden)
    with tempfile.TemporaryDirectory() as folder, Daemons(Path(folder)) as daemons:
        daemon = daemons.start(devices=f"cpu={BUDGET_BYTES}", require_token="true")
        daemon.token = (daemon.folder / "admin.token").read_text().strip()
        daemon.deploy(options.model, name="model", max_context=options.context, speculation="off")
        light = with_key(daemon, "light")
        ready = memory_bytes(daemon, "VmRSS")
        cap = memory_bytes(daemon, "VmData") + ALLOWANCE_BYTES + STACK_BYTES
        resource.prlimit(daemon.process.pid, resource.RLIMIT_DATA, (cap, cap))
        print(f"With the model ready, the daemon takes {ready / 1e6:.0f} MB.\n")
        print("| Beside | First token, ms | Slowest | Times the first row | Next token | Slowest `/healthz` ", end="")
        print("| Most growth, MB | Its statuses |\n|---|---|---|---|---|---|---|---|")
        medians, misses = {}, []
        for name in (name for name in rows if name == ORDINARY or re.search(options.only, name)):
            Path(f"/proc/{daemon.process.pid}/clear_refs").write_text("5")  # forgets the peak
            heavy = with_key(daemon, f"heavy-{len(medians)}")  # a new one, which has not used up its share yet
            with suffering(heavy, rows[name]) as statuses:
                streams, checks = observe(light, options.vocab, options.repeats)
            growth = memory_bytes(daemon, "VmHWM") - ready
            firsts = [1000 * times[0] for times in streams]
            medians[name] = first = statistics.median(firsts)
            following = 1000 * statistics.median(times[-1] - times[0] for times in streams) / (ANSWER_TOKENS - 1)
            figures = f"{first:.0f} | {max(firsts):.0f} | {first / medians[ORDINARY]:.1f} | {following:.0f}"
            figures += f" | {1000 * max(checks):.0f} | {growth / 1e6:.0f} | {', '.join(map(str, sorted(statuses)))}"
            print(f"| {name} | {figures} |", flush=True)
            if first > MOST_TIMES * medians[ORDINARY] or growth > ALLOWANCE_BYTES or max(statuses, default=0) >= 500:
                misses.append(name)
        if misses:
            sys.exit(f"missed the targets beside: {'; '.join(misses)}")


if __name__ == "__main__":
    main()
