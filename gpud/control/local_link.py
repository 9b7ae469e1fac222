"""The way from the daemon's own worker to its controller."""

from collections.abc import Iterator
from typing import BinaryIO

from gpud.bench.messages import BenchmarkOrder, Update
from gpud.checkpoint.inventory import Inventory
from gpud.checkpoint.layout import copy_checked
from gpud.control.benchmarks.datasets import read_pieces
from gpud.control.controller import Controller
from gpud.protocol.wire import Admission, Enrolment, Reply, Report


class LocalLink:
    """The daemon's own worker makes the same calls as a remote one, without HTTP."""

    def __init__(self, controller: Controller) -> None:
        self.credential = ""
        self._fleet, self._checkpoints, self._benchmarks = (
            controller.fleet,
            controller.checkpoints,
            controller.benchmarks,
        )

    def enrol(self, enrolment: Enrolment) -> Admission:
        return self._fleet.enrol(enrolment)

    def exchange(self, report: Report) -> Reply:
        return self._fleet.exchange(self.credential, report)

    def inventory(self, model: int) -> Inventory:
        return self._checkpoints.inventory(model)

    def digest(self, model: int, weight: str) -> str:
        return self._checkpoints.digest(model, weight)

    def fetch(self, model: int, weight: str, into: BinaryIO) -> str:
        return copy_checked(weight, self._checkpoints.weight(model, weight).chunks(), self.digest(model, weight), into)

    def take_benchmarks(self, benchmarks: list[int]) -> None:
        self._benchmarks.take(self._fleet.worker_of(self.credential), benchmarks)

    def start_benchmark(self, benchmark: int) -> BenchmarkOrder | None:
        return self._benchmarks.start(self._fleet.worker_of(self.credential), benchmark)

    def benchmark_dataset(self, benchmark: int) -> Iterator[bytes]:
        yield from read_pieces(self._benchmarks.dataset(self._fleet.worker_of(self.credential), benchmark))

    def update_benchmark(self, benchmark: int, update: Update) -> None:
        self._benchmarks.update(self._fleet.worker_of(self.credential), benchmark, update)
