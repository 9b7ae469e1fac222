"""The whole pool's usage: gathered from the daemons' reports, stored, and told back to them for the keys' limits."""

import contextlib
import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime

from prometheus_client.core import Metric

from gpud.control.decide.rows import KeyRow, wall_time
from gpud.control.state import ClusterState
from gpud.control.store.usage import COUNTS
from gpud.errors import Unavailable
from gpud.loop import Loop
from gpud.metrics import MetricFamily
from gpud.protocol.usage import EntryId, Usage, UsageEntry, UsageQuery, UsageReply, UsageReport, keep_newer

STORE_SECONDS = 1.0
OPEN_SECONDS = 5.0
"""How long a daemon that has gone silent is still taken to have its requests open."""


class PoolUsage:
    """Answers reports from memory. A thread of its own stores them, in one transaction however many there are."""

    def __init__(self, state: ClusterState) -> None:
        self.loop = Loop("usage-store", self.store, STORE_SECONDS)
        self._store, self._clock = state.store, state.clock
        self._lock = threading.Lock()
        """Never held while the disk is used."""
        self._unstored: dict[EntryId, UsageEntry] = {}
        self._received: dict[str, int] = {}
        self._stored: dict[str, int] = {}
        """Both by source: the serial of its newest such report."""
        self._open: dict[str, tuple[float, dict[str, int]]] = {}
        """By source: when it reported, and its open requests."""
        self._day = wall_time().date()
        self._today: dict[str, dict[EntryId, UsageEntry]] = defaultdict(dict)
        """By key."""
        self._totals: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        """By key and model: what is stored, over all days."""
        self._used_at: dict[str, datetime] = {}
        for entry in self._store.usage.entries_of(self._day):
            self._today[entry.key][entry.id] = entry
        for key, model, used_at, counts in self._store.usage.totals():
            self._totals[key, model].update(counts)
            self._note_use(key, used_at)

    def report(self, report: UsageReport) -> UsageReply:
        metered = [key.name for key in self._store.keys if key.tokens_per_day is not None]
        with self._lock:
            if (today := wall_time().date()) != self._day:
                self._day, self._today = today, defaultdict(dict)
            for entry in report.entries:
                keep_newer(self._unstored, entry)
                self._note_use(entry.key, entry.used_at)
                if entry.day == today:
                    keep_newer(self._today[entry.key], entry)
            if report.entries:
                self._received[report.source] = report.serial
            return UsageReply(
                stored=self._stored.get(report.source, 0),
                day=today,
                tokens={key: sum(entry.tokens for entry in self._today[key].values()) for key in metered},
                open_elsewhere=self._swap_open_requests(report),
            )

    def store(self) -> None:
        if not self._unstored:
            return
        with self._store.lock:
            with self._lock:
                entries, received = list(self._unstored.values()), dict(self._received)
            versions = [(self._store.usage.stored_version(entry), entry) for entry in entries]
            changes = [(old, new) for old, new in versions if old is None or old.serial < new.serial]
            with self._store.transaction():
                self._store.usage.put(new for _, new in changes)
            with self._lock:
                self._stored = received
                for entry in entries:
                    if self._unstored[entry.id] is entry:
                        del self._unstored[entry.id]
                for old, new in changes:
                    added = {name: getattr(new, name) - getattr(old, name, 0) for name in COUNTS}
                    self._totals[new.key, new.model].update(added)

    def page(self, query: UsageQuery, order: Sequence[tuple[str, bool]]) -> tuple[list[Usage], int]:
        with contextlib.suppress(Unavailable):  # a full disk still shows what it has
            self.store()
        return self._store.usage.page(query, order)

    def last_use(self, key: KeyRow) -> datetime | None:
        """An earlier key may have had its name."""
        used_at = self._used_at.get(key.name)
        return used_at if used_at and used_at >= key.created_at else None

    def metrics(self) -> list[Metric]:
        """It needs no lock of the store, so a scrape is answered whatever the controller is doing."""
        meanings = {
            "requests": "Requests that were answered",
            "input_tokens": "Tokens of prompts",
            "cached_tokens": "Tokens of prompts that came from the cache",
            "output_tokens": "Tokens of answers",
        }
        families = {
            name: MetricFamily(f"gpud_usage_{name}_total", f"{meanings[name]}, by key and model", "counter")
            for name in COUNTS
        }
        with self._lock:
            for (key, model), counts in self._totals.items():
                for name, family in families.items():
                    family.add(counts[name], key_name=key, model_name=model)
        return list(families.values())

    def _note_use(self, key: str, moment: datetime) -> None:
        self._used_at[key] = max(moment, self._used_at.get(key, moment))

    def _swap_open_requests(self, report: UsageReport) -> dict[str, int]:
        """Notes the sender's, and returns those of all the others."""
        now = self._clock()
        self._open = {
            source: (heard_at, counts)
            for source, (heard_at, counts) in self._open.items()
            if source != report.source and now - heard_at < OPEN_SECONDS
        }
        elsewhere: Counter[str] = Counter()
        for _, counts in self._open.values():
            elsewhere.update(counts)
        if report.open_requests:
            self._open[report.source] = now, report.open_requests
        return dict(elsewhere)
