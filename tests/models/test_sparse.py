"""Random models with sparse attention give the answers that transformers computes from the same files."""

import contextlib
import functools
import importlib
import itertools
from typing import NamedTuple

import numpy as np
import pytest

from gpud.checkpoint.manifest import read_manifest
from gpud.device.batch import Run, StateSlots
from gpud.device.cuda.device import CudaDevice
from gpud.device.interface import Phase
from gpud.engine.model.decoder import Decoder, Limits
from gpud.experts.channel.client import Channel
from gpud.experts.router import Router
from gpud.experts.store import ExpertStore, Resident
from tests.support.daemons import Daemons
from tests.support.interpreter import Recorder
from tests.support.oracle import Oracle, Rig, load, random_prompt, save_random

pytestmark = pytest.mark.slow

PAGES = np.arange(64, dtype=np.int32)
BASE = {
    "vocab_size": 263,
    "hidden_size": 72,
    "intermediate_size": 52,
    "moe_intermediate_size": 37,
    "pad_token_id": None,
}
BASE |= {"num_hidden_layers": 3, "num_attention_heads": 6, "num_experts_per_tok": 3, "max_position_embeddings": 1024}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LATENT = BASE | {"n_routed_experts": 12, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
LATENT |= {"kv_lora_rank": 27, "q_lora_rank": 35, "qk_nope_head_dim": 13, "qk_rope_head_dim": 10, "v_head_dim": 17}
LATENT |= {"num_key_value_heads": 6, "index_n_heads": 5, "index_head_dim": 22, "index_topk": 19}
QWEN = BASE | {"num_experts": 7, "shared_expert_intermediate_size": 45, "num_key_value_heads": 2, "head_dim": 24}
QWEN |= {"linear_key_head_dim": 12, "linear_value_head_dim": 10, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
QWEN |= {"layer_types": ["full_attention", "linear_attention", "full_attention"], "hc_lowrank": 11, "eos_token_id": 2}
QWEN |= {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 14}
QWEN |= {"indexer_budget": 24, "indexer_compress_ratio": 4}
QWEN |= {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}}
TABLE = {"ple_layer_ids": [2], "ple_embed_dim": 48, "heads_per_ngram": 2, "ngram_vocab_size_base": 300}
TABLE |= {"split_ngram_parts": 4}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 72}
VISION |= {"num_position_embeddings": 4, "patch_size": 2}


class Case(NamedTuple):
    config: dict
    dtype: str = "float32"
    """Rounding can swap two blocks that all but tie, so a 16-bit case picks enough of them for that not to matter."""
    length: int = 90


CASES = {
    "deepseek_v32": Case(
        LATENT
        | {"model_type": "deepseek_v32", "n_group": 3, "topk_group": 2}
        | {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
        length=550,
    ),
    "glm5-shared-picks": Case(
        LATENT | {"model_type": "glm_moe_dsa", "index_topk_pattern": "FSF", "attention_bias": True}
    ),
    "glm5-bf16": Case(LATENT | {"model_type": "glm_moe_dsa", "index_topk": 280, "index_topk_freq": 2}, "bfloat16", 300),
    "qwen4-as-published": Case(
        {"model_type": "qwen4_moe", "vision_config": VISION}
        | {"text_config": QWEN | TABLE | {"output_gate_type": "sigmoid", "eos_token_id": [17, 40]}},
        length=550,
    ),
    "flash-next-two-tables": Case(
        QWEN
        | TABLE
        | {"model_type": "qwen4_exp_text", "hc_count": 3, "indexer_compress_ratio": 3, "norm_topk_prob": False}
        | {"layer_types": ["linear_attention", "linear_attention", "full_attention"], "attention_bias": True}
        | {"ple_layer_ids": [1, 2], "ngram_size": 4, "ple_conv_kernel_size": 3, "tie_word_embeddings": True}
    ),
    "qwen4-dense": Case(QWEN | {"model_type": "qwen4_text", "indexer_budget": 280}, length=300),
}
ON_EACH_DEVICE = ["glm5-shared-picks", "qwen4-as-published"]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A case's folder, and its oracle. torch.topk breaks ties anyhow, so transformers is asked for its stable order."""

    @functools.cache
    def make(name):
        folder, case = tmp_path_factory.mktemp(name), CASES[name]
        save_random(folder, case.config, case.dtype)
        model = load(folder, case.config)
        module = importlib.import_module(type(model).__module__)
        patch.setattr(module, "select_topk_indices", functools.partial(module.select_topk_indices, deterministic=True))
        return folder, Oracle(model)

    with pytest.MonkeyPatch.context() as patch:
        yield make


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
    check_decoder(decoder_of(folder, device)[0], oracle, 38, 0.002)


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
