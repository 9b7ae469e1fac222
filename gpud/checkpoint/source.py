"""A model's source: a folder, or a repository on the Hugging Face hub."""

import contextlib
import logging
import os
import re
import string
import unicodedata
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar
from urllib.parse import unquote

from gpud.checkpoint.blobs import download_files, no_bar
from gpud.checkpoint.gguf.files import choose_build, means_gguf
from gpud.checkpoint.inventory import CheckpointUnavailable, missing_config, text_files_among
from gpud.checkpoint.shards import INDEX, SINGLE, missing_weights, read_index
from gpud.checkpoint.spec import parse_spec
from gpud.checkpoint.text_files import read_file
from gpud.errors import BadCheckpoint, GpudError, describe

log = logging.getLogger(__name__)

T = TypeVar("T")
_REPOSITORY = r"(?P<id>\w[\w.-]*/\w[\w.-]*)"
_ID = re.compile(_REPOSITORY + r"(@(?P<revision>[\w./-]+))?/?", re.ASCII)
HUB = r"(https?://)?(www\.)?(huggingface|hf)\.co/"
# As copied from any of a model's pages. A folder or a GGUF file inside it would be another model.
_PAGE = (
    r"/(tree|commits?)/(?P<revision>\w[\w.%-]*)|/(blob|resolve|raw)/(?P<file_revision>\w[\w.%-]*)/[^/?#]+(?<!\.gguf)"
)
_URL = re.compile(
    rf"({HUB}|hf://)(?!datasets/|spaces/){_REPOSITORY}({_PAGE}|/discussions(/\d+)?)?/?([?#].*)?", re.ASCII
)


class Repository(NamedTuple):
    id: str
    revision: str | None

    def __str__(self) -> str:
        return f"{self.id}@{self.revision}" if self.revision else self.id


def parse_source(text: str) -> Path | Repository:
    """A folder that exists wins over an id of the same spelling."""
    folder = Path(os.path.abspath(os.path.expanduser(text)))
    if os.path.exists(folder):
        return folder
    pasted = text.strip(string.whitespace + "'\"")
    return parse_repository(pasted) or (Path(os.path.abspath(os.path.expanduser(pasted))) if pasted else folder)


def parse_repository(text: str) -> Repository | None:
    match = _URL.fullmatch(text.strip()) or _ID.fullmatch(text.strip())
    if not match:
        return None
    revision = unquote(match["revision"] or match.groupdict().get("file_revision") or "")
    # The hub's library opens a revision as a path in its cache.
    if revision and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*/?", revision, re.ASCII):
        return None
    return Repository(match["id"].removesuffix(".git"), revision.rstrip("/") or None)


def default_name(source: Path | Repository) -> str:
    last = source.id.rpartition("/")[2] if isinstance(source, Repository) else source.name
    return re.sub(r"[^\w.+-]+", "-", unicodedata.normalize("NFC", last)).lstrip("_.+-")[:128] or "model"


def cached_folder(repository: Repository) -> Path:
    """Without using the network."""
    try:
        return commit_folder(repository, offline=True)
    except CheckpointUnavailable:
        raise BadCheckpoint(
            f"{repository} is no folder, and has not been downloaded from the Hugging Face hub"
        ) from None


def commit_folder(repository: Repository, offline: bool = False) -> Path:
    """Where the files of the commit that the repository is at belong. Its name is that commit."""
    from huggingface_hub import snapshot_download

    def find(offline: bool) -> str:
        return snapshot_download(
            repository.id,
            revision=repository.revision,
            allow_patterns=["config.json"],
            local_files_only=offline,
            tqdm_class=no_bar(),
        )

    with hub_errors(repository):
        return Path(find(True) if offline else hub_or_cache(repository, find))


def download_config(repository: Repository, backend: str = "experts") -> Path:
    """Fetch config.json alone, so that an unsupported model is refused before its weights come.

    Returns the folder of the commit that the repository is at. Its name is that commit.
    """
    from huggingface_hub import errors, hf_hub_download, list_repo_files

    def fetch(offline: bool) -> str:
        return hf_hub_download(repository.id, "config.json", revision=repository.revision, local_files_only=offline)

    with hub_errors(repository):
        try:
            folder = Path(hub_or_cache(repository, fetch)).parent
        except errors.RemoteEntryNotFoundError:
            names = list_repo_files(repository.id, revision=repository.revision)
            if means_gguf(names, choice=""):
                return commit_folder(repository)
            raise BadCheckpoint(missing_config(names)) from None
    spec = parse_spec(read_file(folder / "config.json"), generation_config="{}")  # which is checked once it is here
    spec.check_backend(backend)
    return folder


