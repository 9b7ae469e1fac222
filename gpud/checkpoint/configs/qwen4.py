"""Qwen4: Qwen3.5 with several residual streams, sparse attention, and in its MoE models a table of n-grams."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from gpud.checkpoint.architecture import Architecture
from gpud.checkpoint.configs import qwen3_5
from gpud.checkpoint.configs.common import Count, Size, Trait, convert, require
from gpud.device.batch import TOKENS_BEFORE
from gpud.device.recurrence import LONGEST_REACH
from gpud.layers.attention import Attention
from gpud.layers.block_attention import BlockAttention
from gpud.layers.indexer import Budget, IndexDepth, Indexer, IndexHeads, Rotary, Span
from gpud.layers.ngram import NgramEmbedding, NgramHash
from gpud.layers.recurrent import Taps
from gpud.layers.residual import GatedStreams, StreamCount

_Token = Annotated[int, Meta(ge=0, lt=2**31)]


class _Config(Struct, kw_only=True):
    hidden_size: Size
    layer_types: list[str] | None = None
    hc_count: StreamCount = 4
    hc_lowrank: Count = 320
    indexer_n_heads: IndexHeads
    indexer_kv_heads: Count
    indexer_head_dim: IndexDepth
    indexer_budget: Budget
    indexer_compress_ratio: Span
    ple_layer_ids: list[int] | None = None
    ple_embed_dim: Size | None = None
    ple_conv_kernel_size: Taps = 4
    ngram_size: Annotated[int, Meta(ge=2, le=TOKENS_BEFORE + 1)] = 3
    heads_per_ngram: Count = 8
    eos_token_id: _Token | list[_Token] | None = None
    from_gguf: bool = False
    gguf_ngram_end: _Token | None = None
    gguf_ngram_hash: NgramHash | None = None


def read_architecture(raw: Mapping[str, Any], keys: Mapping[str, Any], traits: Collection[Trait]) -> Architecture:
    config = convert(keys, _Config)
    kinds = config.layer_types and [kind.replace("indexed_", "full_") for kind in config.layer_types]
    model = qwen3_5.read_qwen3_5(raw, {**keys, "layer_types": kinds}, traits)
    indexer = Indexer(
        heads=config.indexer_n_heads,
        depth=config.indexer_head_dim,
        span=config.indexer_compress_ratio,
        picked=config.indexer_budget // config.indexer_compress_ratio,
        rotary=Rotary(model.rope.frequencies, model.rope.gain),
    )
    with_tables = {number - 1 for number in config.ple_layer_ids or ()}
    require(
        (config.indexer_kv_heads != 1, f"indexer_kv_heads {config.indexer_kv_heads} is not supported, only 1"),
        (config.indexer_budget % indexer.span, "indexer_compress_ratio does not divide indexer_budget"),
        (indexer.rotary.size > indexer.depth, "RoPE turns more numbers than indexer_head_dim"),
        (with_tables - set(range(len(model.layers))), "ple_layer_ids, which count from 1, name a missing layer"),
    )
    layers = []
    for n, layer in enumerate(model.layers):
        mixer = _sparse(layer.mixer, indexer, config) if isinstance(layer.mixer, Attention) else layer.mixer
        layers.append(replace(layer, mixer=mixer, lookup=_table(config, model) if n in with_tables else None))
    streams = GatedStreams(count=config.hc_count, rank=config.hc_lowrank)
    return replace(model, layers=tuple(layers), residual=streams)


def _sparse(attention: Attention, indexer: Indexer, config: _Config) -> BlockAttention:
    return BlockAttention(
        hidden=attention.hidden,
        heads=attention.heads,
        kv_heads=attention.kv_heads,
        head_dim=attention.head_dim,
        bias=attention.output_bias,
        norm_eps=attention.norm_eps,
        norm_offset=attention.norm_offset,
        indexer=indexer,
        joined_index=not config.from_gguf,
    )


def _table(config: _Config, model: Architecture) -> NgramEmbedding:
    """Of several tokens that end a text, transformers restarts n-grams at the first."""
    longest, width, given = config.ngram_size, config.ple_embed_dim or config.hidden_size, config.gguf_ngram_hash
    heads, reach = (longest - 1) * config.heads_per_ngram, (config.ple_conv_kernel_size - 1) * longest
    end = config.eos_token_id if config.gguf_ngram_end is None else config.gguf_ngram_end
    ends = [end] if isinstance(end, int) else end or []
    require(
        (not ends, "ple_layer_ids needs an eos_token_id"),
        (width % heads, "the n-grams' heads do not divide ple_embed_dim"),
        (reach > LONGEST_REACH, f"ple_conv_kernel_size and ngram_size reach back more than {LONGEST_REACH} tokens"),
        (given and list(map(len, given)) != [longest, heads, heads], "the n-grams' hash has the wrong lengths"),
    )
    return NgramEmbedding(
        hidden=config.hidden_size,
        streams=config.hc_count,
        longest=longest,
        heads=heads,
        depth=width // heads,
        taps=config.ple_conv_kernel_size,
        end_token=ends[0],
        norm_eps=model.norm_eps,
        norm_offset=model.norm_offset,
        hash=given,
    )
