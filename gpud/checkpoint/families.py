"""The model families whose arithmetic gpud knows. Tensor names do not fix it, so support is by allow-list."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

QkNorm = Literal["none", "head", "whole"]

# Keys that only some families read. Any other family gets this neutral value, whatever its config.json says,
# because that is what transformers computes.
NEUTRAL: Mapping[str, Any] = {
    "attention_bias": False,
    "attention_multiplier": None,
    "clip_qkv": None,
    "decoder_sparse_step": 1,
    "embedding_multiplier": 1.0,
    "layer_types": None,
    "logits_scaling": 1.0,
    "max_window_layers": None,
    "mlp_only_layers": None,
    "moe_intermediate_size": None,
    "norm_topk_prob": True,
    "qkv_bias": False,
    "residual_multiplier": 1.0,
    "shared_expert_intermediate_size": 0,
    "sliding_window": None,
    "use_sliding_window": True,
}


@dataclass(frozen=True)
class Family:
    title: str
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The keys of NEUTRAL that the family reads, and common keys where its default differs."""
    qk_norm: QkNorm = "none"


_QWEN = {
    "decoder_sparse_step": 1,
    "max_position_embeddings": 32768,
    "mlp_only_layers": None,
    "moe_intermediate_size": None,
    "norm_topk_prob": False,
    "sliding_window": 4096,
    "use_sliding_window": False,
}

FAMILIES: Mapping[str, Family] = {
    "granitemoe": Family(
        "Granite MoE",
        {
            "attention_bias": False,
            "attention_multiplier": 1.0,
            "embedding_multiplier": 1.0,
            "logits_scaling": 1.0,
            "max_position_embeddings": 2048,
            "residual_multiplier": 1.0,
        },
    ),
    "mixtral": Family(
        "Mixtral",
        {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None},
    ),
    "olmoe": Family(
        "OLMoE",
        {"attention_bias": False, "clip_qkv": None, "norm_topk_prob": False, "rms_norm_eps": 1e-5},
        qk_norm="whole",
    ),
    "qwen2_moe": Family(
        "Qwen2-MoE",
        _QWEN
        | {"layer_types": None, "max_window_layers": 28, "qkv_bias": True, "shared_expert_intermediate_size": 5632},
    ),
    "qwen3_moe": Family("Qwen3-MoE", _QWEN | {"attention_bias": False}, qk_norm="head"),
}
