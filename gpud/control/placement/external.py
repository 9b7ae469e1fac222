"""Where an outside engine may run: on one device, or on several GPUs of one worker with an equal part on each."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from math import ceil
from typing import NamedTuple

from msgspec.structs import replace

from gpud.control.placement.allocation import Allocation, Demand, DeviceRef, InstancePlacement
from gpud.control.placement.footprint import SMALLEST_CONTEXT, USEFUL_CONTEXT, Sizing


class DeviceGroup(NamedTuple):
    """Devices of one worker that could run an instance together. The sizes are for each of them."""

    devices: list[DeviceRef]
    sizing: Sizing
    least_bytes: int
    """What the instance takes with the smallest context."""
    usable_bytes: int


class _Rank(NamedTuple):
    """Of a group of devices. The least is the best."""

    replicas_on_worker: int
    is_cpu: bool
    context_is_short: bool
    device_count: int
    minus_usable_bytes: int


def placement_options(
    allocation: Allocation, demand: Demand, waiting: int, pushing: bool
) -> Iterator[InstancePlacement]:
    """Best first."""
    usable, replicas = allocation.usable_bytes(pushing), allocation.replicas_by_worker(demand)
    devices = [device for device in allocation.open_devices(demand) if not demand.avoids(device)]
    sizes = {gpu: sorted(usable[device] for device in devices if device.gpu == gpu) for gpu in (False, True)}
    ranked = []
    for group in _groups(demand, devices, usable):
        if group.usable_bytes < group.least_bytes:
            continue
        first, *others = group.devices
        # The replicas that find no devices of their own come here too, so each may have only its part.
        large_enough = len(sizes[first.gpu]) - bisect_left(sizes[first.gpu], group.least_bytes)
        part = group.usable_bytes / ceil(waiting / (large_enough // len(group.devices)))
        useful = group.sizing.instance_memory(first.name, USEFUL_CONTEXT).claim_bytes
        # Half of what is to spare, so that a long context does not keep the next model out.
        memory = group.sizing.largest(first.name, max((group.least_bytes + part) / 2, min(useful, part)))
        rank = _Rank(
            replicas_on_worker=replicas[first.worker],
            is_cpu=not first.gpu,
            context_is_short=group.usable_bytes < useful,
            device_count=len(group.devices),
            minus_usable_bytes=-group.usable_bytes,
        )
        ranked.append((rank, InstancePlacement(first, memory, tuple(device.name for device in others))))
    return (placement for _, placement in sorted(ranked))


def nearest_miss(allocation: Allocation, demand: Demand) -> DeviceGroup | None:
    """The group that lacks the least memory, if any worker has the devices that its entry asks for."""
    groups = _groups(demand, allocation.open_devices(demand), allocation.usable_bytes(pushing=False))
    return min(groups, key=lambda g: (g.least_bytes - g.usable_bytes, g.least_bytes, g.devices), default=None)


def _groups(demand: Demand, devices: list[DeviceRef], usable: Mapping[DeviceRef, int]) -> Iterator[DeviceGroup]:
    """For each worker and each count of GPUs that its entry takes: the devices with the most usable memory."""
    assert demand.engine
    alike: dict[tuple[int, bool], list[DeviceRef]] = {}
    for device in sorted(devices, key=lambda device: -usable[device]):
        alike.setdefault((device.worker, device.gpu), []).append(device)
    for (worker, on_gpu), members in alike.items():
        spec = demand.engine.specs[worker]
        for gpus in spec.gpus:  # 0 stands for the CPU
            if (gpus > 0) != on_gpu or gpus > len(members):
                continue
            chosen = sorted(members[: max(gpus, 1)])
            sizing = _split(demand.sizing, len(chosen), demand.engine.kv_heads, spec.overhead_bytes)
            least = sizing.instance_memory(chosen[0].name, SMALLEST_CONTEXT).claim_bytes
            yield DeviceGroup(chosen, sizing, least, min(usable[device] for device in chosen))


def _split(whole: Sizing, devices: int, kv_heads: int, overhead_bytes: int) -> Sizing:
    """One device's part. Tensor parallelism splits the KV cache by head, and repeats it on the GPUs beyond those."""
    footprint = whole.footprint
    token_bytes = ceil(footprint.kv_token_bytes / min(devices, kv_heads))
    fixed_bytes = ceil(footprint.fixed_bytes / devices) + overhead_bytes
    cache_bytes = whole.kv_cache_bytes and whole.kv_cache_bytes // footprint.kv_token_bytes * token_bytes
    return Sizing(
        replace(footprint, fixed_bytes=fixed_bytes, kv_token_bytes=token_bytes), whole.max_context, cache_bytes
    )
