"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3 with an indexer, which picks the tokens that a query attends to."""

from collections.abc import Collection, Mapping
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from gpud.checkpoint.architecture import Architecture
from gpud.checkpoint.configs import common
from gpud.checkpoint.configs.common import Count, Trait, convert, require
from gpud.layers.indexer import Budget, IndexDepth, Indexer, IndexHeads, Rotary
from gpud.layers.latent_attention import LatentAttention
from gpud.layers.sparse_latent_attention import SparseLatentAttention

_Kind = Literal["full", "shared"]
_LETTERS = {"F": "full", "S": "shared"}


class _Config(Struct, kw_only=True):
    q_lora_rank: common.Size
    index_n_heads: IndexHeads
    index_head_dim: IndexDepth = 128
    index_topk: Budget = 2048
    indexer_rope_interleave: bool


class _Sharing(Struct):
    num_hidden_layers: Count
    indexer_types: list[_Kind] | None = None
    index_topk_pattern: str | list[_Kind] | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2


def read_architecture(raw: Mapping[str, Any], keys: Mapping[str, Any], traits: Collection[Trait]) -> Architecture:
    config, model = convert(keys, _Config), common.read_architecture({}, keys, traits)
    rotary = Rotary(model.rope.frequencies, model.rope.gain, config.indexer_rope_interleave)
    kinds, layers, attention = indexer_kinds(keys), len(model.layers), model.layers[0].mixer
    names = [["indexed_attention"] * layers, ["deepseek_sparse_attention"] * layers]
    require(
        (not isinstance(attention, LatentAttention), "kv_lora_rank is missing"),
        (raw.get("layer_types") not in (None, *names), "this family cannot have these layer_types"),
        (rotary.size > config.index_head_dim, "qk_rope_head_dim exceeds index_head_dim"),
        (len(kinds) != layers, f"indexer_types or index_topk_pattern has {len(kinds)} entries for {layers} layers"),
        (set(kinds) - {"full", "shared"}, "index_topk_pattern has other letters than F and S"),
        (kinds[:1] != ["full"], "the first layer has no indexer, and none before it to share"),
    )
    assert attention
    indexer = Indexer(
        heads=config.index_n_heads, depth=config.index_head_dim, span=1, picked=config.index_topk, rotary=rotary
    )
    mixers = [SparseLatentAttention(**asdict(attention), indexer=indexer if kind == "full" else None) for kind in kinds]
    return replace(model, layers=tuple(replace(one, mixer=own) for one, own in zip(model.layers, mixers, strict=True)))


def indexer_kinds(keys: Mapping[str, Any]) -> list[str]:
    """For each layer: "full" if it has an indexer, or "shared" if it takes the picks of the one before."""
    config = convert(keys, _Sharing)
    given = config.index_topk_pattern if config.indexer_types is None else config.indexer_types
    if given is not None:
        return [_LETTERS.get(kind, kind) for kind in given]
    period, offset = max(config.index_topk_freq, 1), config.index_skip_topk_offset
    return ["shared" if max(n - offset + 1, 0) % period else "full" for n in range(config.num_hidden_layers)]
