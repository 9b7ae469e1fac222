"""The whole decoder on each device, without a daemon."""

import contextlib

import numpy as np
import pytest

from gpud.checkpoint.manifest import read_manifest
from gpud.device import open_device
from gpud.device.batch import Run
from gpud.device.cuda.device import CudaDevice
from gpud.device.interface import CpuOptions, Phase
from gpud.engine.model.decoder import Decoder
from gpud.engine.model.limits import Limits
from gpud.experts.channel.client import Channel
from gpud.experts.router import Router
from gpud.experts.store import ExpertStore, Resident
from tests.models.test_reference import LARGE, SUPPORTED
from tests.support.daemons import CHECKPOINTS, DEVICE, expected
from tests.support.interpreter import Recorder

PAGES = np.arange(64, dtype=np.int32)


def build(checkpoint, device, spilled=()):
    """The experts in `spilled` go to host memory."""
    folder = CHECKPOINTS / checkpoint
    manifest = read_manifest(folder)
    store = ExpertStore(manifest.spec)
    for number, weight in enumerate(manifest.layout.experts):
        home = open_device("cpu", CpuOptions(2)) if number in spilled else device
        store.add(home, number, Resident(None, home.load(weight.under(folder))))

    def locate(name):
        return contextlib.nullcontext(manifest.weight(name).under(folder))

    return Decoder(manifest, locate, device, Router(1, "", store, Channel(), 1), Limits(2048, 64, 2048, 64)), store


def one_case(device, checkpoint, spilled=()):
    """Triton's interpreter takes about 20 s for each."""
    slow = checkpoint in LARGE or (device == "cuda" and not spilled and DEVICE == "cpu")
    return pytest.param(device, checkpoint, spilled, marks=[pytest.mark.slow] * slow)


CASES = [one_case(device, name) for device in ("cpu", "cuda") for name in SUPPORTED]
CASES += [one_case(device, "qwen2_moe", range(3, 12)) for device in ("cpu", "cuda")]


@pytest.mark.parametrize(("device", "checkpoint", "spilled"), CASES, indirect=["device"])
def test_greedy_continuation(device, checkpoint, spilled):
    (decoder, _), case = build(checkpoint, device, spilled), expected(checkpoint)["greedy"]
    run = Run(case["prompt"], 0, PAGES[1:2], Phase.PREFILL)
    for token, logprob in zip(case["token_ids"], case["logprobs"], strict=True):
        logits = decoder.step([run])[0].row.astype(float)
        assert logits.argmax() == token
        assert logits[token] - np.log(np.exp(logits).sum()) == pytest.approx(
            logprob, abs=0.05 if device.name == "cpu" else 0.15
        )
        run = Run([token], run.start + len(run.tokens), run.pages, Phase.DECODE)


def test_a_step_returns_the_logits_that_are_asked_for_and_no_others():
    (decoder, _), prompt = build("qwen3_moe", open_device("cpu", CpuOptions(2))), [5, 9, 2, 7, 4, 8]
    wanted = [decoder.step([Run(prompt[:length], 0, PAGES[:1], Phase.PREFILL)])[0].row for length in (4, 5, 6, 1)]
    assert decoder.step([Run(prompt[:2], 0, PAGES[1:2], Phase.PREFILL, logit_rows=0)]) == []
    runs = [
        Run(prompt[2:], 2, PAGES[1:2], Phase.PREFILL, logit_rows=3),
        Run(prompt, 0, PAGES[2:3], Phase.PREFILL, logit_rows=0),
        Run(prompt[:1], 0, PAGES[3:4], Phase.PREFILL),
    ]
    np.testing.assert_allclose([logits.row for logits in decoder.step(runs)], wanted, atol=0.02)


def test_the_cpu_computes_its_experts_between_the_launch_of_the_gpus_and_the_next_wait(monkeypatch):
    device, events = CudaDevice("cuda:0", driver := Recorder()), []
    decoder, store = build("qwen3_moe", device, spilled=range(1, 16, 2))
    cpu = store.layer("cpu", 0).device

    def read(*buffers):
        events.append("wait")
        return [np.arange(b.nbytes // b.dtype.itemsize).astype(b.dtype).reshape(b.shape) for b in buffers]

    driver.read, driver.run = read, lambda variant, *_: events.append(variant.kernel.__name__)
    monkeypatch.setattr(cpu, "experts", lambda x, ids, *_: events.append(ids.tolist()) or np.zeros_like(x))
    decoder.step([Run([0], 0, PAGES, Phase.PREFILL)])
    first = events.index("route")
    assert events[first + 1 : first + 6] == ["wait", "vector_inner", "vector_outer", [[-1, 1]], "add"]


@pytest.mark.parametrize("checkpoint", ["qwen2_moe", *LARGE])
def test_no_step_after_the_warm_up_needs_another_gpu_kernel(checkpoint):
    device = CudaDevice("cuda:0", driver := Recorder())
    decoder, store = build(checkpoint, device)
    store.warm_up(device)
    decoder.warm_up()
    compiled = set(driver.variants)
    for sequences in (1, 2, 11, 17, 30, 40, 64):
        decoding = [Run([0], 5, PAGES, Phase.DECODE)] * sequences
        decoder.step(decoding)
        for length in (1, 2, 12, 20, 70, 200, 1900):
            decoder.step([Run([0] * length, 0, PAGES, Phase.PREFILL), *decoding[1:]])
        decoder.step([Run([0] * 70, 0, PAGES, Phase.PREFILL, logit_rows=0), *decoding[1:]])
    assert driver.variants == compiled
