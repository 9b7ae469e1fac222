"""A worker's weights: from its own disk if the same checkpoint is there, else from another daemon."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from msgspec.structs import replace

from gpud.checkpoint.extent import Extent, WrongBytes
from gpud.checkpoint.inventory import Inventory, changed_shard, has_sizes
from gpud.checkpoint.manifest import derive_manifest
from gpud.device.interface import Array, Device
from gpud.errors import BadCheckpoint, GpudError
from gpud.formats.weight import Weight
from gpud.protocol.wire import ModelTarget
from gpud.worker.link import Link
from gpud.worker.weights.audit import Audit
from gpud.worker.weights.cache import WeightCache
from gpud.worker.weights.fetcher import Fetcher, Wanted
from gpud.worker.weights.saved import SavedCheckpoint

log = logging.getLogger(__name__)

TRUST_SECONDS = 0.02
"""In a run of reads from one file, the check after one also serves as the check before the next."""


class Checkpoint:
    """Finds one model's weights for a worker, and holds each to the hash that the controller recorded for it.

    A file with the size and time that it had at the deploy is read at once, and hashed afterwards. Any other is hashed
    first.
    """

    def __init__(
        self,
        target: ModelTarget,
        link: Link,
        fetcher: Fetcher,
        cache: WeightCache,
        saved: SavedCheckpoint | None,
        local: bool,
    ) -> None:
        """`saved` is for a start without the controller. `local` allows this machine's own files."""
        self._target, self._link, self._cache, self._saved = target, link, cache, saved
        self._fetcher = fetcher
        self._folder = Path(target.folder) if local else None
        self.manifest = derive_manifest(self._inventory())
        self._hashes = saved.hashes() if saved else {}
        self._asking, self._hashes_read = threading.Lock(), 0
        self._trusted_until: dict[str, float] = {}
        self._audit = Audit(self._check_own)
        self._distrusted: set[str] = set()
        self._wrong: SimpleQueue[str] = SimpleQueue()

    def close(self) -> None:
        self._audit.close()

    def take_wrong(self) -> set[str]:
        """The weights that have turned out since the last call to be wrong as they were loaded."""
        return {self._wrong.get() for _ in range(self._wrong.qsize())}

    def load_experts(self, device: Device, numbers: Sequence[int]) -> list[Array]:
        with self.locate(*(f"expert.{number}" for number in numbers)) as weights:
            return device.load_all(weights)

    @contextlib.contextmanager
    def locate(self, *names: str) -> Iterator[list[Weight]]:
        """The weights, in files on this machine that stay there while the context is open."""
        weights = [self.manifest.weight(name) for name in names]
        stamps = {span.file: self.manifest.stamps[span.file] for weight in weights for span in weight.spans}
        just_seen = all(time.monotonic() < self._trusted_until.get(file, 0) for file in stamps)
        folder = self._folder if self._distrusted.isdisjoint(names) else None
        if folder and (just_seen or not changed_shard(folder, stamps)):
            unchecked = [name for name in names if self._link.needs_check(self._target.id, name)]
            yield [weight.under(folder) for weight in weights]
            if shard := changed_shard(folder, stamps):
                raise BadCheckpoint(f"{folder / shard} changed on disk while it was being read")
            self._trusted_until |= dict.fromkeys(stamps, time.monotonic() + TRUST_SECONDS)
            self._audit.add(unchecked)
        else:
            with contextlib.ExitStack() as stack:
                yield [stack.enter_context(self._by_hash(name)) for name in names]

    def is_on_disk(self) -> bool:
        return self._folder is not None and has_sizes(self._folder, self.manifest.stamps)

    def find(self, name: str, sha256: str) -> Extent | None:
        """For another worker, which checks the bytes."""
        extent = Extent(self.manifest.weight(name).spans)
        stamps = {file: self.manifest.stamps[file] for file in extent.files}
        if not self._folder or name in self._distrusted or not has_sizes(self._folder, stamps):
            return None
        return extent.under(self._folder) if self._recorded_hash(name, extent) == sha256 else None

    def _inventory(self) -> Inventory:
        target, saved = self._target, self._saved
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

    @contextlib.contextmanager
    def _by_hash(self, name: str) -> Iterator[Weight]:
        weight = self.manifest.weight(name)
        extent = Extent(weight.spans)
        digest = self._recorded_hash(name, extent)
        if self._folder and _hash_or_none(extent.under(self._folder)) == digest:
            yield weight.under(self._folder)
            return
        wanted = Wanted(self._target.id, name, digest, extent.size)
        try:
            with self._cache.use(digest, extent.size, partial(self._fetcher.fetch, wanted)) as file:
                yield replace(weight, spans=extent.copied_to(file).spans)
        except WrongBytes:
            raise BadCheckpoint(
                f"the controller's {self._damage(name, extent)}; "
                "put it back as it was, or remove the model and deploy it again"
            ) from None

    def _check_own(self, name: str) -> None:
        assert self._folder
        extent = Extent(self.manifest.weight(name).spans)
        recorded, found = self._recorded_hash(name, extent), _hash_or_none(extent.under(self._folder))
        # A file that has been written or taken away since the load says nothing of what was loaded.
        if found in (recorded, None) or changed_shard(self._folder, {f: self.manifest.stamps[f] for f in extent.files}):
            return
        log.error("%s, so that copy is dropped", self._damage(name, extent))
        self._distrusted.add(name)
        self._wrong.put(name)

    def _recorded_hash(self, name: str, extent: Extent) -> str:
        key = extent.key
        if key not in self._hashes:
            self._read_hashes(key)
        if key not in self._hashes:  # the controller has yet to come to this weight
            self._remember({key: self._link.digest(self._target.id, name)})
        return self._hashes[key]

    def _read_hashes(self, missing: str) -> None:
        """All that the controller has recorded since the last time, unless another thread has just done so."""
        with self._asking:
            if missing not in self._hashes:
                hashes = self._link.hashes(self._target.id, self._hashes_read)
                self._hashes_read += len(hashes)
                self._remember({key: sha256 for key, sha256 in hashes.items() if key not in self._hashes})

    def _remember(self, hashes: Mapping[str, str]) -> None:
        self._hashes.update(hashes)
        if self._saved and hashes:
            self._saved.save_hashes(hashes)

    def _damage(self, name: str, extent: Extent) -> str:
        files = " or ".join(extent.under(Path(self._target.folder)).files)
        return (
            f"{files} has changed on disk since {self._target.name} was deployed "
            f"({name} does not have the recorded hash)"
        )


def _hash_or_none(extent: Extent) -> str | None:
    try:
        return extent.sha256()
    except (OSError, BadCheckpoint):
        return None
