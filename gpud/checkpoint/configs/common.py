"""The keys that most families share -> an `Architecture`. Other readers build on its parts."""

import math
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from gpud.checkpoint import rope
from gpud.checkpoint.architecture import Architecture, DecoderLayer
from gpud.device.interface import Routing
from gpud.errors import BadCheckpoint
from gpud.layers.attention import Attention
from gpud.layers.latent_attention import LatentAttention
from gpud.layers.mlp import Mlp
from gpud.layers.moe import Moe

Trait = Literal["late windows", "partly rotary", "router bias", "sigmoid router", "sinks", "whole norm"]
"""Parts of a family that no config key tells of."""

_Keys = TypeVar("_Keys")
Size = Annotated[int, Meta(gt=0, le=2**24)]
Count = Annotated[int, Meta(gt=0, le=4096)]
CountOrZero = Annotated[int, Meta(ge=0, le=4096)]
Positions = Annotated[int, Meta(gt=1, lt=2**31)]


class Config(Struct, kw_only=True):
    """The keys of config.json that the decoder reads."""

    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    num_experts: CountOrZero
    num_experts_per_tok: CountOrZero = 0
    max_position_embeddings: Positions = 4096
    rms_norm_eps: Annotated[float, Meta(ge=0)] = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: int | None = None
    attention_bias: bool
    attention_multiplier: float | None
    clip_qkv: Annotated[float, Meta(gt=0)] | None
    decoder_sparse_step: Count
    embedding_multiplier: float
    first_k_dense_replace: int
    kv_lora_rank: Count | None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None
    logits_scaling: rope.Positive
    max_window_layers: int | None
    mlp_layer_types: list[Literal["dense", "sparse"]] | None
    mlp_only_layers: list[int] | None
    moe_intermediate_size: Size | None
    moe_layer_freq: Literal[1]
    n_group: Count
    n_shared_experts: CountOrZero | None
    norm_topk_prob: bool
    qkv_bias: bool
    residual_multiplier: float
    rotary_dim: Count | None
    routed_scaling_factor: float
    scoring_func: Literal["sigmoid"]
    shared_expert_intermediate_size: Annotated[int, Meta(ge=0, le=2**24)]
    sliding_window: Annotated[int, Meta(ge=0, lt=2**31)] | None
    topk_group: Count
    topk_method: Literal["noaux_tc"]
    use_qk_norm: bool
    use_sliding_window: bool


class LatentConfig(Struct):
    kv_lora_rank: Count
    q_lora_rank: Size | None = 1536
    qk_nope_head_dim: Count = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Count = 128
    rope_interleave: bool = True


def convert(keys: Mapping[str, Any], kind: type[_Keys]) -> _Keys:
    try:
        return msgspec.convert(keys, kind)
    except msgspec.ValidationError as error:
        raise BadCheckpoint(f"config.json: {error}") from None


def require(*checks: tuple[object, str]) -> None:
    """Each is whether something is wrong, and what."""
    for wrong, problem in checks:
        if wrong:
            raise BadCheckpoint(f"config.json: {problem}")


def read_architecture(raw: Mapping[str, Any], keys: Mapping[str, Any], traits: Collection[Trait]) -> Architecture:
    """`raw` is config.json, and `keys` what `Family.read` makes of it."""
    config = convert(keys, Config)
    latent = convert(keys, LatentConfig) if config.kv_lora_rank else None
    heads, positions = config.num_attention_heads, read_rope_config(config)
    kv_heads = config.num_key_value_heads or heads
    head_dim = config.head_dim or config.hidden_size // heads
    share = positions.partial_rotary_factor
    rotary = latent.qk_rope_head_dim if latent else int(head_dim * share)
    group = config.num_experts // config.n_group
    windows = read_windows(config, traits)
    layer_types = ["sliding_attention" if window else "full_attention" for window in windows]
    require(
        (raw.get("layer_types") not in (None, layer_types), "this family cannot have these layer_types"),
        (heads % kv_heads, "num_key_value_heads does not divide num_attention_heads"),
        (latent and heads != kv_heads, "num_key_value_heads differs from num_attention_heads"),
        (latent and (latent.kv_lora_rank > 512 or rotary > 128), "kv_lora_rank exceeds 512, or qk_rope_head_dim 128"),
        (not latent and (head_dim % 2 or not 0 < head_dim <= 256), f"head_dim {head_dim} is not even and up to 256"),
        (share != 1 and "partly rotary" not in traits, f"partial_rotary_factor {share} is not supported"),
        (rotary % 2 or not rotary, f"RoPE cannot turn {rotary} numbers of a head"),
        (config.num_experts % config.n_group, "n_group does not divide the number of experts"),
        (config.topk_group > config.n_group, "topk_group exceeds n_group"),
        (config.topk_group < config.n_group and group < 2, "n_group leaves one expert in a group"),
        (config.topk_group * group < config.num_experts_per_tok, "topk_group groups have too few experts"),
    )

    mixers: list[Attention | LatentAttention] = [
        read_latent_attention(config, latent, positions) if latent else read_attention(config, traits, head_dim, window)
        for window in windows
    ]
    return Architecture(
        layers=tuple(map(DecoderLayer, mixers, read_feed_forwards(config, traits))),
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
        norm_eps=config.rms_norm_eps,
        tied_embeddings=config.tie_word_embeddings,
        rope=rope.build_rope(positions, rotary, config.max_position_embeddings),
    )


