"""The coordinator ends with exactly the serving instances, whatever is lost on the way."""

import random

import pytest
from msgspec.structs import replace

from gpud.config import Coordinator
from gpud.control.coordinators.announced import Announcement, AnnouncementRecord, Entry, Sight, advance
from gpud.control.coordinators.announcer import Announcer
from tests.support.coordinator import Motor, Wire
from tests.support.simulation import Pool


class Scene:
    def __init__(self, folder, generation=2, fate=lambda: "arrives", **settings):
        self.pool, self.motor = Pool(folder), Motor(generation)
        self.wire = Wire.of(Coordinator(url="router.invalid", generation=generation, **settings))
        self.wire.connect(self.motor, fate)
        self.heard, refresh = [], self.motor.refresh
        self.motor.refresh = lambda body: self.heard.append(body["event"]) or refresh(body)
        self.restart()

    def restart(self):
        self.pool.restart()
        self.announcer = Announcer(self.wire, self.pool.store, lambda: self.pool.now)

    def run(self, seconds, probing=True):
        def turn():
            self.announcer.observe(self.pool.state.world(), self.pool.state.notes())
            if probing:
                self.announcer.probe()
            self.announcer.send()

        self.pool.run(seconds, turn)

    def ids(self, state):
        return {instance.id for instance in self.pool.instances() if instance.state == state}


def split(scene):
    """An instance on one machine, with experts that only the other has room for."""
    scene.pool.join(3), (holder := scene.pool.join(2.5))
    scene.pool.deploy("m", 2)
    scene.run(5)
    assert scene.motor.active.keys() == scene.ids("running") != set()
    return holder


@pytest.mark.parametrize("generation", [1, 2, 3])
@pytest.mark.parametrize("seed", range(12))
def test_after_any_history_it_has_exactly_the_serving_instances(tmp_path, generation, seed):
    chance, fates = random.Random(seed), ["arrives"] * 5 + ["is lost", "reply is lost", "is late"]
    scene = Scene(tmp_path, generation, lambda: chance.choice(fates))
    pool, ran = scene.pool, set()
    machines = [pool.join(size) for size in (3, 3, 3, 2.5, 2.5)]
    pool.deploy("m", 4, replicas=2)

    def delete():
        with pool.store.transaction():
            for row in list(pool.store.instances)[:1]:
                pool.store.instances.remove(row)

    def deliver_late():
        if scene.wire.late:
            scene.motor.refresh(scene.wire.late.pop(chance.randrange(len(scene.wire.late))))

    deeds = [delete, deliver_late, deliver_late, scene.restart, scene.motor.restart]
    deeds += [lambda: pool.change("m", replicas=chance.randrange(4))]
    deeds += [lambda: pool.goodbye(chance.choice(machines)), lambda: chance.choice(machines).power(True)]
    deeds += [lambda: [machine.power(True) for machine in machines if not machine.on]] * 2
    for _ in range(40):
        chance.choice(deeds)()
        for _ in range(chance.choice([1, 2, 8])):
            scene.run(0.5)
            ran |= scene.ids("running")
            assert scene.motor.active.keys() <= ran, "an instance that never ran was announced"
    fates[:] = ["arrives"]
    while scene.wire.late:
        deliver_late()
    scene.run(30)
    assert scene.motor.active.keys() == scene.ids("running")
    assert scene.motor.paused.keys() <= scene.ids("paused")


def test_a_pause_is_undone_even_if_the_coordinator_restarts_in_it(tmp_path):
    holder = split(scene := Scene(tmp_path, set_seconds=0))
    for restart in (False, True):
        scene.pool.goodbye(holder)
        scene.run(2)
        assert (scene.motor.active, scene.motor.paused.keys()) == ({}, scene.ids("paused"))
        if restart:
            scene.motor.restart()
        holder.power(True)
        scene.run(4)
        assert (scene.motor.active.keys(), scene.motor.paused) == (scene.ids("running"), {}) != (set(), {})


def test_gpud_restarts_without_a_word_but_the_set_and_keeps_what_it_could_not_send(tmp_path):
    fate = ["arrives"]
    holder = split(scene := Scene(tmp_path, fate=lambda: fate[0], set_seconds=0))
    scene.heard.clear()
    holder.connected = False  # so that it reports late
    scene.restart()
    scene.run(2)
    holder.connected = True
    scene.run(2)
    assert scene.heard == ["set"]

    fate[0] = "is lost"
    scene.pool.goodbye(holder)
    scene.run(2)
    scene.restart()
    fate[0] = "arrives"
    scene.run(2)
    assert scene.heard[1] == "pause"
    assert scene.motor.paused.keys() == scene.ids("unknown") != set()
    scene.run(4)  # until the holder counts as silent
    assert scene.motor.paused.keys() == scene.ids("paused") != set()


