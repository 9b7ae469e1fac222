"""A model's source: a folder, or a repository on the Hugging Face hub."""

import contextlib
import io
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gpud.checkpoint.manifest import TEXT_FILES, missing_config
from gpud.checkpoint.shards import INDEX, SINGLE, missing_weights, parse_index
from gpud.checkpoint.spec import parse_spec
from gpud.errors import BadCheckpoint, GpudError

_REPOSITORY = r"(?P<id>\w[\w.-]*/\w[\w.-]*)"
_ID = re.compile(_REPOSITORY + r"(@(?P<revision>[\w./-]+))?/?", re.ASCII)
_URL = re.compile(
    r"(https?://)?(huggingface|hf)\.co/" + _REPOSITORY + r"(/tree/(?P<revision>[\w.-]+))?/?([?#].*)?", re.ASCII
)


class Repository(NamedTuple):
    id: str
    revision: str | None

    def __str__(self) -> str:
        return f"{self.id}@{self.revision}" if self.revision else self.id


def parse_source(text: str) -> Path | Repository:
    """A folder that exists wins over an id of the same spelling."""
    folder = Path(os.path.abspath(os.path.expanduser(text)))
    return folder if os.path.exists(folder) else parse_repository(text) or folder


def parse_repository(text: str) -> Repository | None:
    match = _URL.fullmatch(text.strip()) or _ID.fullmatch(text.strip())
    return Repository(match["id"], match["revision"]) if match else None


def default_name(source: Path | Repository) -> str:
    last = source.id.rpartition("/")[2] if isinstance(source, Repository) else source.name
    return re.sub(r"[^\w.+-]+", "-", last).lstrip("_.+-")[:128] or "model"


def cached_folder(repository: Repository) -> Path:
    """Without using the network."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(repository.id, "config.json", revision=repository.revision)
    if not isinstance(config, str):
        raise BadCheckpoint(f"{repository} is no folder, and has not been downloaded from the Hugging Face hub")
    return Path(config).parent


def download_config(repository: Repository, builtin: bool = False) -> Path:
    """Fetch config.json alone, so that an unsupported model is refused before its weights come.

    Returns the folder of the commit that the repository is at. Its name is that commit.
    """
    from huggingface_hub import errors, hf_hub_download, list_repo_files

    with hub_errors(repository):
        try:
            folder = Path(hf_hub_download(repository.id, "config.json", revision=repository.revision)).parent
        except errors.RemoteEntryNotFoundError:
            raise BadCheckpoint(missing_config(list_repo_files(repository.id, revision=repository.revision))) from None
    spec = parse_spec((folder / "config.json").read_bytes())
    if builtin:
        spec.check_decoder()
    return folder


def download_rest(repository_id: str, folder: Path, on_progress: Callable[[int, int], None]) -> None:
    """Fill the commit's folder. `on_progress` gets bytes done and bytes in all, and may raise to stop."""
    import huggingface_hub as hub

    pinned, done, total = Repository(repository_id, folder.name), 0, 0
    meter = progress_meter(lambda count: on_progress(min(done + count, total), total))

    with hub_errors(pinned):
        hub.snapshot_download(pinned.id, revision=pinned.revision, allow_patterns=[INDEX, *TEXT_FILES])
        shards = set(parse_index((folder / INDEX).read_bytes()).values()) if (folder / INDEX).exists() else {SINGLE}
        absent = sorted(shard for shard in shards if not (folder / shard).exists())
        if absent == [SINGLE] and SINGLE not in (names := hub.list_repo_files(pinned.id, revision=pinned.revision)):
            raise BadCheckpoint(missing_weights(names))
        urls = [hub.hf_hub_url(pinned.id, shard, revision=pinned.revision) for shard in absent]
        sizes = [hub.get_hf_file_metadata(url).size or 0 for url in urls]
        total = sum(sizes)
        for shard, size in zip(absent, sizes, strict=True):
            hub.hf_hub_download(pinned.id, shard, revision=pinned.revision, tqdm_class=meter)
            done += size


def progress_meter(on_bytes: Callable[[int], None]) -> Any:
    """A `tqdm_class` for the hub that draws nothing, and tells how much of its file has come."""
    from tqdm import tqdm

    class Meter(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, name: str = "", **options: Any) -> None:
            super().__init__(*args, **options | {"file": io.StringIO(), "disable": False, "mininterval": 0.2})

        def display(self, *_: Any, **__: Any) -> None:
            on_bytes(int(self.n))

    return Meter


@contextlib.contextmanager
def hub_errors(repository: Repository) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise BadCheckpoint(f"{repository} is gated; accept its terms and give the daemon HF_TOKEN") from None
    except errors.RepositoryNotFoundError:
        raise BadCheckpoint(f"{repository} is neither a folder nor a model that the Hugging Face hub shows") from None
    except errors.RevisionNotFoundError:
        raise BadCheckpoint(f"{repository.id} has no branch, tag or commit named {repository.revision!r}") from None
    except GpudError:
        raise
    except Exception as error:  # from the hub's HTTP library, the disk, or the hub itself
        cause = " ".join(str(error).split())
        raise BadCheckpoint(f"{repository} is no folder, and downloading it failed: {cause}") from None
