import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
from prometheus_client import REGISTRY

from gpud.checkpoint.manifest import read_manifest
from gpud.device import open_device
from gpud.device.interface import CpuOptions
from gpud.experts.budget import Budget
from gpud.experts.loader import ExpertLoad, Loader
from gpud.experts.store import ExpertStore
from gpud.protocol.expert_set import NONE, ExpertSet

SPEC = read_manifest(Path(__file__).parents[1] / "data/checkpoints/qwen3_moe").spec
EXPERT_BYTES = SPEC.expert_bytes(0)


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


class Rig:
    """A running loader, with reads that can fail or wait, and a virtual clock for its retries."""

    def __init__(self, room, in_flight):
        self.store, self.now, self.reads, self.broken, self.arrays = ExpertStore(SPEC), 0.0, [], set(), {}
        self.gate, self.reported, self.device = threading.Event(), threading.Event(), open_device("cpu", CpuOptions(2))
        self.loads, self.pace = [], 0.0
        self.gate.set()
        self.budget = Budget(room * EXPERT_BYTES, lambda: self.loader.loop.wake())
        self.loader = Loader({"cpu": self.budget}, in_flight, self.reported.set, lambda: self.now)
        self.loader.loop.start()

    def read_all(self, _, numbers):
        self.loads.append(numbers)
        self.now += self.pace * len(numbers)
        return list(map(self.read, numbers))

    def read(self, number):
        self.reads.append(number)
        array = np.full(EXPERT_BYTES // 4, number, np.float32)
        self.arrays[number] = weakref.ref(array)
        self.gate.wait()
        if number in self.broken:
            raise OSError("the disk is on fire")
        return array

    def want(self, *numbers):
        job = ExpertLoad("m on cpu", self.store, "cpu", lambda: self.device, self.read_all)
        self.loader.want(self.store, {"cpu": ExpertSet.of(numbers)} if numbers else {}, lambda _: job)

    def dispatch(self):
        """Wait for a whole turn of the loader that begins after this call."""
        for _ in range(2):
            before = self.loader.loop.progress_at
            self.loader.loop.wake()
            until(lambda before=before: self.loader.loop.progress_at != before)

    def settles(self, loaded, claimed):
        until(lambda: list(self.store.loaded().get("cpu", NONE)) == loaded and self.claimed == claimed)

    @property
    def claimed(self):
        return self.budget.used / EXPERT_BYTES

    @property
    def in_memory(self):
        return sorted(number for number, array in self.arrays.items() if array() is not None)


ONE_THREAD = pytest.mark.parametrize("rig", [{"room": 15, "in_flight": 1}], indirect=True)


@pytest.fixture
def rig(request):
    made = Rig(**getattr(request, "param", {"room": 4, "in_flight": 3}))
    yield made
    made.gate.set()
    made.loader.stop()
    assert made.loader.loop.errors == 0


def test_a_failed_load_shows_its_reason_frees_its_memory_and_is_retried_with_backoff(rig):
    rig.broken = {1}
    rig.want(0, 1, 2)
    for attempts, wait in enumerate([0.5, 1, 2, 4, 8, 16, 30, 30], 1):
        until(rig.reported.is_set)
        rig.settles([0, 2], 2)
        rig.reported.clear()
        loaded, loading, failed, failure = rig.loader.counts(rig.store)["cpu"]
        assert (list(loaded), loading, list(failed), rig.in_memory) == ([0, 2], 0, [1], [0, 2])
        assert "the disk is on fire" in failure
        rig.now += wait - 0.25
        rig.dispatch()
        assert (rig.reads.count(1), rig.claimed) == (attempts, 2)
        rig.broken = {1} if attempts < 8 else set()
        rig.now += 0.25
        rig.dispatch()
    rig.settles([0, 1, 2], 3)
    assert rig.loader.counts(rig.store)["cpu"] == (ExpertSet.below(3), 0, NONE, "")


def test_loads_are_bounded_in_number_and_in_bytes_and_a_full_device_is_reported_at_once(rig):
    rig.gate.clear()
    rig.want(*range(6))
    until(lambda: len(rig.reads) == 3)
    rig.dispatch()
    assert (sorted(rig.reads), rig.claimed) == ([0, 1, 2], 3)
    rig.gate.set()
    rig.settles([0, 1, 2, 3], 4)
    until(rig.reported.is_set)
    rig.dispatch()
    assert (sorted(rig.reads), rig.loader.counts(rig.store)["cpu"].loading) == ([0, 1, 2, 3], 2)
    rig.want(2, 3, 4, 5)
    rig.settles([2, 3, 4, 5], 4)
    assert sorted(rig.reads) == list(range(6))


@ONE_THREAD
@pytest.mark.parametrize(("pace", "sizes"), [(0.001, [1, 8, 6]), (0.06, [1, 4, 4, 4, 2]), (0.2, [1] * 15)])
def test_a_load_takes_more_experts_the_faster_they_come_within_the_budget(rig, pace, sizes):
    rig.pace = pace
    rig.want(*range(16))
    rig.settles(list(range(15)), 15)
    assert (list(map(len, rig.loads)), rig.reads) == (sizes, list(range(15)))
    residents = [held for moe_index in range(2) for held in rig.store.layer("cpu", moe_index).residents.values()]
    assert [set(held.array) for held in residents] == [{number} for number in range(15)]


@ONE_THREAD
def test_one_bad_expert_fails_none_that_were_loaded_with_it(rig):
    rig.broken, sound = {3}, [0, 1, 2, *range(4, 12)]
    rig.want(*range(12))
    until(rig.reported.is_set)
    rig.settles(sound, 11)
    assert (rig.loads[1], list(rig.loader.counts(rig.store)["cpu"].failed)) == (list(range(1, 9)), [3])
    assert rig.in_memory == sound


def test_loads_and_failures_are_counted(rig):
    def totals():
        names = ("bytes", "seconds", "failures")
        return np.array([REGISTRY.get_sample_value(f"gpud_expert_load_{n}_total", {"device": "cpu"}) for n in names])

    before, rig.broken = totals(), {1}
    rig.gate.clear()
    rig.want(0, 1, 2)
    until(lambda: len(rig.reads) == 3)
    rig.now += 4
    rig.gate.set()
    until(rig.reported.is_set)
    assert totals() - before == pytest.approx([2 * EXPERT_BYTES, 8, 1])


def test_an_evicted_expert_is_freed_but_not_while_its_layer_is_held(rig):
    rig.want(0, 1, 2, 3)
    rig.settles([0, 1, 2, 3], 4)
    layer = rig.store.layer("cpu", 0)
    rig.want(1, 2, 3, 4)
    rig.dispatch()
    assert (list(rig.store.loaded()["cpu"]), rig.in_memory, rig.claimed) == ([1, 2, 3], [0, 1, 2, 3], 4)
    del layer
    rig.settles([1, 2, 3, 4], 4)
    assert rig.in_memory == [1, 2, 3, 4]
    rig.store.layer("cpu", 0)
    rig.want()
    rig.settles([], 0)
    assert (rig.in_memory, rig.loader.counts(rig.store)) == ([], {})


@pytest.mark.parametrize("wanted", [(), (3,)])
def test_a_load_that_ends_after_its_expert_was_given_up_is_dropped(rig, wanted):
    rig.gate.clear()
    rig.want(0, 1)
    until(lambda: len(rig.reads) == 2)
    rig.want(*wanted)
    rig.gate.set()
    rig.settles(list(wanted), len(wanted))
    assert rig.in_memory == list(wanted)


def test_a_loaded_expert_renews_the_table_of_its_own_layer_only(rig):
    rig.want(0, SPEC.experts)
    rig.settles([0, SPEC.experts], 2)
    first, second = (rig.store.layer("cpu", moe_index) for moe_index in range(2))
    rig.want(0, 1, SPEC.experts)
    rig.settles([0, 1, SPEC.experts], 3)
    assert rig.store.layer("cpu", 1) is second
    assert (first.held.sum(), rig.store.layer("cpu", 0).held.sum()) == (1, 2)
