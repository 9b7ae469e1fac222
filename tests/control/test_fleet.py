"""The exchange, when reports come late or out of order."""

import pytest

from gpud.control.rebalancer import Rebalancer
from gpud.errors import Unavailable
from tests.support.simulation import Pool


@pytest.fixture
def pool():
    made = Pool()
    yield made
    made.store.close()


@pytest.mark.parametrize("restart", [False, True])
def test_a_report_that_was_overtaken_does_not_leave_its_status_behind(pool, restart):
    machine, late = pool.join(30), []

    def time_out(*call):
        late.append(call)
        raise Unavailable("timed out")

    pool.deploy("m", 12)
    pool.run(1)
    machine.follow()
    machine.sync(time_out)
    pool.run(3)
    assert late[0][-1].status != machine.status()
    if restart:
        pool.restart()
    pool.call(*late[0])
    pool.run(1)
    assert pool.state.liveness.health[machine.id].status == machine.status()


def test_a_goodbye_counts_when_it_is_the_first_word_to_a_restarted_controller(pool):
    machine = pool.join(30)
    pool.restart()
    pool.goodbye(machine)
    assert (pool.worker("w1").state, pool.worker("w1").state_message) == ("not_ready", "it was stopped")


def test_tokens_that_are_reported_for_an_outside_engine_are_ignored(pool):
    machine = pool.join(30)
    pool.deploy("m", 4, backend="vllm")
    machine.tokens = {1: {0: 1000}}
    pool.run(3)
    assert (pool.traffic.recent(1), Rebalancer(pool.state, pool.traffic).rebalance("m", False).moves) == (None, [])


def test_a_heartbeat_counts_while_a_commit_waits_for_etcd_and_its_news_follows(pool, monkeypatch):
    machine = pool.join(30)
    pool.deploy("m", 12)
    pool.run(1)
    machine.follow()
    health, pool.now = pool.state.liveness.health[machine.id], pool.now + 1
    with monkeypatch.context() as patch:
        patch.setattr(pool.store, "lock_unless_etcd_is_slow", lambda: False)
        machine.sync(pool.call)
    assert health.beat_at == pool.now and health.status != machine.status()
    machine.sync(pool.call)
    assert health.status == machine.status()


def test_a_new_leader_finds_at_once_the_worker_that_died_with_the_old_one(pool):
    dead, frozen, living = pool.join(30), pool.join(30), pool.join(30)
    pool.run(2)
    dead.power(False)
    frozen.frozen = True
    pool.restart()
    pool.fleet.call_roll()
    states = [pool.state.liveness.health[machine.id].state for machine in (dead, frozen, living)]
    assert states == ["unreachable", "ready", "ready"]
