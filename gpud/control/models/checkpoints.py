"""Hands out the deployed models' manifests, and knows where their weights are."""

import contextlib
import logging
import os
import socket
import threading
from collections.abc import Collection, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from gpud.checkpoint.extent import Extent
from gpud.checkpoint.external.checkpoint import pieces
from gpud.checkpoint.inventory import Inventory, changed_shard, errors_in, read_inventory, stamp_of
from gpud.checkpoint.manifest import Manifest, derive_manifest
from gpud.control.decide.rows import ModelRow
from gpud.control.placement.footprint import measure
from gpud.control.state import ClusterState
from gpud.errors import BadCheckpoint, GpudError, NoSuchFolder, NotFound

log = logging.getLogger(__name__)


class _Deployed(NamedTuple):
    inventory: Inventory
    manifest: Manifest


class Checkpoints:
    """The one way to a deployed model's files, for workers and for the controller's own routers."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._deployed: dict[int, _Deployed] = {}
        self._adopting = threading.Lock()
        for model in state.store.models:
            if packed := state.store.checkpoints.inventory(model.id):
                try:
                    self._measure_again(model, self._open(model, packed))
                except GpudError as error:
                    log.error("%s: %s", model.name, error)

    def forget_removed(self) -> None:
        for number in self._deployed.copy().keys() - self._state.store.models.by_id.keys():
            del self._deployed[number]

    def model(self, number: int) -> ModelRow:
        model = self._state.store.models.by_id.get(number)
        if model is None or model.pinned is None:
            raise NotFound(f"there is no model with id {number} and a complete checkpoint")
        return model

    def manifest(self, model: ModelRow) -> Manifest:
        """What the checkpoint was, whatever has become of its files since."""
        return self._as_deployed(model).manifest

    def inventory(self, number: int) -> Inventory:
        """Whatever has become of its files since, for other workers may have the weights."""
        return self._as_deployed(self.model(number)).inventory

    def extents(self, model: ModelRow) -> dict[str, Extent]:
        """Of all its weights, by name. An outside engine's are the pieces of its files."""
        assert model.pinned
        if model.outside:
            return {name: extent for name, _, extent in pieces(model.pinned.stamps)}
        manifest = self.manifest(model)
        experts = (f"expert.{number}" for number in range(manifest.spec.expert_count))
        names = [*manifest.layout.dense, *experts, *manifest.layout.mtp_weights]
        return {name: Extent(manifest.weight(name).spans) for name in names}

    def extent(self, model: ModelRow, name: str) -> Extent:
        if not model.outside:
            return Extent(self.manifest(model).weight(name).spans)
        if (extent := self.extents(model).get(name)) is None:
            raise NotFound(f"the checkpoint has no piece named {name!r}")
        return extent

    def check_unchanged(self, model: ModelRow, files: Iterable[str]) -> None:
        """By their sizes and times."""
        assert model.pinned
        if self._state.settings.etcd and not os.path.exists(model.path):
            raise NoSuchFolder(
                f"the controller that leads, on {socket.gethostname()}, lacks {model.folder}; "
                f"put the checkpoint of {model.name} at that path on every controller"
            )
        if shard := changed_shard(model.path, {file: model.pinned.stamps[file] for file in files}):
            raise changed_on_disk(model, shard)

    def check_readable(self, model: ModelRow, files: Collection[str]) -> None:
        """Of weights whose hashes are recorded. Each controller's copy has its own times, so the hashes must vouch."""
        assert model.pinned
        if self._state.settings.etcd:
            with contextlib.suppress(OSError):
                if all((model.path / file).stat().st_size == model.pinned.stamps[file][0] for file in files):
                    return
        self.check_unchanged(model, files)

    def _as_deployed(self, model: ModelRow) -> _Deployed:
        if deployed := self._deployed.get(model.id):
            return deployed
        store = self._state.store
        with self._adopting:
            if packed := store.checkpoints.inventory(model.id):
                return self._deployed.get(model.id) or self._open(model, packed)
            packed = _inventory_of_0_1_0(model).pack()
            with store.transaction():
                store.checkpoints.add_inventory(self.model(model.id).id, packed)
            deployed = self._open(model, packed)
            self._measure_again(model, deployed)
            return deployed

    def _open(self, model: ModelRow, packed: bytes) -> _Deployed:
        with errors_in(model.path):
            inventory = Inventory.unpack(packed)
            self._deployed[model.id] = deployed = _Deployed(inventory, derive_manifest(inventory))
        return deployed

    def _measure_again(self, model: ModelRow, deployed: _Deployed) -> None:
        """Another release may need other amounts of memory for the same files. Instances keep their contexts."""
        store, footprint = self._state.store, measure(deployed.manifest)
        assert model.pinned
        if footprint == model.pinned.footprint:
            return
        with store.transaction():
            model = store.models.change(self.model(model.id), pinned=replace(model.pinned, footprint=footprint))
            for instance in store.instances:
                if instance.model == model.id and (old := instance.placement):
                    memory = model.sizing.instance_memory(old.device.name, old.memory.context, old.memory.mtp)
                    store.instances.change(instance, placement=old._replace(memory=memory))


def _inventory_of_0_1_0(model: ModelRow) -> Inventory:
    """That release stored no inventory, and a fingerprint that only it could take. So the files' times must vouch."""
    assert model.pinned
    folder, stamps = model.path, model.pinned.stamps
    if shard := changed_shard(folder, stamps):
        raise changed_on_disk(model, shard)
    inventory = read_inventory(folder)
    if inventory.stamps != stamps:
        raise changed_on_disk(model, "its list of shards")
    deployed_at = model.updated_at if model.repository else model.created_at
    latest = max(deployed_at.timestamp() * 1e9, *(written for _, written in stamps.values()))
    with errors_in(folder):
        _, config_written = stamp_of(folder / "config.json")
    if config_written > latest:
        raise changed_on_disk(model, "config.json has a later modification time")
    return replace(inventory, fingerprint=model.pinned.fingerprint)


def changed_on_disk(model: ModelRow, what: str) -> BadCheckpoint:
    return BadCheckpoint(
        f"the checkpoint in {model.folder} has changed on disk since {model.name} was deployed ({what}); "
        "put it back as it was, or remove the model and deploy it again"
    )
