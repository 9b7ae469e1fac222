"""The pool's memory with what is assigned to it, and the small moves from which placement is made."""

import copy
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from gpud.control.placement.footprint import Footprint, InstanceMemory, Sizing
from gpud.protocol.expert_set import NONE, ExpertSet
from gpud.protocol.speeds import DeviceSpeed, LinkSpeed
from gpud.protocol.wire import BackendSpec
from gpud.speed.typical import typical_speed

Availability = Literal["up", "cordoned", "draining", "lost"]
"""Only `up` takes new work. `cordoned` keeps what it has. What `draining` and `lost` have does not count as a copy."""


class DeviceRef(NamedTuple):
    """One device of one worker."""

    worker: int
    name: str

    @property
    def gpu(self) -> bool:
        return self.name != "cpu"


class Host(NamedTuple):
    """A worker, as placement sees it."""

    id: int
    name: str
    cluster: str
    labels: Mapping[str, str]
    availability: Availability
    budgets: Mapping[str, int]
    """Of the devices that work."""
    speeds: Mapping[str, DeviceSpeed] = {}
    links: Mapping[int, LinkSpeed] = {}
    """To the few workers that it has measured."""
    measured: bool = False
    """Until then, `speeds` has typical figures."""
    processor: str = ""
    """The same for workers that run on the same cores. Empty if they are not known."""

    def speed(self, device: str) -> DeviceSpeed:
        return self.speeds.get(device) or typical_speed(device != "cpu", 10**10)


class InstancePlacement(NamedTuple):
    """Where an instance runs."""

    device: DeviceRef
    memory: InstanceMemory
    others: tuple[str, ...] = ()
    """An outside engine's further GPUs on that worker. It takes the same memory on each."""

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
    """Ids of the instances that need a placement."""
    engine: ExternalNeeds | None = None
    """With one, the model has no experts."""
    hot: Sequence[ExpertSet] | None = None
    """Once it is spread for speed: item n has the experts that may have n + 1 copies beyond `copies`."""
    failing: Sequence[DeviceRef] = ()
    """The devices on which its loads or instances keep failing. They are a last resort."""
    cut_off: Collection[int] = ()
    """The workers that cannot reach some of its experts. They are a last resort for an instance."""

    @property
    def footprint(self) -> Footprint:
        return self.sizing.footprint

    @property
    def everything(self) -> ExpertSet:
        return ExpertSet.below(self.footprint.experts)

    @property
    def is_new(self) -> bool:
        """Whether none of its experts has a place yet."""
        return not self.assignment

    def avoids(self, device: DeviceRef) -> bool:
        """Whether an instance is not expected to serve there."""
        return device in self.failing or device.worker in self.cut_off

    def allows(self, host: Host) -> bool:
        has_backend = self.engine is None or host.id in self.engine.specs
        return has_backend and host.cluster == self.cluster and self.selector.items() <= host.labels.items()

    def availability(self, host: Host, device: str | None = None) -> Availability:
        """A worker that the model may no longer use is draining, as far as the model goes."""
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


class _WorkerRank(NamedTuple):
    """Of a worker for more of a model's experts. The least is the best."""

    first_instance: int
    """The number of the model's first instance there. Workers with none come after all that have one."""
    minus_gpu_bytes: int
    is_unused: bool
    minus_bytes: int
    worker: int


