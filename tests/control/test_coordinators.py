"""A coordinator's address stays trusted through the controller's start and through a reload."""

from gpud.config import Coordinator
from gpud.control.announcer import Announcer
from gpud.control.coordinators import Coordinators
from tests.support.coordinator import MotorServer
from tests.support.simulation import Pool

TRUSTED = [("192.0.2.0/24", "m")]


def test_no_target_lacks_the_trusted_networks(tmp_path, monkeypatch):
    pool, during = Pool(tmp_path), []
    pool.deploy("m", 2)
    coordinators, stop = Coordinators(pool.state), Announcer.stop

    def stop_during_a_pass(announcer, patience):
        stop(announcer, patience)
        coordinators.observe()
        during.append(pool.state.credentials().trusted)

    monkeypatch.setattr(Announcer, "stop", stop_during_a_pass)
    with MotorServer() as motor:
        for set_seconds in (3, 5):
            coordinators.follow([Coordinator(url=motor.url, allow_from=("192.0.2.0/24",), set_seconds=set_seconds)])
            assert pool.state.credentials().trusted == TRUSTED
        assert during == [TRUSTED]
        coordinators.follow([])
    assert pool.state.credentials().trusted == []
