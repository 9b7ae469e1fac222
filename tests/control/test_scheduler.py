"""Cleaning, reconciling, draining and targets, driven together on a virtual clock."""

import logging
import re

import pytest

from gpud.control.decide import reconcile
from gpud.control.fleet.maintenance import Maintenance
from gpud.control.fleet.timers import FORGIVE_SECONDS
from gpud.control.rebalancer import Rebalancer
from gpud.errors import Conflict, Unavailable
from gpud.protocol.expert_set import ExpertSet
from gpud.protocol.records import WorkerChange
from tests.support.machine import MB
from tests.support.simulation import TICK, Pool


@pytest.fixture
def pool():
    made = Pool()
    yield made
    made.store.close()


def serving(pool, budgets, experts=12, **fields):
    """Workers w1, w2 and so on, with the model `m` ready on them."""
    machines = [pool.join(budget) for budget in budgets]
    pool.deploy("m", experts, **fields)
    pool.run(8)
    assert pool.model("m").state == "ready"
    return machines


def keeps(pool, copies=1):
    """A check for each step: every expert has so many copies, and each running instance has a route to one."""

    def check():
        assert min(pool.copies("m")) >= copies
        held = {m.id: ExpertSet.union(m.held.values()) for m in pool.machines.values()}
        routers = [m for m in pool.machines.values() if any(state == "running" for _, state in m.started.values())]
        assert routers
        for machine in routers:
            for model in machine.target.models:
                reached = ExpertSet.union(experts & held[other] for other, experts in model.routes.items())
                assert not model.instances or len(reached | held[machine.id]) == len(pool.copies("m"))

    return check


def resume(pool, name):
    pool.maintenance.change(name, WorkerChange(maintenance=False))


def test_a_silent_worker_is_not_ready_after_five_beats_and_cleaned_ten_seconds_later(pool, caplog):
    first, _ = serving(pool, [30, 20])
    first.power(False)
    pool.run(5)
    assert pool.worker("w1").state == "ready"
    pool.run(TICK)
    lost = pool.worker("w1")
    assert (lost.state, lost.state_message) == ("not_ready", f"no heartbeat since {lost.heartbeat_at:%FT%TZ}")
    pool.run(3)
    replaced = [("m-0", "w1", "unreachable"), ("m-1", "w2", "running")]
    assert (pool.placements(), pool.copies("m")) == (replaced, [1] * 12)  # neither waits for the grace
    pool.run(7 - TICK)
    assert pool.placements() == replaced
    with caplog.at_level(logging.INFO):
        pool.run(TICK)
    (sentence,) = [message for message in caplog.messages if "deleted" in message]
    assert re.fullmatch(r"worker w1 is not_ready \(last heartbeat \S+Z\), so its instances are deleted: m-0", sentence)
    pool.run(2)
    assert pool.placements() == [("m-1", "w2", "running")]


def kill(pool, machine):
    """And a request notices."""
    machine.power(False)
    pool.fleet.suspect([machine.id])
    pool.fleet.probe()


def test_a_killed_workers_instances_are_replaced_at_once_and_deleted_after_the_grace(pool):
    first = pool.join(30)
    for name in "mn":
        pool.deploy(name, 4)
    pool.run(4)
    pool.join(30)
    kill(pool, first)
    pool.run(TICK)
    old = [("m-0", "w1", "unreachable"), ("n-0", "w1", "unreachable")]
    assert pool.placements() == [*old, ("m-1", "w2", "starting"), ("n-1", "w2", "starting")]
    pool.run(3)
    new = [("m-1", "w2", "running"), ("n-1", "w2", "running")]
    assert (pool.placements(), pool.model("m").state) == (old + new, "ready")
    pool.restart()  # which forgets the death, but not the replacement
    pool.run(3)
    assert pool.placements()[-2:] == new
    pool.run(15)
    assert pool.placements() == new


