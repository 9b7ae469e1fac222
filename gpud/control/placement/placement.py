"""Where instances and experts go. Pure: hosts and demands in, a plan out, with as few changes as will do."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from gpud.control.placement import external, swap_deadlock
from gpud.control.placement.allocation import (
    Allocation,
    Demand,
    DeviceRef,
    ExpertAssignment,
    Host,
    InstancePlacement,
    coverage,
)
from gpud.control.placement.footprint import SMALLEST_CONTEXT, USEFUL_CONTEXT
from gpud.protocol.expert_set import NONE, ExpertSet
from gpud.sizes import format_size

_PLACEMENTS_TO_TRY = 8


class Plan(NamedTuple):
    assignments: dict[int, ExpertAssignment]
    """By model."""
    placements: dict[int, InstancePlacement]
    """For the instances that had none."""
    shortfalls: dict[int, str]
    """Why a model lacks an instance, or a first copy of some expert."""


def place(hosts: Sequence[Host], demands: Sequence[Demand]) -> Plan:
    allocation = Allocation(hosts, demands)
    for demand in demands:
        _trim(allocation, demand)
    for device in [
        device for device, free in allocation.free.items() if free < 0
    ]:  # a worker came back with a smaller budget
        allocation.clear(device, 0, demands[::-1], "spare")
        allocation.clear(device, 0, demands[::-1], "all")
    for demand in demands:
        _keep_stranded(allocation, demand)
    allocation = swap_deadlock.cancel_blocked_swaps(allocation)

    placements: dict[int, InstancePlacement] = {}
    shortfalls = {}
    # Healing goes before new models, and every model's first copies before any spare ones.
    for demand in sorted((demand for demand in demands if demand.copies), key=lambda demand: not demand.assignment):
        allocation, found = _place_instances(allocation, demand)
        placements |= zip(demand.unplaced, found, strict=False)
        if len(found) < len(demand.unplaced):
            shortfalls[demand.id] = _shortfall(allocation, demand, instance=True)
        if not demand.assignment and demand.id not in shortfalls and _hopeless(allocation, demand):
            shortfalls[demand.id] = _shortfall(allocation, demand, instance=False)
        if allocation.covered(demand, 1) != demand.everything and (demand.assignment or demand.id not in shortfalls):
            trial = allocation.fork()
            if not fill(trial, demand, 1):
                if _may_push(allocation, demand) and _push_in(pushed := trial.fork(), demand, allocation):
                    trial = pushed
                else:
                    shortfalls.setdefault(demand.id, _shortfall(allocation, demand, instance=False))
            if demand.assignment or demand.id not in shortfalls:  # a part of a new model would be of no use
                allocation = trial
    for demand in demands:
        _avoid_failing(allocation, demand)
    for demand in demands:
        if allocation.assignments[demand.id]:
            for copies in range(2, demand.copies + 1):
                fill(allocation, demand, copies)
            _avoid_failing(allocation, demand)
            _release_leavers(allocation, demand)
    return Plan(allocation.assignments, placements, shortfalls)


def fill(allocation: Allocation, demand: Demand, copies: int) -> bool:
    """Add a copy of each expert that has fewer than `copies`. Returns whether all got one."""
    needy = demand.everything - allocation.covered(demand, copies)
    if not needy:
        return True
    devices, size = allocation.open_devices(demand), demand.expert_bytes
    homes = {placement.device for placement in allocation.placements[demand.id]}
    # First with room left for moving one expert, then without, and last by displacing copies that matter less.
    for spare, displace in ((size, False), (0, False), (0, True)):
        for device in devices:
            if not (wanted := needy - allocation.on_worker(demand, device.worker)):
                continue
            if displace:
                allocation.clear(
                    device, len(wanted) * size, allocation.demands.values(), "spare" if copies == 1 else "hot"
                )
            # That room is not worth splitting a model that would just fit beside its instance.
            whole = device in homes and allocation.free[device] >= len(needy) * size
            count = max(allocation.free[device] - (0 if whole else spare), 0) // size
            taken = (wanted & demand.loaded.get(device, NONE)).first(count)  # these cost no load
            taken |= (wanted - taken).first(count - len(taken))
            allocation.assign(demand, device, allocation.held(demand, device) | taken)
            needy -= taken
        if not needy:
            return True
    # Workers with room hold these experts already. They take others off a full worker, which then takes these.
    for roomy in (device for device in devices if allocation.free[device] >= size):
        for full in devices:
            wanted = needy - allocation.on_worker(demand, full.worker)
            moved = allocation.held(demand, full) - allocation.on_worker(demand, roomy.worker)
            count = min(len(wanted), len(moved), allocation.free[roomy] // size)
            allocation.assign(demand, roomy, allocation.held(demand, roomy) | moved.first(count))
            allocation.assign(demand, full, allocation.held(demand, full) - moved.first(count) | wanted.first(count))
            needy -= wanted.first(count)
    return not needy


def _trim(allocation: Allocation, demand: Demand) -> None:
    """Drop the copies beyond those wanted: first the ones not yet loaded, then those on the worst devices."""
    if not demand.copies:
        for device in list(allocation.assignments[demand.id]):
            allocation.assign(demand, device, NONE)
    elif allocation.covered(demand, demand.copies + 1):
        worst_first = [device for device in allocation.open_devices(demand)[::-1] if allocation.held(demand, device)]
        # A worker that has not reported since the controller started may be long dead.
        others = allocation.counted(demand).keys() - set(worst_first)
        held = [allocation.held(demand, device) & demand.loaded.get(device, NONE) for device in others]

        def surplus() -> ExpertSet:
            allowed = [*(demand.hot or ()), NONE]
            levels = coverage([*held, *(allocation.held(demand, s) for s in worst_first)], demand.copies + len(allowed))
            return ExpertSet.union(level - hot for level, hot in zip(levels[demand.copies :], allowed, strict=True))

        extra = surplus()
        for spared in (demand.loaded, {}):
            for device in worst_first:
                if dropped := allocation.held(demand, device) & extra - spared.get(device, NONE):
                    allocation.assign(demand, device, allocation.held(demand, device) - dropped)
                    extra = surplus()


def _keep_stranded(allocation: Allocation, demand: Demand) -> None:
    """Last copies whose destination is gone take their room back from what has yet to load there."""
    size = demand.expert_bytes
    stranded = demand.everything - allocation.living(demand)
    for device, loaded in demand.loaded.items() if stranded and demand.copies and demand.assignment else ():
        if not (here := loaded & stranded) or allocation.availability(demand, device) == "lost":
            continue
        for other in reversed(allocation.demands.values()):
            held, lack = allocation.held(other, device), len(here) * size - allocation.free[device]
            if lack > 0 and (coming := held - other.loaded.get(device, NONE)):
                allocation.assign(other, device, held - coming.first(-(-lack // other.expert_bytes)))
        kept = here.first(max(allocation.free[device], 0) // size)
        allocation.assign(demand, device, allocation.held(demand, device) | kept)
        stranded -= kept


def _release_leavers(allocation: Allocation, demand: Demand) -> None:
    """A worker that is leaving stays assigned only the experts that have no other place."""
    for device, experts in list(allocation.assignments[demand.id].items()):
        if allocation.availability(demand, device) == "draining":
            allocation.assign(demand, device, experts - allocation.covered(demand, 1))


def _avoid_failing(allocation: Allocation, demand: Demand) -> None:
    """What a device keeps failing to load goes to free room elsewhere. Without any, it stays and is tried again."""
    for device in demand.failing:
        stuck = allocation.held(demand, device) - demand.loaded.get(device, NONE)
        if not stuck or allocation.availability(demand, device) != "up":
            continue
        others = [other for other in allocation.open_devices(demand) if other not in demand.failing]
        for other in sorted(others, key=lambda other: not stuck & demand.loaded.get(other, NONE)):
            movable = stuck if other.worker == device.worker else stuck - allocation.on_worker(demand, other.worker)
            if moved := movable.first(max(allocation.free[other], 0) // demand.expert_bytes):
                allocation.assign(demand, device, allocation.held(demand, device) - moved)
                allocation.assign(demand, other, allocation.held(demand, other) | moved)
                stuck -= moved


def _place_instances(allocation: Allocation, demand: Demand) -> tuple[Allocation, list[InstancePlacement]]:
    """Seats for as many of the model's waiting instances as have a place."""
    placements: list[InstancePlacement] = []
    attempts = [demand]
    if demand.failing or demand.cut_off:
        attempts.append(demand._replace(failing=(), cut_off=()))
    for asking in attempts:
        while (waiting := len(demand.unplaced) - len(placements)) and (
            placed := place_instance(allocation, asking, waiting)
        ):
            allocation, placement = placed
            placements += [placement, *_place_round(allocation, asking, waiting - 1)]
    return allocation, placements


