"""The real Granite model through each interface that users call, on small and large inputs."""

import argparse
import re
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from scripts.benchmarks.timing import decode_rate, fresh_prompt, prefill_rate, spread
from tests.support.daemons import GRANITE, Daemon, Daemons, wait_for

VOCAB, NAME = 49155, "granite"
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "presence_penalty": 0.5, "logprobs": 5}


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def redeploy(controller: Daemon) -> float:
    controller.request("DELETE", f"/api/v1/models/{NAME}")
    wait_for(lambda: not any(d["used_bytes"] for worker in controller.items("workers") for d in worker["devices"]))
    return seconds(lambda: controller.deploy(GRANITE, name=NAME, max_context=8192, speculation="off"))


def answer_rate(daemon: Daemon, **fields: object) -> float:
    body = {"prompt": fresh_prompt(1, VOCAB), "max_tokens": 48, "ignore_eos": True, "temperature": 0}
    return 48 / seconds(lambda: daemon.call("POST", "/v1/completions", body | fields))


def next_turn(daemon: Daemon) -> float:
    """How many times sooner a prompt of 1,024 tokens is answered, when all but 32 of them have been seen."""
    start = fresh_prompt(992, VOCAB)
    first, second = (
        seconds(partial(daemon.call, "POST", "/v1/completions", {"prompt": start + end, "max_tokens": 1}))
        for end in (fresh_prompt(32, VOCAB), fresh_prompt(32, VOCAB))
    )
    return first / second


def first_token(daemon: Daemon) -> float:
    return 1000 / prefill_rate(daemon, 1, VOCAB)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds

    def show(title: str, measure: Callable[[], float], digits: int = 1) -> None:
        print(f"{title}: {spread((measure() for _ in range(rounds)), digits)}", flush=True)

    with tempfile.TemporaryDirectory() as folder, Daemons(folder) as daemons:
        controller = daemons.start("controller", "--no-worker")
        join = partial(daemons.start, devices="cpu=4GiB", join=controller.url)
        worker = join("cold", env={"NUMBA_CACHE_DIR": str(Path(folder) / "kernels")})
        print(f"first deploy, which compiles the kernels: {redeploy(controller):.1f} s", flush=True)
        show("deploy again, s", partial(redeploy, controller), 2)
        for streams in (1, 8, 32):
            show(f"decode, {streams} streams, tokens a second", partial(decode_rate, worker, 4, 32, VOCAB, streams))
        show("decode through the controller", partial(decode_rate, controller, 4, 32, VOCAB))
        show("top-p, a penalty and logprobs / greedy", lambda: answer_rate(worker, **SAMPLED) / answer_rate(worker), 2)
        show("first token, added by the controller, ms", lambda: first_token(controller) - first_token(worker))
        for length in (19, 300, 3000):
            show(f"prefill, {length} tokens", partial(prefill_rate, worker, length, VOCAB))
        show("a repeated prefix / a new one", partial(next_turn, worker))
        for path in ("/api/v1/models", f"/api/v1/models/{NAME}/experts", "/api/v1/events", "/metrics"):
            show(f"GET {path}, ms", lambda path=path: 1000 * seconds(partial(controller.get, path)))
        show("gpud verify, s", lambda: seconds(partial(controller.cli, "verify", NAME)))

        controller.call("DELETE", f"/api/v1/models/{NAME}")
        worker.stop()
        worker = join("fetching", local_weights=False)
        redeploy(controller)
        print("fetched from the controller:", re.findall(r"loaded \d+ experts .*", worker.log)[0])


if __name__ == "__main__":
    main()
