"""Brings a repository's files into the Hugging Face cache, in a way that can be stopped and goes on where it stopped.

The hub's library can do neither: each of its tries starts a new temporary file, which stays if the process dies. So
gpud writes the cache's blobs itself, under the library's locks, and leaves only the linking to it.
"""

import contextlib
import hashlib
import io
import os
import re
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from gpud.checkpoint import xet
from gpud.checkpoint.inventory import CheckpointUnavailable
from gpud.files import spare_bytes
from gpud.sizes import format_size

FILES_AT_ONCE = 4
_TICK_SECONDS = 0.2
_PARTIAL = ".gpud.incomplete"


class _Stopped(Exception):
    """Ends a file's thread."""


class _Blob(NamedTuple):
    """A file of the repository, and its place in the cache, which is named by its ETag."""

    name: str
    url: str
    size: int
    path: Path

    @property
    def partial(self) -> Path:
        return self.path.with_name(self.path.name + _PARTIAL)

    def bytes_missing(self) -> int:
        with contextlib.suppress(FileNotFoundError):
            if self.partial.is_dir():
                return max(self.size - xet.bytes_written(self.partial), 0)
            return max(self.size - self.partial.stat().st_size, 0)
        return 0 if self.path.exists() else self.size


def download_files(repository_id: str, folder: Path, names: Sequence[str], on_progress: Callable[[int], None]) -> None:
    """They appear in the commit's folder in this order. `on_progress` gets the bytes missing, and may raise to stop."""
    from huggingface_hub import hf_hub_download

    absent, stop = [name for name in names if not (folder / name).exists()], threading.Event()
    pool = ThreadPoolExecutor(FILES_AT_ONCE, "download")

    def look() -> None:
        """Also while it runs, since others may fill the disk too."""
        missing = sum(blob.bytes_missing() for blob in blobs)
        on_progress(missing)
        if missing and missing > (spare := max(spare_bytes(blobs[0].path.parent), 0)):
            raise CheckpointUnavailable(
                f"{repository_id} needs {format_size(missing)} more in {folder.parents[2]}, which has "
                f"{format_size(spare)} to spare; free some space, or set HF_HUB_CACHE to a folder on a larger disk"
            )

    try:
        blobs = list(pool.map(partial(_find, repository_id, folder), absent))
        blobs = list({blob.path: blob for blob in blobs}.values())  # two files may have the same bytes
        look()
        running = {pool.submit(_fetch, repository_id, folder, blob, stop) for blob in blobs}
        while running:
            ended, running = wait(running, _TICK_SECONDS, FIRST_EXCEPTION)
            look()
            for future in ended:
                future.result()
    finally:
        stop.set()
        pool.shutdown(wait=False, cancel_futures=True)
    for name in absent:
        hf_hub_download(repository_id, name, revision=folder.name, tqdm_class=no_bar())


def discard_partial_files(folder: Path) -> None:
    """Of the repository that this commit's folder belongs to."""
    for path in folder.parents[1].glob(f"blobs/*{_PARTIAL}"):
        _delete(path)


def _find(repository_id: str, folder: Path, name: str) -> _Blob:
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    url = hf_hub_url(repository_id, name, revision=folder.name)
    found = get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    if found.size is None or not found.etag or not re.fullmatch(r"[\w-]+", found.etag):
        raise CheckpointUnavailable(f"the hub tells no size or no usable ETag for {name} of {repository_id}")
    blob = _Blob(name, url, found.size, folder.parents[1] / "blobs" / found.etag)
    blob.path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(TimeoutError), _lock(blob):  # whoever wrote these no longer holds it
        for leftover in blob.path.parent.glob(f"{found.etag}.*incomplete"):
            if leftover != blob.partial or leftover.is_dir() or blob.path.exists():
                _delete(leftover)
    return blob


def _fetch(repository_id: str, folder: Path, blob: _Blob, stop: threading.Event) -> None:
    from huggingface_hub.constants import MAX_HTTP_DOWNLOAD_SIZE

    with _await_lock(blob, stop):
        if blob.path.exists():
            return
        if blob.size > MAX_HTTP_DOWNLOAD_SIZE:
            xet.download(repository_id, folder.name, blob.name, blob.partial, blob.path, stop)
        else:
            _fetch_rest(blob, stop)


def _fetch_rest(blob: _Blob, stop: threading.Event) -> None:
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    class Sink(io.BufferedWriter):
        def write(self, data: Any) -> int:
            if stop.is_set():
                raise _Stopped
            count = super().write(data)
            self.flush()
            return count

    with Sink(io.FileIO(blob.partial, "a")) as sink:
        options: dict[str, Any] = {"headers": build_hf_headers(), "tqdm_class": no_bar()}
        if sink.tell() < blob.size:
            http_get(blob.url, sink, resume_size=sink.tell(), expected_size=blob.size, **options)
        os.fsync(sink.fileno())
    if not _is_sound(blob):
        blob.partial.unlink()
        raise CheckpointUnavailable(f"{blob.name} arrived damaged, and will be downloaded again")
    blob.partial.replace(blob.path)


def _is_sound(blob: _Blob) -> bool:
    """The ETag of a large file is its SHA-256. A crash may have spoilt the part that an earlier try left."""
    if blob.partial.stat().st_size != blob.size:
        return False
    if not re.fullmatch(r"[0-9a-f]{64}", blob.path.name):
        return True
    with blob.partial.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest() == blob.path.name


def _lock(blob: _Blob) -> contextlib.AbstractContextManager[object]:
    """The one that the library takes for this blob. Raises TimeoutError if another download has it."""
    from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

    repository = blob.path.parents[1]
    locks = repository.parent / ".locks" / repository.name
    locks.mkdir(parents=True, exist_ok=True)
    return WeakFileLock(locks / f"{blob.path.name}.lock", timeout=_TICK_SECONDS)


@contextlib.contextmanager
def _await_lock(blob: _Blob, stop: threading.Event) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        while not stop.is_set():
            try:
                held.enter_context(_lock(blob))
            except TimeoutError:
                continue
            yield
            return
    raise _Stopped


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def no_bar() -> Any:
    """A `tqdm_class` for the library that draws nothing on the daemon's terminal."""
    from tqdm import tqdm

    class Silent(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, name: str = "", **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    return Silent
