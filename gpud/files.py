"""Paths and text files as people write and save them."""

import io
import itertools
import json
import os
import shutil
from pathlib import Path

from gpud.errors import Invalid
from gpud.sizes import format_size

MAX_TEXT_BYTES = 100_000_000
_PIECE = 2**18
_RESERVE_SHARE, _MOST_RESERVE = 0.05, 5 * 10**9


def user_path(text: str) -> Path:
    """`~` as in a shell, where an unknown user's name stays as it is."""
    return Path(os.path.expanduser(text))


def spare_bytes(folder: Path) -> int:
    """What weights may take of a disk: its free space, less a reserve for databases and logs. It may be negative."""
    usage = shutil.disk_usage(folder)
    return usage.free - min(int(usage.total * _RESERVE_SHARE), _MOST_RESERVE)


def read_text(path: Path) -> str:
    """UTF-8, or the UTF-16 that PowerShell writes, with any line ends. The caller says which file a fault is in."""
    with path.open("rb") as stream:
        pieces = iter(lambda: stream.read(_PIECE), b"")  # one read would reserve the whole limit
        data = b"".join(itertools.islice(pieces, MAX_TEXT_BYTES // _PIECE + 1))
    if len(data) > MAX_TEXT_BYTES:
        raise Invalid(f"it is larger than {format_size(MAX_TEXT_BYTES)}")
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeError:
        raise Invalid("it is not UTF-8; save it in that encoding") from None
