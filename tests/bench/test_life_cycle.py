"""The controller's side, with simulated workers and a virtual clock."""

import pytest
from msgspec.structs import replace

from gpud.bench.messages import Outcome, Update
from gpud.bench.records import GpuSnapshot, NewBenchmark
from gpud.control.benchmarks.benchmarks import WAIT_SECONDS, Benchmarks
from gpud.errors import Conflict, Forbidden
from tests.support.simulation import Pool

DONE = Update(outcome=Outcome(results={"request_total": 1}))


class Scene:
    """The model needs both workers' GPUs, and a benchmark of it is pending."""

    def __init__(self, folder):
        self.pool = pool = Pool(folder, data_dir=str(folder))
        for _ in range(2):
            pool.join(0, gpu=12)
        with pool.store.transaction():
            for row in pool.store.workers:
                cpu, gpu = row.info.devices
                gpu = replace(gpu, product="L4", vendor="NVIDIA", memory_bytes=24, cores=7424, driver="580.1")
                pool.store.workers.change(row, info=replace(row.info, devices=[cpu, gpu]))
        pool.deploy("m", 16)
        pool.run(10)
        self.benchmarks = Benchmarks(pool.state)
        created = self.benchmarks.create(NewBenchmark(name="b", model="m"))
        self.id, self.home = created.id, pool.store.workers.named(created.worker)
        (self.other,) = (row for row in pool.store.workers if row != self.home)

    def after(self, seconds):
        self.pool.run(seconds, self.benchmarks.review)
        return self.benchmarks.table.named("b")


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path)


def test_the_snapshot_has_each_gpu_that_holds_the_model(scene):
    record = scene.benchmarks.start(scene.home, scene.id).benchmark
    facts = {"device": "cuda:0", "name": "L4", "vendor": "NVIDIA", "memory_bytes": 24, "cores": 7424, "driver": "580.1"}
    assert record.snapshot.gpus == [GpuSnapshot(worker=row.name, **facts) for row in (scene.home, scene.other)]
    assert (record.gpu_summary, record.gpu_vendor_summary) == ("2 x L4", "NVIDIA")
    assert scene.benchmarks.start(scene.home, scene.id).benchmark == record, "a repeated call changes nothing"


def test_other_workers_and_other_transitions_are_refused(scene):
    benchmarks = scene.benchmarks
    benchmarks.take(scene.other, [scene.id])
    assert scene.after(1).state == "pending"
    for call in (benchmarks.start, benchmarks.dataset):
        with pytest.raises(Forbidden):
            call(scene.other, scene.id)
    with pytest.raises(Conflict):
        benchmarks.update(scene.home, scene.id, DONE)
    benchmarks.start(scene.home, scene.id)
    benchmarks.stop("b")
    with pytest.raises(Forbidden):
        benchmarks.update(scene.home, scene.id, DONE)
    assert (scene.after(1).state, scene.after(1).request_total, scene.benchmarks.queues) == ("stopped", None, {})


def test_results_of_an_instance_that_went_in_mid_run_are_dropped(scene):
    scene.benchmarks.start(scene.home, scene.id)
    with scene.pool.store.transaction():
        scene.pool.store.instances.remove(*scene.pool.store.instances)
    scene.benchmarks.update(scene.home, scene.id, DONE)
    assert (scene.after(0).state, scene.after(0).request_total) == ("error", None)


def test_it_waits_for_a_paused_instance_but_not_for_ever(scene):
    scene.pool.machines[scene.other.name].power(False)
    scene.after(8)
    assert scene.benchmarks.start(scene.home, scene.id) is None
    assert scene.after(WAIT_SECONDS - 20).state == "queued"
    assert "does not run (paused)" in scene.after(30).state_message
