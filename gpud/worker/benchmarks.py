"""Runs this worker's benchmarks, one at a time."""

from collections.abc import Sequence

from gpud.config import Settings
from gpud.loop import Loop
from gpud.worker.link import Link


class BenchmarkRunner:
    def __init__(self, settings: Settings, link: Link, port: int) -> None:
        self.loops: list[Loop] = []

    def follow(self, benchmarks: Sequence[int]) -> None:
        pass

    def stop(self) -> None:
        pass
