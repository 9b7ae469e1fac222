"""`gpud restore` brings a backup back, but not the access that was taken away since."""

import io
import shutil
import tarfile

import pytest
from click.testing import CliRunner

from gpud.cli.backup import restore
from gpud.config import Coordinator
from gpud.control.coordinators.coordinators import Coordinators
from gpud.control.decide.rows import KeyRow
from gpud.control.keys import Keys
from gpud.control.store.backup import ID_LEAP, archive
from gpud.daemon.daemon import lock_folder
from gpud.errors import GpudError
from gpud.protocol.records import NewKey
from tests.support.coordinator import MotorServer
from tests.support.daemons import wait_for
from tests.support.simulation import Pool


def add_key(pool, name):
    with pool.store.transaction():
        return pool.store.keys.add(KeyRow(name=name, key_hash=name))


def put_back(backup, folder):
    result = CliRunner().invoke(restore, ["-", "--data-dir", str(folder)], input=backup, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture
def pool(tmp_path):
    """Its `backup` has the keys `kept` and `leaked`, two workers and a model. Then access is taken away."""
    made = Pool(tmp_path)
    made.join(20), made.join(10).power(False)
    made.deploy("m", 4)
    made.run(8)
    add_key(made, "kept"), (leaked := add_key(made, "leaked"))
    (tmp_path / "admin.token").write_text("old")
    made.backup = archive(tmp_path, with_tokens=True)
    with made.store.transaction():
        made.store.keys.remove(leaked)
    assert made.maintenance.delete("w2") is None
    (tmp_path / "admin.token").write_text("new")
    yield made
    made.store.close()


@pytest.mark.parametrize("pruned", [False, True])
def test_what_was_revoked_stays_so_and_no_id_is_used_again(pool, tmp_path, pruned):
    newest = 0
    for _ in range(2):
        pool.store.events.keep = 1 if pruned else 1000
        assert newest < (newest := add_key(pool, "later").id)
        pool.change("m", replicas=0)
        pool.store.close()
        said = put_back(pool.backup, tmp_path)
        assert "API key leaked was revoked" in said and "Worker w2 was deleted" in said
        assert "Valid API keys: kept." in said and "admin.token is not the backup's" in said
        pool.restart()
        pool.run(5)
        assert (list(pool.store.keys.by_name), list(pool.store.workers.by_name)) == (["kept"], ["w1"])
        assert (pool.model("m").state, (tmp_path / "admin.token").read_text()) == ("ready", "new")
    assert add_key(pool, "last").id > newest > ID_LEAP
    assert len(list(tmp_path.glob("gpud.db.before-restore-*/gpud.db"))) == 2


def test_a_key_that_an_older_database_never_had_does_not_count_as_revoked(pool, tmp_path):
    add_key(pool, "later")
    newer = archive(tmp_path, with_tokens=True)
    pool.store.close()
    put_back(pool.backup, tmp_path)
    assert "Valid API keys: kept, later." in put_back(newer, tmp_path)


def test_nor_does_it_on_a_standby_whose_events_were_pruned_long_ago(pool, tmp_path):
    pool.store.events.keep = 3
    add_key(pool, "early")
    put_back(archive(tmp_path, with_tokens=True), standby := tmp_path / "standby")
    add_key(pool, "later"), pool.join(10), pool.run(2)
    said = put_back(archive(tmp_path, with_tokens=True), standby)
    assert "Valid API keys: kept, early, later." in said and "was deleted" not in said


def test_a_deleted_worker_that_still_runs_stays_out_although_it_restarted_after_the_backup(pool, tmp_path):
    spare = pool.join(10)
    backup = archive(tmp_path, with_tokens=True)
    spare.power(True)
    pool.run(2)
    with pool.store.transaction():
        pool.store.remove_worker(pool.store.workers.named(spare.name))
    pool.store.close()
    assert f"Worker {spare.name} was deleted" in put_back(backup, tmp_path)
    pool.restart()
    pool.run(5)
    assert list(pool.store.workers.by_name) == ["w1"]


def test_what_was_paused_after_the_backup_is_resumed(tmp_path):
    pool = Pool(tmp_path)
    pool.join(3), (own := pool.join(2.5))  # for the instance, and for its experts
    pool.deploy("m", 2)
    pool.run(5)
    with MotorServer() as motor:
        backup = None
        for _ in range(2):
            (coordinators := Coordinators(pool.state)).follow([Coordinator(url=motor.url)])
            wait_for(lambda: motor.active)
            backup = backup or archive(tmp_path, with_tokens=True)
            coordinators.withdraw(own.id)
            coordinators.stop()
            assert not motor.active
            pool.store.close()
            put_back(backup, tmp_path)
            pool.restart()
            pool.run(2)


@pytest.mark.parametrize(
    ("found", "cause", "token"),
    [("nothing", "had no database", "old"), ("fresh", "another controller's", "old"), ("junk", "cannot be read", "x")],
)
def test_it_says_when_revocations_are_unknown(pool, tmp_path, found, cause, token):
    (folder := tmp_path / "other").mkdir()
    (folder / "admin.token").write_text("x")
    if found == "fresh":
        Pool(folder).store.close()
    elif found == "junk":
        (folder / "gpud.db").write_bytes(b"junk" * 1000)
    (folder / "gpud.db-wal").write_bytes(b"stale")
    said = put_back(pool.backup, folder)
    assert cause in said and "Revoke API keys" in said and "Valid API keys: kept, leaked." in said
    assert ((folder / "admin.token").read_text(), list(folder.glob("gpud.db-*"))) == (token, [])
    assert (folder / "gpud.db").stat().st_mode & 0o777 == 0o600


def tar_of(name, data):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        (member := tarfile.TarInfo(name)).size = len(data)
        tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def test_a_bad_archive_or_a_running_daemon_changes_nothing(pool, tmp_path):
    pool.store.close()
    with lock_folder(tmp_path), pytest.raises(GpudError, match="in use by another gpud"):
        put_back(pool.backup, tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for backup, cause in [
        (b"", "not a whole tar archive"),
        (pool.backup[:5000], "not a whole tar archive"),
        (tar_of("../gpud.db", b"x"), "has no gpud.db"),
        (tar_of("gpud.db", b"junk" * 1000), "of no use"),
    ]:
        with pytest.raises(GpudError, match=cause):
            put_back(backup, tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("between", ["an older backup", "another controller's", "a damaged database"])
def test_no_series_of_restores_revives_a_key(tmp_path, between):
    (other := tmp_path / "other").mkdir()
    Pool(other).store.close()
    pool = Pool(tmp_path, data_dir=str(tmp_path))
    older, keys = archive(tmp_path, with_tokens=True), Keys(pool.state)
    keys.create(NewKey(name="kept")), keys.create(NewKey(name="leaked"))
    newer = archive(tmp_path, with_tokens=True)
    keys.revoke("leaked")
    pool.store.close()
    if between == "a damaged database":
        (tmp_path / "gpud.db").write_bytes(b"junk" * 1000)
    else:
        put_back(older if between == "an older backup" else archive(other, with_tokens=True), tmp_path)
    for replaced in tmp_path.glob("gpud.db.before-restore-*"):
        shutil.rmtree(replaced)
    said = put_back(newer, tmp_path)
    assert "API key leaked was revoked" in said and "Valid API keys: kept." in said


def test_nor_a_key_or_a_worker_of_which_only_a_replaced_database_knows(tmp_path):
    """Release 0.1.0 kept no list of revoked keys."""
    pool = Pool(tmp_path)
    older = archive(tmp_path, with_tokens=True)
    leaked, _ = add_key(pool, "leaked"), pool.join(10)
    newer = archive(tmp_path, with_tokens=True)
    with pool.store.transaction():
        pool.store.keys.remove(leaked)
        pool.store.remove_worker(pool.store.workers.named("w1"))
    pool.store.close()
    put_back(older, tmp_path)
    said = put_back(newer, tmp_path)
    assert "Valid API keys: none." in said and "Worker w1 was deleted" in said


def test_a_standby_learns_of_revocations_from_a_backup(tmp_path):
    pool = Pool(tmp_path, data_dir=str(tmp_path))
    (keys := Keys(pool.state)).create(NewKey(name="leaked"))
    older = archive(tmp_path, with_tokens=False)
    keys.revoke("leaked")
    put_back(archive(tmp_path, with_tokens=False), standby := tmp_path / "standby")
    (standby / "gpud.db").unlink()
    assert "Valid API keys: none." in put_back(older, standby)
