"""Models as wanted state: creating, changing and removing them."""

import logging

from msgspec import UNSET

from gpud.checkpoint import source
from gpud.checkpoint.external import source as external_source
from gpud.control.decide import backends
from gpud.control.decide.rows import ModelRow
from gpud.control.models.pinning import Draft, pin_source
from gpud.control.placement.allocation import Demand
from gpud.control.placement.placement import place
from gpud.control.state import State
from gpud.errors import Conflict, Invalid
from gpud.protocol.expert_set import NONE
from gpud.protocol.records import HIDDEN, ModelChange, NewModel, Portion, Split
from gpud.protocol.wire import Format
from gpud.sizes import parse_size

log = logging.getLogger(__name__)


class Catalog:
    def __init__(self, state: State) -> None:
        self._state = state

    def create(self, wish: NewModel) -> ModelRow:
        draft = self._draft(wish)
        with self._state.store.transaction():
            self._state.store.check_cluster(draft.row.cluster)
            row = draft.add_to(self._state.store)
        log.info("deploying %s from %s", row.name, row.source)
        return row

    def ensure(self, text: str) -> None:
        """Deploy a source, unless some model already has it."""
        if all(model.source != str(source.parse_source(text)) for model in self._state.store.models):
            self.create(NewModel(source=text))

    def preview(self, wish: NewModel) -> Split:
        row = self._draft(wish).row
        if row.pinned is None:
            raise Conflict(f"a dry run needs the checkpoint's files; download {row.source} first, with `hf download`")
        instances = [-1 - n for n in range(row.wanted_instances)]
        demand = Demand(
            0, row.name, row.cluster, row.worker_selector, row.sizing, row.expert_copies, unplaced=instances
        )
        with self._state.lock:
            self._state.store.check_cluster(row.cluster)
            world = self._state.world()
            plan = place(list(world.hosts.values()), [*world.demands(), demand._replace(engine=world.engine(row))])
        if 0 in plan.shortfalls:
            raise Conflict(plan.shortfalls[0])
        portions, placements = [], [plan.placements[n] for n in instances]
        for device in sorted(
            plan.assignments[0].keys() | {device for placement in placements for device in placement.devices}
        ):
            count, rooms = (
                len(plan.assignments[0].get(device, NONE)),
                [placement.memory for placement in placements if device in placement.devices],
            )
            claims, context = (
                sum(room.claim_bytes for room in rooms),
                min((room.context for room in rooms), default=None),
            )
            name = world.hosts[device.worker].name
            portions.append(Portion(name, device.name, count, count * demand.expert_bytes, len(rooms), claims, context))
        return Split(row.name, portions)

    def change(self, name: str, change: ModelChange) -> None:
        store = self._state.store
        fields = change.given()
        if fields.get("kv_cache_bytes") is not None:
            fields["kv_cache_bytes"] = parse_size(fields["kv_cache_bytes"])
        with store.transaction():
            before = store.models.named(name)
            self._state.store.check_cluster(fields.get("cluster", before.cluster))
            if change.env is not UNSET:
                kept = {key: value for key, value in before.env.items() if change.env.get(key) == HIDDEN}
                fields["env"] = change.env | kept
            after = store.models.change(before, **fields)
            relaunch = (after.backend_parameters, after.env) != (before.backend_parameters, before.env)
            if relaunch or after.expert_copies != before.expert_copies:
                check_backend(self._state, after)
            if after.pinned and (relaunch or after.sizing != before.sizing):
                after.sizing.check()
                self._remove_instances(after)

    def remove(self, name: str) -> None:
        state = self._state
        with state.store.transaction():
            model = state.store.models.named(name)
            self._remove_instances(model)
            state.store.assign(model, state.world().assignments[model.id], {})
            state.store.models.remove(model)
        log.info("removed %s", name)

    def delete_instance(self, name: str) -> None:
        store = self._state.store
        with store.transaction():
            store.instances.remove(store.instances.named(name))

    def _draft(self, wish: NewModel) -> Draft:
        named = external_source.parse_bundle_source(wish.source)
        row = ModelRow(
            name=wish.name or named.default_name,
            source=str(named),
            repository=named.origin.id if isinstance(named.origin, source.Repository) else None,
            cluster=wish.cluster,
            backend=wish.backend,
            backend_parameters=wish.backend_parameters,
            env=wish.env,
            replicas=wish.replicas,
            expert_copies=wish.expert_copies,
            worker_selector=wish.worker_selector,
            max_context=wish.max_context,
            kv_cache_bytes=None if wish.kv_cache_bytes is None else parse_size(wish.kv_cache_bytes),
            restart_on_error=wish.restart_on_error,
        )
        return pin_source(row, named, check_backend(self._state, row), wish.dry_run)

    def _remove_instances(self, model: ModelRow) -> None:
        for instance in self._state.store.instances:
            if instance.model == model.id:
                self._state.store.instances.remove(instance)


def check_backend(state: State, model: ModelRow) -> set[Format]:
    """Returns the formats in which an outside engine takes it."""
    if not model.outside:
        if model.backend_parameters or model.env:
            raise Invalid(f"the {model.backend} backend takes no {'env' if model.env else 'backend_parameters'}")
        return set()
    formats = backends.check(state.store.workers, model)
    if lost := [name for name, value in model.env.items() if value == HIDDEN]:
        raise Invalid(f"env: {HIDDEN} keeps a value, and {model.name} has none for {lost[0]}; give the real one")
    if not state.settings.guarded:  # or anyone on this machine could run engines behind the workers' tokens
        raise Conflict("outside engines need a controller with tokens; restart it with require_token = true")
    return formats
