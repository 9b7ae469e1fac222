"""What requests know of the pool."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from gpud.config import Settings
from gpud.control.controller import Controller
from gpud.control.store import store
from gpud.errors import NotFound, Unavailable
from gpud.protocol import wire
from gpud.protocol.directory import Directory
from gpud.protocol.records import NewKey
from gpud.tokens import INFER
from tests.support.simulation import Pool, model_row, worker_row


@pytest.fixture
def pool():
    made = Pool()
    made.machine = made.join(10)
    made.deploy("m", 4)
    made.run(4)
    ((made.server,), ()) = made.directory().servers("m")
    return made


@pytest.fixture
def controller(tmp_path):
    """None of its threads runs."""
    made = Controller(Settings(data_dir=str(tmp_path), worker=False))
    yield made
    made.stop()
    made.close()


def test_a_missed_ping_cuts_no_stream_and_refuses_no_request_until_the_grace_ends(pool):
    pool.machine.reachable = False
    pool.fleet.probe()
    pool.run(pool.settings.grace_seconds - 1)
    assert pool.worker("w1").state == "unreachable"
    assert (pool.directory().servers("m"), pool.directory().is_lost(pool.server)) == ([[], [pool.server]], False)
    pool.run(2)
    assert pool.directory().is_lost(pool.server)


def test_missed_heartbeats_do(pool):
    pool.machine.frozen = True
    pool.run(pool.settings.missed_heartbeats + 1)
    assert pool.directory().is_lost(pool.server)
    with pytest.raises(Unavailable, match="m is pending"):
        pool.directory().servers("m")


def test_requests_wait_for_an_instance_that_restarts_but_not_for_one_that_keeps_failing(pool):
    def entry():
        return pool.directory().models["m"]

    pool.machine.starts_fail = True
    pool.machine.power(True)
    pool.run(2)
    assert entry().outage and entry().starting
    pool.run(30)
    for _ in range(400):
        pool.run(1)
        assert entry().outage and not entry().starting


def test_it_is_plain_data(pool):
    assert wire.decode(wire.encode(pool.directory()), Directory) == pool.directory()


def test_a_request_takes_no_lock_and_sees_each_change_that_was_answered(controller):
    def request():
        with pytest.raises(Unavailable, match="m is pending"):
            controller.directory.servers("m")
        return controller.role_of(key)

    rows, key = controller._state.store, controller.keys.create(NewKey(name="k")).key
    with rows.transaction():
        rows.models.add(model_row("m", 4))
    with ThreadPoolExecutor() as threads, rows.transaction():  # as on a disk that has stalled
        assert threads.submit(request).result(30) == INFER
    controller.keys.revoke("k")
    controller.catalog.remove("m")
    assert controller.role_of(key) is None
    with pytest.raises(NotFound):
        controller.directory.servers("m")


def test_only_the_newest_dismissals_are_kept(pool, monkeypatch):
    monkeypatch.setattr(store, "MOST_DISMISSALS", 2)
    with pool.store.transaction():
        for name in "abc":
            pool.store.remove_worker(pool.store.workers.add(worker_row(name, {"cpu": 1})))
    assert list(pool.store.dismissals.by_name) == ["b", "c"]
