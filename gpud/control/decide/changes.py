"""Whether a change to a model can be carried out. Pure."""

from gpud.control.decide.rows import ModelRow
from gpud.control.decide.world import World
from gpud.control.placement.placement import place
from gpud.errors import Conflict


def needs_new_instances(before: ModelRow, after: ModelRow) -> bool:
    """An instance takes these settings as it starts."""
    fields = ("max_context", "kv_cache_bytes", "chat_template", "backend_parameters", "env")
    return any(getattr(before, field) != getattr(after, field) for field in fields)


def check_fit(world: World, before: ModelRow) -> None:
    """Raises unless the model, as `world` has it after a change, has room for all that it has a place for now.

    What it lacks already, or asks for on top, may wait for room, as a new model does: that takes nothing away.
    """
    after = world.models[before.id]
    renewed = needs_new_instances(before, after)
    moved = (before.cluster, before.worker_selector) != (after.cluster, after.worker_selector)
    if not (after.pinned and before.replicas and after.replicas and (renewed or moved)):
        return
    placed = [
        (instance, instance.placement)
        for instance in world.instances[after.id]
        if instance.placement and not instance.retiring and world.alive(instance.placement.device.worker)
    ]
    holds_experts = any(world.alive(device.worker) for device in world.assignments[after.id])
    if not (placed or (holds_experts and not after.wanted_instances)):
        return
    # The end state: the old instances are gone, since they give way one at a time where there is no other room.
    staying = [] if renewed else [placement for instance, placement in placed if not world.outgoing(instance)]
    missing = min(len(placed), before.wanted_instances, after.wanted_instances) - len(staying)
    demand = world.demand(after)._replace(placements=staying, outgoing=[], unplaced=[-1 - n for n in range(missing)])
    plan = place(list(world.hosts.values()), [demand if other.id == after.id else other for other in world.demands()])
    if shortfall := plan.shortfalls.get(after.id):
        raise Conflict(f"nothing was changed, because with this change {shortfall}")
