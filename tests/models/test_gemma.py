"""Small random models of Gemma 4 give transformers' answers, and sliding layers keep only their windows."""

import contextlib

import numpy as np
import pytest

from gpud.checkpoint.manifest import read_manifest
from gpud.device.batch import Run
from gpud.device.interface import Phase
from gpud.engine.model.decoder import Decoder
from gpud.engine.model.limits import Limits
from gpud.errors import BadCheckpoint
from gpud.experts.channel.client import Channel
from gpud.experts.router import Router
from gpud.experts.store import ExpertStore, Resident
from tests.support.checkpoints import altered
from tests.support.daemons import LOGPROB_TOLERANCE, Daemons
from tests.support.oracle import Oracle, Rig, load, logprobs_of, random_prompt, save_random

SLIDING, FULL = "sliding_attention", "full_attention"
TEXT = {"model_type": "gemma4_text", "vocab_size": 259, "hidden_size": 72, "intermediate_size": 52, "pad_token_id": 0}
TEXT |= {"num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL], "sliding_window": 45}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 20, "global_head_dim": 40}
TEXT |= {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "max_position_embeddings": 1024}
MOE = TEXT | {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 37}
MOE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": 2.0}
ROPES = {
    SLIDING: {"rope_type": "linear", "rope_theta": 300.0, "factor": 2.0},
    FULL: {"rope_type": "proportional", "rope_theta": 90.0, "partial_rotary_factor": 0.6, "factor": 3.0},
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "position_embedding_size": 8}
VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
CONFIGS = {
    "moe": {"model_type": "gemma4", "text_config": MOE, "vision_config": VISION},
    "dense": TEXT
    | {"attention_bias": True, "rope_parameters": ROPES, "tie_word_embeddings": False, "rms_norm_eps": 0.1},
    "unified": {"model_type": "gemma4_unified", "text_config": TEXT | {"model_type": "gemma4_unified_text"}},
}


def gentle_attention(model):
    """Gemma does not divide its scores, and has small gains instead. Without them the cache's rounding would show."""
    for name, weight in model.named_parameters():
        if name.endswith("q_norm.weight"):
            weight *= weight.numel() ** -0.5


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Daemons(tmp_path_factory.mktemp("rig")) as made:
        yield Rig(made)


@pytest.mark.slow
def test_with_experts_as_published(rig, tmp_path):
    save_random(tmp_path, CONFIGS["moe"], "bfloat16", gentle_attention)
    Oracle(load(tmp_path, CONFIGS["moe"])).check_every_way(rig, tmp_path, 530)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dense", "unified"])
def test_dense_as_transformers_writes_it(rig, tmp_path, name):
    save_random(tmp_path, CONFIGS[name], "float32", gentle_attention)
    Oracle(load(tmp_path)).check_alone(rig.controller, tmp_path, 70)


@pytest.mark.slow
def test_each_device_with_heads_of_512_and_pages_for_a_window_alone(device, tmp_path):
    config = MOE | {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "global_head_dim": 512, "sliding_window": 4}
    save_random(tmp_path, config, "float16", gentle_attention)
    manifest, tokens = read_manifest(tmp_path), random_prompt(37)
    store = ExpertStore(manifest.spec)
    for number, weight in enumerate(manifest.layout.experts):
        store.add(device, number, Resident(None, device.load(weight.under(tmp_path))))

    def locate(name):
        return contextlib.nullcontext(manifest.weight(name).under(tmp_path))

    limits, pages = Limits(64, 4, 64, 1, window=4, window_pages=2), np.array([3, 2], np.int32)
    decoder = Decoder(manifest, locate, device, Router(1, "", store, Channel(), 1), limits)
    runs = [
        Run(tokens[:36], 0, pages, Phase.PREFILL, window_pages=np.array([0, 1], np.int32)),
        Run(tokens[36:], 36, pages, Phase.DECODE, window_pages=np.array([1, 1], np.int32)),
    ]
    logits = np.array([decoder.step([run])[0].row for run in runs], float)
    logprobs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    assert np.abs(logprobs - logprobs_of(load(tmp_path), tokens)[-2:]).max() <= LOGPROB_TOLERANCE


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"hidden_size_per_layer_input": 256}, "hidden_size_per_layer_input"),
        ({"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"per_layer_config": {"2": {"sliding_window": 3}}}, "sliding_window"),
        ({"hidden_activation": "silu"}, "'silu' is not supported"),
    ],
)
def test_another_variant_is_refused_by_name(tmp_path, keys, named):
    with pytest.raises(BadCheckpoint, match=named):
        read_manifest(altered(tmp_path / "model", files={"config.json": TEXT | keys}))
