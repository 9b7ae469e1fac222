import os
import sqlite3
import threading

import pytest
from sqlite_utils import Migrations

from gpud.control.decide.rows import ClusterRow, KeyRow
from gpud.control.etcd import election, term
from gpud.control.etcd.client import EtcdFailure, Get, Put
from gpud.control.etcd.log import HEAD, LOG
from gpud.control.store import migrations
from gpud.control.store.revocations import revoked
from gpud.errors import NotLeader, OutcomeUnknown, Unavailable
from tests.control.etcd.conftest import Contender
from tests.support.daemons import wait_for
from tests.support.etcd import EtcdCluster
from tests.support.simulation import model_row

pytestmark = pytest.mark.slow


def add(contender, name):
    with contender.store.transaction():
        return contender.store.clusters.add(ClusterRow(name=name, provider=""))


def add_model(contender, name, size):
    """With so many bytes that do not compress."""
    store = contender.store
    with store.transaction():
        model = store.models.add(model_row(name, 2))
        store.checkpoints.add_inventory(model.id, os.urandom(size))
        store.checkpoints.add_hashes(model.id, {f"extent {n}": os.urandom(32).hex() for n in range(300)})
    return model


def remove_model(contender, model):
    with contender.store.transaction():
        contender.store.remove_model(model)


def on_next_commit(contender, mishap):
    """`mishap` gets the call to etcd, and takes its place."""
    transact = contender.etcd.transact

    def once(conditions, then, *rest, **options):
        if not any(isinstance(each, Put) and each.key == HEAD for each in then):
            return transact(conditions, then, *rest, **options)
        del contender.etcd.transact
        return mishap(lambda: transact(conditions, then, *rest, **options))

    contender.etcd.transact = once


def test_a_standby_has_every_row_and_gives_out_no_id_again(contender):
    first, second = contender("first").win(), contender("second").step()
    add_model(first, "large", 4 * 2**20)  # beyond etcd's limits on a request, and on the operations in one
    remove_model(first, add_model(first, "gone", 10))
    with first.store.transaction():
        key = first.store.keys.add(KeyRow(name="k", key_hash="h"))
    second.step()
    one, two = add(first, "one"), add(first, "two")
    with first.store.transaction():
        first.store.keys.remove(key)
        for row, name in ((one, "spare"), (two, "one"), (one, "two")):
            first.store.clusters.change(row, name=name)
        first.store.clusters.remove(first.store.clusters.add(ClusterRow(name="brief", provider="")))
    assert second.step().dump() == first.dump() and not second.election.term
    assert revoked(second.folder) == {"h"}
    first.close()
    assert add(second.win(), "next").id == two.id + 2


def test_a_deposed_leader_changes_nothing(contender, etcd):
    first, second = contender("first").win(), contender("second")
    first.etcd.revoke(first.election.lease.valid)  # as if it had been frozen
    add(second.win(), "new")
    before = etcd.contents()
    for write in (lambda: add_model(first, "large", 2**20), lambda: add(first, "stale")):
        with pytest.raises(NotLeader, match="nothing was changed"):
            write()
    assert etcd.contents() == before and not first.store.models.by_id
    assert first.step().dump() == second.dump() and not first.election.term
    with pytest.raises(NotLeader):
        add(first, "retired")


@pytest.mark.parametrize("fate", ["arrived", "arrives late", "arrived twice"])
def test_a_commit_without_an_answer_is_settled_before_the_next(contender, fate):
    leader, standby, late = contender("leader").win(), contender("standby"), []

    def mishap(call):
        call() if fate != "arrives late" else late.append(call)
        if fate == "arrived twice":
            return call()
        raise EtcdFailure("timed out")

    on_next_commit(leader, mishap)
    if fate == "arrived twice":
        add(leader, "doubtful")
    else:
        with pytest.raises(OutcomeUnknown, match="may or may not have been made, since timed out"):
            add(leader, "doubtful")
        with pytest.raises(NotLeader):
            add(leader, "too early")
    leader.win()
    assert not any(call().succeeded for call in late)
    add(leader, "next")
    assert list(leader.store.clusters.by_name) == ["default", *["doubtful"][: not late], "next"]
    assert standby.step().dump() == leader.dump()


def test_a_commit_just_before_the_handover_is_not_taken_for_one_that_etcd_has_lost(contender, monkeypatch):
    first, second = contender("first").win(), contender("second").step()
    look = election.look

    def look_and_then_commit(*arguments):
        seen = look(*arguments)
        monkeypatch.setattr(election, "look", look)
        add(first, "last")
        return seen

    monkeypatch.setattr(election, "look", look_and_then_commit)
    first.election.resign()
    assert not first.step().election.term and not first.election.outage
    assert "last" in second.win().store.clusters.by_name


