"""What llama.cpp's converter makes of the families with sparse attention."""

from gpud.checkpoint.configs.sparse_latent import indexer_kinds
from gpud.checkpoint.gguf.hybrids import Config, Tensors, delta_net_keys
from gpud.checkpoint.gguf.metadata import Metadata
from gpud.checkpoint.gguf.names import cut_rows, layer_of
from gpud.checkpoint.shards import Tensor

_SOFTPLUS_ROOT = 4
"""As `expert_gating_func`."""


def indexer_keys(keys: Metadata) -> Config:
    """Of DeepSeek's models and GLM-5."""
    return {
        "index_n_heads": keys.size("attention.indexer.head_count"),
        "index_head_dim": keys.size("attention.indexer.key_length"),
        "index_topk": keys.size("attention.indexer.top_k"),
    }


def shared_picks_keys(keys: Metadata, common: Config) -> Config:
    """GLM-5.2's first files do not say which layers have an indexer. llama.cpp knows them by their context."""
    if owns := keys.get("attention.indexer.types", list[bool], None):
        return {"indexer_types": ["full" if own else "shared" for own in owns[: common["num_hidden_layers"]]]}
    return {"index_topk_freq": 4, "index_skip_topk_offset": 3} if common["max_position_embeddings"] >= 2**20 else {}


def qwen4_keys(keys: Metadata, tensors: Tensors, common: Config) -> Config:
    """The converter does not record the DeltaNet's gate, which is a sigmoid in llama.cpp."""
    config = delta_net_keys(keys, tensors, common)
    ratios = zip(keys.get("attention.compress_ratios", list[int]), config["layer_types"], strict=False)
    spans = {ratio for ratio, kind in ratios if kind == "full_attention"}
    if len(spans) != 1 or 0 in spans:
        raise keys.unsupported("attention.compress_ratios")
    return (config | _table_keys(keys)) | {
        "output_gate_type": "sigmoid",
        "hc_count": keys.size("hyper_connection.count"),
        "hc_lowrank": keys.size("hyper_connection.low_rank"),
        "indexer_n_heads": keys.size("attention.indexer.head_count"),
        "indexer_head_dim": keys.size("attention.indexer.key_length"),
        "indexer_budget": keys.size("attention.indexer.top_k"),
        "indexer_compress_ratio": spans.pop(),
    }


def _table_keys(keys: Metadata) -> Config:
    layers = keys.get("ple.layers", list[int], [])
    if not layers:
        return {}
    if len(layers) > 1:  # a file has one table
        raise keys.unsupported("ple.layers")
    keys.get("ple.image_token_id", int, None)
    longest, heads = keys.size("ple.ngram_size"), keys.size("ple.heads_per_ngram")
    hashing = [keys.get(f"ple.{key}", list[int]) for key in ("layer_multipliers", "head_vocab_sizes", "head_offsets")]
    return {
        "ple_layer_ids": [layers[0] + 1],
        "ngram_size": longest,
        "heads_per_ngram": heads,
        "ple_embed_dim": (longest - 1) * heads * keys.size("embedding_length_per_layer_input"),
        "ple_conv_kernel_size": keys.size("ple.conv_kernel"),
        "gguf_ngram_end": keys.size("ple.eos_token_id"),
        "gguf_ngram_hash": hashing,
    }


def deepseek_v4_keys(keys: Metadata, tensors: Tensors, common: Config) -> Config:
    streams, rope = keys.size("hyper_connection.count"), dict(common["rope_parameters"])
    limits = {*keys.get("swiglu_clamp_exp", list[float]), *keys.get("swiglu_clamp_shexp", list[float])}
    if len(limits) != 1:
        raise keys.unsupported("swiglu_clamp_exp")
    keys.allow("attention.value_length", common["head_dim"])
    keys.allow("embedding_length_out", streams * common["hidden_size"])
    keys.allow("expert_gating_func", _SOFTPLUS_ROOT)
    return indexer_keys(keys) | {
        "rope_theta": rope.pop("rope_theta"),
        "rope_parameters": {key: value for key, value in rope.items() if value is not None},
        "compress_rope_theta": keys.get("attention.compress_rope_freq_base", float),
        "compress_ratios": keys.get("attention.compress_ratios", list[int]),
        "qk_rope_head_dim": keys.size("rope.dimension_count"),
        "q_lora_rank": keys.size("attention.q_lora_rank"),
        "o_groups": keys.size("attention.output_group_count"),
        "o_lora_rank": keys.size("attention.output_lora_rank"),
        "sliding_window": keys.size("attention.sliding_window"),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "n_shared_experts": keys.size("expert_shared_count"),
        "norm_topk_prob": keys.get("expert_weights_norm", bool),
        "routed_scaling_factor": keys.get("expert_weights_scale", float),
        "swiglu_limit": limits.pop(),
        "num_hash_layers": keys.size("hash_layer_count"),
        "hc_mult": streams,
        "hc_sinkhorn_iters": keys.size("hyper_connection.sinkhorn_iterations"),
        "hc_eps": keys.get("hyper_connection.epsilon", float),
    }


def as_layers_declare(tensors: Tensors, config: Config) -> dict[str, Tensor]:
    """Qwen4's table goes to its layer, and its joined projections are cut. GLM-5.2's files may have copies of an
    indexer in the layers that share its picks."""
    placed, rank = {}, config.get("hc_lowrank", 0)
    sharing = [kind == "shared" for kind in indexer_kinds(config)] if config["model_type"] == "glm_moe_dsa" else []
    for name, tensor in tensors.items():
        if name == "per_layer_token_embd.weight" and config.get("ple_layer_ids"):
            placed[f"blk.{config['ple_layer_ids'][0] - 1}.{name}"] = tensor
        elif name.endswith("_down_inject.weight") and 0 < rank < tensor.shape[0]:
            rows = {name.replace("_inject", ""): rank, name.replace("_down", ""): tensor.shape[0] - rank}
            placed |= cut_rows(tensor, rows)
        elif not (".indexer." in name and any(sharing[layer_of(name) :][:1])):
            placed[name] = tensor
    return placed