def download_rest(repository_id: str, folder: Path, on_progress: Callable[[int, int], None], choice: str = "") -> str:
    """Returns the choice that picks the files that came, whatever else is in the folder."""

    def pick(names: Collection[str]) -> list[str]:
        if means_gguf(names, choice):
            return choose_build(names, choice)
        return [*text_files_among(names), weights_file(names)]

    first = download(repository_id, folder, pick, on_progress)[0]
    return first if first.endswith(".gguf") else ""


def weights_file(names: Collection[str]) -> str:
    if INDEX not in names and SINGLE not in names:
        raise BadCheckpoint(missing_weights(list(names)))
    return INDEX if INDEX in names else SINGLE


def download(
    repository_id: str,
    folder: Path,
    pick: Callable[[Collection[str]], list[str]],
    on_progress: Callable[[int, int], None],
) -> list[str]:
    """Fill the commit's folder with the files that `pick` names among the repository's, and an index's shards.

    They come in that order, weights last, so a folder with all its weights lacks nothing else. Returns their names.
    `on_progress` gets bytes done and bytes in all, and may raise to stop.
    """
    import huggingface_hub as hub

    pinned = Repository(repository_id, folder.name)

    def plan(offline: bool) -> dict[str, int]:
        sizes = cached_sizes(pinned, folder) if offline else hub_sizes(pinned)
        if INDEX in (names := pick(sizes)):
            index = hub.hf_hub_download(pinned.id, INDEX, revision=pinned.revision, local_files_only=offline)
            names = [*names, *sorted(set(read_index(Path(index)).values()))]
        if offline and (absent := [name for name in names if not (folder / name).exists()]):
            raise BadCheckpoint(f"{absent[0]} is missing")
        return {name: sizes.get(name, 0) for name in names}

    with hub_errors(pinned, seen=True):
        sizes = hub_or_cache(pinned, plan)
        total = sum(sizes.values())
        download_files(pinned.id, folder, list(sizes), lambda missing: on_progress(max(total - missing, 0), total))
    return list(sizes)


def hub_sizes(pinned: Repository) -> dict[str, int]:
    from huggingface_hub import RepoFile, list_repo_tree

    tree = list_repo_tree(pinned.id, revision=pinned.revision, recursive=True)
    return {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}


def cached_sizes(pinned: Repository, folder: Path) -> dict[str, int]:
    """Of the commit's files, if the cache has their list, which only some ways of downloading leave."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        return {file.path: file.size for file in get_cached_repo_tree(pinned.id, revision=pinned.revision)}
    except errors.CachedRepoTreeNotFoundError:
        return {str(path.relative_to(folder)): path.stat().st_size for path in folder.rglob("*") if path.is_file()}


def hub_or_cache(repository: Repository, ask: Callable[[bool], T]) -> T:
    """`ask(offline)`: of the hub, or if that fails, of the cache.

    The hub's library turns to its cache after only some failures, which differ between its calls and versions.
    """
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

    try:
        # Its listings would wait for ever on a silent hub. This call does not.
        with contextlib.suppress(errors.RemoteEntryNotFoundError):
            url = hf_hub_url(repository.id, "config.json", revision=repository.revision)
            get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return ask(False)
    except GpudError:
        raise
    except Exception as failure:
        try:
            found = ask(True)
        except GpudError as lack:
            failure.add_note(f"(in the cache: {lack})")
            raise failure from None
        except errors.LocalEntryNotFoundError:
            raise failure from None
        log.info("using the cached %s, as the hub failed: %s", repository, describe(failure))
        return found


@contextlib.contextmanager
def hub_errors(repository: Repository, seen: bool = False) -> Iterator[None]:
    """`seen`: the hub has shown it before. If it no longer does, that is more likely the token's fault."""
    from huggingface_hub import errors

    absent = CheckpointUnavailable if seen else BadCheckpoint
    try:
        yield
    except errors.GatedRepoError:
        raise CheckpointUnavailable(f"{repository} is gated; accept its terms and give the daemon HF_TOKEN") from None
    except errors.RepositoryNotFoundError:
        raise absent(f"{repository} is neither a folder nor a model that the Hugging Face hub shows") from None
    except errors.RevisionNotFoundError:
        raise absent(f"{repository.id} has no branch, tag or commit named {repository.revision!r}") from None
    except errors.HFValidationError as error:
        raise BadCheckpoint(f"{repository} is neither a folder nor a Hugging Face id: {error}") from None
    except GpudError:
        raise
    except Exception as error:  # from the hub's HTTP library, the disk, or the hub itself
        cause = " ".join(word for text in (str(error), *getattr(error, "__notes__", ())) for word in text.split())
        raise CheckpointUnavailable(f"{repository} is no folder, and downloading it failed: {cause}") from None
