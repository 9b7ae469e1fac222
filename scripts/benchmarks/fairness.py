"""What one key's worst requests cost another key's streams, and the daemon in memory."""

import argparse
import contextlib
import copy
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scripts.benchmarks.timing import fresh_prompt, token_times
from tests.support.daemons import GRANITE, Daemon, Daemons

PROMPT_TOKENS, ANSWER_TOKENS = 32, 8
ORDINARY = "one ordinary stream"


def loads(context: int, vocab: int) -> dict[str, dict[str, Any]]:
    """A `prompt` is given by its length, so that each request can have a new one."""
    wide = {"prompt": PROMPT_TOKENS, "n": 128, "max_tokens": context // 2}
    sampling = {
        "logit_bias": dict.fromkeys(map(str, range(min(vocab, 2**14))), 1),
        "stop": [f"{n:02}" * 512 for n in range(64)],
        "temperature": 100,
        "top_k": vocab - 1,
        "top_p": 0.001,
        "repetition_penalty": 2,
        "logprobs": 20,
    }
    return {
        ORDINARY: {"prompt": PROMPT_TOKENS, "max_tokens": context // 2},
        "128 choices": wide,
        "128 choices, the costliest sampling": wide | sampling,
        "128 choices of a long prompt": wide | {"prompt": context // 2},
        "a prompt that fills the cache": {"prompt": context - 1, "max_tokens": 1},
    }


def with_key(daemon: Daemon, name: str) -> Daemon:
    caller = copy.copy(daemon)
    caller.token = daemon.call("POST", "/api/v1/keys", {"name": name})["key"]
    return caller


@contextlib.contextmanager
def sending(caller: Daemon, fields: dict[str, Any], vocab: int) -> Iterator[None]:
    """One request after another, for as long as the block lasts."""
    over = threading.Event()

    def send() -> None:
        while not over.is_set():
            body = fields | {"prompt": fresh_prompt(fields["prompt"], vocab), "stream": True, "ignore_eos": True}
            with caller.post("/v1/completions", body, stream=True) as reply:
                assert reply.ok, reply.text
                for _ in reply.iter_content(2**16 if "n" in fields else None):
                    if over.is_set():
                        break

    thread = threading.Thread(target=send)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def peak_megabytes(daemon: Daemon) -> float:
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--vocab", type=int, default=49152, help="at most the model's")
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Daemons(Path(folder)) as daemons:
        daemon = daemons.start(devices="cpu=4GiB", require_token="true")
        daemon.token = (daemon.folder / "admin.token").read_text().strip()
        daemon.deploy(options.model, max_context=options.context)
        heavy, light = with_key(daemon, "heavy"), with_key(daemon, "light")
        print("| Beside | First token, ms | Slowest, ms | Times the first row | Next token, ms | Peak memory, MB |")
        print("|---|---|---|---|---|---|")
        medians = {}
        for name, fields in loads(options.context, options.vocab).items():
            streams = []
            with sending(heavy, fields, options.vocab):
                for _ in range(options.repeats):
                    time.sleep(random.uniform(0.1, 0.4))  # so as to come at any moment of a step
                    streams.append(token_times(light, fresh_prompt(PROMPT_TOKENS, options.vocab), ANSWER_TOKENS))
            firsts = [1000 * times[0] for times in streams]
            medians[name] = first = statistics.median(firsts)
            following = 1000 * statistics.median(times[-1] - times[0] for times in streams) / (ANSWER_TOKENS - 1)
            figures = f"{first:.0f} | {max(firsts):.0f} | {first / medians[ORDINARY]:.1f} | {following:.0f}"
            print(f"| {name} | {figures} | {peak_megabytes(daemon):.0f} |", flush=True)


if __name__ == "__main__":
    main()
