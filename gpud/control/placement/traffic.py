"""Placement by traffic: tokens per expert in, and each device's experts out, with few moves.

A layer waits for its slowest device, so each is evened out by itself. This is only the search, in which a device's
time is its tokens over its speed. The step model says what the result is worth.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpud.control.placement.allocation import Allocation, Demand, DeviceRef, ExpertAssignment
from gpud.control.placement.balance import whole_workers
from gpud.control.placement.caching import free_for_moves
from gpud.control.placement.teams import Team
from gpud.protocol.expert_set import ExpertSet

GOOD, GOAL = 0.96, 0.975
"""Balance, the mean time over the highest. A layer that is `GOOD` is left alone, so noise moves nothing."""
LEAST_GAIN, WORTHWHILE = 0.003, 1.02
"""Of one trade, and of a whole plan."""
_PARTNERS = 8


class _Devices(NamedTuple):
    """Each is [D]."""

    worker: np.ndarray
    speed: np.ndarray
    home: np.ndarray
    """The share of the model's instances that are on its worker, and so never call another copy."""

    def times(self, held: np.ndarray, load: np.ndarray) -> np.ndarray:
        """bool held [..., D] and load [...] give what each of those experts costs each device, [..., D]."""
        near, pull = held * self.home, held * self.speed  # routers share out the rest by speed
        far = (1 - near.sum(-1, keepdims=True)) * pull / np.maximum(pull.sum(-1, keepdims=True), 1e-30)
        times: np.ndarray = load[..., None] * (near + far) / self.speed
        return times


def plan(allocation: Allocation, demand: Demand, tokens: np.ndarray) -> ExpertAssignment | None:
    """`tokens` is [experts]. None if the devices are too full to give each layer its share."""
    devices, whole = allocation.open_devices(demand), whole_workers(allocation, demand)
    # A worker with an instance and every expert keeps them, and chooses only which go on its GPUs.
    groups = [[device for device in devices if device.worker == worker] for worker in sorted(whole)] or [devices]
    assignment, before, after = dict(allocation.assignments[demand.id]), 0.0, 0.0
    for group in groups:
        holders = [device for device in group if allocation.held(demand, device)]
        nothing_to_choose = whole and (len(holders) == 1 or all(device.gpu for device in holders))
        if not holders or nothing_to_choose:
            continue
        evened = _even_out_group(allocation, demand, group, tokens)
        if evened is None:
            return None
        assignment |= evened.assignment
        before += evened.time_before
        after += evened.time_after
    if before < WORTHWHILE * after:
        return dict(allocation.assignments[demand.id])
    return {device: held for device, held in assignment.items() if held}


def gain(allocation: Allocation, demand: Demand, tokens: np.ndarray, assignment: ExpertAssignment) -> float:
    """Of the kind of step that gains the most from a plan, or 0 if any kind loses."""
    before = allocation.counted(demand)
    after = {device: held for device, held in assignment.items() if allocation.availability(demand, device) != "lost"}
    team, load = Team(allocation, demand, before | after), tokens.reshape(len(demand.footprint.expert_sizes), -1)
    old, new = team.outlook(team.masks(before), load), team.outlook(team.masks(after), load)
    return 0 if new.loses_to(old) else max(new.gains_over(old))


class _EvenedGroup(NamedTuple):
    assignment: ExpertAssignment
    time_before: float
    time_after: float


