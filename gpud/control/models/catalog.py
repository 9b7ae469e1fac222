"""Models as wanted state: creating, changing and removing them, and handing out their checkpoints."""

import contextlib
import logging
import math
import threading
from collections.abc import Collection
from pathlib import Path

from msgspec import UNSET, structs

from gpud.checkpoint import source
from gpud.checkpoint.external import source as external_source
from gpud.checkpoint.external.checkpoint import fingerprint, pieces, read_bundle
from gpud.checkpoint.layout import Weight
from gpud.checkpoint.manifest import Manifest, changed_shard, read_manifest
from gpud.control.decide import backends
from gpud.control.decide.rows import ModelRow, Pinned
from gpud.control.decide.views import Download
from gpud.control.placement.allocation import Demand
from gpud.control.placement.footprint import Footprint, measure
from gpud.control.placement.placement import place
from gpud.control.state import State
from gpud.engine.text.tokenizer import Text
from gpud.errors import BadCheckpoint, Conflict, Gone, GpudError, Invalid, NotFound, describe
from gpud.loop import Loop, backoff
from gpud.protocol.expert_set import NONE
from gpud.protocol.records import HIDDEN, ModelChange, NewModel, Portion, Split
from gpud.protocol.wire import Format
from gpud.sizes import format_size, parse_size

log = logging.getLogger(__name__)


