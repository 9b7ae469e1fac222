"""A model of a worker: it follows its target within its budgets, a few loads at a time, and reports as `Sync` does."""

import functools
import itertools
import json

from msgspec.structs import replace

from gpud.errors import Gone, GpudError, Unauthorized
from gpud.protocol.directory import Directory
from gpud.protocol.expert_set import NONE, ExpertSet
from gpud.protocol.speeds import Measurements
from gpud.protocol.wire import (
    BackendSpec,
    DeviceInfo,
    Endpoint,
    Enrolment,
    ExpertStatus,
    InstanceReport,
    Report,
    Status,
    Target,
    WorkerInfo,
)

MB = 10**6


@functools.cache
def expert_sizes(fingerprint):
    """By expert number. A simulated model's fingerprint stands in for its manifest, and spells them out."""
    layer_experts, layer_sizes = json.loads(fingerprint)
    return [size for size in layer_sizes for _ in range(layer_experts)]


@functools.lru_cache(4096)
def bytes_of(fingerprint, experts):
    return sum(expert_sizes(fingerprint)[number] for number in experts)


def introduction(name, budgets, speed=10**9, broken=(), **labels):
    devices = [
        DeviceInfo(name=d, budget_bytes=size, speed=speed * (1 if d == "cpu" else 40), failure="ECC" * (d in broken))
        for d, size in budgets.items()
    ]
    return WorkerInfo(
        name=name,
        version="0",
        labels=labels,
        address=f"{name}.invalid:1",
        endpoint=Endpoint(address=f"tcp://{name}.invalid:2"),
        devices=devices,
        backends={"vllm": BackendSpec(gpus=(0, 1, 2))},
    )


class Machine:
    cores, link, measures = None, None, True
    """Its `Cores`, the `LinkSpeed` that it finds to any other, and whether it ever reports what it finds."""

    def __init__(self, name, budgets, **traits):
        self.name, self.budgets, self.traits = name, budgets, traits
        self.id, self.credential, self.boots, self.loads, self.speed = 0, "", 0, 0, 6
        self.stored, self.broken, self.tokens, self.suspects = Target(), (), {}, []
        self.busy, self.directory = False, Directory()
        self.mend()
        self.power(True)

    def mend(self):
        self.connected = self.reachable = True
        """The first is for all traffic, and the second for its channel alone."""
        self.frozen = self.loads_fail = self.starts_fail = False
        self.severed = ()
        """The ids of the workers that it alone cannot reach."""

    def power(self, on):
        self.on, self.frozen, self.stopping, self.boots = on, False, False, self.boots + 1
        self.boot, self.target, self.followed = f"{self.name}.{self.boots}", Target(), ""
        self.held, self.failed, self.started, self._fingerprints = {}, {}, {}, {}
        self.introduction = replace(
            introduction(self.name, self.budgets, broken=self.broken, **self.traits), cores=self.cores
        )
        self._known, self._serials = None, itertools.count(1)

    def answers(self, boot):
        """Whether a ping on its channel does."""
        there = self.on and self.connected and self.reachable and not self.frozen
        return there and boot == self.boot and bool(self.followed)

    def has(self, model):
        return ExpertSet.union(held for (number, _), held in self.held.items() if number == model)

    def used(self, device):
        experts = sum(
            bytes_of(self._fingerprints[model], held) for (model, name), held in self.held.items() if name == device
        )
        running = (i for i, state in self.started.values() if state == "running" and device in (i.device, *i.others))
        return experts + sum(i.claim_bytes for i in running)

    def free(self, device):
        return self.budgets[device] - self.used(device)

    def follow(self):
        models, self.followed = self.target.models, self.target.version
        self._fingerprints = {model.id: model.fingerprint for model in models}
        wanted = {(m.id, d): experts for m in models for d, experts in m.experts.items() if d not in self.broken}
        self.held = {key: self.held.get(key, NONE) & experts for key, experts in wanted.items()}
        instances = [i for model in models for i in model.instances if i.device not in self.broken]
        before = {(i.id, i.attempt): state for i, state in self.started.values()}
        self.started = {i.id: (i, before.get((i.id, i.attempt), "starting")) for i in instances}
        for i in instances:
            fits = all(i.claim_bytes <= self.free(device) for device in (i.device, *i.others))
            if before.get((i.id, i.attempt)) == "starting" and fits:
                self.started[i.id] = i, "error" if self.starts_fail else "running"
        self.failed = {key: experts - self.held[key] for key, experts in wanted.items() if self.loads_fail}
        for key, experts in wanted.items():
            if not self.loads_fail and (missing := experts - self.held[key]):
                self._load(*key, missing.first(self.speed))

    def _load(self, model, device, experts):
        """In order, so that one which does not fit holds up those after it."""
        sizes, free = expert_sizes(self._fingerprints[model]), self.free(device)
        count = sum(total <= free for total in itertools.accumulate(sizes[number] for number in experts))
        self.held[model, device] |= experts.first(count)
        self.loads += count

    def status(self):
        holdings = [
            ExpertStatus(
                model=key[0], device=key[1], loaded=held, failed=self.failed.get(key, NONE), failure="disk full"
            )
            for key, held in self.held.items()
        ]
        reports = [
            InstanceReport(id=i.id, attempt=i.attempt, state=state, message="boom", idle=i.retiring and not self.busy)
            for i, state in self.started.values()
        ]
        return Status(
            used_bytes={name: self.used(name) for name in self.budgets},
            holdings=holdings,
            instances=reports,
            measurements=self._measurements(),
        )

    def _measurements(self):
        if self.target.surveyed is None or not self.measures:
            return None
        return Measurements(links={peer.id: self.link for peer in self.target.surveyed if self.link})

    def enrol(self, call):
        enrolment = Enrolment(identity=self.name, boot=self.boot, introduction=self.introduction)
        self.credential = call("enrol", enrolment).credential

    def sync(self, call):
        """`call(method, *arguments)` reaches the controller's `Fleet`, or raises."""
        try:
            any(self._exchange(call) for _ in range(3))
        except Gone:
            self.target = self.stored = Target()
        except GpudError:
            if not self.target.version:
                self.target = self.stored

    def _exchange(self, call):
        """Returns whether the next can wait for a heartbeat."""
        status, known, self._known = self.status(), self._known, None
        report = Report(
            boot=self.boot,
            serial=next(self._serials),
            target_version=self.followed,
            introduction=None if known else self.introduction,
            status=None if status == known else status,
            suspects=self.suspects + [peer.id for peer in self.target.peers if peer.id in self.severed],
            stopping=self.stopping,
            directory_version=self.directory.version,
            tokens=self.tokens,
        )
        self.tokens, self.suspects = {}, []
        try:
            reply = call("exchange", self.credential, report)
        except Unauthorized:
            self.enrol(call)
            return False
        self._known = None if reply.resend else status
        if reply.directory:
            self.directory = self.directory.updated(reply.directory)
        if reply.target:
            self.target = self.stored = reply.target
            self.id = reply.target.worker_id
        return not reply.resend
