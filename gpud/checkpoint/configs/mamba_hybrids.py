"""Nemotron-H and Granite 4.0 H, which have Mamba-2 in most layers and attention in a few."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from gpud.checkpoint.architecture import Architecture, DecoderLayer
from gpud.checkpoint.configs import common
from gpud.checkpoint.configs.common import Count, Size, Trait, convert, require
from gpud.checkpoint.configs.qwen3_5 import check_attends
from gpud.checkpoint.rope import Rope
from gpud.layers.attention import Attention
from gpud.layers.mamba import Mamba
from gpud.layers.mlp import Mlp
from gpud.layers.moe import Moe
from gpud.layers.recurrent import KeySize, Taps

_ATTENTION, _MAMBA = ("attention", "full_attention"), ("mamba", "linear_attention")
_PATTERN = {"M": "mamba", "*": "attention", "E": "moe", "-": "mlp"}
_NO_LIMIT = ([0, None], [0, {"__float__": "Infinity"}], None)
"""As `time_step_limit`. transformers applies any other to a prompt and not to its answer, so none is defined."""
NEMOTRON_DEFAULTS = {
    "hidden_act": "relu2",
    "layer_types": None,
    "rms_norm_eps": 1e-5,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "num_key_value_heads": 8,
    "mamba_head_dim": 64,
    "mamba_num_heads": 128,
    "n_groups": 8,
    "ssm_state_size": 128,
    "use_bias": False,
    "moe_intermediate_size": 7688,
    "moe_latent_size": None,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "topk_group": 1,
}
_NEMOTRON_SPELLINGS = {
    "mamba_n_heads": "mamba_num_heads",
    "mamba_d_head": "mamba_head_dim",
    "mamba_d_state": "ssm_state_size",
    "mamba_proj_bias": "use_bias",
}
_NEMOTRON_OLD_SPELLINGS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "time_step_limit": "mamba_dt_limit",
}
"""Granite's keys -> Nemotron's. For these, Nemotron has both."""


class _MambaConfig(Struct, kw_only=True):
    hidden_size: Size
    rms_norm_eps: float = 1e-6
    mamba_n_heads: Count = 128
    mamba_d_head: Count | Literal["auto"] = "auto"
    mamba_expand: Count = 2
    mamba_n_groups: Count = 1
    mamba_d_state: KeySize = 256
    mamba_d_conv: Taps = 4
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: Any = None
    from_gguf: bool = False


class _GraniteConfig(Struct, kw_only=True):
    layer_types: list[Literal["attention", "full_attention", "mamba", "linear_attention"]] | None
    position_embedding_type: Literal["rope", "nope"] | None = None
    shared_intermediate_size: Annotated[int, Meta(ge=0, le=2**24)] = 1024
    from_gguf: bool = False


class _NemotronConfig(Struct, kw_only=True):
    layers_block_type: list[Literal["attention", "full_attention", "mamba", "linear_attention", "moe", "mlp"]]
    mamba_hidden_act: Literal["silu", "swish"] = "silu"
    moe_shared_expert_intermediate_size: Size = 7688
    moe_latent_size: Size | None = None
    intermediate_size: Size
    from_gguf: bool = False


def read_granite(raw: Mapping[str, Any], keys: Mapping[str, Any], traits: Collection[Trait]) -> Architecture:
    config = convert({"layer_types": keys.get("layers_block_type")} | _present(keys), _GraniteConfig)
    model = _with_attention_everywhere(keys, traits)
    kinds, mamba = config.layer_types or ["mamba"] * len(model.layers), _mamba(keys, "mamba")
    has_experts, width = bool(model.moe_layers), config.shared_intermediate_size
    require((not has_experts and not width, "there are no experts, and shared_intermediate_size is 0"))
    module = "shared_mlp" if not config.from_gguf else "mlp.shared_experts" if has_experts else "mlp"
    shared, layers = Mlp(hidden=model.hidden, module=module, width=width) if width else None, []
    attending = check_attends([kind in _ATTENTION for kind in kinds], len(model.layers))
    for layer, attends in zip(model.layers, attending, strict=True):
        feed_forward = replace(layer.feed_forward, shared=shared) if isinstance(layer.feed_forward, Moe) else shared
        layers.append(DecoderLayer(layer.mixer if attends else mamba, feed_forward))
    rope = model.rope if config.position_embedding_type == "rope" else _no_rope(keys)
    return replace(model, layers=tuple(layers), rope=rope)


def nemotron_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Its layers are a list or a pattern, and their number follows from that."""
    kinds, pattern = keys.get("layers_block_type") or keys.get("layer_types"), keys.get("hybrid_override_pattern")
    if not isinstance(kinds, list):
        kinds = [_PATTERN.get(letter, letter) for letter in (pattern if isinstance(pattern, str) else "ME*-")]
    experts = keys["num_experts"] if "moe" in kinds else 0
    return {**keys, "layers_block_type": kinds, "num_hidden_layers": len(kinds), "num_experts": experts}