def test_without_room_elsewhere_a_killed_worker_that_restarts_keeps_its_instance(pool):
    (only,) = serving(pool, [30])
    kill(pool, only)
    pool.run(3)
    assert pool.placements() == [("m-0", "w1", "unreachable")]
    only.power(True)
    pool.run(4)
    assert pool.placements() == [("m-0", "w1", "running")]


def test_a_worker_that_was_taken_for_dead_and_returns_within_the_grace_keeps_its_instance(pool):
    first, second = serving(pool, [30, 20])
    first.frozen = True
    pool.run(9)
    assert len(pool.placements()) == 2
    first.frozen = False
    pool.run(4)
    assert (pool.placements(), second.started) == ([("m-0", "w1", "running")], {})


def test_a_worker_that_beats_on_while_its_channel_is_refused_is_taken_for_dead_only_once(pool):
    (machine,) = serving(pool, [30])
    liveness, verdicts = pool.state.liveness, []
    for _ in range(4):
        liveness.probed(machine.id, "refused", pool.now, closed=True)
        verdicts.append(liveness.confirmed_dead(pool.now))
        pool.run(1)
    assert verdicts == [{machine.id}, set(), set(), set()]


def test_a_killed_worker_in_maintenance_gets_no_replacement(pool):
    first, _ = serving(pool, [30, 20])
    pool.maintenance.change("w1", WorkerChange(maintenance=True))
    kill(pool, first)
    pool.run(20)
    assert pool.placements() == [("m-0", "w1", "unreachable")]


def test_a_mass_silence_confirms_no_death_even_as_the_workers_return_one_by_one(pool):
    *others, last = reversed(serving(pool, [30, 20, 20, 20]))
    for machine in pool.machines.values():
        machine.connected = False
    pool.run(8)
    for machine in [*others, last]:
        machine.connected = True
        pool.run(2)
    assert (pool.placements(), pool.store.models.named("m").instances_made) == ([("m-0", "w1", "running")], 1)


def test_a_stopping_worker_gets_nothing_new_and_serves_until_its_replacement_does(pool):
    first, _ = serving(pool, [90, 30])
    first.stopping = first.busy = True
    pool.deploy("other", 12)
    pool.run(TICK)
    assert [[server.name for server in tier] for tier in pool.directory().servers("m")] == [[], ["w1"]]
    pool.run(3, keeps(pool))
    assert sorted(pool.placements()) == [
        ("m-0", "w1", "paused"),
        ("m-1", "w2", "running"),
        ("other-0", "w2", "running"),
    ]


def test_a_goodbye_waits_for_no_timeout(pool):
    pool.goodbye(serving(pool, [30, 20])[0])
    pool.run(2.5)
    assert pool.placements() == [("m-1", "w2", "running")]


def test_an_unreachable_worker_loses_its_instance_after_the_grace(pool):
    first, _ = serving(pool, [30, 20])
    first.reachable = False
    pool.fleet.probe()
    pool.run(10 - TICK)
    assert (pool.worker("w1").state, pool.placements()) == ("unreachable", [("m-0", "w1", "unreachable")])
    pool.run(3)
    assert (pool.placements(), first.started) == ([("m-1", "w2", "running")], {})


@pytest.mark.parametrize("restart", [False, True])
def test_a_controller_that_was_away_deletes_and_reloads_nothing(pool, restart):
    machines = serving(pool, [30, 29, 28, 27], expert_copies=2, replicas=2)
    pool.goodbye(machines[0])  # its experts are remembered, and must not count after the restart
    pool.run(5)
    before = pool.placements(), [machine.loads for machine in machines]
    pool.now += 60
    if restart:
        pool.restart()
    for machine in machines[1:]:
        machine.connected = False
    for machine in machines[1:]:
        pool.run(1.5, keeps(pool, 2))
        machine.connected = True
    pool.run(20, keeps(pool, 2))
    assert (pool.placements(), [machine.loads for machine in machines]) == before