class Allocation:
    """Who has which bytes of each device, while a plan is being made. An idea is tried on a `fork`."""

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
        assignment, size = self.assignments[demand.id], demand.footprint.bytes_of
        self._spend(device, size(experts) - size(assignment.get(device, NONE)))
        assignment[device] = experts
        if not experts:
            del assignment[device]

    def add(self, demand: Demand, device: DeviceRef, experts: ExpertSet) -> None:
        if experts:
            self.assign(demand, device, self.held(demand, device) | experts)

    def drop(self, demand: Demand, device: DeviceRef, experts: ExpertSet) -> None:
        if experts:
            self.assign(demand, device, self.held(demand, device) - experts)

    def move(self, demand: Demand, experts: ExpertSet, source: DeviceRef, target: DeviceRef) -> None:
        self.drop(demand, source, experts)
        self.add(demand, target, experts)

    def movable(self, demand: Demand, experts: ExpertSet, source: DeviceRef, target: DeviceRef) -> ExpertSet:
        """Those that may go from one device to the other, since no worker may have an expert twice."""
        return experts if source.worker == target.worker else experts - self.on_worker(demand, target.worker)

    def replicas_by_worker(self, demand: Demand) -> Counter[int]:
        return Counter(placement.device.worker for placement in self.placements[demand.id])

    def bytes_by_device(self, demand: Demand) -> dict[DeviceRef, int]:
        """What the model's experts take, on the devices that have any."""
        return {device: demand.footprint.bytes_of(held) for device, held in self.assignments[demand.id].items()}

    def held(self, demand: Demand, device: DeviceRef) -> ExpertSet:
        return self.assignments[demand.id].get(device, NONE)

    def workers_with_instances(self) -> set[int]:
        return {placement.device.worker for placements in self.placements.values() for placement in placements}

    def on_worker(self, demand: Demand, worker: int) -> ExpertSet:
        return ExpertSet.union(self.held(demand, DeviceRef(worker, name)) for name in self.hosts[worker].budgets)

    def availability(self, demand: Demand, device: DeviceRef) -> Availability:
        return demand.availability(self.hosts[device.worker], device.name)

    def counted(self, demand: Demand) -> ExpertAssignment:
        """The copies that are there to stay."""
        assignment = self.assignments[demand.id].items()
        return {device: held for device, held in assignment if self.availability(demand, device) in ("up", "cordoned")}

    def covered(self, demand: Demand, copies: int) -> ExpertSet:
        """The experts that have at least so many copies."""
        return coverage(self.counted(demand).values(), copies)[-1]

    def lacking(self, demand: Demand, copies: int = 1) -> ExpertSet:
        """The experts that have fewer."""
        return demand.everything - self.covered(demand, copies)

    def living(self, demand: Demand) -> ExpertSet:
        """The experts with a copy, if only on a worker that is draining."""
        assignment = self.assignments[demand.id].items()
        return ExpertSet.union(held for device, held in assignment if self.availability(demand, device) != "lost")

    def open_devices(self, demand: Demand) -> list[DeviceRef]:
        """Where the model may get more, best first: its instances' workers, then as few others as can be."""
        homes = [placement.device for placement in self.placements[demand.id]]
        first_instances = {device.worker: n for n, device in reversed(list(enumerate(homes)))}
        own, home_devices = self.bytes_by_device(demand), set(homes)
        by_rank = {}
        for host in self.hosts.values():
            if demand.availability(host) != "up":
                continue
            devices = [DeviceRef(host.id, name) for name in host.budgets]
            size = {device: self.free[device] + own.get(device, 0) for device in devices}
            rank = _WorkerRank(
                first_instance=first_instances.get(host.id, len(homes)),
                minus_gpu_bytes=-sum(size[device] for device in devices if device.gpu),
                is_unused=own.keys().isdisjoint(devices),
                minus_bytes=-sum(size.values()),
                worker=host.id,
            )
            # GPUs before the CPU, an instance's own device first, and then the largest.
            by_rank[rank] = sorted(devices, key=lambda d: (not d.gpu, d not in home_devices, -size[d], d.name))
        return [device for rank in sorted(by_rank) for device in by_rank[rank]]

    def usable_bytes(self, pushing: bool, own: Demand | None = None) -> dict[DeviceRef, int]:
        """For each device, about what an instance can have once the spare copies there and `own`'s experts have gone.

        If `pushing`, every expert makes way.
        """
        usable = dict(self.free)
        for demand in self.demands.values():
            all_yield = pushing or (own is not None and demand.id == own.id)
            yielding = demand.everything if all_yield else self.covered(demand, 2)
            for device, experts in self.assignments[demand.id].items():
                usable[device] += demand.footprint.bytes_of(experts & yielding)
        return usable

    def obtainable(self, devices: Collection[DeviceRef]) -> int:
        """The bytes that these devices have together, once all their spare copies are dropped."""
        total = sum(self.free[device] for device in devices)
        for demand in self.demands.values():
            elsewhere = self.counted(demand)
            inside = [elsewhere.pop(device) for device in devices if device in elsewhere]
            first_copies = ExpertSet.union(inside) - ExpertSet.union(elsewhere.values())
            total += sum(map(demand.footprint.bytes_of, inside)) - demand.footprint.bytes_of(first_copies)
        return total

    def clear(self, device: DeviceRef, size: int, demands: Collection[Demand], which: Literal["spare", "all"]) -> None:
        """Drop copies of those models from a device until `size` bytes are free there, if that can be.

        `spare` copies are those beyond the first.
        """
        for demand in demands:
            lack, candidates = size - self.free[device], self.held(demand, device)
            if lack <= 0:
                return
            if not candidates:
                continue
            if which == "spare":
                candidates &= self.covered(demand, 2)
            kept = demand.footprint.take(candidates, demand.footprint.bytes_of(candidates) - lack)
            self.drop(demand, device, candidates - kept)

    def _claim(self, placement: InstancePlacement) -> None:
        for device in placement.devices:
            self._spend(device, placement.memory.claim_bytes)

    def _spend(self, device: DeviceRef, size: int) -> None:
        if device in self.free:
            self.free[device] -= size
