"""The weights that a worker gives to others: those in its cache, and those of a checkpoint on its own disk."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Protocol

from gpud.checkpoint.extent import Extent
from gpud.errors import NotFound
from gpud.formats.weight import Span
from gpud.protocol.weights import Stock
from gpud.worker.weights.cache import WeightCache


class ModelFiles(Protocol):
    def is_on_disk(self) -> bool:
        """By the files' sizes. Whoever takes their bytes checks those."""

    def find(self, name: str, sha256: str) -> Extent | None:
        """Where a weight is on this disk, if that is its recorded hash."""


class Supply:
    """Only the workers with a part in a model are told its hashes, so knowing one is the right to those bytes."""

    def __init__(self, cache: WeightCache, files_of: Callable[[int], ModelFiles | None]) -> None:
        self._cache, self._files_of = cache, files_of

    def stock(self, model: int) -> Stock:
        files = self._files_of(model)
        return Stock.of(files is not None and files.is_on_disk(), self._cache.hashes())

    @contextlib.contextmanager
    def lend(self, model: int, name: str, sha256: str) -> Iterator[Extent]:
        with self._cache.lend(sha256) as file:
            if file:
                yield Extent((Span(str(file), 0, file.stat().st_size),))
            elif (files := self._files_of(model)) and (extent := files.find(name, sha256)):
                yield extent
            else:
                raise NotFound("this worker does not have that weight")
