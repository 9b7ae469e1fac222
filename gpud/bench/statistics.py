"""From the requests' timestamps to a benchmark's results. Pure."""

from collections import Counter
from collections.abc import Sequence

import msgspec
import numpy as np

from gpud.bench.messages import Outcome
from gpud.bench.records import RawMetrics, RequestRecord, Results

LATE_SECONDS = 0.05


def conclude(requests: Sequence[RequestRecord]) -> Outcome:
    if not any(request.status == "successful" for request in requests):
        return Outcome(message=f"all {len(requests)} requests failed: {_commonest_error(requests)}")
    results, raw = summarise(requests), msgspec.json.encode(RawMetrics(list(requests)))
    return Outcome(results=results, message="; ".join(_caveats(requests, results)), raw_metrics=msgspec.Raw(raw))


def summarise(requests: Sequence[RequestRecord]) -> Results:
    """At least one of them has succeeded."""
    good = [request for request in requests if request.status == "successful"]
    sent, first, last, ended, read, written = np.array(
        [(r.sent_at, r.first_token_at, r.last_token_at, r.ended_at, r.input_tokens, r.output_tokens) for r in good]
    ).T
    duration = max(request.ended_at for request in requests) - min(request.sent_at for request in requests)
    lags, statuses = [r.sent_at - r.released_at for r in requests], Counter(r.status for r in requests)
    several = written > 1
    return {
        "requests_per_second_mean": len(good) / duration,
        "tokens_per_second_mean": float(read.sum() + written.sum()) / duration,
        "input_tokens_per_second_mean": float(read.sum()) / duration,
        "output_tokens_per_second_mean": float(written.sum()) / duration,
        **_spread("request_latency", ended - sent),
        **_spread("time_to_first_token", 1000 * (first - sent)),
        **_spread("time_per_output_token", 1000 * (last - sent) / written),
        **_spread("inter_token_latency", 1000 * (last - first)[several] / (written[several] - 1)),
        "request_concurrency_mean": sum(request.ended_at - request.sent_at for request in requests) / duration,
        "request_concurrency_max": _most_open(requests),
        "request_total": len(requests),
        "request_successful": len(good),
        "request_errored": statuses["errored"],
        "request_incomplete": statuses["incomplete"],
        "request_held": sum(request.released_at - request.scheduled_at > LATE_SECONDS for request in requests),
        "request_late": sum(lag > LATE_SECONDS for lag in lags),
        "schedule_lag_max": 1000 * max(lags),
        "duration": duration,
    }


def _spread(name: str, values: np.ndarray) -> Results:
    figures = [float(values.mean()), *np.percentile(values, (50, 95, 99)).tolist()] if len(values) else [None] * 4
    return {f"{name}_{kind}": figure for kind, figure in zip(("mean", "p50", "p95", "p99"), figures, strict=True)}


def _most_open(requests: Sequence[RequestRecord]) -> int:
    steps = sorted(step for request in requests for step in ((request.sent_at, 1), (request.ended_at, -1)))
    return int(np.cumsum([change for _, change in steps]).max())


def _commonest_error(requests: Sequence[RequestRecord]) -> str:
    return Counter(request.error for request in requests if request.status != "successful").most_common(1)[0][0]


def _caveats(requests: Sequence[RequestRecord], results: Results) -> list[str]:
    """What a reader must know before trusting the figures."""
    good, caveats = [request for request in requests if request.status == "successful"], []
    if failed := len(requests) - len(good):
        caveats.append(f"{failed} of {len(requests)} requests failed: {_commonest_error(requests)}")
    if late := results["request_late"]:
        lag = results["schedule_lag_max"]
        caveats.append(f"the generator fell behind its schedule: {late} requests went out up to {lag:.0f} ms late")
    if held := results["request_held"]:
        caveats.append(f"max_concurrency held {held} request{'s' * (held > 1)} behind the schedule")
    if other := sum(request.output_tokens != request.max_tokens for request in good):
        caveats.append(f"{other} answers were not of the length that was asked for")
    if lumps := sum(request.output_tokens > 1 and request.first_token_at == request.last_token_at for request in good):
        caveats.append(f"{lumps} answers arrived in one piece, so their first and last tokens have the same time")
    if cached := sum(request.cached_tokens for request in good):
        caveats.append(f"the engine took {cached} prompt tokens from its cache")
    return caveats