def test_a_mass_silence_deletes_nothing_even_as_the_workers_return_one_by_one(pool):
    machines = serving(pool, [15, 3, 3, 3], replicas=4)
    before = pool.placements()
    for machine in machines:
        machine.connected = False
    pool.run(40)
    assert pool.state.liveness.mass_silence
    for machine in machines:
        machine.connected = True
        pool.run(2, keeps(pool))
    assert (pool.placements(), pool.state.shortfalls) == (before, {})


def test_replacements_start_during_a_mass_silence(pool):
    for machine in serving(pool, [30, 20, 20, 20])[:3]:
        machine.connected = False
    pool.run(20)
    assert pool.placements() == [("m-0", "w1", "unreachable"), ("m-1", "w4", "running")]


def test_a_pending_model_names_its_selector_and_is_placed_as_soon_as_a_worker_joins(pool):
    pool.join(50)
    chosen = pool.join(20, rack="a")
    pool.deploy("m", 12, worker_selector={"rack": "a"})
    pool.run(5)
    assert pool.placements() == [("m-0", "w2", "running")]
    chosen.power(False)
    pool.run(16)
    assert pool.model("m").state == "pending" and "worker_selector rack=a" in pool.model("m").state_message
    pool.join(20, rack="a")
    pool.run(TICK)
    assert pool.placements() == [("m-1", "w3", "starting")]


def test_a_worker_in_maintenance_gets_no_work_and_is_not_cleaned_unless_drained(pool):
    first, _ = serving(pool, [90, 30])
    pool.maintenance.change("w1", WorkerChange(maintenance=True))
    pool.deploy("other", 4)
    pool.run(5)
    first.power(False)
    pool.run(30)
    assert pool.placements() == [("m-0", "w1", "unreachable"), ("other-0", "w2", "running")]
    assert pool.worker("w1").state == "maintenance"
    pool.maintenance.drain("w1", False)
    pool.run(3)
    assert (pool.placements()[1], pool.worker("w1").state) == (("m-1", "w2", "running"), "maintenance")


def test_a_drain_keeps_serving_and_lets_requests_finish_up_to_the_deadline(pool):
    first, *_ = serving(pool, [30, 20, 20], expert_copies=2)
    first.busy = True
    pool.maintenance.drain("w1", False)
    pool.run(119, keeps(pool, 2))
    assert pool.placements() == [("m-0", "w1", "paused"), ("m-1", "w2", "running")]
    assert pool.worker("w1").state_message == "0 experts and 1 instances left"
    pool.run(6, keeps(pool, 2))
    assert (pool.worker("w1").state, first.used("cpu")) == ("maintenance", 0)


@pytest.mark.parametrize("remove", [Maintenance.delete, lambda *worker: Maintenance.drain(*worker, False)])
def test_a_drain_below_capacity_is_refused_with_no_change(pool, remove):
    serving(pool, [12, 10])
    before = [list(table) for table in (pool.store.workers, pool.store.assignments, pool.store.instances)]
    with pytest.raises(Conflict, match=r"w1 cannot be drained.* it needs .*MB.* has .*MB free"):
        remove(pool.maintenance, "w1")
    pool.run(2)
    assert [list(table) for table in (pool.store.workers, pool.store.assignments, pool.store.instances)] == before


@pytest.mark.parametrize(
    ("fault", "cause", "seconds"),
    [
        ({"loads_fail": True}, "m's experts fail to load on w2: disk full", 30),
        ({"starts_fail": True}, "m-1 does not start", 30),
        ({"on": False}, "m has no ready worker", 35),
        ({"speed": 0}, "nothing had moved for 720 s", 720),
    ],
)
def test_a_drain_that_cannot_finish_ends_with_its_reason_while_the_old_copies_serve(pool, fault, cause, seconds):
    _, second = serving(pool, [30, 20])
    pool.maintenance.drain("w1", False)
    vars(second).update(fault)
    pool.run(seconds, keeps(pool))
    assert pool.worker("w1").state == "draining"
    pool.run(6, keeps(pool))
    pool.restart()
    pool.run(20, keeps(pool))
    assert pool.worker("w1").state == "ready" and cause in pool.worker("w1").state_message
    assert pool.model("m").state == "ready"
    resume(pool, "w1")
    assert pool.worker("w1").state_message == ""


