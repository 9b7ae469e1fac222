"""Which files make up a GGUF model, and where each tensor lies in them."""

import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from gpud.checkpoint.gguf.header import GgufHeader, read_header
from gpud.checkpoint.gguf.types import BY_NUMBER
from gpud.checkpoint.shards import Tensor
from gpud.errors import BadCheckpoint
from gpud.formats.matrix import aligned
from gpud.formats.weight import Span

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
# A vision projector, an importance matrix or a head that drafts tokens is GGUF too, but no model.
_MODEL = re.compile(r"(?!.*mmproj)(?!.*imatrix\.gguf)(?!(.*/)?(mtp|dflash|dspark|eagle3)-[^/]*$).*\.gguf")


def file_names(folder: Path) -> list[str]:
    """Repositories often keep each split build in a folder of its own."""
    paths = (path for pattern in ("*", "*/*.gguf") for path in folder.glob(pattern))
    return [str(path.relative_to(folder)) for path in paths if path.is_file()]


def means_gguf(names: Collection[str], choice: str) -> bool:
    """Safetensors go first, unless a GGUF model is chosen."""
    return bool(choice or (builds(names) and not any(name.endswith(".safetensors") for name in names)))


def builds(names: Collection[str]) -> list[str]:
    """The first part of each GGUF model among some files."""
    return sorted({_part(name, 1) for name in names if _MODEL.fullmatch(name)})


def parts_of(first: str) -> list[str]:
    split = _PART.search(first)
    return [_part(first, n + 1) for n in range(max(int(split[2]), 1) if split else 1)]


def choose_build(names: Collection[str], choice: str) -> list[str]:
    """The parts of one model, in order. `choice` is a file, a word in its name, or nothing if there is one model."""
    models = builds(names)
    if choice in names:
        chosen = [_part(choice, 1)]
    else:
        word = re.compile(rf"(^|[-./]){re.escape(choice)}($|[-./])", re.IGNORECASE)
        chosen = [name for name in models if not choice or word.search(name)]
    if not chosen and not models:
        raise BadCheckpoint(f"there is no GGUF model for {choice!r} to choose")
    if len(chosen) != 1:
        raise BadCheckpoint(f"choose one GGUF model, as SOURCE:Q4_K_M or SOURCE:FILE, among: {', '.join(models)}")
    parts = parts_of(chosen[0])
    if absent := [part for part in parts if part not in names]:
        raise BadCheckpoint(f"part {absent[0]} is missing; finish the download")
    return parts


def _part(name: str, number: int) -> str:
    return _PART.sub(rf"-{number:05}-of-\2", name)


def header_of(folder: Path, file: str) -> GgufHeader:
    with (folder / file).open("rb") as stream:
        return read_header(stream, file)


def join_parts(parts: Mapping[str, tuple[GgufHeader, int]]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A model's metadata and tensors, from the header and the size of each of its files, in order."""
    tensors: dict[str, Tensor] = {}
    for number, (file, (header, size)) in enumerate(parts.items()):
        place = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if place != (number, len(parts)):
            raise BadCheckpoint(
                f"{file} has split.no {place[0]} and split.count {place[1]}, but its name makes it part {number + 1} "
                f"of {len(parts)}; parts must keep names like NAME-00001-of-00003.gguf"
            )
        own = tensor_table(header, file, size)
        if twice := own.keys() & tensors.keys():
            raise BadCheckpoint(f"tensor {min(twice)} is in {file} and in an earlier part; they are not of one model")
        tensors |= own
    metadata = next(iter(parts.values()))[0].metadata
    if (count := metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise BadCheckpoint(f"the parts have {len(tensors)} tensors, but split.tensors.count is {count}")
    return metadata, tensors


def tensor_table(header: GgufHeader, file: str, file_size: int) -> dict[str, Tensor]:
    """Under GGUF's own names for tensors and types."""
    broken = f"{file} has a broken GGUF header"
    alignment = header.metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
        raise BadCheckpoint(f"{broken}: general.alignment is no power of two")
    start, end, tensors = aligned(header.size, alignment), 0, {}
    for name, shape, number, offset in sorted(header.tensors, key=lambda tensor: tensor.offset):
        if number not in BY_NUMBER:
            raise BadCheckpoint(f"{file}: tensor {name} has the unknown type {number}")
        kind = BY_NUMBER[number]
        if not shape or 0 in shape or shape[-1] % kind.weights:
            raise BadCheckpoint(f"{broken}: tensor {name} cannot have shape {list(shape)} in {kind.name}")
        if name in tensors or offset < end or offset % alignment:
            raise BadCheckpoint(f"{broken}: tensor {name} is listed twice, overlaps another or is not aligned")
        size = kind.bytes_of(math.prod(shape))
        tensors[name], end = Tensor(Span(file, start + offset, size), kind.name, shape), offset + size
    if tensors and start + end > file_size:
        raise BadCheckpoint(f"{file} is truncated: it has {file_size} of {start + end} bytes; download it again")
    return tensors
