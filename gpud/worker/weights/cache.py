"""Weights fetched from other daemons, kept on disk. The least recently used go first."""

import contextlib
import hashlib
import re
import secrets
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from gpud.files import spare_bytes
from gpud.worker.weights.page_cache import PageCacheRelease

Fetch = Callable[[BinaryIO], None]
"""Writes a weight's bytes. Raises unless they have the hash that was asked for."""
_NAME = re.compile(r"(.*@)?(?P<sha256>[0-9a-f]{64})")
"""Release 0.1.0 put the model and the weight before the hash."""


class WeightCache:
    """A file is named by its SHA-256, so any model with the same weight finds it, and it can always be checked.

    It keeps within its limit, and out of the last of the disk's space. Only files in use outlast either.
    """

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._lock = threading.Lock()
        self._sizes: OrderedDict[str, int] = OrderedDict()
        self._readers: Counter[str] = Counter()
        self._total = 0
        self._release = PageCacheRelease()
        folder.mkdir(exist_ok=True)
        for path in sorted(folder.iterdir(), key=lambda path: path.stat().st_mtime):
            if match := _NAME.fullmatch(path.name):
                self._enter(match["sha256"], path)
            elif path.name.startswith("draft-"):
                path.unlink()
        self.make_room(0)

    @contextlib.contextmanager
    def use(self, sha256: str, size: int, fetch: Fetch) -> Iterator[Path]:
        """The file, checked against its hash. It stays on disk while the context is open."""
        with self.lend(sha256) as file:
            if not (file and _sound(file)):
                self.make_room(size)
                self._download(sha256, fetch)
            yield self._folder / sha256

    @contextlib.contextmanager
    def lend(self, sha256: str) -> Iterator[Path | None]:
        """The file if it is here, unchecked. It stays on disk while the context is open."""
        with self._lock:
            self._readers[sha256] += 1
            known = sha256 in self._sizes
            if known:
                self._sizes.move_to_end(sha256)
        try:
            yield self._folder / sha256 if known and (self._folder / sha256).exists() else None
        finally:
            with self._lock:
                self._readers -= Counter([sha256])
                if sha256 in self._sizes and sha256 not in self._readers:
                    self._release.add(self._folder / sha256)
            self.make_room(0)

    def hashes(self) -> list[str]:
        with self._lock:
            return list(self._sizes)

    def make_room(self, size: int) -> int:
        """Evict until the disk can spare `size` bytes, or nothing is left to evict. Returns what it can spare."""
        with self._lock:
            spare = spare_bytes(self._folder)
            while self._total > self._limit or spare < size:
                oldest = next((sha256 for sha256 in self._sizes if sha256 not in self._readers), None)
                if oldest is None:
                    break
                (self._folder / oldest).unlink(missing_ok=True)
                freed = self._sizes.pop(oldest)
                self._total, spare = self._total - freed, spare + freed
            return max(spare, 0)

    def _download(self, sha256: str, fetch: Fetch) -> None:
        draft = self._folder / f"draft-{secrets.token_hex(8)}"
        try:
            with draft.open("wb") as stream:
                fetch(stream)
            with self._lock:
                self._enter(sha256, draft)
        finally:
            draft.unlink(missing_ok=True)

    def _enter(self, sha256: str, file: Path) -> None:
        size = file.replace(self._folder / sha256).stat().st_size
        self._total += size - self._sizes.pop(sha256, 0)
        self._sizes[sha256] = size


def _sound(path: Path) -> bool:
    try:
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest() == path.name
    except OSError:
        return False
