"""Finds and cancels swaps that can never begin.

A last copy is dropped only once its replacement is loaded. So two full devices that are to swap experts each wait for
the other to load first, and neither has the memory to. The same goes for longer rings.
"""

from collections import defaultdict
from typing import NamedTuple

from gpud.control.placement.allocation import Allocation, Demand, DeviceRef, Handover
from gpud.protocol.expert_set import NONE, ExpertSet


class _Swap(NamedTuple):
    """One model's part on one device."""

    demand: Demand
    coming: ExpertSet
    going: ExpertSet
    """Last copies, which stay until their replacements are loaded."""


def cancel_blocked_swaps(allocation: Allocation) -> Allocation:
    """With the deadlocked devices assigned what they hold, unless that no longer fits."""
    swaps = _swaps(allocation)
    deadlocked = {device for device, own in swaps.items() if _is_blocked(allocation.free[device], own)}
    while deadlocked and (relieved := _relieved(swaps, deadlocked)):
        deadlocked -= relieved
    if not deadlocked:
        return allocation
    trial = allocation.fork()
    cancelled = [(device, swap) for device in sorted(deadlocked) for swap in swaps[device]]
    for device, swap in cancelled:
        trial.drop(swap.demand, device, swap.coming)
    for device, swap in cancelled:
        trial.add(swap.demand, device, swap.going - trial.on_worker(swap.demand, device.worker))
    return trial if all(trial.free[device] >= 0 for device in deadlocked) else allocation


def _swaps(allocation: Allocation) -> dict[DeviceRef, list[_Swap]]:
    swaps = defaultdict(list)
    for demand in allocation.demands.values():
        if not demand.copies or demand.is_new or allocation.assignments[demand.id] == demand.loaded:
            continue
        handover = Handover(allocation.assignments[demand.id], demand.loaded)
        coming, going = handover.arriving(), handover.last_copies()
        for device in coming.keys() | going.keys():
            if allocation.availability(demand, device) != "lost":
                swaps[device].append(_Swap(demand, coming.get(device, NONE), going.get(device, NONE)))
    return swaps


def _is_blocked(free_afterwards: int, swaps: list[_Swap]) -> bool:
    """Whether a device has something to load, and may lack the memory for that until a last copy goes."""
    free_now = free_afterwards
    for demand, coming, going in swaps:
        free_now += demand.footprint.bytes_of(coming) - demand.footprint.bytes_of(going)
    # A worker chooses the order of its loads, so a model's next one may be its largest.
    next_loads = [demand.footprint.largest_of(coming) for demand, coming, _ in swaps if coming]
    return bool(next_loads) and free_now < min(next_loads)


def _relieved(swaps: dict[DeviceRef, list[_Swap]], blocked: set[DeviceRef]) -> set[DeviceRef]:
    """The blocked devices with a last copy that one which is not blocked will load."""
    loadable: dict[int, ExpertSet] = defaultdict(ExpertSet)
    for device in swaps.keys() - blocked:
        for swap in swaps[device]:
            loadable[swap.demand.id] |= swap.coming
    return {device for device in blocked if any(swap.going & loadable[swap.demand.id] for swap in swaps[device])}
