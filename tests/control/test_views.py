"""No state, figure, metric or event claims what the controller does not know."""

import pytest

from gpud.control.decide import views
from gpud.control.metrics import FleetMetrics
from tests.support.simulation import TICK, Pool


@pytest.fixture
def pool():
    """The model `m` on w1 and w2, with two copies. w3 is idle."""
    made = Pool()
    for budget in (30, 20, 19):
        made.join(budget)
    made.deploy("m", 12, expert_copies=2)
    made.run(8)
    assert made.model("m").state == "ready"
    yield made
    made.store.close()


def copies(pool):
    found = views.experts(pool.state.world(), pool.store.models.named("m"), {}).experts
    return {(copy.worker, copy.state) for expert in found for copy in expert.copies}


def series(pool, name):
    metrics = FleetMetrics(pool.state)
    metrics.refresh()
    return [line for line in metrics.text().decode().splitlines() if line.startswith(name + "{")]


def test_a_silent_worker_shows_no_figures_until_it_is_back(pool):
    def figures():
        worker = pool.worker("w1")
        counts = [line for line in series(pool, "gpud_worker_experts") if '"w1"' in line]
        return worker.devices[0].state, worker.devices[0].used_bytes, worker.experts.loaded, len(counts)

    assert figures() == ("ready", 14_560_000, 12, 3)
    pool.machines["w1"].connected = False
    pool.run(6)
    assert figures() == ("unknown", 0, 0, 0)
    pool.machines["w1"].connected = True
    pool.run(TICK)
    assert figures() == ("ready", 14_560_000, 12, 3)


def test_after_a_restart_all_is_unknown_until_it_is_reported_and_no_event_tells_of_that(pool):
    pool.machines["w2"].power(False)
    pool.run(20)
    position = pool.store.events.last(1)[0].id
    pool.restart()
    pool.decide()
    cluster = views.cluster(pool.state.world(), pool.store.clusters.named("default"))
    records = [cluster, *map(pool.worker, pool.machines), pool.model("m"), *pool.instances()]
    assert {record.state for record in records} == {state for _, state in copies(pool)} == {"unknown"}
    assert pool.model("m").state_message == "waiting for a first report from worker w1 and 2 more"
    assert not pool.model("m").outage
    assert series(pool, "gpud_model_running_instances") == []
    assert series(pool, "gpud_model_experts_without_live_copy") == []

    pool.run(1)
    assert [pool.worker(name).state for name in pool.machines] == ["ready", "unknown", "ready"]
    assert (pool.model("m").state, copies(pool)) == ("ready", {("w1", "loaded"), ("w3", "loaded")})
    pool.run(20)
    assert pool.worker("w2").state_message == "no heartbeat since before the controller started"
    assert pool.store.events.after(position, 10) == []


def test_an_instance_whose_experts_are_not_reported_yet_is_not_said_to_be_paused():
    pool = Pool()
    pool.join(0, gpu=2.6)
    holder = pool.join(13)
    pool.deploy("m", 12)
    pool.run(8)
    pool.restart()
    holder.connected = False
    pool.run(2)
    assert (pool.placements(), pool.model("m").state) == ([("m-0", "w1", "unknown")], "unknown")
    pool.run(4)
    assert pool.placements() == [("m-0", "w1", "paused")]


def test_a_model_that_waits_for_memory_is_not_told_after_a_restart_that_it_has_no_worker(pool):
    pool.deploy("large", 500)
    pool.run(1)
    pool.restart()
    pool.decide()
    assert "first report" in pool.model("large").state_message and "first report" in pool.instances()[-1].state_message
    pool.run(1)
    assert pool.model("large").state == "pending" and "does not fit" in pool.model("large").state_message


def test_a_lost_copy_is_listed_until_it_is_replaced(pool):
    pool.machines["w2"].power(False)
    pool.machines["w3"].speed = 0
    pool.run(8)
    assert copies(pool) == {("w1", "loaded"), ("w2", "lost"), ("w3", "loading")}
    pool.machines["w3"].speed = 6
    pool.run(2)
    assert copies(pool) == {("w1", "loaded"), ("w3", "loaded")}


@pytest.mark.parametrize("backend", ["builtin", "vllm"])
def test_an_outage_differs_from_a_first_load(backend):
    pool, seen = Pool(), set()
    machine = pool.join(30)
    pool.deploy("m", 12, backend=backend)

    def note():
        seen.add(pool.model("m").outage)

    pool.run(8, note)
    assert (pool.model("m").state, seen) == ("ready", {False})
    machine.power(False)
    pool.run(20)
    pool.restart()
    pool.run(6)
    assert (pool.model("m").state, pool.model("m").outage) == ("pending", True)
    machine.power(True)
    pool.change("m", replicas=0)
    pool.run(3)
    pool.change("m", replicas=1)
    pool.run(8, note)
    assert (pool.model("m").state, seen) == ("ready", {False})
