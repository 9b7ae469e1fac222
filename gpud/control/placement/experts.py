"""The steps that place one model's experts. Each changes the allocation that it is given."""

from gpud.control.placement.allocation import Allocation, Demand, DeviceRef, coverage
from gpud.control.placement.caching import after_their_hosts
from gpud.protocol.expert_set import NONE, ExpertSet


def fill(allocation: Allocation, demand: Demand, copies: int) -> bool:
    """Add a copy of each expert that has fewer than `copies`. Returns whether all got one."""
    needy = allocation.lacking(demand, copies)
    if not needy:
        return True
    devices = after_their_hosts(allocation, demand, allocation.open_devices(demand))
    # With a little memory left free on each device, experts can be moved later.
    needy = _fill_free_memory(allocation, demand, devices, needy, headroom=demand.footprint.largest_expert)
    needy = _fill_free_memory(allocation, demand, devices, needy, headroom=0)
    if copies == 1:
        needy = _fill_by_displacing(allocation, demand, devices, needy)
    needy = _fill_by_shifting(allocation, demand, devices, needy)
    return not needy


def _fill_free_memory(
    allocation: Allocation, demand: Demand, devices: list[DeviceRef], needy: ExpertSet, headroom: int
) -> ExpertSet:
    """Returns the experts that are left over, as do the next two."""
    homes = {placement.device for placement in allocation.placements[demand.id]}
    for device in devices:
        if not needy:
            break
        free = allocation.free[device]
        # The headroom is not worth splitting a model that would just fit beside its instance.
        fits_whole = device in homes and free >= demand.footprint.bytes_of(needy)
        wanted = needy - allocation.on_worker(demand, device.worker)
        needy -= _add_what_fits(allocation, demand, device, wanted, free if fits_whole else free - headroom)
    return needy


def _fill_by_displacing(
    allocation: Allocation, demand: Demand, devices: list[DeviceRef], needy: ExpertSet
) -> ExpertSet:
    """First copies displace any model's spare ones."""
    for device in devices if needy else ():
        if wanted := needy - allocation.on_worker(demand, device.worker):
            size = demand.footprint.bytes_of(wanted)
            allocation.clear(device, size, allocation.demands.values(), "spare")
            needy -= _add_what_fits(allocation, demand, device, wanted, allocation.free[device])
    return needy


def _fill_by_shifting(allocation: Allocation, demand: Demand, devices: list[DeviceRef], needy: ExpertSet) -> ExpertSet:
    """The devices with free memory cannot take these experts, so they take others off a full one, which then can."""
    footprint = demand.footprint
    for roomy in devices:
        for full in devices:
            if not needy or allocation.free[roomy] < footprint.smallest_expert:
                break
            wanted = needy - allocation.on_worker(demand, full.worker)
            movable = allocation.held(demand, full) - allocation.on_worker(demand, roomy.worker)
            enough = footprint.take_at_least(movable, footprint.bytes_of(wanted))
            moved = footprint.take(enough, allocation.free[roomy])
            added = footprint.take(wanted, footprint.bytes_of(moved) + max(allocation.free[full], 0))
            if added:
                allocation.move(demand, moved, full, roomy)
                allocation.add(demand, full, added)
                needy -= added
    return needy


def _add_what_fits(
    allocation: Allocation, demand: Demand, device: DeviceRef, wanted: ExpertSet, size: int
) -> ExpertSet:
    """Within `size` bytes. Those that are still loaded there go first, since they cost no load."""
    footprint = demand.footprint
    if not wanted or size < footprint.smallest_expert:
        return NONE
    taken = footprint.take(wanted & demand.loaded.get(device, NONE), size)
    taken |= footprint.take(wanted - taken, size - footprint.bytes_of(taken))
    allocation.add(demand, device, taken)
    return taken


def is_hopeless(allocation: Allocation, demand: Demand) -> bool:
    """Its first copies exceed the whole cluster's memory. Asked first, as a search that fails is long and recurs."""
    needy = allocation.lacking(demand)
    if not needy:
        return False
    hosts = [host for host in allocation.hosts.values() if host.cluster == demand.cluster and host.availability == "up"]
    devices = [DeviceRef(host.id, name) for host in hosts for name in host.budgets]
    return demand.footprint.bytes_of(needy) > allocation.obtainable(devices)


