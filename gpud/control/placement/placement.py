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

_SEATS_TO_TRY = 8


class Plan(NamedTuple):
    shares: dict[int, ExpertAssignment]
    """By model."""
    seats: dict[int, InstancePlacement]
    """For the instances that had none."""
    shortfalls: dict[int, str]
    """Why a model lacks an instance, or a first copy of some expert."""


def place(hosts: Sequence[Host], demands: Sequence[Demand]) -> Plan:
    board = Allocation(hosts, demands)
    for demand in demands:
        _trim(board, demand)
    for slot in [slot for slot, free in board.free.items() if free < 0]:  # a worker came back with a smaller budget
        board.clear(slot, 0, demands[::-1], "spare")
        board.clear(slot, 0, demands[::-1], "all")
    for demand in demands:
        _keep_stranded(board, demand)
    board = swap_deadlock.called_off(board)

    seats: dict[int, InstancePlacement] = {}
    shortfalls = {}
    # Healing goes before new models, and every model's first copies before any spare ones.
    for demand in sorted((demand for demand in demands if demand.copies), key=lambda demand: not demand.shares):
        board, found = _seat_all(board, demand)
        seats |= zip(demand.unseated, found, strict=False)
        if len(found) < len(demand.unseated):
            shortfalls[demand.id] = _shortfall(board, demand, instance=True)
        if not demand.shares and demand.id not in shortfalls and _hopeless(board, demand):
            shortfalls[demand.id] = _shortfall(board, demand, instance=False)
        if board.covered(demand, 1) != demand.everything and (demand.shares or demand.id not in shortfalls):
            trial = board.fork()
            if not fill(trial, demand, 1):
                if _may_push(board, demand) and _push_in(pushed := trial.fork(), demand, board):
                    trial = pushed
                else:
                    shortfalls.setdefault(demand.id, _shortfall(board, demand, instance=False))
            if demand.shares or demand.id not in shortfalls:  # a part of a new model would be of no use
                board = trial
    for demand in demands:
        _avoid_failing(board, demand)
    for demand in demands:
        if board.shares[demand.id]:
            for copies in range(2, demand.copies + 1):
                fill(board, demand, copies)
            _avoid_failing(board, demand)
            _release_leavers(board, demand)
    return Plan(board.shares, seats, shortfalls)


