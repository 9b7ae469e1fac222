"""The controller's real state, fleet, scheduler and database, with model workers and a virtual clock."""

import functools
import itertools
import json
import secrets
import sqlite3
from collections import Counter

from sqlite_utils import Database

from gpud.checkpoint.external.checkpoint import ExternalCheckpoint
from gpud.config import Settings
from gpud.control.decide import views
from gpud.control.decide.rows import ExternalPin, ModelRow, OwnPin, WorkerRow
from gpud.control.directory import directory_of, newest_worker
from gpud.control.fleet.fleet import Fleet
from gpud.control.fleet.maintenance import Maintenance
from gpud.control.fleet.targets import Targets
from gpud.control.placement.footprint import Footprint
from gpud.control.scheduler import Scheduler
from gpud.control.state import ClusterState
from gpud.control.store.migrations import migrations
from gpud.control.store.store import Store
from gpud.control.traffic import ExpertTraffic
from gpud.experts.channel.messages import ExpertReply
from gpud.protocol.wire import Credentials, Report
from gpud.speed.work import Work
from tests.support.machine import MB, Machine, bytes_of, introduction

TICK = 0.5


def worker_row(name, budgets, **labels):
    identity = {"identity_hash": name, "credential_hash": name, "secret": bytes(range(32)), "boot": name}
    return WorkerRow(name=name, info=introduction(name, budgets), cluster="default", labels=labels, **identity)


def model_row(name, experts, layers=1, sizes=None, top_k=1, **fields):
    """An expert takes 1 MB, or its layer's `sizes`, and an instance 2.56 MB. Under `vllm`, it has the experts too."""
    defaults = {"backend": "builtin", "replicas": 1, "expert_copies": 1, "worker_selector": {}}
    defaults |= {"restart_on_error": True, "max_context": None, "kv_cache_bytes": None, "cluster": "default"}
    footprint = Footprint(
        tuple(range(layers)),
        experts // max(layers, 1),
        sizes or (MB,) * layers,
        0,
        0,
        10_000,
        256,
        work=Work(top_k=top_k),
    )
    pinned = OwnPin(json.dumps([footprint.layer_experts, footprint.expert_sizes]), {"shard": (1, 2)}, footprint)
    if fields.get("backend") == "vllm":
        pinned = ExternalPin("f", pinned.stamps, ExternalCheckpoint("safetensors", "", experts * MB, 2, 10_000, 256))
    return ModelRow(name=name, source=name, **defaults | {"folder": name, "pinned": pinned} | fields)


@functools.cache
def _schema():
    migrations.apply(db := Database(memory=True))
    return db


def _database():
    _schema().conn.backup(connection := sqlite3.connect(":memory:", check_same_thread=False))
    connection.execute("PRAGMA foreign_keys = ON")
    return Database(connection, execute_plugins=False)


class Pool:
    """It is also the fleet's channel, and the threads on which that is called."""

    def __init__(self, folder=None, tick=TICK, **settings):
        """Without a folder, the database is in memory."""
        self.now, self.tick, self.machines, self.state = 0.0, tick, {}, None
        self._file, self.settings = folder / "gpud.db" if folder else _database(), Settings(worker=False, **settings)
        self._names = itertools.count(1)
        self.restart()

    def restart(self):
        if self.state and self.store.db is not self._file:
            self.store.close()
        self.assemble(Store(self._file))

    def assemble(self, store):
        self.store = store
        self.store.db.execute("PRAGMA synchronous = OFF")  # thousands of commits, and no power cut to outlast
        self.state = ClusterState(self.store, self.settings, lambda: self.now)
        self.targets, self.traffic = Targets(secrets.token_hex(4)), ExpertTraffic()
        self.fleet = Fleet(self.state, self.targets, self.traffic, self, self)
        self.scheduler, self.maintenance = Scheduler(self.state, self.targets), Maintenance(self.state)

    def reconcile(self):
        done = self.scheduler.reconcile(Credentials(guarded=self.settings.guarded), {})
        self.fleet.directories.publish(directory_of(self.state, done.world), done.world, newest_worker(self.state))
        return done

    def directory(self):
        return directory_of(self.state, self.state.world())

    def ask(self, peers, _call):
        machines = {peer: self.machines[peer.name] for peer in peers}
        return {
            peer: ExpertReply()
            if machine.answers(peer.boot)
            else ExpertReply(error="no answer", closed=machine.connected and not machine.on)
            for peer, machine in machines.items()
        }

    def submit(self, job, *arguments):
        job(*arguments)

    def call(self, method, *arguments):
        return getattr(self.fleet, method)(*arguments)

    def join(self, cpu, gpu=0, gpus=1, **traits):
        budgets = {"cpu": int(cpu * MB)} | {f"cuda:{n}": int(gpu * MB) for n in range(gpus) if gpu}
        machine = Machine(f"w{next(self._names)}", budgets, **traits)
        self.machines[machine.name] = machine
        machine.sync(self.call)
        machine.id = self.store.workers.named(machine.name).id
        return machine

    def deploy(self, name, experts, **fields):
        with self.store.transaction():
            self.store.models.add(model_row(name, experts, **fields))

    def change(self, name, **fields):
        with self.store.transaction():
            self.store.models.change(self.store.models.named(name), **fields)

    def goodbye(self, machine):
        report = Report(boot=machine.boot, goodbye=True)
        machine.power(False)
        self.call("exchange", machine.credential, report)

    def run(self, seconds, each=lambda: None):
        for _ in range(round(seconds / self.tick)):
            self.now += self.tick
            for machine in self.machines.values():
                if machine.on and not machine.frozen:
                    self.turn(machine)
            self.decide()
            each()

    def turn(self, machine):
        machine.follow()
        if machine.connected:
            machine.sync(self.call)

    def decide(self):
        self.fleet.check_heartbeats()
        self.scheduler.clean()
        self.reconcile()
        self.check_plan()

    def check_plan(self):
        planned, placed = Counter(), {}
        for row in self.store.assignments:
            planned[row.device] += bytes_of(self.store.models.by_id[row.model].pinned.fingerprint, row.experts)
            bits = placed.get(key := (row.model, row.device.worker), 0)
            assert not bits & row.experts.bits, "a worker has two copies of an expert"
            placed[key] = bits | row.experts.bits
        for placement in (instance.placement for instance in self.store.instances if instance.placement):
            planned.update(dict.fromkeys(placement.devices, placement.memory.claim_bytes))
        for (worker, name), size in planned.items():
            (device,) = (d for d in self.store.workers.by_id[worker].info.devices if d.name == name)
            lost = self.state.liveness.health[worker].state != "ready"  # it may have shrunk just before
            assert lost or size <= device.budget_bytes, "a budget is exceeded"

    def copies(self, name):
        """For each expert, how many machines really have it."""
        model = self.store.models.named(name)
        counts = Counter(number for machine in self.machines.values() for number in machine.has(model.id))
        return [counts[number] for number in range(model.pinned.footprint.experts)]

    def model(self, name):
        return views.model(self.state.world(), self.state.notes(), self.store.models.named(name))

    def worker(self, name):
        return views.worker(self.state.world(), self.store.workers.named(name))

    def instances(self):
        world, notes = self.state.world(), self.state.notes()
        return [views.instance(world, notes, row) for row in self.store.instances.listed()]

    def placements(self):
        return [(instance.name, instance.worker, instance.state) for instance in self.instances()]
