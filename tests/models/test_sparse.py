"""Random models with sparse attention give the answers that transformers computes from the same files."""

import contextlib
import functools
import importlib
import itertools
import json
import math
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from gpud.checkpoint.finder import find_layout
from gpud.checkpoint.manifest import read_manifest
from gpud.checkpoint.shards import SINGLE, Tensor
from gpud.checkpoint.spec import parse_spec
from gpud.device import open_device
from gpud.device.batch import Run, StateSlots
from gpud.device.cuda.device import CudaDevice
from gpud.device.interface import CpuOptions, Phase
from gpud.engine.model.decoder import Decoder
from gpud.engine.model.limits import Limits
from gpud.experts.channel.client import Channel
from gpud.experts.router import Router
from gpud.experts.store import ExpertStore, Resident
from gpud.formats.weight import Span
from tests.engine.test_graphs import checked
from tests.engine.test_overlap import check_halves
from tests.support import llama_source
from tests.support.daemons import Daemons
from tests.support.gguf_files import check_twin
from tests.support.interpreter import Recorder
from tests.support.oracle import Oracle, Rig, deployed, load, random_prompt
from tests.support.quantised import E4M3, write_tensors
from tests.support.sparse import (
    CASES,
    LATENT,
    PUBLISHED,
    QWEN,
    TABLE,
    TRIED,
    V4,
    YARN,
    Case,
    quantised_as_deepseek_v4,
    save_sparse,
)

pytestmark = pytest.mark.slow

PAGES = np.arange(64, dtype=np.int32)
TINY = {"num_hidden_layers": 2, "hidden_size": 32, "num_experts_per_tok": 2}
ON_EACH_DEVICE = {
    "glm5-tiny": Case(LATENT | TINY | {"model_type": "glm_moe_dsa", "index_topk_pattern": "FS", "index_topk": 5}),
    "qwen4-tiny": Case(
        (QWEN | TABLE | TINY)
        | {"model_type": "qwen4_moe_text", "layer_types": ["linear_attention", "full_attention"], "ple_layer_ids": [1]}
        | {"indexer_budget": 8, "eos_token_id": [17, 40], "linear_num_key_heads": 1, "linear_num_value_heads": 1}
    ),
    "deepseek_v4-tiny": Case(CASES["deepseek_v4-other-spans"].config | TINY | {"index_topk": 2}),
}
"""Small enough for Triton's interpreter."""


@pytest.fixture(scope="module", autouse=True)
def ties_go_to_the_first():
    """torch.topk breaks ties anyhow, so transformers is asked for its stable order."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("deepseek_v32", "deepseek_v4", "glm_moe_dsa", "qwen4", "qwen4_exp", "qwen4_moe"):
            module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
            stable = functools.partial(module.select_topk_indices, deterministic=True)
            patch.setattr(module, "select_topk_indices", stable)
        yield


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A case's folder, and its oracle."""

    @functools.cache
    def make(name):
        folder, case = tmp_path_factory.mktemp(name), (CASES | ON_EACH_DEVICE)[name]
        save_sparse(folder, case.config, case.dtype)
        return folder, Oracle(load(folder, case.config))

    return make


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Daemons(tmp_path_factory.mktemp("rig")) as daemons:
        yield Rig(daemons)


def decoder_of(folder, device):
    manifest = read_manifest(folder)
    store = ExpertStore(manifest.spec)
    for number, weight in enumerate(manifest.layout.experts):
        store.add(device, number, Resident(None, device.load(weight.under(folder))))

    def locate(name):
        return contextlib.nullcontext(manifest.weight(name).under(folder))

    limits = Limits(2048, 64, 2048, 64, state_slots=2)
    return Decoder(manifest, locate, device, Router(1, "", store, Channel(), 1), limits), store


def check_decoder(decoder, oracle, length, tolerance):
    """Two chunks, and then two tokens that are replayed. The prompt has the tokens that end a text."""
    tokens = random_prompt(length)
    tokens[-9], tokens[-6], tokens[-5] = 40, 17, 2
    cuts = [0, length - 7, length - 2, length - 1, length]
    for start, end in itertools.pairwise(cuts):
        phase = Phase.DECODE if end - start == 1 else Phase.PREFILL
        run = Run(tokens[start:end], start, PAGES[::-1], phase, 1, StateSlots(1, 1), tokens[:start][-7:])
        logits = decoder.step([run])[0].row.astype(float)
        wanted = oracle.logprobs(*tokens)[end - length - 1]
        np.testing.assert_allclose(logits - np.log(np.exp(logits).sum()), wanted, atol=tolerance)


