"""Where the copies of a model's experts are, and in what state. Pure."""

from collections.abc import Iterator
from typing import Literal

from gpud.control.decide.rows import ModelRow
from gpud.control.decide.world import World
from gpud.protocol.expert_set import NONE, ExpertSet
from gpud.protocol.records import Copy
from gpud.protocol.wire import ExpertStatus


def copy_sets(world: World, model: ModelRow) -> Iterator[tuple[Copy, ExpertSet]]:
    """Each device and state, with the experts that have such a copy."""
    assignment, expert_statuses = world.assignments[model.id], world.expert_statuses[model.id]
    everything = ExpertSet.below(model.sizing.footprint.experts)
    for device in sorted(assignment.keys() | expert_statuses.keys()):
        expert_status = expert_statuses.get(device) or ExpertStatus(model=model.id, device=device.name)
        assigned = assignment.get(device, NONE)
        groups: dict[Literal["loaded", "loading", "failed", "lost"], ExpertSet] = {"lost": assigned}
        if world.alive(device.worker):
            loading = assigned - expert_status.loaded - expert_status.failed
            groups = {"loaded": expert_status.loaded, "failed": expert_status.failed, "loading": loading}
        for state, members in groups.items():
            if members:
                yield Copy(world.workers[device.worker].name, device.name, state), members & everything
