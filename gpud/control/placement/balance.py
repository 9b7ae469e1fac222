"""Changes to a placement that already works. Pure."""

from collections.abc import Iterator, Mapping

from gpud.control.placement.allocation import Allocation, Demand, DeviceRef, ExpertAssignment
from gpud.control.placement.footprint import USEFUL_CONTEXT
from gpud.control.placement.placement import fill, seat_one
from gpud.protocol.expert_set import NONE, ExpertSet


def better_seat(board: Allocation, demand: Demand) -> int | None:
    """Which of the model's seats to give up, if there is one apart from the other replicas, or on a GPU."""
    seats = board.seats[demand.id]
    workers = [seat.slot.worker for seat in seats]
    for n, seat in reversed(list(enumerate(seats))):
        now = (workers.count(seat.slot.worker) - 1, not seat.slot.gpu)
        if now == (0, False) or board.standing(demand, seat.slot) != "up":
            continue
        trial = board.fork()
        trial.seats[demand.id] = seats[:n] + seats[n + 1 :]
        # Placement's own choice, or the replacement could land somewhere no better, again and again.
        if seated := seat_one(trial, demand, 1):
            best = seated[1]
            then = ((workers[:n] + workers[n + 1 :]).count(best.slot.worker), not best.slot.gpu)
            if then < now and best.room.context >= min(seat.room.context, USEFUL_CONTEXT):
                return n
    return None


def better_shares(board: Allocation, demand: Demand) -> ExpertAssignment | None:
    """A fresh placement of the experts, if that gathers them beside an instance, or puts clearly more on GPUs."""

    def merit(placed: Allocation) -> tuple[int, int]:
        return len(whole_boxes(placed, demand)), _on_gpus(placed, demand)

    boxes, on_gpus = merit(board)
    if demand.hot is not None:  # what goes on the GPUs is then for the traffic to say
        on_gpus = len(demand.everything)
    bar, homes = (boxes, on_gpus + len(demand.everything) // 50), {seat.slot.worker for seat in board.seats[demand.id]}
    if bar >= (min(len(homes), demand.copies), len(demand.everything)):
        return None
    # Judged without regard to what is loaded, or a rebalance could change the verdict and be undone.
    if (fresh := _afresh(board, demand._replace(loaded={}))) is None or merit(fresh) <= bar:
        return None
    cheap = _afresh(board, demand)
    return (cheap if cheap and merit(cheap) >= merit(fresh) else fresh).shares[demand.id]


def _afresh(board: Allocation, demand: Demand) -> Allocation | None:
    """The model's experts placed from nothing, unless that loses a copy or cannot be carried out."""
    trial = board.fork()
    for slot in board.open_slots(demand):
        trial.assign(demand, slot, NONE)
    for copies in range(1, demand.copies + 1):
        fill(trial, demand, copies)
    if any(len(trial.covered(demand, n + 1)) < len(board.covered(demand, n + 1)) for n in range(demand.copies)):
        return None
    for slot, new in trial.shares[demand.id].items():
        old = board.held(demand, slot)
        if new - old and old - new and trial.free[slot] < demand.expert_bytes:
            return None  # full devices that trade experts could each wait for the other to let go
    return trial


def spread(board: Allocation, demand: Demand) -> ExpertAssignment:
    """Even out the experts over the GPUs, and over the hosts' memory, in proportion to the room on each.

    A box that has an instance and every expert keeps them: nothing is faster than that.
    """
    board, before = board.fork(), None
    while board.shares[demand.id] != before:  # one move can allow another, as no worker may have an expert twice
        before = dict(board.shares[demand.id])
        _even_out(board, demand)
    return board.shares[demand.id]


def _even_out(board: Allocation, demand: Demand) -> None:
    size, whole = demand.expert_bytes, whole_boxes(board, demand)
    for gpu in (True, False):
        slots = [slot for slot in board.open_slots(demand) if slot.gpu == gpu and slot.worker not in whole]
        held = {slot: len(board.held(demand, slot)) for slot in slots}
        room = {slot: min(held[slot] + max(board.free[slot] // size - 1, 0), len(demand.everything)) for slot in slots}
        total, capacity = sum(held.values()), sum(room.values()) or 1
        quota = {slot: -(-total * room[slot] // capacity) for slot in slots}
        for giver in (slot for slot in slots if held[slot] > quota[slot]):
            for taker in slots:
                given, has = board.held(demand, giver), board.held(demand, taker)
                movable = given if taker.worker == giver.worker else given - board.on_worker(demand, taker.worker)
                count = max(min(len(given) - quota[giver], quota[taker] - len(has), len(movable)), 0)
                moved = movable - movable.first(len(movable) - count)
                board.assign(demand, giver, given - moved)
                board.assign(demand, taker, has | moved)


def transfers(
    before: Mapping[DeviceRef, ExpertSet], after: Mapping[DeviceRef, ExpertSet]
) -> Iterator[tuple[DeviceRef | None, DeviceRef | None, int]]:
    """(from, to, how many experts). None stands for a copy that is new, or gone."""
    dropped = {slot: experts - after.get(slot, NONE) for slot, experts in before.items()}
    for target, experts in after.items():
        added = experts - before.get(target, NONE)
        for source in dropped:
            if moved := added & dropped[source]:
                yield source, target, len(moved)
                added, dropped[source] = added - moved, dropped[source] - moved
        if added:
            yield None, target, len(added)
    yield from ((source, None, len(experts)) for source, experts in dropped.items() if experts)


def whole_boxes(board: Allocation, demand: Demand) -> set[int]:
    boxes = {seat.slot.worker for seat in board.seats[demand.id]}
    return {worker for worker in boxes if board.on_worker(demand, worker) == demand.everything}


def _on_gpus(board: Allocation, demand: Demand) -> int:
    return len(ExpertSet.union(experts for slot, experts in board.counted(demand).items() if slot.gpu))
