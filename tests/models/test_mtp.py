"""Multi-token heads give transformers' logits, their guesses are used, and no model depends on them."""

import functools
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from gpud.checkpoint.manifest import read_manifest
from gpud.checkpoint.shards import SINGLE
from gpud.control.placement.footprint import USEFUL_CONTEXT, Sizing, measure
from gpud.device.batch import Run, StateSlots
from gpud.device.interface import Phase
from gpud.engine.drafts.drafter import Drafter
from gpud.engine.sampling.sampler import Sampling
from tests.models.test_sparse import ties_go_to_the_first  # noqa: F401
from tests.support import llama_source
from tests.support.cluster import metric
from tests.support.daemons import Daemons
from tests.support.drafts import decoder_of, generate
from tests.support.mtp import CASES, WithHead
from tests.support.oracle import deployed, random_prompt

pytestmark = pytest.mark.slow

PAGES = np.array([3, 1, 5, 2], np.int32)
CONVERTED = ["deepseek_v32", "glm5", "glm4.5", "qwen3.5", "flash-next"]
"""The last changes the converter's names for an indexer."""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return functools.cache(lambda name: WithHead(tmp_path_factory.mktemp(name), CASES[name]))


def with_head(source, device=None):
    decoder = decoder_of(source, device)
    decoder.add_head()
    return decoder


def check_logits(decoder, reference, length=70, tolerance=2e-3):
    """Of a prompt, of a step with three tokens, and of two guesses that follow each other."""
    tokens, guesses, head, got = random_prompt(length + 4), [11, 12], decoder.head, []
    for start, end, phase in ((0, length, Phase.PREFILL), (length, length + 3, Phase.DECODE)):
        decoder.step([Run(tokens[start:end], start, PAGES, phase, before=tokens[:start][-7:])])
        got += head.predict([Run(tokens[start + 1 : end + 1], start, PAGES, phase, 3)], range(end - start)).tolist()
    for n, (guess, row) in enumerate(zip(guesses, (2, 0), strict=True)):
        run = Run([guess], length + 3 + n, PAGES, Phase.DECODE, state=StateSlots(n, 1))
        got += head.predict([run], [row]).tolist()
    np.testing.assert_allclose(got, reference.logits(tokens, guesses)[-8:], atol=tolerance)


@pytest.mark.parametrize("name", CASES)
def test_logits_are_the_references(made, name):
    check_logits(with_head(made(name).folder), made(name))


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_logits_on_a_gpu(made, device):
    check_logits(with_head(made("qwen3.5-dense").folder, device), made("qwen3.5-dense"), length=5, tolerance=0.02)


def test_logits_as_llama_cpp_converts_it(made, tmp_path):
    for name in CONVERTED:
        folder = shutil.copytree(made(name).folder, tmp_path / name.replace(".", "_"))
        if name == "flash-next":  # as transformers spells layer_types, the converter finds no indexer
            config = json.loads((folder / "config.json").read_text())
            (folder / "config.json").write_text(json.dumps(config | {"model_type": "unknown"}))
    llama_source.convert(*(tmp_path / name.replace(".", "_") for name in CONVERTED))
    for name in CONVERTED:
        check_logits(with_head(tmp_path / f"{name.replace('.', '_')}.gguf"), made(name))


@pytest.mark.parametrize("name", ["qwen3.5", "qwen4", "deepseek_v3", "deepseek_v4"])
def test_each_guess_is_the_references_whatever_became_of_the_last(made, name, monkeypatch):
    """The bias makes tokens few, for the model and for the head, so that some guesses are right."""
    reference, decoder, guessed = made(name), with_head(made(name).folder), []
    prompts, sampling = [random_prompt(70), random_prompt(5, 1)], Sampling(logit_bias={8: 50, 9: 50}, logprobs=0)
    plain, _ = generate(decoder_of(reference.folder), prompts, 40, sampling)

    class Eager(Drafter):
        def draft(self, rooms, spare, recomputes):
            proposals = {sequence: self._heads.propose(sequence, 3).tokens for sequence in rooms}
            guessed.extend((list(one.tokens(0, one.length)), own) for one, own in proposals.items() if own)
            return {sequence: own for sequence, own in proposals.items() if own}

    def biased(runs, rows, predict=decoder.head.predict):
        logits = predict(runs, rows)
        return logits + 50 * np.isin(np.arange(logits.shape[1]), [8, 9])

    monkeypatch.setattr("gpud.engine.drafts.heads.choose_depth", lambda *_: 3)
    decoder.head.predict = biased
    drafted, meter = generate(decoder, prompts, 40, sampling, Eager(head=decoder.head))
    assert drafted == plain and 0 < meter.drafts().right < meter.drafts().checked
    for tokens, guesses in guessed[::7]:
        logits = reference.logits(tokens, guesses[:-1])[-len(guesses) :]
        assert (logits[:, 8:10].max(1) - logits[range(len(guesses)), guesses]).max() < 2e-3


def without(folder, copy, damaged):
    shutil.copytree(folder, copy)
    save_file({key: value for key, value in load_file(folder / SINGLE).items() if damaged not in key}, copy / SINGLE)
    return read_manifest(copy)


def test_a_head_changes_no_experts_number_and_one_that_cannot_be_read_is_left_out(made, tmp_path):
    folder = made("qwen3.5").folder
    whole, absent = read_manifest(folder), without(folder, tmp_path / "absent", "mtp.")
    broken = without(folder, tmp_path / "broken", "mtp.layers.0.self_attn.k_proj")
    assert whole.spec == absent.spec == broken.spec and whole.dense_bytes == absent.dense_bytes
    assert whole.layout.mtp and not absent.layout.mtp and not broken.layout.mtp
    assert "k_proj" in broken.layout.mtp_refusal and not absent.layout.mtp_refusal
    assert measure(broken) == measure(absent)


def test_a_head_is_budgeted_and_gives_way_to_the_context(made):
    manifest = read_manifest(made("deepseek_v3").folder)
    sizing = Sizing(measure(manifest))
    plain, roomy = sizing.instance_memory("cpu", USEFUL_CONTEXT), sizing.largest("cpu", 2**40)
    weights = sum(weight.size for weight in manifest.layout.mtp_weights.values())
    cache = plain.context * manifest.kv_token_bytes // manifest.spec.layers
    assert roomy.mtp and roomy.claim_bytes > plain.claim_bytes + weights + cache
    assert sizing.largest("cpu", roomy.claim_bytes - 1) == plain == sizing._replace(drafts=False).largest("cpu", 2**40)


def test_through_http_with_a_worker_that_fetches_it(made, tmp_path):
    """A head whose last norm is zero always guesses token 0, which n-grams cannot before it has come twice."""
    folder = shutil.copytree(made("deepseek_v3").folder, tmp_path / "sure")
    tensors = load_file(folder / SINGLE)
    save_file(tensors | {"model.layers.3.shared_head.norm.weight": np.zeros(72, np.float32)}, folder / SINGLE)
    body = {"prompt": [5, 6], "max_tokens": 3, "logit_bias": {"0": 100}, "return_token_ids": True}
    with Daemons(tmp_path) as daemons:
        controller = daemons.start("main", "--no-worker")
        worker = daemons.start("w", "--join", controller.url, devices="cpu=96MiB", local_weights=False)
        controller.wait_state("workers", "w", "ready")
        with deployed(controller, folder):
            assert controller.call("POST", "/v1/completions", body)["choices"][0]["token_ids"] == [0, 0, 0]
            assert metric(worker, "gpud_accepted_draft_tokens_total") == 1
