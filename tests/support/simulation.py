"""The controller's real state, scheduler and database, with model workers and a virtual clock."""

import itertools
from collections import Counter

from gpud.config import Settings
from gpud.control import views
from gpud.control.footprint import Footprint
from gpud.control.liveness import Presence
from gpud.control.rows import ModelRow, Pinned, WorkerRow, wall_time
from gpud.control.scheduler import Scheduler
from gpud.control.state import State
from gpud.control.store import Store
from gpud.expert_set import NONE, ExpertSet
from gpud.wire import DeviceOffer, Endpoint, Holding, InstanceReport, Introduction, Status, Target

MB = 10**6
TICK = 0.5


def worker_row(name, budgets, speed=10**9, **labels):
    introduction = Introduction(
        name=name,
        version="0",
        address=f"{name}.invalid:1",
        endpoint=Endpoint(address=f"tcp://{name}.invalid:2"),
        devices=[
            DeviceOffer(name=d, budget_bytes=b, speed=speed * (1 if d == "cpu" else 40)) for d, b in budgets.items()
        ],
    )
    secrets = {"identity_hash": name, "credential_hash": name, "secret": bytes(range(32)), "boot": name}
    return WorkerRow(name=name, introduction=introduction, cluster="default", labels=labels, **secrets)


def model_row(name, experts, layers=1, **fields):
    """An expert takes 1 MB, and an instance 2.56 MB."""
    defaults = {"backend": "builtin", "replicas": 1, "expert_copies": 1, "worker_selector": {}}
    defaults |= {"restart_on_error": True, "max_context": None, "kv_cache_bytes": None, "cluster": "default"}
    pinned = Pinned("f", {"shard": (1, 2)}, Footprint(tuple(range(layers)), experts // layers, MB, 0, 0, 10_000, 256))
    return ModelRow(name=name, source=name, **defaults | {"folder": name, "pinned": pinned} | fields)


class Machine:
    """Follows its target within its budgets, a few loads at a time."""

    def __init__(self, number, budgets):
        self.id, self.budgets = number, budgets
        self.connected, self.loads_fail, self.starts_fail, self.busy, self.speed = True, False, False, False, 6
        self.loads = 0
        self.power(True)

    def power(self, on):
        self.on, self.fresh, self.target = on, True, Target()
        self.held, self.failed, self.started = {}, {}, {}

    def used(self, device):
        experts = sum(len(experts) for (_, name), experts in self.held.items() if name == device)
        claims = [i.claim_bytes for i, state in self.started.values() if i.device == device and state == "running"]
        return experts * MB + sum(claims)

    def follow(self):
        wanted = {(m.id, device): experts for m in self.target.models for device, experts in m.experts.items()}
        self.held = {key: self.held.get(key, NONE) & experts for key, experts in wanted.items()}
        instances = [instance for model in self.target.models for instance in model.instances]
        before = {(i.id, i.attempt): state for i, state in self.started.values()}
        self.started = {i.id: (i, before.get((i.id, i.attempt), "starting")) for i in instances}
        for i in instances:
            if before.get((i.id, i.attempt)) == "starting" and self.room(i.device) >= i.claim_bytes:
                self.started[i.id] = i, "error" if self.starts_fail else "running"
        self.failed = {key: experts - self.held[key] for key, experts in wanted.items() if self.loads_fail}
        for key, experts in {} if self.loads_fail else wanted.items():
            new = (experts - self.held[key]).first(min(self.speed, self.room(key[1]) // MB))
            self.held[key] |= new
            self.loads += len(new)

    def room(self, device):
        return self.budgets[device] - self.used(device)

    def status(self):
        holdings = [
            Holding(model=key[0], device=key[1], loaded=held, failed=self.failed.get(key, NONE), failure="disk full")
            for key, held in self.held.items()
        ]
        reports = [
            InstanceReport(id=i.id, attempt=i.attempt, state=state, message="boom", idle=i.retiring and not self.busy)
            for i, state in self.started.values()
        ]
        return Status(holdings=holdings, instances=reports)


class Pool:
    def __init__(self, folder, **settings):
        self.now, self.machines, self.state = 0.0, {}, None
        self._path, self._settings = folder / "gpud.db", Settings(worker=False, **settings)
        self._names, self._instances, self._newest = itertools.count(1), set(), 0
        self.restart()

    def restart(self):
        if self.state:
            self.store.close()
        self.store = Store(self._path)
        self.store.db.execute("PRAGMA synchronous = OFF")  # thousands of commits, and no power cut to outlast
        self.state = State(self.store, self._settings, {}, lambda: self.now)
        self.scheduler = Scheduler(self.state)

    def join(self, cpu, gpu=0, **labels):
        budgets = {"cpu": int(cpu * MB)} | ({"cuda:0": int(gpu * MB)} if gpu else {})
        with self.store.transaction():
            row = self.store.workers.add(worker_row(f"w{next(self._names)}", budgets, **labels))
        assert row.id > max((machine.id for machine in self.machines.values()), default=0)
        self.state.liveness.beat(row.id, self.now)
        self.machines[row.name] = Machine(row.id, budgets)
        return self.machines[row.name]

    def deploy(self, name, experts, **fields):
        with self.store.transaction():
            self.store.models.add(model_row(name, experts, **fields))

    def change(self, name, **fields):
        with self.store.transaction():
            self.store.models.change(self.store.models.named(name), **fields)

    def goodbye(self, machine):
        machine.power(False)
        if machine.id in self.store.workers.by_id:
            self.state.liveness.leave(machine.id, self.now)

    def run(self, seconds, each=lambda: None, late=lambda: False):
        """`late` says whether a machine misses its turn, so that reports and targets cross."""
        for _ in range(round(seconds / TICK)):
            self.now += TICK
            for machine in self.machines.values():
                if machine.on and machine.id not in self.store.workers.by_id:
                    machine.power(False)
                if machine.on and not late():
                    machine.follow()
                    if machine.connected:
                        self._exchange(machine)
            self.state.liveness.check(self.now)
            self.scheduler.clean()
            self.scheduler.reconcile()
            self._check()
            each()

    def copies(self, name):
        """For each expert, how many machines really have it."""
        model = self.store.models.named(name)
        counts = Counter(
            number
            for machine in self.machines.values()
            for number in ExpertSet.union(held for (m, _), held in machine.held.items() if m == model.id)
        )
        return [counts[number] for number in range(model.pinned.footprint.experts)]

    def model(self, name):
        return views.model(self.state.world(), self.state.notes(), self.store.models.named(name))

    def worker(self, name):
        return views.worker(self.state.world(), self.store.workers.named(name))

    def instances(self):
        world, notes = self.state.world(), self.state.notes()
        return [views.instance(world, notes, row) for row in self.store.instances]

    def seats(self):
        return [(instance.name, instance.worker, instance.state) for instance in self.instances()]

    def _exchange(self, machine):
        liveness, targets = self.state.liveness, self.state.targets.current
        if machine.fresh:
            machine.fresh, liveness.presences[machine.id] = False, Presence(self.now, self.now)
            targets.pop(machine.id, None)
        liveness.beat(machine.id, self.now)
        presence = liveness.presences[machine.id]
        presence.status, presence.target_version = machine.status(), machine.target.version
        presence.heartbeat_at = wall_time()
        machine.target = targets.get(machine.id, machine.target)

    def _check(self):
        planned = Counter()
        for share in self.store.shares:
            planned[share.slot] += len(share.experts) * MB
        for instance in self.store.instances:
            if instance.seat:
                planned[instance.seat.slot] += instance.seat.room.claim_bytes
        budgets = {(m.id, device): size for m in self.machines.values() for device, size in m.budgets.items()}
        assert all(size <= budgets[slot] for slot, size in planned.items()), "a budget is exceeded"
        numbers = set(self.store.instances.by_id)
        assert all(number > self._newest for number in numbers - self._instances), "an id is used again"
        self._instances, self._newest = numbers, max([self._newest, *numbers])
