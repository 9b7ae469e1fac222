"""The settings at the head of a GGUF file.

The gguf package builds an array for each entry of the vocabulary, which would hold the controller up for seconds.
"""

import struct
from pathlib import Path
from typing import IO, Any

from gpud.errors import BadCheckpoint

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LONGEST = 2**24


def read_settings(path: Path) -> dict[str, Any]:
    """Those of the file's architecture, without its name in front: `block_count`, `attention.head_count` and so on."""
    with path.open("rb") as stream:
        if (magic := stream.read(4)) != b"GGUF":
            cause = "a Git LFS pointer; run `git lfs pull`" if magic == b"vers" else "not a GGUF file"
            raise BadCheckpoint(f"{path.name} is {cause}")
        try:
            version, _, count = _unpack(stream, "IQQ")
            if version not in (2, 3):
                raise BadCheckpoint(f"{path.name} has GGUF version {version}; gpud knows 2 and 3, little-endian")
            fields = {_value(stream, _STRING): _value(stream, *_unpack(stream, "I")) for _ in range(count)}
        except (struct.error, KeyError, ValueError, RecursionError):
            raise BadCheckpoint(f"{path.name} has a broken or truncated GGUF header; download it again") from None
    prefix = f"{fields.get('general.architecture')}."
    return {key.removeprefix(prefix): value for key, value in fields.items() if key.startswith(prefix)}


def _unpack(stream: IO[bytes], codes: str) -> tuple[Any, ...]:
    return struct.unpack(f"<{codes}", stream.read(struct.calcsize(f"<{codes}")))


def _value(stream: IO[bytes], kind: int) -> Any:
    if kind not in (_STRING, _ARRAY):
        return _unpack(stream, _NUMBERS[kind])[0]
    *item, length = _unpack(stream, "Q" if kind == _STRING else "IQ")
    if length > _LONGEST:
        raise ValueError
    if kind == _STRING:
        return stream.read(length).decode(errors="replace")
    if item[0] in _NUMBERS:
        return _unpack(stream, f"{length}{_NUMBERS[item[0]]}")
    return [_value(stream, item[0]) for _ in range(length)]
