"""Puts a backup into a data folder, without giving back the access that was taken away since."""

import contextlib
import io
import shutil
import sqlite3
import tarfile
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from gpud.control.decide.rows import Row, WorkerRow
from gpud.control.etcd.membership import MEMBERSHIP
from gpud.control.store.backup import TOKENS
from gpud.control.store.revocations import REVOKED, hashes_in, note_revoked, revoked
from gpud.control.store.store import DATABASE, Store
from gpud.errors import GpudError, Invalid
from gpud.tokens import IDENTITY, write_private

_FOUNDING = "SELECT created_at FROM clusters WHERE name = 'default'"
"""The same in all copies of one controller's database."""
_DELETIONS = "SELECT type, subject FROM events WHERE type IN ('key.deleted', 'worker.deleted')"
_KEPT = f"{DATABASE}.before-restore-"
_REASON = "it was removed after the backup that was restored"
_OUTSIDE = {"dismissals": "credential_hash", "coordinators": "ledger"}
"""Tables, with their own column, of what other processes were told. A restore does not take that back."""


class _Replaced(NamedTuple):
    """What the folder's own database knows."""

    founded: str
    sequences: list[tuple[int, str]]
    present: set[tuple[str, int]]
    deleted: set[tuple[str, int]] | None
    """None if events from after the backup may have been pruned."""
    outside: dict[str, list[tuple[str, ...]]]

    def has_removed(self, kind: str, row: Row) -> bool:
        """It may be the older of the two, and never have had the row."""
        return (kind, row.id) not in self.present and (
            self.deleted is None or (f"{kind}.deleted", row.id) in self.deleted
        )


def restore(archive: bytes, folder: Path) -> list[str]:
    """The folder must be locked. Returns what happened, in sentences."""
    files, database = _unpack(archive), folder / DATABASE
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        write_private(draft := Path(scratch, DATABASE), files.pop(DATABASE))
        with contextlib.closing(_open(draft)) as store:
            note_revoked(folder, hashes_in(files.pop(REVOKED, b"")))
            lines, own = _carry_over(database, store)
            lines += _remove_again(folder, store)
            lines.append(f"Valid API keys: {', '.join(store.keys.by_name) or 'none'}.")
        if database.exists():
            name = time.strftime(f"{_KEPT}%Y%m%dT%H%M%SZ-", time.gmtime())
            kept = Path(tempfile.mkdtemp(prefix=name, dir=folder))
            lines.append(f"The files that were replaced are in {kept}.")
        else:
            kept = Path(scratch, "stale")
            kept.mkdir()
        own_files = set(TOKENS) if own else set()
        if own and (folder / MEMBERSHIP).exists():  # the backup is of whichever controller led
            own_files.add(IDENTITY)
        for name, data in files.items():
            if (path := folder / name).exists() and path.read_bytes() != data:
                if name in own_files:
                    lines.append(f"{name} is not the backup's, and stays as it is.")
                    continue
                shutil.copy(path, kept)
            write_private(path, data)
        for path in (database, *folder.glob(f"{DATABASE}-*")):  # an old write-ahead log would ruin the new database
            with contextlib.suppress(FileNotFoundError):
                path.rename(kept / path.name)
        draft.rename(database)
    return lines


def _unpack(archive: bytes) -> dict[str, bytes]:
    try:
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            names = {member.name.removeprefix("./"): member for member in tar if member.isfile()}
            wanted = [name for name in (DATABASE, IDENTITY, REVOKED, *TOKENS) if name in names]
            files = {name: stream.read() for name in wanted if (stream := tar.extractfile(names[name]))}
    except (tarfile.TarError, EOFError, OSError):
        raise Invalid("this is not a whole tar archive; nothing was changed") from None
    if not files.get(DATABASE):
        raise Invalid(f"this archive has no {DATABASE}, so it is no backup of gpud; nothing was changed")
    return files


def _open(draft: Path) -> Store:
    try:
        with contextlib.closing(sqlite3.connect(draft)) as db:
            (verdict,) = db.execute("PRAGMA integrity_check").fetchone()
        if verdict != "ok":
            raise Invalid(verdict)
        return Store(draft)
    except (sqlite3.Error, GpudError) as error:
        raise Invalid(f"the backup's database is of no use, so nothing was changed: {error}") from None