class Catalog:
    def __init__(self, state: State) -> None:
        self.downloader = Loop("downloader", self._start_downloads, 1.0)
        self._state = state
        self._manifests: dict[int, Manifest] = {}
        self._digests: dict[int, dict[str, str]] = {}
        self._attempts: dict[int, tuple[int, float]] = {}
        """For each download: failures in a row, and when to try next."""

    def create(self, wish: NewModel) -> ModelRow:
        row, manifest = self._draft(wish)
        with self._state.store.transaction():
            self._state.check_cluster(row.cluster)
            row = self._state.store.models.add(row)
            if manifest:
                self._manifests[row.id] = manifest
        log.info("deploying %s from %s", row.name, row.source)
        self.downloader.wake()
        self._state.on_change()
        return row

    def ensure(self, text: str) -> None:
        """Deploy a source, unless some model already has it."""
        if all(model.source != str(source.parse_source(text)) for model in self._state.store.models):
            self.create(NewModel(source=text))

    def preview(self, wish: NewModel) -> Split:
        row, _ = self._draft(wish)
        if row.pinned is None:
            raise Conflict(f"a dry run needs the checkpoint's files; download {row.source} first, with `hf download`")
        instances = [-1 - n for n in range(row.wanted_instances)]
        demand = Demand(
            0, row.name, row.cluster, row.worker_selector, row.sizing, row.expert_copies, unseated=instances
        )
        with self._state.lock:
            self._state.check_cluster(row.cluster)
            world = self._state.world()
            plan = place(list(world.hosts.values()), [*world.demands(), demand._replace(engine=world.engine(row))])
        if 0 in plan.shortfalls:
            raise Conflict(plan.shortfalls[0])
        portions, seats = [], [plan.seats[n] for n in instances]
        for slot in sorted(plan.shares[0].keys() | {slot for seat in seats for slot in seat.slots}):
            count, rooms = len(plan.shares[0].get(slot, NONE)), [seat.room for seat in seats if slot in seat.slots]
            claims, context = (
                sum(room.claim_bytes for room in rooms),
                min((room.context for room in rooms), default=None),
            )
            name = world.hosts[slot.worker].name
            portions.append(Portion(name, slot.device, count, count * demand.expert_bytes, len(rooms), claims, context))
        return Split(row.name, portions)

    def change(self, name: str, change: ModelChange) -> None:
        store = self._state.store
        fields = change.given()
        if fields.get("kv_cache_bytes") is not None:
            fields["kv_cache_bytes"] = parse_size(fields["kv_cache_bytes"])
        with store.transaction():
            before = store.models.named(name)
            self._state.check_cluster(fields.get("cluster", before.cluster))
            if change.env is not UNSET:
                kept = {key: value for key, value in before.env.items() if change.env.get(key) == HIDDEN}
                fields["env"] = change.env | kept
            after = store.models.change(before, **fields)
            relaunch = (after.backend_parameters, after.env) != (before.backend_parameters, before.env)
            if relaunch or after.expert_copies != before.expert_copies:
                self._check_backend(after)
            if after.pinned and (relaunch or after.sizing != before.sizing):
                after.sizing.check()
                self._remove_instances(after)
        self._state.on_change()

    def remove(self, name: str) -> None:
        state = self._state
        with state.store.transaction():
            model = state.store.models.named(name)
            self._remove_instances(model)
            state.assign(model, state.world().shares[model.id], {})
            state.store.models.remove(model)
            for notes in (self._manifests, self._digests, self._attempts, state.downloads, state.tokens):
                notes.pop(model.id, None)
        log.info("removed %s", name)
        state.on_change()

    def as_deployed(self, model: ModelRow) -> Manifest:
        """What the checkpoint was, whatever has become of its weights since."""
        assert model.pinned and model.folder
        if (manifest := self._manifests.get(model.id)) is None:
            manifest = read_manifest(Path(model.folder))
            if manifest.fingerprint != model.pinned.fingerprint:
                raise _changed(model, "its config or weights")
            self._manifests[model.id] = manifest
        return manifest

    def manifest(self, number: int) -> Manifest:
        """Refuses a checkpoint that is no longer the one that was deployed."""
        return self.as_deployed(self._unchanged(number))

    def weight(self, number: int, name: str) -> Weight:
        """For an outside engine, a piece of a file."""
        model = self._unchanged(number)
        assert model.pinned and model.folder
        if not model.outside:
            return self.as_deployed(model).weight(name).under(Path(model.folder))
        if not (found := [weight for key, _, weight in pieces(model.pinned.stamps) if key == name]):
            raise NotFound(f"the checkpoint has no piece named {name!r}")
        return found[0].under(Path(model.folder))

    def digest(self, number: int, name: str) -> str:
        weight, digests = self.weight(number, name), self._digests.setdefault(number, {})
        if name not in digests:
            digest = weight.sha256()
            self._unchanged(number)  # it may have been written meanwhile
            digests[name] = digest
        return digests[name]

    def _unchanged(self, number: int) -> ModelRow:
        model = self._state.store.models.by_id.get(number)
        if model is None or model.pinned is None or model.folder is None:
            raise NotFound(f"there is no model with id {number} and a complete checkpoint")
        if shard := changed_shard(Path(model.folder), model.pinned.stamps):
            raise _changed(model, shard)
        return model

    def _draft(self, wish: NewModel) -> tuple[ModelRow, Manifest | None]:
        origin, choice = named = external_source.parse_bundle_source(wish.source)
        row = ModelRow(
            name=wish.name or named.default_name,
            source=str(named),
            repository=origin.id if isinstance(origin, source.Repository) else None,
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
        formats = self._check_backend(row)
        if row.outside:
            return _draft_bundle(row, named, formats, wish.dry_run), None
        if choice:
            raise BadCheckpoint(
                f"{named}: this is not a folder. The {row.backend} backend reads a folder of safetensors; "
                "a GGUF file needs an outside engine such as llama.cpp"
            )
        if isinstance(origin, Path):
            return _pin(row, origin)
        if wish.dry_run:
            with contextlib.suppress(BadCheckpoint):
                return _pin(row, source.cached_folder(origin))
        return row, None

    def _check_backend(self, model: ModelRow) -> set[Format]:
        """Returns the formats in which an outside engine takes it."""
        if not model.outside:
            if model.backend_parameters or model.env:
                raise Invalid(f"the {model.backend} backend takes no {'env' if model.env else 'backend_parameters'}")
            return set()
        formats = backends.check(self._state.store.workers, model)
        if lost := [name for name, value in model.env.items() if value == HIDDEN]:
            raise Invalid(f"env: {HIDDEN} keeps a value, and {model.name} has none for {lost[0]}; give the real one")
        if not self._state.settings.guarded:  # or anyone on this machine could run engines behind the workers' tokens
            raise Conflict("outside engines need a controller with tokens; restart it with require_token = true")
        return formats

    def _remove_instances(self, model: ModelRow) -> None:
        for instance in self._state.store.instances:
            if instance.model == model.id:
                self._state.store.instances.remove(instance)

    def _start_downloads(self) -> None:
        state = self._state
        with state.lock:
            for model in state.store.models:
                failures, due = self._attempts.get(model.id, (0, 0.0))
                if model.pinned is None and state.clock() >= due:
                    self._attempts[model.id] = failures, math.inf
                    threading.Thread(
                        target=self._download, args=(model, failures), name="download", daemon=True
                    ).start()

    def _download(self, model: ModelRow, failures: int) -> None:
        state, logged_at = self._state, self._state.clock()

        def save(**fields: object) -> ModelRow:
            with state.store.transaction():
                if model.id not in state.store.models.by_id:
                    raise Gone(f"{model.name} was removed")
                return state.store.models.change(model, **fields)

        def on_progress(done: int, total: int) -> None:
            nonlocal logged_at
            with state.lock:
                save()
                state.downloads[model.id] = Download(done, total)
            if state.clock() - logged_at >= 3:
                logged_at = state.clock()
                log.info("%s: downloaded %s of %s", model.name, format_size(done), format_size(total))

        try:
            repository, choice = external_source.parse_stored(model.source)
            if model.outside:
                folder, formats = (
                    Path(model.folder or external_source.commit_folder(repository)),
                    self._check_backend(model),
                )
                save(folder=str(folder))
                choice = external_source.download_bundle(repository.id, folder, choice, formats, on_progress)
                save(pinned=_pin_bundle(save(), folder, choice, formats).pinned)
            else:
                folder = Path(model.folder or source.download_config(repository, model.backend == "builtin"))
                save(folder=str(folder))
                source.download_rest(repository.id, folder, on_progress)
                pinned, manifest = _pin(save(), folder)
                with state.lock:
                    save(pinned=pinned.pinned)
                    self._manifests[model.id] = manifest
            state.on_change()
        except Exception as error:
            with state.lock:
                if model.id in state.store.models.by_id:
                    log.error("%s: %s", model.name, describe(error), exc_info=not isinstance(error, GpudError))
                    state.downloads[model.id] = Download(failure=describe(error))
                    self._attempts[model.id] = failures + 1, state.clock() + backoff(failures + 1, 5.0, 600.0)


def _pin(row: ModelRow, folder: Path) -> tuple[ModelRow, Manifest]:
    manifest = read_manifest(folder)
    if row.backend == "builtin":
        manifest.check_decoder()
        Text(manifest.texts, ())  # so that a broken tokenizer is refused now, and not on a worker later
    row = structs.replace(
        row, folder=str(folder), pinned=Pinned(manifest.fingerprint, manifest.stamps, measure(manifest))
    )
    row.sizing.check()
    return row, manifest


def _draft_bundle(
    row: ModelRow, named: external_source.ExternalSource, formats: Collection[Format], dry_run: bool
) -> ModelRow:
    if isinstance(named.origin, Path):
        return _pin_bundle(row, named.origin, named.choice, formats)
    if dry_run:
        with contextlib.suppress(BadCheckpoint):
            return _pin_bundle(row, external_source.commit_folder(named.origin, offline=True), named.choice, formats)
    return row


def _pin_bundle(row: ModelRow, folder: Path, choice: str, formats: Collection[Format]) -> ModelRow:
    bundle, stamps = read_bundle(folder, choice, formats)
    footprint = Footprint(
        expert_layers=(),
        layer_experts=0,
        expert_bytes=0,
        fixed_bytes=bundle.weight_bytes,
        step_token_bytes=0,
        kv_token_bytes=bundle.kv_token_bytes,
        max_context=bundle.max_context,
    )
    row = structs.replace(row, folder=str(folder), pinned=Pinned(fingerprint(stamps), stamps, footprint, bundle))
    row.sizing.check()
    return row


def _changed(model: ModelRow, what: str) -> BadCheckpoint:
    return BadCheckpoint(
        f"the checkpoint in {model.folder} has changed on disk since {model.name} was deployed ({what}); "
        "put it back as it was, or remove the model and deploy it again"
    )
