"""Tells a worker which others to ask for weights."""

import random

from gpud.control.decide.rows import WorkerRow
from gpud.control.fleet.targets import Targets
from gpud.control.state import ClusterState
from gpud.protocol.expert_set import ExpertSet
from gpud.protocol.weights import WeightSource
from gpud.protocol.wire import ModelTarget
from gpud.tokens import relay_token

MOST_SOURCES = 32


class WeightSources:
    """The controller knows what a worker has loaded, but not what is on its disk. So these are only the likeliest."""

    def __init__(self, state: ClusterState, targets: Targets) -> None:
        self._state, self._targets = state, targets

    def for_worker(self, asker: WorkerRow | None, model: int) -> list[WeightSource]:
        if asker is None:
            return []
        state, settings = self._state, self._state.settings
        with state.lock:
            targets, health = self._targets.current.copy(), state.liveness.health
            others = [
                worker
                for worker in state.store.workers
                if worker.id != asker.id and worker.cluster == asker.cluster and health[worker.id].state == "ready"
            ]
        parts = {worker: part for worker, target in targets.items() for part in target.models if part.id == model}
        random.shuffle(others)
        others.sort(key=lambda worker: _likelihood(parts.get(asker.id), parts.get(worker.id)), reverse=True)
        return [
            WeightSource(
                id=worker.id,
                name=worker.name,
                address=worker.info.address,
                token=relay_token(worker.secret, asker.id),
                with_controller=settings.worker and worker.name == settings.worker_name,
            )
            for worker in others[:MOST_SOURCES]
        ]


def _likelihood(wanted: ModelTarget | None, held: ModelTarget | None) -> int:
    """Highest for a worker with some of the same weights. One with no part in the model may have had one."""
    if not (wanted and held):
        return 0
    same_experts = ExpertSet.union(wanted.experts.values()) & ExpertSet.union(held.experts.values())
    return 2 if same_experts or (wanted.instances and held.instances) else 1
