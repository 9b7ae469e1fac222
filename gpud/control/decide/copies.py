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
    shares, holdings = world.shares[model.id], world.holdings[model.id]
    everything = ExpertSet.below(model.sizing.footprint.experts)
    for slot in sorted(shares.keys() | holdings.keys()):
        holding = holdings.get(slot) or ExpertStatus(model=model.id, device=slot.device)
        assigned = shares.get(slot, NONE)
        groups: dict[Literal["loaded", "loading", "failed", "lost"], ExpertSet] = {"lost": assigned}
        if world.alive(slot.worker):
            loading = assigned - holding.loaded - holding.failed
            groups = {"loaded": holding.loaded, "failed": holding.failed, "loading": loading}
        for state, members in groups.items():
            if members:
                yield Copy(world.workers[slot.worker].name, slot.device, state), members & everything
