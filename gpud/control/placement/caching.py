"""Which GPUs are left free for their worker's expert cache, which fills them with copies of the host's experts."""

from gpud.control.placement.allocation import Allocation, Demand, DeviceRef

CACHED_BELOW = 0.75
"""Of a model's experts. GPUs with room for more hold whole layers instead: those need no visit to the host."""


def caching_gpus(allocation: Allocation, demand: Demand) -> set[DeviceRef]:
    """Those of its instances, where the box has more than enough memory for the experts, but its GPUs do not."""
    footprint, found = demand.footprint, set()
    weights = footprint.bytes_of(demand.everything)
    for home in (placement.device for placement in allocation.placements[demand.id] if placement.device.gpu):
        devices = [DeviceRef(home.worker, name) for name in allocation.hosts[home.worker].budgets]
        room = {
            device: allocation.free[device] + footprint.bytes_of(allocation.held(demand, device)) for device in devices
        }
        on_gpus = sum(size for device, size in room.items() if device.gpu)
        if on_gpus < CACHED_BELOW * weights and sum(room.values()) > weights:
            found.add(home)
    return found


def after_their_hosts(allocation: Allocation, demand: Demand, devices: list[DeviceRef]) -> list[DeviceRef]:
    """The same order, except that a caching GPU gets only the experts that its host cannot take."""
    ordered = list(devices)
    for gpu in caching_gpus(allocation, demand).intersection(devices):
        ordered.remove(gpu)
        ordered.insert(ordered.index(DeviceRef(gpu.worker, "cpu")) + 1, gpu)
    return ordered


def free_for_moves(allocation: Allocation, demand: Demand) -> dict[DeviceRef, int]:
    """Each device's free bytes. A caching GPU may trade the experts that it has, but gets no more."""
    largest = demand.footprint.largest_expert
    return allocation.free | {gpu: min(allocation.free[gpu], largest) for gpu in caching_gpus(allocation, demand)}
