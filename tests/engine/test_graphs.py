"""Replayed steps give what plain ones do, wherever the experts are."""

import weakref

import numpy as np
import pytest

from gpud.checkpoint.manifest import read_manifest
from gpud.device import open_device
from gpud.device.batch import Run, StateSlots
from gpud.device.cpu.launcher import CpuHandover
from gpud.device.cuda.device import CudaDevice
from gpud.device.interface import CpuOptions, Phase
from gpud.engine.model.graph_check import GraphCheck
from gpud.engine.model.graphs import Form
from gpud.engine.model.padding import Padding, longest_bound
from gpud.errors import NoLiveCopy
from tests.support.daemons import CHECKPOINTS, DEVICE
from tests.support.decoders import LIMITS, Model
from tests.support.hybrid_fixtures import FOLDER as HYBRIDS
from tests.support.interpreter import HostDriver
from tests.support.stream import LateStream

QWEN = (CHECKPOINTS / "qwen3_moe",)
MODELS = {
    "plain": QWEN,
    "shared expert": (CHECKPOINTS / "qwen2_moe",),
    "latent attention": (CHECKPOINTS / "deepseek_v3",),
    "recurrent": (HYBRIDS, "qwen3.5.gguf"),
    "latent experts": (HYBRIDS, "nemotron-latent.gguf"),
}
interpreted = pytest.mark.skipif(DEVICE != "cpu", reason="it needs Triton's interpreter")


@pytest.fixture
def cpu():
    return open_device("cpu", CpuOptions(2))


def first_tokens(*lengths, token=1):
    """A step that depends on no earlier one."""
    return [
        Run(
            list(range(token + n, token + n + length)),
            0,
            np.array([n], np.int32),
            Phase.DECODE,
            length,
            StateSlots(n, n),
        )
        for n, length in enumerate(lengths)
    ]


def count_recordings(model):
    return len(model.decoder._graphs._recordings)


@pytest.mark.parametrize("name", MODELS)
def test_one_recording_serves_wherever_the_experts_are(cpu, name):
    model, runs = Model(cpu, *MODELS[name]), first_tokens(1, 3)
    model.hold(model.all)
    whole, each = model.logits(runs), model.spec.experts
    assert np.array_equal(whole, model.plain_logits(runs))
    for held in (model.all[::2], (), model.all[: each - 1], model.all[1:]):
        model.hold(held)
        found = model.logits(runs)
        assert np.array_equal(found, model.plain_logits(runs))
        np.testing.assert_allclose(found, whole, atol=0.02)
    assert count_recordings(model) == 2


@pytest.mark.parametrize("name", ["plain", "recurrent"])
@pytest.mark.parametrize("every", [1, 2])
def test_padding_changes_no_logit_no_cache_and_no_tally(cpu, name, every):
    plain, padded = Model(cpu, *MODELS[name]), Model(cpu, *MODELS[name])
    padded.decoder._graphs.pad_with(Padding(64, page=23, window_page=23, state_slot=7))
    for model in (plain, padded):
        model.hold(model.all[::every])
    for lengths in [(1,) * 5, (3, 1, 7), (2, 1)]:
        runs = first_tokens(*lengths)
        then = [run._replace(tokens=[9], start=len(run.tokens), logit_rows=1) for run in runs]
        for step in (runs, then):
            assert np.array_equal(padded.logits(step), plain.logits(step))
    assert np.array_equal(padded.decoder.tally(), plain.decoder.tally())
    fewer_rows = [run._replace(logit_rows=2) for run in first_tokens(3, 2, 4)]
    assert np.array_equal(padded.logits(fewer_rows), plain.logits(fewer_rows))


def test_padding_leaves_few_shapes_and_stays_within_the_limit():
    padding, rng, shapes = Padding(64, 0, 0, 0), np.random.default_rng(0), set()
    assert len({len(padding.pad(first_tokens(*[1] * count))) for count in range(1, 65)}) == 14
    for _ in range(500):
        runs = first_tokens(*rng.integers(1, 8, rng.integers(1, 9)))
        padded = padding.pad(runs)
        lengths = [len(run.tokens) for run in padded]
        assert padded[: len(runs)] == runs and min(lengths) >= 1 and sum(lengths) <= 64
        assert longest_bound(padded) == longest_bound(runs)
        shapes.add((len(padded), sum(lengths), longest_bound(padded)))
    assert len(shapes) < 50


def test_the_host_sees_only_split_layers_and_keeps_no_expert_while_it_waits(cpu):
    model = Model(cpu, *QWEN)
    model.hold(model.all)
    expected = model.logits(runs := first_tokens(1))
    model.hold(model.all[: model.spec.experts])
    evicted = weakref.ref(model.store.layer("cpu", 0).residents[0].array)

    def evict(moe_index):
        model.hold(())
        assert evicted() is None

    model.router.while_waiting = evict
    assert np.array_equal(model.logits(runs), expected)
    assert model.router.events == [("begin", 1), ("finish", 1)]


