"""The datasets folder: the only files that a benchmark may read."""

import os
from collections.abc import Iterator
from pathlib import Path

from gpud.errors import Invalid

PIECE_BYTES = 2**20


def find_dataset(folder: Path, name: str) -> Path:
    """Links are followed first, and nothing is told about a file outside, not even whether it exists."""
    folder = Path(os.path.realpath(folder))
    path = Path(os.path.realpath(folder / name))
    if not path.is_relative_to(folder):
        raise Invalid(f"dataset_path: {name!r} is outside the datasets folder, {folder}")
    if not os.path.isfile(path):
        raise Invalid(f"dataset_path: there is no file {name!r} in the datasets folder, {folder}")
    if not os.access(path, os.R_OK):
        raise Invalid(f"dataset_path: the controller has no permission to read {path}")
    return path


def read_pieces(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(PIECE_BYTES), b"")