def test_a_drain_of_experts_alone_ends_when_their_destination_dies(pool):
    _, second = serving(pool, [30, 20], backend="experts")
    pool.maintenance.drain("w1", False)
    second.power(False)
    pool.run(37)
    assert pool.worker("w1").state == "ready" and "m has no ready worker" in pool.worker("w1").state_message
    assert (pool.model("m").state, pool.machines["w1"].loads) == ("ready", 12)


def test_a_worker_keeps_its_last_copies_through_a_silence_and_a_deletion_in_mid_drain(pool):
    first, second = serving(pool, [30, 20])
    second.speed = 0
    assert pool.maintenance.delete("w1")
    pool.run(8, keeps(pool))
    assert pool.maintenance.delete("w1")
    resume(pool, "w1")
    first.connected = False
    pool.run(7, keeps(pool))
    first.connected = True
    pool.run(2, keeps(pool))
    second.speed = 6
    assert pool.maintenance.delete("w1")
    pool.run(8, keeps(pool))
    assert list(pool.store.workers.by_name) == ["w2"]


def test_a_copy_that_was_told_to_go_is_not_relied_on(pool):
    first, second = serving(pool, [30, 20], backend="experts")
    pool.maintenance.drain("w1", False)
    while first.target.models:
        pool.run(TICK)
    first.connected, first.speed = False, 0  # it evicts, and its last report still lists every expert
    resume(pool, "w1")
    pool.maintenance.drain("w2", False)
    pool.run(4)
    assert (first.used("cpu"), second.used("cpu")) == (0, 12 * MB)


def test_a_rebalance_keeps_both_copies_throughout(pool):
    serving(pool, [14, 14], expert_copies=2, experts=12, backend="experts")
    third = pool.join(14)
    third.speed = 1
    pool.run(1)
    assert sum(move.experts for move in Rebalancer(pool.state, pool.traffic).rebalance("m", False).moves) == 8
    seen = set()
    pool.run(15, lambda: seen.add(min(pool.copies("m"))))
    assert (seen, [machine.used("cpu") for machine in pool.machines.values()]) == ({2}, [8 * MB] * 3)


def test_a_displaced_spare_copy_does_not_block_what_displaced_it(pool):
    pool.join(12, rack="a")
    serving(pool, [12], expert_copies=2, backend="experts")
    pool.join(2.5).loads_fail = True  # where two of the displaced copies go next
    pool.deploy("other", 1, replicas=1, worker_selector={"rack": "a"})
    pool.run(10)
    assert pool.model("other").state == "ready"
    assert (min(pool.copies("m")), pool.model("m").experts.failed) == (1, 2)


def test_restarts_back_off_and_the_backoff_is_forgotten_after_a_long_run(pool):
    machine = pool.join(30)
    machine.starts_fail = True
    pool.deploy("m", 4)

    def wait_for_restart():
        while pool.instances()[0].state != "error":
            pool.run(TICK)
        began, count = pool.now, pool.instances()[0].restart_count
        while pool.instances()[0].restart_count == count:
            pool.run(TICK)
        return pool.now - began

    def fail_after(seconds):
        pool.run(seconds)
        machine.started = {number: (instance, "error") for number, (instance, _) in machine.started.items()}
        return wait_for_restart()

    pool.run(TICK)
    assert [wait_for_restart() for _ in range(8)] == [1, 2, 4, 8, 16, 32, 60, 60]
    machine.starts_fail = False
    assert [fail_after(10), fail_after(305), fail_after(10)] == [60, 1, 2]
    assert pool.instances()[0].restart_count == 11


