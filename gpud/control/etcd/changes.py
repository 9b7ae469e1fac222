"""What a transaction did to the database, as rows. So no part of the controller needs to know that it is copied."""

import sqlite3
from collections import defaultdict
from typing import Any

import msgspec
from msgspec import Struct

HEAD_TABLE = "etcd_head"
"""Its one row says how far this copy has followed the log. A database that is no copy lacks it."""

Row = tuple[Any, ...]


class _Changes(Struct):
    deleted: dict[str, list[Row]]
    """By table: primary keys."""
    written: dict[str, list[Row]]
    sequences: list[tuple[str, int]]
    """The last id of each table, which may be that of a row that is gone."""


class ChangeRecorder:
    """Notes the keys of the rows that one connection changes, with triggers that last only as long as that does."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._touched: dict[str, set[Row]] = defaultdict(set)
        touched = self._touched  # or the connection would keep itself alive
        db.create_function("touch", -1, lambda table, *key: touched[table].add(key))
        tables = db.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'")
        for (table,) in tables.fetchall():
            if table != HEAD_TABLE:
                self._watch(table)

    def forget(self) -> None:
        self._touched.clear()

    def take(self) -> bytes | None:
        """The rows as they are now, packed. None if none was touched."""
        if not self._touched:
            return None
        changes = _Changes({}, {}, self._db.execute("SELECT name, seq FROM sqlite_sequence").fetchall())
        for table, keys in self._touched.items():
            query = f'SELECT * FROM "{table}" WHERE {_by_key(self._db, table)}'
            rows = {key: self._db.execute(query, key).fetchone() for key in keys}
            changes.deleted[table] = [key for key, row in rows.items() if row is None]
            changes.written[table] = [row for row in rows.values() if row is not None]
        self.forget()
        return msgspec.msgpack.encode(changes)

    def _watch(self, table: str) -> None:
        key = _key_columns(self._db, table)
        for event, versions in (("INSERT", ["NEW"]), ("UPDATE", ["OLD", "NEW"]), ("DELETE", ["OLD"])):
            calls = [f"touch('{table}', {', '.join(f'{row}.{column}' for column in key)})" for row in versions]
            self._db.execute(
                f'CREATE TEMP TRIGGER "{table} {event}" AFTER {event} ON "{table}" BEGIN SELECT {", ".join(calls)}; END'
            )


def apply_changes(db: sqlite3.Connection, packed: bytes) -> None:
    """Foreign keys must be off: the rows come in any order, and those that a deletion took along are among them."""
    changes = msgspec.msgpack.decode(packed, type=_Changes)
    for table, keys in changes.deleted.items():
        db.executemany(f'DELETE FROM "{table}" WHERE {_by_key(db, table)}', keys)
    for table, rows in changes.written.items():
        if rows:
            db.executemany(f'REPLACE INTO "{table}" VALUES ({", ".join("?" * len(rows[0]))})', rows)
    db.execute("DELETE FROM sqlite_sequence")
    db.executemany("INSERT INTO sqlite_sequence VALUES (?, ?)", changes.sequences)


def _key_columns(db: sqlite3.Connection, table: str) -> list[str]:
    found = db.execute("SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk", [table]).fetchall()
    assert found, f"the table {table} needs a primary key, or its rows cannot be copied"
    return [f'"{name}"' for (name,) in found]


def _by_key(db: sqlite3.Connection, table: str) -> str:
    return " AND ".join(f"{column} IS ?" for column in _key_columns(db, table))
