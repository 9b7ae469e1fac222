"""The pool's memory with what is assigned to it, and the small moves from which placement is made."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from gpud.control.placement.footprint import InstanceMemory, Sizing
from gpud.protocol.expert_set import NONE, ExpertSet
from gpud.protocol.wire import BackendSpec

Availability = Literal["up", "held", "leaving", "lost"]
"""Only `up` takes new work. `held` keeps what it has. What `leaving` and `lost` have does not count as a copy."""


class DeviceRef(NamedTuple):
    worker: int
    device: str

    @property
    def gpu(self) -> bool:
        return self.device != "cpu"


class Host(NamedTuple):
    id: int
    name: str
    cluster: str
    labels: Mapping[str, str]
    standing: Availability
    budgets: Mapping[str, int]
    """Of the devices that work."""
    speeds: Mapping[str, float] = {}
    """At which they read weights, in bytes a second."""


class InstancePlacement(NamedTuple):
    """Where an instance runs."""

    slot: DeviceRef
    room: InstanceMemory
    others: tuple[str, ...] = ()
    """An outside engine's further GPUs on that worker. It takes the same room on each."""

    @property
    def slots(self) -> list[DeviceRef]:
        return [self.slot, *(DeviceRef(self.slot.worker, device) for device in self.others)]