@pytest.mark.parametrize("backend", ["builtin", "vllm"])
def test_an_instance_that_keeps_failing_tries_each_other_device_and_stays_where_it_runs(pool, backend):
    pool.join(30, gpu=30).starts_fail = True
    pool.join(20)
    pool.deploy("m", 4, backend=backend)
    tried = {}
    pool.run(90, lambda: tried.update({(i.worker, i.device): i.restart_count for i in pool.instances()}))
    assert tried == {("w1", "cuda:0"): 3, ("w1", "cpu"): 4, ("w2", "cpu"): 5}
    pool.run(200)
    assert pool.placements() == [("m-2", "w2", "running")]


def test_an_instance_that_fails_everywhere_backs_off_and_goes_nowhere_too_small(pool):
    machines = [pool.join(30), pool.join(20), pool.join(2)]
    for machine in machines[:2]:
        machine.starts_fail = True
    pool.deploy("m", 4)
    pool.run(200)
    assert [(i.name, i.worker, i.restart_count) for i in pool.instances()] == [("m-1", "w2", 8)]
    machines[0].starts_fail = False
    pool.run(200)
    assert pool.placements() == [("m-2", "w1", "running")]


def apart(pool, *budgets, **fields):
    """The instance on w1, which has no room for experts, and the experts on the workers after it."""
    head = pool.join(0, gpu=2.6)
    holder, *_ = serving(pool, budgets, **fields)
    assert pool.placements() == [("m-0", "w1", "running")]
    head.severed = (holder.id,)
    return head


def test_an_instance_that_is_cut_off_from_its_experts_says_so_and_moves(pool):
    apart(pool, 13, 4)
    pool.run(5)
    assert pool.model("m").state == "ready"
    pool.run(9)
    assert pool.placements() == [("m-0", "w1", "paused")]
    with pytest.raises(Unavailable, match="m is error: worker w1 cannot reach its experts on w2, although the contr"):
        pool.directory().servers("m")
    pool.run(6)
    assert (pool.placements(), pool.model("m").state) == ([("m-1", "w2", "running")], "ready")


def test_with_nowhere_to_go_a_cut_off_instance_serves_again_when_the_link_is_back(pool):
    head = apart(pool, 12.5)
    pool.run(60)
    assert pool.placements() == [("m-0", "w1", "paused")]
    head.severed = ()
    pool.run(TICK)
    assert (pool.placements(), pool.model("m").state) == ([("m-0", "w1", "running")], "ready")


def test_an_instance_goes_back_to_a_better_worker_only_once_its_link_is_mended(pool):
    head = apart(pool, 13, 4)
    pool.tick = 1
    pool.run(FORGIVE_SECONDS + 60)
    assert pool.placements() == [("m-1", "w2", "running")]
    head.severed = ()
    pool.run(20)
    assert (pool.placements(), pool.model("m").state) == ([("m-2", "w1", "running")], "ready")


def test_an_instance_with_nowhere_to_go_does_not_hold_up_the_move_of_another(pool, monkeypatch):
    head, broken = pool.join(0, gpu=2.6), pool.join(0, gpu=2.6)
    (holder,) = serving(pool, [12.5], replicas=2)
    monkeypatch.setattr(reconcile, "_has_other_place", lambda _world, _demand, move: move.instance.name == "m-1")
    head.severed = (holder.id,)
    pool.run(20)
    broken.starts_fail = True
    broken.power(True)
    pool.run(25)
    assert [name for name, _, _ in pool.placements()] == ["m-0", "m-2"]


def test_a_healing_event_follows_its_cause_and_names_it(pool):
    first, _ = serving(pool, [30, 20], backend="experts")
    position = pool.store.events.last(1)[0].id
    first.power(False)
    pool.run(6)
    loss, healing, *_ = pool.store.events.after(position, 10)
    assert (loss.type, loss.name, loss.state) == ("worker.state", "w1", "not_ready")
    assert (healing.type, healing.message) == ("model.changed", "experts: 12 on w2/cpu, as worker w1 is lost")


def test_a_lost_link_changes_nothing_while_other_copies_are_in_reach(pool):
    apart(pool, 20, 20, expert_copies=2)
    pool.run(60)
    assert (pool.placements(), pool.model("m").state) == ([("m-0", "w1", "running")], "ready")