def _even_out_group(
    allocation: Allocation, demand: Demand, group: Sequence[DeviceRef], tokens: np.ndarray
) -> _EvenedGroup | None:
    """L layers of E experts, over the group's D devices."""
    devices, sizes = _devices(allocation, demand, group), np.array(demand.footprint.expert_sizes)
    load = tokens.reshape(len(sizes), -1) / max(tokens.mean(), 1e-9)  # [L, E]
    masks = [allocation.held(demand, device).mask(len(tokens)) for device in group]
    held = np.stack(masks, -1).reshape(*load.shape, -1)  # bool [L, E, D]
    needed = np.minimum(held.sum(-1), demand.copies)  # [L, E]

    def time() -> float:
        return float(devices.times(held, load).sum(1).max(1) @ (sizes / sizes.max()))

    before = time()
    # The memory for moving one expert stays free, or the moves could end in a swap deadlock.
    free = free_for_moves(allocation, demand)
    budgets = sizes @ held.sum(1) + [free[device] - sizes.max() for device in group]
    for layer, quota in enumerate(_quotas(np.maximum(budgets, 0), sizes, held.sum(1), needed.sum(1))):
        fits = _Layer(devices, held[layer], load[layer], needed[layer], quota).even_out()
        if not fits:
            return None
    assignment = {device: ExpertSet.from_mask(held[..., n].ravel()) for n, device in enumerate(group)}
    return _EvenedGroup(assignment, before, time())


def _devices(allocation: Allocation, demand: Demand, devices: Sequence[DeviceRef]) -> _Devices:
    workers = np.array([device.worker for device in devices])
    homes = [placement.device.worker for placement in allocation.placements[demand.id]]
    speeds = np.array([allocation.hosts[device.worker].speed(device.name).reads for device in devices])
    return _Devices(workers, speeds / speeds.mean(), np.array([homes.count(w) / max(len(homes), 1) for w in workers]))


