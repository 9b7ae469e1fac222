"""Changes to a placement that already works. Pure."""

from collections.abc import Iterator, Mapping

from gpud.control.placement.allocation import Allocation, Demand, DeviceRef, ExpertAssignment
from gpud.control.placement.footprint import USEFUL_CONTEXT
from gpud.control.placement.placement import fill, place_instance
from gpud.protocol.expert_set import NONE, ExpertSet


def instance_to_move(allocation: Allocation, demand: Demand) -> int | None:
    """Which of the model's seats to give up, if there is one apart from the other replicas, or on a GPU."""
    placements = allocation.placements[demand.id]
    workers = [placement.device.worker for placement in placements]
    for n, placement in reversed(list(enumerate(placements))):
        now = (workers.count(placement.device.worker) - 1, not placement.device.gpu)
        if now == (0, False) or allocation.availability(demand, placement.device) != "up":
            continue
        trial = allocation.fork()
        trial.placements[demand.id] = placements[:n] + placements[n + 1 :]
        # Placement's own choice, or the replacement could land somewhere no better, again and again.
        if placed := place_instance(trial, demand, 1):
            best = placed[1]
            then = ((workers[:n] + workers[n + 1 :]).count(best.device.worker), not best.device.gpu)
            if then < now and best.memory.context >= min(placement.memory.context, USEFUL_CONTEXT):
                return n
    return None


def better_assignment(allocation: Allocation, demand: Demand) -> ExpertAssignment | None:
    """A fresh placement of the experts, if that gathers them beside an instance, or puts clearly more on GPUs."""

    def merit(placed: Allocation) -> tuple[int, int]:
        return len(whole_boxes(placed, demand)), _on_gpus(placed, demand)

    boxes, on_gpus = merit(allocation)
    if demand.hot is not None:  # what goes on the GPUs is then for the traffic to say
        on_gpus = len(demand.everything)
    bar, homes = (
        (boxes, on_gpus + len(demand.everything) // 50),
        {placement.device.worker for placement in allocation.placements[demand.id]},
    )
    if bar >= (min(len(homes), demand.copies), len(demand.everything)):
        return None
    # Judged without regard to what is loaded, or a rebalance could change the verdict and be undone.
    if (fresh := _afresh(allocation, demand._replace(loaded={}))) is None or merit(fresh) <= bar:
        return None
    cheap = _afresh(allocation, demand)
    return (cheap if cheap and merit(cheap) >= merit(fresh) else fresh).assignments[demand.id]


def _afresh(allocation: Allocation, demand: Demand) -> Allocation | None:
    """The model's experts placed from nothing, unless that loses a copy or cannot be carried out."""
    trial = allocation.fork()
    for device in allocation.open_devices(demand):
        trial.assign(demand, device, NONE)
    for copies in range(1, demand.copies + 1):
        fill(trial, demand, copies)
    if any(len(trial.covered(demand, n + 1)) < len(allocation.covered(demand, n + 1)) for n in range(demand.copies)):
        return None
    for device, new in trial.assignments[demand.id].items():
        old = allocation.held(demand, device)
        if new - old and old - new and trial.free[device] < demand.expert_bytes:
            return None  # full devices that trade experts could each wait for the other to let go
    return trial


def spread(allocation: Allocation, demand: Demand) -> ExpertAssignment:
    """Even out the experts over the GPUs, and over the hosts' memory, in proportion to the room on each.

    A box that has an instance and every expert keeps them: nothing is faster than that.
    """
    allocation, before = allocation.fork(), None
    while (
        allocation.assignments[demand.id] != before
    ):  # one move can allow another, as no worker may have an expert twice
        before = dict(allocation.assignments[demand.id])
        _even_out(allocation, demand)
    return allocation.assignments[demand.id]


def _even_out(allocation: Allocation, demand: Demand) -> None:
    size, whole = demand.expert_bytes, whole_boxes(allocation, demand)
    for gpu in (True, False):
        devices = [
            device for device in allocation.open_devices(demand) if device.gpu == gpu and device.worker not in whole
        ]
        held = {device: len(allocation.held(demand, device)) for device in devices}
        room = {
            device: min(held[device] + max(allocation.free[device] // size - 1, 0), len(demand.everything))
            for device in devices
        }
        total, capacity = sum(held.values()), sum(room.values()) or 1
        quota = {device: -(-total * room[device] // capacity) for device in devices}
        for giver in (device for device in devices if held[device] > quota[device]):
            for taker in devices:
                given, has = allocation.held(demand, giver), allocation.held(demand, taker)
                movable = given if taker.worker == giver.worker else given - allocation.on_worker(demand, taker.worker)
                count = max(min(len(given) - quota[giver], quota[taker] - len(has), len(movable)), 0)
                moved = movable - movable.first(len(movable) - count)
                allocation.assign(demand, giver, given - moved)
                allocation.assign(demand, taker, has | moved)


def transfers(
    before: Mapping[DeviceRef, ExpertSet], after: Mapping[DeviceRef, ExpertSet]
) -> Iterator[tuple[DeviceRef | None, DeviceRef | None, int]]:
    """(from, to, how many experts). None stands for a copy that is new, or gone."""
    dropped = {device: experts - after.get(device, NONE) for device, experts in before.items()}
    for target, experts in after.items():
        added = experts - before.get(target, NONE)
        for source in dropped:
            if moved := added & dropped[source]:
                yield source, target, len(moved)
                added, dropped[source] = added - moved, dropped[source] - moved
        if added:
            yield None, target, len(added)
    yield from ((source, None, len(experts)) for source, experts in dropped.items() if experts)


def whole_boxes(allocation: Allocation, demand: Demand) -> set[int]:
    boxes = {placement.device.worker for placement in allocation.placements[demand.id]}
    return {worker for worker in boxes if allocation.on_worker(demand, worker) == demand.everything}


def _on_gpus(allocation: Allocation, demand: Demand) -> int:
    return len(ExpertSet.union(experts for device, experts in allocation.counted(demand).items() if device.gpu))
