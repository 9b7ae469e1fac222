"""What llama.cpp's converter makes of the families with a recurrent state. Tensors tell which layer is which."""

from collections.abc import Mapping
from typing import Any

from gpud.checkpoint.gguf.metadata import Metadata
from gpud.checkpoint.shards import Tensor

Config = dict[str, Any]
Tensors = Mapping[str, Tensor]


def delta_net_keys(keys: Metadata, tensors: Tensors, common: Config) -> Config:
    """Of Qwen3-Next and its successors."""
    keys.allow("attention.value_length", common["head_dim"])
    keys.get("attention.recurrent_layers", list[bool], None)
    keys.get("full_attention_interval", int, None)
    keys.get("rope.dimension_sections", list[int], None)  # which concern images
    head_dim, heads = max(common["head_dim"], 1), keys.size("ssm.time_step_rank")
    return {
        "from_gguf": True,
        "attn_output_gate": True,
        "attention_bias": any(name.endswith(".attn_output.bias") for name in tensors),
        "layer_types": _mixers(tensors, common),
        "partial_rotary_factor": keys.size("rope.dimension_count", head_dim) / head_dim,
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": keys.size("ssm.inner_size") // max(heads, 1),
        "moe_intermediate_size": keys.size("expert_feed_forward_length", 0) or None,
        "shared_expert_intermediate_size": keys.size("expert_shared_feed_forward_length", 0),
    }


def qwen3_next_keys(keys: Metadata, tensors: Tensors, common: Config) -> Config:
    dense = [n for n, has in enumerate(_layers_with("ffn_gate_inp.weight", tensors, common)) if not has]
    return delta_net_keys(keys, tensors, common) | {"mlp_only_layers": dense}


def granite_keys(keys: Metadata, tensors: Tensors, common: Config) -> Config:
    has_rope = keys.get("rope.scaling.finetuned", bool, True)
    if has_rope:
        keys.allow("rope.dimension_count", common["head_dim"])
    shared = keys.size("expert_shared_feed_forward_length", 0)
    return _mamba_keys(keys, tensors, common) | {
        "layer_types": _mixers(tensors, common),
        "position_embedding_type": "rope" if has_rope else "nope",
        "shared_intermediate_size": shared if common["num_experts"] else shared or common["intermediate_size"],
        "attention_multiplier": keys.get("attention.scale", float, 0) or None,
        "embedding_multiplier": keys.get("embedding_scale", float, 0) or 1.0,
        "residual_multiplier": keys.get("residual_scale", float, 0) or 1.0,
        "logits_scaling": keys.get("logit_scale", float, 0) or 1.0,
    }


def nemotron_keys(keys: Metadata, tensors: Tensors, common: Config) -> Config:
    mamba, signs = _mamba_keys(keys, tensors, common), ("ssm_a", "attn_output.weight", "ffn_gate_inp.weight")
    layers = zip(*(_layers_with(sign, tensors, common) for sign in signs), strict=True)
    keys.allow("attention.layer_norm_epsilon", common["rms_norm_eps"])
    return mamba | {
        "hybrid_override_pattern": "".join("M*E"[has.index(True)] if any(has) else "-" for has in layers),
        "mamba_num_heads": mamba["mamba_n_heads"],
        "mamba_head_dim": mamba["mamba_d_head"],
        "ssm_state_size": mamba["mamba_d_state"],
        "use_bias": mamba["mamba_proj_bias"],
        "moe_intermediate_size": keys.size("expert_feed_forward_length", 0) or None,
        "moe_shared_expert_intermediate_size": keys.size("expert_shared_feed_forward_length", 1),
        "moe_latent_size": keys.size("moe_latent_size", 0) or None,
        "n_shared_experts": keys.size("expert_shared_count", 1),
        "n_group": keys.size("expert_group_count", 0) or 1,
        "topk_group": keys.size("expert_group_used_count", 0) or 1,
        "norm_topk_prob": keys.get("expert_weights_norm", bool, False),
        "routed_scaling_factor": keys.get("expert_weights_scale", float, 0) or 1.0,
    }


def _mamba_keys(keys: Metadata, tensors: Tensors, common: Config) -> Config:
    keys.allow("attention.value_length", common["head_dim"])
    keys.size("rope.dimension_count", 0)  # which is written even where nothing is rotated
    heads = keys.size("ssm.time_step_rank")
    return {
        "from_gguf": True,
        "attention_bias": any(name.endswith(".attn_output.bias") for name in tensors),
        "mamba_n_heads": heads,
        "mamba_d_head": keys.size("ssm.inner_size") // max(heads, 1),
        "mamba_n_groups": keys.size("ssm.group_count"),
        "mamba_d_state": keys.size("ssm.state_size"),
        "mamba_d_conv": keys.size("ssm.conv_kernel"),
        "mamba_conv_bias": any(name.endswith(".ssm_conv1d.bias") for name in tensors),
        "mamba_proj_bias": any(name.endswith(".ssm_in.bias") for name in tensors),
    }


def _mixers(tensors: Tensors, common: Config) -> list[str]:
    return ["linear_attention" if has else "full_attention" for has in _layers_with("ssm_a", tensors, common)]


def _layers_with(name: str, tensors: Tensors, common: Config) -> list[bool]:
    """A damaged file may claim any number of layers, but cannot have more than it has tensors."""
    return [f"blk.{n}.{name}" in tensors for n in range(min(common["num_hidden_layers"], len(tensors)))]
