"""Where the copies of a model's experts are, and in what state."""

from collections.abc import Iterator

from gpud.control.decide.rows import ModelRow
from gpud.control.decide.world import World
from gpud.protocol.expert_set import NONE, ExpertSet
from gpud.protocol.records import Copy, CopyState
from gpud.protocol.wire import ExpertStatus


def copy_sets(world: World, model: ModelRow) -> Iterator[tuple[Copy, ExpertSet]]:
    """Each device and state, with the experts that have such a copy. A lost copy is listed until it is replaced."""
    assignment, statuses = world.assignments[model.id], world.expert_statuses[model.id]
    everything, complete = ExpertSet.below(model.sizing.footprint.experts), world.copy_levels(model)[-1]
    for device in sorted(assignment.keys() | statuses.keys()):
        assigned = assignment.get(device, NONE)
        groups: dict[CopyState, ExpertSet]
        if not world.alive(device.worker):
            groups = {"lost": assigned - complete}
        elif world.unheard([device.worker]):
            groups = {"unknown": assigned - complete}
        else:
            status = statuses.get(device) or ExpertStatus(model=model.id, device=device.name)
            loading = assigned - status.loaded - status.failed
            groups = {"loaded": status.loaded, "failed": status.failed, "loading": loading}
        for state, members in groups.items():
            if members:
                yield Copy(world.workers[device.worker].name, device.name, state), members & everything
