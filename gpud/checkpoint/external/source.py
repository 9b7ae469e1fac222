"""An outside engine's source: as for gpud's own, or a GGUF file, or either with `:CHOICE` to pick one GGUF model."""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from gpud.checkpoint.external.checkpoint import beside_weights, choose_gguf
from gpud.checkpoint.source import (
    HUB,
    Repository,
    default_name,
    download,
    parse_repository,
    parse_source,
    weights_file,
)
from gpud.errors import BadCheckpoint
from gpud.protocol.wire import Format

_HUB_FILE = re.compile(
    rf"({HUB})?(?P<id>\w[\w.-]*/\w[\w.-]*)(/(blob|resolve)/(?P<revision>\w[\w.-]*))?"
    r"/(?P<file>[^:?#]+\.gguf)([?#].*)?",
    re.ASCII,
)


class ExternalSource(NamedTuple):
    origin: Path | Repository
    choice: str

    def __str__(self) -> str:
        if isinstance(self.origin, Path) and self.choice and os.path.isfile(self.origin / self.choice):
            return str(self.origin / self.choice)
        return f"{self.origin}:{self.choice}" if self.choice else str(self.origin)

    @property
    def default_name(self) -> str:
        stem = re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", self.choice)
        return default_name(self.origin if stem == self.choice else Path(stem))


def parse_external_source(text: str) -> ExternalSource:
    origin = parse_source(text)
    if isinstance(origin, Path) and os.path.isfile(origin):
        return ExternalSource(origin.parent, origin.name)
    if isinstance(origin, Path) and not os.path.exists(origin.parent) and (match := _HUB_FILE.fullmatch(text.strip())):
        return ExternalSource(Repository(match["id"], match["revision"]), unquote(match["file"]))
    head, colon, choice = text.rpartition(":")
    missing = isinstance(origin, Path) and not os.path.exists(origin)
    if missing and "://" in text and not parse_repository(head):
        raise BadCheckpoint(
            "this URL is not that of a model on the Hugging Face hub; give one like https://huggingface.co/ORG/NAME, "
            "or download the model and name its folder"
        )
    if missing and colon and head:
        return ExternalSource(parse_source(head), choice)
    return ExternalSource(origin, "")


def parse_stored(text: str) -> tuple[Repository, str]:
    """What `str` made of a repository's source, whatever folders have appeared since."""
    name, _, choice = text.partition(":")
    repository = parse_repository(name)
    assert repository
    return repository, choice


def download_external(
    repository_id: str, folder: Path, choice: str, formats: Collection[Format], on_progress: Callable[[int, int], None]
) -> str:
    """Fill the commit's folder with one model's files. Returns the choice that picks them, whatever else is there."""

    def pick(names: Collection[str]) -> list[str]:
        return choose_gguf(names, choice, formats) or [*beside_weights(names), weights_file(names)]

    first = download(repository_id, folder, pick, on_progress)[0]
    return first if first.endswith(".gguf") else ""
