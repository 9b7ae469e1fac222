"""A checkpoint for an outside engine. gpud reads only enough of it to claim memory, and moves its files whole."""

import hashlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from gpud.checkpoint.extent import Extent
from gpud.checkpoint.gguf import files as gguf_files
from gpud.checkpoint.inventory import Stamps, errors_in, stamp_of
from gpud.checkpoint.shards import read_tensors
from gpud.checkpoint.text_files import parse_object, read_file
from gpud.errors import BadCheckpoint
from gpud.formats.weight import Span
from gpud.protocol.wire import Format

PIECE_BYTES = 2**28
"""Files travel and are hashed in pieces, so that no call to the controller takes long."""
ASSUMED_CONTEXT = 4096
"""For a checkpoint that states none."""
_BESIDE_WEIGHTS = (".json", ".jinja", ".model", ".tiktoken", ".py", "merges.txt", "vocab.txt")


class ExternalCheckpoint(Struct, frozen=True):
    format: Format
    entry: str
    """What the engine is pointed at, inside the folder: a GGUF file or its first part, or else nothing."""
    weight_bytes: int
    kv_heads: int
    kv_token_bytes: int
    """At 16 bits, with every layer attending to the whole context."""
    max_context: int


def read_external(folder: Path, choice: str, formats: Collection[Format]) -> tuple[ExternalCheckpoint, Stamps]:
    """`choice` picks among several GGUF files, and `formats` are those that the engine takes."""
    with errors_in(folder):
        if not folder.is_dir():
            raise BadCheckpoint("there is no such file or folder")
        names = gguf_files.file_names(folder)
        if weights := choose_gguf(names, choice, formats):
            files, shape = weights, _gguf_shape(gguf_files.header_of(folder, weights[0]).metadata)
        else:
            weights = sorted({tensor.span.file for tensor in read_tensors(folder).values()})
            files, shape = [*weights, *beside_weights(names)], _config_shape(read_file(folder / "config.json"))
        stamps = {name: stamp_of(folder / name) for name in files}
    size = sum(stamps[name][0] for name in weights)
    if files is weights:
        return ExternalCheckpoint("gguf", weights[0], size, *shape), stamps
    return ExternalCheckpoint("safetensors", "", size, *shape), stamps


def choose_gguf(names: Collection[str], choice: str, formats: Collection[Format]) -> list[str]:
    """The parts of one GGUF model, in order. None of them means that the engine is to have the safetensors."""
    if not choice and "safetensors" in formats and any(name.endswith(".safetensors") for name in names):
        return []
    models = gguf_files.builds(names)
    if "gguf" not in formats:
        found = "GGUF" if models or choice else "no safetensors"
        raise BadCheckpoint(f"this backend takes only safetensors, and the source has {found} weights")
    if not models and choice not in names:
        raise BadCheckpoint(f"this backend takes {' or '.join(sorted(formats))}, and the source has no such weights")
    return gguf_files.choose_build(names, choice)


def beside_weights(names: Collection[str]) -> list[str]:
    """The config, tokenizer and template that go with safetensors. Code is only copied; gpud runs none."""
    return sorted(name for name in names if "/" not in name and name.endswith(_BESIDE_WEIGHTS))


def fingerprint(stamps: Stamps) -> str:
    return hashlib.sha256(msgspec.json.encode(stamps, order="sorted")).hexdigest()[:32]


def pieces(stamps: Stamps) -> Iterator[tuple[str, str, Extent]]:
    """Each one's name on the wire, its file, and its bytes."""
    for number, (file, (size, _)) in enumerate(sorted(stamps.items())):
        for n, span in enumerate(Span(file, 0, size).pieces(PIECE_BYTES)):
            yield f"file.{number}.{n}", file, Extent((span,))


def _number(fields: Mapping[str, Any], *keys: str) -> int:
    """The first of them that is a positive number, or the largest where each layer has its own. Else 0."""
    values = (fields.get(key) for key in keys)
    lists = (value if isinstance(value, list | tuple) else [value] for value in values)
    return next(filter(None, (max((n for n in each if type(n) is int and n > 0), default=0) for each in lists)), 0)


def _shape(layers: int, kv_heads: int, head_values: int, context: int) -> tuple[int, int, int]:
    """A model without attention has no cache to speak of."""
    return (
        min(kv_heads or 1, 2**20),
        min(max(2 * layers * kv_heads * head_values, 1), 2**40),
        min(context or ASSUMED_CONTEXT, 2**30),
    )


def _gguf_shape(metadata: Mapping[str, Any]) -> tuple[int, int, int]:
    prefix = f"{metadata.get('general.architecture')}."
    fields = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    width = _number(fields, "embedding_length") // (_number(fields, "attention.head_count") or 1)
    return _shape(
        _number(fields, "block_count"),
        _number(fields, "attention.head_count_kv", "attention.head_count"),
        sum(_number(fields, f"attention.{kind}_length") or width for kind in ("key", "value")),
        _number(fields, "context_length"),
    )


def _config_shape(text: str) -> tuple[int, int, int]:
    config = parse_object("config.json", text)
    if isinstance(config.get("text_config"), dict):  # of a model that also sees or hears
        config |= config["text_config"]
    layers, heads = _number(config, "num_hidden_layers", "n_layer"), _number(config, "num_attention_heads", "n_head")
    context = _number(config, "max_position_embeddings", "n_positions")
    if rank := _number(config, "kv_lora_rank"):
        return _shape(layers, 1, rank + _number(config, "qk_rope_head_dim"), context)
    width = _number(config, "head_dim") or _number(config, "hidden_size", "n_embd") // (heads or 1)
    return _shape(layers, _number(config, "num_key_value_heads") or heads, 2 * width, context)