def read_attention(config: Config, traits: Collection[Trait], head_dim: int, window: int) -> Attention:
    return Attention(
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_dim=head_dim,
        scale=head_dim**-0.5 if config.attention_multiplier is None else config.attention_multiplier,
        window=window,
        qkv_bias=config.qkv_bias or config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm="whole" if "whole norm" in traits else "head" if config.use_qk_norm else "none",
        norm_eps=config.rms_norm_eps,
        clip=config.clip_qkv,
        sinks="sinks" in traits,
    )


def read_latent_attention(config: Config, latent: LatentConfig, positions: rope.RopeConfig) -> LatentAttention:
    scale = (latent.qk_nope_head_dim + latent.qk_rope_head_dim) ** -0.5
    if positions.kind != "default" and positions.mscale_all_dim:
        scale *= (1 + 0.1 * positions.mscale_all_dim * math.log(max(positions.factor or 1, 1))) ** 2
    return LatentAttention(
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        rank=latent.kv_lora_rank,
        query_rank=latent.q_lora_rank,
        plain=latent.qk_nope_head_dim,
        rotary=latent.qk_rope_head_dim,
        value=latent.v_head_dim,
        interleaved=latent.rope_interleave,
        scale=scale,
        down_bias=config.attention_bias,
        output_bias=config.attention_bias,
    )


def read_feed_forwards(config: Config, traits: Collection[Trait]) -> list[Mlp | Moe]:
    hidden, width = config.hidden_size, config.moe_intermediate_size or config.intermediate_size
    shared = None
    if gated_width := config.shared_expert_intermediate_size:
        shared = Mlp(hidden=hidden, module="mlp.shared_expert", width=gated_width, gate_module="mlp.shared_expert_gate")
    elif config.n_shared_experts:
        shared = Mlp(hidden=hidden, module="mlp.shared_experts", width=config.n_shared_experts * width)
    routing = Routing(
        top_k=config.num_experts_per_tok,
        sigmoid="sigmoid router" in traits,
        normalise=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        groups=config.n_group,
        top_groups=config.topk_group,
    )
    layers: list[Mlp | Moe] = [
        Mlp(hidden=hidden, module="mlp", width=config.intermediate_size)
    ] * config.num_hidden_layers
    for moe_index, n in enumerate(_moe_layers(config)):
        layers[n] = Moe(
            hidden=hidden,
            moe_index=moe_index,
            experts=config.num_experts,
            expert_width=width,
            routing=routing,
            router_bias="router bias" in traits,
            shared=shared,
        )
    return layers


def _moe_layers(config: Config) -> list[int]:
    layers, kinds = config.num_hidden_layers, config.mlp_layer_types
    if not config.num_experts:
        return []
    if kinds is not None:
        require((len(kinds) != layers, f"mlp_layer_types has {len(kinds)} entries for {layers} layers"))
        return [n for n, kind in enumerate(kinds) if kind == "sparse"]
    return [
        n
        for n in range(max(config.first_k_dense_replace, 0), layers)
        if n not in (config.mlp_only_layers or ()) and (n + 1) % config.decoder_sparse_step == 0
    ]


def read_windows(config: Config, traits: Collection[Trait]) -> tuple[int, ...]:
    """How many tokens each layer sees; 0 for all."""
    layers = config.num_hidden_layers
    window = (config.sliding_window or 0) if config.use_sliding_window else 0
    if config.layer_types is not None:
        if len(config.layer_types) != layers:
            raise BadCheckpoint(f"config.json: layer_types has {len(config.layer_types)} entries for {layers} layers")
        if not window and "sliding_attention" in config.layer_types:
            raise BadCheckpoint("config.json: layer_types has sliding_attention, but no sliding_window is in use")
        return tuple(window if kind == "sliding_attention" else 0 for kind in config.layer_types)
    if config.max_window_layers is None:
        return (window,) * layers
    if "late windows" in traits:
        return tuple(window if n >= config.max_window_layers else 0 for n in range(layers))
    return tuple(window if n % 2 == 0 and n < config.max_window_layers else 0 for n in range(layers))


def read_rope_config(config: Config) -> rope.RopeConfig:
    share = config.rotary_dim / config.head_dim if config.rotary_dim and config.head_dim else 1.0
    keys = {
        "rope_theta": config.rope_theta,
        "partial_rotary_factor": config.partial_rotary_factor or share,
        **{
            key: value
            for key, value in (config.rope_parameters or {}).items()
            if key in ("rope_theta", "partial_rotary_factor")
        },
        # Model cards say to add `rope_scaling`, so it wins over the `rope_parameters` that are there already.
        **(config.rope_scaling or config.rope_parameters or {}),
    }
    if config.original_max_position_embeddings:
        keys["original_max_position_embeddings"] = config.original_max_position_embeddings
    kind = keys.get("rope_type") or keys.get("type") or "default"
    if kind not in rope.KINDS:
        raise BadCheckpoint(f"config.json: rope_type {kind!r} is not supported, only {', '.join(rope.KINDS)}")
    try:
        return msgspec.convert(keys, rope.RopeConfig)
    except msgspec.ValidationError as error:
        raise BadCheckpoint(f"config.json: RoPE parameters: {error}") from None