@pytest.mark.parametrize("name", ON_EACH_DEVICE)
def test_every_logprob_on_each_device(device, made, name):
    folder, oracle = made(name)
    check_decoder(decoder_of(folder, device)[0], oracle, 15, 0.002)


@pytest.mark.parametrize("name", ON_EACH_DEVICE)
def test_halves_of_a_prompt_change_no_logit(made, name):
    check_halves(made(name)[0])


@pytest.mark.parametrize("name", ON_EACH_DEVICE)
def test_padded_recordings_in_segments_pass_their_trial(made, name, caplog):
    checked(open_device("cpu", CpuOptions(2)), made(name)[:1])
    assert "failed a trial" not in caplog.text


@pytest.mark.parametrize("name", ON_EACH_DEVICE)
def test_no_step_after_the_warm_up_needs_another_gpu_kernel(made, name):
    device = CudaDevice("cuda:0", driver := Recorder())
    decoder, store = decoder_of(made(name)[0], device)
    store.warm_up(device)
    decoder.warm_up()
    compiled = set(driver.variants)
    for sequences in (1, 2, 17, 40, 64):
        decoding = [Run([0], 5, PAGES, Phase.DECODE)] * sequences
        decoder.step(decoding)
        for length in (1, 2, 20, 70, 200, 1900):
            decoder.step([Run([0] * length, 0, PAGES, Phase.PREFILL), *decoding[1:]])
    assert driver.variants == compiled


@pytest.mark.parametrize("name", CASES)
def test_through_http_in_every_way(rig, made, name):
    folder, oracle = made(name)
    read_manifest(folder).check_decoder()
    oracle.check_every_way(rig, folder, CASES[name].length)


def variant_of(folder, config, stored, values):
    """Returns a folder with the `stored` tensors, and the oracle of their `values`."""
    write_tensors(folder / SINGLE, values)
    (other := folder / "variant").mkdir()
    write_tensors(other / SINGLE, stored)
    quantisation = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    (other / "config.json").write_text(json.dumps(config | {"quantization_config": quantisation}))
    shutil.copy(folder / "tokenizer.json", other)
    return other, Oracle(load(folder, config))


def test_deepseek_v4_as_published_in_fp4_and_fp8(rig, tmp_path):
    config = V4 | {"hidden_size": 160, "moe_intermediate_size": 64, "index_topk": 64, "expert_dtype": "fp4"}
    save_sparse(tmp_path, config)
    folder, oracle = variant_of(tmp_path, config, *quantised_as_deepseek_v4(load_file(tmp_path / SINGLE)))
    assert read_manifest(folder).dtype == "MXFP4"
    with deployed(rig.controller, folder) as name:
        check_twin(rig.controller, name, oracle)


def test_a_worker_that_fetches_its_weights_reads_an_fp8_table_from_its_cache(daemons, tmp_path):
    config = CASES["flash-next-two-tables"].config | {"ngram_vocab_size_base": 200_000, "ple_layer_ids": [2]}
    (source := tmp_path / "model").mkdir()
    save_sparse(source, config)
    values = load_file(source / SINGLE)
    stored = values | {"model.layers.1.ple.ple_embedding.ngram_embedding.weight_scale": np.float32([0.125])}
    for name in [name for name in values if ".shard_" in name]:
        stored[name] = (values[name] * 8).astype(E4M3)
        values[name] = stored[name].astype(np.float32) / 8
    folder, oracle = variant_of(source, config, stored, values)
    controller, budget = daemons.start("main", "--no-worker"), 8 * 2**20
    assert sum(tensor.nbytes for name, tensor in stored.items() if ".shard_" in name) > budget
    daemons.start("fetcher", "--join", controller.url, devices=f"cpu={budget}", local_weights=False)
    controller.wait_state("workers", "fetcher", "ready")
    oracle.check_alone(controller, folder, 70)


def cut(config):
    """One layer of each kind, few experts, a small vocabulary and a short table. All widths stay."""
    fewer = {"vocab_size": 263, "eos_token_id": 2, "ngram_vocab_size_base": 300, "max_position_embeddings": 1024}
    fewer |= {"num_experts": 12, "full_attention_interval": 2, "ple_layer_ids": [1], "num_hidden_layers": 2}
    if "n_routed_experts" in config:
        fewer |= {"n_routed_experts": 2, "num_experts_per_tok": 1, "n_group": 1, "topk_group": 1}
        fewer |= {"first_k_dense_replace": 0, "compress_ratios": [4, 128], "num_hash_layers": 1}
        fewer |= {"num_hidden_layers": 2 if "compress_ratios" in config else 1}
    return config | {key: value for key, value in fewer.items() if key in config}


