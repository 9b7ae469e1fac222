"""Where each tensor lies in a folder's safetensors files.

The safetensors library does not reveal byte offsets, and gpud reads single experts out of fused tensors by them.
"""

import math
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import IO, Annotated

import msgspec
from msgspec import Meta, Struct

from gpud.checkpoint.text_files import parse_object, read_file
from gpud.errors import BadCheckpoint
from gpud.formats.format import STORED
from gpud.formats.weight import Span

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
Natural = Annotated[int, Meta(ge=0, lt=2**62)]
MAX_DIMENSIONS = 32


class Tensor(Struct, frozen=True, array_like=True, gc=False):
    """A checkpoint may have 100,000 and more, which the garbage collector would walk again and again."""

    span: Span
    dtype: str
    shape: tuple[int, ...]


class _Entry(Struct, gc=False):
    dtype: str
    shape: Annotated[tuple[Natural, ...], Meta(max_length=MAX_DIMENSIONS)]
    data_offsets: tuple[Natural, Natural]


class _Index(Struct):
    weight_map: dict[str, str]


_decode_entry = msgspec.json.Decoder(_Entry).decode


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """The index names the shards, since a folder may hold a second copy of the weights."""
    if not (folder / INDEX).exists():
        if not (folder / SINGLE).exists():
            raise BadCheckpoint(missing_weights([path.name for path in folder.iterdir()]))
        return _read_header(folder, SINGLE)
    files = read_index(folder / INDEX)
    return join_shards(files, {file: _read_header(folder, file) for file in sorted(set(files.values()))})


def join_shards(files: Mapping[str, str], headers: Mapping[str, dict[str, Tensor]]) -> dict[str, Tensor]:
    """From the index, and the tensors in each shard."""
    for name, file in files.items():
        if name not in headers[file]:
            raise BadCheckpoint(f"{INDEX} puts {name} in {file}, which does not hold it")
    # Other engines load all of each shard, so a tensor that the index leaves out counts too.
    unlisted = {name: tensor for header in headers.values() for name, tensor in header.items() if name not in files}
    return {name: headers[file][name] for name, file in files.items()} | unlisted


def read_index(path: Path) -> dict[str, str]:
    """Tensor name -> file."""
    files: dict[str, str] = parse_object(INDEX, read_file(path), _Index).weight_map
    for file in set(files.values()):
        # Judged by name: a Hugging Face cache is made of symbolic links that leave the folder.
        if file.startswith("/") or ".." in PurePosixPath(file).parts or "\0" in file:
            raise BadCheckpoint(f"{INDEX} names {file!r}, which is outside the checkpoint's folder")
    return files


def missing_weights(names: list[str]) -> str:
    for suffix, cause in (
        (".safetensors", f"there are safetensors files, but no {SINGLE} and no {INDEX} that names them"),
        (".bin", "the weights are pickled .bin files; convert them to safetensors, or use the `vllm` backend"),
    ):
        if any(name.endswith(suffix) for name in names):
            return cause
    return f"there are no weights: neither {SINGLE} nor {INDEX}"


def _read_header(folder: Path, file: str) -> dict[str, Tensor]:
    path = folder / file
    if not path.is_file():
        raise BadCheckpoint(f"shard {file} is missing; finish the download")
    with path.open("rb") as stream:
        return read_header(stream, file, path.stat().st_size)


def read_header(stream: IO[bytes], file: str, size: int) -> dict[str, Tensor]:
    """From the start of a shard of `size` bytes."""
    prefix = stream.read(8)
    if prefix == b"version ":
        raise BadCheckpoint(f"{file} is a Git LFS pointer, not the weights; run `git lfs pull`")
    length = int.from_bytes(prefix, "little")
    if length > MAX_HEADER_BYTES:
        raise BadCheckpoint(f"{file} is not a safetensors file")
    if 8 + length > size:
        raise BadCheckpoint(f"{file} is truncated inside its header; download it again")
    header = stream.read(length)
    try:
        raw = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        entries = [(name, _decode_entry(text)) for name, text in raw.items() if name != "__metadata__"]
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadCheckpoint(f"{file} has a broken safetensors header: {error}") from None

    tensors, position = {}, 0
    for name, entry in sorted(entries, key=lambda item: item[1].data_offsets):
        start, end = entry.data_offsets
        dtype = STORED.get(entry.dtype)
        if (
            start < position
            or end < start
            or (dtype is not None and end - start != math.prod(entry.shape) * dtype.itemsize)
        ):
            raise BadCheckpoint(f"{file} has a broken safetensors header: the byte range of {name} is wrong")
        tensors[name] = Tensor(Span(file, 8 + length + start, end - start), entry.dtype, entry.shape)
        position = end
    if (needed := 8 + length + position) > size:
        raise BadCheckpoint(f"{file} is truncated: it has {size} of {needed} bytes; download it again")
    return tensors
