"""A worker's copy of the directory."""

import stat
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpud.errors import Unavailable
from gpud.protocol.directory import DirectoryEntry, DirectoryUpdate, Members, Server
from gpud.protocol.wire import InstanceTarget, ModelTarget, Reply
from gpud.worker import directory
from gpud.worker.directory import DirectoryCopy

HERE, THERE = Server(id=1, name="a", address="a.invalid:1"), Server(id=2, name="b", address="b.invalid:1")
INSTANCE = InstanceTarget(
    id=7, name="m-0", attempt=0, device="cpu", context=64, kv_pages=4, step_tokens=8, claim_bytes=1
)
OWN = ModelTarget(id=1, name="m", aliases=["alias"], fingerprint="f", folder="m", instances=[INSTANCE])


def reply_with(**entry):
    models = {"m": DirectoryEntry(id=1, created=0, **entry)}
    parts = {"tokens": {2: "token"}, "aliases": {}, "awaited": frozenset([2]), "members": Members(secret=b"secret")}
    return Reply(interval=1, directory=DirectoryUpdate(version="v", models=models, **parts))


def test_it_outlasts_a_restart_in_a_private_file_and_not_a_deletion(tmp_path):
    def restarted():
        (copy := DirectoryCopy(tmp_path, None)).load()
        return copy.current

    copy = DirectoryCopy(tmp_path, None)
    copy.take(reply_with(running=(THERE,)), 0)
    (file := tmp_path / "directory.json").mkdir()
    copy.save()  # fails, and is tried again
    file.rmdir()
    copy.save()
    assert restarted() == copy.current and restarted().servers("m")[0][0].token == "token"
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    copy.forget()
    assert restarted().models == {}
    file.write_text("{damaged")
    assert restarted().models == {}


def test_its_own_instances_serve_with_no_directory_at_all():
    copy = DirectoryCopy(None, None)
    copy.set_own(HERE, [OWN], set())
    (), (server,) = copy.current.servers(copy.current.resolve("alias"))
    assert (server.id, server.instance, copy.current.is_lost(server)) == (1, "m-0", False)


def test_an_instance_that_has_started_since_the_controller_left_ends_an_outage():
    copy = DirectoryCopy(None, None)
    copy.take(reply_with(outage="m is loading"), 0)
    copy.set_own(HERE, [OWN], set())
    with pytest.raises(Unavailable, match="m is loading"):
        copy.current.servers("m")
    copy.set_own(HERE, [OWN], {INSTANCE.id})
    assert [server.id for server in copy.current.models["m"].listed] == [1]


def test_a_refresh_waits_for_an_exchange_that_began_after_it_unless_the_controller_is_away(monkeypatch):
    def exchange():
        copy.take(reply_with(outage="was on its way already"), began)
        time.sleep(0.05)
        copy.take(reply_with(running=(THERE,)), time.monotonic())

    monkeypatch.setattr(directory, "PATIENCE_SECONDS", 600)
    with ThreadPoolExecutor() as threads:
        copy, began = DirectoryCopy(None, lambda: threads.submit(exchange)), time.monotonic() - 1
        copy.refresh()
        assert copy.current.models["m"].running
    copy.note_absence()
    copy.refresh()  # an exchange would raise now
