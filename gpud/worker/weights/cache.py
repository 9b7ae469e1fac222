"""Weights fetched from the controller, kept on disk up to a limit. The least recently used go first."""

import contextlib
import secrets
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from gpud.checkpoint.layout import Weight
from gpud.checkpoint.shards import Span
from gpud.errors import BadCheckpoint

Fetch = Callable[[BinaryIO], str]
"""Writes a weight's bytes, and returns their SHA-256."""


class WeightCache:
    """A file is named KEY@SHA256, so that it can be checked when the controller is away."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._lock = threading.Lock()
        self._files: OrderedDict[str, Span] = OrderedDict()
        self._readers: Counter[str] = Counter()
        self._size = 0
        folder.mkdir(exist_ok=True)
        for path in sorted(folder.iterdir(), key=lambda path: path.stat().st_mtime):
            if "@" in path.name:
                self._enter(path.name.partition("@")[0], Span(str(path), 0, path.stat().st_size))
            elif path.name.startswith("draft-"):
                path.unlink()
        self._shrink()

    @contextlib.contextmanager
    def use(self, key: str, like: Weight, fetch: Fetch) -> Iterator[Weight]:
        """The weight, checked against its hash. It stays on disk while the context is open, even past the limit."""
        with self._lock:
            self._readers[key] += 1
            if span := self._files.get(key):
                self._files.move_to_end(key)
        try:
            if not (span and _sound(Weight((span,), like.dtype, like.shape))):
                span = self._download(key, like.size, fetch)
            yield Weight((span,), like.dtype, like.shape)
        finally:
            with self._lock:
                self._readers -= Counter([key])
                self._shrink()

    def _shrink(self) -> None:
        while self._size > self._limit and (old := next((k for k in self._files if k not in self._readers), None)):
            self._size -= (evicted := self._files.pop(old)).size
            Path(evicted.file).unlink(missing_ok=True)

    def _download(self, key: str, size: int, fetch: Fetch) -> Span:
        draft = self._folder / f"draft-{secrets.token_hex(8)}"
        try:
            with draft.open("wb") as stream:
                digest = fetch(stream)
            span = Span(str(draft.replace(self._folder / f"{key}@{digest}")), 0, size)
        finally:
            draft.unlink(missing_ok=True)
        with self._lock:
            self._enter(key, span)
        return span

    def _enter(self, key: str, span: Span) -> None:
        if old := self._files.pop(key, None):
            self._size -= old.size
            if old.file != span.file:
                Path(old.file).unlink(missing_ok=True)
        self._files[key] = span
        self._size += span.size


def _sound(weight: Weight) -> bool:
    try:
        return weight.spans[0].file.endswith("@" + weight.sha256())
    except (OSError, BadCheckpoint):
        return False
