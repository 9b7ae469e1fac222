"""Daemons' ledgers and a controller's sum of them, with no threads."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from gpud.api.usage.journal import Journal
from gpud.api.usage.ledger import Ledger
from gpud.control.decide.rows import KeyRow
from gpud.control.store.store import Store
from gpud.control.usage import OPEN_SECONDS, PoolUsage
from gpud.engine.generation import TokenCounts
from gpud.errors import DailyTokensExceeded, TooManyOpenRequests, Unavailable
from gpud.protocol.usage import UsageQuery

TEN = TokenCounts(7, 0, 3)


class Pool:
    def __init__(self, folder):
        self.folder, self.seconds, self.loses_replies = folder, 0.0, False
        self.state = SimpleNamespace(store=Store(folder / "db"), clock=lambda: self.seconds)
        with self.state.store.transaction():
            row = KeyRow(name="k", key_hash="", tokens_per_day=20, max_concurrency=1)
            self.key = self.state.store.keys.add(row).limits
        self.restart()

    def restart(self):
        self.usage = PoolUsage(self.state)

    def send(self, report):
        reply = self.usage.report(report)
        if self.loses_replies:
            raise Unavailable("no reply")
        return reply

    def ledger(self, name, **options):
        return Ledger(Journal(self.folder / name), self.send, lambda: [self.key], **options)

    def tokens(self):
        return [row.total_tokens for row in self.usage.page(UsageQuery(), [])[0]]


@pytest.fixture
def pool(tmp_path):
    made = Pool(tmp_path)
    yield made
    made.state.store.close()


def test_nothing_is_lost_or_counted_twice_whoever_dies(pool):
    ledger = pool.ledger("a")
    ledger.add("k", "m", 1, TEN)
    ledger.report()
    pool.restart()  # before it had stored that
    pool.loses_replies = True
    ledger.report()
    assert pool.tokens() == [10]
    ledger.add("k", "m", 1, TEN)
    ledger.write()
    with (pool.folder / "a").open("a") as journal:
        journal.write('\n{"day": "20')
    for total in (30, 40):
        pool.restart()
        ledger = pool.ledger("a")
        ledger.add("k", "m", 1, TEN)
        ledger.write()
        ledger.report()
        assert pool.tokens() == [total]
    (requests, *_) = pool.usage.metrics()
    assert [sample.value for sample in requests.samples] == [4]


def test_a_journal_that_cannot_be_written_costs_no_request_and_catches_up(pool):
    ledger = pool.ledger("a")
    (pool.folder / "a").mkdir()
    ledger.add("k", "m", 1, TEN)
    ledger.write()
    (pool.folder / "a").rmdir()
    ledger.write()
    pool.ledger("a").report()
    assert pool.tokens() == [10]


def test_a_days_tokens_are_shared_by_all_daemons_and_come_back_at_midnight(pool):
    days = []
    here, there = pool.ledger("a", now=lambda: datetime.now(UTC) + timedelta(len(days))), pool.ledger("b")
    here.add("k", "m", 1, TEN)
    for _ in range(2):
        here.report()
        here.admit(pool.key)
        here.release(pool.key)
    there.add("k", "other", 1, TEN)
    there.report()
    pool.usage.store()
    pool.restart()
    here.report()
    with pytest.raises(DailyTokensExceeded, match="has used 20 tokens"):
        here.admit(pool.key)
    days.append(1)
    here.admit(pool.key)


@pytest.mark.parametrize("ending", ["it ends", "its daemon dies", "the controller dies"])
def test_a_request_at_one_daemon_holds_a_place_at_all(pool, ending):
    here, there = pool.ledger("a"), pool.ledger("b")
    there.admit(pool.key)
    there.report()
    here.report()
    for ledger in (here, there):
        with pytest.raises(TooManyOpenRequests):
            ledger.admit(pool.key)
    if ending == "it ends":
        there.release(pool.key)
        there.report()
    pool.seconds = OPEN_SECONDS if ending == "its daemon dies" else 0
    pool.loses_replies = ending == "the controller dies"
    here.report()
    here.admit(pool.key)
