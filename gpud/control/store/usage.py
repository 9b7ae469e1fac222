"""The usage table: a row for each day, key, model and process that counted. It outlives keys and models."""

import threading
from collections.abc import Iterable, Sequence
from datetime import date, datetime
from typing import Any

import msgspec
from sqlite_utils import Database

from gpud.protocol.usage import Usage, UsageEntry, UsageQuery

COUNTS = ("requests", "input_tokens", "cached_tokens", "output_tokens")
_SUMS = ", ".join(f"sum({count}) AS {count}" for count in COUNTS)
_CONDITIONS = {
    "key": "key = :key",
    "model": "model = :model",
    "day": "day = :day",
    "since": "day >= :since",
    "until": "day <= :until",
    "search": "instr(lower(key), lower(:search))",
}


class UsageTable:
    """Stores entries, and adds them up. Write inside a transaction."""

    def __init__(self, db: Database, lock: threading.RLock) -> None:
        self._db, self._lock = db, lock

    def stored_version(self, entry: UsageEntry) -> UsageEntry | None:
        where = "day = ? AND key = ? AND model = ? AND source = ?"
        return next(iter(self._entries(where, msgspec.to_builtins(entry.id))), None)

    def put(self, entries: Iterable[UsageEntry]) -> None:
        columns = UsageEntry.__struct_fields__
        self._db.conn.executemany(
            f"INSERT OR REPLACE INTO usage ({', '.join(columns)}) VALUES (:{', :'.join(columns)})",
            map(msgspec.to_builtins, entries),
        )

    def entries_of(self, day: date) -> list[UsageEntry]:
        return self._entries("day = ?", [day.isoformat()])

    def totals(self) -> list[tuple[str, str, datetime, dict[str, int]]]:
        """For each key and model: its last use, and its counts over all days."""
        rows = self._query(f"SELECT key, model, max(used_at) AS used_at, {_SUMS} FROM usage GROUP BY key, model", [])
        return [
            (row["key"], row["model"], datetime.fromisoformat(row["used_at"]), {name: row[name] for name in COUNTS})
            for row in rows
        ]

    def page(self, query: UsageQuery, order: Sequence[tuple[str, bool]]) -> tuple[list[Usage], int]:
        """With the number of rows on all pages. `order` has fields of `Usage`, each with whether it descends."""
        values = msgspec.to_builtins(query) | {"start": (query.page - 1) * query.per_page}
        where = " AND ".join(condition for name, condition in _CONDITIONS.items() if values[name]) or "1"
        sums = f"{_SUMS}, sum(input_tokens + output_tokens) AS total_tokens"
        rows = f"SELECT day, key, model, {sums} FROM usage WHERE {where} GROUP BY day, key, model"
        terms = [f"{name} {'DESC' if descends else 'ASC'}" for name, descends in order] + ["day", "key", "model"]
        found = self._query(f"{rows} ORDER BY {', '.join(terms)} LIMIT :per_page OFFSET :start", values)
        (count,) = self._query(f"SELECT count(*) AS total FROM ({rows})", values)
        return msgspec.convert(found, list[Usage]), count["total"]

    def _entries(self, where: str, values: Any) -> list[UsageEntry]:
        return msgspec.convert(self._query(f"SELECT * FROM usage WHERE {where}", values), list[UsageEntry])

    def _query(self, sql: str, values: Any) -> list[dict[str, Any]]:
        with self._lock:
            cursor = self._db.execute(sql, values)
            names = [column[0] for column in cursor.description]
            return [dict(zip(names, row, strict=True)) for row in cursor]
