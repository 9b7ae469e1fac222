"""What a JSON schema costs in decode speed. Free and constrained requests take turns on one daemon."""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path

from tests.support.daemons import DEVICE, GRANITE, Daemons

CITY = {"name": {"type": "string"}, "inhabitants": {"type": "integer"}, "history": {"type": "string"}}
ITEM = {"type": "object", "properties": CITY, "required": list(CITY), "additionalProperties": False}
SCHEMA = {"type": "array", "items": ITEM, "minItems": 20}
PROMPT = "List twenty cities as a JSON array, each with its name, inhabitants and history."
CASES = {"free": {}, "constrained": {"structured_outputs": {"json": SCHEMA}}}


def token_gaps(daemon, tokens: int, fields: dict) -> list[float]:
    """In seconds, for one stream."""
    body = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": tokens, "temperature": 0}
    body |= {"stream": True, "return_token_ids": True} | fields
    with daemon.post("/v1/chat/completions", body, stream=True) as stream:
        stream.raise_for_status()
        times = [time.perf_counter() for line in stream.iter_lines(chunk_size=None) if b"token_ids" in line]
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def compare(daemon, tokens: int, rounds: int) -> None:
    gaps: dict[str, list[float]] = {name: [] for name in CASES}
    token_gaps(daemon, tokens, CASES["constrained"])
    for _ in range(rounds):
        for name, fields in CASES.items():
            gaps[name] += token_gaps(daemon, tokens, fields)
    print("| Answer | Median, ms a token | Mean |\n|---|---|---|")
    for name, seconds in gaps.items():
        print(f"| {name} | {statistics.median(seconds) * 1e3:.2f} | {statistics.mean(seconds) * 1e3:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Daemons(Path(folder)) as daemons:
        daemon = daemons.start(devices=f"{DEVICE}=4GiB")
        daemon.deploy(options.model, speculation="off")
        compare(daemon, options.tokens, options.rounds)


if __name__ == "__main__":
    main()
