"""A consistent copy of a controller's data folder, as a tar archive."""

import contextlib
import io
import sqlite3
import tarfile
import time
from pathlib import Path

from gpud.control.etcd.changes import HEAD_TABLE
from gpud.control.store.revocations import REVOKED
from gpud.control.store.store import DATABASE
from gpud.tokens import ADMIN, IDENTITY, JOIN, SCRAPE

TOKENS = tuple(f"{role}.token" for role in (ADMIN, JOIN, SCRAPE))
ID_LEAP = 1_000_000
"""A restored controller must not hand out the ids that the original went on to use: coordinators know them."""


def archive(folder: Path, with_tokens: bool) -> bytes:
    """Made in memory, so that it works on a full disk."""
    files = {DATABASE: _snapshot(folder / DATABASE)}
    for name in (*(TOKENS if with_tokens else ()), IDENTITY, REVOKED):
        with contextlib.suppress(FileNotFoundError):
            files[name] = (folder / name).read_bytes()
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode, member.mtime = len(data), 0o600, int(time.time())
            tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def _snapshot(path: Path) -> bytes:
    """Through a connection of its own, which sees one moment of the database and holds up no writer."""
    with contextlib.closing(sqlite3.connect(path)) as source, contextlib.closing(sqlite3.connect(":memory:")) as copy:
        source.backup(copy)
        with copy:
            leap_ids(copy)
            copy.execute(f"DROP TABLE IF EXISTS {HEAD_TABLE}")  # what is restored follows no etcd
        return copy.serialize()


def leap_ids(db: sqlite3.Connection) -> None:
    db.execute(
        "INSERT INTO sqlite_sequence SELECT name, 0 FROM sqlite_master "
        "WHERE sql LIKE '%AUTOINCREMENT%' AND name NOT IN (SELECT name FROM sqlite_sequence)"
    )
    db.execute("UPDATE sqlite_sequence SET seq = seq + ?", [ID_LEAP])
