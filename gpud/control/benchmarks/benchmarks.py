"""The life cycle of benchmarks."""

import contextlib
import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from gpud.bench.messages import BenchmarkOrder, Update
from gpud.bench.profiles import fill_load
from gpud.bench.records import ACTIVE, RESULTS, Benchmark, BenchmarkChange, BenchmarkState, NewBenchmark, WholeBenchmark
from gpud.control.benchmarks.datasets import find_dataset
from gpud.control.benchmarks.snapshot import resolved_path, take_snapshot
from gpud.control.benchmarks.table import BenchmarkClaim, BenchmarkTable
from gpud.control.decide import views
from gpud.control.decide.rows import InstanceRow, WorkerRow, wall_time
from gpud.control.decide.world import World
from gpud.control.state import ClusterState
from gpud.errors import Conflict, Forbidden, Invalid
from gpud.loop import Loop
from gpud.sizes import format_size
from gpud.tokens import forwarding_token

log = logging.getLogger(__name__)

MAX_DATASET_BYTES = 2 * 10**9
"""The load generator holds it whole, beside a worker's models."""
WAIT_SECONDS = 600.0
"""The longest that a benchmark waits for an instance that does not run."""

_NEXT: dict[BenchmarkState, tuple[BenchmarkState, ...]] = {
    "pending": ("queued", "stopped", "error", "unreachable"),
    "queued": ("running", "stopped", "error", "unreachable"),
    "running": ("completed", "stopped", "error", "unreachable"),
    "unreachable": ("queued", "running", "completed", "stopped", "error"),
}


