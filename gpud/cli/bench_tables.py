"""Benchmarks as tables."""

from collections.abc import Sequence
from typing import Any

import click

from gpud.cli.output import print_table
from gpud.sizes import format_size

Record = dict[str, Any]

_KINDS = ("mean", "p50", "p95", "p99")
_LATENCIES = {
    "request_latency": "request latency (s)",
    "time_to_first_token": "time to first token (ms)",
    "time_per_output_token": "time per output token (ms)",
    "inter_token_latency": "inter-token latency (ms)",
}
_RATES = {
    "requests_per_second_mean": "requests/s",
    "tokens_per_second_mean": "tokens/s",
    "input_tokens_per_second_mean": "input tokens/s",
    "output_tokens_per_second_mean": "output tokens/s",
}
_COUNTS = {
    "request_concurrency_mean": "mean concurrency",
    "request_concurrency_max": "most concurrency",
    "request_total": "requests",
    "request_successful": "successful",
    "request_errored": "errored",
    "request_incomplete": "incomplete",
    "duration": "duration (s)",
    "draft_tokens": "drafted tokens",
    "draft_acceptance": "share of drafts accepted",
}
_LOAD = ["dataset", "dataset_path", "input_tokens", "output_tokens", "seed"]
_LOAD += ["arrival", "request_rate", "max_concurrency", "total_requests"]


def print_list(benchmarks: Sequence[Record]) -> None:
    figures = ["requests_per_second_mean", "output_tokens_per_second_mean"]
    figures += ["time_to_first_token_mean", "inter_token_latency_mean"]
    rows = (
        [*map(record.get, ("name", "model", "state", "dataset")), *(_figure(record[key]) for key in figures)]
        for record in benchmarks
    )
    print_table(("name", "model", "state", "dataset", "req/s", "out tok/s", "ttft ms", "itl ms"), rows)


def print_benchmark(record: Record) -> None:
    facts = {"state": record["state"], "note": record["state_message"], "description": record["description"]}
    facts |= _setting(record) | {key: record[key] for key in ("profile", *_LOAD)}
    print_table(
        ("benchmark", ""), [("name", record["name"]), *(pair for pair in facts.items() if pair[1] not in (None, ""))]
    )
    if record["state"] == "completed":
        click.echo()
        rows = ([label, *(_figure(record[f"{key}_{kind}"]) for kind in _KINDS)] for key, label in _LATENCIES.items())
        print_table(("latency", *_KINDS), rows)
        click.echo()
        print_table(("result", "value"), ((label, _figure(record[key])) for key, label in (_RATES | _COUNTS).items()))


def print_comparison(records: Sequence[Record]) -> None:
    """What differs in their loads or their hardware comes first, since it may explain the rest."""
    facts = [_setting(record) | {key: record[key] for key in _LOAD} for record in records]
    rows = [["name", *(record["name"] for record in records)]]
    rows += [[key, *(fact[key] for fact in facts)] for key in facts[0] if len({fact[key] for fact in facts}) > 1]
    latencies = {f"{key}_{kind}": f"{label} {kind}" for key, label in _LATENCIES.items() for kind in _KINDS}
    for key, label in (_RATES | latencies | _COUNTS).items():
        base, *others = (record[key] for record in records)
        rows.append([label, _figure(base), *(_figure(value) + _change(base, value) for value in others)])
    print_table(("", "base", *["other"] * (len(records) - 1)), rows)
    if any(fact[key] != facts[0][key] for fact in facts for key in _LOAD):
        click.echo("Their loads differ, so the changes are not the model's or the hardware's alone.")
    for record in records:
        if record["state_message"]:
            click.echo(f"{record['name']}: {record['state_message']}")


def _setting(record: Record) -> dict[str, str | None]:
    facts = {key: record[key] for key in ("model", "instance", "worker")}
    if not (snapshot := record["snapshot"]):
        return facts
    instance = snapshot["instances"][0]
    hosts = (f"{w['cpu']} ({w['cpu_cores']} cores, {format_size(w['memory_bytes'])})" for w in snapshot["workers"])
    return facts | {
        "backend": " ".join([instance["backend"], instance["backend_version"], *instance["backend_parameters"]]),
        "devices": ", ".join(instance["devices"]),
        "gpus": record["gpu_summary"],
        "hosts": ", ".join(hosts),
    }


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if isinstance(value, int) or value >= 1000 else f"{value:.4g}"


def _change(base: float | None, value: float | None) -> str:
    return f" ({value / base - 1:+.1%})" if base and value is not None and value != base else ""
