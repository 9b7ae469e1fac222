"""Metric families made at the moment of a scrape, and those that every daemon has."""

import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

import prometheus_client
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from gpud.loop import Loop

prometheus_client.disable_created_metrics()  # they would double the series of every counter


class MetricFamily(Metric):
    def __init__(self, name: str, documentation: str, kind: Literal["gauge", "counter"] = "gauge") -> None:
        super().__init__(name.removesuffix("_total"), documentation, kind)
        self._sample_name = name

    def add(self, value: float, labels: Mapping[str, str] = {}, **more: str) -> "MetricFamily":
        self.add_sample(self._sample_name, {**labels, **more}, value)
        return self


def one_word(text: str) -> str:
    """For gpud's own label values. A coordinator of generation 1 drops a whole scrape for one space in a series."""
    return "_".join(text.split())


def render(families: Iterable[Metric]) -> bytes:
    """In Prometheus's text format."""

    class Given(Collector):
        def collect(self) -> Iterable[Metric]:
            return families

    return prometheus_client.generate_latest(Given())


def loop_families(loops: Iterable[Loop]) -> Iterator[Metric]:
    """The controller and the worker can each have a loop of one name, and these share a series."""
    errors = MetricFamily("gpud_loop_errors_total", "Exceptions that a thread has survived", "counter")
    age = MetricFamily("gpud_loop_progress_age_seconds", "Time since a thread last finished a turn")
    stalled = MetricFamily("gpud_loop_stalled", "1 while a thread is so overdue that /healthz fails")
    by_name: dict[str, list[Loop]] = {}
    for loop in loops:
        by_name.setdefault(one_word(loop.name), []).append(loop)
    for name, alike in by_name.items():
        errors.add(sum(loop.errors for loop in alike), loop=name)
        oldest = min(loop.progress_at for loop in alike)
        age.add(time.monotonic() - oldest, loop=name)
        stalled.add(any(loop.stalled for loop in alike), loop=name)
    yield from (errors, age, stalled)
