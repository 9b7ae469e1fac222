"""The hashes of deployed weights. Each is taken once, soon after the deploy, and from then on only compared with."""

import itertools
import logging
import math
import threading
import time
from dataclasses import dataclass, field

from gpud.checkpoint.extent import Extent
from gpud.control.decide.rows import ModelRow
from gpud.control.models.checkpoints import Checkpoints
from gpud.control.store.store import Store
from gpud.errors import GpudError, describe
from gpud.loop import Loop, backoff

log = logging.getLogger(__name__)


@dataclass
class _Recording:
    """One model's hashes, by the keys of their extents."""

    known: dict[str, str]
    unsaved: dict[str, str] = field(default_factory=dict)
    grew: bool = False
    """Whether any were taken, be it for a worker that asked first, and the log has yet to say so."""
    seconds: float | None = None
    """How long it took until none was missing."""
    failures: int = 0
    due: float = 0.0
    """When to take those that are missing. Never, while a thread does so and once none is."""


class Hashes:
    """A thread for each model takes them, since a disk may hang. The loop starts those, and stores what they found."""

    def __init__(self, store: Store, checkpoints: Checkpoints) -> None:
        self.loop = Loop("hashes", self._step, 1.0)
        self._store, self._checkpoints = store, checkpoints
        self._lock = threading.Lock()
        self._recordings = {model.id: _Recording(store.checkpoints.hashes(model.id)) for model in store.models}

    def is_recorded(self, number: int, name: str) -> bool:
        model = self._checkpoints.model(number)
        return self._checkpoints.extent(model, name).key in self._recording(model).known

    def digest(self, number: int, name: str) -> str:
        """SHA-256, in hex. One that is recorded can be had whatever has become of the files."""
        model = self._checkpoints.model(number)
        extent = self._checkpoints.extent(model, name)
        return self._recording(model).known.get(extent.key) or self._take(model, extent)

    def recorded(self, number: int, skip: int) -> dict[str, str]:
        """By the keys of their extents, oldest first, without the first `skip`."""
        recording = self._recording(self._checkpoints.model(number))
        with self._lock:
            return dict(itertools.islice(recording.known.items(), skip, None))

    def weight(self, number: int, name: str) -> tuple[Extent, str]:
        """Where a weight's bytes are, and the hash that they must have. Refuses files that have been written since."""
        model = self._checkpoints.model(number)
        extent = self._checkpoints.extent(model, name)
        if digest := self._recording(model).known.get(extent.key):
            self._checkpoints.check_readable(model, extent.files)
        return extent.under(model.path), digest or self._take(model, extent)

    def _recording(self, model: ModelRow) -> _Recording:
        with self._lock:
            return self._recordings.setdefault(model.id, _Recording({}))

    def _take(self, model: ModelRow, extent: Extent) -> str:
        try:
            digest = extent.under(model.path).sha256()
        finally:  # afterwards, since it may be written meanwhile; and that explains a failed read better
            self._checkpoints.check_unchanged(model, extent.files)
        recording, key = self._recording(model), extent.key
        with self._lock:
            if key not in recording.known:
                recording.known[key] = recording.unsaved[key] = digest
                recording.grew = True
            return recording.known[key]

    def _step(self) -> None:
        self._checkpoints.forget_removed()
        with self._lock:
            for removed in self._recordings.keys() - self._store.models.by_id.keys():
                del self._recordings[removed]
        for model in self._store.models:
            recording = self._recording(model)
            if model.pinned and time.monotonic() >= recording.due:
                recording.due = math.inf
                threading.Thread(target=self._take_missing, args=(model, recording), name="hash", daemon=True).start()
            seconds = recording.seconds  # read first, so that the log speaks only of hashes that are stored
            if recording.unsaved:
                self._save(model, recording)
            if recording.grew and seconds is not None:
                recording.grew = False
                log.info("%s: hashed its weights in %.1f s", model.name, seconds)

    def _save(self, model: ModelRow, recording: _Recording) -> None:
        batch = recording.unsaved.copy()
        with self._store.transaction():
            if model.id in self._store.models.by_id:
                self._store.checkpoints.add_hashes(model.id, batch)
        with self._lock:
            for key in batch:
                recording.unsaved.pop(key, None)

    def _take_missing(self, model: ModelRow, recording: _Recording) -> None:
        began = time.monotonic()
        try:
            for extent in self._checkpoints.extents(model).values():
                if model.id not in self._store.models.by_id or self._store.is_retired:
                    return
                if extent.key not in recording.known:
                    self._take(model, extent)
        except Exception as error:
            if not recording.failures:
                unexpected = not isinstance(error, GpudError | OSError)
                log.warning("%s: cannot hash its weights yet: %s", model.name, describe(error), exc_info=unexpected)
            recording.failures += 1
            recording.due = time.monotonic() + backoff(recording.failures, 1.0, 60.0)
            return
        recording.seconds = time.monotonic() - began
        self.loop.wake()
