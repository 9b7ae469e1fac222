import json

import pytest

from gpud.bench.records import RESULTS, RequestRecord
from gpud.bench.statistics import conclude, summarise


def request(sent, first, last, ended, read=10, written=5, **fields):
    times = {"scheduled_at": sent, "released_at": sent, "sent_at": sent, "ended_at": ended}
    counts = {"max_tokens": written, "input_tokens": read, "output_tokens": written}
    return RequestRecord(first_token_at=first, last_token_at=last, **{"status": "successful"} | times | counts | fields)


RECORDED = [
    request(1.0, 1.25, 2.25, 2.5, read=10, written=5),
    request(2.0, 2.5, 3.5, 4.0, read=20, written=3),
    request(2.5, 3.5, 3.5, 3.5, read=30, written=1),
    request(3.0, None, None, 3.25, status="errored", error="HTTP 503"),
    request(5.0, 5.125, 8.0, 9.0, status="incomplete", error="the stream broke off"),
]


def spread(name, *figures):
    return dict(zip((f"{name}_{kind}" for kind in ("mean", "p50", "p95", "p99")), figures, strict=True))


def test_every_figure_of_recorded_timestamps():
    results = summarise(RECORDED)
    assert set(results) == set(RESULTS) - {"draft_tokens", "draft_acceptance"}  # which the worker adds
    assert results == pytest.approx(
        {
            "duration": 8.0,
            "requests_per_second_mean": 3 / 8,
            "input_tokens_per_second_mean": 60 / 8,
            "output_tokens_per_second_mean": 9 / 8,
            "tokens_per_second_mean": 69 / 8,
            **spread("request_latency", 1.5, 1.5, 1.95, 1.99),
            **spread("time_to_first_token", 1750 / 3, 500, 950, 990),
            **spread("time_per_output_token", 1750 / 3, 500, 950, 990),
            **spread("inter_token_latency", 375, 375, 487.5, 497.5),
            "request_concurrency_mean": 8.75 / 8,
            "request_concurrency_max": 3,
            "request_total": 5,
            "request_successful": 3,
            "request_errored": 1,
            "request_incomplete": 1,
            "request_held": 0,
            "request_late": 0,
            "schedule_lag_max": 0,
        },
        rel=1e-12,
    )


def test_time_per_output_token_includes_the_first_and_inter_token_latency_does_not():
    results = summarise([request(0.0, 1.0, 2.0, 2.5, written=5)])
    names = ("time_to_first_token", "time_per_output_token", "inter_token_latency", "request_latency")
    assert [results[f"{name}_mean"] for name in names] == [1000, 400, 250, 2.5]


def test_single_tokens_have_no_inter_token_latency():
    results = summarise([request(0.0, 1.0, 1.0, 1.0, written=1), request(1.0, 2.0, 2.0, 2.0, written=1)])
    assert results["inter_token_latency_mean"] is results["inter_token_latency_p99"] is None
    assert results["request_concurrency_max"] == 1


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, ""),
        ({"scheduled_at": 0.96, "released_at": 0.96}, ""),
        (
            {"scheduled_at": 0.5, "released_at": 0.5},
            "the generator fell behind its schedule: 1 requests went out up to 500 ms late",
        ),
        ({"scheduled_at": 0.5}, "max_concurrency held 1 request behind the schedule"),
        ({"max_tokens": 6}, "1 answers were not of the length that was asked for"),
        ({"cached_tokens": 8}, "the engine took 8 prompt tokens from its cache"),
    ],
)
def test_what_spoils_the_figures_is_said(fields, message):
    assert conclude([request(1.0, 2.0, 3.0, 3.0, **fields)]).message == message


def test_an_answer_that_was_not_streamed_is_said():
    assert conclude([request(1.0, 3.0, 3.0, 3.0)]).message.startswith("1 answers arrived in one piece")


def test_failures_are_said_and_kept():
    outcome = conclude(RECORDED)
    assert outcome.message == "2 of 5 requests failed: HTTP 503"
    assert [row["ended_at"] for row in json.loads(bytes(outcome.raw_metrics))["requests"]] == [2.5, 4, 3.5, 3.25, 9]


def test_no_success_gives_no_figures():
    outcome = conclude([*RECORDED[3:], RECORDED[4]])
    assert (outcome.results, outcome.message) == (None, "all 3 requests failed: the stream broke off")