def test_a_pause_that_a_full_disk_and_a_restart_would_forget_is_sent_as_a_del(tmp_path):
    holder = split(scene := Scene(tmp_path, set_seconds=0))
    scene.pool.goodbye(holder)
    scene.pool.run(2)
    scene.pool.store.db.execute("PRAGMA query_only = 1")
    scene.announcer.observe(scene.pool.state.world(), scene.pool.state.notes())
    scene.announcer.send()
    assert (scene.heard[-1], scene.motor.active, scene.motor.paused) == ("del", {}, {})
    scene.pool.store.db.execute("PRAGMA query_only = 0")
    scene.restart()
    holder.power(True)
    scene.run(8)
    assert (scene.motor.active.keys(), scene.motor.paused) == (scene.ids("running"), {}) != (set(), {})


def test_a_set_follows_first_contact_a_turn_to_not_ready_and_two_missed_probes(tmp_path):
    fate = ["arrives"]
    split(scene := Scene(tmp_path, fate=lambda: fate[0], set_seconds=0))
    assert scene.heard == ["set", "add"]
    for missed, sets in ((1, 0), (2, 1)):
        scene.heard.clear()
        fate[0] = "is lost"
        scene.run(0.5 * missed)
        fate[0] = "arrives"
        scene.run(5)
        assert scene.heard == ["set"] * sets
    scene.heard.clear()
    scene.motor.restart()
    scene.run(5)
    assert (scene.heard, scene.motor.active.keys()) == (["set"], scene.ids("running"))
    scene.heard.clear()
    scene.pool.change("m", replicas=0)
    scene.run(20)
    assert (scene.heard.count("set"), scene.motor.active, scene.motor.paused) == (1, {}, {})


def test_the_periodic_set_repairs_a_restart_that_no_probe_saw_and_is_logged_once(tmp_path, caplog):
    caplog.set_level("INFO", "gpud")
    split(scene := Scene(tmp_path))
    scene.motor.restart()
    scene.run(10, probing=False)
    assert scene.motor.active.keys() == scene.ids("running")
    assert caplog.text.count(": set m-0") == 1


def test_it_stays_with_the_model_that_was_the_only_one(tmp_path):
    scene = Scene(tmp_path)
    scene.pool.join(20)
    for name in ("first", "second"):
        scene.pool.deploy(name, 2)
        scene.run(5)
    scene.restart()
    scene.run(5)
    assert [instance["model_name"] for instance in scene.motor.active.values()] == ["first"]


def test_a_refused_message_holds_up_nothing(tmp_path, caplog):
    holder = split(scene := Scene(tmp_path, set_seconds=0))
    scene.motor.generation = 1
    scene.pool.goodbye(holder)
    scene.run(3)
    assert scene.motor.active == {}
    assert "is its generation 2?" in caplog.text


@pytest.mark.parametrize("generation", [1, 2, 3])
def test_a_retiring_instance_stays_announced_until_it_has_gone(tmp_path, generation):
    scene = Scene(tmp_path, generation)
    machines = [scene.pool.join(20), scene.pool.join(20)]
    scene.pool.deploy("m", 2, replicas=2)
    scene.run(5)
    for machine in machines:
        machine.busy = True
    scene.pool.change("m", replicas=1)
    scene.run(10)
    assert len(scene.ids("paused")) == 1 and len(scene.motor.active) == 2
    for machine in machines:
        machine.busy = False
    scene.run(2)
    assert scene.motor.active.keys() == scene.ids("running") and len(scene.motor.active) == 1
    assert "pause" not in scene.heard


def test_an_instance_that_waits_for_experts_is_paused_only_once_no_stream_can_be_cut(tmp_path):
    holder = split(scene := Scene(tmp_path))
    head = scene.pool.machines["w1"]
    quiet = head.status
    head.status = lambda: replace(quiet(), instances=[replace(each, streaming=True) for each in quiet().instances])
    scene.run(2)
    scene.pool.goodbye(holder)
    scene.run(5)
    assert scene.motor.active.keys() == scene.ids("paused") != set()
    head.status = quiet
    scene.run(2)
    assert (scene.motor.active, scene.motor.paused.keys()) == ({}, scene.ids("paused"))


def test_an_instance_does_not_evict_one_of_its_name_that_is_still_finishing():
    old, new = Sight(Entry(1, "m-0", "m", "a:1"), "active"), Sight(Entry(2, "m-0", "m", "b:1"), "active")
    record = advance(advance(AnnouncementRecord(), {1: old}), {1: old, 2: new})
    assert [told.entry.name for told in record.told.values()] == ["m-0", "m-0.2"]
    assert advance(record, {2: new}).outbox == [Announcement("del", [old.entry])]


def test_an_id_that_the_coordinator_has_from_elsewhere_is_won_back(tmp_path):
    split(scene := Scene(tmp_path, 3))
    (number,), ports = scene.motor.active, scene.motor.ports()
    scene.motor.active[number] = scene.motor.active[number] | {"endpoints": {"x": {"0": {"business_port": "9"}}}}
    scene.run(5)
    assert scene.motor.ports() == ports
