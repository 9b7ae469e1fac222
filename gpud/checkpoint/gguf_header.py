"""The settings at the head of a GGUF file.

The gguf package builds an array for each entry of the vocabulary, which would hold the controller up for seconds.
"""

import io
import struct
from pathlib import Path
from typing import IO, Any

from gpud.errors import BadCheckpoint

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_MOST_LAYERS = 4096
MAX_BYTES, MAX_SETTINGS, MAX_VALUES = 100_000_000, 2**16, 2**22


def read_settings(path: Path) -> dict[str, Any]:
    """Those of the file's architecture, without its name in front: `block_count`, `attention.head_count` and so on."""
    with path.open("rb") as file, io.BytesIO(file.read(MAX_BYTES)) as stream:
        if (magic := stream.read(4)) != b"GGUF":
            cause = "a Git LFS pointer; run `git lfs pull`" if magic == b"vers" else "not a GGUF file"
            raise BadCheckpoint(f"{path.name} is {cause}")
        try:
            version, _, count = _unpack(stream, "IQQ")
            if version not in (2, 3):
                raise BadCheckpoint(f"{path.name} has GGUF version {version}; gpud knows 2 and 3, little-endian")
            fields = _fields(stream, count)
        except (struct.error, KeyError, ValueError):
            raise BadCheckpoint(
                f"{path.name} has a broken, oversized or truncated GGUF header; download it again"
            ) from None
    prefix = f"{fields.get('general.architecture')}."
    return {key.removeprefix(prefix): value for key, value in fields.items() if key.startswith(prefix)}


def _unpack(stream: IO[bytes], codes: str) -> tuple[Any, ...]:
    return struct.unpack(f"<{codes}", stream.read(struct.calcsize(f"<{codes}")))


def _fields(stream: IO[bytes], count: int) -> dict[str, Any]:
    """Lists of strings, and long lists of numbers, are about the vocabulary and are passed over."""
    fields, room = {}, MAX_VALUES - _at_most(MAX_SETTINGS, count)
    for _ in range(count):
        key, (kind,) = _string(stream), _unpack(stream, "I")
        if kind != _ARRAY:
            fields[key] = _string(stream) if kind == _STRING else _unpack(stream, _NUMBERS[kind])[0]
            continue
        item, length = _unpack(stream, "IQ")
        room -= _at_most(room, length)
        if item == _STRING:
            for _ in range(length):
                _take(stream, int.from_bytes(_take(stream, 8), "little"))
        elif length <= _MOST_LAYERS:
            fields[key] = _unpack(stream, f"{length}{_NUMBERS[item]}")
        else:
            _take(stream, length * struct.calcsize("<" + _NUMBERS[item]))
    return fields


def _string(stream: IO[bytes]) -> str:
    return _take(stream, *_unpack(stream, "Q")).decode(errors="replace")


def _take(stream: IO[bytes], size: int) -> bytes:
    if size > MAX_BYTES or len(data := stream.read(size)) < size:
        raise ValueError
    return data


def _at_most(most: int, count: int) -> int:
    if count > most:
        raise ValueError
    return count
