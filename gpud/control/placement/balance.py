"""Improvements to a placement that already works."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpud.control.placement.allocation import Allocation, Demand, DeviceRef, ExpertAssignment, InstancePlacement
from gpud.control.placement.caching import free_for_moves
from gpud.control.placement.experts import fill
from gpud.control.placement.footprint import USEFUL_CONTEXT
from gpud.control.placement.instances import place_instance
from gpud.protocol.expert_set import NONE, ExpertSet

_CLEAR_GAIN = 50
"""Experts move only if more than one in so many then gets onto a GPU."""


class Transfer(NamedTuple):
    """None stands for copies that are new, or gone."""

    source: DeviceRef | None
    target: DeviceRef | None
    experts: ExpertSet


class _Drawbacks(NamedTuple):
    """Of an instance's placement. The least is the best."""

    replicas_beside: int
    is_cpu: bool


class _Merit(NamedTuple):
    """Of an assignment of experts. The greatest is the best."""

    whole_workers: int
    bytes_on_gpus: int


def instance_to_move(allocation: Allocation, demand: Demand) -> int | None:
    """The index of a placement to give up, if there is one further from the other replicas, or on a GPU."""
    placements = allocation.placements[demand.id]
    for index, old in reversed(list(enumerate(placements))):
        others = placements[:index] + placements[index + 1 :]
        drawbacks = _drawbacks(old, others)
        if not any(drawbacks) or allocation.availability(demand, old.device) != "up":
            continue
        trial = allocation.fork()
        trial.placements[demand.id] = others  # the old one keeps its memory, as it serves until the new one does
        # Placement's own choice, or the replacement could land somewhere no better, again and again.
        if found := place_instance(trial, demand, waiting=1):
            _, new = found
            if _drawbacks(new, others) < drawbacks and new.memory.context >= min(old.memory.context, USEFUL_CONTEXT):
                return index
    return None


def _drawbacks(placement: InstancePlacement, others: Sequence[InstancePlacement]) -> _Drawbacks:
    beside = sum(other.device.worker == placement.device.worker for other in others)
    return _Drawbacks(replicas_beside=beside, is_cpu=not placement.device.gpu)


def better_assignment(allocation: Allocation, demand: Demand) -> ExpertAssignment | None:
    """A fresh placement of the experts, if that gathers them beside an instance, or puts clearly more on GPUs."""
    footprint, now = demand.footprint, _merit(allocation, demand)
    weights = footprint.bytes_of(demand.everything)
    on_gpus = now.bytes_on_gpus if demand.hot is None else weights  # or it is for the traffic to say what goes there
    bar = _Merit(now.whole_workers, on_gpus + footprint.experts // _CLEAR_GAIN * footprint.largest_expert)
    ideal = _Merit(min(len(allocation.replicas_by_worker(demand)), demand.copies), weights)
    if bar >= ideal:
        return None
    # Judged without regard to what is loaded, or a rebalance could change the verdict and be undone.
    fresh = _afresh(allocation, demand._replace(loaded={}))
    if fresh is None or _merit(fresh, demand) <= bar:
        return None
    fewer_loads = _afresh(allocation, demand)
    if fewer_loads and _merit(fewer_loads, demand) >= _merit(fresh, demand):
        return fewer_loads.assignments[demand.id]
    return fresh.assignments[demand.id]


def _merit(allocation: Allocation, demand: Demand) -> _Merit:
    on_gpus = ExpertSet.union(experts for device, experts in allocation.counted(demand).items() if device.gpu)
    return _Merit(len(whole_workers(allocation, demand)), demand.footprint.bytes_of(on_gpus))


def _afresh(allocation: Allocation, demand: Demand) -> Allocation | None:
    """The model's experts placed from nothing, unless that loses a copy or cannot be carried out."""
    trial = allocation.fork()
    for device in allocation.open_devices(demand):
        trial.assign(demand, device, NONE)
    for copies in range(1, demand.copies + 1):
        fill(trial, demand, copies)
    for copies in range(1, demand.copies + 1):
        if len(trial.covered(demand, copies)) < len(allocation.covered(demand, copies)):
            return None
    for device, new in trial.assignments[demand.id].items():
        old = allocation.held(demand, device)
        if new - old and old - new and trial.free[device] < demand.footprint.largest_expert:
            return None  # it could end in a swap deadlock
    return trial


def spread(allocation: Allocation, demand: Demand) -> ExpertAssignment:
    """Even out the experts' bytes over the GPUs, and over the hosts' memory, in proportion to what each can take.

    A worker that has an instance and every expert keeps them: nothing is faster than that.
    """
    trial = allocation.fork()
    before: ExpertAssignment = {}
    while trial.assignments[demand.id] != before:  # one move can allow another, as no worker may have an expert twice
        before, whole = dict(trial.assignments[demand.id]), whole_workers(trial, demand)
        for gpu in (True, False):
            devices = [d for d in trial.open_devices(demand) if d.gpu == gpu and d.worker not in whole]
            _even_out(trial, demand, devices)
    return trial.assignments[demand.id]


def _even_out(allocation: Allocation, demand: Demand, devices: list[DeviceRef]) -> None:
    footprint, quota = demand.footprint, _quotas(allocation, demand, devices)

    def excess(device: DeviceRef) -> int:
        return footprint.bytes_of(allocation.held(demand, device)) - quota[device]

    givers = [device for device in devices if excess(device) > 0]
    for giver in givers:
        for taker in devices:
            size = min(excess(giver), -excess(taker))
            if size > 0:
                movable = allocation.movable(demand, allocation.held(demand, giver), giver, taker)
                kept = footprint.take_at_least(movable, footprint.bytes_of(movable) - size)
                allocation.move(demand, movable - kept, giver, taker)


def _quotas(allocation: Allocation, demand: Demand, devices: list[DeviceRef]) -> dict[DeviceRef, int]:
    """Each device's fair part of the bytes that they hold together, rounded up to whole experts."""
    unit, weights = demand.footprint.largest_expert, demand.footprint.bytes_of(demand.everything)
    held = {device: demand.footprint.bytes_of(allocation.held(demand, device)) for device in devices}
    capacity, free = {}, free_for_moves(allocation, demand)
    for device in devices:
        experts = (held[device] + free[device]) // unit - 1  # the memory for moving one stays free
        capacity[device] = min(max(experts * unit, held[device]), weights)
    total, pooled = sum(held.values()), sum(capacity.values()) or 1
    return {device: min(-(-total * size // (pooled * unit)) * unit, size) for device, size in capacity.items()}


def transfers(before: Mapping[DeviceRef, ExpertSet], after: Mapping[DeviceRef, ExpertSet]) -> Iterator[Transfer]:
    """What turns one assignment into another."""
    dropped = {device: experts - after.get(device, NONE) for device, experts in before.items()}
    for target, experts in after.items():
        added = experts - before.get(target, NONE)
        for source in dropped:
            if moved := added & dropped[source]:
                yield Transfer(source, target, moved)
                added -= moved
                dropped[source] -= moved
        if added:
            yield Transfer(None, target, added)
    yield from (Transfer(source, None, experts) for source, experts in dropped.items() if experts)


def whole_workers(allocation: Allocation, demand: Demand) -> set[int]:
    """Those with an instance and every expert, which never call another."""
    homes = allocation.replicas_by_worker(demand)
    return {worker for worker in homes if allocation.on_worker(demand, worker) == demand.everything}
