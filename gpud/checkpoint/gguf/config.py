"""GGUF metadata -> the config.json of the same model.

Any key under the architecture's name may change the arithmetic, so one that is not read here is refused.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gpud.checkpoint.gguf import hybrids, sparse
from gpud.checkpoint.gguf.gemma import gemma4_keys
from gpud.checkpoint.gguf.metadata import Metadata
from gpud.checkpoint.gguf.names import layer_of
from gpud.checkpoint.refusal import Unsupported
from gpud.checkpoint.shards import Tensor
from gpud.errors import BadCheckpoint

Config = dict[str, Any]
Tensors = Mapping[str, Tensor]
_SIGMOID = 2
"""As `expert_gating_func`."""


class Conversion(NamedTuple):
    """What llama.cpp's converter makes of one family."""

    model_type: str
    own_keys: Callable[[Metadata, Tensors, Config], Config]
    """The family's part of the config, given the common part."""
    pairs_rows: bool = False
    """Whether it reorders each head of q and k, so that RoPE turns neighbours where transformers turns two halves."""
    uneven_heads: bool = False
    """Whether its layers differ in their key heads, which `own_keys` then reads."""


def conversion_of(metadata: Mapping[str, Any]) -> Conversion:
    general = Metadata(metadata, "general.")
    general.allow("type", "model")
    name = general.get("architecture", str)
    if name not in CONVERSIONS:
        raise Unsupported(f"GGUF architecture {name!r} is not supported, only {', '.join(CONVERSIONS)}")
    if name == "deepseek2" and metadata.get("tokenizer.ggml.pre") == "kimi-k2":
        return CONVERSIONS[name]._replace(model_type="kimi_k2")
    if name == "llama" and metadata.get("llama.expert_count"):
        return CONVERSIONS[name]._replace(model_type="mixtral")
    return CONVERSIONS[name]


def derive_config(metadata: Mapping[str, Any], tensors: Tensors) -> Config:
    conversion = conversion_of(metadata)
    Metadata(metadata, "prism.").refuse_unused()  # weights that are stored rotated
    keys = Metadata(metadata, f"{metadata['general.architecture']}.")
    config = {"model_type": conversion.model_type} | _common(keys, tensors, conversion.uneven_heads)
    config |= conversion.own_keys(keys, tensors, config)
    keys.allow("attention.causal", True)
    keys.allow("attention.sliding_window", 0, config.get("sliding_window"))
    keys.allow("expert_group_count", 0, config.get("n_group", 1))
    keys.allow("expert_group_used_count", 0, config.get("topk_group", 1))
    keys.allow("pooling_type", 0)
    keys.refuse_unused()
    return config


