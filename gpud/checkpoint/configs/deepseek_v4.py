"""DeepSeek-V4: compressed attention, mixed residual streams, and first layers that route by token id."""

import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from gpud.checkpoint import rope
from gpud.checkpoint.architecture import Architecture, DecoderLayer
from gpud.checkpoint.configs.common import Count, CountOrZero, Positions, Size, Trait, convert, require
from gpud.checkpoint.shards import Tensor
from gpud.device.interface import Routing
from gpud.errors import BadCheckpoint
from gpud.formats.mlp import Clamp
from gpud.layers.compressed_attention import CompressedAttention
from gpud.layers.indexer import Budget, IndexDepth, Indexer, IndexHeads, Rotary, Span
from gpud.layers.mlp import Mlp
from gpud.layers.moe import Moe
from gpud.layers.residual import MixedStreams, StreamCount

_Kind = Literal["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
_KINDS: dict[int, _Kind] = {
    0: "sliding_attention",
    4: "compressed_sparse_attention",
    128: "heavily_compressed_attention",
}
"""By their entry in `compress_ratios`."""


class _Spans(Struct):
    compressed_sparse_attention: Span = 4
    heavily_compressed_attention: Span = 128


class _Config(Struct, kw_only=True):
    vocab_size: Size
    hidden_size: Size
    moe_intermediate_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count
    num_experts: Count
    num_experts_per_tok: Count
    head_dim: Annotated[int, Meta(gt=0, le=512)] = 512
    q_lora_rank: Count = 1024
    o_groups: Count = 8
    o_lora_rank: Count = 1024
    sliding_window: Count
    layer_types: list[_Kind] | None
    compress_ratios: list[Literal[0, 4, 128]] | None = None
    compress_rates: _Spans | None = None
    compress_rate_csa: Span | None = None
    compress_rate_hca: Span | None = None
    index_n_heads: IndexHeads = 64
    index_head_dim: IndexDepth = 128
    index_topk: Budget = 512
    mlp_layer_types: list[Literal["hash_moe", "moe"]] | None
    num_hash_layers: CountOrZero = 3
    scoring_func: Literal["sqrtsoftplus", "sigmoid"]
    routed_scaling_factor: float
    swiglu_limit: float
    hc_mult: StreamCount = 4
    hc_sinkhorn_iters: Count = 20
    hc_eps: rope.Positive = 1e-6
    rms_norm_eps: Annotated[float, Meta(ge=0)] = 1e-6
    tie_word_embeddings: bool = False
    max_position_embeddings: Positions
    qk_rope_head_dim: Count | None = None
    partial_rotary_factor: float | None = None
    rope_theta: float = 10000.0
    compress_rope_theta: float = 160000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None


def read_architecture(raw: Mapping[str, Any], keys: Mapping[str, Any], traits: Collection[Trait]) -> Architecture:
    config = convert(keys, _Config)
    layers, kinds = config.num_hidden_layers, _attention_kinds(config)
    hashed = [kind == "hash_moe" for kind in config.mlp_layer_types or ()]
    hashed = hashed or [n < config.num_hash_layers for n in range(layers)]
    require(
        (min(len(kinds), len(hashed)) < layers, "compress_ratios, layer_types or mlp_layer_types has too few entries"),
        (set(kinds[:layers]) == {"sliding_attention"}, "a model with no compressed attention is not supported"),
        (config.num_attention_heads * config.head_dim % config.o_groups, "o_groups does not divide the heads' numbers"),
    )
    main, compressed = _ropes(config)
    mixers = [_attention(config, kind, main if kind == "sliding_attention" else compressed) for kind in kinds]
    return Architecture(
        layers=tuple(DecoderLayer(mixers[n], _moe(config, n, hashed[n])) for n in range(layers)),
        embedding_scale=1.0,
        residual_scale=1.0,
        logit_scale=1.0,
        norm_eps=config.rms_norm_eps,
        tied_embeddings=config.tie_word_embeddings,
        rope=main,
        residual=MixedStreams(count=config.hc_mult, iterations=config.hc_sinkhorn_iters, eps=config.hc_eps),
    )


def _attention_kinds(config: _Config) -> list[_Kind]:
    """There may be more than layers, for those that predict further tokens."""
    ratios = config.compress_ratios or [4 if n > 1 and n % 2 else 128 for n in range(config.num_hidden_layers)]
    return config.layer_types or [_KINDS[ratio] for ratio in ratios]


def _ropes(config: _Config) -> list[rope.Rope]:
    """For layers with only a window, and for the others. Only the second is scaled, and YaRN has no gain there."""
    given = config.rope_scaling or config.rope_parameters or {}
    both = [given.get("main", ()), given.get("compress", ())]
    if not all(isinstance(one, dict) for one in both):
        share = config.qk_rope_head_dim / config.head_dim if config.qk_rope_head_dim else 64 / 512
        shared = {"partial_rotary_factor": config.partial_rotary_factor or share}
        scaled = {"attention_factor": 1.0, **given, "rope_theta": config.compress_rope_theta}
        both = [{"rope_theta": config.rope_theta} | shared, scaled | shared]
    ropes = []
    for own in (convert(keys, rope.RopeConfig) for keys in both):
        size = int(config.head_dim * own.partial_rotary_factor)
        require(
            (own.kind not in rope.KINDS, f"rope_type {own.kind!r} is not supported, only {', '.join(rope.KINDS)}"),
            (size % 2 or not 0 < size <= config.index_head_dim, f"RoPE cannot turn {size} numbers of a head"),
        )
        ropes.append(rope.build_rope(own, size, config.max_position_embeddings))
    return ropes


def _attention(config: _Config, kind: _Kind, positions: rope.Rope) -> CompressedAttention:
    rotary, spans = Rotary(positions.frequencies, positions.gain, interleaved=True), config.compress_rates or _Spans()
    span, indexer = 0, None
    if kind == "heavily_compressed_attention":
        span = config.compress_rate_hca or spans.heavily_compressed_attention
    elif kind == "compressed_sparse_attention":
        span = config.compress_rate_csa or spans.compressed_sparse_attention
        heads, depth = config.index_n_heads, config.index_head_dim
        indexer = Indexer(heads=heads, depth=depth, span=span, picked=config.index_topk, rotary=rotary)
    return CompressedAttention(
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        depth=config.head_dim,
        query_rank=config.q_lora_rank,
        groups=config.o_groups,
        group_rank=config.o_lora_rank,
        window=config.sliding_window,
        span=span,
        indexer=indexer,
        rotary=rotary,
        norm_eps=config.rms_norm_eps,
    )


def _moe(config: _Config, number: int, hashed: bool) -> Moe:
    hidden, width, by_root = config.hidden_size, config.moe_intermediate_size, config.scoring_func == "sqrtsoftplus"
    routing = Routing(config.num_experts_per_tok, not by_root, normalise=True, scale=config.routed_scaling_factor)
    return Moe(
        hidden=hidden,
        moe_index=number,
        experts=config.num_experts,
        expert_width=width,
        routing=replace(routing, softplus_root=by_root),
        router_bias=False,
        shared=Mlp(hidden=hidden, module="mlp.shared_experts", width=width, clamp=Clamp(config.swiglu_limit, 1.0, 0.0)),
        hashed_vocab=config.vocab_size if hashed else 0,
    )


_RENAMINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"^(model\.)?embed\.": "model.embed_tokens.",
        r"^head\.": "lm_head.",
        r"^(?=layers\.|norm\.|hc_head|embed_tokens\.)": "model.",
        r"\.hc_head_": ".hc_head.hc_",
        r"\.hc_(attn|ffn)_": r".\1_hc.",
        r"(?<=[._]fn)$": ".weight",
        r"(?<!_hc)\.scale$": ".weight_scale",
        r"\.attn_norm\.": ".input_layernorm.",
        r"\.ffn_norm\.": ".post_attention_layernorm.",
        r"\.attn\.": ".self_attn.",
        r"\.ffn\.": ".mlp.",
        r"\.indexer\.weights_proj\.": ".indexer.scorer.weights_proj.",
        r"attn\.indexer\.(compressor\.)?": "attn.compressor.indexer.",
        r"(attn|compressor|indexer)\.norm\.": r"\1.kv_norm.",
        r"\.q_norm\.": ".q_a_norm.",
        r"\.w(q_a|q_b|kv|gate|o_a|o_b)\.": r".\1_proj.",
        r"\.ape$": ".position_bias",
        r"\.attn_sink$": ".sinks",
        r"\.gate\.bias$": ".gate.e_score_correction_bias",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
    }.items()
]


def as_in_transformers(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """DeepSeek publishes them under the names of its own code, and calls the bytes of FP4 codes int8."""
    renamed: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        new_name = name
        for pattern, replacement in _RENAMINGS:
            new_name = pattern.sub(replacement, new_name)
        is_fp4 = tensor.dtype == "I8" and name.removesuffix(".weight") + ".scale" in tensors
        if new_name in renamed:
            raise BadCheckpoint(f"tensor {name} has the same part in the model as another")
        renamed[new_name] = replace(tensor, dtype="U8") if is_fp4 else tensor
    return renamed
