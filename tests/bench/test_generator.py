"""Against a server that misbehaves on request. scripts/benchmarks/generator.py checks the timings."""

import asyncio
import json
import socket
import time

import pytest

from gpud.bench.generator import Generator
from gpud.bench.load import questions
from gpud.bench.statistics import LATE_SECONDS
from gpud.errors import GpudError
from tests.bench.target import TOKEN, Target, generate, make_order
from tests.support.daemons import wait_for

SMALL = {"input_tokens": 7, "output_tokens": 9, "request_rate": 1000, "total_requests": 6}


def run(target, model="works", dataset=b"", **fields):
    with target.serving() as url:
        order = make_order(model, url, **SMALL | fields)
        return asyncio.run(Generator(order, questions(order, dataset), lambda _: None).run())


def counts(outcome):
    return [outcome.results[f"request_{kind}"] for kind in ("total", "successful", "errored", "incomplete")]


def rows(outcome):
    return json.loads(bytes(outcome.raw_metrics))["requests"]


def test_tokens_are_counted_from_usage_and_not_from_chunks():
    with (target := Target(first=0.02, gap=0.005, chunk=4)).serving() as url:
        outcome = generate(make_order(url=url, **SMALL))
    assert counts(outcome) == [6, 6, 0, 0]
    for row in rows(outcome):
        assert (row["input_tokens"], row["output_tokens"]) == (7, 9)
        assert row["sent_at"] + 0.02 <= row["first_token_at"] <= row["last_token_at"] <= row["ended_at"]
        assert row["last_token_at"] >= row["sent_at"] + 0.06
    assert {headers["Authorization"] for headers in target.headers} == {f"Bearer {TOKEN}"}
    assert len({body["cache_salt"] for body in target.bodies}) == 6


def test_the_schedule_does_not_wait_for_replies():
    async def send(order):
        sending = asyncio.create_task(Generator(order, questions(order, b""), lambda _: None).run())
        await asyncio.to_thread(wait_for, lambda: target.open == 300, explain=lambda: target.open)
        assert sending.cancel()

    with (target := Target()).serving() as url:
        asyncio.run(send(make_order("hangs", url, **SMALL | {"total_requests": 300, "timeout_seconds": 600})))


def test_max_concurrency_caps_the_open_requests_and_the_result_says_so():
    outcome = run(target := Target(first=0.1), max_concurrency=2)
    assert target.most_open <= outcome.results["request_concurrency_max"] == 2
    assert outcome.results["request_held"] == 4 and "max_concurrency held 4 requests" in outcome.message


def test_a_generator_that_cannot_keep_up_says_so():
    def slowly(asked):
        for question in asked:
            time.sleep(LATE_SECONDS)
            yield question

    with Target().serving() as url:
        order = make_order(url=url, **SMALL)
        outcome = asyncio.run(Generator(order, slowly(questions(order, b"")), lambda _: None).run())
    assert outcome.results["request_late"] and "the generator fell behind its schedule" in outcome.message


@pytest.mark.parametrize(
    ("manner", "expected", "cause"),
    [
        ("refuses-3", [6, 4, 2, 0], "HTTP 503: out of order"),
        ("fails-3", [6, 4, 2, 0], "the device fell over"),
        ("breaks-3", [6, 4, 0, 2], "the stream broke off"),
        ("uncounted-3", [6, 4, 2, 0], "the stream has no `usage`"),
    ],
)
def test_failures_are_counted_and_stay_out_of_the_latencies(manner, expected, cause):
    outcome = run(Target(), manner)
    assert counts(outcome) == expected and f"2 of 6 requests failed: {cause}" in outcome.message
    good = [row["ended_at"] - row["sent_at"] for row in rows(outcome) if row["status"] == "successful"]
    assert outcome.results["request_latency_mean"] == pytest.approx(sum(good) / 4)


def test_a_few_lost_requests_are_incomplete():
    outcome = run(Target(), "hangs-3", timeout_seconds=1.5)
    assert counts(outcome) == [6, 4, 0, 2] and "timed out" in outcome.message


def test_short_answers_are_counted_as_they_came():
    outcome = run(Target(), "stints")
    assert {row["output_tokens"] for row in rows(outcome)} == {8} and "6 answers were not of the" in outcome.message


def test_a_target_that_only_pings_hangs():
    with pytest.raises(GpudError, match="pings hangs"):
        run(Target(), "pings", timeout_seconds=0.3)


def test_a_target_that_refuses_everything_ends_the_run_early_and_quotes_no_prompt():
    dataset = b'{"conversations": [{"from": "human", "value": "my secret"}]}'
    fields = {"dataset_path": "x", "total_requests": 100_000, "max_concurrency": 1}
    outcome = run(Target(), "refuses", dataset, **fields)
    assert (outcome.results, outcome.message) == (None, "all 20 requests failed: HTTP 503: out of order, for")


def test_a_closed_port_is_a_failure():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        order = make_order(url=f"http://127.0.0.1:{unheard.getsockname()[1]}", **SMALL)
        outcome = asyncio.run(Generator(order, questions(order, b""), lambda _: None).run())
    assert outcome.results is None and "Cannot connect" in outcome.message
