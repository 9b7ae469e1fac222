"""Spreads each layer's experts over several workers, where the step model says that steps get shorter.

Arrays are bool [L, E, D], for L layers of E experts and a `Team` of D devices.
"""

from collections.abc import Iterator

import numpy as np

from gpud.control.placement.allocation import Allocation, Demand, DeviceRef, ExpertAssignment
from gpud.control.placement.balance import whole_workers
from gpud.control.placement.caching import caching_gpus
from gpud.control.placement.extras import set_aside
from gpud.control.placement.teams import Team, link_between

WORTHWHILE = 1.08
"""The least gain for which anything is spread."""
ANOTHER_STEP = 1.04
"""The least for which more devices are taken, or more is moved."""
MOST_DEVICES = 32
_TEAM_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, MOST_DEVICES)


def plan(allocation: Allocation, demand: Demand) -> ExpertAssignment | None:
    """None unless it is clearly faster than what the model has, and slower for no kind of step.

    Every expert keeps its number of copies on distinct workers, and a worker with an instance and every expert keeps
    them. Copies beyond that go into free memory only.
    """
    holders = list(allocation.counted(demand))
    if not _may_spread(allocation, demand) or not (helpers := _helpers(allocation, demand)):
        return None
    team = Team(allocation, demand, [*helpers, *holders])
    now = team.outlook(team.masks(allocation.counted(demand)))
    bare = allocation.fork()
    set_aside(bare, demand)
    layouts, best, bar, highest = _Layouts(bare, demand, team, helpers), None, WORTHWHILE, 0.0
    for count in layouts.team_sizes():
        gains = []
        for held in layouts.proposals(count):
            outlook = team.outlook(held)
            gains.append(outlook.gain_over(now))
            if gains[-1] >= bar and not outlook.loses_to(now):
                best, bar = held, gains[-1] * ANOTHER_STEP
        if max(gains) <= highest:  # more calls now cost what more devices gain
            break
        highest = max(gains)
    if best is None:
        return None
    assignment = allocation.assignments[demand.id] | team.assignment(best)
    return {device: experts for device, experts in assignment.items() if experts}


def _may_spread(allocation: Allocation, demand: Demand) -> bool:
    if not (demand.footprint.is_worth_spreading and allocation.placements[demand.id]):
        return False
    few_enough = len(allocation.assignments[demand.id]) <= 2 * MOST_DEVICES
    complete = not allocation.lacking(demand, demand.copies)
    return few_enough and complete and not caching_gpus(allocation, demand)


def _helpers(allocation: Allocation, demand: Demand) -> list[DeviceRef]:
    """The measured devices of other workers that could compute while the instance does, best first."""
    home = allocation.hosts[allocation.placements[demand.id][0].device.worker]
    own = allocation.bytes_by_device(demand)
    others = {device for model, held in allocation.assignments.items() if model != demand.id for device in held}
    busy, ranks = allocation.workers_with_instances(), {}
    for device in allocation.open_devices(demand):
        host = allocation.hosts[device.worker]
        is_taken = device.worker in busy or device in demand.failing or (device in others and device not in own)
        if not is_taken and host.measured and home.measured and (link := link_between(home, host)):
            seconds = link.delay + demand.footprint.largest_expert / host.speed(device.name).reads
            ranks[device] = device not in own, seconds
    helpers, processors = [], {home.processor}
    for device in sorted(ranks, key=ranks.__getitem__):
        processor = allocation.hosts[device.worker].processor
        if device.gpu or device in own or not processor or processor not in processors:
            helpers.append(device)
        if not device.gpu:
            processors.add(processor)
    return helpers[:MOST_DEVICES]


