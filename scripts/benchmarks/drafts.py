"""Drafts on the real Granite model, through HTTP, against `speculation: off` and ik_llama.cpp.

The contenders take turns, and each round has its own ratio. Answers are greedy, and gpud's two must be the same. A rate
counts the tokens after each answer's first, so it leaves the prompt out. One deployment is switched on and off, since
two can differ by a tenth with where their weights happen to lie.
"""

import argparse
import contextlib
import json
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from scripts.benchmarks import llama
from scripts.benchmarks.timing import spread
from tests.support.cluster import metric
from tests.support.daemons import Daemon, Daemons

MODEL, CONTEXT = "granite", 2048
IK_SETTINGS = ["-rtr"]
"""Add its own drafts as "--spec-type ngram-simple:n_max=16,ngram_size_n=3". With those it has stalled on the edits."""

PYTHON = '''def load_orders(path, limit=100):
    """Read orders from a CSV file, skipping the ones that were cancelled."""
    result = []
    with open(path, newline="") as handle:
        for row in csv.DictReader(handle):
            if row["status"] == "cancelled":
                continue
            price = float(row["price"]) * int(row["quantity"])
            result.append({"id": row["id"], "customer": row["customer"], "total": price})
            if len(result) >= limit:
                break
    result.sort(key=lambda order: order["total"], reverse=True)
    return result
'''
JAVASCRIPT = """async function fetchUser(id, retries = 3) {
  for (let attempt = 0; attempt < retries; attempt++) {
    const response = await fetch(`/api/users/${id}`, { headers: { Accept: "application/json" } });
    if (response.ok) {
      const user = await response.json();
      console.log("loaded user", user.name);
      return user;
    }
    console.log("request failed with status", response.status);
    await new Promise((resolve) => setTimeout(resolve, 500 * 2 ** attempt));
  }
  throw new Error(`could not load user ${id}`);
}
"""
TOPICS = [
    f"{form} {subject}."
    for form in ("Write a short story about", "Write an essay on", "Tell a child about", "Write a letter about")
    for subject in (
        "a lighthouse",
        "the tides",
        "baking bread",
        "a long train ride",
        "bees",
        "old maps",
        "snow",
        "jazz",
    )
]


def chat(*turns: tuple[str, str]) -> str:
    """By Granite's template, so that each contender gets the same tokens."""
    texts = (f"<|start_of_role|>{role}<|end_of_role|>{text}<|end_of_text|>\n" for role, text in turns)
    return "".join(texts) + "<|start_of_role|>assistant<|end_of_role|>"


def edit(wish: str, language: str, code: str) -> str:
    return chat(("user", f"```{language}\n{code}```\n\n{wish}"))


def call_again(name: str, wish: str, arguments: dict[str, object], key: str, values: list[str]) -> str:
    """A conversation in which the tool has been called for each of the values but the last."""
    types = {str: "string", int: "integer", bool: "boolean", list: "array"}
    properties = {field: {"type": types[type(value)]} for field, value in ({key: ""} | arguments).items()}
    tool = {"name": name, "parameters": {"type": "object", "properties": properties, "required": list(properties)}}
    turns = [("tools", json.dumps([tool], indent=4))]
    for value in values[:-1]:
        call = json.dumps([{"name": name, "arguments": {key: value} | arguments}])
        turns += [("user", wish.format(value)), ("assistant", f"<|tool_call|>{call}"), ("tool_response", '"done"')]
    return chat(*turns, ("user", wish.format(values[-1])))


class Case(NamedTuple):
    prompts: list[str]
    max_tokens: int
    at_once: bool = False


TESTS = {"options": ["--maxfail=1", "--tb=short", "--quiet"], "working_directory": "/srv/shop/backend", "timeout": 300}
FORECAST = {"units": "metric", "days": 7, "fields": ["temperature", "precipitation", "wind_speed"], "hourly": False}
CASES = {
    "edits": Case(
        [
            edit("Rewrite this function with the variable `result` renamed to `orders`.", "python", PYTHON),
            edit("Rewrite this function with type hints.", "python", PYTHON),
            edit("Convert this function to TypeScript.", "javascript", JAVASCRIPT),
            edit("Rewrite this function so that it uses logger.info instead of console.log.", "javascript", JAVASCRIPT),
        ],
        max_tokens=256,
    ),
    "calls": Case(
        [
            call_again(
                "run_tests", "Run the tests in {}.", TESTS, "path", ["test_cart.py", "test_tax.py", "test_mail.py"]
            ),
            call_again("get_forecast", "What is the forecast for {}?", FORECAST, "city", ["Oslo", "Lima", "Hanoi"]),
        ],
        max_tokens=128,
    ),
    "prose": Case([chat(("user", topic)) for topic in (TOPICS[0], TOPICS[9])], max_tokens=128),
    "streams": Case([chat(("user", topic)) for topic in TOPICS], max_tokens=48, at_once=True),
}