def _place_round(allocation: Allocation, demand: Demand, waiting: int) -> list[InstancePlacement]:
    """A seat in free room changes no other worker's rank, so one ranking serves until a worker's second turn."""
    placements: dict[int, InstancePlacement] = {}
    taken, fewest = Counter(placement.device.worker for placement in allocation.placements[demand.id]), None
    for placement in _options(allocation, demand, waiting, pushing=False) if waiting else ():
        if (worker := placement.device.worker) in placements:
            continue
        if fewest not in (None, taken[worker]) or any(
            allocation.free[s] < placement.memory.claim_bytes for s in placement.devices
        ):
            break
        placements[worker], fewest = placement, taken[worker]
        if len(placements) == waiting:
            break
    for placement in placements.values():
        allocation.add_instance(demand, placement)
    return list(placements.values())


def _options(allocation: Allocation, demand: Demand, waiting: int, pushing: bool) -> Iterator[InstancePlacement]:
    return (external.placement_options if demand.engine else _placement_options)(allocation, demand, waiting, pushing)


def place_instance(allocation: Allocation, demand: Demand, waiting: int) -> tuple[Allocation, InstancePlacement] | None:
    """Seat one of `waiting` instances so that every expert still has a place. Failing devices are left out."""
    if _hopeless(allocation, demand):
        return None
    for pushing in (False, True)[: 1 + _may_push(allocation, demand)]:
        for placement in islice(_options(allocation, demand, waiting, pushing), _PLACEMENTS_TO_TRY):
            trial = allocation.fork()
            trial.add_instance(demand, placement)
            for device in placement.devices:
                trial.clear(device, 0, trial.demands.values(), "spare")
                trial.clear(device, 0, [demand, *(trial.demands.values() if pushing else ())], "all")
            fits = all(trial.free[device] >= 0 for device in placement.devices)
            if fits and (_push_in(trial, demand, allocation) if pushing else fill(trial, demand, 1)):
                return trial, placement
    return None