class _Layouts:
    """The ways to lay a model's experts out that are worth judging."""

    def __init__(self, allocation: Allocation, demand: Demand, team: Team, helpers: list[DeviceRef]) -> None:
        """`allocation` has none of the model's extra copies."""
        devices = [device for device in team.devices if device]
        homes, footprint = allocation.replicas_by_worker(demand), demand.footprint
        self._copies, self._sizes = demand.copies, np.array(footprint.expert_sizes)
        self._start = team.masks(allocation.counted(demand))
        self._speeds = team.model.speeds
        self._workers = np.array([device.worker for device in devices])
        self._at_home = np.array([device.worker in homes for device in devices])
        self._helpers = [devices.index(device) for device in helpers]
        self._holders = sum(bool(allocation.held(demand, device)) for device in helpers)
        # The memory for moving one expert stays free, or the moves could end in a swap deadlock.
        free = np.array([allocation.free[device] - footprint.largest_expert for device in devices])
        self._room = self._bytes(self._start) + free
        is_open = [allocation.availability(demand, device) == "up" for device in devices]
        self._may_change = not whole_workers(allocation, demand)
        self._homes_may_change = bool(np.array(is_open)[self._at_home].all())

    def team_sizes(self) -> list[int]:
        """The numbers of helpers to try, from those that hold experts already."""
        return sorted({min(max(size, self._holders), len(self._helpers)) for size in _TEAM_SIZES})

    def proposals(self, count: int) -> Iterator[np.ndarray]:
        """With so many helpers. Those that move less come first."""
        helpers = self._helpers[:count]
        for held in self._first_copies(helpers):
            yield self._with_extra_copies(held, helpers)

    def _first_copies(self, helpers: list[int]) -> Iterator[np.ndarray]:
        """As they are; with the helpers' layers spread among them; and with every layer spread over all."""
        yield self._start.copy()
        if not self._may_change:
            return
        kept = self._start.copy()
        kept[..., helpers] = False
        starts = [kept]
        if self._homes_may_change:
            starts.append(self._with_homes_in_every_layer(kept))
        for held in starts:
            for copies in range(1, self._copies + 1):
                self._stripe(held, held.sum(-1) < copies, helpers)
            if held.sum(-1).min() >= self._copies:
                yield held

    def _with_homes_in_every_layer(self, before: np.ndarray) -> np.ndarray:
        held, counts = before.copy(), np.minimum(self._bytes(before), self._room) // self._sizes.sum()
        homes = np.flatnonzero(self._at_home).tolist()
        held[..., homes] = False
        for copies in range(1, self._copies + 1):
            for home in homes:
                self._give(held, held.sum(-1) < copies, home, counts[home] - held[..., home].sum(1))
        return held

    def _with_extra_copies(self, held: np.ndarray, helpers: list[int]) -> np.ndarray:
        """Of what only instances' workers hold. Routers can then divide each token's experts evenly."""
        self._stripe(held, held[..., ~self._at_home].sum(-1) == 0, helpers)
        return held

    def _stripe(self, held: np.ndarray, needy: np.ndarray, helpers: list[int]) -> None:
        """Give the helpers, by their speeds and as far as their memory goes, a copy of each of needy [L, E]."""
        wanted = needy.sum(1)
        if not wanted.any():
            return
        room = np.maximum(self._room - self._bytes(held), 0)[helpers] / (wanted @ self._sizes)
        for helper, share in zip(helpers, _shares(self._speeds[helpers], room), strict=True):
            needy = needy & ~self._give(held, needy, helper, np.floor(share * wanted + 1e-6))
        # What rounding leaves goes round, one expert of each layer at a time, as does what a worker had a copy of.
        while needy.any():
            before = needy
            for helper in helpers:
                needy = needy & ~self._give(held, needy, helper, -(-needy.sum(1) // len(helpers)))
            if np.array_equal(needy, before):
                return

    def _give(self, held: np.ndarray, needy: np.ndarray, device: int, counts: np.ndarray) -> np.ndarray:
        """Up to counts [L] of the needy experts, in the layers for which it has room. Returns those."""
        free = needy & ~held[..., self._workers == self._workers[device]].any(-1)
        given = free & (free.cumsum(1) <= counts[:, None])
        room = self._room[device] - held[..., device].sum(1) @ self._sizes
        given &= ((given.sum(1) * self._sizes).cumsum() <= room)[:, None]
        held[..., device] |= given
        result: np.ndarray = given
        return result

    def _bytes(self, held: np.ndarray) -> np.ndarray:
        sizes: np.ndarray = self._sizes @ held.sum(1)
        return sizes


def _shares(speeds: np.ndarray, most: np.ndarray) -> np.ndarray:
    """Parts of a whole in proportion to `speeds`, where what exceeds `most` goes to the others."""
    shares, left, pull = np.zeros(len(speeds)), 1.0, speeds.sum()
    for n in np.argsort(most / speeds):
        shares[n] = min(left * speeds[n] / pull, most[n])
        left, pull = left - shares[n], pull - speeds[n]
    return shares
