"""What /metrics shows."""

from collections.abc import Callable, Iterator, Sequence

from prometheus_client import REGISTRY, CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpud.loop import Loop


def registry_of(loops: Callable[[], Sequence[Loop]], mass_silence: Callable[[], bool | None]) -> CollectorRegistry:
    """The process's own metrics, and the daemon's. `mass_silence` gives None where there is no controller."""

    class Daemon(Collector):
        def collect(self) -> Iterator[Metric]:
            yield from REGISTRY.collect()
            errors = CounterMetricFamily("gpud_loop_errors", "Exceptions that a thread has survived", labels=["loop"])
            for loop in loops():
                errors.add_metric([loop.name], loop.errors)
            yield errors
            if (silent := mass_silence()) is not None:
                yield GaugeMetricFamily(
                    "gpud_mass_silence", "1 while most workers are lost, so nothing is deleted", silent
                )

    registry = CollectorRegistry()
    registry.register(Daemon())
    return registry
