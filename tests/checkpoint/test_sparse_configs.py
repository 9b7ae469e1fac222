"""Variants of sparse attention and of several streams that gpud does not compute are refused by name."""

import json

import pytest

from gpud.checkpoint.spec import parse_spec
from tests.support.sparse import CASES, LATENT, QWEN, TABLE, V4

V32, GLM = LATENT | {"model_type": "deepseek_v32"}, LATENT | {"model_type": "glm_moe_dsa"}
QWEN4 = QWEN | TABLE | {"model_type": "qwen4_moe_text"}


@pytest.mark.parametrize("name", CASES)
def test_the_small_configs_are_run_whole(name):
    parse_spec(json.dumps(CASES[name].config)).check_decoder()


@pytest.mark.parametrize(
    ("config", "key", "value"),
    [
        (V32, "index_topk_freq", 4),
        (V32, "q_lora_rank", None),
        (V32, "index_head_dim", 8),
        (V32, "layer_types", ["full_attention"] * 3),
        (GLM, "index_topk_pattern", "FXS"),
        (GLM, "indexer_types", ["full"]),
        (GLM, "indexer_rope_interleave", False),
        (GLM, "index_kpool", 4),
        (QWEN4, "indexer_kv_heads", 2),
        (QWEN4, "indexer_budget", 25),
        (QWEN4, "hc_count", 1),
        (QWEN4, "ple_layer_ids", [0]),
        (QWEN4, "ple_embed_dim", 50),
        (QWEN4, "ple_conv_kernel_size", 9),
        (QWEN4, "eos_token_id", None),
        (V4, "compress_ratios", [0, 8, 4]),
        (V4, "compress_ratios", [4]),
        (V4, "scoring_func", "softmax"),
        (V4, "o_groups", 5),
        (V4, "n_shared_experts", 2),
        (V4, "head_dim", 1024),
    ],
)
def test_a_variant_is_refused_by_name(config, key, value):
    spec = parse_spec(json.dumps(config | {key: value}))
    assert spec.architecture is None and key in spec.refusal
