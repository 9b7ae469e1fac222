"""An outside engine's files: this machine's own if the same ones are there, else copies from other daemons."""

import os
import threading
from collections.abc import Callable
from pathlib import Path

from gpud.checkpoint.extent import Extent
from gpud.checkpoint.external.checkpoint import pieces
from gpud.checkpoint.inventory import changed_shard, has_sizes
from gpud.errors import BadCheckpoint
from gpud.protocol.wire import ModelTarget
from gpud.sizes import format_size
from gpud.worker.link import Link
from gpud.worker.weights.cache import WeightCache
from gpud.worker.weights.fetcher import Fetcher, Wanted


class EngineFiles:
    def __init__(
        self, target: ModelTarget, link: Link, fetcher: Fetcher, cache: WeightCache, copies: Path, local: bool
    ) -> None:
        """`copies` is a folder for this model alone. `local` allows this machine's own files."""
        assert target.engine
        self._model, self._stamps, self._entry = target.id, target.engine.files, target.engine.entry
        self._link, self._fetcher, self._cache, self._copies = link, fetcher, cache, copies
        self._own = Path(target.folder) if local else None
        self._lock = threading.Lock()

    def path(self, on_progress: Callable[[str], None]) -> Path:
        """What to point the engine at. `on_progress` may raise to stop."""
        with self._lock:
            absent = {file for file, stamp in self._stamps.items() if not has_sizes(self._copies, {file: stamp})}
            if self._own and not changed_shard(self._own, self._stamps):
                return self._own / self._entry
            if self._own and absent and self._is_copy(self._own, on_progress):
                return self._own / self._entry
            self._fetch(absent, on_progress)
            return self._copies / self._entry

    def is_on_disk(self) -> bool:
        return self._whole_folder() is not None

    def find(self, name: str, sha256: str) -> Extent | None:
        """For another worker, which checks the bytes."""
        extent = next((extent for each, _, extent in pieces(self._stamps) if each == name), None)
        folder = self._whole_folder()
        return extent.under(folder) if extent and folder and self._link.digest(self._model, name) == sha256 else None

    def _whole_folder(self) -> Path | None:
        return next(
            (folder for folder in (self._copies, self._own) if folder and has_sizes(folder, self._stamps)), None
        )

    def _is_copy(self, folder: Path, on_progress: Callable[[str], None]) -> bool:
        """Files at the same path but with other times may still have the same bytes."""
        if not has_sizes(folder, self._stamps):
            return False
        for name, file, piece in pieces(self._stamps):
            on_progress(f"comparing {file} with the controller's")
            if piece.under(folder).sha256() != self._link.digest(self._model, name):
                return False
        return True

    def _fetch(self, files: set[str], on_progress: Callable[[str], None]) -> None:
        """A file gets its name once it is whole and checked, so those outlast a restart."""
        if not files:
            return
        done, total, draft = 0, sum(self._stamps[file][0] for file in files), self._copies / ".draft"
        self._copies.mkdir(parents=True, exist_ok=True)
        draft.unlink(missing_ok=True)
        if (spare := self._cache.make_room(total)) < total:
            raise BadCheckpoint(
                f"the model needs {format_size(total)} in {self._copies}, which has {format_size(spare)} to spare"
            )
        for file in sorted(files):
            with draft.open("wb") as stream:
                for name, _, piece in (each for each in pieces(self._stamps) if each[1] == file):
                    on_progress(f"fetching the model: {format_size(done)} of {format_size(total)}")
                    wanted = Wanted(self._model, name, self._link.digest(self._model, name), piece.size)
                    self._fetcher.fetch(wanted, stream)
                    done += piece.size
                stream.flush()
                os.fsync(stream.fileno())
            (self._copies / file).parent.mkdir(parents=True, exist_ok=True)
            draft.replace(self._copies / file)