def _carry_over(database: Path, store: Store) -> tuple[list[str], bool]:
    """Also returns whether the folder may be that of the backup's own controller, whose tokens are then the newer."""
    (made_at,) = store.db.execute("SELECT max(created_at) FROM events").fetchone()
    try:
        old = _read(database, made_at) if database.exists() else None
    except sqlite3.Error as error:
        return _unknown(f"The folder's database cannot be read ({error})"), True
    if old is None:
        return _unknown("The folder had no database"), False
    if (old.founded,) != store.db.execute(_FOUNDING).fetchone():
        return _unknown("The folder's database was another controller's"), False

    note_revoked(database.parent, [key.key_hash for key in store.keys if old.has_removed("key", key)])
    with store.transaction():
        # The folder may have been restored before, and then has used the backup's next ids.
        store.db.conn.executemany("UPDATE sqlite_sequence SET seq = max(seq, ?) WHERE name = ?", old.sequences)
        for table, column in _OUTSIDE.items():
            store.db.conn.executemany(
                f"INSERT INTO {table} (name, created_at, updated_at, {column}) VALUES (?, ?, ?, ?) "
                f"ON CONFLICT (name) DO UPDATE SET updated_at = excluded.updated_at, {column} = excluded.{column} "
                "WHERE updated_at < excluded.updated_at",
                old.outside[table],
            )
    store.dismissals.reload()
    return _delete_workers(store, [worker for worker in store.workers if old.has_removed("worker", worker)]), True


def _remove_again(folder: Path, store: Store) -> list[str]:
    """Removes the keys that the folder lists as revoked, and what a database that was replaced earlier saw deleted."""
    deleted = _deleted_before_earlier_restores(folder, store.db.execute(_FOUNDING).fetchone())
    note_revoked(folder, [key.key_hash for key in store.keys if ("key.deleted", key.id) in deleted])
    hashes = revoked(folder)
    keys = [key for key in store.keys if key.key_hash in hashes]
    with store.transaction(), store.events.because(_REASON):
        for key in keys:
            store.keys.remove(key)
    lines = [f"API key {key.name} was revoked after the backup, and stays revoked." for key in keys]
    return lines + _delete_workers(store, [row for row in store.workers if ("worker.deleted", row.id) in deleted])


def _deleted_before_earlier_restores(folder: Path, founded: tuple[str]) -> set[tuple[str, int]]:
    deleted: set[tuple[str, int]] = set()
    for database in folder.glob(f"{_KEPT}*/{DATABASE}"):
        # A damaged database is a common reason for a restore.
        with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(database)) as db:
            if db.execute(_FOUNDING).fetchone() == founded:
                deleted.update(db.execute(_DELETIONS))
    return deleted


def _delete_workers(store: Store, workers: list[WorkerRow]) -> list[str]:
    with store.transaction(), store.events.because(_REASON):
        for worker in workers:
            store.remove_worker(worker)
    return [f"Worker {worker.name} was deleted after the backup, and stays deleted." for worker in workers]


def _read(database: Path, made_at: str) -> _Replaced:
    with contextlib.closing(sqlite3.connect(database)) as db:
        whole = db.execute("SELECT min(id) = 1 OR min(created_at) <= ? FROM events", [made_at]).fetchone() == (1,)
        deleted = db.execute(_DELETIONS)
        return _Replaced(
            next(db.execute(_FOUNDING), ("",))[0],
            db.execute("SELECT seq, name FROM sqlite_sequence").fetchall(),
            set(db.execute("SELECT 'key', id FROM keys UNION ALL SELECT 'worker', id FROM workers")),
            set(deleted) if whole else None,
            {
                t: db.execute(f"SELECT name, created_at, updated_at, {c} FROM {t}").fetchall()
                for t, c in _OUTSIDE.items()
            },
        )


def _unknown(cause: str) -> list[str]:
    advice = "Revoke API keys that are listed below, and delete workers, if you did so after the backup."
    return [f"{cause}, so little is known of the time since the backup. {advice}"]
