"""What a checkpoint's files say, short of their weights.

These are facts about the files, with none of gpud's reading of them, so they mean the same to every release. They are
what is stored of a deployed model and what workers are sent. Each process derives its `Manifest` from them.
"""

import contextlib
import hashlib
import json
import os
import zlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from gpud.checkpoint.gguf import files as gguf_files
from gpud.checkpoint.quantisation import MODELOPT_FILE
from gpud.checkpoint.readers.gptq import check_input_order
from gpud.checkpoint.shards import Tensor, read_tensors
from gpud.checkpoint.spec import parse_spec
from gpud.checkpoint.text_files import is_tiktoken, read_file
from gpud.errors import BadCheckpoint, NoSuchFolder
from gpud.formats.weight import Span
from gpud.protocol.wire import Format

TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    MODELOPT_FILE,
)
GGUF_TOKENIZER = "gguf tokenizer"
_SAMPLES, _SAMPLE_BYTES = 16, 4096

Stamps = dict[str, tuple[int, int]]
"""File -> (size, modification time in nanoseconds)."""


class CheckpointUnavailable(BadCheckpoint):
    """For a cause that may pass, such as the network, a disk or a permission."""


class TensorEntry(Struct, frozen=True, gc=False):
    """A line of the tensor table, in the words of the file's own header."""

    file: str
    offset: int
    size: int
    dtype: str
    shape: tuple[int, ...]


class Inventory(Struct, frozen=True, kw_only=True):
    """A checkpoint's config, tensor table and text files, as they were when it was read."""

    fingerprint: str
    """Names the checkpoint between processes. A deployed model keeps the one that it was given."""
    format: Format = "safetensors"
    config: str
    """config.json, or as JSON the metadata of a GGUF model, short of its vocabulary."""
    tensors: dict[str, TensorEntry]
    texts: dict[str, str]
    """The tokenizer, the chat template and the generation defaults, by file name. GGUF's vocabulary is JSON."""
    stamps: Stamps
    """Of the shards."""

    def pack(self) -> bytes:
        return zlib.compress(msgspec.json.encode(self), 1)

    @staticmethod
    def unpack(data: bytes) -> "Inventory":
        try:
            return msgspec.json.decode(zlib.decompress(data), type=Inventory)
        except (zlib.error, msgspec.DecodeError) as error:
            raise BadCheckpoint(f"the stored record of the checkpoint is damaged: {error}") from None


def read_inventory(folder: Path, choice: str = "") -> Inventory:
    """`choice` picks among the folder's GGUF models."""
    with errors_in(folder):
        if not folder.is_dir():
            raise BadCheckpoint("this is not a folder") if folder.exists() else NoSuchFolder("there is no such folder")
        names = gguf_files.file_names(folder)
        if gguf_files.means_gguf(names, choice):
            return _read_gguf(folder, gguf_files.choose_build(names, choice))
        if not (folder / "config.json").is_file():
            raise BadCheckpoint(missing_config(os.listdir(folder)))
        config = read_file(folder / "config.json")
        parse_spec(config)  # that a model is not supported matters more than any fault of its shards
        tensors = read_tensors(folder)
        check_input_order(folder, tensors)
        texts = {name: read_file(folder / name) for name in text_files_among(names)}
        return _take_inventory(folder, "safetensors", config, tensors, texts)


def text_files_among(names: Collection[str]) -> list[str]:
    vocabularies = [] if "tokenizer.json" in names else sorted(filter(is_tiktoken, names))
    return [name for name in (*TEXT_FILES, *vocabularies) if name in names]


def _read_gguf(folder: Path, parts: list[str]) -> Inventory:
    headers = {part: (gguf_files.header_of(folder, part), (folder / part).stat().st_size) for part in parts}
    metadata, tensors = gguf_files.join_parts(headers)
    config, texts = split_gguf_metadata(metadata)
    return _take_inventory(folder, "gguf", config, tensors, texts)


def split_gguf_metadata(metadata: Mapping[str, Any]) -> tuple[str, dict[str, str]]:
    """An inventory's `config` and `texts`. The vocabulary is large, and most processes never parse it."""
    vocabulary = {key: value for key, value in metadata.items() if key.startswith("tokenizer.") and type(value) is list}
    rest = {key: value for key, value in metadata.items() if key not in vocabulary}
    return msgspec.json.encode(rest).decode(), {GGUF_TOKENIZER: msgspec.json.encode(vocabulary).decode()}


def _take_inventory(
    folder: Path, format: Format, config: str, tensors: Mapping[str, Tensor], texts: dict[str, str]
) -> Inventory:
    entries = entries_of(tensors)
    stamps = {file: stamp_of(folder / file) for file in sorted({entry.file for entry in entries.values()})}
    fingerprint = take_fingerprint(folder, config, entries, stamps)
    return Inventory(fingerprint=fingerprint, format=format, config=config, tensors=entries, texts=texts, stamps=stamps)


def entries_of(tensors: Mapping[str, Tensor]) -> dict[str, TensorEntry]:
    return {name: TensorEntry(t.span.file, t.span.offset, t.span.size, t.dtype, t.shape) for name, t in tensors.items()}


def take_fingerprint(folder: Path, config: str, tensors: Mapping[str, TensorEntry], stamps: Stamps) -> str:
    """Covers the config, the tensor table and samples of each shard, so that a fine-tune differs from its base."""
    table = sorted((name, t.file, t.offset, t.size, t.dtype, t.shape) for name, t in tensors.items())
    digest = hashlib.sha256(json.dumps([config, table]).encode())
    for sample in shard_samples(folder, stamps):
        digest.update(sample)
    return digest.hexdigest()[:32]


def shard_samples(folder: Path, stamps: Stamps) -> Iterator[bytes]:
    for file, (size, _) in sorted(stamps.items()):
        length = min(size, _SAMPLE_BYTES)
        for n in range(1, _SAMPLES + 1):
            yield Span(file, (size - length) * n // _SAMPLES, length).under(folder).read()


def stamp_of(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def changed_shard(folder: Path, stamps: Stamps) -> str | None:
    """The first shard that is gone, or was written since `stamps` were taken."""
    for file, stamp in stamps.items():
        try:
            if stamp_of(folder / file) != stamp:
                return file
        except OSError:
            return file
    return None


def has_sizes(folder: Path, stamps: Stamps) -> bool:
    """Whether the files are there with those sizes, as a copy's would be."""
    try:
        return all((folder / file).stat().st_size == size for file, (size, _) in stamps.items())
    except OSError:
        return False


def missing_config(names: list[str]) -> str:
    if {"snapshots", "blobs"} <= set(names):
        return "this is a whole entry of a Hugging Face cache; name the model's id, or a folder in snapshots/"
    return "config.json is missing"


@contextlib.contextmanager
def errors_in(folder: Path) -> Iterator[None]:
    """Whatever is wrong with a checkpoint becomes a BadCheckpoint that says where it is."""
    try:
        yield
    except PermissionError as error:
        raise CheckpointUnavailable(
            f"the user that gpud runs as may not read {error.filename}; "
            "give it access, also to each folder above, or move the checkpoint to a place such as /srv/models"
        ) from None
    except OSError as error:
        raise CheckpointUnavailable(f"{folder}: {error}") from None
    except NoSuchFolder as error:
        raise NoSuchFolder(f"{folder}: {error}") from None
    except BadCheckpoint as error:
        raise BadCheckpoint(f"{folder}: {error}") from None