def _quotas(budgets: np.ndarray, sizes: np.ndarray, counts: np.ndarray, needs: np.ndarray) -> np.ndarray:
    """Divide each device's bytes [D] among the layers. Returns how many experts each may have there, [L, D].

    The layers' experts take sizes [L] bytes. They have counts [L, D] copies at present, and need [L] in all.
    """
    quotas = np.tile(budgets // sizes.sum(), (len(sizes), 1))
    for device, left in enumerate(budgets % sizes.sum()):
        # One more for the layers that are short, then for those that use it already, then for the tightest.
        slack = quotas.sum(1) - needs
        for layer in np.lexsort((slack, counts[:, device] <= quotas[:, device], np.minimum(slack, 0))):
            if sizes[layer] <= left:
                quotas[layer, device] += 1
                left -= sizes[layer]
    return quotas


class _Layer:
    """Evens out one layer, by trades between its slowest device and the others."""

    def __init__(
        self, devices: _Devices, held: np.ndarray, load: np.ndarray, needed: np.ndarray, quota: np.ndarray
    ) -> None:
        """bool held [E, D] is changed in place. An expert keeps needed [E] copies, and a device may have quota [D]."""
        self._devices, self._held, self._load, self._needed, self._quota = devices, held, load, needed, quota
        # A hot expert may end with fewer copies. One stays put, so that the others need not wait for a replacement.
        self._pinned = (held.cumsum(1) == 1) & held & (held.sum(1) > needed)[:, None]

    def even_out(self) -> bool:
        """Returns whether the layer's copies fit within the quotas."""
        fits = self._fit()
        if not fits:
            return False
        ideal, goal = self._load[self._needed > 0].sum() / self._devices.speed.sum(), GOOD
        while True:
            times = self._times()
            if goal * times.max() <= ideal:
                return True
            improved = self._relieve(times)
            if not improved:
                return True
            goal = GOAL

    def _times(self) -> np.ndarray:
        times: np.ndarray = self._devices.times(self._held, self._load).sum(0)
        return times

    def _barred(self, experts: np.ndarray, device: int, leaving: int = -1) -> np.ndarray:
        """Which of the experts have a copy on that device's worker, other than on `leaving`."""
        beside = (self._devices.worker == self._devices.worker[device]) & (np.arange(len(self._quota)) != leaving)
        barred: np.ndarray = self._held[experts][:, beside].any(1)
        return barred

    def _fit(self) -> bool:
        """Take from each device what is beyond its quota. The busiest of those go first, to the idlest device."""
        held, load = self._held, self._load
        for device in np.flatnonzero(held.sum(0) > self._quota):
            mine = np.flatnonzero(held[:, device])
            fastest = self._devices.speed[device] > 2 * np.median(self._devices.speed)
            last = (held[mine].sum(1) <= self._needed[mine]) | self._pinned[mine, device]
            order = np.lexsort((load[mine] if fastest else -load[mine], last))
            held[mine[order[: len(mine) - self._quota[device]]], device] = False
        short = self._needed - held.sum(1)
        for expert in sorted(np.repeat(np.arange(len(load)), np.maximum(short, 0)), key=lambda e: -load[e]):
            apart = ~np.isin(self._devices.worker, self._devices.worker[held[expert]])
            spare = held & ~self._pinned & (held.sum(1) > self._needed)[:, None]
            roomy = held.sum(0) < self._quota
            options = np.flatnonzero(apart & roomy if (apart & roomy).any() else apart & spare.any(0))
            if not options.size:
                return False
            device = options[(self._times() + load[expert] / self._devices.speed)[options].argmin()]
            if not roomy[device]:
                held[spare[:, device].argmax(), device] = False
            held[expert, device] = True
        return True

    def _relieve(self, times: np.ndarray) -> bool:
        """Make the trade with the slowest device that gains the most for each copy that it loads, if any gains."""
        slowest, idlest = int(times.argmax()), [int(device) for device in times.argsort()[:-1]]
        for start in range(0, len(idlest), _PARTNERS):
            trades = [self._best_trade(times, slowest, other) for other in idlest[start : start + _PARTNERS]]
            gain, rows = max(trades, key=lambda trade: trade[0])
            if gain > 0:
                for expert, row in rows:
                    self._held[expert] = row
                return True
        return False

    def _best_trade(self, times: np.ndarray, a: int, b: int) -> tuple[float, list[tuple[int, np.ndarray]]]:
        """An expert of `a` and one of `b` each stay, move to the other device, are copied there, or lose a copy."""
        ours, theirs = self._changes(a, b), self._changes(b, a)
        counts, speed = self._held.sum(0), self._devices.speed
        growth = ours.growth[:, None] + theirs.growth[None, :, ::-1]
        fits = (growth <= (self._quota - counts)[[a, b]]).all(-1)
        one, other = np.nonzero(fits & ((ours.expert[:, None] != theirs.expert) | (theirs.expert < 0)))
        after = np.square(np.square((times + ours.times[one] + theirs.times[other]) / times[a]))
        # Convex, and least when all times are equal.
        gains = (np.square(np.square(times / times[a])) - after) @ speed / speed[a] / 4
        worth = (gains - LEAST_GAIN) / np.maximum(ours.growth[one, 1] + theirs.growth[other, 1], 1)
        chosen = ((ours, one[worth.argmax()]), (theirs, other[worth.argmax()]))
        return worth.max(), [(side.expert[n], side.rows[n]) for side, n in chosen if side.expert[n] >= 0]

    def _changes(self, source: int, target: int) -> "_Changes":
        mine = np.flatnonzero(self._held[:, source])
        loose = mine[~self._pinned[mine, source]]
        moved = loose[~self._barred(loose, target, leaving=source)]
        copied = mine[~self._barred(mine, target)]
        dropped = loose[self._held[loose].sum(1) > self._needed[loose]]
        expert = np.concatenate([[-1], moved, copied, dropped])
        growth = np.repeat([[0, 0], [-1, 1], [0, 1], [-1, 0]], [1, len(moved), len(copied), len(dropped)], 0)
        rows = self._held[expert]
        rows[growth[:, 0] < 0, source], rows[growth[:, 1] > 0, target] = False, True
        times = self._devices.times(np.stack([rows, self._held[expert]]), self._load[expert])
        return _Changes(expert, rows, times[0] - times[1], growth)


class _Changes(NamedTuple):
    """What could be done to one expert of a device, N ways. The first is nothing, with expert -1."""

    expert: np.ndarray
    rows: np.ndarray
    """bool [N, D]: where it then is."""
    times: np.ndarray
    """[N, D], added to each device's."""
    growth: np.ndarray
    """[N, 2]: in copies, of this device and the other."""
