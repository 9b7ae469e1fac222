"""What a worker measures, and how little noise changes what it reports."""

import random

import pytest
from msgspec.structs import replace

from gpud.errors import GpudError
from gpud.protocol.speeds import DeviceSpeed, Measurements
from gpud.protocol.wire import Endpoint, Peer, Target
from gpud.worker import survey
from gpud.worker.hardware.speed import measure_cpu
from gpud.worker.survey import MOST_LINKS, Surveyor


def peer(number):
    return Peer(id=number, name=f"w{number}", boot="b", endpoint=Endpoint(address=f"tcp://w{number}.invalid:1"))


class Bench:
    """A host and links of known speeds, of which `slowness` makes each reading worse."""

    def __init__(self):
        self.now, self.slowness, self.down, self.asked, self.reports = 0.0, 1.0, set(), set(), []
        self.surveyor = Surveyor(self.cpu, self.echo, lambda: self.reports.append(self.surveyor.measurements))

    def cpu(self):
        self.asked.add("cpu")
        return DeviceSpeed(*(rate / self.slowness for rate in (2e10, 1e11, 5e11)))

    def echo(self, other, size, count):
        self.asked.add(other.id)
        if other.id in self.down:
            raise GpudError("no answer")
        return [self.slowness * (4e-4 + 2 * size / 125e6)] * count

    def after(self, seconds):
        self.now += seconds
        self.surveyor.survey(lambda: self.now)
        return self.surveyor.measurements


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setattr(survey.random, "uniform", lambda *_: 0)
    return Bench()


def test_nothing_is_measured_until_a_target_asks_and_then_only_a_few_links(bench):
    target = Target(peers=[peer(n) for n in range(10, 1000)])
    bench.surveyor.follow(target)
    assert bench.after(1) is None and not bench.asked
    bench.surveyor.follow(replace(target, surveyed=[peer(2)]))
    found = bench.after(1)
    assert len(found.links) == MOST_LINKS == len(bench.asked) - 1
    assert (found.links[2].delay, found.links[2].rate) == pytest.approx((4e-4, 125e6), rel=0.05)


def test_noise_changes_no_report_and_a_lasting_change_does(bench):
    chance = random.Random(0)
    bench.surveyor.follow(Target(surveyed=[peer(2)]))
    first = bench.after(0)
    for round_ in range(100):
        bench.slowness = chance.uniform(1, 1.25) if round_ % 3 == 0 else chance.uniform(1, 20)
        bench.after(3600)
    assert bench.reports == [first]
    bench.slowness = 3
    for _ in range(3):
        last = bench.after(3600)
    assert last.cpu.reads == pytest.approx(first.cpu.reads / 3, rel=0.3)
    assert last.links[2].rate == pytest.approx(first.links[2].rate / 3, rel=0.3)


def test_a_link_that_does_not_answer_holds_up_no_report_and_is_tried_again(bench):
    bench.down = {2}
    bench.surveyor.follow(Target(surveyed=[peer(2)]))
    assert bench.after(0) == Measurements(bench.cpu(), {})
    bench.down = set()
    assert list(bench.after(1).links) == [2]


@pytest.mark.slow
def test_a_host_with_byte_dots_is_credited_with_faster_quantised_products(tmp_path):
    def integers_over_floats(flags):
        (cpuinfo := tmp_path / "cpuinfo").write_text(f"flags : fpu {flags}\n")
        speed = measure_cpu(2, cpuinfo)
        assert speed.reads > 0
        return speed.integers / speed.floats

    assert integers_over_floats("avx2 avx_vnni") > integers_over_floats("avx2") > 1
