"""How long `deploy` and `scale` wait, against a simulated pool on its virtual clock."""

from datetime import timedelta

import msgspec
import pytest

from gpud.cli.waiting import BLIP_SECONDS, wait_for_model
from gpud.errors import GpudError, NotFound
from gpud.http import Unreachable
from tests.support.simulation import Pool


class Scene(Pool):
    """It answers as the API does, and is the command's client."""

    def __init__(self):
        super().__init__()
        self.script, self.away = {}, False
        """What happens, by time."""

    def call(self, method, *arguments, **query):
        if method != "GET":
            return super().call(method, *arguments)
        if self.away:
            raise Unreachable("cannot reach it")
        collection = arguments[0].split("/")[3]
        if collection == "models":
            return msgspec.to_builtins(self.model("m"))
        lists = {"workers": map(self.worker, self.machines), "instances": self.instances()}
        items = msgspec.to_builtins(list(lists.get(collection, self.store.events.last(1000))))
        filters = {key: value for key, value in query.items() if key not in ("page", "per_page", "last")}
        items = [item for item in items if filters.items() <= item.items()]
        return {"items": items, "pagination": {"total": len(items)}}

    def sleep(self, _seconds):
        self.run(self.tick)
        self.script.pop(self.now, lambda: None)()

    def wait(self):
        return wait_for_model(self, msgspec.to_builtins(self.model("m")), lambda: self.now, self.sleep)


@pytest.fixture
def scene():
    made = Scene()
    made.join(30).speed = 1
    made.deploy("m", 12)
    return made


@pytest.mark.parametrize("seconds", [7, 20])
def test_it_waits_for_a_worker_that_is_briefly_silent(scene, seconds):
    machine = scene.machines["w1"]
    scene.script = {1: lambda: setattr(machine, "frozen", True), 1 + seconds: machine.mend}
    assert (scene.wait()["state"], scene.script) == ("ready", {})


def test_it_waits_through_a_restart_of_the_controller(scene):
    def back():
        scene.restart()
        scene.away = False

    scene.script = {1: lambda: setattr(scene, "away", True), 4: back}
    assert (scene.wait()["state"], scene.script) == ("ready", {})


def test_it_gives_up_on_a_controller_that_stays_away(scene):
    scene.script = {1: lambda: setattr(scene, "away", True)}
    with pytest.raises(Unreachable):
        scene.wait()
    assert BLIP_SECONDS < scene.now < BLIP_SECONDS + 3


def test_it_gives_up_on_a_worker_that_stays_away_and_does_not_wait_for_one_long_gone(scene):
    scene.script = {1: lambda: scene.machines["w1"].power(False)}
    with pytest.raises(GpudError, match=r"no ready worker.*\ngpud keeps trying"):
        scene.wait()
    assert BLIP_SECONDS < scene.now < BLIP_SECONDS + 10
    scene.state.liveness.health[1].heartbeat_at -= timedelta(hours=1)
    began = scene.now
    with pytest.raises(GpudError, match="no ready worker"):
        scene.wait()
    assert scene.now - began < 2


@pytest.mark.parametrize(("reason", "told"), [("'awq' is not supported", "'awq' is not"), ("", "m was removed")])
def test_a_model_that_the_controller_deletes_fails_with_the_cause(scene, reason, told):
    record = msgspec.to_builtins(scene.model("m"))
    with scene.store.transaction(), scene.store.events.because(reason):
        scene.store.models.remove(scene.store.models.named("m"))
    with pytest.raises(GpudError, match=told) as caught:
        wait_for_model(scene, record)
    assert not isinstance(caught.value, NotFound) and "keeps trying" not in str(caught.value)
