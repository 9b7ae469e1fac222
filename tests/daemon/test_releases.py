"""The data that each release stored opens whole."""

import json
import shutil
import socket
import sqlite3
from contextlib import closing

import pytest

from gpud.control.store.store import Store
from gpud.protocol import wire
from gpud.tokens import token_hash
from tests.support.release import COLLECTIONS, RELEASES

REPORTED = {"state", "state_message", "ready_replicas", "progress", "experts", "heartbeat_at", "subordinate_workers"}
REPORTED |= {"used_bytes", "version", "command", "port"}
"""What follows from living workers, and so is not stored."""


def contains(found, saved):
    """A later release may add fields."""
    if isinstance(saved, dict):
        return all(contains(found[key], saved[key]) for key in saved.keys() - REPORTED)
    if isinstance(saved, list):
        return len(found) == len(saved) and all(map(contains, found, saved))
    return found == saved


@pytest.fixture(params=sorted(path.name for path in RELEASES.iterdir()))
def records(request, tmp_path):
    shutil.copytree(RELEASES / request.param, tmp_path, dirs_exist_ok=True)
    return json.loads((tmp_path / "records.json").read_text())


def test_a_controller_shows_every_record_and_takes_its_tokens(records, daemons):
    controller = daemons.start("controller", "--no-worker", require_token=True, heartbeat_seconds=600)
    controller.token = (controller.folder / "admin.token").read_text().strip()
    for name in COLLECTIONS:
        assert contains(controller.items(name), records[name]), name
    assert controller.record("benchmarks", "first").items() >= records["benchmark"].items()
    assert controller.call("GET", "/api/v1/events")["items"][: len(records["events"])] == records["events"]
    controller.token = records["key"]
    assert controller.get("/v1/models").ok


def test_a_worker_knows_the_keys_through_two_starts_without_its_controller(records, daemons):
    with socket.socket() as absent:
        absent.bind(("127.0.0.1", 0))
        worker = daemons.new("a", "--join", f"http://127.0.0.1:{absent.getsockname()[1]}", require_token=True)
        for _ in range(2):
            worker.start()
            statuses = []
            for worker.token in (records["key"], token_hash(records["key"])):
                statuses.append(worker.get("/v1/models").status_code)
            assert statuses == [200, 401] and worker.stop() == 0
    assert token_hash(records["key"]) not in (worker.folder / "target.json").read_text()


def test_what_the_api_does_not_show_is_there_too(records, tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "controller" / "gpud.db")) as db:
        for (table,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            assert db.execute(f"SELECT count(*) FROM {table}").fetchone()[0], f"{table} has no row to test"
    with closing(Store(path)) as store:
        (coordinator,), (instance,) = store.coordinators, store.instances
        assert coordinator.record.told.keys() == {instance.id}
        assert instance.placement == ((1, "cpu"), (128, 4, 128, 775424, False), ())
        assert store.models.named("outside").env == {"MODE": "quick"}
        assert store.models.named("pool").hot is not None
        assert sum(len(share.experts) for share in store.assignments if share.model == instance.model) == 32

    target = wire.decode((tmp_path / "a" / "target.json").read_bytes(), wire.Target)
    assert [model.name for model in target.models] == ["qwen3_moe", "pool"]