def test_without_restart_on_error_a_failed_instance_stays_failed(pool):
    pool.join(30).starts_fail = True
    pool.join(20)
    pool.deploy("m", 4, restart_on_error=False)
    pool.run(70)
    assert [(i.state, i.restart_count) for i in pool.instances()] == [("error", 0)]
    assert (pool.model("m").state, pool.model("m").state_message) == ("error", "boom")


def test_everything_moves_back_once_a_better_worker_has_stayed_healthy(pool):
    better = pool.join(5, gpu=20)
    (other,) = serving(pool, [30])
    pool.goodbye(better)
    pool.run(5)
    better.power(True)
    pool.run(29, keeps(pool))
    assert (pool.placements(), better.used("cuda:0")) == ([("m-1", "w2", "running")], 0)
    pool.run(120, keeps(pool))
    assert pool.placements() == [("m-2", "w1", "running")]
    assert (better.used("cuda:0"), other.used("cpu")) == (14_560_000, 0)


def test_a_model_scaled_to_nothing_frees_its_memory(tmp_path):
    pool = Pool(tmp_path, settle_seconds=0)
    machines = serving(pool, [12, 12])
    pool.change("m", replicas=0)
    pool.run(4)
    assert (pool.model("m").state, [machine.used("cpu") for machine in machines]) == ("stopped", [0, 0])


def test_a_budget_that_has_shrunk_under_two_instances_keeps_the_older(pool):
    (machine,) = serving(pool, [30], experts=1, replicas=2)
    machine.budgets["cpu"] = 4 * MB
    machine.power(True)
    pool.run(4)
    assert pool.placements() == [("m-0", "w1", "running"), ("m-2", None, "pending")]


def test_loads_that_keep_failing_go_elsewhere_and_stay_there(pool):
    broken, other = pool.join(5, gpu=30), pool.join(20)
    broken.loads_fail = True
    pool.deploy("m", 12, backend="experts")
    pool.run(10)
    assert pool.model("m").state == "error"
    pool.run(15)  # its GPU is given up, and then its CPU
    assert (pool.model("m").state, other.used("cpu")) == ("ready", 12 * MB)
    before = dict(pool.targets.current)
    pool.run(200)
    assert pool.targets.current == before
    broken.loads_fail = False
    broken.power(True)
    pool.run(45)
    assert (broken.used("cuda:0"), other.used("cpu")) == (12 * MB, 0)


def test_loads_that_fail_everywhere_are_tried_until_they_work(pool):
    machines = [pool.join(20), pool.join(20)]
    for machine in machines:
        machine.loads_fail = True
    pool.deploy("m", 12, backend="experts")
    pool.run(40)
    assert (pool.model("m").state, pool.model("m").experts.failed) == ("error", 12)
    for machine in machines:
        machine.loads_fail = False
    pool.run(3)
    assert pool.model("m").state == "ready"


def test_a_drain_passes_over_a_worker_whose_loads_fail(pool):
    _, second, third = serving(pool, [30, 25, 20], backend="experts")
    second.loads_fail = True
    pool.maintenance.drain("w1", False)
    pool.run(20)
    assert (pool.worker("w1").state, third.used("cpu")) == ("maintenance", 12 * MB)


@pytest.mark.parametrize("backend", ["experts", "vllm"])
def test_experts_that_were_to_make_way_keep_their_room_when_their_destination_dies(pool, backend):
    pool.join(15, rack="a")
    (second,) = serving(pool, [13], backend="experts")
    second.speed = 0
    pool.deploy("other", 10, backend=backend, worker_selector={"rack": "a"})
    pool.run(2)
    assert pool.model("other").state == "loading"
    second.power(False)
    pool.run(10)
    assert (pool.model("m").state, pool.copies("m")) == ("ready", [1] * 12)
    assert pool.state.world().loaded(1).items() <= pool.state.world().assignments[1].items()
    assert pool.model("other").state == "pending" and "does not fit" in pool.model("other").state_message
