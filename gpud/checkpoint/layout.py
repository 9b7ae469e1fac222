"""Where a model's weights lie in its files."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from gpud.checkpoint.block import Block
from gpud.checkpoint.shards import Span
from gpud.errors import BadCheckpoint


class Weight(Struct, frozen=True, array_like=True):
    """An array whose bytes are these spans, one after another."""

    spans: tuple[Span, ...]
    dtype: str
    shape: tuple[int, ...]
    turned: tuple[tuple[int, int], ...] = ()
    """The stored (rows, columns) of the first spans, where those are transposed as they are read."""

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans)

    def under(self, folder: Path) -> "Weight":
        return replace(self, spans=tuple(span.under(folder) for span in self.spans))

    def read(self, memory: np.ndarray | None = None) -> np.ndarray:
        """The array's bytes, as uint8 in `memory` or in a new array."""
        memory, done = np.empty(self.size, np.uint8) if memory is None else memory, 0
        for n, span in enumerate(self.spans):
            target = memory[done : done + span.size]
            if n < len(self.turned):
                _transpose(span, *self.turned[n], target)
            else:
                span.read_into(target.data)
            done += span.size
        return memory

    def chunks(self) -> Iterator[bytes]:
        if self.turned:
            memory = self.read()
            return (memory[done : done + 2**20].tobytes() for done in range(0, self.size, 2**20))
        return (piece.read() for span in self.spans for piece in span.pieces(2**20))

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for chunk in self.chunks():
            digest.update(chunk)
        return digest.hexdigest()


class Layout(Struct, frozen=True):
    name: str
    experts: list[Weight]
    """By expert number: the bytes of a `Block`."""
    dense: dict[str, Weight]
    """What else the decoder needs, under its names: `embedding`, `3.qkv`, `3.qkv_scales` and so on."""
    blocks: dict[str, Block]
    """Those of `dense` that are feed-forward blocks."""


def copy_checked(name: str, chunks: Iterable[bytes], sha256: str, into: BinaryIO) -> str:
    """Write a weight that came from the controller. Returns its hash."""
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
        into.write(chunk)
    if digest.hexdigest() != sha256:
        raise BadCheckpoint(f"the bytes of {name} that came from the controller do not match their hash")
    return sha256


def _transpose(span: Span, rows: int, columns: int, target: np.ndarray) -> None:
    """A few rows at a time, which stay in cache while their columns are picked out."""
    element, band = np.dtype(f"u{span.size // (rows * columns)}"), 64
    turned = target.view(element).reshape(columns, rows)
    for n, piece in enumerate(span.pieces(band * columns * element.itemsize)):
        turned[:, n * band : (n + 1) * band] = np.frombuffer(piece.read(), element).reshape(-1, columns).T
