"""What the admin API and the status page read."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from gpud.control.decide import views
from gpud.control.decide.rows import ModelRow, WorkerRow
from gpud.control.decide.world import World
from gpud.control.keys import key_record
from gpud.control.state import ClusterState
from gpud.control.store.store import RowTable
from gpud.control.traffic import ExpertTraffic
from gpud.control.usage import PoolUsage
from gpud.errors import Invalid, NotFound, Unavailable
from gpud.protocol import records

R = TypeVar("R", bound=records.Record)
View = Callable[[World, views.Notes, Any], Any]


class RecordReader:
    """Reads the controller's records, with their states, and its events. It changes nothing."""

    def __init__(
        self, state: ClusterState, traffic: ExpertTraffic, usage: PoolUsage, publish: Callable[[World], None]
    ) -> None:
        self._state, self._traffic, self._publish = state, traffic, publish
        store = state.store
        self._kinds: dict[type, tuple[RowTable[Any], View]] = {
            records.Cluster: (store.clusters, lambda world, _, row: views.cluster(world, row)),
            records.Worker: (store.workers, lambda world, _, row: views.worker(world, row)),
            records.Model: (store.models, views.model),
            records.Instance: (store.instances, views.instance),
            records.Key: (store.keys, lambda _, __, row: key_record(row, usage.last_use(row))),
        }

    @contextlib.contextmanager
    def moment(self) -> Iterator[World]:
        """Nothing changes inside. The directory catches up first: whoever is shown `ready` can send a request."""
        with self._state.lock:
            world = self._state.world()
            self._publish(world)
            yield world

    def all(self, kind: type[R]) -> list[R]:
        with self.moment() as world:
            return self.all_in(world, kind)

    def all_in(self, world: World, kind: type[R]) -> list[R]:
        (table, view), notes = self._kinds[kind], self._state.notes()
        return [view(world, notes, row) for row in table.listed()]

    def one(self, kind: type[R], name: str) -> R:
        table, view = self._kinds[kind]
        with self.moment() as world:
            record: R = view(world, self._state.notes(), table.named(name))
        return record

    def new_model(self, row: ModelRow) -> records.Model:
        """As it was created, if its download has deleted it already. The event of that has the cause, under its id."""
        with self.moment() as world:
            return views.model(world, self._state.notes(), world.models.get(row.id, row))

    @contextlib.contextmanager
    def model_moment(self, name: str) -> Iterator[tuple[World, ModelRow, dict[int, int]]]:
        """With the tokens that were routed to each of the model's experts."""
        with self.moment() as world:
            model = self._state.store.models.named(name)
            yield world, model, self._traffic.totals(model.id)

    def experts(self, name: str) -> records.Experts:
        with self.model_moment(name) as (world, model, tokens):
            return views.experts(world, model, tokens)

    def events(
        self, after: int | None, last: int | None, limit: int, wait: float, abandoned: Callable[[], bool]
    ) -> list[records.Event]:
        """The `last` ones, or else those `after` an id. While there is none, this waits for up to `wait` seconds."""
        log, deadline = self._state.store.events, time.monotonic() + wait
        with log.arrived:
            while True:
                found = log.last(last) if last else log.after(after, limit)
                seconds_left = deadline - time.monotonic()
                if found or seconds_left <= 0 or abandoned() or self._state.store.is_retired:
                    return found
                log.arrived.wait(min(seconds_left, 1.0))

    def supervisor(self, name: str) -> WorkerRow:
        """The worker that runs an instance's outside engine."""
        store = self._state.store
        with self._state.lock:
            instance = store.instances.named(name)
            if not store.models.by_id[instance.model].outside:
                raise Invalid(f"{name} is no outside engine; it writes to the log of its worker's daemon")
            if instance.placement is None:
                raise Unavailable(f"{name} has no worker yet, so it has written nothing")
            return store.workers.by_id[instance.placement.device.worker]

    def tunnelled(self, name: str) -> WorkerRow:
        """A worker whose metrics go through the controller. Like every scrape, this takes no lock."""
        worker = self._state.store.workers.named(name)
        if worker.proxy_mode != "tunnel":
            raise NotFound(f"worker {name} has proxy_mode = {worker.proxy_mode!r}; /metrics/targets has its address")
        health = self._state.liveness.health.get(worker.id)
        if health and health.state == "not_ready":
            raise Unavailable(f"worker {name} is lost: {health.cause}")
        return worker
