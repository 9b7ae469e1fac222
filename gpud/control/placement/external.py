"""Where an outside engine may sit: on one device, or on several GPUs of one box with an equal part on each. Pure."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from gpud.control.placement.allocation import Allocation, Demand, DeviceRef, InstancePlacement
from gpud.control.placement.footprint import SMALLEST_CONTEXT, USEFUL_CONTEXT, Sizing
from gpud.sizes import format_size


def placement_options(
    allocation: Allocation, demand: Demand, waiting: int, pushing: bool
) -> Iterator[InstancePlacement]:
    """Best first: apart from the other replicas, on GPUs, with a useful context, and on as few devices as will do."""
    usable, taken = (
        _usable(allocation, pushing),
        Counter(placement.device.worker for placement in allocation.placements[demand.id]),
    )
    devices, ranked = [device for device in allocation.open_devices(demand) if not demand.avoids(device)], []
    rooms = {gpu: sorted(usable[device] for device in devices if device.gpu == gpu) for gpu in (False, True)}
    for group, part in _groups(demand, devices, usable):
        first, room = group[0], min(usable[device] for device in group)
        least, useful = (
            part.instance_memory(first.name, context).claim_bytes for context in (SMALLEST_CONTEXT, USEFUL_CONTEXT)
        )
        if room < least:
            continue
        # The replicas that find no device of their own come here too.
        places = (len(rooms[first.gpu]) - bisect_left(rooms[first.gpu], least)) // len(group)
        share = room / -(-waiting // places)
        # Half of what is to spare, so that a long context does not keep the next model out.
        size = max((least + share) / 2, min(useful, share))
        placement = InstancePlacement(first, part.largest(first.name, size), tuple(device.name for device in group[1:]))
        ranked.append(((taken[first.worker], not first.gpu, room < useful, len(group), -room), placement))
    return (placement for _, placement in sorted(ranked))


def shortfall(allocation: Allocation, demand: Demand, cluster: str) -> str:
    assert demand.engine
    usable, misses = _usable(allocation, pushing=False), []
    for group, part in _groups(demand, allocation.open_devices(demand), usable):
        needed, room = (
            part.instance_memory(group[0].name, SMALLEST_CONTEXT).claim_bytes,
            min(usable[device] for device in group),
        )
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
        f"{allocation.hosts[group[0].worker].name} has {format_size(room)} free. "
        "Join a worker, lower max_context or kv_cache_bytes, or raise a device's budget."
    )


def _usable(allocation: Allocation, pushing: bool) -> dict[DeviceRef, int]:
    """Once the spare copies of experts have gone, or all of them if `pushing`."""
    if not pushing:
        return {device: allocation.free[device] + spare for device, spare in allocation.spare_bytes().items()}
    models = allocation.demands.values()
    return {
        s: free + sum(len(allocation.held(m, s)) * m.expert_bytes for m in models)
        for s, free in allocation.free.items()
    }


def _groups(
    demand: Demand, devices: list[DeviceRef], usable: dict[DeviceRef, int]
) -> Iterator[tuple[list[DeviceRef], Sizing]]:
    """For each worker and each count of GPUs that its entry takes: the roomiest devices, and the part on each."""
    assert demand.engine
    footprint, max_context, kv_cache_bytes = demand.sizing
    boxes: dict[tuple[int, bool], list[DeviceRef]] = {}
    for device in sorted(devices, key=lambda device: -usable[device]):
        boxes.setdefault((device.worker, device.gpu), []).append(device)
    for (worker, gpu), box in boxes.items():
        spec = demand.engine.specs[worker]
        for count in (gpus or 1 for gpus in spec.gpus if bool(gpus) == gpu and gpus <= len(box)):
            # Tensor parallelism splits the KV cache by head, and repeats it on the GPUs beyond those.
            split = min(count, demand.engine.kv_heads)
            token_bytes = -(-footprint.kv_token_bytes // split)
            part = replace(
                footprint,
                fixed_bytes=-(-footprint.fixed_bytes // count) + spec.overhead_bytes,
                kv_token_bytes=token_bytes,
            )
            cache = kv_cache_bytes and kv_cache_bytes // footprint.kv_token_bytes * token_bytes
            yield sorted(box[:count]), Sizing(part, max_context, cache)
