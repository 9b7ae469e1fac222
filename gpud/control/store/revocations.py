"""The hashes of all API keys that a data folder has seen revoked.

They are in a file of their own, which outlasts the database: a restore replaces that, often because it is damaged.
"""

from collections.abc import Iterable
from pathlib import Path

from gpud.errors import Unavailable
from gpud.tokens import write_private

REVOKED = "revoked.keys"


def hashes_in(data: bytes) -> set[str]:
    return set(data.decode(errors="replace").split())


def revoked(folder: Path) -> set[str]:
    try:
        return hashes_in((folder / REVOKED).read_bytes())
    except FileNotFoundError:
        return set()


def note_revoked(folder: Path, hashes: Iterable[str]) -> None:
    try:
        lines = sorted(revoked(folder).union(hashes))
        write_private(folder / REVOKED, "".join(f"{line}\n" for line in lines).encode())
    except OSError as error:
        raise Unavailable(f"{folder / REVOKED} cannot be written, so nothing was changed: {error.strerror}") from None