def read_nemotron(raw: Mapping[str, Any], keys: Mapping[str, Any], traits: Collection[Trait]) -> Architecture:
    """Each layer has one half, whose module is `mixer` whatever it does."""
    config = convert(keys, _NemotronConfig)
    kinds = config.layers_block_type
    check_attends([kind in _ATTENTION for kind in kinds], len(kinds))
    require(
        ("moe" in kinds and not keys["num_experts"], "a layer has experts, but n_routed_experts is 0"),
        ("moe" not in kinds and "mlp" not in kinds, "a model with no feed-forward layer is not supported"),
    )
    feed_forward_kinds = ["sparse" if kind == "moe" else "dense" for kind in kinds]
    plain = {"mlp_layer_types": feed_forward_kinds, "rope_parameters": None, "rope_scaling": None}
    model = _with_attention_everywhere({**keys, **plain, "partial_rotary_factor": None}, traits)
    old = {ours: keys[theirs] for ours, theirs in _NEMOTRON_OLD_SPELLINGS.items() if theirs in keys}
    mamba = _mamba({**old, **keys, **{ours: keys[theirs] for ours, theirs in _NEMOTRON_SPELLINGS.items()}}, "mixer")
    norm, module = ("input_layernorm", "mlp") if config.from_gguf else ("norm", "mixer")
    mlp = Mlp(hidden=model.hidden, module=module, width=config.intermediate_size, activation="relu2")
    shared = replace(mlp, module=f"{module}.shared_experts", width=config.moe_shared_expert_intermediate_size)

    def one_half(kind: str, layer: DecoderLayer) -> DecoderLayer:
        assert isinstance(layer.mixer, Attention)
        if kind in _MAMBA:
            return DecoderLayer(mamba, None, norm)
        if kind in _ATTENTION:
            return DecoderLayer(layer.mixer if config.from_gguf else replace(layer.mixer, module=module), None, norm)
        if isinstance(layer.feed_forward, Moe):
            moe = replace(layer.feed_forward, module=module, shared=shared, latent=config.moe_latent_size)
            return DecoderLayer(None, moe, feed_forward_norm=norm)
        return DecoderLayer(None, mlp, feed_forward_norm=norm)

    return replace(model, layers=tuple(map(one_half, kinds, model.layers)), rope=_no_rope(keys))


def _with_attention_everywhere(keys: Mapping[str, Any], traits: Collection[Trait]) -> Architecture:
    """transformers writes a number of experts for each token even where there are none."""
    picks = keys.get("num_experts_per_tok", 0) if keys["num_experts"] else 0
    return common.read_architecture({}, {**keys, "layer_types": None, "num_experts_per_tok": picks}, traits)


def _mamba(keys: Mapping[str, Any], module: str) -> Mamba:
    config = convert(keys, _MambaConfig)
    heads, limit, size = config.mamba_n_heads, config.time_step_limit, config.mamba_d_head
    size = config.mamba_expand * config.hidden_size // heads if size == "auto" else size
    require(
        (not size, "there are more heads of Mamba than numbers for them"),
        (heads % config.mamba_n_groups, "the groups of Mamba do not divide its heads"),
        (limit not in _NO_LIMIT, f"time_step_limit {limit} is not supported"),
    )
    return Mamba(
        hidden=config.hidden_size,
        module="linear_attn" if config.from_gguf else module,
        heads=heads,
        key_heads=config.mamba_n_groups,
        key_size=config.mamba_d_state,
        value_size=size,
        taps=config.mamba_d_conv,
        norm_eps=config.rms_norm_eps,
        convolution_bias=config.mamba_conv_bias,
        projection_bias=config.mamba_proj_bias,
        stores_rates=config.from_gguf,
    )


def _no_rope(keys: Mapping[str, Any]) -> Rope:
    """One pair, which never turns."""
    return Rope((0.0,), 1.0, keys["max_position_embeddings"])


def _present(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value is not None}
