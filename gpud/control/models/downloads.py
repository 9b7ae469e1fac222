"""Fetches the checkpoints of models whose source is on the Hugging Face hub."""

import logging
import math
import threading
from pathlib import Path

from gpud.checkpoint import source
from gpud.checkpoint.external import source as external_source
from gpud.control.decide.rows import ModelRow
from gpud.control.decide.views import Download
from gpud.control.models.catalog import check_backend
from gpud.control.models.pinning import pin_external, pin_own
from gpud.control.state import State
from gpud.errors import Gone, GpudError, describe
from gpud.loop import Loop, backoff
from gpud.sizes import format_size

log = logging.getLogger(__name__)


class Downloads:
    """Runs a download for each model that is not pinned yet, and pins the model once its files are there."""

    def __init__(self, state: State) -> None:
        self.loop = Loop("downloader", self._start_downloads, 1.0)
        self._state = state
        self._attempts: dict[int, tuple[int, float]] = {}
        """For each download: failures in a row, and when to try next."""

    def _start_downloads(self) -> None:
        state = self._state
        with state.lock:
            for removed in self._attempts.keys() - state.store.models.by_id.keys():
                del self._attempts[removed]
                state.downloads.pop(removed, None)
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
                    check_backend(state, model),
                )
                save(folder=str(folder))
                choice = external_source.download_external(repository.id, folder, choice, formats, on_progress)
                draft = pin_external(save(), folder, choice, formats)
            else:
                folder = Path(model.folder or source.download_config(repository, model.backend == "builtin"))
                save(folder=str(folder))
                source.download_rest(repository.id, folder, on_progress)
                draft = pin_own(save(), folder)
            with state.store.transaction():
                save(pinned=draft.row.pinned)
                if draft.inventory:
                    state.store.checkpoints.add_inventory(model.id, draft.inventory)
        except Exception as error:
            with state.lock:
                if model.id in state.store.models.by_id:
                    log.error("%s: %s", model.name, describe(error), exc_info=not isinstance(error, GpudError))
                    state.downloads[model.id] = Download(failure=describe(error))
                    self._attempts[model.id] = failures + 1, state.clock() + backoff(failures + 1, 5.0, 600.0)