def test_leases_that_etcd_ends_early_are_no_outage(contender):
    """A member of etcd that has been frozen may do that as it wakes."""
    first, second = contender("first").win(), contender("second").step()
    for each in (first, second):
        each.etcd.revoke(each.election.lease.valid)
    for each in (first, second):
        each.election.step()
        assert not each.election.outage
    with pytest.raises(NotLeader):  # which is tried again
        add(first, "early")
    add(first.step(), "next")


def test_a_leader_whose_disk_fails_makes_way(contender, monkeypatch):
    first, second = contender("first").win(), contender("second")

    def fail(*_):
        raise sqlite3.OperationalError("database or disk is full")

    with monkeypatch.context() as patch, pytest.raises(OutcomeUnknown, match=r"etcd has the change.*disk is full"):
        patch.setattr(term, "write_head", fail)
        add(first, "made")
    monkeypatch.setattr(election, "LEASE_SECONDS", 3600)
    assert not first.step().election.term
    assert "made" in second.win().store.clusters.by_name


def test_the_lock_is_not_waited_for_while_etcd_is(contender):
    leader, waiting, answered = contender("leader").win(), threading.Event(), threading.Event()
    on_next_commit(leader, lambda call: waiting.set() or (answered.wait() and call()))
    (writer := threading.Thread(target=add, args=(leader, "slow"))).start()
    waiting.wait()
    assert not leader.store.lock_unless_etcd_is_slow()
    answered.set()
    writer.join()
    assert leader.store.lock_unless_etcd_is_slow()


def test_a_request_that_was_made_is_known_to_the_next_leader(contender, monkeypatch):
    first, second = contender("first").win(), contender("second")
    token = term.passed_on_request.set("made")
    add(first, "a")
    term.passed_on_request.reset(token)
    first.close()
    assert second.win().election.has_made("made") and not second.election.has_made("lost")

    def fail(*_):
        raise EtcdFailure("etcd is unavailable")

    monkeypatch.setattr(second.etcd, "transact", fail)
    with pytest.raises(OutcomeUnknown, match="may or may not have been made, since etcd is unavailable"):
        second.election.has_made("made")


def test_etcd_keeps_no_more_than_a_few_copies_of_the_database(contender, etcd, monkeypatch):
    monkeypatch.setattr(election, "MOST_BYTES", 2**19)
    leader, absent = contender("leader").win(), contender("absent")
    first_revision = leader.election.term.number
    for turn in range(8):
        model = add_model(leader, f"m{turn}", 2**20)
        leader.election.shorten_log()
        remove_model(leader, model)
    assert sum(map(len, etcd.contents().values())) < 5 * 2**20
    assert f"{LOG}{1:016}" not in etcd.contents()
    with pytest.raises(EtcdFailure, match="has been compacted"):
        leader.etcd.compact(first_revision)
    assert absent.step().dump() == leader.dump() and not list(absent.folder.glob("*.before-*"))


def test_a_full_etcd_is_named_and_loses_nothing(tmp_path):
    with EtcdCluster(tmp_path, "--quota-backend-bytes", 2**21) as etcd:
        leader, made = Contender(tmp_path / "leader", **etcd.settings).win(), []
        with pytest.raises(Unavailable, match="database space exceeded"):
            for turn in range(10_000):
                made.append(add_model(leader, f"m{turn}", 2**18).name)
        wait_for(lambda: "database space exceeded" in leader.step().election.outage)
        assert leader.etcd.transact({}, [Get(HEAD)]).found[0]
        assert set(made) <= leader.store.models.by_name.keys()


def test_a_newer_release_follows_an_older_leader_and_migrates_once_it_leads(contender, monkeypatch):
    older, old_standby = contender("older").win(), contender("old standby")
    newer_steps = Migrations("gpud")
    newer_steps._migrations = list(migrations.migrations._migrations)
    newer_steps(name="999_later")(lambda db: db.execute("ALTER TABLE events RENAME COLUMN name TO title"))
    add(older, "before")
    with monkeypatch.context() as patch:
        patch.setattr(migrations.migrations, "_migrations", newer_steps._migrations)
        newer = contender("newer").step()
        assert newer.dump() == older.dump()
        older.close()
        assert "before" in newer.win().store.clusters.by_name and "title" in newer.store.db["events"].columns_dict
        newer.close()
    assert not old_standby.step().election.term and "written by a newer gpud" in old_standby.election.outage
    assert "title" in "".join(old_standby.dump())
