import contextlib
import stat

import pytest

from gpud.control.decide.rows import ClusterRow
from gpud.control.etcd import membership
from gpud.control.etcd.client import Delete, EtcdFailure, Put
from gpud.control.etcd.log import LEADER, POOL
from gpud.control.etcd.membership import go_back
from gpud.control.restore import restore
from gpud.control.store.backup import ID_LEAP, archive
from gpud.control.store.store import DATABASE, Store
from gpud.errors import Conflict, Unauthorized
from gpud.tokens import IDENTITY, ensure_token
from tests.control.etcd.test_election import add

pytestmark = pytest.mark.slow


def add_alone(folder, name):
    """As a controller without etcd would."""
    folder.mkdir(exist_ok=True)
    go_back(folder)
    with contextlib.closing(Store(folder / DATABASE)) as store, store.transaction():
        row = store.clusters.add(ClusterRow(name=name, provider=""))
        return row.id, list(store.clusters.by_name)


def token(contender, role):
    return (contender.folder / f"{role}.token").read_text()


def wipe(etcd):
    etcd.client().transact({}, [Delete("/gpud/", "/gpud0")])


def test_only_the_admin_token_opens_a_guarded_pool(contender):
    first = contender("first", require_token=True)
    for given in ("", str(first.folder / "join.token")):
        with pytest.raises(Unauthorized, match=r"that pool's admin\.token with --token-file"):
            contender("second", token_file=given)
    second = contender("second", token_file=str(first.folder / "admin.token"))
    assert all(token(first, role) == token(second, role) for role in ("admin", "join", "scrape"))
    assert {stat.S_IMODE(path.stat().st_mode) for path in second.folder.iterdir()} == {0o600}


def test_a_pool_without_tokens_is_open_until_a_controller_wants_them(contender):
    contender("first"), contender("second")
    contender("first", require_token=True)
    with pytest.raises(Unauthorized):
        contender("third")


def test_a_token_that_is_replaced_at_one_controller_reaches_all(contender):
    first = contender("first", require_token=True).win()
    second = contender("second", token_file=str(first.folder / "admin.token"))
    before, store = token(first, "admin"), first.store
    (second.folder / "admin.token").unlink()
    second = contender("second")
    assert token(first.win(), "admin") == token(second, "admin") != before
    assert store.is_retired and not first.store.is_retired
    contender("third", token_file=str(second.folder / "admin.token"))


def test_another_pools_etcd_is_refused_and_nothing_is_disturbed(contender, etcd, tmp_path):
    first = contender("first").win()
    add_alone(tmp_path / "stranger", "own")
    before = etcd.contents()
    with pytest.raises(Conflict, match="belongs to another pool"):
        contender("stranger")
    assert etcd.contents() == before and add_alone(tmp_path / "stranger", "more")[1] == ["default", "own", "more"]

    wipe(etcd)
    assert "holds no pool" in first.step().election.outage
    with pytest.raises(Conflict, match="holds no pool"):
        contender("first")
    stranger = contender("stranger").win()
    first.election.lease.revoke()
    before = etcd.contents()
    assert "belongs to another pool" in first.step().election.outage and etcd.contents() == before
    first.election.lease.renew()  # as it might just before it notices
    assert not stranger.step().election.outage and not stranger.election.others


def test_what_gpud_did_not_write_counts_for_nothing(contender, etcd):
    first = contender("first")
    etcd.client().transact({}, [Put(LEADER, b"http://impostor.invalid")])
    assert "was not written by a controller of this pool" in first.step().election.outage
    assert first.election.leader is None
    etcd.client().transact({}, [Put(POOL, b"something else")])
    with pytest.raises(Conflict, match="was not written by gpud"):
        contender("second")


def test_going_back_takes_the_last_changes_and_can_be_undone(contender, tmp_path, monkeypatch):
    add_alone(tmp_path / "first", "alone")
    contender("first").close()
    second = contender("second").win()
    shared = add(second, "shared")
    with monkeypatch.context() as patch, pytest.raises(Conflict, match=r"others still run: http://second\.invalid"):
        patch.setattr(membership, "EXPIRY_SECONDS", 0)
        go_back(tmp_path / "first")
    second.close()
    assert add_alone(tmp_path / "first", "back") == (shared.id + 1, ["default", "alone", "shared", "back"])
    for start in (lambda: contender("second"), lambda: go_back(second.folder)):
        with pytest.raises(Conflict, match="has gone back to a single controller"):
            start()
    first = contender("first").win()
    assert contender("second").dump() == first.dump() and "back" in first.store.clusters.by_name


def test_going_back_without_etcd_skips_the_ids_that_it_may_have_missed(contender, monkeypatch):
    first, second = contender("first"), contender("second").win()
    first.close()
    add(second, "missed")
    second.close()

    def fail(*_):
        raise EtcdFailure("etcd is unavailable")

    with monkeypatch.context() as patch:
        patch.setattr(membership, "look", fail)
        assert add_alone(first.folder, "alone")[0] > ID_LEAP
        assert not contender("second").membership.has_reached_etcd  # which starts all the same
    with pytest.raises(Conflict, match="has this pool with other data"):
        contender("first")


def test_a_backup_is_restored_into_etcd_only_on_purpose(contender, etcd):
    first, second = contender("first").win(), contender("second")
    add(first, "saved")
    backup = archive(first.folder, with_tokens=True)
    later = add(first, "later")
    first.close(), second.step().close()
    restore(backup, first.folder)
    with pytest.raises(Conflict, match="etcdctl del --prefix /gpud/"):
        contender("first")
    wipe(etcd)
    first = contender("first").win()
    assert add(first, "next").id > later.id and "later" not in first.store.clusters.by_name
    assert contender("second").dump() == first.dump() and list(second.folder.glob("gpud.db.before-etcd-*"))


def test_a_controller_keeps_its_own_worker_when_it_is_given_the_leaders_backup(contender):
    first, second = contender("first").win(), contender("second")
    identities = [ensure_token(each.folder / IDENTITY) for each in (first, second)]
    first.close(), second.close()
    restore(archive(first.folder, with_tokens=True), second.folder)
    assert [ensure_token(each.folder / IDENTITY) for each in (first, second)] == identities


def test_an_etcd_that_has_lost_changes_is_not_followed(contender, etcd):
    first = contender("first").win()
    older = {key: value for key, value in etcd.contents().items() if key != LEADER and "members" not in key}
    add(first, "acknowledged")
    first.close()
    wipe(etcd)
    etcd.client().transact({}, [Put(key, value) for key, value in older.items()])
    with pytest.raises(Conflict, match="lacks the last 1 changes"):
        contender("first")
