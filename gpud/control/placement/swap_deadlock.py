"""Full devices that trade last copies each wait for another to let go. Pure."""

from collections import defaultdict
from typing import NamedTuple

from gpud.control.placement.allocation import Allocation, Demand, DeviceRef
from gpud.protocol.expert_set import NONE, ExpertSet


class _Trade(NamedTuple):
    """One model's on one device."""

    demand: Demand
    coming: ExpertSet
    going: ExpertSet
    """Last copies, which stay until their replacements are loaded."""


def called_off(board: Allocation) -> Allocation:
    """With the trades undone that could never begin."""
    trades = _trades(board)
    stuck = {slot for slot, own in trades.items() if _is_jammed(board.free[slot], own)}
    while stuck and (relieved := _relieved(trades, stuck)):
        stuck -= relieved
    if not stuck:
        return board
    trial = board.fork()
    undone = [(slot, trade) for slot in sorted(stuck) for trade in trades[slot]]
    for slot, (demand, coming, _) in undone:
        trial.assign(demand, slot, trial.held(demand, slot) - coming)
    for slot, (demand, _, going) in undone:
        trial.assign(demand, slot, trial.held(demand, slot) | going - trial.on_worker(demand, slot.worker))
    return trial if all(trial.free[slot] >= 0 for slot in stuck) else board


def _trades(board: Allocation) -> dict[DeviceRef, list[_Trade]]:
    trades = defaultdict(list)
    for demand in (demand for demand in board.demands.values() if demand.copies and demand.shares):
        shares, loaded = board.shares[demand.id], demand.loaded
        settled = ExpertSet.union(held & loaded.get(slot, NONE) for slot, held in shares.items())
        for slot in shares.keys() | loaded.keys():
            held, there = shares.get(slot, NONE), loaded.get(slot, NONE)
            if held != there and board.standing(demand, slot) != "lost":
                trades[slot].append(_Trade(demand, held - there, there - held - settled))
    return trades


def _is_jammed(free: int, trades: list[_Trade]) -> bool:
    """Whether it has something to load, and no room for that until a last copy goes."""
    room = free + sum((len(coming) - len(going)) * demand.expert_bytes for demand, coming, going in trades)
    sizes = [demand.expert_bytes for demand, coming, _ in trades if coming]
    return bool(sizes) and room < min(sizes)


def _relieved(trades: dict[DeviceRef, list[_Trade]], stuck: set[DeviceRef]) -> set[DeviceRef]:
    """Those with a last copy that some other device can load."""
    loadable: dict[int, ExpertSet] = defaultdict(ExpertSet)
    for slot in trades.keys() - stuck:
        for demand, coming, _ in trades[slot]:
            loadable[demand.id] |= coming
    return {slot for slot in stuck if any(going & loadable[demand.id] for demand, _, going in trades[slot])}