class Answer(NamedTuple):
    text: str
    tokens: int
    first_at: float
    last_at: float


def ask(server: Daemon | llama.Server, model: str, prompt: str, max_tokens: int) -> Answer:
    body = {"model": model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "stream": True}
    with server.post("/v1/completions", body | {"stream_options": {"include_usage": True}}, stream=True) as reply:
        lines = [(time.perf_counter(), line) for line in reply.iter_lines(chunk_size=None) if b'"choices"' in line]
    events = [json.loads(line.removeprefix(b"data:")) for _, line in lines]
    text = "".join(choice["text"] for event in events for choice in event["choices"])
    return Answer(text, events[-1]["usage"]["completion_tokens"], lines[0][0], lines[-1][0])


def run(server: Daemon | llama.Server, model: str, case: Case) -> tuple[float, list[str]]:
    """Tokens a second, and the answers."""
    with ThreadPoolExecutor(len(case.prompts) if case.at_once else 1) as pool:
        answers = list(pool.map(lambda prompt: ask(server, model, prompt, case.max_tokens), case.prompts))
    seconds = sum(answer.last_at - answer.first_at for answer in answers)
    if case.at_once:
        seconds = max(answer.last_at for answer in answers) - min(answer.first_at for answer in answers)
    return sum(answer.tokens - 1 for answer in answers) / seconds, [answer.text for answer in answers]


def drafted(daemon: Daemon) -> np.ndarray:
    names = ("gpud_draft_tokens_total", "gpud_accepted_draft_tokens_total", "gpud_output_tokens_total")
    return np.array([metric(daemon, name, model_name=MODEL) for name in names])


def switch(daemon: Daemon, speculation: str) -> None:
    daemon.call("PATCH", f"/api/v1/models/{MODEL}", {"speculation": speculation})
    time.sleep(0.3)  # for the worker to follow


def compare(name: str, daemon: Daemon, peers: dict[str, llama.Server], options: argparse.Namespace) -> None:
    case, rates, before = CASES[name], defaultdict(list), drafted(daemon)
    contenders = {"auto": daemon, "off": daemon} | (peers if name in ("edits", "calls") else {})
    for turn in range(options.rounds):
        texts = {}
        for key in reversed(contenders) if turn % 2 else contenders:
            if contenders[key] is daemon:
                switch(daemon, key)
            rate, texts[key] = run(contenders[key], MODEL, case)
            rates[key].append(rate)
        assert texts["auto"] == texts["off"]
        assert not any(code in text for code in (PYTHON, JAVASCRIPT) for text in texts["auto"]), "it made no edit"
    checked, right, tokens = drafted(daemon) - before
    ours = np.array(rates.pop("auto"))
    print(f"{name:10}{spread(ours)}; {right:.0f} of {checked:.0f} drafts were right, in {tokens:.0f} tokens")
    for key, theirs in rates.items():
        print(f"  {key:72}{spread(theirs):28}ratio {spread(ours / theirs, 2)}", flush=True)
    if options.show:
        print(*texts["auto"][:2], sep="\n---\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"of {', '.join(CASES)}")
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's llama-server, built for this processor")
    parser.add_argument("--ik-settings", nargs="+", default=IK_SETTINGS, help="each in one string")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--show", action="store_true", help="print the answers")
    parser.add_argument("--peer-dir", type=Path, default=Path("build/peers"), help="for llama.cpp and the GGUF files")
    options = parser.parse_args()
    options.peer_dir.mkdir(parents=True, exist_ok=True)
    weights = llama.granite(options.peer_dir.resolve(), "Q4_K_M")
    with tempfile.TemporaryDirectory() as folder, Daemons(folder) as daemons, contextlib.ExitStack() as stack:
        daemon, peers = daemons.start(devices="cpu=4GiB"), {}
        daemon.deploy(weights, name=MODEL, max_context=4 * CONTEXT)
        ask(daemon, MODEL, "Hello", 8)
        for setting in options.ik_settings if options.ik else ():
            server = llama.Server(options.ik, weights, CONTEXT, 1, setting.split())
            peers[f"ik_llama.cpp {setting}"] = stack.enter_context(contextlib.closing(server))
            ask(server, "", "Hello", 8)
        print(f"Tokens a second, as median (least to most) of {options.rounds} rounds")
        for name in options.cases:
            compare(name, daemon, peers, options)


if __name__ == "__main__":
    main()
