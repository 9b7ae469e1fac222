"""The way from the daemon's own worker to its controller."""

from collections.abc import Iterator
from typing import BinaryIO

from gpud.bench.messages import BenchmarkOrder, Update
from gpud.checkpoint.extent import copy_checked
from gpud.checkpoint.inventory import Inventory
from gpud.control.benchmarks.datasets import read_pieces
from gpud.control.controller import Controller
from gpud.protocol.weights import WeightSource
from gpud.protocol.wire import Admission, Enrolment, Reply, Report


class LocalLink:
    """The daemon's own worker makes the same calls as a remote one, without HTTP."""

    def __init__(self, controller: Controller) -> None:
        self.credential = ""
        self._fleet, self._benchmarks = controller.fleet, controller.benchmarks
        self._exchange, self._sources = controller.exchange, controller.weight_sources
        self._checkpoints, self._hashes = controller.checkpoints, controller.hashes

    def enrol(self, enrolment: Enrolment) -> Admission:
        return self._fleet.enrol(enrolment)

    def exchange(self, report: Report) -> Reply:
        return self._exchange(self.credential, report)

    def inventory(self, model: int) -> Inventory:
        return self._checkpoints.inventory(model)

    def needs_check(self, model: int, weight: str) -> bool:
        return self._hashes.is_recorded(model, weight)

    def digest(self, model: int, weight: str) -> str:
        return self._hashes.digest(model, weight)

    def hashes(self, model: int, skip: int) -> dict[str, str]:
        return self._hashes.recorded(model, skip)

    def weight_sources(self, model: int) -> list[WeightSource]:
        return self._sources.for_worker(self._fleet.worker_of(self.credential), model)

    def fetch(self, model: int, weight: str, into: BinaryIO) -> None:
        extent, digest = self._hashes.weight(model, weight)
        copy_checked(weight, extent.chunks(), digest, into)

    def take_benchmarks(self, benchmarks: list[int]) -> None:
        self._benchmarks.take(self._fleet.worker_of(self.credential), benchmarks)

    def start_benchmark(self, benchmark: int) -> BenchmarkOrder | None:
        return self._benchmarks.start(self._fleet.worker_of(self.credential), benchmark)

    def benchmark_dataset(self, benchmark: int) -> Iterator[bytes]:
        yield from read_pieces(self._benchmarks.dataset(self._fleet.worker_of(self.credential), benchmark))

    def update_benchmark(self, benchmark: int, update: Update) -> None:
        self._benchmarks.update(self._fleet.worker_of(self.credential), benchmark, update)
