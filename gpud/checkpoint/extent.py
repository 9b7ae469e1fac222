"""The bytes that a weight takes in its files. They are hashed, sent and cached, whatever a load makes of them."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from gpud.errors import BadCheckpoint
from gpud.formats.weight import Span

_CHUNK_BYTES = 2**20


class WrongBytes(BadCheckpoint):
    """They do not have the hash that was recorded for them."""


class Extent(NamedTuple):
    """Ranges of bytes in files, one after another."""

    spans: tuple[Span, ...]

    @property
    def key(self) -> str:
        """Names it within its checkpoint by the ranges alone, since another release may name the weight otherwise."""
        ranges = "".join(f"{span.file}\0{span.offset}\0{span.size}\0" for span in self.spans)
        return hashlib.sha256(ranges.encode()).hexdigest()[:32]

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans)

    @property
    def files(self) -> list[str]:
        return sorted({span.file for span in self.spans})

    def under(self, folder: Path) -> "Extent":
        return Extent(tuple(span.under(folder) for span in self.spans))

    def copied_to(self, file: Path) -> "Extent":
        """The same spans in a file that holds nothing else."""
        offsets = itertools.accumulate((span.size for span in self.spans), initial=0)
        return Extent(tuple(Span(str(file), at, span.size) for span, at in zip(self.spans, offsets, strict=False)))

    def chunks(self) -> Iterator[bytes]:
        return (piece.read() for span in self.spans for piece in span.pieces(_CHUNK_BYTES))

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for chunk in self.chunks():
            digest.update(chunk)
        return digest.hexdigest()


def copy_checked(name: str, chunks: Iterable[bytes], sha256: str, into: BinaryIO) -> None:
    """Write a weight that came from another daemon."""
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
        into.write(chunk)
    if digest.hexdigest() != sha256:
        raise WrongBytes(f"the bytes of {name} do not have the hash recorded at the deploy")
