"""The benchmarks' own figures: against known delays, under a heavy load, and in a long list."""

import argparse
import contextlib
import random
import tempfile
import time
from pathlib import Path

import msgspec

from gpud.bench.records import RESULTS, InstanceSnapshot, Snapshot, WorkerSnapshot
from gpud.control.benchmarks.table import BenchmarkTable
from gpud.control.store.store import Store
from scripts.benchmarks.timing import spread
from tests.bench.target import Target, generate, make_order
from tests.support.daemons import Daemons


def measure(target: Target, **load: float) -> dict[str, float]:
    with target.serving() as url:
        outcome = generate(make_order(url=url, **load))
    assert outcome.results, outcome.message
    return outcome.results


def accuracy(seconds: float) -> None:
    """The server sends three tokens in a chunk, so counting chunks would be far out."""
    first, gap, read, written, rate = 0.2, 0.02, 100, 38, 10
    count, latency = round(rate * seconds), first + gap * (written - 1)
    duration = (count - 1) / rate + latency
    latencies = {"request_latency": latency, "time_to_first_token": 1000 * first, "inter_token_latency": 1000 * gap}
    latencies["time_per_output_token"] = 1000 * latency / written
    truth = {f"{name}_{kind}": value for name, value in latencies.items() for kind in ("mean", "p50", "p95", "p99")}
    truth |= {
        "requests_per_second_mean": count / duration,
        "tokens_per_second_mean": count * (read + written) / duration,
        "input_tokens_per_second_mean": count * read / duration,
        "output_tokens_per_second_mean": count * written / duration,
        "request_concurrency_mean": count * latency / duration,
        "request_concurrency_max": min(int(rate * latency) + 1, count),
        "request_total": count,
        "request_successful": count,
        "duration": duration,
    }
    load = {"input_tokens": read, "output_tokens": written, "request_rate": rate, "total_requests": count}
    results = measure(Target(first, gap, chunk=3), **load)
    errors = {name: results[name] / value - 1 for name, value in truth.items()}
    for name, error in errors.items():
        print(f"  {name:32}{results[name]:10.3f} for {truth[name]:10.3f} {error:+7.2%}")
    worst = max(errors, key=lambda name: abs(errors[name]))
    print(f"known delays: the largest error is {errors[worst]:+.2%}, in {worst}")


def capacity(seconds: float) -> None:
    loads = {
        "200 requests a second": (Target(), {"output_tokens": 16, "total_requests": round(200 * seconds)}),
        "256 open streams": (Target(0.2, 0.05), {"output_tokens": round(20 * seconds), "total_requests": 256}),
    }
    for title, (target, load) in loads.items():
        results = measure(target, request_rate=200, **load)
        print(
            f"{title}: {results['request_successful']} of {results['request_total']} succeeded, "
            f"{results['requests_per_second_mean']:.1f} a second, at most {results['request_concurrency_max']} open; "
            f"{results['request_late']} late, the largest lag {results['schedule_lag_max']:.1f} ms; "
            f"first token {results['time_to_first_token_mean']:.1f} ms for {1000 * target.first:g}, "
            f"between tokens {results['inter_token_latency_mean']:.2f} ms for {1000 * target.gap:g}"
        )


def store_many(path: Path, count: int) -> None:
    """Each with a snapshot and the raw metrics of 100 requests. One in ten has no results."""
    order = make_order(request_rate=1000, output_tokens=1)
    with Target().serving() as order.url:
        raw = generate(order).raw_metrics
    instance = InstanceSnapshot(
        **dict.fromkeys(("name", "state_message", "worker", "source", "resolved_path", "backend"), "x" * 20),
        **{key: [] for key in ("backend_parameters", "command", "env", "ports", "devices", "subordinate_workers")},
        state="running",
        backend_version="1",
        max_context=4096,
        claim_bytes=2**30,
    )
    worker = WorkerSnapshot(name="w", version="1", cpu="x" * 40, cpu_cores=8, memory_bytes=2**36, os="x" * 50)
    with contextlib.closing(Store(path)) as store, store.transaction():
        table = BenchmarkTable(store.db)
        for n in range(count):
            results = {name: random.randrange(10**6) for name in RESULTS if n % 10}
            fields = {"name": f"run-{n}", "state": "completed" if results else "error", **results}
            added = table.add(msgspec.structs.replace(order.benchmark, **fields), 1, 1)
            table.change(added, snapshot=Snapshot([instance], [worker], []), raw_metrics=raw)


def listing(count: int) -> None:
    with tempfile.TemporaryDirectory() as folder, Daemons(folder) as daemons:
        controller = daemons.new("controller", "--no-worker")
        controller.folder.mkdir()
        store_many(controller.folder / "gpud.db", count)
        controller.start()
        queries = ["sort_by=-tokens_per_second_mean", f"sort_by=model,time_to_first_token_p99&page={count // 100}"]
        for query in [*queries, "sort_by=-created_at&state=completed&search=RUN-1"]:
            times = []
            for _ in range(21):
                began = time.perf_counter()
                reply = controller.get(f"/api/v1/benchmarks?{query}")
                times.append(1000 * (time.perf_counter() - began))
            assert len(reply.json()["items"]) == 100
            print(f"a page of 100 out of {count}, {query}: {spread(times)} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="of each load")
    parser.add_argument("--stored", type=int, default=10_000, help="benchmarks in the list; at least 2,000")
    options = parser.parse_args()
    accuracy(options.seconds)
    capacity(options.seconds)
    listing(options.stored)


if __name__ == "__main__":
    main()
