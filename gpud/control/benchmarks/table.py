"""Stored benchmarks. Unlike the other rows they are not held in memory, since they pile up for years."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import msgspec
from sqlite_utils import Database

from gpud.bench.records import ACTIVE, Benchmark, WholeBenchmark
from gpud.errors import Conflict, NotFound

_JOINED = "SELECT benchmarks.*, snapshot FROM benchmarks LEFT JOIN benchmark_details USING (id)"


class BenchmarkClaim(NamedTuple):
    """What an unfinished benchmark is bound to. Names will not do, since they are used again."""

    benchmark: Benchmark
    worker_id: int
    instance_id: int
    boot: str | None
    """Of the worker's process that started it."""
    attempt: int | None
    """The instance's restart count at that time."""


class BenchmarkTable:
    """Its caller holds the store's lock. The large fields have a table of their own, which a sort never reads."""

    def __init__(self, db: Database) -> None:
        self._db, self._table, self._details = db, db.table("benchmarks"), db.table("benchmark_details")
        db.conn.create_function("casefold", 1, str.casefold, deterministic=True)

    def add(self, benchmark: Benchmark, worker_id: int, instance_id: int) -> Benchmark:
        self._check_free(benchmark.name)
        fields = msgspec.structs.asdict(benchmark) | {"worker_id": worker_id, "instance_id": instance_id}
        del fields["id"], fields["snapshot"]
        number = self._table.insert(_columns(fields)).last_rowid
        self._details.insert({"id": number})
        return msgspec.structs.replace(benchmark, id=number)

    def change(self, benchmark: Benchmark, **fields: Any) -> Benchmark:
        if fields.get("name", benchmark.name) != benchmark.name:
            self._check_free(fields["name"])
        for key in ("snapshot", "raw_metrics"):
            if key in fields:
                text = msgspec.json.encode(fields.pop(key)).decode()
                self._db.execute(f"UPDATE benchmark_details SET {key} = ? WHERE id = ?", [text, benchmark.id])
        self._table.update(benchmark.id, _columns(fields))
        return self._select("id = ?", [benchmark.id])[0]

    def remove(self, benchmark: Benchmark) -> None:
        self._table.delete(benchmark.id)

    def named(self, name: str) -> Benchmark:
        if not (found := self._select("name = ?", [name])):
            raise NotFound(f"there is no benchmark named {name!r}")
        return found[0]

    def whole(self, benchmark: Benchmark) -> WholeBenchmark:
        """Only for encoding: its `raw_metrics` is the stored JSON."""
        raw: Any = msgspec.Raw(self._details.get(benchmark.id)["raw_metrics"] or "null")
        return WholeBenchmark(**msgspec.structs.asdict(benchmark), raw_metrics=raw)

    def claims(self, number: int | None = None) -> list[BenchmarkClaim]:
        """Oldest first: all, or that of one benchmark."""
        where, parameters = f"state IN {ACTIVE}" + (" AND id = ?" if number else ""), [number] if number else []
        rows = self._db.query(f"{_JOINED} WHERE {where} ORDER BY id", parameters)
        return [BenchmarkClaim(_record(row), *(row[key] for key in BenchmarkClaim._fields[1:])) for row in rows]

    def page(
        self, filters: Mapping[str, str], search: str, order: Sequence[tuple[str, bool]], start: int, size: int
    ) -> tuple[list[Benchmark], int]:
        """Returns the page and the total. `order` has fields, each with whether it descends."""
        assert {*filters, *(name for name, _ in order)} <= set(Benchmark.__struct_fields__)
        terms = {f"{name} = ?": value for name, value in filters.items()}
        terms |= {"instr(casefold(name), ?)": search.casefold()} if search else {}
        where, values = " AND ".join(terms) or "1", list(terms.values())
        by = ", ".join([*(f"{name} {'DESC' if down else 'ASC'} NULLS LAST" for name, down in order), "id"])
        ids = f"SELECT id FROM benchmarks WHERE {where} ORDER BY {by} LIMIT ? OFFSET ?"
        found = self._select(f"id IN ({ids}) ORDER BY {by}", [*values, size, start])
        return found, self._table.count_where(where, values)

    def _select(self, where: str, parameters: list[Any]) -> list[Benchmark]:
        return [_record(row) for row in self._db.query(f"{_JOINED} WHERE {where}", parameters)]

    def _check_free(self, name: str) -> None:
        if self._table.count_where("name = ?", [name]):
            raise Conflict(f"a benchmark named {name!r} already exists")


def _columns(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Times are all of one length, so that they sort as text."""
    return {
        key: value.isoformat(timespec="microseconds") if isinstance(value, datetime) else value
        for key, value in fields.items()
    }


def _record(row: dict[str, Any]) -> Benchmark:
    return msgspec.convert(row | {"snapshot": msgspec.json.decode(row["snapshot"] or "null")}, Benchmark)
