"""Which workers can answer for a model."""

from gpud.control.decide import views
from gpud.control.decide.rows import WorkerRow
from gpud.control.state import State
from gpud.errors import Invalid, NotFound, Unavailable


class Directory:
    def __init__(self, state: State) -> None:
        self._state = state

    def is_lost(self, worker: WorkerRow) -> bool:
        """One that said goodbye ends its own requests."""
        health = self._state.liveness.health.get(worker.id)
        return health is None or (health.state != "ready" and not health.said_goodbye)

    def served_models(self) -> dict[str, int]:
        """The names that the OpenAI routes take, with their times of creation."""
        return {
            row.name: int(row.created_at.timestamp()) for row in self._state.store.models if row.backend != "experts"
        }

    def supervisor(self, name: str) -> WorkerRow:
        """The worker that runs an instance's outside engine."""
        store = self._state.store
        with self._state.lock:
            instance = store.instances.named(name)
            if not store.models.by_id[instance.model].outside:
                raise Invalid(f"{name} is no outside engine; it writes to the log of its worker's daemon")
            if instance.placement is None:
                raise Unavailable(f"{name} has no worker yet, so it has written nothing")
            return store.workers.by_id[instance.placement.device.worker]

    def servers(self, name: str) -> list[list[WorkerRow]]:
        """The workers to try for a request, in tiers: those with a running instance, then those that may be healing."""
        with self._state.lock:
            model, world, notes = self._state.store.models.by_name.get(name), self._state.world(), self._state.notes()
            if model is None:
                raise NotFound(
                    f"there is no model named {name!r}; these are served: {', '.join(self.served_models()) or 'none'}"
                )
            if model.backend == "experts":
                raise Invalid(f"{name} has the {model.backend} backend, which serves only the forward route")
            running, unheard = [], []
            for instance in world.instances[model.id]:
                if instance.placement and not instance.retiring and not world.cut_off(instance):
                    worker = world.workers[instance.placement.device.worker]
                    if world.runs(instance):
                        running.append(worker)
                    elif world.alive(worker.id) and world.health[worker.id].status is None:
                        unheard.append(worker)
            if not running and not unheard:
                record = views.model(world, notes, model)
                raise Unavailable(f"{name} is {record.state}" + (record.state_message and f": {record.state_message}"))
            return [running, unheard]
