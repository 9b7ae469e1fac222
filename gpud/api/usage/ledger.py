"""What each key has used and has open at this daemon, and what it is known to have at the others."""

import math
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from datetime import UTC, date, datetime, timedelta

from msgspec.structs import replace

from gpud.api.usage.journal import Journal
from gpud.engine.generation import TokenCounts
from gpud.errors import DailyTokensExceeded, GpudError, TooManyOpenRequests
from gpud.loop import Loop
from gpud.protocol.usage import EntryId, UsageEntry, UsageReply, UsageReport, keep_newer
from gpud.protocol.wire import KeyLimits

REPORT_SECONDS = 1.0
PAUSE_SECONDS = 0.25
"""Between two reports, however many requests end."""
MOST_ENTRIES = 2000
"""In one report. More are left only after the controller has been away for long."""


class Ledger:
    """Counts in memory, and holds keys to their limits. Its thread reports to the controller, so no request waits."""

    def __init__(
        self,
        journal: Journal,
        send: Callable[[UsageReport], UsageReply],
        keys: Callable[[], Iterable[KeyLimits]],
        now: Callable[[], datetime] = lambda: datetime.now(UTC),
    ) -> None:
        self.loop = Loop("usage", self._step, REPORT_SECONDS)
        self._journal, self._send, self._keys, self._now = journal, send, keys, now
        self._source = secrets.token_hex(8)
        self._lock, self._reporting = threading.Lock(), threading.Lock()
        self._entries: dict[EntryId, UsageEntry] = {}
        for entry in journal.read():
            keep_newer(self._entries, entry)
        self._serial = len(self._entries)
        self._unstored = {entry_id: serial for serial, entry_id in enumerate(self._entries, 1)}
        """The entries that the controller has yet to store, each with the serial of its last change."""
        self._unwritten: set[EntryId] = set()
        """Those that the journal lacks."""
        self._tokens: Counter[tuple[date, str]] = Counter()
        """By day and key: the sum of `_entries`."""
        for entry in self._entries.values():
            self._tokens[entry.day, entry.key] += entry.tokens
        self._tokens_elsewhere: dict[tuple[date, str], int] = {}
        self._open: Counter[str] = Counter()
        self._open_elsewhere: dict[str, int] = {}

    def admit(self, key: KeyLimits) -> None:
        """Raises unless the key may open one more request. Otherwise `release` must follow."""
        now = self._now()
        today = now.date(), key.name
        with self._lock:
            used = self._tokens[today] + self._tokens_elsewhere.get(today, 0)
            if key.tokens_per_day is not None and used >= key.tokens_per_day:
                raise _out_of_tokens(key, used, now)
            in_use = self._open[key.name] + self._open_elsewhere.get(key.name, 0)
            if key.max_concurrency is not None and in_use >= key.max_concurrency:
                limit = f"its max_concurrency of {key.max_concurrency} open requests"
                raise TooManyOpenRequests(f"the key {key.name} has reached {limit}; try again when one has ended")
            self._open[key.name] += 1
        if key.max_concurrency is not None:
            self.loop.wake()

    def release(self, key: KeyLimits) -> None:
        with self._lock:
            self._open[key.name] -= 1
        self.loop.wake()

    def add(self, key: str, model: str, requests: int, tokens: TokenCounts) -> None:
        """In memory only. Tokens may be negative, where an engine's own count corrects an estimate."""
        now = self._now()
        with self._lock:
            blank = UsageEntry(day=now.date(), key=key, model=model, source=self._source, used_at=now)
            old = self._entries.get(blank.id, blank)
            self._serial += 1
            self._entries[old.id] = new = replace(
                old,
                serial=self._serial,
                requests=old.requests + requests,
                input_tokens=max(old.input_tokens + tokens.prompt, 0),
                cached_tokens=max(old.cached_tokens + tokens.cached, 0),
                output_tokens=max(old.output_tokens + tokens.output, 0),
                used_at=now,
            )
            self._tokens[new.day, key] += new.tokens - old.tokens
            self._unstored[new.id] = self._serial
            self._unwritten.add(new.id)

    def write(self) -> None:
        """All that was added before this call then survives the death of the process."""
        with self._lock:
            entries = [self._entries[entry_id] for entry_id in self._unwritten]
        if entries and self._journal.append(entries):
            with self._lock:
                self._unwritten -= {entry.id for entry in entries if self._entries.get(entry.id) is entry}

    def report(self) -> None:
        """Tells the controller what is new, and learns how much the other daemons have let each key have."""
        with self._reporting:
            keys = [key for key in self._keys() if key.is_metered]
            with self._lock:
                report, own_tokens = self._next_report(keys), self._tokens.copy()
            if not (report.entries or keys):
                return
            try:
                reply = self._send(report)
            except GpudError:  # the heartbeat logs that the controller is away
                self._open_elsewhere = {}
                return
            with self._lock:
                self._open_elsewhere = reply.open_elsewhere
                self._tokens_elsewhere = {
                    (reply.day, key): max(tokens - own_tokens[reply.day, key], 0)
                    for key, tokens in reply.tokens.items()
                }
                self._forget_stored(reply.stored)

    def close(self) -> None:
        self.loop.stop(0)
        self.write()
        self.report()

    def _step(self) -> None:
        self.write()
        self.report()
        self._journal.compact(self._current)
        time.sleep(PAUSE_SECONDS)

    def _current(self) -> list[UsageEntry]:
        with self._lock:
            return list(self._entries.values())

    def _next_report(self, keys: Iterable[KeyLimits]) -> UsageReport:
        """It has every change up to its serial, so that the serial can stand for them all."""
        oldest = sorted(self._unstored, key=self._unstored.__getitem__)[:MOST_ENTRIES]
        limited = [key.name for key in keys if key.max_concurrency is not None]
        return UsageReport(
            source=self._source,
            serial=self._unstored[oldest[-1]] if oldest else 0,
            entries=[self._entries[entry_id] for entry_id in oldest],
            open_requests={name: self._open[name] for name in limited if self._open[name]},
        )

    def _forget_stored(self, stored: int) -> None:
        """Yesterday's entries stay, in case the clock is set back."""
        self._unstored = {entry_id: serial for entry_id, serial in self._unstored.items() if serial > stored}
        yesterday = self._now().date() - timedelta(days=1)
        for past in [each for each in self._entries if each.day < yesterday and each not in self._unstored]:
            del self._entries[past], self._tokens[past.day, past.key]
            self._unwritten.discard(past)


def _out_of_tokens(key: KeyLimits, used: int, now: datetime) -> DailyTokensExceeded:
    midnight = now.replace(hour=0, minute=0, second=0, microsecond=0) + timedelta(days=1)
    error = DailyTokensExceeded(
        f"the key {key.name} has used {used} tokens today, and its tokens_per_day is {key.tokens_per_day}; "
        f"try again at {midnight:%Y-%m-%dT%H:%M:%SZ}"
    )
    error.retry_after = math.ceil((midnight - now).total_seconds())
    return error
