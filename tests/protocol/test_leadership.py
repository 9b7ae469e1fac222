import pytest

from gpud.errors import NotLeader
from gpud.protocol.leadership import Allegiance, Leadership
from gpud.worker.controllers import Controllers


def claim(term, *controllers, founding="f", confirmed=True):
    return Leadership(founding=founding, term=term, controllers=controllers, confirmed=confirmed)


def test_a_worker_goes_to_each_new_leader_once_and_never_back_to_an_old_one():
    allegiance = Allegiance(["proxy"])
    allegiance.hear(claim(5, "a", "b"))
    assert allegiance.in_turn() == ["a", "b", "proxy"]
    allegiance.give_up("a"), allegiance.give_up("a")
    allegiance.hear(claim(5, "a", "b"))
    assert allegiance.url == "b"  # which passes its calls on
    allegiance.hear(claim(9, "c"))
    assert allegiance.in_turn() == ["c", "a", "b", "proxy"]
    with pytest.raises(NotLeader, match="the controller at a no longer leads"):
        allegiance.hear(claim(5, "a", "b"))
    allegiance.hear(None)
    allegiance.hear(claim(2, "a", founding="after a restore"))
    assert allegiance.url == "a"


def test_a_leader_that_is_out_of_touch_with_etcd_sends_its_workers_looking():
    allegiance = Allegiance(["a"])
    allegiance.hear(claim(5, "a", "b", confirmed=False))
    assert allegiance.url == "b"


def test_what_was_learned_outlasts_a_restart_but_not_another_join(tmp_path):
    Controllers(["a"], tmp_path).hear(claim(5, "b", "a"))
    restarted = Controllers(["a"], tmp_path)
    assert restarted.allegiance.urls == ["a", "b"]
    with pytest.raises(NotLeader):
        restarted.hear(claim(4, "a"))
    assert Controllers(["elsewhere"], tmp_path).allegiance.urls == ["elsewhere"]
