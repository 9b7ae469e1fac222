"""Coordinators through the controller's start, a reload and its stop."""

import pytest

from gpud.config import Coordinator
from gpud.control.coordinators.announcer import Announcer
from gpud.control.coordinators.coordinators import Coordinators
from tests.support.coordinator import MotorServer
from tests.support.daemons import wait_for
from tests.support.simulation import Pool

TRUSTED = [("192.0.2.0/24", "m")]


def test_no_target_lacks_the_trusted_networks(tmp_path, monkeypatch):
    pool, during = Pool(tmp_path), []
    pool.deploy("m", 2)
    coordinators, stop = Coordinators(pool.state), Announcer.stop

    def stop_during_a_pass(announcer, patience):
        stop(announcer, patience)
        coordinators.observe(pool.state.world())
        during.append(coordinators.trusted)

    monkeypatch.setattr(Announcer, "stop", stop_during_a_pass)
    with MotorServer() as motor:
        for set_seconds in (3, 5):
            coordinators.follow([Coordinator(url=motor.url, allow_from=("192.0.2.0/24",), set_seconds=set_seconds)])
            assert coordinators.trusted == TRUSTED
        assert during == [TRUSTED]
        coordinators.follow([])
    assert coordinators.trusted == []


@pytest.mark.parametrize(("own", "told"), [("w1", "del"), ("w2", "pause")])
def test_what_stops_with_the_controllers_own_worker_is_withdrawn_and_comes_back(tmp_path, own, told):
    pool = Pool(tmp_path)
    pool.join(3), pool.join(2.5)  # for the instance, and for its experts
    pool.deploy("m", 2)
    pool.run(5)
    placements = pool.placements()
    with MotorServer() as motor:
        for _ in range(2):
            (coordinators := Coordinators(pool.state)).follow([Coordinator(url=motor.url)])
            wait_for(lambda: motor.active)
            coordinators.withdraw(pool.machines[own].id)
            assert (motor.changes()[-1], motor.active) == ((told, [1]), {})
            coordinators.stop()
            pool.restart()
            pool.run(2)
    assert pool.placements() == placements