def fill(board: Allocation, demand: Demand, copies: int) -> bool:
    """Add a copy of each expert that has fewer than `copies`. Returns whether all got one."""
    needy = demand.everything - board.covered(demand, copies)
    if not needy:
        return True
    slots, size = board.open_slots(demand), demand.expert_bytes
    homes = {seat.slot for seat in board.seats[demand.id]}
    # First with room left for moving one expert, then without, and last by displacing copies that matter less.
    for spare, displace in ((size, False), (0, False), (0, True)):
        for slot in slots:
            if not (wanted := needy - board.on_worker(demand, slot.worker)):
                continue
            if displace:
                board.clear(slot, len(wanted) * size, board.demands.values(), "spare" if copies == 1 else "hot")
            # That room is not worth splitting a model that would just fit beside its instance.
            whole = slot in homes and board.free[slot] >= len(needy) * size
            count = max(board.free[slot] - (0 if whole else spare), 0) // size
            taken = (wanted & demand.loaded.get(slot, NONE)).first(count)  # these cost no load
            taken |= (wanted - taken).first(count - len(taken))
            board.assign(demand, slot, board.held(demand, slot) | taken)
            needy -= taken
        if not needy:
            return True
    # Workers with room hold these experts already. They take others off a full worker, which then takes these.
    for roomy in (slot for slot in slots if board.free[slot] >= size):
        for full in slots:
            wanted = needy - board.on_worker(demand, full.worker)
            moved = board.held(demand, full) - board.on_worker(demand, roomy.worker)
            count = min(len(wanted), len(moved), board.free[roomy] // size)
            board.assign(demand, roomy, board.held(demand, roomy) | moved.first(count))
            board.assign(demand, full, board.held(demand, full) - moved.first(count) | wanted.first(count))
            needy -= wanted.first(count)
    return not needy


def _trim(board: Allocation, demand: Demand) -> None:
    """Drop the copies beyond those wanted: first the ones not yet loaded, then those on the worst devices."""
    if not demand.copies:
        for slot in list(board.shares[demand.id]):
            board.assign(demand, slot, NONE)
    elif board.covered(demand, demand.copies + 1):
        worst_first = [slot for slot in board.open_slots(demand)[::-1] if board.held(demand, slot)]
        # A worker that has not reported since the controller started may be long dead.
        others = board.counted(demand).keys() - set(worst_first)
        held = [board.held(demand, slot) & demand.loaded.get(slot, NONE) for slot in others]

        def surplus() -> ExpertSet:
            allowed = [*(demand.hot or ()), NONE]
            levels = coverage([*held, *(board.held(demand, s) for s in worst_first)], demand.copies + len(allowed))
            return ExpertSet.union(level - hot for level, hot in zip(levels[demand.copies :], allowed, strict=True))

        extra = surplus()
        for spared in (demand.loaded, {}):
            for slot in worst_first:
                if dropped := board.held(demand, slot) & extra - spared.get(slot, NONE):
                    board.assign(demand, slot, board.held(demand, slot) - dropped)
                    extra = surplus()


def _keep_stranded(board: Allocation, demand: Demand) -> None:
    """Last copies whose destination is gone take their room back from what has yet to load there."""
    size = demand.expert_bytes
    stranded = demand.everything - board.living(demand)
    for slot, loaded in demand.loaded.items() if stranded and demand.copies and demand.shares else ():
        if not (here := loaded & stranded) or board.standing(demand, slot) == "lost":
            continue
        for other in reversed(board.demands.values()):
            held, lack = board.held(other, slot), len(here) * size - board.free[slot]
            if lack > 0 and (coming := held - other.loaded.get(slot, NONE)):
                board.assign(other, slot, held - coming.first(-(-lack // other.expert_bytes)))
        kept = here.first(max(board.free[slot], 0) // size)
        board.assign(demand, slot, board.held(demand, slot) | kept)
        stranded -= kept


def _release_leavers(board: Allocation, demand: Demand) -> None:
    """A worker that is leaving stays assigned only the experts that have no other place."""
    for slot, experts in list(board.shares[demand.id].items()):
        if board.standing(demand, slot) == "leaving":
            board.assign(demand, slot, experts - board.covered(demand, 1))


def _avoid_failing(board: Allocation, demand: Demand) -> None:
    """What a device keeps failing to load goes to free room elsewhere. Without any, it stays and is tried again."""
    for slot in demand.failing:
        stuck = board.held(demand, slot) - demand.loaded.get(slot, NONE)
        if not stuck or board.standing(demand, slot) != "up":
            continue
        others = [other for other in board.open_slots(demand) if other not in demand.failing]
        for other in sorted(others, key=lambda other: not stuck & demand.loaded.get(other, NONE)):
            movable = stuck if other.worker == slot.worker else stuck - board.on_worker(demand, other.worker)
            if moved := movable.first(max(board.free[other], 0) // demand.expert_bytes):
                board.assign(demand, slot, board.held(demand, slot) - moved)
                board.assign(demand, other, board.held(demand, other) | moved)
                stuck -= moved


def _seat_all(board: Allocation, demand: Demand) -> tuple[Allocation, list[InstancePlacement]]:
    """Seats for as many of the model's waiting instances as have a place."""
    seats: list[InstancePlacement] = []
    for asking in (demand, demand._replace(failing=()))[: 1 + bool(demand.failing)]:
        while (waiting := len(demand.unseated) - len(seats)) and (seated := seat_one(board, asking, waiting)):
            board, seat = seated
            seats += [seat, *_seat_round(board, asking, waiting - 1)]
    return board, seats


def _seat_round(board: Allocation, demand: Demand, waiting: int) -> list[InstancePlacement]:
    """A seat in free room changes no other worker's rank, so one ranking serves until a worker's second turn."""
    seats: dict[int, InstancePlacement] = {}
    taken, fewest = Counter(seat.slot.worker for seat in board.seats[demand.id]), None
    for seat in _options(board, demand, waiting, pushing=False) if waiting else ():
        if (worker := seat.slot.worker) in seats:
            continue
        if fewest not in (None, taken[worker]) or any(board.free[s] < seat.room.claim_bytes for s in seat.slots):
            break
        seats[worker], fewest = seat, taken[worker]
        if len(seats) == waiting:
            break
    for seat in seats.values():
        board.sit(demand, seat)
    return list(seats.values())


def _options(board: Allocation, demand: Demand, waiting: int, pushing: bool) -> Iterator[InstancePlacement]:
    return (external.seat_options if demand.engine else _seat_options)(board, demand, waiting, pushing)


def seat_one(board: Allocation, demand: Demand, waiting: int) -> tuple[Allocation, InstancePlacement] | None:
    """Seat one of `waiting` instances so that every expert still has a place. Failing devices are left out."""
    if _hopeless(board, demand):
        return None
    for pushing in (False, True)[: 1 + _may_push(board, demand)]:
        for seat in islice(_options(board, demand, waiting, pushing), _SEATS_TO_TRY):
            trial = board.fork()
            trial.sit(demand, seat)
            for slot in seat.slots:
                trial.clear(slot, 0, trial.demands.values(), "spare")
                trial.clear(slot, 0, [demand, *(trial.demands.values() if pushing else ())], "all")
            fits = all(trial.free[slot] >= 0 for slot in seat.slots)
            if fits and (_push_in(trial, demand, board) if pushing else fill(trial, demand, 1)):
                return trial, seat
    return None


def _hopeless(board: Allocation, demand: Demand) -> bool:
    """Its first copies exceed the whole cluster's room. Asked first, as a search that fails is long and recurs."""
    if not (needy := demand.everything - board.covered(demand, 1)):
        return False
    slots = [slot for slot in board.free if board.hosts[slot.worker].cluster == demand.cluster]
    room = board.obtainable([slot for slot in slots if board.hosts[slot.worker].standing == "up"])
    return len(needy) * demand.expert_bytes > room


def _may_push(board: Allocation, demand: Demand) -> bool:
    return any(shares for model, shares in board.shares.items() if model != demand.id) and not _hopeless(board, demand)


def _push_in(board: Allocation, demand: Demand, before: Allocation) -> bool:
    """The last resort: take room from other models' first copies. Returns whether those all found another place."""
    others = [other for other in board.demands.values() if other.id != demand.id]
    for slot in () if fill(board, demand, 1) else board.open_slots(demand):
        needy = demand.everything - board.covered(demand, 1)
        board.clear(slot, len(needy) * demand.expert_bytes, others, "all")
        board.assign(demand, slot, board.held(demand, slot) | needy.first(board.free[slot] // demand.expert_bytes))
    pushed = [
        other
        for other in others
        if before.covered(other, 1) - board.covered(other, 1) or before.living(other) - board.living(other)
    ]
    return board.covered(demand, 1) == demand.everything and all(fill(board, other, 1) for other in pushed)


def _seat_options(board: Allocation, demand: Demand, waiting: int, pushing: bool) -> Iterator[InstancePlacement]:
    """Best first: apart from the other replicas, on a GPU, and where the whole model fits."""
    slots, spare, size = board.open_slots(demand), board.spare_bytes(), demand.expert_bytes
    own = {slot: len(board.held(demand, slot)) * size for slot in slots}
    twice = board.covered(demand, 2)
    firsts = {slot: len(board.held(demand, slot) - twice) * size for slot in slots}
    usable = {slot: board.free[slot] + spare[slot] + firsts[slot] for slot in slots}
    if pushing:
        models = board.demands.values()
        usable = {s: board.free[s] + sum(len(board.held(m, s)) * m.expert_bytes for m in models) for s in slots}
    boxes: dict[int, int] = {}
    for slot in slots:
        boxes[slot.worker] = boxes.get(slot.worker, 0) + usable[slot]
    weights = len(demand.everything) * size
    taken = Counter(seat.slot.worker for seat in board.seats[demand.id])

    claims = {name: demand.sizing.room(name, SMALLEST_CONTEXT).claim_bytes for name in {s.device for s in slots}}

    def least(slot: DeviceRef) -> int:
        return claims[slot.device]

    def rank(slot: DeviceRef) -> tuple[object, ...]:
        whole = weights + least(slot)
        fits = (usable[slot] < whole, boxes[slot.worker] < whole)
        return taken[slot.worker], not slot.gpu, *fits, -own[slot], -usable[slot], slot

    # What is left over in the pool once the experts are in, less a part of one that each device may waste.
    pool = sum(board.free[slot] + own[slot] for slot in slots) - size * len(slots)
    ample, tight = ((pool - weights * copies) / waiting for copies in (min(demand.copies, len(boxes)), 1))
    for slot in sorted(
        (slot for slot in slots if usable[slot] >= least(slot) and slot not in demand.failing), key=rank
    ):
        beside = usable[slot] - weights - size
        local = beside if beside + size >= least(slot) else usable[slot]
        useful = demand.sizing.room(slot.device, USEFUL_CONTEXT).claim_bytes
        # Half of what is to spare, so that a long context does not keep the next model out.
        generous = (least(slot) + min(local, ample)) / 2
        yield InstancePlacement(slot, demand.sizing.largest(slot.device, max(generous, min(useful, local, tight))))


def _shortfall(board: Allocation, demand: Demand, instance: bool) -> str:
    cluster, slots = f"cluster {demand.cluster}", board.open_slots(demand)
    if demand.selector:
        selector = ",".join(f"{key}={value}" for key, value in demand.selector.items())
        cluster += f" with worker_selector {selector}"
    if demand.engine:
        return external.shortfall(board, demand, cluster)
    if not slots:
        return f"{demand.name} has no ready worker with a usable device in {cluster}. Join or resume one."
    spare = board.spare_bytes()
    free = {slot: board.free[slot] + spare[slot] for slot in slots}
    experts = len(demand.everything - board.covered(demand, 1)) * demand.expert_bytes
    seat = (
        demand.sizing.room("cpu" if any(not s.gpu for s in slots) else "cuda", SMALLEST_CONTEXT).claim_bytes * instance
    )
    needs = [f"{format_size(size)} for {what}" for size, what in ((experts, "experts"), (seat, "an instance")) if size]
    has = f"{format_size(board.obtainable(slots))} free"
    if len(free) > 1:
        has += f", at most {format_size(max(free.values()))} on one device"
    hint = ", lower max_context or kv_cache_bytes," if seat and any(demand.sizing[1:]) else ""
    return (
        f"{demand.name} does not fit in memory: it needs {' and '.join(needs)}; {cluster} has {has}. "
        f"Join a worker{hint} or raise a device's budget."
    )
