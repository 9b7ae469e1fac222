"""The head of a GGUF file: its metadata, and its table of tensors.

The gguf package builds an array for each entry of the vocabulary, which would hold the controller up for many seconds.
"""

import struct
from typing import IO, Any, NamedTuple

from gpud.errors import BadCheckpoint

MAX_BYTES = 100_000_000
MAX_KEYS = MAX_TENSORS = 2**16
MAX_VALUES = 2**22
"""In all lists together."""
MAX_DIMENSIONS = 4

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _LIST = 8, 9
_LEAST_READ = 2**16


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]
    """Outermost first, as in NumPy. The file has them the other way round."""
    type: int
    offset: int
    """From the start of the data."""


class GgufHeader(NamedTuple):
    metadata: dict[str, Any]
    tensors: list[TensorInfo]
    size: int
    """The data starts at the next multiple of the file's alignment."""


class _Broken(Exception):
    pass


def read_header(stream: IO[bytes], name: str) -> GgufHeader:
    """From the start of `stream`, in a few large reads. It reads at most half as much again as the header."""
    if (magic := stream.read(4)) != b"GGUF":
        cause = "a Git LFS pointer; run `git lfs pull`" if magic == b"vers" else "not a GGUF file"
        raise BadCheckpoint(f"{name} is {cause}")
    try:
        return _Parser(stream, magic).header()
    except _Broken as error:
        raise BadCheckpoint(f"{name} has a broken GGUF header: {error}") from None


class _Parser:
    def __init__(self, stream: IO[bytes], read_so_far: bytes) -> None:
        self._stream, self._data, self._position = stream, bytearray(read_so_far), len(read_so_far)
        self._values = 0

    def header(self) -> GgufHeader:
        version, tensor_count, key_count = self._numbers("IQQ")
        if version not in (2, 3):
            raise _Broken(f"its version is {version}, and gpud knows 2 and 3, little-endian")
        _check_limit(key_count, MAX_KEYS, "keys")
        _check_limit(tensor_count, MAX_TENSORS, "tensors")
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            (key,) = self._strings(1)
            if key in metadata:
                raise _Broken(f"it has the key {key[:100]!r} twice")
            metadata[key] = self._value()
        return GgufHeader(metadata, [self._tensor() for _ in range(tensor_count)], self._position)

    def _value(self) -> Any:
        (kind,) = self._numbers("I")
        if kind != _LIST:
            return self._items(kind, 1)[0]
        kind, count = self._numbers("IQ")
        self._values += count
        _check_limit(self._values, MAX_VALUES, "values in lists")
        return self._items(kind, count)

    def _items(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self._strings(count)
        if kind not in _NUMBERS:
            raise _Broken("it has a list of lists" if kind == _LIST else f"it has a value of the unknown type {kind}")
        return list(self._numbers(f"{count}{_NUMBERS[kind]}"))

    def _tensor(self) -> TensorInfo:
        (name,), (dimensions,) = self._strings(1), self._numbers("I")
        _check_limit(dimensions, MAX_DIMENSIONS, "dimensions in a tensor")
        *shape, kind, offset = self._numbers(f"{dimensions}QIQ")
        return TensorInfo(name, tuple(reversed(shape)), kind, offset)

    def _numbers(self, codes: str) -> tuple[Any, ...]:
        start = self._position
        self._position += struct.calcsize(f"<{codes}")
        self._read_up_to(self._position)
        return struct.unpack_from(f"<{codes}", self._data, start)

    def _strings(self, count: int) -> list[str]:
        """A vocabulary has hundreds of thousands, so this loop calls as little as it can."""
        data, end, strings, length_at = self._data, self._position, [], struct.Struct("<Q").unpack_from
        for _ in range(count):
            start = end + 8
            if start > len(data):
                self._read_up_to(start)
            end = start + length_at(data, end)[0]
            if end > len(data):
                self._read_up_to(end)
            strings.append(data[start:end].decode(errors="replace"))
        self._position = end
        return strings

    def _read_up_to(self, end: int) -> None:
        _check_limit(end, MAX_BYTES, "bytes")
        while (have := len(self._data)) < end:
            more = self._stream.read(min(max(end - have, have // 2, _LEAST_READ), MAX_BYTES - have))
            if not more:
                raise _Broken(f"the file is truncated at byte {have}; download it again")
            self._data += more


def _check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise _Broken(f"it has over {limit:,} {what}")
