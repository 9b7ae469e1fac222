"""An outside engine's source: as for gpud's own, or a GGUF file, or either with `:CHOICE` to pick one GGUF model."""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from gpud.checkpoint.bundle import beside_weights, choose_gguf
from gpud.checkpoint.shards import INDEX, SINGLE, missing_weights, read_index
from gpud.checkpoint.source import (
    HUB,
    Repository,
    default_name,
    hub_errors,
    parse_repository,
    parse_source,
    progress_meter,
)
from gpud.errors import BadCheckpoint
from gpud.wire import Format

_HUB_FILE = re.compile(
    rf"({HUB})?(?P<id>\w[\w.-]*/\w[\w.-]*)(/(blob|resolve)/(?P<revision>\w[\w.-]*))?"
    r"/(?P<file>[^:?#]+\.gguf)([?#].*)?",
    re.ASCII,
)


class BundleSource(NamedTuple):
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


def parse_bundle_source(text: str) -> BundleSource:
    origin = parse_source(text)
    if isinstance(origin, Path) and os.path.isfile(origin):
        return BundleSource(origin.parent, origin.name)
    if isinstance(origin, Path) and not os.path.exists(origin.parent) and (match := _HUB_FILE.fullmatch(text.strip())):
        return BundleSource(Repository(match["id"], match["revision"]), unquote(match["file"]))
    head, colon, choice = text.rpartition(":")
    missing = isinstance(origin, Path) and not os.path.exists(origin)
    if missing and "://" in text and not parse_repository(head):
        raise BadCheckpoint(
            "this URL is not that of a model on the Hugging Face hub; give one like https://huggingface.co/ORG/NAME, "
            "or download the model and name its folder"
        )
    if missing and colon and head:
        return BundleSource(parse_source(head), choice)
    return BundleSource(origin, "")


def parse_stored(text: str) -> tuple[Repository, str]:
    """What `str` made of a repository's source, whatever folders have appeared since."""
    name, _, choice = text.partition(":")
    repository = parse_repository(name)
    assert repository
    return repository, choice


def commit_folder(repository: Repository, offline: bool = False) -> Path:
    """Where the files of the commit that the repository is at belong. Its name is that commit."""
    from huggingface_hub import snapshot_download

    with hub_errors(repository):
        only = ["config.json"]
        return Path(
            snapshot_download(
                repository.id, revision=repository.revision, allow_patterns=only, local_files_only=offline
            )
        )


def download_bundle(
    repository_id: str, folder: Path, choice: str, formats: Collection[Format], on_progress: Callable[[int, int], None]
) -> str:
    """Fill the commit's folder with one model's files. Returns the choice that picks them, whatever else is there.

    `on_progress` gets bytes done and bytes in all, and may raise to stop.
    """
    import huggingface_hub as hub

    pinned, done, total = Repository(repository_id, folder.name), 0, 0
    meter = progress_meter(lambda count: on_progress(min(done + count, total), total))

    def fetch(name: str) -> Path:
        return Path(hub.hf_hub_download(pinned.id, name, revision=pinned.revision, tqdm_class=meter))

    with hub_errors(pinned):
        tree = hub.list_repo_tree(pinned.id, revision=pinned.revision, recursive=True)
        sizes = {entry.path: entry.size for entry in tree if isinstance(entry, hub.RepoFile)}
        if not (names := (parts := choose_gguf(sizes, choice, formats))):
            if not sizes.keys() & {INDEX, SINGLE}:
                raise BadCheckpoint(missing_weights(list(sizes)))
            shards = set(read_index(fetch(INDEX)).values()) if INDEX in sizes else {SINGLE}
            names = [*beside_weights(sizes), *sorted(shards)]
        total = sum(sizes.get(name, 0) for name in names)
        for name in names:
            fetch(name)
            done += sizes[name]
    return parts[0] if parts else ""