def _common(keys: Metadata, tensors: Tensors, uneven_heads: bool) -> Config:
    if "token_embd.weight" not in tensors:
        raise BadCheckpoint("tensor token_embd.weight is missing")
    blocks = keys.size("block_count")
    if extra := next((name for name in tensors if layer_of(name) >= max(blocks, 0)), None):
        raise BadCheckpoint(f"tensor {extra} lies past the block_count of {blocks}")
    hidden, heads, context = (
        keys.size("embedding_length"),
        keys.size("attention.head_count"),
        keys.size("context_length"),
    )
    return {
        "vocab_size": keys.size("vocab_size", tensors["token_embd.weight"].shape[0]),
        "hidden_size": hidden,
        "intermediate_size": keys.size("feed_forward_length", 0) or keys.size("expert_feed_forward_length"),
        "num_hidden_layers": blocks - keys.size("nextn_predict_layers", 0),
        "num_attention_heads": heads,
        "num_key_value_heads": heads if uneven_heads else keys.size("attention.head_count_kv", heads),
        "head_dim": keys.size("attention.key_length", hidden // max(heads, 1)),
        "num_experts": keys.size("expert_count", 0),
        "num_experts_per_tok": keys.size("expert_used_count", 0),
        "max_position_embeddings": context,
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "rope_parameters": _rope(keys, context),
    }


def _rope(keys: Metadata, context: int) -> Config:
    kind = keys.get("rope.scaling.type", str, "linear")
    factor = keys.get("rope.scaling.factor", float, 0) or keys.get("rope.scale_linear", float, 0)
    original = keys.size("rope.scaling.original_context_length", context)
    keys.allow("rope.scaling.attn_factor", 1)
    keys.allow("rope.scaling.finetuned", True, False)
    keys.allow("rope.scaling.yarn_ext_factor", 1)
    rope = {"rope_theta": keys.get("rope.freq_base", float, 10000.0)}
    if kind == "yarn":
        return rope | {
            "rope_type": "yarn",
            "factor": factor or 1.0,
            "original_max_position_embeddings": original,
            "attention_factor": keys.get("rope.scaling.yarn_attn_factor", float, None),
            "beta_fast": keys.get("rope.scaling.yarn_beta_fast", float, None),
            "beta_slow": keys.get("rope.scaling.yarn_beta_slow", float, None),
            "truncate": keys.get("rope.scaling.yarn_truncate", bool, True),
        }
    keys.allow("rope.scaling.type", "none", "linear")
    return rope | ({"rope_type": "linear", "factor": factor} if kind == "linear" and factor else {})


def _plain_heads(keys: Metadata, common: Config) -> None:
    """Values are as long as keys, and RoPE turns all of a head."""
    keys.allow("attention.value_length", common["head_dim"])
    keys.allow("rope.dimension_count", common["head_dim"])


def _has_qkv_bias(tensors: Tensors) -> bool:
    return "blk.0.attn_q.bias" in tensors or "blk.0.attn_qkv.bias" in tensors


def _grouped_experts(keys: Metadata, groups: int = 1, used_groups: int = 1) -> Config:
    keys.allow("expert_gating_func", _SIGMOID)
    return {
        "first_k_dense_replace": keys.size("leading_dense_block_count", 0),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "n_group": keys.size("expert_group_count", 0) or groups,
        "topk_group": keys.size("expert_group_used_count", 0) or used_groups,
        "n_shared_experts": keys.size("expert_shared_count"),
        "norm_topk_prob": keys.get("expert_weights_norm", bool, False),
        "routed_scaling_factor": keys.get("expert_weights_scale", float, 0) or 1.0,
    }


def _deepseek(keys: Metadata, tensors: Tensors, common: Config) -> Config:
    """Newer files give a head's sizes under keys with `_mla`, and the latent vector's under the plain ones."""
    # GLM-4.7-Flash's config names no scoring function, and so neither does its file. Only a sigmoid router has a bias.
    has_bias = any(name.endswith(".exp_probs_b.bias") for name in tensors)
    if keys.get("expert_gating_func", int, _SIGMOID if has_bias else None) != _SIGMOID:
        raise Unsupported("GGUF architecture 'deepseek2' is not supported with DeepSeek-V2's softmax router")
    rotary, rope = keys.size("rope.dimension_count"), common["rope_parameters"]
    if multiplier := keys.get("rope.scaling.yarn_log_multiplier", float, 0):
        rope = rope | {"mscale": 10 * multiplier, "mscale_all_dim": 10 * multiplier}
    # Older converters left out the groups that DeepSeek-V3 and R1 route by. No other model has their sizes.
    is_v3 = (common["num_experts"], common["hidden_size"]) == (256, 7168)
    routing = _grouped_experts(keys, groups=8, used_groups=4) if is_v3 else _grouped_experts(keys)
    return routing | {
        "num_key_value_heads": common["num_attention_heads"],
        "kv_lora_rank": keys.size("attention.kv_lora_rank"),
        "q_lora_rank": keys.size("attention.q_lora_rank", 0) or None,
        "qk_nope_head_dim": keys.size("attention.key_length_mla", common["head_dim"]) - rotary,
        "qk_rope_head_dim": rotary,
        "v_head_dim": keys.size("attention.value_length_mla", keys.size("attention.value_length")),
        "rope_parameters": rope,
    }


def _deepseek_sparse(keys: Metadata, tensors: Tensors, common: Config) -> Config:
    return _deepseek(keys, tensors, common) | sparse.indexer_keys(keys)


def _glm_sparse(keys: Metadata, tensors: Tensors, common: Config) -> Config:
    return _deepseek_sparse(keys, tensors, common) | sparse.shared_picks_keys(keys, common)


def _glm(keys: Metadata, tensors: Tensors, common: Config) -> Config:
    keys.allow("attention.value_length", common["head_dim"])
    head_dim = max(common["head_dim"], 1)
    return _grouped_experts(keys) | {
        "partial_rotary_factor": keys.size("rope.dimension_count", head_dim) / head_dim,
        "attention_bias": _has_qkv_bias(tensors),
        "use_qk_norm": "blk.0.attn_q_norm.weight" in tensors,
    }


def _gpt_oss(keys: Metadata, tensors: Tensors, common: Config) -> Config:
    _plain_heads(keys, common)
    rope = common["rope_parameters"]
    keys.allow("rope.freq_base_swa", rope["rope_theta"])
    return {
        "intermediate_size": keys.size("expert_feed_forward_length"),
        "sliding_window": keys.size("attention.sliding_window"),
        "rope_parameters": rope | {"truncate": keys.get("rope.scaling.yarn_truncate", bool, False)},
    }


def _granite(keys: Metadata, tensors: Tensors, common: Config) -> Config:
    _plain_heads(keys, common)
    keys.allow("expert_shared_feed_forward_length", 0)
    keys.allow("rope.scaling.finetuned", True)  # Granite's switch for RoPE as a whole
    return {
        "attention_multiplier": keys.get("attention.scale", float, 0) or None,
        "embedding_multiplier": keys.get("embedding_scale", float, 0) or 1.0,
        "residual_multiplier": keys.get("residual_scale", float, 0) or 1.0,
        "logits_scaling": keys.get("logit_scale", float),
    }


def _minimax(keys: Metadata, tensors: Tensors, common: Config) -> Config:
    keys.allow("attention.value_length", common["head_dim"])
    keys.allow("expert_gating_func", _SIGMOID)
    return {
        "intermediate_size": keys.size("expert_feed_forward_length"),
        "rotary_dim": keys.size("rope.dimension_count", common["head_dim"]),
    }


def _plain(keys: Metadata, tensors: Tensors, common: Config) -> Config:
    _plain_heads(keys, common)
    return {}


def _qwen(keys: Metadata, common: Config) -> Config:
    _plain_heads(keys, common)
    width = common["intermediate_size"] // max(common["num_experts_per_tok"], 1)
    return {"moe_intermediate_size": keys.size("expert_feed_forward_length", width)}


def _qwen2(keys: Metadata, tensors: Tensors, common: Config) -> Config:
    return _qwen(keys, common) | {
        "shared_expert_intermediate_size": keys.size("expert_shared_feed_forward_length", common["intermediate_size"]),
        "qkv_bias": _has_qkv_bias(tensors),
    }


def _qwen3(keys: Metadata, tensors: Tensors, common: Config) -> Config:
    keys.allow("expert_shared_feed_forward_length", 0)
    return _qwen(keys, common) | {"norm_topk_prob": True}


CONVERSIONS = {
    "deepseek2": Conversion("deepseek_v3", _deepseek),
    "deepseek32": Conversion("deepseek_v32", _deepseek_sparse),
    "deepseek4": Conversion("deepseek_v4", sparse.deepseek_v4_keys),
    "glm-dsa": Conversion("glm_moe_dsa", _glm_sparse),
    "gemma4": Conversion("gemma4_text", gemma4_keys, uneven_heads=True),
    "glm4moe": Conversion("glm4_moe", _glm),
    "gpt-oss": Conversion("gpt_oss", _gpt_oss),
    "granitehybrid": Conversion("granitemoehybrid", hybrids.granite_keys, pairs_rows=True),
    "granitemoe": Conversion("granitemoe", _granite, pairs_rows=True),
    "llama": Conversion("llama", _plain, pairs_rows=True),
    "minimax-m2": Conversion("minimax_m2", _minimax),
    "nemotron_h": Conversion("nemotron_h", hybrids.nemotron_keys),
    "nemotron_h_moe": Conversion("nemotron_h", hybrids.nemotron_keys),
    "olmoe": Conversion("olmoe", _plain),
    "qwen2": Conversion("qwen2", _plain),
    "qwen2moe": Conversion("qwen2_moe", _qwen2),
    "qwen3": Conversion("qwen3", _plain),
    "qwen35": Conversion("qwen3_5", hybrids.delta_net_keys),
    "qwen35moe": Conversion("qwen3_5_moe", hybrids.delta_net_keys),
    "qwen3moe": Conversion("qwen3_moe", _qwen3),
    "qwen3next": Conversion("qwen3_next", hybrids.qwen3_next_keys),
    "qwen4exp": Conversion("qwen4_exp", sparse.qwen4_keys),
}
"""By `general.architecture`."""
