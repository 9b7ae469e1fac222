"""What a benchmark asks, and when. The same seed gives the same load."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from gpud.bench.messages import BenchmarkOrder
from gpud.bench.records import Benchmark
from gpud.bench.sharegpt import read_openings
from gpud.errors import Invalid

# Without the model's tokenizer: ids that every vocabulary has, past the usual special ones, and a token's usual size.
_PLAIN_IDS = range(3, 256)
_TOKEN_BYTES = 4


class Question(NamedTuple):
    prompt: str | list[int]
    max_tokens: int


def schedule(benchmark: Benchmark) -> list[float]:
    """When each request is due, in seconds after the first."""
    steps = np.arange(benchmark.total_requests, dtype=float)
    if benchmark.arrival == "poisson":
        steps[1:] = np.random.default_rng([benchmark.seed, 1]).exponential(size=len(steps) - 1).cumsum()
    due: list[float] = (steps / benchmark.request_rate).tolist()
    return due


def questions(order: BenchmarkOrder, dataset: bytes) -> Iterator[Question]:
    """Without end. All slow work is done before this returns."""
    benchmark, rng = order.benchmark, np.random.default_rng([order.benchmark.seed, 0])
    try:
        tokenizer = Tokenizer.from_str(order.tokenizer) if order.tokenizer else None
    except Exception as error:  # the library raises no narrower class
        raise Invalid(f"the tokenizer.json of {benchmark.model}: {error}") from None
    if benchmark.dataset == "random":
        return _random(benchmark, tokenizer, rng)
    try:
        return itertools.cycle(_conversations(order, dataset, tokenizer, rng))
    except Invalid as error:
        raise Invalid(f"dataset {benchmark.dataset_path}: {error}") from None


def _random(benchmark: Benchmark, tokenizer: Tokenizer | None, rng: np.random.Generator) -> Iterator[Question]:
    """Token ids, since a text would be tokenised to another length. Each id takes its turn as the first."""
    assert benchmark.input_tokens and benchmark.output_tokens
    ids = np.array(_PLAIN_IDS)
    if tokenizer:
        ids = np.array(sorted(tokenizer.get_vocab().values() - tokenizer.get_added_tokens_decoder().keys()))
    rest, firsts = benchmark.input_tokens - 1, itertools.cycle(rng.permutation(ids).tolist())
    return (Question([first, *rng.choice(ids, rest).tolist()], benchmark.output_tokens) for first in firsts)


def _conversations(
    order: BenchmarkOrder, dataset: bytes, tokenizer: Tokenizer | None, rng: np.random.Generator
) -> list[Question]:
    benchmark, openings, found = order.benchmark, read_openings(dataset), []
    if tokenizer:
        tokenizer.no_truncation()
        tokenizer.no_padding()

    def length(text: str, special: bool) -> int:
        if tokenizer:
            return len(tokenizer.encode(text, add_special_tokens=special))
        return -(-len(text.encode()) // _TOKEN_BYTES)

    if not (benchmark.output_tokens or any(opening.answer for opening in openings)):
        raise Invalid("no question has an answer from `gpt` to take the length from; set output_tokens")
    for index in rng.permutation(len(openings)):
        question, answer = openings[index]
        read, written = length(question, True), benchmark.output_tokens or length(answer, False)
        if written and read <= (benchmark.input_tokens or read) and read + written <= (order.context or read + written):
            found.append(Question(question, written))
            if len(found) == benchmark.total_requests:
                break
    if not found:
        limits = [f"input_tokens ({benchmark.input_tokens})"] if benchmark.input_tokens else []
        limits += [f"the model's context ({order.context} tokens)"] if order.context else []
        raise Invalid(f"none of its {len(openings)} conversations fits {' and '.join(limits)}")
    return found
