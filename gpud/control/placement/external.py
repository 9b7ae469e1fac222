"""Where an outside engine may sit: on one device, or on several GPUs of one box with an equal part on each. Pure."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from gpud.control.placement.allocation import Allocation, Demand, DeviceRef, InstancePlacement
from gpud.control.placement.footprint import SMALLEST_CONTEXT, USEFUL_CONTEXT, Sizing
from gpud.sizes import format_size


def seat_options(board: Allocation, demand: Demand, waiting: int, pushing: bool) -> Iterator[InstancePlacement]:
    """Best first: apart from the other replicas, on GPUs, with a useful context, and on as few devices as will do."""
    usable, taken = _usable(board, pushing), Counter(seat.slot.worker for seat in board.seats[demand.id])
    slots, ranked = [slot for slot in board.open_slots(demand) if slot not in demand.failing], []
    rooms = {gpu: sorted(usable[slot] for slot in slots if slot.gpu == gpu) for gpu in (False, True)}
    for group, part in _groups(demand, slots, usable):
        first, room = group[0], min(usable[slot] for slot in group)
        least, useful = (part.room(first.device, context).claim_bytes for context in (SMALLEST_CONTEXT, USEFUL_CONTEXT))
        if room < least:
            continue
        # The replicas that find no device of their own come here too.
        places = (len(rooms[first.gpu]) - bisect_left(rooms[first.gpu], least)) // len(group)
        share = room / -(-waiting // places)
        # Half of what is to spare, so that a long context does not keep the next model out.
        size = max((least + share) / 2, min(useful, share))
        seat = InstancePlacement(first, part.largest(first.device, size), tuple(slot.device for slot in group[1:]))
        ranked.append(((taken[first.worker], not first.gpu, room < useful, len(group), -room), seat))
    return (seat for _, seat in sorted(ranked))


def shortfall(board: Allocation, demand: Demand, cluster: str) -> str:
    assert demand.engine
    usable, misses = _usable(board, pushing=False), []
    for group, part in _groups(demand, board.open_slots(demand), usable):
        needed, room = part.room(group[0].device, SMALLEST_CONTEXT).claim_bytes, min(usable[slot] for slot in group)
        misses.append((needed - room, needed, room, group))
    if not misses:
        return (
            f"{demand.name} has no ready worker in {cluster} that offers the {demand.engine.backend} backend for it, "
            "with the devices that its entry asks for. Join or resume one."
        )
    _, needed, room, group = min(misses)
    devices = f"each of {len(group)} GPUs" if len(group) > 1 else "a GPU" if group[0].gpu else "the host"
    return (
        f"{demand.name} does not fit in memory: at best it needs {format_size(needed)} on {devices}, where worker "
        f"{board.hosts[group[0].worker].name} has {format_size(room)} free. "
        "Join a worker, lower max_context or kv_cache_bytes, or raise a device's budget."
    )


def _usable(board: Allocation, pushing: bool) -> dict[DeviceRef, int]:
    """Once the spare copies of experts have gone, or all of them if `pushing`."""
    if not pushing:
        return {slot: board.free[slot] + spare for slot, spare in board.spare_bytes().items()}
    models = board.demands.values()
    return {s: free + sum(len(board.held(m, s)) * m.expert_bytes for m in models) for s, free in board.free.items()}


def _groups(
    demand: Demand, slots: list[DeviceRef], usable: dict[DeviceRef, int]
) -> Iterator[tuple[list[DeviceRef], Sizing]]:
    """For each worker and each count of GPUs that its entry takes: the roomiest devices, and the part on each."""
    assert demand.engine
    footprint, max_context, kv_cache_bytes = demand.sizing
    boxes: dict[tuple[int, bool], list[DeviceRef]] = {}
    for slot in sorted(slots, key=lambda slot: -usable[slot]):
        boxes.setdefault((slot.worker, slot.gpu), []).append(slot)
    for (worker, gpu), box in boxes.items():
        offer = demand.engine.offers[worker]
        for count in (gpus or 1 for gpus in offer.gpus if bool(gpus) == gpu and gpus <= len(box)):
            # Tensor parallelism splits the KV cache by head, and repeats it on the GPUs beyond those.
            split = min(count, demand.engine.kv_heads)
            token_bytes = -(-footprint.kv_token_bytes // split)
            part = replace(
                footprint,
                fixed_bytes=-(-footprint.fixed_bytes // count) + offer.overhead_bytes,
                kv_token_bytes=token_bytes,
            )
            cache = kv_cache_bytes and kv_cache_bytes // footprint.kv_token_bytes * token_bytes
            yield sorted(box[:count]), Sizing(part, max_context, cache)
