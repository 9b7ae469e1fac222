"""Learns what a repository on the Hugging Face hub holds from its config and headers, without fetching a weight."""

import contextlib
import io
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, TypeVar

from gpud.checkpoint import shards, source
from gpud.checkpoint.gguf import files as gguf_files
from gpud.checkpoint.gguf.header import read_header
from gpud.checkpoint.inventory import (
    CheckpointUnavailable,
    Inventory,
    entries_of,
    missing_config,
    split_gguf_metadata,
)
from gpud.checkpoint.manifest import Manifest, derive_manifest, read_manifest
from gpud.checkpoint.quantisation import MODELOPT_FILE
from gpud.checkpoint.source import Repository
from gpud.checkpoint.spec import parse_spec
from gpud.checkpoint.text_files import read_file
from gpud.errors import BadCheckpoint

T = TypeVar("T")
FILES_AT_ONCE = 8
_SETTINGS = ("generation_config.json", MODELOPT_FILE)
"""The text files that decide whether a model can be served. The tokenizer is large, and is checked once it is here."""


class RemoteCheckpoint:
    """One commit of a repository. Its small files come into the cache, and its headers are read by range."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self.folder = source.commit_folder(repository)
        self._pinned = Repository(repository.id, self.folder.name)
        with source.hub_errors(self._pinned, seen=True):
            self._sizes = source.hub_or_cache(self._pinned, self._list)

    def builds(self) -> dict[str, int]:
        """The first file and the size of each GGUF model, smallest first. Empty if safetensors would be served."""
        if not gguf_files.means_gguf(self._sizes, ""):
            return {}
        parts = {first: gguf_files.parts_of(first) for first in gguf_files.builds(self._sizes)}
        sizes = {first: sum(self._sizes.get(part, 0) for part in own) for first, own in parts.items()}
        return dict(sorted(sizes.items(), key=lambda build: build[1]))

    def manifest(self, choice: str = "") -> Manifest:
        """It tells sizes and formats. It has no fingerprint, and nothing can be loaded by it."""
        with source.hub_errors(self._pinned, seen=True), self._named_in_errors():
            is_gguf = gguf_files.means_gguf(self._sizes, choice)
            return derive_manifest(self._gguf(choice) if is_gguf else self._safetensors())

    def _list(self, offline: bool) -> dict[str, int]:
        return source.cached_sizes(self._pinned, self.folder) if offline else source.hub_sizes(self._pinned)

    def _gguf(self, choice: str) -> Inventory:
        parts = gguf_files.choose_build(self._sizes, choice)
        headers = self._headers(parts, lambda stream, file: (read_header(stream, file), self._sizes[file]))
        metadata, tensors = gguf_files.join_parts(headers)
        config, texts = split_gguf_metadata(metadata)
        return Inventory(
            fingerprint="", format="gguf", config=config, tensors=entries_of(tensors), texts=texts, stamps={}
        )

    def _safetensors(self) -> Inventory:
        if "config.json" not in self._sizes:
            raise BadCheckpoint(missing_config(list(self._sizes)))
        config = read_file(self._fetch("config.json"))
        parse_spec(config)  # that a model is not supported matters more than any fault of its shards
        is_sharded = source.weights_file(self._sizes) == shards.INDEX
        index = shards.read_index(self._fetch(shards.INDEX)) if is_sharded else {}
        files = sorted(set(index.values())) if is_sharded else [shards.SINGLE]
        if absent := [file for file in files if file not in self._sizes]:
            raise CheckpointUnavailable(f"shard {absent[0]} is missing")
        headers = self._headers(files, lambda stream, file: shards.read_header(stream, file, self._sizes[file]))
        texts = {name: read_file(self._fetch(name)) for name in _SETTINGS if name in self._sizes}
        tensors = entries_of(shards.join_shards(index, headers))
        return Inventory(fingerprint="", config=config, tensors=tensors, texts=texts, stamps={})

    def _fetch(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self._pinned.id, name, revision=self._pinned.revision))

    def _headers(self, files: Sequence[str], parse: Callable[[IO[bytes], str], T]) -> dict[str, T]:
        def header(file: str) -> T:
            path = self.folder / file
            stream: Any = path.open("rb") if path.exists() else _HubFile(self._pinned, file, self._sizes[file])
            with stream:
                return parse(stream, file)

        with ThreadPoolExecutor(FILES_AT_ONCE, "headers") as pool:
            return dict(zip(files, pool.map(header, files), strict=True))

    @contextlib.contextmanager
    def _named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except CheckpointUnavailable as error:
            raise CheckpointUnavailable(f"{self._repository}: {error}") from None
        except BadCheckpoint as error:
            raise BadCheckpoint(f"{self._repository}: {error}") from None


def cached_manifest(repository: Repository, choice: str) -> Manifest | None:
    """Of a model that is whole in the cache. It uses no network."""
    try:
        return read_manifest(source.cached_folder(repository), choice)
    except BadCheckpoint:
        return None


class _HubFile(io.RawIOBase):
    """A file on the hub, from its start. Each read is one request for just those bytes."""

    def __init__(self, pinned: Repository, name: str, size: int) -> None:
        self._pinned, self._name, self._size, self._position = pinned, name, size, 0

    def readinto(self, target: Any) -> int:
        count = min(len(target), self._size - self._position)
        if count:
            target[:count] = self._range(self._position, self._position + count)
        self._position += count
        return count

    def _range(self, start: int, stop: int) -> bytearray:
        from huggingface_hub import constants, get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        url = hf_hub_url(self._pinned.id, self._name, revision=self._pinned.revision)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with get_session().stream("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as reply:
            hf_raise_for_status(reply)
            first, data = start if reply.status_code == 206 else 0, bytearray()  # a mirror may ignore the range
            for chunk in reply.iter_bytes():
                data += chunk
                if first + len(data) >= stop:
                    return data[start - first : stop - first]
        raise CheckpointUnavailable(f"the hub's answer for {self._name} was cut short")
