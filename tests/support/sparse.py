"""Configs of the families with sparse attention: small and odd ones, and those of published models."""

import os
import re
from typing import NamedTuple

import numpy as np

from gpud.formats.format import STORED
from tests.support.oracle import save_random
from tests.support.quantised import to_mxfp4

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
V4 = BASE | {"model_type": "deepseek_v4", "n_routed_experts": 7, "num_key_value_heads": 1, "head_dim": 28}
V4 |= {"q_lora_rank": 35, "qk_rope_head_dim": 14, "o_groups": 3, "o_lora_rank": 11, "sliding_window": 9}
V4 |= {"index_n_heads": 5, "index_head_dim": 22, "index_topk": 5, "num_hash_layers": 1, "swiglu_limit": 1.2}
V4 |= {"compress_ratios": [4, 0, 128, 0], "rope_theta": 500.0, "compress_rope_theta": 3000.0}
del V4["intermediate_size"]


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
    "deepseek_v4": Case(V4 | {"rope_scaling": YARN}, length=550),
    "deepseek_v4-other-spans": Case(
        V4
        | {"layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"], "num_hidden_layers": 2}
        | {"compress_rates": {"compressed_sparse_attention": 3, "heavily_compressed_attention": 10}}
        | {"mlp_layer_types": ["moe", "hash_moe"], "hc_mult": 3, "hc_sinkhorn_iters": 2, "hc_eps": 0.02}
    ),
}

# transformers' defaults are those of DeepSeek-V3.2, GLM-5 and DeepSeek-V4-Flash, and these keys are what their files
# add. Flash-Next's are its file's. Qwen4's file was not at hand: its sizes are from its announcement and its table's.
_V32_ROPE = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale": 1, "mscale_all_dim": 1}
_QWEN_ROPE = {
    "rope_theta": 1e7,
    "partial_rotary_factor": 0.25,
    "mrope_interleaved": True,
    "mrope_section": [11, 11, 10],
}
_QWEN4 = {"vocab_size": 248320, "num_key_value_heads": 2, "max_position_embeddings": 262144, "eos_token_id": 248044}
_QWEN4 |= {"rope_parameters": _QWEN_ROPE | {"rope_type": "default"}, "output_gate_type": "sigmoid"}
_QWEN4 |= {"ple_layer_ids": [2], "split_ngram_parts": 128, "ngram_vocab_size_base": 20_000_000}
PUBLISHED = {
    "DeepSeek-V3.2": {"model_type": "deepseek_v32", "vocab_size": 129280, "hidden_size": 7168, "num_hidden_layers": 61}
    | {"num_attention_heads": 128, "intermediate_size": 18432, "moe_intermediate_size": 2048, "rope_scaling": _V32_ROPE}
    | {"n_routed_experts": 256, "num_experts_per_tok": 8, "first_k_dense_replace": 3, "n_group": 8, "topk_group": 4},
    "GLM-5": {"model_type": "glm_moe_dsa", "vocab_size": 154880, "hidden_size": 6144, "num_hidden_layers": 78}
    | {"num_attention_heads": 64, "intermediate_size": 12288, "moe_intermediate_size": 2048}
    | {"n_routed_experts": 256, "num_experts_per_tok": 8, "first_k_dense_replace": 3, "indexer_rope_interleave": True}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "rope_interleave": True},
    "Qwen3.8-Flash-Next": _QWEN4
    | {"model_type": "qwen4_exp_text", "hidden_size": 2560, "num_hidden_layers": 48, "full_attention_interval": 4}
    | {"num_attention_heads": 24, "linear_num_value_heads": 48, "num_experts": 512, "num_experts_per_tok": 10}
    | {"moe_intermediate_size": 640, "shared_expert_intermediate_size": 640, "ple_embed_dim": 2560}
    | {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128}
    | {"indexer_budget": 2048, "indexer_compress_ratio": 4},
    "Qwen4-35B-A3B": _QWEN4
    | {"model_type": "qwen4_moe_text", "hidden_size": 2048, "num_hidden_layers": 40, "full_attention_interval": 4}
    | {"num_attention_heads": 16, "num_experts": 256, "num_experts_per_tok": 8, "ple_embed_dim": 1024},
    "DeepSeek-V4-Flash": {
        "model_type": "deepseek_v4",
        "vocab_size": 129280,
        "hidden_size": 4096,
        "num_hidden_layers": 43,
    }
    | {"num_attention_heads": 64, "moe_intermediate_size": 2048, "n_routed_experts": 256, "num_experts_per_tok": 6}
    | {"compress_ratios": [0, 0, *[4, 128] * 20, 4, 0], "num_hash_layers": 3, "qk_rope_head_dim": 64}
    | {"rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536}}
    | {"scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc", "swiglu_limit": 10.0, "sliding_window": 128},
}
TRIED = list(PUBLISHED) if os.environ.get("GPUD_TEST_WIDE") else ["Qwen4-35B-A3B"]
"""Even cut to a layer or two, the wider ones take 2 GB and a quarter of a minute each."""


def _make_everything_matter(model):
    import torch

    for name, weight in model.state_dict().items():
        if name.endswith("tid2eid"):
            weight.copy_(torch.rand(len(weight), model.config.n_routed_experts).argsort()[:, : weight.shape[1]])
        elif name.endswith(("base", "position_bias", "ngram_embedding.weight")):
            weight.normal_()
        elif "qwen" in model.config.model_type and "norm" in name and "linear_attn" not in name:
            weight -= 1


def save_sparse(folder, config, dtype="float32", **saving):
    save_random(folder, config, dtype, _make_everything_matter, **saving)


def quantised_as_deepseek_v4(tensors, fp8=True):
    """From what transformers saves to what DeepSeek publishes, and to the values that those stand for."""
    stored, values = {}, dict(tensors)
    for name, tensor in tensors.items():
        own = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
        own, stored_as = own.replace("attn.norm.", "attn.kv_norm."), tensor
        if ".ffn.experts." in name:
            blocks, scales, values[name] = to_mxfp4(tensor)
            stored_as = blocks.reshape(len(tensor), -1).view(np.int8)
            stored[own.replace(".weight", ".scale")] = scales.view(STORED["F8_E8M0"])
        elif fp8 and re.search(r"(\.w[qo]_[ab]|attn\.wkv|\.w[123])\.weight", name):
            stored_as = (tensor * 2**7).astype(STORED["F8_E4M3"])
            values[name] = stored_as.astype(np.float32) / 2**7
            stored[own.replace(".weight", ".scale")] = np.full(
                -(-np.array(tensor.shape) // 128), 2**-7, STORED["F8_E8M0"]
            )
        stored[own] = stored_as
    return stored, values
