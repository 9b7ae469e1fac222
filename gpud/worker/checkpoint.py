"""A worker's weights: from its own disk if the same checkpoint is there, else from the controller."""

import contextlib
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from gpud import wire
from gpud.checkpoint.layout import Weight
from gpud.checkpoint.manifest import Manifest, changed_shard
from gpud.device.interface import Array, Device
from gpud.errors import BadCheckpoint, Invalid
from gpud.tokens import write_private
from gpud.wire import ModelTarget
from gpud.worker.cache import WeightCache
from gpud.worker.link import Link

TRUST_SECONDS = 0.02
"""In a run of reads from one file, the check after one also serves as the check before the next."""


class Checkpoint:
    def __init__(self, target: ModelTarget, link: Link, cache: WeightCache, saved: Path | None, local: bool) -> None:
        """`saved` keeps the manifest for a start without the controller. `local` allows this machine's own files."""
        self._model, self._link, self._cache = target.id, link, cache
        self._folder = Path(target.folder) if local else None
        self._trusted_until: dict[str, float] = {}
        self.manifest = (saved and _read_saved(saved)) or link.manifest(target.id)
        if self.manifest.fingerprint != target.fingerprint:
            raise BadCheckpoint(f"the controller's checkpoint for {target.name} is not the one that was assigned")
        if saved and not saved.exists():
            write_private(saved, wire.encode(self.manifest))

    def load_expert(self, device: Device, number: int) -> Array:
        with self.locate(f"expert.{number}") as weight:
            return device.load(weight)

    @contextlib.contextmanager
    def locate(self, name: str) -> Iterator[Weight]:
        weight = self.manifest.weight(name)
        stamps = {span.file: self.manifest.stamps[span.file] for span in weight.spans}
        just_seen = all(time.monotonic() < self._trusted_until.get(file, 0) for file in stamps)
        if self._folder and (just_seen or not changed_shard(self._folder, stamps)):
            yield weight.under(self._folder)
            if shard := changed_shard(self._folder, stamps):
                raise BadCheckpoint(f"{self._folder / shard} changed on disk while it was being read")
            self._trusted_until |= dict.fromkeys(stamps, time.monotonic() + TRUST_SECONDS)
        elif self._folder and self._is_copy(name, weight.under(self._folder)):
            yield weight.under(self._folder)
        else:
            key = f"{self.manifest.fingerprint}-{self._model}-{name}"
            with self._cache.use(key, weight, partial(self._link.fetch, self._model, name)) as copy:
                yield copy

    def _is_copy(self, name: str, weight: Weight) -> bool:
        """Files at the same path but with other times may still have the same bytes."""
        try:
            digest = weight.sha256()
        except (OSError, BadCheckpoint):
            return False
        return digest == self._link.digest(self._model, name)


def _read_saved(path: Path) -> Manifest | None:
    try:
        return wire.decode(path.read_bytes(), Manifest)
    except (OSError, Invalid):
        path.unlink(missing_ok=True)
        return None
