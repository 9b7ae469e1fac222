"""A worker's weights: from its own disk if the same checkpoint is there, else from the controller."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from gpud.checkpoint.inventory import Inventory, changed_shard
from gpud.checkpoint.layout import Weight
from gpud.checkpoint.manifest import derive_manifest
from gpud.device.interface import Array, Device
from gpud.errors import BadCheckpoint, GpudError
from gpud.protocol.wire import ModelTarget
from gpud.worker.link import Link
from gpud.worker.weights.cache import WeightCache
from gpud.worker.weights.saved import SavedCheckpoint

TRUST_SECONDS = 0.02
"""In a run of reads from one file, the check after one also serves as the check before the next."""


class Checkpoint:
    def __init__(
        self, target: ModelTarget, link: Link, cache: WeightCache, saved: SavedCheckpoint | None, local: bool
    ) -> None:
        """`saved` is for a start without the controller. `local` allows this machine's own files."""
        self._model, self._link, self._cache = target.id, link, cache
        self._folder = Path(target.folder) if local else None
        self._trusted_until: dict[str, float] = {}
        self.manifest = derive_manifest(self._inventory(target, saved))

    def load_experts(self, device: Device, numbers: Sequence[int]) -> list[Array]:
        with self.locate(*(f"expert.{number}" for number in numbers)) as weights:
            return device.load_all(weights)

    @contextlib.contextmanager
    def locate(self, *names: str) -> Iterator[list[Weight]]:
        weights = {name: self.manifest.weight(name) for name in names}
        stamps = {span.file: self.manifest.stamps[span.file] for weight in weights.values() for span in weight.spans}
        just_seen = all(time.monotonic() < self._trusted_until.get(file, 0) for file in stamps)
        if self._folder and (just_seen or not changed_shard(self._folder, stamps)):
            yield [weight.under(self._folder) for weight in weights.values()]
            if shard := changed_shard(self._folder, stamps):
                raise BadCheckpoint(f"{self._folder / shard} changed on disk while it was being read")
            self._trusted_until |= dict.fromkeys(stamps, time.monotonic() + TRUST_SECONDS)
        else:
            with contextlib.ExitStack() as stack:
                yield [stack.enter_context(self._by_hash(name, weight)) for name, weight in weights.items()]

    def _inventory(self, target: ModelTarget, saved: SavedCheckpoint | None) -> Inventory:
        if saved and (inventory := saved.inventory()):
            return inventory
        try:
            inventory = self._link.inventory(target.id)
        except GpudError:
            if saved and self._folder and (inventory := saved.inventory_from_0_1_0()):
                return inventory
            raise
        if inventory.fingerprint != target.fingerprint:
            raise BadCheckpoint(f"the controller's checkpoint for {target.name} is not the one that was assigned")
        if saved:
            saved.save_inventory(inventory)
        return inventory

    def _by_hash(self, name: str, weight: Weight) -> contextlib.AbstractContextManager[Weight]:
        if self._folder and self._is_copy(name, weight.under(self._folder)):
            return contextlib.nullcontext(weight.under(self._folder))
        key = f"{self.manifest.fingerprint}-{self._model}-{name}"
        return self._cache.use(key, weight, partial(self._link.fetch, self._model, name))

    def _is_copy(self, name: str, weight: Weight) -> bool:
        """Files at the same path but with other times may still have the same bytes."""
        try:
            digest = weight.sha256()
        except (OSError, BadCheckpoint):
            return False
        return digest == self._link.digest(self._model, name)