@pytest.mark.parametrize("name", TRIED)
def test_a_published_config_cut_to_a_few_layers(daemons, tmp_path, name):
    (folder := tmp_path / "model").mkdir()
    save_sparse(folder, config := cut(PUBLISHED[name]), "bfloat16")
    Oracle(load(folder, config)).check_alone(daemons.start(devices="cpu=2GiB"), folder, 130)
    shutil.rmtree(folder)


@pytest.mark.parametrize(
    ("name", "billions", "table_billions"),
    [
        ("DeepSeek-V3.2", 671.9, 0),
        ("GLM-5", 743.9, 0),
        ("Qwen3.8-Flash-Next", 125.7, 51.2),
        ("Qwen4-35B-A3B", 35.1, 20.5),
        ("DeepSeek-V4-Flash", 284.3, 0),
    ],
)
def test_a_published_config_has_its_number_of_parameters(tmp_path, name, billions, table_billions):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    (tmp_path / "config.json").write_text(text := json.dumps(PUBLISHED[name]))
    with torch.device("meta"):
        state = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path)).state_dict()
    tensors = {
        key: Tensor(
            Span("shard", 0, 2 * math.prod(t.shape)), "BF16" if t.is_floating_point() else "I64", tuple(t.shape)
        )
        for key, t in state.items()
    }
    spec, layout = find_layout(parse_spec(text), tensors)
    spec.check_decoder()
    loaded = [*layout.experts, *(dense.weight for dense in layout.dense.values() if dense.size)]
    on_disk = [dense.weight for dense in layout.dense.values() if not dense.size]
    counts = [round(sum(weight.size for weight in weights) / 2e9, 1) for weights in (loaded, on_disk)]
    assert counts == [billions, table_billions]


CONVERTED = {
    "DeepseekV32ForCausalLM": CASES["deepseek_v32"].config
    | {"scoring_func": "sigmoid", "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "GlmMoeDsaForCausalLM": LATENT
    | {"model_type": "glm_moe_dsa", "indexer_types": ["full", "shared", "full"], "scoring_func": "sigmoid"},
    "Qwen4ExpForCausalLM": QWEN
    | TABLE
    | {"model_type": "qwen4_exp_text", "output_gate_type": "sigmoid", "eos_token_id": 17, "ple_embed_dim": 128}
    | {"mtp_num_hidden_layers": 1},
    "DeepseekV4ForCausalLM": V4
    | {"hidden_size": 160, "moe_intermediate_size": 64, "rope_scaling": YARN, "index_topk": 64},
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """By architecture: what llama.cpp's converter makes of a model, and that model's oracle."""
    made = {}
    for architecture, given in CONVERTED.items():
        folder = tmp_path_factory.mktemp(architecture)
        save_sparse(folder, given)
        config = json.loads((folder / "config.json").read_text()) | given | {"architectures": [architecture]}
        if architecture == "DeepseekV4ForCausalLM":  # the converter takes only the published form
            del config["rope_parameters"], config["layer_types"]
            stored, values = quantised_as_deepseek_v4(load_file(folder / SINGLE), fp8=False)
            folder, oracle = variant_of(folder, config, stored, values)
        else:
            oracle = Oracle(load(folder, config))
        if architecture == "Qwen4ExpForCausalLM":  # as transformers spells layer_types, the converter finds no indexer
            (folder / "config.json").write_text(json.dumps(config | {"model_type": "unknown"}))
        made[architecture] = folder, oracle
    llama_source.convert(*(folder for folder, _ in made.values()))
    return {architecture: (folder.with_suffix(".gguf"), oracle) for architecture, (folder, oracle) in made.items()}


@pytest.mark.parametrize("architecture", CONVERTED)
def test_as_llama_cpp_converts_it(rig, converted, architecture):
    path, oracle = converted[architecture]
    if architecture == "DeepseekV4ForCausalLM":  # whose experts stay in FP4
        with deployed(rig.controller, path) as name:
            check_twin(rig.controller, name, oracle)
    else:
        oracle.check_alone(rig.controller, path, 140)
