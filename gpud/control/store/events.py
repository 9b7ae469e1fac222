"""The log of changes. An event is written in the transaction of its change, so neither exists without the other."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec
import prometheus_client
from sqlite_utils import Database

from gpud.control.decide.rows import wall_time
from gpud.errors import Gone
from gpud.protocol.records import UNKNOWN, Event

_EVENTS = prometheus_client.Counter("gpud_events", "Events that were committed", ["type"])


class Sighting(NamedTuple):
    name: str
    state: str
    message: str


class Events:
    """Every method needs the store's lock, and those that write need a transaction."""

    def __init__(self, db: Database, lock: threading.RLock) -> None:
        self.keep = 100_000
        self.arrived = threading.Condition(lock)
        self._db = db
        self._reason = ""
        self.reload()

    def reload(self) -> None:
        self._count: int = self._db.execute("SELECT count(*) FROM events").fetchone()[0]
        self._uncommitted: Counter[str] = Counter()
        self._states: dict[str, dict[int, str]] = {}
        for kind, subject, state in self._db.execute("SELECT kind, subject, state FROM states"):
            self._states.setdefault(kind, {})[subject] = state

    def committed(self) -> None:
        if self._uncommitted:
            for kind, count in self._uncommitted.items():
                _EVENTS.labels(kind).inc(count)
            self._uncommitted.clear()
            self.arrived.notify_all()

    @contextlib.contextmanager
    def because(self, reason: str) -> Iterator[None]:
        """The message of the events that are added inside."""
        self._reason = reason
        try:
            yield
        finally:
            self._reason = ""

    def add(self, kind: str, subject: int, name: str, state: str | None = None, message: str = "") -> None:
        values = wall_time().isoformat(), kind, subject, name, state, (self._reason or message)[:2000]
        self._db.conn.execute("INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?)", values)
        self._uncommitted[kind] += 1
        if (surplus := self._count + 1 - self.keep) > 0:
            self._db.conn.execute(
                "DELETE FROM events WHERE id IN (SELECT id FROM events ORDER BY id LIMIT ?)", [surplus]
            )
        self._count = min(self._count + 1, self.keep)

    def note_states(self, kind: str, sightings: Mapping[int, Sighting]) -> list[Sighting]:
        """States are derived, so this compares all records of a kind with what was last told. Returns the changes."""
        told = self._states.setdefault(kind, {})
        changes = {
            subject: seen for subject, seen in sightings.items() if seen.state not in (told.get(subject), UNKNOWN)
        }
        for subject, seen in changes.items():
            self._db.conn.execute("REPLACE INTO states VALUES (?, ?, ?)", [kind, subject, seen.state])
            self.add(f"{kind}.state", subject, *seen)
            told[subject] = seen.state
        for subject in told.keys() - sightings.keys():
            self._db.conn.execute("DELETE FROM states WHERE kind = ? AND subject = ?", [kind, subject])
            del told[subject]
        return list(changes.values())

    def after(self, position: int | None, limit: int) -> list[Event]:
        """None starts from the oldest that is kept."""
        if position is not None:
            self._check(position)
        return self._select("WHERE id > ? ORDER BY id LIMIT ?", position or 0, limit)

    def last(self, count: int) -> list[Event]:
        return self._select("ORDER BY id DESC LIMIT ?", count)[::-1]

    def newest_id(self) -> int:
        """No later event gets a lower one, also after a restore."""
        found = self._db.execute("SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'events'")
        return int(found.fetchone()[0])

    def _check(self, position: int) -> None:
        oldest = self._db.execute("SELECT coalesce(min(id), 1) FROM events").fetchone()[0]
        if position != oldest - 1 and not self._select("WHERE id = ?", position):
            cause = "have been pruned" if position < oldest else "are unknown, as the log has no such event"
            raise Gone(f"the events after {position} {cause}; list the records again, and go on from `?last=1`")

    def _select(self, clause: str, *values: int) -> list[Event]:
        return msgspec.convert(list(self._db.query(f"SELECT * FROM events {clause}", values)), list[Event])
