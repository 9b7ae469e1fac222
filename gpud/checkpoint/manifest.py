"""All that gpud knows of a checkpoint short of its weights. A worker needs nothing else to fetch and serve it."""

import hashlib
import math
import os
from pathlib import Path

import msgspec
from msgspec import Struct

from gpud.checkpoint.architecture import Architecture
from gpud.checkpoint.finder import find_layout
from gpud.checkpoint.layout import Layout, Weight
from gpud.checkpoint.shards import Span, missing_weights, read_tensors
from gpud.checkpoint.spec import ModelSpec, parse_spec
from gpud.checkpoint.text_files import read_file
from gpud.errors import BadCheckpoint, NotFound

TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
)
_SAMPLES, _SAMPLE_BYTES = 16, 4096

Stamps = dict[str, tuple[int, int]]
"""Shard -> (size, modification time in nanoseconds)."""


class Manifest(Struct, frozen=True):
    spec: ModelSpec
    layout: Layout
    texts: dict[str, str]
    """The tokenizer, the chat template and the generation defaults."""
    fingerprint: str
    """Covers the config, the layout and samples of each shard, so that a fine-tune differs from its base."""
    stamps: Stamps

    @property
    def dtype(self) -> str:
        """Of the experts' weights: BF16, F16, F32, FP8 or MXFP4."""
        return self.spec.expert.dtype

    @property
    def expert_bytes(self) -> int:
        return self.layout.experts[0].size

    @property
    def dense_bytes(self) -> int:
        """In memory, where vectors and scales are float32, and latent attention's `kv_up` is never quantised."""
        total = 0
        for name, weight in self.layout.dense.items():
            count = math.prod(weight.shape)
            widened = 4 * count if is_float32(name, weight) else 2 * count if name.endswith("kv_up") else 0
            total += max(weight.size, widened)
        return total

    @property
    def backends(self) -> list[str]:
        """Those of gpud's own that can serve it."""
        return ["builtin", "experts"] if self.spec.architecture else ["experts"]

    def check_decoder(self) -> Architecture:
        """Raises BadCheckpoint unless the `builtin` backend can serve it."""
        return self.spec.check_decoder()

    def weight(self, name: str) -> Weight:
        """A dense weight by its name, or `expert.NUMBER`."""
        kind, _, number = name.partition(".")
        try:
            return self.layout.experts[int(number)] if kind == "expert" else self.layout.dense[name]
        except (ValueError, LookupError):
            raise NotFound(f"the checkpoint has no weight named {name!r}") from None


def is_float32(name: str, weight: Weight) -> bool:
    """Whether a dense weight becomes float32 in memory."""
    return name.endswith("_scales") or (len(weight.shape) == 1 and weight.dtype != "U8")


def read_manifest(folder: Path) -> Manifest:
    try:
        return _read(folder)
    except PermissionError as error:
        raise BadCheckpoint(
            f"the user that gpud runs as may not read {error.filename}; "
            "give it access, also to each folder above, or move the checkpoint to a place such as /srv/models"
        ) from None
    except (BadCheckpoint, OSError) as error:
        raise BadCheckpoint(f"{folder}: {error}") from None


def changed_shard(folder: Path, stamps: Stamps) -> str | None:
    """The first shard that is gone, or was written since `stamps` were taken."""
    for file, stamp in stamps.items():
        try:
            if _stamp(folder / file) != stamp:
                return file
        except OSError:
            return file
    return None


def missing_config(names: list[str]) -> str:
    if {"snapshots", "blobs"} <= set(names):
        return "this is a whole entry of a Hugging Face cache; name the model's id, or a folder in snapshots/"
    gguf = [name for name in names if name.endswith(".gguf")]
    return missing_weights(gguf) if gguf else "config.json is missing"


def _read(folder: Path) -> Manifest:
    if not folder.is_dir():
        raise BadCheckpoint("this is not a folder" if folder.exists() else "there is no such folder")
    if not (folder / "config.json").is_file():
        raise BadCheckpoint(missing_config(os.listdir(folder)))
    config = read_file(folder / "config.json")
    texts = {name: read_file(folder / name) for name in TEXT_FILES if (folder / name).is_file()}
    spec = parse_spec(config, texts.get("generation_config.json"))
    tensors = read_tensors(folder)
    spec, layout = find_layout(spec, tensors)
    stamps = {file: _stamp(folder / file) for file in sorted({tensor.span.file for tensor in tensors.values()})}

    digest = hashlib.sha256(config.encode() + msgspec.msgpack.encode(layout))
    for file, (size, _) in stamps.items():
        length = min(size, _SAMPLE_BYTES)
        for n in range(1, _SAMPLES + 1):
            digest.update(Span(file, (size - length) * n // _SAMPLES, length).under(folder).read())
    return Manifest(spec, layout, texts, digest.hexdigest()[:32], stamps)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
