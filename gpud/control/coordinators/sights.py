"""How each instance should look to a coordinator. Pure.

A coordinator cuts an instance's open streams as soon as it hears `del` or `pause`. So it hears neither while those
streams can still finish.
"""

from gpud.control.coordinators.announced import Entry, Sight, SightState
from gpud.control.decide import views
from gpud.control.decide.rows import InstanceRow
from gpud.control.decide.world import World


def sights_of(world: World, notes: views.Notes, model_name: str) -> dict[int, Sight]:
    """By instance. A removed model's instances may still be finishing beside those of a new model of that name."""
    sights = {}
    for model in world.models.values():
        for instance in world.instances[model.id] if model.name == model_name else ():
            state = _state(world, notes, instance)
            if state and instance.placement:
                address = world.workers[instance.placement.device.worker].info.address
                sights[instance.id] = Sight(Entry(instance.id, instance.name, model_name, address), state)
    return sights


def _state(world: World, notes: views.Notes, instance: InstanceRow) -> SightState | None:
    if instance.placement is None:
        return None
    worker = instance.placement.device.worker
    state, _ = views.instance_state(world, notes, instance)
    if state == "unknown":
        return "unchanged"
    if state == "running":
        return "active"
    status = world.health[worker].current_status
    reports = status.instances if status else []
    if any(report.id == instance.id and report.state == "running" and report.streaming for report in reports):
        return "unchanged"
    if state == "paused":
        return "unchanged" if instance.retiring else "paused"
    return None
