"""Models with a recurrent state on each device, from the files that llama.cpp's converter wrote."""

import contextlib
import json

import numpy as np
import pytest

from gpud.checkpoint.manifest import read_manifest
from gpud.device.batch import Run, StateSlots
from gpud.device.cuda.device import CudaDevice
from gpud.device.cuda.proof import ProvenDevice
from gpud.device.interface import Phase
from gpud.engine.model.decoder import Decoder
from gpud.engine.model.limits import Limits
from gpud.errors import GpudError
from gpud.experts.channel.client import Channel
from gpud.experts.router import Router
from gpud.experts.store import ExpertStore, Resident
from tests.device.test_proof import Wrong
from tests.support.daemons import DEVICE
from tests.support.hybrid_fixtures import CHANGES, FOLDER
from tests.support.interpreter import Recorder

PAGES = np.arange(64, dtype=np.int32)
INTERPRETED = ("qwen3.5-dense", "nemotron-latent")
"""Between them they have every kernel, and Triton's interpreter takes some seconds for each."""


def build(name, device):
    manifest = read_manifest(FOLDER, f"{name}.gguf")
    store = ExpertStore(manifest.spec)
    for number, weight in enumerate(manifest.layout.experts):
        store.add(device, number, Resident(None, device.load(weight.under(FOLDER))))

    def locate(key):
        return contextlib.nullcontext(manifest.weight(key).under(FOLDER))

    limits = Limits(2048, 64, 2048, 64, state_slots=3)
    return Decoder(manifest, locate, device, Router(1, "", store, Channel(), 1), limits), store


CASES = [("cpu", name) for name in CHANGES]
CASES += [pytest.param("cuda", name, marks=pytest.mark.slow) for name in (INTERPRETED if DEVICE == "cpu" else CHANGES)]


@pytest.mark.parametrize(("device", "name"), CASES, indirect=["device"])
def test_greedy_continuation_from_a_saved_state_and_in_replayed_steps(device, name):
    (decoder, _), case = build(name, device), json.loads((FOLDER / "expected.json").read_text())[name]
    decoder.step([Run([*case["prompt"][:7], 1, 2], 0, PAGES, Phase.PREFILL, 0, StateSlots(0, 0, 1, 7))])
    run = Run(case["prompt"][7:], 7, PAGES, Phase.PREFILL, state=StateSlots(1, 2))
    count = 2 if device.is_gpu and DEVICE == "cpu" else None
    for token, logprob in zip(case["token_ids"][:count], case["logprobs"][:count], strict=True):
        logits = decoder.step([run])[0].row.astype(float)
        found = logits - np.log(np.exp(logits).sum())
        assert found[token] == pytest.approx(logprob, abs=0.02 if device.name == "cpu" else 0.15)
        slots = StateSlots(run.state.target, run.state.source)
        run = Run([token], run.start + len(run.tokens), PAGES, Phase.DECODE, state=slots)


@pytest.mark.parametrize("name", INTERPRETED)
def test_no_step_after_the_warm_up_needs_another_gpu_kernel(name):
    device = CudaDevice("cuda:0", driver := Recorder())
    decoder, store = build(name, device)
    store.warm_up(device)
    decoder.warm_up()
    compiled = set(driver.variants)
    for sequences in (1, 2, 40):
        decoding = [Run([0], 5, PAGES, Phase.DECODE, state=StateSlots(1, 0, 2, 1))] * sequences
        decoder.step(decoding)
        for length in (1, 20, 1900):
            decoder.step([Run([0] * length, 0, PAGES, Phase.PREFILL), *decoding[1:]])
    assert driver.variants == compiled


@pytest.mark.slow
@pytest.mark.skipif(DEVICE != "cpu", reason="a real GPU takes its trials in every other test")
@pytest.mark.parametrize(
    ("name", "kernel", "what"),
    [
        ("nemotron-dense", "convolve", "convolutions"),
        ("qwen3-next", "scan", "recurrent states"),
        ("nemotron-dense", "gate", "gates"),
        ("qwen3.5-dense", "pick", "gated attention"),
    ],
)
def test_a_wrong_gpu_kernel_is_refused_and_those_before_it_pass(monkeypatch, name, kernel, what):
    monkeypatch.setattr("gpud.device.cuda.proof.TOKENS", (1,))
    decoder, _ = build(name, ProvenDevice("cuda:0", Wrong(kernel)))
    with pytest.raises(GpudError, match=f"computes {what} wrongly"):
        decoder.step([Run([0], 0, PAGES, Phase.PREFILL)])