def test_a_step_that_fails_midway_spoils_no_later_one(cpu):
    model, runs = Model(cpu, *QWEN), first_tokens(2)
    expected, usual = model.logits(runs), model.router.while_waiting

    def fail(moe_index):
        raise NoLiveCopy("gone")

    model.router.while_waiting = fail
    with pytest.raises(NoLiveCopy):
        model.logits(first_tokens(2, token=7))
    model.router.while_waiting = usual
    assert np.array_equal(model.logits(runs), expected)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_gpu_gives_the_same_whole_in_segments_and_without_graphs(device):
    model, runs = Model(device, *QWEN), first_tokens(2, 1)
    model.hold(model.all)
    whole = model.logits(runs)
    model.hold(model.all[::2])
    found = model.logits(runs)
    np.testing.assert_allclose(found, model.plain_logits(runs), atol=1e-5)
    np.testing.assert_allclose(found, whole, atol=0.1)
    unrouted = sorted(set(model.all) - set(np.flatnonzero(model.decoder.tally())))
    model.hold([number for number in model.all if number not in unrouted])
    assert unrouted and np.array_equal(model.logits(runs), whole)


@pytest.mark.slow
@interpreted
def test_no_kernel_reads_freed_or_reused_memory_while_experts_move_and_another_model_runs():
    device = CudaDevice("cuda:0", driver := LateStream())
    model, other, runs = Model(device, *QWEN), Model(device, *QWEN), first_tokens(1)
    other.hold(other.all)
    expected, others_runs = other.plain_logits(runs), first_tokens(1, token=5)
    others_expected, turns = other.plain_logits(others_runs), iter(range(100))

    def disturb(moe_index):
        """The GPU has been given this layer's experts, and has not yet computed them."""
        model.hold(())
        model.hold(model.all[next(turns) % 4 :: 4])
        assert np.array_equal(other.logits(others_runs), others_expected)

    model.router.while_waiting = disturb
    model.hold(model.all[::4])
    for _ in range(2):
        np.testing.assert_allclose(model.logits(runs), expected, atol=0.1)
    assert next(turns) == 4 and driver.graphs == 1 + 5


def checked(device, source=QWEN):
    """A model whose recordings have had their trial, padded as a GPU's are."""
    model = Model(device, *source)
    model.decoder._graphs.pad_with(Padding(64, page=23, window_page=23, state_slot=7))
    model.decoder._check_graphs()
    return model, model.decoder._graphs


@pytest.mark.parametrize("device", ["cpu"] if DEVICE == "cpu" else ["cuda"], indirect=True)
@pytest.mark.parametrize("name", MODELS)
def test_sound_recordings_pass_their_trial(device, name, caplog):
    _, graphs = checked(device, MODELS[name])
    assert graphs.forms == set(Form) and graphs.padding and not caplog.text


def test_the_trial_s_experts_take_no_scratch_memory_which_a_gpu_would_keep(monkeypatch):
    driver, sizes = HostDriver(), []
    monkeypatch.setattr(driver, "scratch", lambda size: sizes.append(size) or driver.reserve(size))
    check = GraphCheck(read_manifest(*QWEN).spec, CudaDevice("cuda:0", driver), LIMITS, None, None)
    assert check._experts and not sizes


@pytest.mark.parametrize(("add", "reason"), [(lambda sums: None, "logits are"), (lambda sums: 1 / 0, "ZeroDivision")])
def test_segments_that_fail_their_trial_are_not_used(cpu, monkeypatch, caplog, add, reason):
    monkeypatch.setattr(CpuHandover, "receive", lambda *_: add)
    model, graphs = checked(cpu)
    assert graphs.forms == {Form.WHOLE} and graphs.padding
    assert f"cpu failed a trial of steps in segments: {reason}" in caplog.text
    assert np.array_equal(model.logits(runs := first_tokens(1)), model.plain_logits(runs))


def test_padding_that_fails_its_trial_is_given_up_and_the_graphs_are_kept(cpu, monkeypatch, caplog):
    route = cpu.route

    def route_one_row_too_few(*arguments, real_rows, **others):
        return route(*arguments, real_rows=None if real_rows is None else too_few, **others)

    too_few = np.array([4], np.int32)
    monkeypatch.setattr(cpu, "route", route_one_row_too_few)
    _, graphs = checked(cpu)
    assert graphs.forms == set(Form) and graphs.padding is None
    assert "cpu failed a trial of padded steps as one graph: logits are" in caplog.text
