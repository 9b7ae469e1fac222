"""The pool's memory with what is assigned to it, and the small moves from which placement is made."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from gpud.control.placement.footprint import InstanceMemory, Sizing
from gpud.protocol.expert_set import NONE, ExpertSet
from gpud.protocol.wire import BackendSpec

Availability = Literal["up", "cordoned", "draining", "lost"]
"""Only `up` takes new work. `cordoned` keeps what it has. What `draining` and `lost` have does not count as a copy."""


class DeviceRef(NamedTuple):
    worker: int
    name: str

    @property
    def gpu(self) -> bool:
        return self.name != "cpu"


class Host(NamedTuple):
    id: int
    name: str
    cluster: str
    labels: Mapping[str, str]
    availability: Availability
    budgets: Mapping[str, int]
    """Of the devices that work."""
    speeds: Mapping[str, float] = {}
    """At which they read weights, in bytes a second."""


class InstancePlacement(NamedTuple):
    """Where an instance runs."""

    device: DeviceRef
    memory: InstanceMemory
    others: tuple[str, ...] = ()
    """An outside engine's further GPUs on that worker. It takes the same room on each."""

    @property
    def devices(self) -> list[DeviceRef]:
        return [self.device, *(DeviceRef(self.device.worker, device) for device in self.others)]


class ExternalNeeds(NamedTuple):
    """The outside engine that a model needs."""

    backend: str
    specs: Mapping[int, BackendSpec]
    """By worker: the entries that take the model's format, parameters and variables."""
    kv_heads: int


ExpertAssignment = dict[DeviceRef, ExpertSet]


class Demand(NamedTuple):
    """What one model wants, and has."""

    id: int
    name: str
    cluster: str
    selector: Mapping[str, str]
    sizing: Sizing
    copies: int
    assignment: Mapping[DeviceRef, ExpertSet] = {}
    loaded: Mapping[DeviceRef, ExpertSet] = {}
    placements: Sequence[InstancePlacement] = ()
    outgoing: Sequence[InstancePlacement] = ()
    """Of instances that are being replaced. They only take memory."""
    unplaced: Sequence[int] = ()
    """Ids of the instances that need a seat."""
    engine: ExternalNeeds | None = None
    """With one, the model has no experts."""
    hot: Sequence[ExpertSet] | None = None
    """Once it is placed by traffic: item n has the experts that may have n + 1 copies beyond `copies`."""
    failing: Sequence[DeviceRef] = ()
    """The devices on which its loads or instances keep failing. They are a last resort."""
    cut_off: Collection[int] = ()
    """The workers that cannot reach some of its experts. They are a last resort for an instance."""

    @property
    def everything(self) -> ExpertSet:
        return ExpertSet.below(self.sizing.footprint.experts)

    @property
    def expert_bytes(self) -> int:
        return self.sizing.footprint.expert_bytes

    def avoids(self, device: DeviceRef) -> bool:
        """Whether an instance is not expected to serve there."""
        return device in self.failing or device.worker in self.cut_off

    def allows(self, host: Host) -> bool:
        offered = self.engine is None or host.id in self.engine.specs
        return offered and host.cluster == self.cluster and self.selector.items() <= host.labels.items()

    def availability(self, host: Host, device: str | None = None) -> Availability:
        if host.availability == "lost" or (device and device not in host.budgets):
            return "lost"
        return host.availability if self.allows(host) or host.availability == "cordoned" else "draining"


class Handover:
    """One model's way from the copies that are loaded to those that are assigned."""

    def __init__(self, assigned: Mapping[DeviceRef, ExpertSet], loaded: Mapping[DeviceRef, ExpertSet]) -> None:
        self._assigned, self._loaded = assigned, loaded
        self._settled = ExpertSet.union(experts & loaded.get(device, NONE) for device, experts in assigned.items())

    def arriving(self) -> ExpertAssignment:
        """Assigned, and yet to be loaded."""
        return _without_empty(
            {device: held - self._loaded.get(device, NONE) for device, held in self._assigned.items()}
        )

    def last_copies(self) -> ExpertAssignment:
        """No longer assigned where they are, and not yet loaded anywhere that they are assigned."""
        return _without_empty({device: held - self._settled for device, held in self._loaded.items()})

    def spare_copies(self) -> ExpertAssignment:
        """No longer assigned where they are, with another copy in place and their replacement still to come."""
        if not (awaited := self._settled & ExpertSet.union(self.arriving().values())):
            return {}
        return _without_empty(
            {device: (held & awaited) - self._assigned.get(device, NONE) for device, held in self._loaded.items()}
        )


def _without_empty(assignment: ExpertAssignment) -> ExpertAssignment:
    return {device: experts for device, experts in assignment.items() if experts}


def coverage(sets: Iterable[ExpertSet], depth: int) -> list[ExpertSet]:
    """Item n has the experts that are in more than n of the sets."""
    levels = [NONE] * depth
    for experts in sets:
        for n in range(depth):
            levels[n], experts = levels[n] | experts, levels[n] & experts
    return levels


