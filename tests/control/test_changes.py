"""An operator's change cuts nothing, and one that cannot work changes nothing."""

import pytest

from gpud.config import Coordinator
from gpud.control.clusters import Clusters
from gpud.control.coordinators.announcer import Announcer
from gpud.control.models.catalog import Catalog
from gpud.errors import Conflict, NotFound
from gpud.protocol.records import ModelChange, NewCluster
from tests.support.coordinator import Motor, Wire
from tests.support.machine import MB
from tests.support.simulation import TICK, Pool


def serving(budgets, **fields):
    """Four experts of 1 MB, and instances of 2.56 MB."""
    pool = Pool(require_token=True)
    for budget in budgets:
        pool.join(budget, rack="a")
    pool.deploy("m", 4, **fields)
    pool.run(5)
    assert pool.model("m").state == "ready"
    return pool


def change(pool, **fields):
    Catalog(pool.state).change("m", ModelChange(**fields))


def set_busy(pool, busy):
    for machine in pool.machines.values():
        machine.busy = busy


def running(pool):
    """As the machines have it."""
    started = (pair for machine in pool.machines.values() for pair in machine.started.values())
    return sorted(target.name for target, state in started if state == "running")


@pytest.mark.parametrize(
    ("backend", "fields", "cause"),
    [
        ("builtin", {"kv_cache_bytes": 10**12}, r"needs .*TB.* has .*MB free"),
        ("builtin", {"kv_cache_bytes": 6 * MB, "replicas": 3}, r"needs .*MB.* has .*B free"),  # one would fit
        ("builtin", {"cluster": "empty"}, "no ready worker"),
        ("builtin", {"worker_selector": {"rack": "b"}}, "rack=b"),
        ("experts", {"worker_selector": {"rack": "b"}}, "rack=b"),
        ("experts", {"worker_selector": {"rack": "small"}}, r"needs .*MB.* has .*B free"),
        ("vllm", {"kv_cache_bytes": 10**12}, r"needs .*TB.* has .*MB free"),
        ("vllm", {"cluster": "empty"}, "no ready worker"),
    ],
)
def test_a_change_that_would_take_a_model_down_is_refused_and_touches_nothing(backend, fields, cause):
    pool = serving([7, 7], backend=backend, replicas=2)
    pool.join(1, rack="small")
    Clusters(pool.store).create(NewCluster(name="empty"))
    writes = pool.store.db.conn.total_changes
    with pytest.raises(Conflict, match=f"nothing was changed.*{cause}"):
        change(pool, **fields)
    assert pool.store.db.conn.total_changes == writes


def test_what_takes_nothing_away_may_wait_for_room():
    pool = serving([7])
    change(pool, replicas=2, expert_copies=2)
    pool.run(2)
    assert [state for _, _, state in pool.placements()] == ["running", "pending"]
    change(pool, replicas=0)
    pool.run(3)
    change(pool, replicas=1, worker_selector={"rack": "b"}, kv_cache_bytes=10 * MB)
    pool.run(3)
    assert pool.model("m").state == "pending"
    pool.join(20, rack="b"), pool.join(20, rack="b")
    pool.run(5)
    assert pool.model("m").state == "ready"


@pytest.mark.parametrize(("budget", "fewest"), [(14, 2), (7, 1)])
@pytest.mark.parametrize("backend", ["builtin", "vllm"])
def test_a_new_context_replaces_instances_first_where_there_is_room_and_else_in_turn(backend, budget, fewest):
    pool, servers = serving([budget, budget if backend == "vllm" else budget - 4], backend=backend, replicas=2), []

    def watch():
        servers.append(len(pool.directory().servers("m")[0]))

    set_busy(pool, True)
    change(pool, max_context=224)
    pool.run(10, watch)
    assert {"m-0", "m-1"} <= set(running(pool))
    set_busy(pool, False)
    pool.run(10, watch)
    assert [(i.name, i.state, i.max_context) for i in pool.instances()] == [(f"m-{n}", "running", 224) for n in (2, 3)]
    assert min(servers) == fewest


def test_the_last_instance_stays_when_its_replacement_does_not_start():
    pool = serving([7, 3], replicas=2)
    for machine in pool.machines.values():
        machine.starts_fail = True
    change(pool, max_context=224)
    pool.run(60)
    assert running(pool) == ["m-1"]


def test_a_removed_model_finishes_its_requests_with_its_remote_experts_while_its_name_is_used_again():
    pool = serving([3, 2.5, 2.5])
    holders, old = list(pool.machines.values()), pool.store.models.named("m").id
    set_busy(pool, True)
    Catalog(pool.state).remove("m")
    with pytest.raises(NotFound):
        pool.directory().servers("m")
    assert (pool.store.models.listed(), pool.instances()) == ([], [])
    told = pool.store.events.newest_id()
    pool.restart()
    pool.join(10)
    pool.deploy("m", 4)
    pool.run(10)
    assert (running(pool), pool.placements()) == (["m-0", "m-0"], [("m-0", "w4", "running")])
    assert sum(len(machine.has(old)) for machine in holders) == 4
    set_busy(pool, False)
    pool.run(4 * TICK)
    assert [machine.used("cpu") for machine in holders] == [0, 0, 0]
    assert [row.name for row in [*pool.store.models, *pool.store.instances]] == ["m", "m-0"]
    assert not [event for event in pool.store.events.after(told, 1000) if event.type.endswith("deleted")]


def test_a_removed_model_keeps_its_experts_for_a_forward_call():
    pool = serving([7], backend="experts")
    pool.state.forwarding.append(Catalog(pool.state).remove("m").id)
    pool.run(5)
    assert pool.machines["w1"].used("cpu") == 4 * MB
    pool.state.forwarding.clear()
    pool.run(2)
    assert pool.machines["w1"].used("cpu") == 0


def test_a_deleted_instance_finishes_its_requests_beside_its_replacement():
    pool = serving([10])
    set_busy(pool, True)
    Catalog(pool.state).delete_instance("m-0")
    pool.run(5)
    assert (running(pool), pool.placements()) == (["m-0", "m-1"], [("m-1", "w1", "running")])
    set_busy(pool, False)
    pool.run(2)
    assert running(pool) == ["m-1"]


def test_a_coordinator_keeps_a_removed_models_instance_until_its_requests_have_ended():
    pool, motor = serving([7]), Motor(3)
    wire = Wire.of(Coordinator(url="router.invalid", generation=motor.generation))
    wire.connect(motor, lambda: "arrives")
    announcer, (instance,) = Announcer(wire, pool.store, pool.state.clock), pool.store.instances

    def known_after(seconds):
        pool.run(seconds)
        announcer.observe(pool.state.world(), pool.state.notes())
        announcer.send()
        return motor.active.keys() | motor.paused.keys()

    assert known_after(1) == {instance.id}
    set_busy(pool, True)
    Catalog(pool.state).remove("m")
    pool.join(7)
    pool.deploy("m", 4)
    assert known_after(5) == {instance.id, pool.store.instances.named("m-0").id}
    set_busy(pool, False)
    assert known_after(2) == {pool.store.instances.named("m-0").id}
