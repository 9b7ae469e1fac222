"""A checkpoint's config, index and tokenizer files, which people edit by hand."""

import json
from pathlib import Path
from typing import Any

import msgspec

from gpud.errors import BadCheckpoint, Invalid
from gpud.files import read_text


def is_tiktoken(name: str) -> bool:
    """Whether a file of this name, in a checkpoint's own folder, is a vocabulary for tiktoken."""
    return name == "tiktoken.model" or (name.endswith(".tiktoken") and "/" not in name)


def read_file(path: Path) -> str:
    if not path.is_file():
        raise BadCheckpoint(f"{path.name} is missing")
    try:
        text = read_text(path)
    except Invalid as error:
        raise BadCheckpoint(f"{path.name}: {error}") from None
    if text.startswith("version https://git-lfs"):
        raise BadCheckpoint(f"{path.name} is a Git LFS pointer; run `git lfs pull`")
    return text


def parse_object(name: str, text: str | bytes, kind: Any = dict[str, Any]) -> Any:
    """transformers writes Infinity and NaN, which only the standard library reads. They become None."""
    try:
        return msgspec.json.decode(msgspec.json.encode(json.loads(text)), type=kind)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise BadCheckpoint(f"{name}: {error}") from None
