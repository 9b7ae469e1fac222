import contextlib
import sqlite3

import pytest
from sqlite_utils import Database, Migrations

from gpud.control.coordinators.announced import Announcement, AnnouncementRecord, CoordinatorRow, Entry, Told
from gpud.control.decide import rows
from gpud.control.placement.allocation import DeviceRef, InstancePlacement
from gpud.control.placement.footprint import InstanceMemory
from gpud.control.store import migrations
from gpud.control.store.store import RowTable, Store
from gpud.errors import Conflict, GpudError, Unavailable
from gpud.protocol.expert_set import ExpertSet
from tests.support.simulation import model_row, worker_row


@pytest.fixture
def path(tmp_path):
    return tmp_path / "gpud.db"


@pytest.fixture
def store(path):
    """With a row of every kind, and texts that look like numbers or JSON."""
    with contextlib.closing(Store(path)) as made:
        with made.transaction():
            made.clusters.add(rows.ClusterRow(name="007", provider="bare-metal"))
            worker = made.workers.add(worker_row("1e3", {"cpu": 2**60}, **{"a.b": '"é"\n', "empty": ""}))
            made.workers.change(worker, cluster="007", maintenance=True, drain_failure='{"a": 1}')
            model = made.models.add(model_row("null", 14848, kv_cache_bytes=2**40, restart_on_error=False))
            made.models.add(model_row("downloading", 1, pinned=None, folder=None))
            placement = InstancePlacement(DeviceRef(worker.id, "cuda:1"), InstanceMemory(1, 2, 3, 4))
            made.instances.add(
                rows.InstanceRow(name="a", model=model.id, placement=placement, last_restart_at=rows.wall_time())
            )
            made.instances.add(rows.InstanceRow(name="b", model=model.id))
            for name, experts in (("many", ExpertSet.below(14848)), ("digits", ExpertSet(0x1E10))):
                made.assignments.add(
                    rows.AssignmentRow(name=name, model=model.id, device=placement.device, experts=experts)
                )
            made.keys.add(rows.KeyRow(name="key", key_hash="0012"))
            made.dismissals.add(rows.DismissalRow(name="boot"))
            told = AnnouncementRecord(
                "null", {7: Told(entry := Entry(7, "a", "null", "[::1]:1"))}, [Announcement("add", [entry])]
            )
            made.coordinators.add(CoordinatorRow(name="http://router.invalid", record=told))
        yield made


def contents(store):
    tables = {name: table for name, table in vars(store).items() if isinstance(table, RowTable)}
    assert all(table.by_name == {row.name: row for row in table} for table in tables.values())
    return {name: list(table) for name, table in tables.items()}


def on_disk(path, *steps):
    with contextlib.closing(Store(path, *steps)) as reopened:
        return contents(reopened)


def query(path, sql):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        return connection.execute(sql).fetchall()


def newer(step):
    steps = Migrations("gpud")
    for known in migrations.migrations.pending(Database(memory=True)):
        steps(name=known.name)(known.fn)
    steps(name="999_future")(step)
    return steps


def test_every_kind_of_row_survives_a_reopening(store, path):
    assert all(contents(store).values())
    assert on_disk(path) == contents(store)
    assert query(path, "PRAGMA journal_mode") == [("wal",)]


def test_the_id_of_a_removed_row_is_not_used_again(store, path):
    with store.transaction():
        store.keys.remove(old := store.keys.named("key"))
    with contextlib.closing(Store(path)) as reopened, reopened.transaction():
        assert reopened.keys.add(rows.KeyRow(name="key", key_hash="")).id == old.id + 1


@pytest.mark.parametrize(
    ("fail", "error"),
    [
        (lambda store: store.clusters.add(rows.ClusterRow(name="default", provider="")), Conflict),
        (lambda store: store.models.remove(store.models.named("null")), sqlite3.IntegrityError),
        (lambda store: store.keys.add(rows.KeyRow(name="large", key_hash="x" * 10**6)), Unavailable),
    ],
)
def test_a_failed_transaction_changes_neither_memory_nor_disk(store, path, fail, error):
    before = contents(store)
    store.db.execute("PRAGMA max_page_count = 100")  # a full disk
    with pytest.raises(error), store.transaction():
        store.workers.change(store.workers.named("1e3"), name="renamed")
        store.instances.remove(store.instances.named("a"))
        store.dismissals.add(rows.DismissalRow(name="another"))
        fail(store)
    assert contents(store) == on_disk(path) == before
    with store.transaction():
        store.dismissals.add(rows.DismissalRow(name="later"))
    assert on_disk(path) == contents(store)


def test_the_file_is_copied_before_a_migration_and_an_older_gpud_refuses_the_result(store, path):
    before = contents(store)
    store.close()
    assert list(path.parent.glob("*.before-*")) == []
    assert on_disk(path, newer(lambda db: db.execute("DELETE FROM keys"))) == before | {"keys": []}
    assert on_disk(path.with_name("gpud.db.before-999_future")) == before
    with pytest.raises(GpudError, match=r"written by a newer gpud \(migration 999_future\)"):
        Store(path)


def test_a_file_that_is_no_database_is_refused_and_left_alone(path):
    path.write_text("precious" * 100)
    with pytest.raises(GpudError, match="cannot open the database"):
        Store(path)
    assert path.read_text() == "precious" * 100
