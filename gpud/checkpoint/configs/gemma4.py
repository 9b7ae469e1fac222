"""Gemma 4: sliding and global layers, each kind with its own heads and its own RoPE."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from gpud.checkpoint import rope
from gpud.checkpoint.architecture import Architecture, DecoderLayer
from gpud.checkpoint.configs.common import Count, CountOrZero, Positions, Size, Trait, convert, require
from gpud.device.interface import Routing
from gpud.layers.gemma import GemmaAttention, GemmaMlp, GemmaMoe, GemmaResidual
from gpud.layers.mlp import Mlp

_Kind = Literal["full_attention", "sliding_attention"]
_HeadSize = Annotated[int, Meta(gt=0, le=512, multiple_of=2)]
_ROPES: dict[_Kind, dict[str, Any]] = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class _Heads(Struct, frozen=True, forbid_unknown_fields=True):
    """What a layer may have of its own."""

    head_dim: _HeadSize | None = None
    num_key_value_heads: Count | None = None


class _Config(Struct, kw_only=True):
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count = 4
    head_dim: _HeadSize = 256
    global_head_dim: _HeadSize = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[str, _Heads] | None = None
    """What transformers writes in place of the last two."""
    attention_k_eq_v: bool = False
    attention_bias: bool
    layer_types: list[_Kind] | None
    sliding_window: Annotated[int, Meta(gt=0, lt=2**31)]
    rope_parameters: dict[_Kind, dict[str, Any]] | None = None
    max_position_embeddings: Positions
    rms_norm_eps: Annotated[float, Meta(ge=0)] = 1e-6
    tie_word_embeddings: bool = True
    final_logit_softcapping: rope.Positive | None = None
    enable_moe_block: bool = False
    num_experts: CountOrZero
    top_k_experts: Count | None = None
    moe_intermediate_size: Size | None
    hidden_size_per_layer_input: int | None


def read_gemma4(raw: Mapping[str, Any], keys: Mapping[str, Any], traits: Collection[Trait]) -> Architecture:
    config = convert(keys, _Config)
    count = config.num_hidden_layers
    kinds = config.layer_types or ["full_attention" if n % 6 == 5 else "sliding_attention" for n in range(count)]
    require(
        (config.hidden_size_per_layer_input, "hidden_size_per_layer_input is not supported, as in Gemma 4 E2B and E4B"),
        (len(kinds) != count, f"layer_types has {len(kinds)} entries for {count} layers"),
        (config.enable_moe_block != bool(config.num_experts), "enable_moe_block and num_experts contradict each other"),
        (config.num_experts and not config.moe_intermediate_size, "moe_intermediate_size is missing"),
        (config.num_experts and not config.top_k_experts, "top_k_experts is missing"),
    )
    kinds[-1] = "full_attention"  # as transformers has it, whatever the config says
    mixers = [_attention(config, n, kind) for n, kind in enumerate(kinds)]
    head_dims = dict(zip(kinds, (mixer.head_dim for mixer in mixers), strict=True))
    uneven = any(mixer.head_dim != head_dims[kind] for kind, mixer in zip(kinds, mixers, strict=True))
    require((uneven, "per_layer_config gives layers of one type different head sizes"))
    ropes = {kind: _rope(config, kind, head_dim) for kind, head_dim in head_dims.items()}
    return Architecture(
        layers=tuple(DecoderLayer(mixer, _feed_forward(config, n)) for n, mixer in enumerate(mixers)),
        residual=GemmaResidual(),
        embedding_scale=config.hidden_size**0.5,
        residual_scale=1.0,
        logit_scale=1.0,
        logit_cap=config.final_logit_softcapping,
        norm_eps=config.rms_norm_eps,
        tied_embeddings=config.tie_word_embeddings,
        rope=ropes["full_attention"],
        window_rope=ropes.get("sliding_attention"),
    )


def _attention(config: _Config, number: int, kind: _Kind) -> GemmaAttention:
    is_global = kind == "full_attention"
    if config.per_layer_config is not None:
        listed = (heads for key, heads in config.per_layer_config.items() if key.lstrip("0") == str(number).lstrip("0"))
        own = next(listed, _Heads())
    elif is_global:
        own = _Heads(config.global_head_dim, config.num_global_key_value_heads if config.attention_k_eq_v else None)
    else:
        own = _Heads()
    kv_heads = own.num_key_value_heads or config.num_key_value_heads
    require((config.num_attention_heads % kv_heads, f"layer {number}'s key heads do not divide num_attention_heads"))
    return GemmaAttention(
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=kv_heads,
        head_dim=own.head_dim or config.head_dim,
        scale=1.0,
        window=0 if is_global else config.sliding_window,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm="head",
        v_norm=True,
        keys_are_values=is_global and config.attention_k_eq_v,
        norm_eps=config.rms_norm_eps,
        clip=None,
        sinks=False,
    )


def _feed_forward(config: _Config, number: int) -> GemmaMlp | GemmaMoe:
    hidden = config.hidden_size
    mlp = Mlp(hidden=hidden, module="mlp", width=config.intermediate_size, activation="gelu")
    dense = GemmaMlp(hidden=hidden, mlp=mlp, norm_eps=config.rms_norm_eps)
    if not config.enable_moe_block:
        return dense
    assert config.moe_intermediate_size and config.top_k_experts, "checked by read_gemma4"
    return GemmaMoe(
        hidden=hidden,
        moe_index=number,
        experts=config.num_experts,
        expert_width=config.moe_intermediate_size,
        routing=Routing(top_k=config.top_k_experts, normalise=True),
        router_bias=False,
        shared=None,
        dense=dense,
    )


def _rope(config: _Config, kind: _Kind, head_dim: int) -> rope.Rope:
    given = (config.rope_parameters or _ROPES).get(kind)
    require((given is None, f"rope_parameters has no entry for {kind}"))
    positions = convert(given or {}, rope.RopeConfig)
    if positions.kind == "proportional":
        return rope.build_proportional(positions, head_dim, config.max_position_embeddings)
    require(
        (positions.kind not in rope.KINDS, f"rope_type {positions.kind!r} is not supported"),
        (positions.partial_rotary_factor != 1, "partial_rotary_factor is supported only with proportional RoPE"),
    )
    return rope.build_rope(positions, head_dim, config.max_position_embeddings)
