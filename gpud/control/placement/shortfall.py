"""Why a model cannot be placed, in words that say what to do about it."""

from typing import Literal, NamedTuple

from gpud.control.placement import external
from gpud.control.placement.allocation import Allocation, Demand, DeviceRef
from gpud.control.placement.footprint import SMALLEST_CONTEXT
from gpud.sizes import format_size


class Shortfall(NamedTuple):
    """What the pool lacks for a model."""

    lacks: Literal["worker", "memory"]
    message: str

    def __str__(self) -> str:
        return self.message


def explain(allocation: Allocation, demand: Demand, needs_instance: bool) -> Shortfall:
    """Of a model that lacks first copies of experts, an instance, or both."""
    cluster = f"cluster {demand.cluster}"
    if demand.selector:
        selector = ",".join(f"{key}={value}" for key, value in demand.selector.items())
        cluster += f" with worker_selector {selector}"
    if demand.engine:
        return _explain_external(allocation, demand, cluster)
    devices = allocation.open_devices(demand)
    if not devices:
        message = f"{demand.name} has no ready worker with a usable device in {cluster}. Join or resume one."
        return Shortfall("worker", message)

    needs, advice = [], "Join a worker or raise a device's budget."
    if expert_bytes := demand.footprint.bytes_of(allocation.lacking(demand)):
        needs.append(f"{format_size(expert_bytes)} for experts")
    if needs_instance:
        needs.append(f"{format_size(_smallest_instance(demand, devices))} for an instance")
        if demand.sizing.max_context or demand.sizing.kv_cache_bytes:
            advice = "Join a worker, lower max_context or kv_cache_bytes, or raise a device's budget."
    has = f"{format_size(allocation.obtainable(devices))} free"
    if len(devices) > 1:
        usable = allocation.usable_bytes(pushing=False)
        has += f", at most {format_size(max(usable[device] for device in devices))} on one device"
    message = f"{demand.name} does not fit in memory: it needs {' and '.join(needs)}; {cluster} has {has}. {advice}"
    return Shortfall("memory", message)


def _smallest_instance(demand: Demand, devices: list[DeviceRef]) -> int:
    kind = "cuda" if all(device.gpu for device in devices) else "cpu"
    return demand.sizing.instance_memory(kind, SMALLEST_CONTEXT).claim_bytes


def _explain_external(allocation: Allocation, demand: Demand, cluster: str) -> Shortfall:
    assert demand.engine
    nearest = external.nearest_miss(allocation, demand)
    if nearest is None:
        return Shortfall(
            "worker",
            f"{demand.name} has no ready worker in {cluster} that offers the {demand.engine.backend} backend for it, "
            "with the devices that its entry asks for. Join or resume one.",
        )
    first = nearest.devices[0]
    where = "a GPU" if first.gpu else "the host"
    if len(nearest.devices) > 1:
        where = f"each of {len(nearest.devices)} GPUs"
    return Shortfall(
        "memory",
        f"{demand.name} does not fit in memory: at best it needs {format_size(nearest.least_bytes)} on {where}, where "
        f"worker {allocation.hosts[first.worker].name} has {format_size(nearest.usable_bytes)} free. "
        "Join a worker, lower max_context or kv_cache_bytes, or raise a device's budget.",
    )