class ExternalNeeds(NamedTuple):
    """The outside engine that a model needs."""

    backend: str
    offers: Mapping[int, BackendSpec]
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
    shares: Mapping[DeviceRef, ExpertSet] = {}
    loaded: Mapping[DeviceRef, ExpertSet] = {}
    seats: Sequence[InstancePlacement] = ()
    outgoing: Sequence[InstancePlacement] = ()
    """Of instances that are being replaced. They only take memory."""
    unseated: Sequence[int] = ()
    """Ids of the instances that need a seat."""
    engine: ExternalNeeds | None = None
    """With one, the model has no experts."""
    hot: Sequence[ExpertSet] | None = None
    """Once it is placed by traffic: item n has the experts that may have n + 1 copies beyond `copies`."""
    failing: Sequence[DeviceRef] = ()
    """The devices on which its loads or instances keep failing. They are a last resort."""

    @property
    def everything(self) -> ExpertSet:
        return ExpertSet.below(self.sizing.footprint.experts)

    @property
    def expert_bytes(self) -> int:
        return self.sizing.footprint.expert_bytes

    def allows(self, host: Host) -> bool:
        offered = self.engine is None or host.id in self.engine.offers
        return offered and host.cluster == self.cluster and self.selector.items() <= host.labels.items()

    def standing(self, host: Host, device: str | None = None) -> Availability:
        if host.standing == "lost" or (device and device not in host.budgets):
            return "lost"
        return host.standing if self.allows(host) or host.standing == "held" else "leaving"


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
        self.shares: dict[int, ExpertAssignment] = {model: {} for model in self.demands}
        self.seats: dict[int, tuple[InstancePlacement, ...]] = dict.fromkeys(self.demands, ())
        for demand in self.demands.values():
            for seat in demand.seats:
                self.sit(demand, seat)
            for seat in demand.outgoing:
                self._claim(seat)
            for slot, experts in demand.shares.items():
                if slot in self.free:
                    self.assign(demand, slot, experts)

    def fork(self) -> "Allocation":
        other = copy.copy(self)
        other.free, other.seats = dict(self.free), dict(self.seats)
        other.shares = {model: dict(shares) for model, shares in self.shares.items()}
        return other

    def sit(self, demand: Demand, seat: InstancePlacement) -> None:
        self.seats[demand.id] += (seat,)
        self._claim(seat)

    def assign(self, demand: Demand, slot: DeviceRef, experts: ExpertSet) -> None:
        shares = self.shares[demand.id]
        self._spend(slot, (len(experts) - len(shares.get(slot, NONE))) * demand.expert_bytes)
        shares[slot] = experts
        if not experts:
            del shares[slot]

    def held(self, demand: Demand, slot: DeviceRef) -> ExpertSet:
        return self.shares[demand.id].get(slot, NONE)

    def speed(self, slot: DeviceRef) -> float:
        return self.hosts[slot.worker].speeds.get(slot.device) or 1

    def on_worker(self, demand: Demand, worker: int) -> ExpertSet:
        return ExpertSet.union(self.held(demand, DeviceRef(worker, name)) for name in self.hosts[worker].budgets)

    def standing(self, demand: Demand, slot: DeviceRef) -> Availability:
        return demand.standing(self.hosts[slot.worker], slot.device)

    def counted(self, demand: Demand) -> ExpertAssignment:
        return {
            s: experts for s, experts in self.shares[demand.id].items() if self.standing(demand, s) in ("up", "held")
        }

    def covered(self, demand: Demand, copies: int) -> ExpertSet:
        """The experts that have at least so many copies."""
        return coverage(self.counted(demand).values(), copies)[-1]

    def living(self, demand: Demand) -> ExpertSet:
        """The experts with a copy, if only on a worker that is leaving."""
        return ExpertSet.union(e for s, e in self.shares[demand.id].items() if self.standing(demand, s) != "lost")

    def open_slots(self, demand: Demand) -> list[DeviceRef]:
        """Where the model may get more, best first: its instances' boxes, then as few other workers as can be."""
        homes = [seat.slot for seat in self.seats[demand.id]]
        boxes = {slot.worker: n for n, slot in reversed(list(enumerate(homes)))}
        ranks: dict[DeviceRef, tuple[int | str, ...]] = {}
        for host in self.hosts.values():
            if demand.standing(host) == "up":
                slots = [DeviceRef(host.id, name) for name in host.budgets]
                room = {s: self.free[s] + len(self.held(demand, s)) * demand.expert_bytes for s in slots}
                used = any(self.held(demand, slot) for slot in slots)
                box = (
                    boxes.get(host.id, len(homes)),
                    -sum(room[s] for s in slots if s.gpu),
                    not used,
                    -sum(room.values()),
                )
                ranks |= {s: (*box, host.id, not s.gpu, s not in homes, -room[s], s.device) for s in slots}
        return sorted(ranks, key=ranks.__getitem__)

    def spare_bytes(self) -> dict[DeviceRef, int]:
        """For each device, about how much dropping its spare copies would free."""
        spare = dict.fromkeys(self.free, 0)
        for demand in self.demands.values():
            twice = self.covered(demand, 2)
            for slot, experts in self.shares[demand.id].items():
                spare[slot] += len(experts & twice) * demand.expert_bytes
        return spare

    def obtainable(self, slots: Collection[DeviceRef]) -> int:
        """The bytes that these devices have together, once all their spare copies are dropped."""
        total = sum(self.free[slot] for slot in slots)
        for demand in self.demands.values():
            counted = self.counted(demand)
            inside = [counted.pop(slot, NONE) for slot in slots]
            firsts = ExpertSet.union(inside) - ExpertSet.union(counted.values())
            total += (sum(map(len, inside)) - len(firsts)) * demand.expert_bytes
        return total

    def clear(
        self, slot: DeviceRef, size: int, demands: Iterable[Demand], which: Literal["hot", "spare", "all"]
    ) -> None:
        """Drop copies of those models from a device until `size` bytes are free there, if that can be.

        `spare` copies are those beyond the first, and `hot` ones those beyond what the model asks for.
        """
        if which != "hot":
            self.clear(slot, size, demands := list(demands), "hot")
        for demand in demands:
            if self.free[slot] < size and (held := self.held(demand, slot)) and (demand.hot or which != "hot"):
                kept = {"hot": demand.copies, "spare": 1, "all": 0}[which]
                candidates = held & self.covered(demand, kept + 1) if kept else held
                keep = len(candidates) + (self.free[slot] - size) // demand.expert_bytes
                self.assign(demand, slot, held - candidates | candidates.first(max(keep, 0)))

    def _claim(self, seat: InstancePlacement) -> None:
        for slot in seat.slots:
            self._spend(slot, seat.room.claim_bytes)

    def _spend(self, slot: DeviceRef, size: int) -> None:
        if slot in self.free:
            self.free[slot] -= size
