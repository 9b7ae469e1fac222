"""A controller's SQLite file, as a copy of what etcd has."""

import contextlib
import sqlite3
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct
from sqlite_utils import Database

from gpud.control.etcd.changes import HEAD_TABLE, apply_changes
from gpud.control.store.backup import leap_ids
from gpud.control.store.revocations import note_revoked
from gpud.control.store.store import DATABASE, Store, pending_migrations
from gpud.errors import Unavailable


class Head(Struct, frozen=True):
    """A point in a pool's history."""

    founding: str
    position: int
    """Counts the commits since then."""
    mark: str
    """Random for each commit, so that two histories of one length are told apart."""


def write_head(db: sqlite3.Connection, head: Head) -> None:
    db.execute(f"REPLACE INTO {HEAD_TABLE} VALUES (1, ?, ?, ?)", [head.founding, head.position, head.mark])


def read_head(db: sqlite3.Connection) -> Head | None:
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [HEAD_TABLE]).fetchone():
        return None
    return Head(*db.execute(f"SELECT founding, position, mark FROM {HEAD_TABLE}").fetchone())


def pool_of(db: sqlite3.Connection) -> str:
    """The same in all copies and backups of one pool's database."""
    return str(db.execute("SELECT created_at FROM clusters WHERE name = 'default'").fetchone()[0])


def image_of(copy: sqlite3.Connection, head: Head) -> bytes:
    """The whole database as a file's bytes, marked as being at `head`."""
    with copy:
        copy.execute(f"CREATE TABLE IF NOT EXISTS {HEAD_TABLE} (id INTEGER PRIMARY KEY, founding, position, mark)")
        write_head(copy, head)
    return copy.serialize()


class Replica:
    """Follows the log while another controller leads. It keeps that one's schema, whichever release this is."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / DATABASE
        self._db: sqlite3.Connection | None = None

    @property
    def exists(self) -> bool:
        return self.path.exists() and self.path.stat().st_size > 0

    def head(self) -> Head | None:
        """None unless it is a copy."""
        if not self.exists:
            return None
        with self._open() as db:
            return read_head(db)

    def pool(self) -> str | None:
        if not self.exists:
            return None
        with self._open() as db:
            is_empty = not db.execute("SELECT 1 FROM sqlite_master").fetchone()
            return None if is_empty else pool_of(db)

    def is_outdated(self) -> bool:
        """Whether this release would migrate it. Raises if it is a newer release's."""
        with self._open() as db:
            return bool(pending_migrations(Database(db, execute_plugins=False), self.path))

    def apply(self, commits: Sequence[bytes], head: Head) -> None:
        with self._open() as db, self._noting_revocations(db), db:
            for changes in commits:
                apply_changes(db, changes)
            write_head(db, head)

    def install(self, image: bytes) -> None:
        """Replaces all of it, in one transaction."""
        with self._open() as db, contextlib.closing(sqlite3.connect(":memory:")) as source:
            # These two bytes of the header ask for a write-ahead log, which a database in memory cannot have.
            source.deserialize(image[:18] + b"\1\1" + image[20:])
            with self._noting_revocations(db):
                source.backup(db)

    def keep_aside(self) -> Path:
        path = self.path.with_name(time.strftime(f"{DATABASE}.before-etcd-%Y%m%dT%H%M%SZ", time.gmtime()))
        with self._open() as db:
            path.touch(0o600)
            with contextlib.closing(sqlite3.connect(path)) as copy:
                db.backup(copy)
        return path

    def copy(self) -> sqlite3.Connection:
        """One moment of it, in memory. Any thread may ask."""
        copy = sqlite3.connect(":memory:", check_same_thread=False)
        if self.exists:
            with contextlib.closing(sqlite3.connect(self.path)) as source:
                source.backup(copy)
        return copy

    def current_copy(self) -> Store:
        """The same with this release's schema."""
        return Store.in_memory(self.copy(), self.path)

    def stand_alone(self, may_lag: bool) -> None:
        """Makes it a single controller's again. One that may lag must not give out the ids of what it has missed."""
        with self._open() as db, db:
            db.execute("BEGIN")
            db.execute(f"DROP TABLE {HEAD_TABLE}")
            if may_lag:
                leap_ids(db)

    def close(self) -> None:
        if self._db:
            self._db.close()
            self._db = None

    @contextlib.contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            if self._db is None:
                self.path.touch(0o600)
                self._db = sqlite3.connect(self.path, check_same_thread=False)
                self._db.execute("PRAGMA journal_mode = WAL")
            yield self._db
        except (sqlite3.Error, OSError) as error:
            raise Unavailable(f"cannot use the database {self.path}: {error}") from None

    @contextlib.contextmanager
    def _noting_revocations(self, db: sqlite3.Connection) -> Iterator[None]:
        """So that a restore into this folder revives no key that the leader has revoked."""
        before = _key_hashes(db)
        yield
        if gone := before - _key_hashes(db):
            note_revoked(self.path.parent, gone)


def _key_hashes(db: sqlite3.Connection) -> set[str]:
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'keys'").fetchone():
        return set()
    return {digest for (digest,) in db.execute("SELECT key_hash FROM keys")}