def _hopeless(allocation: Allocation, demand: Demand) -> bool:
    """Its first copies exceed the whole cluster's room. Asked first, as a search that fails is long and recurs."""
    if not (needy := demand.everything - allocation.covered(demand, 1)):
        return False
    devices = [device for device in allocation.free if allocation.hosts[device.worker].cluster == demand.cluster]
    room = allocation.obtainable([device for device in devices if allocation.hosts[device.worker].availability == "up"])
    return len(needy) * demand.expert_bytes > room


def _may_push(allocation: Allocation, demand: Demand) -> bool:
    return any(
        assignment for model, assignment in allocation.assignments.items() if model != demand.id
    ) and not _hopeless(allocation, demand)


def _push_in(allocation: Allocation, demand: Demand, before: Allocation) -> bool:
    """The last resort: take room from other models' first copies. Returns whether those all found another place."""
    others = [other for other in allocation.demands.values() if other.id != demand.id]
    for device in () if fill(allocation, demand, 1) else allocation.open_devices(demand):
        needy = demand.everything - allocation.covered(demand, 1)
        allocation.clear(device, len(needy) * demand.expert_bytes, others, "all")
        allocation.assign(
            demand,
            device,
            allocation.held(demand, device) | needy.first(allocation.free[device] // demand.expert_bytes),
        )
    pushed = [
        other
        for other in others
        if before.covered(other, 1) - allocation.covered(other, 1) or before.living(other) - allocation.living(other)
    ]
    return allocation.covered(demand, 1) == demand.everything and all(fill(allocation, other, 1) for other in pushed)


def _placement_options(
    allocation: Allocation, demand: Demand, waiting: int, pushing: bool
) -> Iterator[InstancePlacement]:
    """Best first: apart from the other replicas, on a GPU, and where the whole model fits."""
    devices, spare, size = allocation.open_devices(demand), allocation.spare_bytes(), demand.expert_bytes
    own = {device: len(allocation.held(demand, device)) * size for device in devices}
    twice = allocation.covered(demand, 2)
    firsts = {device: len(allocation.held(demand, device) - twice) * size for device in devices}
    usable = {device: allocation.free[device] + spare[device] + firsts[device] for device in devices}
    if pushing:
        models = allocation.demands.values()
        usable = {
            s: allocation.free[s] + sum(len(allocation.held(m, s)) * m.expert_bytes for m in models) for s in devices
        }
    boxes: dict[int, int] = {}
    for device in devices:
        boxes[device.worker] = boxes.get(device.worker, 0) + usable[device]
    weights = len(demand.everything) * size
    taken = Counter(placement.device.worker for placement in allocation.placements[demand.id])

    claims = {
        name: demand.sizing.instance_memory(name, SMALLEST_CONTEXT).claim_bytes for name in {s.name for s in devices}
    }

    def least(device: DeviceRef) -> int:
        return claims[device.name]

    def rank(device: DeviceRef) -> tuple[object, ...]:
        whole = weights + least(device)
        fits = (usable[device] < whole, boxes[device.worker] < whole)
        return taken[device.worker], not device.gpu, *fits, -own[device], -usable[device], device

    # What is left over in the pool once the experts are in, less a part of one that each device may waste.
    pool = sum(allocation.free[device] + own[device] for device in devices) - size * len(devices)
    ample, tight = ((pool - weights * copies) / waiting for copies in (min(demand.copies, len(boxes)), 1))
    for device in sorted(
        (device for device in devices if usable[device] >= least(device) and not demand.avoids(device)), key=rank
    ):
        beside = usable[device] - weights - size
        local = beside if beside + size >= least(device) else usable[device]
        useful = demand.sizing.instance_memory(device.name, USEFUL_CONTEXT).claim_bytes
        # Half of what is to spare, so that a long context does not keep the next model out.
        generous = (least(device) + min(local, ample)) / 2
        yield InstancePlacement(device, demand.sizing.largest(device.name, max(generous, min(useful, local, tight))))


def _shortfall(allocation: Allocation, demand: Demand, instance: bool) -> str:
    cluster, devices = f"cluster {demand.cluster}", allocation.open_devices(demand)
    if demand.selector:
        selector = ",".join(f"{key}={value}" for key, value in demand.selector.items())
        cluster += f" with worker_selector {selector}"
    if demand.engine:
        return external.shortfall(allocation, demand, cluster)
    if not devices:
        return f"{demand.name} has no ready worker with a usable device in {cluster}. Join or resume one."
    spare = allocation.spare_bytes()
    free = {device: allocation.free[device] + spare[device] for device in devices}
    experts = len(demand.everything - allocation.covered(demand, 1)) * demand.expert_bytes
    placement = (
        demand.sizing.instance_memory(
            "cpu" if any(not s.gpu for s in devices) else "cuda", SMALLEST_CONTEXT
        ).claim_bytes
        * instance
    )
    needs = [
        f"{format_size(size)} for {what}" for size, what in ((experts, "experts"), (placement, "an instance")) if size
    ]
    has = f"{format_size(allocation.obtainable(devices))} free"
    if len(free) > 1:
        has += f", at most {format_size(max(free.values()))} on one device"
    hint = ", lower max_context or kv_cache_bytes," if placement and any(demand.sizing[1:]) else ""
    return (
        f"{demand.name} does not fit in memory: it needs {' and '.join(needs)}; {cluster} has {has}. "
        f"Join a worker{hint} or raise a device's budget."
    )
