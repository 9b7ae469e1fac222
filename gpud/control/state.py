"""What the controller's parts share, under one lock."""

import secrets
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np

from gpud.config import Settings
from gpud.control.decide.liveness import Liveness
from gpud.control.decide.rows import AssignmentRow, DismissalRow, ModelRow, WorkerRow
from gpud.control.decide.views import Download, Notes
from gpud.control.decide.world import World
from gpud.control.fleet.targets import Targets
from gpud.control.fleet.timers import FailingDevices
from gpud.control.placement.allocation import ExpertAssignment
from gpud.control.store.store import Store
from gpud.errors import Invalid
from gpud.protocol.wire import Credentials
from gpud.tokens import INFER, JOIN


class State:
    def __init__(self, store: Store, settings: Settings, roles: Mapping[str, str], clock: Callable[[], float]) -> None:
        self.store, self.settings, self.clock = store, settings, clock
        self.lock, store.events.keep = store.lock, settings.max_events
        self.roles = roles
        """Of the token files, by hash."""
        self.liveness = Liveness(settings, store.workers.by_id, clock())
        self.targets = Targets(secrets.token_hex(4))
        self.shortfalls: dict[int, str] = {}
        self.failing = FailingDevices()
        self.downloads: dict[int, Download] = {}
        self.tokens: dict[int, Counter[int]] = {}
        """By model and expert number: how many tokens were routed there since the controller started."""
        self.traffic: dict[int, np.ndarray] = {}
        """The same, [experts], since the model was last rebalanced. It fades with time."""
        self.benchmarks: dict[int, list[int]] = {}
        """By worker: the ids of the benchmarks that it is to run, in order."""
        self.trusted: list[tuple[str, str]] = []
        """The coordinators' networks, each with the model that it may ask."""
        self.on_change: Callable[[], None] = lambda: None

    def world(self) -> World:
        store = self.store
        return World(
            store.workers, self.liveness.health, store.models, store.instances, store.assignments, self.failing
        )

    def notes(self) -> Notes:
        return Notes(self.shortfalls, self.downloads, self.settings.worker and len(self.store.workers.by_id) == 1)

    def credentials(self) -> Credentials:
        """For the workers, which have no use for the join token."""
        roles = {digest: role for digest, role in self.roles.items() if role != JOIN}
        roles |= {key.key_hash: INFER for key in self.store.keys}
        return Credentials(guarded=self.settings.guarded, roles=roles, trusted=self.trusted)

    def check_cluster(self, name: str) -> None:
        if name not in self.store.clusters.by_name:
            raise Invalid(f"cluster: there is no cluster named {name!r}")

    def count_tokens(self, number: int, counts: Mapping[int, int]) -> None:
        with self.lock:
            if (model := self.store.models.by_id.get(number)) and model.pinned and not model.outside:
                experts = model.pinned.footprint.experts
                counts = {expert: n for expert, n in counts.items() if 0 <= expert < experts and 0 < n < 2**53}
                self.tokens.setdefault(number, Counter()).update(counts)
                self.traffic.setdefault(number, np.zeros(experts))[list(counts)] += list(counts.values())

    def assign(self, model: ModelRow, before: ExpertAssignment, after: ExpertAssignment) -> None:
        table = self.store.assignments
        for device in sorted(before.keys() | after.keys()):
            name = f"{model.id}/{device.worker}/{device.name}"
            if device not in after:
                table.remove(table.named(name))
            elif device not in before:
                table.add(AssignmentRow(name=name, model=model.id, device=device, experts=after[device]))
            else:
                table.change(table.named(name), experts=after[device])

    def remove_worker(self, worker: WorkerRow) -> None:
        store = self.store
        for instance in store.instances:
            if instance.placement and instance.placement.device.worker == worker.id:
                store.instances.remove(instance)
        for row in store.assignments:
            if row.device.worker == worker.id:
                store.assignments.remove(row)
        store.workers.remove(worker)
        if worker.boot not in store.dismissals.by_name:
            store.dismissals.add(DismissalRow(name=worker.boot, credential_hash=worker.credential_hash))
