"""Where instances and experts go: hosts and demands in, a plan out, with as few changes as will do."""

from collections.abc import Sequence
from typing import NamedTuple

from gpud.control.placement import experts, extras, instances, spreading, swap_deadlock
from gpud.control.placement.allocation import Allocation, Demand, ExpertAssignment, Host, InstancePlacement
from gpud.control.placement.shortfall import Shortfall, explain
from gpud.protocol.expert_set import NONE, ExpertSet


class Plan(NamedTuple):
    """Where everything should be. The workers get there a load at a time."""

    assignments: dict[int, ExpertAssignment]
    """By model."""
    placements: dict[int, InstancePlacement]
    """For the instances that had none."""
    shortfalls: dict[int, Shortfall]
    """By model: why it lacks an instance, or a first copy of some expert."""
    hot: dict[int, list[ExpertSet]]
    """For the new models that are spread: their `Demand.hot`."""


def place(hosts: Sequence[Host], demands: Sequence[Demand]) -> Plan:
    """Every model gets what it needs to serve before any gets a spare copy, and healing goes before new models.

    Copies that only add speed come last.
    """
    allocation = _repair(Allocation(hosts, demands), demands)
    aside = [extras.set_aside(allocation, demand) for demand in demands]

    placements: dict[int, InstancePlacement] = {}
    shortfalls: dict[int, Shortfall] = {}
    wanted = [demand for demand in demands if demand.copies]
    for demand in sorted(wanted, key=lambda demand: demand.is_new):
        allocation, found = instances.place_instances(allocation, demand)
        placements |= zip(demand.unplaced, found, strict=False)
        if len(found) < len(demand.unplaced):
            shortfalls[demand.id] = explain(allocation, demand, needs_instance=True)
            if demand.is_new:
                continue  # its experts alone would be of no use
        allocation, shortfall = _place_first_copies(allocation, demand)
        if shortfall:
            shortfalls.setdefault(demand.id, shortfall)

    _place_spare_copies(allocation, demands)
    for demand, copies in zip(demands, aside, strict=True):
        extras.put_back(allocation, demand, copies)
    hot = _spread(allocation, [demand for demand in wanted if demand.is_new and demand.id not in shortfalls])
    return Plan(allocation.assignments, placements, shortfalls, hot)


def _spread(allocation: Allocation, demands: Sequence[Demand]) -> dict[int, list[ExpertSet]]:
    hot = {}
    for demand in demands:
        if spread := spreading.plan(allocation, demand):
            for device in allocation.assignments[demand.id] | spread:
                allocation.assign(demand, device, spread.get(device, NONE))
            hot[demand.id] = extras.allowance(allocation, demand, spread)
    return hot


def _repair(allocation: Allocation, demands: Sequence[Demand]) -> Allocation:
    """Undo what is no longer wanted, or can no longer be carried out."""
    for demand in demands:
        experts.drop_surplus(allocation, demand)
    overdrawn = [device for device, free in allocation.free.items() if free < 0]
    for device in overdrawn:  # its worker came back with a smaller budget, and the newest models give way
        allocation.clear(device, 0, demands[::-1], "spare")
        allocation.clear(device, 0, demands[::-1], "all")
    for demand in demands:
        experts.keep_stranded(allocation, demand)
    return swap_deadlock.cancel_blocked_swaps(allocation)


def _place_first_copies(allocation: Allocation, demand: Demand) -> tuple[Allocation, Shortfall | None]:
    """A model that is healing gets as many as fit. A new one gets all or none."""
    if not allocation.lacking(demand):
        return allocation, None
    if demand.is_new and experts.is_hopeless(allocation, demand):
        return allocation, explain(allocation, demand, needs_instance=False)
    filled = allocation.fork()
    complete = experts.fill(filled, demand, copies=1)
    if complete:
        return filled, None
    if experts.may_push(allocation, demand):
        pushed = filled.fork()
        complete = experts.push_in(pushed, demand, before=allocation)
        if complete:
            return pushed, None
    return allocation if demand.is_new else filled, explain(allocation, demand, needs_instance=False)


def _place_spare_copies(allocation: Allocation, demands: Sequence[Demand]) -> None:
    for demand in demands:  # first, so that no spare copy takes the memory that a first one needs
        experts.avoid_failing(allocation, demand)
    for demand in demands:
        if allocation.assignments[demand.id]:
            for copies in range(2, demand.copies + 1):
                experts.fill(allocation, demand, copies)
            experts.avoid_failing(allocation, demand)
            experts.release_draining(allocation, demand)
