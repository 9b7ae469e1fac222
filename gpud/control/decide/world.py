"""The controller's knowledge at one moment, indexed for the pure functions that decide and describe."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property

from gpud.control.decide.backends import backend_specs
from gpud.control.decide.liveness import WorkerHealth
from gpud.control.decide.rows import AssignmentRow, ExternalPin, InstanceRow, ModelRow, WorkerRow
from gpud.control.placement.allocation import (
    Allocation,
    Availability,
    Demand,
    DeviceRef,
    ExpertAssignment,
    ExternalNeeds,
    Host,
    coverage,
)
from gpud.protocol.expert_set import ExpertSet
from gpud.protocol.speeds import Cores
from gpud.protocol.wire import ExpertStatus, InstanceReport
from gpud.speed.typical import typical_speed


class World:
    """The stored rows and the workers' reports, with the questions that deciding asks of them."""

    def __init__(
        self,
        workers: Iterable[WorkerRow],
        health: Mapping[int, WorkerHealth],
        models: Iterable[ModelRow],
        instances: Iterable[InstanceRow],
        assignments: Iterable[AssignmentRow],
        failing: Iterable[tuple[int, DeviceRef]] = (),
    ) -> None:
        self.workers = {worker.id: worker for worker in workers}
        self.health = health
        self.models = {model.id: model for model in models}
        self.instances: dict[int, list[InstanceRow]] = defaultdict(list)
        """By model, as are `assignments`, `expert_statuses` and `failing`."""
        self.assignments: dict[int, ExpertAssignment] = defaultdict(dict)
        self.expert_statuses: dict[int, dict[DeviceRef, ExpertStatus]] = defaultdict(dict)
        self.failing: dict[int, list[DeviceRef]] = defaultdict(list)
        self._reports: dict[tuple[int, int], InstanceReport] = {}
        self._placed: dict[int, list[InstanceRow]] = {}
        self._loaded: dict[int, ExpertAssignment] = {}
        self._uncovered: dict[int, ExpertSet] = {}
        self._engines: dict[int, ExternalNeeds] = {}
        for instance in instances:
            self.instances[instance.model].append(instance)
            if instance.placement:
                self._placed.setdefault(instance.placement.device.worker, []).append(instance)
        for row in assignments:
            self.assignments[row.model][row.device] = row.experts
        for model, device in failing:
            self.failing[model].append(device)
        for worker in self.workers:
            if status := health[worker].status:
                self._reports |= {(worker, report.id): report for report in status.instances}
                for expert_status in status.holdings:
                    self.expert_statuses[expert_status.model][DeviceRef(worker, expert_status.device)] = expert_status

    @cached_property
    def hosts(self) -> dict[int, Host]:
        processors = _processors({worker.id: worker.info.cores for worker in self.workers.values()})
        return {worker.id: self._host(worker, processors.get(worker.id, "")) for worker in self.workers.values()}

    @cached_property
    def _severed(self) -> list[int]:
        return [worker for worker in self.workers if self.health[worker].severed]

    @cached_property
    def unheard_workers(self) -> set[int]:
        return {worker for worker in self.workers if self.unheard([worker])}

    def settled_hosts(self, now: float, seconds: float) -> list[Host]:
        """The hosts, where those that have not been healthy for so long take no new work."""
        return [
            host._replace(availability="cordoned")
            if host.availability == "up" and now - self.health[host.id].since < seconds
            else host
            for host in self.hosts.values()
        ]

    def label(self, device: DeviceRef) -> str:
        return f"{self.workers[device.worker].name}/{device.name}"

    def alive(self, worker: int) -> bool:
        return self.health[worker].state == "ready"

    def report(self, instance: InstanceRow) -> InstanceReport | None:
        """What its worker says of its current attempt."""
        report = self._reports.get((instance.placement.device.worker, instance.id)) if instance.placement else None
        return report if report and report.attempt == instance.restart_count else None

    def runs(self, instance: InstanceRow) -> bool:
        report = self.report(instance)
        if instance.placement is None or report is None:
            return False
        return report.state == "running" and self.alive(instance.placement.device.worker)

    def live_statuses(self, model: int) -> dict[DeviceRef, ExpertStatus]:
        """Those of the living workers."""
        return {device: status for device, status in self.expert_statuses[model].items() if self.alive(device.worker)}

    def loaded(self, model: int) -> ExpertAssignment:
        """As living workers have reported it."""
        if model not in self._loaded:
            statuses = self.live_statuses(model).items()
            self._loaded[model] = {device: status.loaded for device, status in statuses if status.loaded}
        return self._loaded[model]

    def unheard(self, workers: Iterable[int]) -> bool:
        """Whether one of them has yet to report since the controller started, so that nobody knows what it holds."""
        return any(self.alive(worker) and self.health[worker].status is None for worker in workers)

    def copy_levels(self, model: ModelRow) -> list[ExpertSet]:
        """Item n has the experts that are loaded on more than n living workers, up to the copies wanted."""
        by_worker: dict[int, ExpertSet] = defaultdict(ExpertSet)
        for device, experts in self.loaded(model.id).items():
            by_worker[device.worker] |= experts
        return coverage(by_worker.values(), model.expert_copies)

    def uncovered(self, model: ModelRow) -> ExpertSet:
        """The experts with no live copy."""
        if model.id not in self._uncovered:
            everything = ExpertSet.below(model.sizing.footprint.experts)
            self._uncovered[model.id] = everything - ExpertSet.union(self.loaded(model.id).values())
        return self._uncovered[model.id]

    def assigned_to_living(self, model: int) -> ExpertAssignment:
        return {device: experts for device, experts in self.assignments[model].items() if self.alive(device.worker)}

    def out_of_reach(self, worker: int, model: int) -> set[int]:
        """The workers that this one is severed from, and that have experts which it can find nowhere else."""
        if not (severed := self.health[worker].severed):
            return set()
        loaded = self.loaded(model)
        reached = ExpertSet.union(experts for device, experts in loaded.items() if device.worker not in severed)
        return {device.worker for device, experts in loaded.items() if experts - reached}

    def cut_off(self, instance: InstanceRow) -> str:
        """Why it cannot reach some expert's copies, although the controller can."""
        if instance.placement is None:
            return ""
        home = self.workers[instance.placement.device.worker]
        if not (holders := self.out_of_reach(home.id, instance.model)):
            return ""
        names = ", ".join(sorted(self.workers[holder].name for holder in holders))
        return f"worker {home.name} cannot reach its experts on {names}, although the controller can"

    def load_failures(self, model: int) -> list[str]:
        failing = [status for status in self.live_statuses(model).values() if status.failed]
        return [f"{len(status.failed)} experts failed to load: {status.failure}" for status in failing]

    def instances_on(self, worker: int) -> list[InstanceRow]:
        return self._placed.get(worker, [])

    def vacant(self, worker: int) -> bool:
        """Nothing is assigned to it, and it holds nothing that is still on its way elsewhere."""
        assigned = {device.worker for assignment in self.assignments.values() for device in assignment}
        status = self.health[worker].status
        may_hold = status.holdings or status.instances if status else assigned
        return not (may_hold or worker in assigned or self.instances_on(worker))

    def outgoing(self, instance: InstanceRow) -> bool:
        """Whether it is to be replaced, and so does not count as a replica."""
        if instance.placement is None:
            return False
        model, host = self.models[instance.model], self.hosts[instance.placement.device.worker]
        worker = self.workers[host.id]
        welcome = host.cluster == model.cluster and model.worker_selector.items() <= host.labels.items()
        if engine := self.engine(model):
            welcome &= host.id in engine.specs
        marked = instance.moving or instance.retiring or instance.outdated
        return marked or worker.draining or not (welcome or worker.maintenance)

    def engine(self, model: ModelRow) -> ExternalNeeds | None:
        if model.id not in self._engines and isinstance(model.pinned, ExternalPin):
            self._engines[model.id] = ExternalNeeds(
                model.backend, backend_specs(self.workers.values(), model), model.pinned.checkpoint.kv_heads
            )
        return self._engines.get(model.id)

    def demand(self, model: ModelRow) -> Demand:
        instances = self.instances[model.id]
        placed = [(instance.placement, self.outgoing(instance)) for instance in instances if instance.placement]
        return Demand(
            id=model.id,
            name=model.name,
            cluster=model.cluster,
            selector=model.worker_selector,
            sizing=model.sizing,
            copies=model.expert_copies if model.replicas or instances or model.removed else 0,
            assignment=self.assignments[model.id],
            loaded=self.loaded(model.id),
            placements=[placement for placement, outgoing in placed if not outgoing],
            outgoing=[placement for placement, outgoing in placed if outgoing],
            unplaced=[instance.id for instance in instances if instance.placement is None],
            engine=self.engine(model),
            hot=model.hot,
            failing=self.failing[model.id],
            cut_off={worker for worker in self._severed if self.out_of_reach(worker, model.id)},
        )

    def demands(self) -> list[Demand]:
        return [self.demand(model) for model in self.models.values() if model.pinned]

    def is_settled(self, allocation: Allocation, demand: Demand) -> bool:
        """Whether the model has what it was given and nothing of it fails, so that it may be moved for the better."""
        if demand.unplaced or demand.outgoing or demand.failing or not demand.copies:
            return False
        if not demand.everything:
            return all(map(self.runs, self.instances[demand.id]))
        return bool(demand.assignment) and allocation.counted(demand) == demand.loaded

    def _host(self, worker: WorkerRow, processor: str) -> Host:
        devices, status = worker.info.devices, self.health[worker.id].status
        found = status.measurements if status else None
        speeds = {device.name: typical_speed(device.name != "cpu", device.speed) for device in devices}
        if found and found.cpu:
            speeds["cpu"] = found.cpu
        return Host(
            worker.id,
            worker.name,
            worker.cluster,
            worker.labels,
            self._availability(worker),
            budgets={device.name: device.budget_bytes for device in devices if not device.failure},
            speeds=speeds,
            links=found.links if found else {},
            measured=found is not None,
            processor=processor,
        )

    def _availability(self, worker: WorkerRow) -> Availability:
        if not self.alive(worker.id):
            return "lost"
        if worker.draining:
            return "draining"
        # One that has not reported yet may be dead, so it gets nothing new.
        health = self.health[worker.id]
        return "cordoned" if worker.maintenance or health.stopping or health.status is None else "up"


def _processors(cores: Mapping[int, Cores | None]) -> dict[int, str]:
    """By worker: a name that it shares with those that have a core in common with it, also through others."""
    groups: dict[str, list[tuple[frozenset[int], list[int]]]] = defaultdict(list)
    for worker, own in cores.items():
        if own is None:
            continue
        numbers, workers, apart = own.numbers, [worker], []
        for theirs, members in groups[own.machine]:
            if theirs.isdisjoint(own.numbers):
                apart.append((theirs, members))
            else:
                numbers, workers = numbers | theirs, members + workers
        groups[own.machine] = [*apart, (numbers, workers)]
    return {
        worker: f"cores of {workers[0]}" for machine in groups.values() for _, workers in machine for worker in workers
    }
