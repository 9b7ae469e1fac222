"""Which worker is called for which expert, and which old copies must stay until their replacements are loaded."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from gpud.control.decide.world import World
from gpud.control.placement.allocation import Allocation, ExpertAssignment, Handover
from gpud.protocol.expert_set import NONE, ExpertSet


class ModelRoutes(NamedTuple):
    routes: dict[int, ExpertSet]
    """By worker."""
    needed: ExpertAssignment
    """Copies that are no longer assigned, but whose replacements are not loaded yet."""


def route(world: World, loaded: Mapping[int, ExpertAssignment]) -> dict[int, ModelRoutes]:
    """By model, as is `loaded`: the copies that can be relied on."""
    handovers = {
        model: Handover(world.assigned_to_living(model), held)
        for model, held in loaded.items()
        if world.assignments[model]  # else the model is stopped, and nothing is to be kept
    }
    needed = {model: handovers[model].last_copies() if model in handovers else {} for model in loaded}
    _keep_spare_copies(world, handovers, needed)
    return {model: ModelRoutes(_routes(world, model, loaded[model], needed[model]), needed[model]) for model in loaded}


def _keep_spare_copies(world: World, handovers: Mapping[int, Handover], needed: dict[int, ExpertAssignment]) -> None:
    """A spare copy waits for its replacement too, but only in memory that nothing else has been given."""
    waiting = {model: spare for model, handover in handovers.items() if (spare := handover.spare_copies())}
    if not waiting:
        return
    free = Allocation(world.hosts.values(), world.demands()).free
    footprints = {model: world.models[model].sizing.footprint for model in needed}
    for model, spare in waiting.items():
        for device, experts in spare.items():
            taken = sum(footprints[other].bytes_of(kept.get(device, NONE)) for other, kept in needed.items())
            if staying := footprints[model].take(experts, free.get(device, 0) - taken):
                needed[model][device] = needed[model].get(device, NONE) | staying


def _routes(world: World, model: int, loaded: ExpertAssignment, needed: ExpertAssignment) -> dict[int, ExpertSet]:
    assignment = world.assignments[model]
    routes: dict[int, ExpertSet] = defaultdict(ExpertSet)
    for device, experts in loaded.items():
        routes[device.worker] |= (experts & assignment.get(device, NONE)) | needed.get(device, NONE)
    for device, experts in assignment.items():
        if world.unheard([device.worker]):  # the controller has restarted, and the worker may well serve
            routes[device.worker] |= experts
    # A worker that the controller has lost stays a last resort: the routers may still reach it.
    served = ExpertSet.union(routes.values())
    reported = [(device, status.loaded) for device, status in world.expert_statuses[model].items()]
    for device, experts in [*assignment.items(), *reported]:
        if not world.alive(device.worker) and not world.health[device.worker].said_goodbye:
            routes[device.worker] |= experts - served
    return {worker: experts for worker, experts in routes.items() if experts}
