"""Configs of the families with a recurrent state: small and odd ones, and those of published models."""

from tests.support.oracle import save_random

_BASE = {"vocab_size": 263, "hidden_size": 72, "num_attention_heads": 6, "num_key_value_heads": 2, "pad_token_id": None}
_BASE |= {"max_position_embeddings": 1024, "intermediate_size": 52}
_QWEN = _BASE | {"head_dim": 24, "num_hidden_layers": 3, "full_attention_interval": 2}
_QWEN |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
_QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 37}
_QWEN_EXPERTS |= {"shared_expert_intermediate_size": 45}
_MROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_interleaved": True, "mrope_section": [1, 1, 1]}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256, "partial_rotary_factor": 0.5}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 72}
_GRANITE = _BASE | {"model_type": "granitemoehybrid", "num_hidden_layers": 3, "shared_intermediate_size": 45}
_GRANITE |= {"layer_types": ["mamba", "attention", "mamba"], "mamba_n_heads": 4, "mamba_d_state": 12}
_GRANITE |= {"attention_multiplier": 0.2, "embedding_multiplier": 3, "logits_scaling": 1.5, "residual_multiplier": 0.6}
_NEMOTRON = _BASE | {"model_type": "nemotron_h", "head_dim": 20, "mamba_num_heads": 6, "mamba_head_dim": 10}
_NEMOTRON |= {"n_groups": 2, "ssm_state_size": 12}
_NEMOTRON_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 37, "n_group": 1}
_NEMOTRON_EXPERTS |= {"moe_shared_expert_intermediate_size": 45, "n_shared_experts": 1, "norm_topk_prob": True}
_NEMOTRON_EXPERTS |= {"routed_scaling_factor": 0.7}


def _with_vision(model_type, text, **outer):
    text = text | {"model_type": f"{model_type}_text"}
    return {"model_type": model_type, "text_config": text, "vision_config": _VISION, **outer}


SMALL = {
    "qwen3.5": _with_vision("qwen3_5_moe", _QWEN | _QWEN_EXPERTS | {"rope_parameters": _MROPE}),
    "qwen3.5-text-yarn": _QWEN
    | _QWEN_EXPERTS
    | {"model_type": "qwen3_5_moe_text", "rope_parameters": _MROPE | _YARN, "attention_bias": True}
    | {"layer_types": ["full_attention", "linear_attention", "linear_attention"], "linear_conv_kernel_dim": 2},
    "qwen3.5-dense": _with_vision("qwen3_5", _QWEN | {"rms_norm_eps": 0.01}, tie_word_embeddings=True),
    "qwen3-next": _QWEN | _QWEN_EXPERTS | {"model_type": "qwen3_next"},
    "qwen3-next-dense-layer": _QWEN
    | _QWEN_EXPERTS
    | {"model_type": "qwen3_next", "mlp_only_layers": [1], "norm_topk_prob": False, "linear_num_key_heads": 6},
    "granite": _GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 2, "position_embedding_type": "nope"},
    "granite-dense-rope": _GRANITE
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope", "mamba_n_groups": 2}
    | {"mamba_proj_bias": True, "mamba_conv_bias": False, "mamba_d_conv": 3, "tie_word_embeddings": True},
    "nemotron": _NEMOTRON | _NEMOTRON_EXPERTS | {"hybrid_override_pattern": "MEM*E"},
    "nemotron-latent": _NEMOTRON
    | _NEMOTRON_EXPERTS
    | {"layers_block_type": ["moe", "attention", "mamba", "moe", "mamba"], "moe_latent_size": 28}
    | {"n_group": 2, "topk_group": 1, "layer_norm_epsilon": 0.01},
    "nemotron-dense": _NEMOTRON | {"hybrid_override_pattern": "M-*M-", "use_bias": True, "conv_kernel": 3},
}

# transformers' defaults are those of Qwen3.5-35B-A3B and Qwen3-Next-80B-A3B. The others' sizes are their models'.
PUBLISHED = {
    "Qwen3.5-35B-A3B": _with_vision(
        "qwen3_5_moe",
        {"vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40, "full_attention_interval": 4}
        | {"num_attention_heads": 16, "num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8}
        | {"max_position_embeddings": 262144, "attn_output_gate": True, "mlp_only_layers": []}
        | {"rope_parameters": _MROPE | {"rope_theta": 1e7, "mrope_section": [11, 11, 10]}, "mtp_num_hidden_layers": 1},
    ),
    "Qwen3-Next-80B-A3B": {"model_type": "qwen3_next", "vocab_size": 151936, "hidden_size": 2048}
    | {"num_hidden_layers": 48, "full_attention_interval": 4, "num_attention_heads": 16, "num_key_value_heads": 2}
    | {"num_experts": 512, "num_experts_per_tok": 10, "intermediate_size": 5120, "rope_theta": 1e7}
    | {"max_position_embeddings": 262144},
    "Nemotron-3-Nano-30B-A3B": {"model_type": "nemotron_h", "vocab_size": 131072, "hidden_size": 2688}
    | {"hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"}
    | {"num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 262144}
    | {"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4}
    | {"n_routed_experts": 128, "num_experts_per_tok": 6, "routed_scaling_factor": 2.5, "mlp_hidden_act": "relu2"}
    | {"intermediate_size": 1856, "moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712},
    "Granite-4.0-H-Tiny": {"model_type": "granitemoehybrid", "vocab_size": 100352, "hidden_size": 1536}
    | {"num_hidden_layers": 40, "layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4}
    | {"num_attention_heads": 12, "num_key_value_heads": 4, "position_embedding_type": "nope"}
    | {"mamba_n_heads": 48, "mamba_d_head": 64, "mamba_d_state": 128, "max_position_embeddings": 131072}
    | {"num_local_experts": 64, "num_experts_per_tok": 6, "intermediate_size": 512, "shared_intermediate_size": 1024}
    | {"attention_multiplier": 2**-7, "embedding_multiplier": 12, "logits_scaling": 6, "residual_multiplier": 0.22}
    | {"tie_word_embeddings": True},
}


def _remember_long(model):
    """Some heads keep their state for hundreds of tokens, so that a wrong one shows. Norms get gains near 1."""
    for name, weight in model.named_parameters():
        if name.endswith("dt_bias"):
            weight.uniform_(-2, 0)
        elif name.endswith("A_log"):
            weight.uniform_(-5, 0)
        elif "qwen" in model.config.model_type and "norm" in name and "linear_attn" not in name:
            weight -= 1


def save_hybrid(folder, config, dtype="float32", **saving):
    save_random(folder, config, dtype, _remember_long, **saving)
