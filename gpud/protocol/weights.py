"""How a worker finds the others that have the weights which it needs."""

from collections.abc import Iterable

from msgspec import Struct

STOCK_PATH, WEIGHTS_PATH = "/api/v1/stock", "/api/v1/peer-weights"
_MARK_LENGTH = 12


class WeightSource(Struct, frozen=True, kw_only=True):
    """A worker that may be asked for a model's weights."""

    id: int
    name: str
    address: str
    token: str
    """Valid only from the worker that was given this."""
    with_controller: bool = False
    """It shares the controller's disk and link."""


class Stock(Struct, frozen=True, kw_only=True):
    """What a worker can give of one model."""

    has_files: bool = False
    """The checkpoint itself is on its disk."""
    cached: frozenset[str] = frozenset()
    """The beginning of each cached weight's hash. It takes the whole hash to get the bytes."""

    @classmethod
    def of(cls, has_files: bool, cached: Iterable[str]) -> "Stock":
        return cls(has_files=has_files, cached=frozenset(sha256[:_MARK_LENGTH] for sha256 in cached))

    def has(self, sha256: str) -> bool:
        return self.has_files or sha256[:_MARK_LENGTH] in self.cached
