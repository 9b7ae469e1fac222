"""Records which experts the real Granite model picks for each token of its answers, on sixteen kinds of text.

The result is `tests/data/granite/routing.npz`: for each kind, uint8 [tokens, layers, top k], the weightiest first.
"""

import argparse
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from gpud.device.batch import Run
from gpud.device.cpu.device import CpuDevice
from gpud.device.interface import PAGE_TOKENS, Phase
from gpud.engine.model.decoder import Decoder
from scripts.benchmarks import divergence, llama
from tests.support.daemons import Daemons
from tests.support.routing import JUDGING, RECORDING, TUNING

TOKENS = 384
PROMPTS = {
    "story": "Write a long story about a lighthouse keeper who finds a locked box on the beach.",
    "python": "Write a Python module with a class for a least-recently-used cache, and unit tests for it.",
    "algebra": "Solve 3x + 2y - z = 4, x - y + 2z = 7 and 2x + y + z = 6 by elimination. Show every step.",
    "german": "Erkläre ausführlich auf Deutsch, wie ein Gesetz im Bundestag zustande kommt.",
    "json": "Write a JSON array of ten invoices, each with an id, a date, a currency and three line items.",
    "history": "Write a long essay on why the western Roman empire fell.",
    "shell": "Write a long Bash script that backs up a folder, rotates old backups and logs each step.",
    "recipe": "Give detailed recipes for a dinner of three courses, with quantities.",
    "contract": "Draft a full rental agreement for a flat, with numbered clauses.",
    "rust": "Write a Rust program that parses and evaluates arithmetic expressions with brackets.",
    "chinese": "请用中文详细介绍长江的地理、历史和经济意义。",
    "sql": "Write SQL for a shop's tables of customers, orders and products, and five queries with joins.",
    "medicine": "Explain in detail how the kidneys regulate blood pressure, and which drugs act on that.",
    "html": "Write a complete HTML page with CSS for a bakery, with a menu and a contact form.",
    "spanish": "Escribe una guía detallada para visitar Andalucía en siete días.",
    "physics": "Derive the period of a pendulum from its Lagrangian, with every equation in LaTeX.",
}


def answers(weights: Path) -> dict[str, tuple[list[int], list[int]]]:
    """Each kind's prompt and answer, as tokens."""
    found = {}
    with tempfile.TemporaryDirectory() as folder, Daemons(folder) as daemons:
        daemon = daemons.start(devices="cpu=4GiB")
        daemon.deploy(weights, name="granite", max_context=1024, speculation="off")
        for kind in (*TUNING, *JUDGING):
            body = {"model": "granite", "messages": [{"role": "user", "content": PROMPTS[kind]}], "seed": 1}
            body |= {"temperature": 0.7, "max_tokens": TOKENS, "return_token_ids": True}
            (choice,) = daemon.call("POST", "/v1/chat/completions", body)["choices"]
            found[kind] = choice["prompt_token_ids"], choice["token_ids"]
    return found


def routing(decoder: Decoder, prompt: list[int], answer: list[int]) -> np.ndarray:
    layers, route = [], CpuDevice.route

    def noting(*arguments: object, **options: object) -> tuple[np.ndarray, np.ndarray]:
        ids, weights = route(*arguments, **options)
        layers.append(np.take_along_axis(ids, np.argsort(-weights), 1)[-len(answer) :])
        return ids, weights

    pages = np.arange(divergence.CHUNK // PAGE_TOKENS, dtype=np.int32)
    with mock.patch.object(CpuDevice, "route", noting):
        decoder.step([Run(prompt + answer, 0, pages, Phase.PREFILL, len(answer))])
    return np.stack(layers, 1).astype(np.uint8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-dir", type=Path, default=Path("build/peers"), help="for the GGUF files")
    weights = llama.granite(parser.parse_args().peer_dir, "Q8_0").resolve()
    texts, decoder = answers(weights), divergence.load(weights)
    np.savez_compressed(RECORDING, **{kind: routing(decoder, *text) for kind, text in texts.items()})
    print({kind: len(answer) for kind, (_, answer) in texts.items()})


if __name__ == "__main__":
    main()
