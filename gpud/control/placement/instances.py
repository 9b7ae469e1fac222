"""Finding devices for a model's instances, such that its experts still have a place."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from gpud.control.placement import experts, external
from gpud.control.placement.allocation import Allocation, Demand, DeviceRef, InstancePlacement
from gpud.control.placement.footprint import SMALLEST_CONTEXT, USEFUL_CONTEXT

_OPTIONS_TO_TRY = 8


class _Rank(NamedTuple):
    """Of a device for a built-in instance. The least is the best."""

    replicas_on_worker: int
    is_cpu: bool
    model_exceeds_device: bool
    model_exceeds_worker: bool
    minus_own_bytes: int
    """What the model's experts have there already."""
    minus_usable_bytes: int
    device: DeviceRef


def place_instances(allocation: Allocation, demand: Demand) -> tuple[Allocation, list[InstancePlacement]]:
    """For as many of the model's waiting instances as have a place. The devices that it avoids come last."""
    attempts = [demand]
    if demand.failing or demand.cut_off:
        attempts.append(demand._replace(failing=(), cut_off=()))
    placements: list[InstancePlacement] = []
    for attempt in attempts:
        while len(placements) < len(demand.unplaced):
            waiting = len(demand.unplaced) - len(placements)
            found = place_instance(allocation, attempt, waiting)
            if found is None:
                break
            allocation, placement = found
            placements += [placement, *_place_in_free_memory(allocation, attempt, waiting - 1)]
    return allocation, placements


def place_instance(allocation: Allocation, demand: Demand, waiting: int) -> tuple[Allocation, InstancePlacement] | None:
    """One of `waiting` instances, in a fork of the allocation. The devices that the model avoids are left out."""
    if experts.is_hopeless(allocation, demand):
        return None
    found = _try_best_options(allocation, demand, waiting, pushing=False)
    if found is None and experts.may_push(allocation, demand):
        found = _try_best_options(allocation, demand, waiting, pushing=True)
    return found


def _try_best_options(
    allocation: Allocation, demand: Demand, waiting: int, pushing: bool
) -> tuple[Allocation, InstancePlacement] | None:
    """Spare copies and the model's own experts make way. So do other models' first copies, if `pushing`."""
    yielding = [demand, *allocation.demands.values()] if pushing else [demand]
    for placement in islice(_options(allocation, demand, waiting, pushing), _OPTIONS_TO_TRY):
        trial = allocation.fork()
        trial.add_instance(demand, placement)
        for device in placement.devices:
            trial.clear(device, 0, trial.demands.values(), "spare")
            trial.clear(device, 0, yielding, "all")
        if any(trial.free[device] < 0 for device in placement.devices):
            continue
        complete = experts.push_in(trial, demand, allocation) if pushing else experts.fill(trial, demand, copies=1)
        if complete:
            return trial, placement
    return None


def _place_in_free_memory(allocation: Allocation, demand: Demand, waiting: int) -> list[InstancePlacement]:
    """An instance in free memory changes no other worker's rank, so one ranking serves until a worker's second turn."""
    if not waiting:
        return []
    by_worker: dict[int, InstancePlacement] = {}
    replicas, fewest = allocation.replicas_by_worker(demand), None
    for placement in _options(allocation, demand, waiting, pushing=False):
        worker = placement.device.worker
        if worker in by_worker:
            continue
        fits = all(allocation.free[device] >= placement.memory.claim_bytes for device in placement.devices)
        if not fits or fewest not in (None, replicas[worker]):
            break
        by_worker[worker], fewest = placement, replicas[worker]
        if len(by_worker) == waiting:
            break
    for placement in by_worker.values():
        allocation.add_instance(demand, placement)
    return list(by_worker.values())


def _options(allocation: Allocation, demand: Demand, waiting: int, pushing: bool) -> Iterator[InstancePlacement]:
    """Best first."""
    if demand.engine:
        return external.placement_options(allocation, demand, waiting, pushing)
    return _builtin_options(allocation, demand, waiting, pushing)


def _builtin_options(
    allocation: Allocation, demand: Demand, waiting: int, pushing: bool
) -> Iterator[InstancePlacement]:
    sizing, footprint = demand.sizing, demand.footprint
    devices = allocation.open_devices(demand)
    usable = allocation.usable_bytes(pushing, own=demand)
    own = allocation.bytes_by_device(demand)
    weights, headroom = footprint.bytes_of(demand.everything), footprint.largest_expert
    least = {name: sizing.instance_memory(name, SMALLEST_CONTEXT).claim_bytes for name in {d.name for d in devices}}
    replicas = allocation.replicas_by_worker(demand)
    usable_on_worker: Counter[int] = Counter()
    for device in devices:
        usable_on_worker[device.worker] += usable[device]

    def rank(device: DeviceRef) -> _Rank:
        whole_model = weights + least[device.name]
        return _Rank(
            replicas_on_worker=replicas[device.worker],
            is_cpu=not device.gpu,
            model_exceeds_device=usable[device] < whole_model,
            model_exceeds_worker=usable_on_worker[device.worker] < whole_model,
            minus_own_bytes=-own.get(device, 0),
            minus_usable_bytes=-usable[device],
            device=device,
        )

    # Each waiting instance's part of what the experts leave in the pool. A device may waste up to an expert's size.
    pool = sum(allocation.free[device] + own.get(device, 0) - headroom for device in devices)
    after_all_copies = (pool - weights * min(demand.copies, len(usable_on_worker))) / waiting
    after_first_copies = (pool - weights) / waiting

    candidates = [device for device in devices if usable[device] >= least[device.name] and not demand.avoids(device)]
    for device in sorted(candidates, key=rank):
        on_device = usable[device]
        if on_device >= weights + least[device.name]:  # the whole model fits here, and a context must not split it
            on_device -= weights + headroom
        # Half of what is to spare, so that a long context does not keep the next model out.
        generous = (least[device.name] + min(on_device, after_all_copies)) / 2
        useful = min(sizing.instance_memory(device.name, USEFUL_CONTEXT).claim_bytes, on_device, after_first_copies)
        yield InstancePlacement(device, sizing.largest(device.name, max(generous, useful)))
