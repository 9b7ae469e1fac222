"""Fetches the checkpoints of models whose source is on the Hugging Face hub."""

import logging
import threading
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gpud.checkpoint import source
from gpud.checkpoint.blobs import discard_partial_files
from gpud.checkpoint.external import source as external_source
from gpud.checkpoint.inventory import CheckpointUnavailable
from gpud.checkpoint.manifest import Manifest
from gpud.checkpoint.remote import RemoteCheckpoint, cached_manifest
from gpud.control.decide.rows import ModelRow
from gpud.control.decide.views import Download
from gpud.control.models.catalog import check_backend
from gpud.control.models.pinning import Draft, outline_own, pin_external, pin_own
from gpud.control.models.preview import shortfall_of
from gpud.control.state import ClusterState
from gpud.errors import Gone, GpudError, Invalid, describe
from gpud.loop import Loop, backoff
from gpud.protocol.wire import Format
from gpud.sizes import format_size

log = logging.getLogger(__name__)

LOG_SECONDS = 3.0
ROOM_SECONDS = 1.0
"""How often a model that does not fit looks for room."""


@dataclass
class _Attempts:
    """Those at one model's download."""

    repository: str | None
    folder: str | None
    thread: threading.Thread | None = None
    failures: int = 0
    due: float = 0.0
    """When to try next."""
    logged_at: float = 0.0

    @property
    def running(self) -> bool:
        return self.thread is not None and self.thread.is_alive()


class Downloads:
    """Runs a download for each model that is not pinned yet, and pins the model once its files are there.

    A model's weights are fetched only once its headers show that it can be served, and that the pool has room for it.
    A failure that may pass is tried again. A model that can never work is deleted, with the cause in that event.
    """

    def __init__(self, state: ClusterState) -> None:
        self.loop = Loop("downloader", self._start_downloads, 1.0)
        self._state = state
        self._attempts: dict[int, _Attempts] = {}

    def _start_downloads(self) -> None:
        state = self._state
        with state.lock:
            wanted = {model.id: model for model in state.store.models if not model.pinned and not model.removed}
            for model in wanted.values():
                attempts = self._attempts.setdefault(model.id, _Attempts(model.repository, model.folder))
                if not attempts.running and state.clock() >= attempts.due:
                    attempts.logged_at = state.clock()
                    attempts.thread = threading.Thread(None, self._try, "download", (model, attempts), daemon=True)
                    attempts.thread.start()
            for number in self._attempts.keys() - wanted.keys():
                if not self._attempts[number].running:
                    self._end(number, {model.repository for model in wanted.values()})

    def _end(self, number: int, still_wanted: set[str | None]) -> None:
        attempts = self._attempts.pop(number)
        self._state.downloads.pop(number, None)
        if attempts.folder and attempts.repository not in still_wanted:  # on a thread, since that disk may hang
            threading.Thread(None, discard_partial_files, "discard", (Path(attempts.folder),), daemon=True).start()

    def _try(self, model: ModelRow, attempts: _Attempts) -> None:
        state = self._state
        try:
            self._download(model, attempts)
        except Exception as error:
            with state.lock:
                if self._is_wanted(model):
                    log.error("%s: %s", model.name, describe(error), exc_info=not isinstance(error, GpudError))
                    state.downloads[model.id] = Download(failure=describe(error))
                    attempts.failures += 1
                    attempts.due = state.clock() + backoff(attempts.failures, 5.0, 600.0)

    def _download(self, model: ModelRow, attempts: _Attempts) -> None:
        store, formats = self._state.store, check_backend(self._state, model)
        try:
            draft = self._fetch(model, attempts, formats)
        except CheckpointUnavailable:
            raise
        except Invalid as error:  # a commit never changes, so neither would this
            with store.transaction(), store.events.because(str(error)):
                store.models.remove(self._current(model))
            log.error("%s can never be served, so it was removed: %s", model.name, error)
            return
        with store.transaction():
            store.models.change(self._current(model), pinned=draft.row.pinned)
            if draft.inventory:
                store.checkpoints.add_inventory(model.id, draft.inventory)

    def _fetch(self, model: ModelRow, attempts: _Attempts, formats: set[Format]) -> Draft:
        repository, choice = external_source.parse_stored(model.source)
        if model.folder:
            folder = model.path
        elif model.outside or choice:
            folder = source.commit_folder(repository)
        else:
            folder = source.download_config(repository, model.backend)
        with self._state.store.transaction():
            attempts.folder = self._state.store.models.change(self._current(model), folder=str(folder)).folder

        on_progress = partial(self._on_progress, model, attempts)
        if model.outside:
            choice = external_source.download_external(repository.id, folder, choice, formats, on_progress)
            return pin_external(self._current(model), folder, choice, formats)
        commit = source.Repository(repository.id, folder.name)
        if not cached_manifest(commit, choice):
            self._wait_for_room(model, RemoteCheckpoint(commit).manifest(choice))
        choice = source.download_rest(repository.id, folder, on_progress, choice)
        return pin_own(self._current(model), folder, choice)

    def _wait_for_room(self, model: ModelRow, manifest: Manifest) -> None:
        """A model that no worker matches yet does not wait, since nothing says that it will not fit."""
        state = self._state
        while True:
            row = outline_own(self._current(model), manifest)
            shortfall = shortfall_of(state, row) if row.replicas else None
            lacks_memory = shortfall is not None and shortfall.lacks == "memory"
            with state.lock:
                state.downloads[self._current(model).id] = Download(shortfall=shortfall if lacks_memory else None)
            if not lacks_memory:
                return
            time.sleep(ROOM_SECONDS)

    def _on_progress(self, model: ModelRow, attempts: _Attempts, done: int, total: int) -> None:
        state = self._state
        with state.lock:
            state.downloads[self._current(model).id] = Download(done, total)
        if state.clock() - attempts.logged_at >= LOG_SECONDS:
            attempts.logged_at = state.clock()
            log.info("%s: downloaded %s of %s", model.name, format_size(done), format_size(total))

    def _is_wanted(self, model: ModelRow) -> bool:
        row = self._state.store.models.by_id.get(model.id)
        return row is not None and not row.removed and not self._state.store.is_retired

    def _current(self, model: ModelRow) -> ModelRow:
        """Ends the download of a model that was removed."""
        with self._state.lock:
            if not self._is_wanted(model):
                raise Gone(f"{model.name} was removed")
            return self._state.store.models.by_id[model.id]