class Allocation:
    def __init__(self, hosts: Iterable[Host], demands: Iterable[Demand]) -> None:
        self.hosts = {host.id: host for host in hosts}
        self.demands = {demand.id: demand for demand in demands}
        self.free = {
            DeviceRef(host.id, name): size for host in self.hosts.values() for name, size in host.budgets.items()
        }
        self.assignments: dict[int, ExpertAssignment] = {model: {} for model in self.demands}
        self.placements: dict[int, tuple[InstancePlacement, ...]] = dict.fromkeys(self.demands, ())
        for demand in self.demands.values():
            for placement in demand.placements:
                self.add_instance(demand, placement)
            for placement in demand.outgoing:
                self._claim(placement)
            for device, experts in demand.assignment.items():
                if device in self.free:
                    self.assign(demand, device, experts)

    def fork(self) -> "Allocation":
        other = copy.copy(self)
        other.free, other.placements = dict(self.free), dict(self.placements)
        other.assignments = {model: dict(assignment) for model, assignment in self.assignments.items()}
        return other

    def add_instance(self, demand: Demand, placement: InstancePlacement) -> None:
        self.placements[demand.id] += (placement,)
        self._claim(placement)

    def assign(self, demand: Demand, device: DeviceRef, experts: ExpertSet) -> None:
        assignment = self.assignments[demand.id]
        self._spend(device, (len(experts) - len(assignment.get(device, NONE))) * demand.expert_bytes)
        assignment[device] = experts
        if not experts:
            del assignment[device]

    def held(self, demand: Demand, device: DeviceRef) -> ExpertSet:
        return self.assignments[demand.id].get(device, NONE)

    def speed(self, device: DeviceRef) -> float:
        return self.hosts[device.worker].speeds.get(device.name) or 1

    def on_worker(self, demand: Demand, worker: int) -> ExpertSet:
        return ExpertSet.union(self.held(demand, DeviceRef(worker, name)) for name in self.hosts[worker].budgets)

    def availability(self, demand: Demand, device: DeviceRef) -> Availability:
        return demand.availability(self.hosts[device.worker], device.name)

    def counted(self, demand: Demand) -> ExpertAssignment:
        return {
            s: experts
            for s, experts in self.assignments[demand.id].items()
            if self.availability(demand, s) in ("up", "cordoned")
        }

    def covered(self, demand: Demand, copies: int) -> ExpertSet:
        """The experts that have at least so many copies."""
        return coverage(self.counted(demand).values(), copies)[-1]

    def living(self, demand: Demand) -> ExpertSet:
        """The experts with a copy, if only on a worker that is leaving."""
        return ExpertSet.union(
            e for s, e in self.assignments[demand.id].items() if self.availability(demand, s) != "lost"
        )

    def open_devices(self, demand: Demand) -> list[DeviceRef]:
        """Where the model may get more, best first: its instances' boxes, then as few other workers as can be."""
        homes = [placement.device for placement in self.placements[demand.id]]
        boxes = {device.worker: n for n, device in reversed(list(enumerate(homes)))}
        ranks: dict[DeviceRef, tuple[int | str, ...]] = {}
        for host in self.hosts.values():
            if demand.availability(host) == "up":
                devices = [DeviceRef(host.id, name) for name in host.budgets]
                room = {s: self.free[s] + len(self.held(demand, s)) * demand.expert_bytes for s in devices}
                used = any(self.held(demand, device) for device in devices)
                box = (
                    boxes.get(host.id, len(homes)),
                    -sum(room[s] for s in devices if s.gpu),
                    not used,
                    -sum(room.values()),
                )
                ranks |= {s: (*box, host.id, not s.gpu, s not in homes, -room[s], s.name) for s in devices}
        return sorted(ranks, key=ranks.__getitem__)

    def spare_bytes(self) -> dict[DeviceRef, int]:
        """For each device, about how much dropping its spare copies would free."""
        spare = dict.fromkeys(self.free, 0)
        for demand in self.demands.values():
            twice = self.covered(demand, 2)
            for device, experts in self.assignments[demand.id].items():
                spare[device] += len(experts & twice) * demand.expert_bytes
        return spare

    def obtainable(self, devices: Collection[DeviceRef]) -> int:
        """The bytes that these devices have together, once all their spare copies are dropped."""
        total = sum(self.free[device] for device in devices)
        for demand in self.demands.values():
            counted = self.counted(demand)
            inside = [counted.pop(device, NONE) for device in devices]
            firsts = ExpertSet.union(inside) - ExpertSet.union(counted.values())
            total += (sum(map(len, inside)) - len(firsts)) * demand.expert_bytes
        return total

    def clear(
        self, device: DeviceRef, size: int, demands: Iterable[Demand], which: Literal["hot", "spare", "all"]
    ) -> None:
        """Drop copies of those models from a device until `size` bytes are free there, if that can be.

        `spare` copies are those beyond the first, and `hot` ones those beyond what the model asks for.
        """
        if which != "hot":
            self.clear(device, size, demands := list(demands), "hot")
        for demand in demands:
            if self.free[device] < size and (held := self.held(demand, device)) and (demand.hot or which != "hot"):
                kept = {"hot": demand.copies, "spare": 1, "all": 0}[which]
                candidates = held & self.covered(demand, kept + 1) if kept else held
                keep = len(candidates) + (self.free[device] - size) // demand.expert_bytes
                self.assign(demand, device, held - candidates | candidates.first(max(keep, 0)))

    def _claim(self, placement: InstancePlacement) -> None:
        for device in placement.devices:
            self._spend(device, placement.memory.claim_bytes)

    def _spend(self, device: DeviceRef, size: int) -> None:
        if device in self.free:
            self.free[device] -= size
