"""The way from bytes in files to the bytes that a device holds."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from gpud.errors import BadCheckpoint
from gpud.formats.matrix import Matrix, lay_out


class Span(Struct, frozen=True, array_like=True, gc=False):
    """A range of bytes in a file."""

    file: str
    offset: int
    size: int

    def read_into(self, target: memoryview) -> None:
        """Fill `target`, which is `size` bytes long. `file` must be a full path."""
        descriptor = os.open(self.file, os.O_RDONLY)
        try:
            done = 0
            while done < self.size:
                count = os.preadv(descriptor, [target[done:]], self.offset + done)
                if not count:
                    raise self._cut_short(done)
                done += count
        finally:
            os.close(descriptor)

    def read(self) -> bytes:
        with open(self.file, "rb") as stream:
            stream.seek(self.offset)
            if len(data := stream.read(self.size)) < self.size:
                raise self._cut_short(len(data))
        return data

    def under(self, folder: Path) -> "Span":
        return Span(f"{folder}/{self.file}", self.offset, self.size)

    def pieces(self, size: int) -> Iterator["Span"]:
        return (Span(self.file, self.offset + done, min(size, self.size - done)) for done in range(0, self.size, size))

    def _cut_short(self, done: int) -> BadCheckpoint:
        return BadCheckpoint(f"{self.file} ends at byte {self.offset + done}, inside a tensor")


class Repack(Protocol):
    """Rearranges a file's bytes without loss, and always alike, since `verify` does it again and compares."""

    def write(self, spans: Sequence[Span], target: np.ndarray) -> None:
        """Fill uint8 `target` from the spans."""


class Source(NamedTuple):
    """Where a run of memory comes from: these spans one after another, or what `repack` makes of them."""

    spans: tuple[Span, ...] = ()
    repack: Repack | None = None


class StoredMatrix(NamedTuple):
    """A matrix in a checkpoint."""

    matrix: Matrix
    values: Source
    scales: Source = Source()


class _Part(NamedTuple):
    span_count: int
    size: int
    repack: Repack | None


class Weight(Struct, frozen=True):
    """What is loaded as one: an expert, a stack of matrices, or a vector."""

    spans: tuple[Span, ...]
    parts: tuple[_Part, ...] = ()
    """How the spans, taken in order, become memory. Empty if they are copied as they are."""

    @property
    def size(self) -> int:
        """In memory."""
        return sum(part.size for part in self.parts or self.spans)

    @property
    def is_repacked(self) -> bool:
        return bool(self.parts)

    def under(self, folder: Path) -> "Weight":
        return replace(self, spans=tuple(span.under(folder) for span in self.spans))

    def read(self, memory: np.ndarray | None = None) -> np.ndarray:
        """Its bytes as a device holds them, as uint8 in `memory` or in a new array."""
        memory = np.empty(self.size, np.uint8) if memory is None else memory
        first = done = 0
        for part in self.parts or [_Part(len(self.spans), self.size, None)]:
            spans, target = self.spans[first : first + part.span_count], memory[done : done + part.size]
            if part.repack:
                part.repack.write(spans, target)
            else:
                read_spans(spans, target)
            first, done = first + part.span_count, done + part.size
        return memory


def read_spans(spans: Sequence[Span], target: np.ndarray) -> None:
    done = 0
    for span in spans:
        span.read_into(target[done : done + span.size].data)
        done += span.size


def assemble(stored: Sequence[StoredMatrix], then: Sequence[tuple[int, Span]] = ()) -> Weight:
    """The matrices as `lay_out` places them, and `then` some spans, each at its offset."""
    placed, _ = lay_out(tuple(one.matrix for one in stored))
    runs = [(place.values, one.matrix.sizes[0], one.values) for place, one in zip(placed, stored, strict=True)]
    runs += [(place.scales, one.matrix.sizes[1], one.scales) for place, one in zip(placed, stored, strict=True)]
    runs += [(offset, span.size, Source((span,))) for offset, span in then]
    spans: list[Span] = []
    parts, end = [], 0
    for offset, size, source in runs:
        if offset > end:  # any bytes will do for padding
            spans.append(Span(spans[0].file, spans[0].offset, offset - end))
            parts.append(_Part(1, offset - end, None))
        if size:
            spans += source.spans
            parts.append(_Part(len(source.spans), size, source.repack))
        end = offset + size
    return Weight(tuple(spans), tuple(parts) if any(part.repack for part in parts) else ())
