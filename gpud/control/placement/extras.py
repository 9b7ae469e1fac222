"""Copies beyond those that a model asks for. They only add speed, so placement goes on as if they were not there."""

from gpud.control.placement.allocation import Allocation, Demand, ExpertAssignment, coverage
from gpud.protocol.expert_set import NONE, ExpertSet


def set_aside(allocation: Allocation, demand: Demand) -> ExpertAssignment:
    """Drops them and returns them: those not yet loaded before the others, and last those beside an instance."""
    aside: ExpertAssignment = {}
    if not demand.hot or not demand.copies:
        return aside
    homes = allocation.replicas_by_worker(demand)
    counted = allocation.counted(demand)
    best_first = [device for device in allocation.open_devices(demand) if device in counted]
    holders = [*sorted(counted.keys() - set(best_first)), *reversed(best_first)]  # cordoned ones first
    turns = [(device, spared) for spared in (True, False) for device in holders]
    extra = allocation.covered(demand, demand.copies + 1)
    for device, spares_loaded in sorted(turns, key=lambda turn: turn[0].worker in homes):
        spared = demand.loaded.get(device, NONE) if spares_loaded else NONE
        if dropped := (allocation.held(demand, device) & extra) - spared:
            allocation.drop(demand, device, dropped)
            aside[device] = aside.get(device, NONE) | dropped
            extra = allocation.covered(demand, demand.copies + 1)
    return aside


def put_back(allocation: Allocation, demand: Demand, aside: ExpertAssignment) -> None:
    """As many as still have room. A device that keeps failing to load gets only those that it has."""
    for device, experts in aside.items():
        wanted = experts - allocation.on_worker(demand, device.worker)
        loaded = wanted & demand.loaded.get(device, NONE)
        for part in (loaded, NONE if device in demand.failing else wanted - loaded):
            allocation.add(demand, device, demand.footprint.take(part, allocation.free[device]))


def without_extras(allocation: Allocation) -> Allocation:
    bare = allocation.fork()
    for demand in bare.demands.values():
        set_aside(bare, demand)
    return bare


def allowance(allocation: Allocation, demand: Demand, assignment: ExpertAssignment) -> list[ExpertSet]:
    """The `Demand.hot` under which an assignment has no surplus."""
    staying = [
        held for device, held in assignment.items() if allocation.availability(demand, device) in ("up", "cordoned")
    ]
    return [level for level in coverage(staying, demand.copies + len(staying))[demand.copies :] if level]
