"""What each instance's router is told of speeds, so that it shares its work with idle workers where that pays."""

from gpud.control.decide.world import World
from gpud.control.placement.allocation import Allocation, Demand
from gpud.control.placement.spreading import MOST_DEVICES
from gpud.control.placement.teams import Team
from gpud.protocol.speeds import PaceTarget

MOST_REPLICAS = 8
"""Of a model with more, each instance computes all that its worker holds."""


class Paces:
    """Each takes the step model some milliseconds, so it is kept for as long as the facts behind it stay the same."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, dict[int, PaceTarget]]] = {}

    def update(self, world: World) -> dict[int, dict[int, PaceTarget]]:
        """By model, and by the workers of its instances."""
        before, self._known = self._known, {}
        for model in world.models.values():
            if model.pinned and model.pinned.footprint.is_worth_spreading:
                demand = world.demand(model)
                if (facts := _facts(world, demand)) is not None:
                    is_same = model.id in before and before[model.id][0] == facts
                    self._known[model.id] = before[model.id] if is_same else (facts, _paces(world, demand))
        return {model: paces for model, (_, paces) in self._known.items()}


def _facts(world: World, demand: Demand) -> object:
    """None unless there are several workers, but not too many, and its instances' are measured."""
    homes = [placement.device for placement in demand.placements]
    holders = world.assigned_to_living(demand.id)
    hosts = [world.hosts[worker] for worker in sorted({device.worker for device in [*homes, *holders]})]
    few_enough = 0 < len(homes) <= MOST_REPLICAS and len(holders) <= 2 * MOST_DEVICES
    if not (few_enough and len(hosts) > 1 and all(world.hosts[home.worker].measured for home in homes)):
        return None
    return homes, holders, hosts, [bool(world.instances_on(host.id)) for host in hosts]


def _paces(world: World, demand: Demand) -> dict[int, PaceTarget]:
    allocation, holders = Allocation(world.hosts.values(), world.demands()), world.assigned_to_living(demand.id)
    homes = {placement.device.worker: placement.device for placement in demand.placements}
    return {worker: Team(allocation, demand, holders, home).pace(holders) for worker, home in homes.items()}
