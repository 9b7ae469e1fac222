"""Runs this worker's benchmarks, one at a time."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence

import psutil
from msgspec.structs import replace

from gpud.bench.messages import BenchmarkOrder, Outcome, Update
from gpud.bench.process import GeneratorProcess
from gpud.config import Settings, join_host
from gpud.engine.meter import Meter
from gpud.errors import Conflict, Forbidden, GpudError, NotFound, Unauthorized, Unavailable
from gpud.loop import Loop
from gpud.worker.link import Link

REPORT_SECONDS = 0.5
FROZEN_SECONDS = 20


class Pulse:
    """Tells a generator that is frozen or stuck. A sound one wakes ten times a second, unless it awaits its dataset."""

    def __init__(self) -> None:
        self._sign: object = None
        self._still, self._fetching = 0, False

    def feed(self, dataset: Iterable[bytes]) -> Iterator[bytes]:
        self._fetching = True
        for piece in dataset:
            self._fetching = False
            yield piece
            self._fetching = True
        self._fetching = False

    def has_ceased(self, pid: int | None) -> bool:
        """Counts its own calls and reads no clock, so that a pause of the whole machine is not held against it."""
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            before, self._sign = self._sign, (process.cpu_times(), process.num_ctx_switches())
            self._still = self._still + 1 if self._sign == before and not self._fetching else 0
        return self._still * REPORT_SECONDS >= FROZEN_SECONDS


class DraftWatch:
    """Tells of the drafts that an instance has checked since a benchmark began, which its generator cannot see."""

    def __init__(self, meter: Meter) -> None:
        self._meter, self._before = meter, meter.drafts()

    def added_to(self, outcome: Outcome) -> Outcome:
        if outcome.results is None:
            return outcome
        checked, right = (now - before for now, before in zip(self._meter.drafts(), self._before, strict=True))
        results = outcome.results | {"draft_tokens": checked, "draft_acceptance": right / checked if checked else None}
        return replace(outcome, results=results)


class BenchmarkRunner:
    def __init__(self, settings: Settings, link: Link, port: int, meter_of: Callable[[str], Meter | None]) -> None:
        """`meter_of` finds that of a builtin instance by its name."""
        self._meter_of = meter_of
        self._drafts: DraftWatch | None = None
        self._loop = Loop("benchmark-runner", self._step, 5.0)
        self.loops = [self._loop]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.address[0], settings.address[0])
        self._name, self._link, self._url = settings.worker_name, link, f"http://{join_host(host, port)}"
        self._wanted: list[int] = []
        self._taken: list[int] = []
        self._over: set[int] = set()
        """Those that have ended, but that the target still lists."""
        self._run: tuple[int, GeneratorProcess] | None = None
        self._pulse = Pulse()
        self._reported: Update | None = None
        self._stopped = threading.Event()

    def follow(self, benchmarks: Sequence[int]) -> None:
        if list(benchmarks) != self._wanted:
            self._wanted = list(benchmarks)
            self._loop.wake()

    def stop(self) -> None:
        self._stopped.set()
        self._loop.stop()
        if run := self._run:
            number, generator = run
            update = generator.update
            generator.kill()
            outcome = update.outcome or Outcome(message=f"worker {self._name} was stopped")
            with contextlib.suppress(GpudError):
                self._link.update_benchmark(number, replace(update, outcome=outcome))

    def _step(self) -> float | None:
        listed = self._wanted
        self._over &= set(listed)
        wanted = [number for number in listed if number not in self._over]
        if self._run and self._run[0] not in wanted:
            self._end(self._run[0])
        # A run goes on while the controller is away, and its outcome is kept until it has been delivered.
        with contextlib.suppress(Unavailable, Unauthorized):
            if set(wanted) - set(self._taken):
                self._link.take_benchmarks(wanted)
                self._taken = wanted
            if wanted:
                self._advance(self._run[0] if self._run else wanted[0])
        return REPORT_SECONDS if wanted else None

    def _advance(self, number: int) -> None:
        try:
            if not self._run and (order := self._link.start_benchmark(number)) and not self._stopped.is_set():
                self._start(number, order)
            if self._run and (update := self._latest(self._run[1])) is not self._reported:
                self._link.update_benchmark(number, update)
                self._reported = update
                if update.outcome:
                    self._end(number)
        except (Conflict, Forbidden, NotFound):  # it has ended, or was deleted
            self._end(number)

    def _latest(self, generator: GeneratorProcess) -> Update:
        update = generator.update
        if update.outcome and self._drafts:
            return replace(update, outcome=self._drafts.added_to(update.outcome))
        if update.outcome or not self._pulse.has_ceased(update.pid):
            return update
        return replace(update, outcome=Outcome(message=f"the load generator stood still for {FROZEN_SECONDS} s"))

    def _start(self, number: int, order: BenchmarkOrder) -> None:
        self._pulse = Pulse()
        meter = self._meter_of(order.benchmark.instance)
        self._drafts = DraftWatch(meter) if meter else None
        dataset = self._pulse.feed(self._link.benchmark_dataset(number) if order.benchmark.dataset_path else ())
        try:
            self._run = number, GeneratorProcess(replace(order, url=self._url), dataset, self._loop.wake)
        except OSError as error:
            failure = Outcome(message=f"cannot start the load generator: {error}")
            self._link.update_benchmark(number, Update(outcome=failure))

    def _end(self, number: int) -> None:
        if self._run:
            self._run[1].kill()
        self._run = self._reported = None
        self._over.add(number)
        self._loop.wake()