class Benchmarks:
    def __init__(self, state: ClusterState) -> None:
        self.table = BenchmarkTable(state.store.db)
        self._state, self._store = state, state.store
        self._loop = Loop("benchmarks", self.review, 5.0)
        self.loops = [self._loop]
        self.queues: dict[int, list[int]] = {}
        """By worker: the ids of the benchmarks that it is to run, in order."""
        self._waiting_since: dict[int, float] = {}
        with contextlib.suppress(OSError):  # a benchmark that needs the folder says that it is missing
            state.settings.datasets_folder.mkdir(exist_ok=True)
        self._assign()  # before the first target, which would otherwise stop those that ran through a restart

    def create(self, wish: NewBenchmark) -> Benchmark:
        if wish.dataset_path:
            self._find_dataset(wish.dataset_path)
        with self._store.transaction():
            world, now = self._state.world(), wall_time()
            instance = self._choose(world, wish)
            assert instance.placement
            worker = world.workers[instance.placement.device.worker]
            draft = Benchmark(
                id=0,
                name=wish.name,
                created_at=now,
                updated_at=now,
                state="pending",
                description=wish.description,
                cluster=world.models[instance.model].cluster,
                model=wish.model,
                instance=instance.name,
                worker=worker.name,
                **fill_load(wish, instance.placement.memory.context),
            )
            benchmark = self._announce("created", self.table.add(draft, worker.id, instance.id))
        self._assign()
        self._loop.wake()
        return benchmark

    def page(
        self, filters: Mapping[str, str], search: str, order: Sequence[tuple[str, bool]], start: int, size: int
    ) -> tuple[list[Benchmark], int]:
        with self._state.lock:
            return self.table.page(filters, search, order, start, size)

    def whole(self, name: str) -> WholeBenchmark:
        with self._state.lock:
            return self.table.whole(self.table.named(name))

    def change(self, name: str, change: BenchmarkChange) -> Benchmark:
        with self._store.transaction():
            benchmark = self.table.named(name)
            if fields := {key: value for key, value in change.given().items() if value != getattr(benchmark, key)}:
                return self._announce("changed", self.table.change(benchmark, updated_at=wall_time(), **fields))
            return benchmark

    def stop(self, name: str) -> Benchmark:
        with self._store.transaction():
            benchmark = self._move(self.table.named(name), "stopped", "it was stopped on request")
        self._assign()
        return benchmark

    def remove(self, name: str) -> None:
        with self._store.transaction():
            self.table.remove(benchmark := self._announce("deleted", self.table.named(name)))
            self._waiting_since.pop(benchmark.id, None)
        self._assign()

    def take(self, worker: WorkerRow | None, numbers: Collection[int]) -> None:
        with self._store.transaction():
            for benchmark, worker_id, *_ in self.table.claims():
                if worker and worker.id == worker_id and benchmark.id in numbers and benchmark.state == "pending":
                    self._move(benchmark, "queued")

    def start(self, worker: WorkerRow | None, number: int) -> BenchmarkOrder | None:
        """None means not yet. A worker that missed the reply may ask again."""
        with self._store.transaction():
            claim, world, notes = self._claim(worker, number), self._state.world(), self._state.notes()
            benchmark, instance = claim.benchmark, self._store.instances.by_id.get(claim.instance_id)
            home = world.workers[claim.worker_id]
            if benchmark.state == "pending":
                benchmark = self._move(benchmark, "queued")
            if not (instance and instance.placement) or views.instance_state(world, notes, instance)[0] != "running":
                return None
            if claim.boot is None:
                facts = take_snapshot(world, notes, instance)
                facts |= {"boot": home.boot, "attempt": instance.restart_count}
                benchmark = self._move(benchmark, "running", started_at=wall_time(), **facts)
            elif claim.boot != home.boot:
                return None
        model = world.models[instance.model]
        return BenchmarkOrder(
            benchmark=benchmark,
            context=instance.placement.memory.context,
            tokenizer=_tokenizer(resolved_path(model)),
            extra_fields={"cache_prompt": False} if model.outside else {},  # llama.cpp has no salt
            token=forwarding_token(home.secret),
        )

    def dataset(self, worker: WorkerRow | None, number: int) -> Path:
        with self._state.lock:
            name = self._claim(worker, number).benchmark.dataset_path
        return self._find_dataset(name or "")

    def _find_dataset(self, name: str) -> Path:
        path = find_dataset(self._state.settings.datasets_folder, name)
        if path.stat().st_size > MAX_DATASET_BYTES:
            raise Invalid(f"dataset_path: {name!r} is larger than {format_size(MAX_DATASET_BYTES)}; use a part of it")
        return path

    def update(self, worker: WorkerRow | None, number: int, update: Update) -> None:
        with self._store.transaction():
            claim, outcome = self._claim(worker, number), update.outcome
            if claim.boot is None:
                raise Conflict(f"benchmark {claim.benchmark.name} has not started")
            if outcome is None:
                self.table.change(claim.benchmark, updated_at=wall_time(), progress=update.progress, pid=update.pid)
                return
            if outcome.results is None:
                self._move(claim.benchmark, "error", outcome.message, progress=update.progress)
            elif (verdict := self._judge(self._state.world(), claim, ())) and verdict[0] == "error":
                self._move(claim.benchmark, *verdict)  # its instance went in mid-run, which the review had yet to see
            else:
                results = {name: outcome.results.get(name) for name in RESULTS} | {"raw_metrics": outcome.raw_metrics}
                self._move(claim.benchmark, "completed", outcome.message, progress=1.0, **results)
        self._assign()

    def review(self) -> float | None:
        """Makes each unfinished benchmark follow its worker and its instance."""
        state = self._state
        with self._store.transaction():
            if not (claims := self.table.claims()):
                return None
            world = state.world()
            given_up = set() if state.liveness.mass_silence else state.liveness.past_grace(state.clock())
            for claim in claims:
                if verdict := self._judge(world, claim, given_up):
                    self._move(claim.benchmark, *verdict)
        self._assign()
        return 0.2

    def _judge(
        self, world: World, claim: BenchmarkClaim, given_up: Collection[int]
    ) -> tuple[BenchmarkState, str] | None:
        benchmark, worker = claim.benchmark, world.workers.get(claim.worker_id)
        instance = self._store.instances.by_id.get(claim.instance_id)
        if worker is None:
            return "error", f"worker {benchmark.worker} was deleted"
        lost = "" if world.alive(worker.id) else f"worker {worker.name} is lost: {world.health[worker.id].cause}"
        if claim.boot not in (None, worker.boot):
            return "error", f"worker {worker.name} restarted during the run"
        if worker.id in given_up:
            return "error", lost
        if not (instance and instance.placement and instance.placement.device.worker == worker.id) or instance.removed:
            return "error", lost or f"instance {benchmark.instance} was removed"
        if claim.attempt not in (None, instance.restart_count):
            return "error", f"instance {instance.name} restarted during the run"
        condition, cause = views.instance_state(world, self._state.notes(), instance)
        now = self._state.clock()
        if condition == "running":
            self._waiting_since.pop(benchmark.id, None)
        elif condition == "error" or now - self._waiting_since.setdefault(benchmark.id, now) > WAIT_SECONDS:
            return "error", f"instance {instance.name} does not run ({condition}): {cause}"
        if lost:
            return None if benchmark.state == "unreachable" else ("unreachable", lost)
        if benchmark.state == "unreachable" and not world.unheard([worker.id]):
            return "running" if claim.boot else "queued", ""
        return None

    def _choose(self, world: World, wish: NewBenchmark) -> InstanceRow:
        """Of the running instances that match, the one whose worker has the fewest benchmarks ahead."""
        model, notes = self._store.models.by_name.get(wish.model), self._state.notes()
        if model is None:
            raise Invalid(f"model: there is no model named {wish.model!r}")
        if model.backend == "experts":
            raise Invalid(f"model: {model.name} has the experts backend, which generates no text")
        if wish.cluster not in (None, model.cluster):
            raise Invalid(f"cluster: {model.name} is in cluster {model.cluster}, not {wish.cluster}")
        matching = [(row, views.instance(world, notes, row)) for row in world.instances[model.id] if not row.removed]
        for key, field, wanted in (("instance", "name", wish.instance), ("worker", "worker", wish.worker)):
            if wanted and not (matching := [pair for pair in matching if getattr(pair[1], field) == wanted]):
                raise Invalid(f"{key}: {model.name} has no instance with the {field} {wanted!r}")
        if running := [row for row, record in matching if record.state == "running"]:
            return min(running, key=lambda row: len(self.queues.get(row.placement.device.worker, ())))  # type: ignore[union-attr]
        record = matching[0][1] if wish.instance or wish.worker else views.model(world, notes, model)
        cause = record.state_message and f": {record.state_message}"
        raise Conflict(f"a benchmark needs a running instance, and {record.name} is {record.state}{cause}")

    def _claim(self, worker: WorkerRow | None, number: int) -> BenchmarkClaim:
        claims = self.table.claims(number) if 0 < number < 2**63 else []
        if not (worker and claims and claims[0].worker_id == worker.id):
            raise Forbidden(f"the benchmark with id {number} is not assigned to this worker")
        return claims[0]

    def _move(self, benchmark: Benchmark, state: BenchmarkState, message: str = "", **fields: Any) -> Benchmark:
        if state not in _NEXT.get(benchmark.state, ()):
            raise Conflict(f"benchmark {benchmark.name} is in the state {benchmark.state}, so it cannot be {state}")
        if state not in ACTIVE:
            fields |= {"pid": None, "ended_at": wall_time()}
            self._waiting_since.pop(benchmark.id, None)
            log.info("benchmark %s has ended as %s%s", benchmark.name, state, message and f": {message}")
        moved = self.table.change(benchmark, updated_at=wall_time(), state=state, state_message=message, **fields)
        return self._announce("state", moved)

    def _announce(self, change: str, benchmark: Benchmark) -> Benchmark:
        self._store.events.add(
            f"benchmark.{change}", benchmark.id, benchmark.name, benchmark.state, benchmark.state_message
        )
        return benchmark

    def _assign(self) -> None:
        state = self._state
        with state.lock:
            queues: dict[int, list[int]] = {}
            for claim in self.table.claims():
                queues.setdefault(claim.worker_id, []).append(claim.benchmark.id)
            if queues != self.queues:
                self.queues = queues
                state.on_change()


def _tokenizer(checkpoint: Path) -> str | None:
    """A GGUF file has none. One that lies beside it may be another model's."""
    try:
        return (checkpoint / "tokenizer.json").read_text("utf-8-sig")
    except (OSError, UnicodeError):
        return None