def may_push(allocation: Allocation, demand: Demand) -> bool:
    """Whether `push_in` is worth a try."""
    others = any(assignment for model, assignment in allocation.assignments.items() if model != demand.id)
    return others and not is_hopeless(allocation, demand)


def push_in(allocation: Allocation, demand: Demand, before: Allocation) -> bool:
    """The last resort: take memory from other models' first copies. Returns whether every one has a place again."""
    others = [other for other in allocation.demands.values() if other.id != demand.id]
    complete = fill(allocation, demand, copies=1)
    if not complete:
        for device in allocation.open_devices(demand):
            needy = allocation.lacking(demand)
            allocation.clear(device, demand.footprint.bytes_of(needy), others, "all")
            allocation.add(demand, device, demand.footprint.take(needy, allocation.free[device]))
        if allocation.lacking(demand):
            return False
    displaced = [other for other in others if _has_lost_experts(before, allocation, other)]
    for other in displaced:
        complete = fill(allocation, other, copies=1)
        if not complete:
            return False
    return True


def _has_lost_experts(before: Allocation, after: Allocation, demand: Demand) -> bool:
    return bool(before.covered(demand, 1) - after.covered(demand, 1) or before.living(demand) - after.living(demand))


def drop_surplus(allocation: Allocation, demand: Demand) -> None:
    """Drop the copies beyond those wanted: first the ones not yet loaded, then those on the worst devices."""
    if not demand.copies:
        for device in list(allocation.assignments[demand.id]):
            allocation.assign(demand, device, NONE)
        return
    if not allocation.covered(demand, demand.copies + 1):
        return
    worst_first = [device for device in reversed(allocation.open_devices(demand)) if allocation.held(demand, device)]
    # A worker that has not reported since the controller started may be long dead, so only what is loaded counts.
    cordoned = allocation.counted(demand).keys() - set(worst_first)
    fixed = [allocation.held(demand, device) & demand.loaded.get(device, NONE) for device in cordoned]
    allowed = [*(demand.hot or ()), NONE]

    def find_surplus() -> ExpertSet:
        held = [*fixed, *(allocation.held(demand, device) for device in worst_first)]
        beyond = coverage(held, demand.copies + len(allowed))[demand.copies :]
        return ExpertSet.union(level - hot for level, hot in zip(beyond, allowed, strict=True))

    surplus = find_surplus()
    for spared in (demand.loaded, {}):
        for device in worst_first:
            if dropped := (allocation.held(demand, device) & surplus) - spared.get(device, NONE):
                allocation.drop(demand, device, dropped)
                surplus = find_surplus()


def keep_stranded(allocation: Allocation, demand: Demand) -> None:
    """Last copies whose destination is gone take their memory back from what has yet to load there."""
    if not demand.copies or demand.is_new:
        return
    stranded = demand.everything - allocation.living(demand)
    for device, loaded in demand.loaded.items():
        here = loaded & stranded
        if not here or allocation.availability(demand, device) == "lost":
            continue
        for other in reversed(allocation.demands.values()):
            lack = demand.footprint.bytes_of(here) - allocation.free[device]
            coming = allocation.held(other, device) - other.loaded.get(device, NONE)
            allocation.drop(other, device, other.footprint.take_at_least(coming, lack))
        kept = demand.footprint.take(here, allocation.free[device])
        allocation.add(demand, device, kept)
        stranded -= kept


def release_draining(allocation: Allocation, demand: Demand) -> None:
    """A draining worker stays assigned only the experts that have no other place."""
    for device in list(allocation.assignments[demand.id]):
        if allocation.availability(demand, device) == "draining":
            allocation.drop(demand, device, allocation.covered(demand, 1))


def avoid_failing(allocation: Allocation, demand: Demand) -> None:
    """What a device keeps failing to load goes to free memory elsewhere. Without any, it stays and is tried again."""
    for device in demand.failing:
        stuck = allocation.held(demand, device) - demand.loaded.get(device, NONE)
        if not stuck or allocation.availability(demand, device) != "up":
            continue
        others = [other for other in allocation.open_devices(demand) if other not in demand.failing]
        others.sort(key=lambda other: not stuck & demand.loaded.get(other, NONE))  # those that still have some
        for other in others:
            moved = demand.footprint.take(allocation.movable(demand, stuck, device, other), allocation.free[other])
            allocation.move(demand, moved, device, other)
            stuck -= moved
