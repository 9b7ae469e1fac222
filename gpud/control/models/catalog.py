"""Models as wanted state: creating, changing and removing them."""

import logging

from msgspec import UNSET, structs

from gpud.checkpoint import source
from gpud.checkpoint.external import source as external_source
from gpud.checkpoint.remote import RemoteCheckpoint
from gpud.control.decide import backends
from gpud.control.decide.changes import check_fit, needs_new_instances
from gpud.control.decide.rows import InstanceRow, ModelRow
from gpud.control.models.aliases import check_names_are_free, take_aliases
from gpud.control.models.pinning import Draft, outline_own, pin_source
from gpud.control.models.preview import judge_builds, split_of
from gpud.control.state import ClusterState
from gpud.engine.text.template import Template
from gpud.errors import Conflict, Invalid
from gpud.protocol.records import HIDDEN, ModelChange, NewModel, Split
from gpud.protocol.wire import Format
from gpud.sizes import parse_size

log = logging.getLogger(__name__)

FREEING_SECONDS = 1.0


class Catalog:
    """The operations on models and instances. They store what is wanted, and the scheduler brings that about."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state

    def create(self, wish: NewModel) -> ModelRow:
        draft = self._draft(wish)
        with self._state.store.transaction():
            self._state.store.check_cluster(draft.row.cluster)
            check_names_are_free(self._state, draft.row)
            row = draft.add_to(self._state.store)
        log.info("deploying %s from %s", row.name, row.source)
        return row

    def ensure(self, text: str) -> None:
        """Deploy a source, unless some model already has it."""
        if self.missing(text):
            self.create(NewModel(source=text))

    def missing(self, text: str) -> str | None:
        """The source in its full form, unless some model has it."""
        named = str(external_source.parse_external_source(text))
        return None if any(model.source == named for model in self._state.store.models.listed()) else named

    def preview(self, wish: NewModel) -> Split:
        """Of a model on the hub, this reads only the config and the headers."""
        row = self._draft(wish).row
        if row.pinned:
            return split_of(self._state, row)
        if row.outside:
            raise Conflict(f"a dry run for {row.backend} needs the files; download {row.source} with `hf download`")
        repository, choice = external_source.parse_stored(row.source)
        remote = RemoteCheckpoint(repository)
        if not choice and len(remote.builds()) > 1:
            return Split(row.name, [], judge_builds(self._state, row, remote))
        return split_of(self._state, outline_own(row, remote.manifest(choice)))

    def change(self, name: str, change: ModelChange) -> None:
        """Raises, with nothing changed, if the model would lose what it has."""
        store = self._state.store
        fields = change.given()
        _check_template(store.models.named(name).backend, fields.get("chat_template"))
        if fields.get("kv_cache_bytes") is not None:
            fields["kv_cache_bytes"] = parse_size(fields["kv_cache_bytes"])
        with store.transaction():
            before = store.models.named(name)
            if change.env is not UNSET:
                kept = {key: value for key, value in before.env.items() if change.env.get(key) == HIDDEN}
                fields["env"] = change.env | kept
            after = structs.replace(before, **fields)
            self._check_change(before, after)
            take_aliases(self._state, after)
            store.models.change(before, **fields)
            if needs_new_instances(before, after):
                for instance in self._instances_of(before):
                    if instance.placement:
                        store.instances.change(instance, outdated=True)

    def remove(self, name: str) -> ModelRow:
        """Its name is free at once. Its instances and experts stay until their open requests have ended."""
        store = self._state.store
        with store.transaction():
            model = store.models.named(name)
            for instance in self._instances_of(model):
                self._remove_instance(instance)
            store.models.change(model, replicas=0, removed=True)
        log.info("removed %s", name)
        return model

    def wait_until_freed(self, removed: ModelRow) -> None:
        """Just long enough for an idle model, so that a deploy that comes next is placed in its memory."""
        store = self._state.store
        with store.committed:
            store.committed.wait_for(lambda: removed.id not in store.models.by_id, FREEING_SECONDS)

    def delete_instance(self, name: str) -> None:
        with self._state.store.transaction():
            self._remove_instance(self._state.store.instances.named(name))

    def _check_change(self, before: ModelRow, after: ModelRow) -> None:
        state = self._state
        state.store.check_cluster(after.cluster)
        backend_fields = ("backend_parameters", "env", "expert_copies")
        if any(getattr(before, field) != getattr(after, field) for field in backend_fields):
            check_backend(state, after)
        if after.pinned and after.sizing != before.sizing:
            after.sizing.check()
        world = state.world()
        world.models[after.id] = after
        check_fit(world, before)

    def _draft(self, wish: NewModel) -> Draft:
        _check_template(wish.backend, wish.chat_template)
        named = external_source.parse_external_source(wish.source)
        row = ModelRow(
            name=wish.name or named.default_name,
            aliases=wish.aliases,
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
            chat_template=wish.chat_template,
            speculation=wish.speculation,
            restart_on_error=wish.restart_on_error,
        )
        return pin_source(row, named, check_backend(self._state, row), wish.dry_run)

    def _instances_of(self, model: ModelRow) -> list[InstanceRow]:
        return [instance for instance in self._state.store.instances if instance.model == model.id]

    def _remove_instance(self, instance: InstanceRow) -> None:
        if instance.placement:
            self._state.store.instances.change(instance, retiring=True, removed=True)
        else:
            self._state.store.instances.remove(instance)


def _check_template(backend: str, template: str | None) -> None:
    if template is None:
        return
    if backend != "builtin":
        raise Invalid(f"the {backend} backend takes no chat_template; only builtin does")
    if not Template(template).reads("messages"):
        raise Invalid("chat_template does not read `messages`; it is a Jinja template's text, and not a file's name")


def check_backend(state: ClusterState, model: ModelRow) -> set[Format]:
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
