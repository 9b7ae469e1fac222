"""The seeded simulation, and the faults that it must be able to catch."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpud.control.coordinators import announced
from gpud.control.decide.actions import DeleteInstances
from gpud.control.etcd.changes import ChangeRecorder
from gpud.control.etcd.log import SharedLog
from gpud.control.fleet import targets
from gpud.control.placement.allocation import Allocation
from gpud.control.scheduler import Scheduler
from gpud.control.store.events import Events
from gpud.control.store.store import Store
from gpud.protocol.expert_set import NONE
from gpud.protocol.leadership import Leadership
from tests.support import simulation
from tests.support.storm import has_several_controllers, play

TELLING = [
    162,  # traffic for a model with no experts
    481,  # a pause that a full disk forgets
    6217,  # a copy that is taken back as it is evicted
    9007,  # a trade between full devices
    10159,  # an instance in the memory of last copies that have nowhere to go
]
QUICK, SLOW = [*range(40), *TELLING], range(40, 600)


@pytest.mark.parametrize("seeds", [QUICK, pytest.param(SLOW, marks=pytest.mark.slow)], ids=["quick", "slow"])
def test_the_rules_hold_at_each_step_and_all_that_fits_is_served_once_faults_stop(seeds):
    for seed in seeds:
        play(seed)


@pytest.mark.slow
def test_a_seed_tells_the_same_story_in_another_process():
    def story(hash_seed):
        command, env = [sys.executable, "-m", "tests.support.storm", "19"], os.environ | {"PYTHONHASHSEED": hash_seed}
        lines = subprocess.check_output(command, env=env, cwd=Path(__file__).parents[2], text=True).splitlines()
        return [line for line in lines if "heartbeat" not in line]  # those give the time of day

    first = story("1")
    assert len(first) > 40 and first == story("2")


def break_before_make(patch):
    route = targets.route
    patch.setattr(targets, "route", lambda *facts: {m: r._replace(needed={}) for m, r in route(*facts).items()})


def instances_take_no_memory(patch):
    patch.setattr(Allocation, "_claim", lambda *_: None)


def copies_may_share_a_worker(patch):
    patch.setattr(Allocation, "on_worker", lambda *_: NONE)


def the_newest_id_is_forgotten(patch):
    restart = simulation.Pool.restart
    patch.setattr(
        simulation.Pool, "restart", lambda pool: restart(pool) or pool.store.db.execute("DELETE FROM sqlite_sequence")
    )


def a_deletion_has_no_event(patch):
    add = Events.add
    patch.setattr(Events, "add", lambda events, kind, *rest: kind.endswith("deleted") or add(events, kind, *rest))


def a_retired_instance_stays(patch):
    do = Scheduler._do
    patch.setattr(
        Scheduler, "_do", lambda scheduler, action: isinstance(action, DeleteInstances) or do(scheduler, action)
    )


def the_coordinator_is_never_repaired(patch):
    patch.setattr(announced, "repair", lambda *_: [announced.Announcement("add", [])])


def commits_need_no_lease(patch):
    patch.setattr(SharedLog, "_while_leading", lambda *_: {})


def workers_obey_any_term(patch):
    patch.setattr(Leadership, "is_older_than", lambda *_: False)


def a_deposed_leader_tells_the_coordinator(patch):
    patch.setattr(Store, "may_be_deposed", False)


def a_standby_misses_deletions(patch):
    take = ChangeRecorder._watch

    def watch(recorder, table):
        take(recorder, table)
        recorder._db.execute(f'DROP TRIGGER "{table} DELETE"')

    patch.setattr(ChangeRecorder, "_watch", watch)


@pytest.mark.parametrize(
    ("plant", "finding"),
    [
        (commits_need_no_lease, "commits without the lease"),
        (workers_obey_any_term, "obeys a leader that it knows is deposed"),
        (a_deposed_leader_tells_the_coordinator, "speaks to the coordinator"),
        (a_standby_misses_deletions, "databases differ"),
    ],
)
@pytest.mark.slow
def test_a_planted_split_brain_is_caught(monkeypatch, plant, finding):
    plant(monkeypatch)
    catch(finding, filter(has_several_controllers, range(2500)))


@pytest.mark.parametrize(
    ("plant", "finding"),
    [
        (break_before_make, "the last live copy"),
        (instances_take_no_memory, "a budget is exceeded"),
        (copies_may_share_a_worker, "two copies of an expert"),
        (the_newest_id_is_forgotten, "is used again"),
        (a_deletion_has_no_event, "the events give"),
        (a_retired_instance_stays, "does not settle"),
        (the_coordinator_is_never_repaired, "the coordinator has"),
    ],
)
@pytest.mark.slow
def test_a_planted_fault_is_caught(monkeypatch, plant, finding):
    plant(monkeypatch)
    catch(finding, range(200))


def catch(finding, seeds):
    for seed in seeds:
        try:
            play(seed)
        except AssertionError as error:
            if finding in str(error):  # another rule may break first
                assert str(error).endswith(f"scripts/simulate {seed}")
                return
    pytest.fail("no seed catches it")
