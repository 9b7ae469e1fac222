"""Small models in each quantised format answer as their dequantised twins do in transformers."""

import json
import shutil

import pytest
from safetensors.numpy import load_file

import gpud
from gpud.checkpoint.manifest import read_manifest
from gpud.checkpoint.shards import SINGLE
from gpud.control.placement.footprint import Sizing, measure
from gpud.errors import BadCheckpoint
from tests.support.cluster import CONTEXT, MODEL, Pool, Traffic
from tests.support.codings import CODINGS, encoded
from tests.support.daemons import CHECKPOINTS
from tests.support.gguf_files import INT8_TOLERANCE, check_twin
from tests.support.oracle import Oracle, deployed, load, logprobs_of, random_prompt, save_random
from tests.support.quantised import write_tensors

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 128, "moe_intermediate_size": 64, "num_experts": 4, "num_experts_per_tok": 4}
"""Each token picks every expert, or the rounding of activations would now and then change the choice."""


def twins(folder, coding, modules=("_proj", "lm_head"), fused=False):
    """The quantised model's folder, and its twin in transformers."""
    config, stored = json.loads((CHECKPOINTS / "qwen3_moe" / "config.json").read_text()) | SIZES, {}
    save_random(folder, config, save_original_format=not fused)
    values = load_file(folder / SINGLE)
    for name, tensor in values.items():
        if any(module in name for module in modules):
            tensors, values[name] = encoded(name.removesuffix(".weight"), tensor, coding)
            stored |= tensors
        else:
            stored[name] = tensor
    write_tensors(folder / SINGLE, values)
    (quantised := folder / "quantised").mkdir()
    write_tensors(quantised / SINGLE, stored)
    (quantised / "config.json").write_text(json.dumps(config | {"quantization_config": coding.config}))
    shutil.copy(folder / "tokenizer.json", quantised)
    assert read_manifest(quantised).dtype == coding.title
    return quantised, load(folder, config)


@pytest.mark.parametrize("name", CODINGS)
def test_a_model_answers_as_its_twin(daemon, tmp_path, name):
    folder, twin = twins(tmp_path, CODINGS[name], fused=name in ("int4", "nvfp4", "fp8-tensor"))
    if CODINGS[name].title == "FP8":
        Oracle(twin).check_alone(daemon, folder, 40)
        return
    with deployed(daemon, folder) as model:
        check_twin(daemon, model, Oracle(twin))


def test_answers_hold_while_experts_move_between_workers(daemons, tmp_path):
    folder, twin = twins(tmp_path, CODINGS["gptq"])
    footprint, pool, oracle = measure(read_manifest(folder)), Pool(daemons), Oracle(twin)
    half = (footprint.experts // 2 + 1) * footprint.largest_expert
    instance = Sizing(footprint, CONTEXT).instance_memory("cpu", CONTEXT).claim_bytes
    pool.join(head={"devices": f"cpu={instance}"}, **{worker: {"devices": f"cpu={half}"} for worker in "abc"})
    pool.deploy(source=folder)
    with Traffic(lambda: check_twin(pool.controller, MODEL, oracle)) as traffic:
        traffic.flows()
        drained = min(pool.holders())
        pool.controller.call("POST", f"/api/v1/workers/{drained}/drain")
        pool.controller.wait_state("workers", drained, "maintenance")
        assert drained not in pool.holders()
        traffic.flows()
    assert pool.controller.cli("verify", MODEL).returncode == 0


def test_the_adapter_serves_a_model_whose_experts_alone_are_quantised(daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUD_URL", daemon.url)
    folder, twin = twins(tmp_path, CODINGS["awq"], modules=[".experts."])
    with deployed(daemon, folder, backend="experts") as name:
        found = logprobs_of(gpud.load_model(name, dtype="float32"), random_prompt(20))
    assert abs(found - logprobs_of(twin, random_prompt(20))).max() <= INT8_TOLERANCE


def test_the_adapter_names_a_quantised_tensor_that_transformers_would_need(daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUD_URL", daemon.url)
    folder, _ = twins(tmp_path, CODINGS["awq"])
    with deployed(daemon, folder, backend="experts") as name, pytest.raises(BadCheckpoint, match=r"lm_head\.qweight"):
        gpud.load_model(name)
