"""Full devices that trade last copies each wait for another to let go. Pure."""

from collections import defaultdict
from typing import NamedTuple

from gpud.control.placement.allocation import Allocation, Demand, DeviceRef, Handover
from gpud.protocol.expert_set import NONE, ExpertSet


class _Trade(NamedTuple):
    """One model's on one device."""

    demand: Demand
    coming: ExpertSet
    going: ExpertSet
    """Last copies, which stay until their replacements are loaded."""


def cancel_blocked_swaps(allocation: Allocation) -> Allocation:
    """With the trades undone that could never begin."""
    trades = _trades(allocation)
    stuck = {device for device, own in trades.items() if _is_jammed(allocation.free[device], own)}
    while stuck and (relieved := _relieved(trades, stuck)):
        stuck -= relieved
    if not stuck:
        return allocation
    trial = allocation.fork()
    undone = [(device, trade) for device in sorted(stuck) for trade in trades[device]]
    for device, (demand, coming, _) in undone:
        trial.assign(demand, device, trial.held(demand, device) - coming)
    for device, (demand, _, going) in undone:
        trial.assign(demand, device, trial.held(demand, device) | going - trial.on_worker(demand, device.worker))
    return trial if all(trial.free[device] >= 0 for device in stuck) else allocation


def _trades(allocation: Allocation) -> dict[DeviceRef, list[_Trade]]:
    trades = defaultdict(list)
    for demand in (demand for demand in allocation.demands.values() if demand.copies and demand.assignment):
        handover = Handover(allocation.assignments[demand.id], demand.loaded)
        coming, going = handover.arriving(), handover.last_copies()
        for device in coming.keys() | going.keys():
            if allocation.availability(demand, device) != "lost":
                trades[device].append(_Trade(demand, coming.get(device, NONE), going.get(device, NONE)))
    return trades


def _is_jammed(free: int, trades: list[_Trade]) -> bool:
    """Whether it has something to load, and no room for that until a last copy goes."""
    room = free + sum((len(coming) - len(going)) * demand.expert_bytes for demand, coming, going in trades)
    sizes = [demand.expert_bytes for demand, coming, _ in trades if coming]
    return bool(sizes) and room < min(sizes)


def _relieved(trades: dict[DeviceRef, list[_Trade]], stuck: set[DeviceRef]) -> set[DeviceRef]:
    """Those with a last copy that some other device can load."""
    loadable: dict[int, ExpertSet] = defaultdict(ExpertSet)
    for device in trades.keys() - stuck:
        for demand, coming, _ in trades[device]:
            loadable[demand.id] |= coming
    return {device for device in stuck if any(going & loadable[demand.id] for demand, _, going in trades[device])}
