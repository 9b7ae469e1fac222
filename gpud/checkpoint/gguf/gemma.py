"""Gemma 4's part of GGUF metadata -> its keys of config.json."""

from collections.abc import Mapping
from typing import Any

from gpud.checkpoint.gguf.metadata import Metadata
from gpud.checkpoint.shards import Tensor
from gpud.errors import BadCheckpoint


def gemma4_keys(keys: Metadata, tensors: Mapping[str, Tensor], common: dict[str, Any]) -> dict[str, Any]:
    """The plain keys are the global layers'. Which of their pairs turn is in the tensor rope_freqs."""
    layers, global_head = common["num_hidden_layers"], common["head_dim"]
    slides = keys.get("attention.sliding_window_pattern", list[bool])
    kv_heads = keys.get("attention.head_count_kv", int | list[int])
    kv_heads = kv_heads if isinstance(kv_heads, list) else [kv_heads] * len(slides)
    if not len(slides) == len(kv_heads) == layers > 0:
        raise BadCheckpoint("GGUF metadata: sliding_window_pattern and head_count_kv need an entry for each layer")
    if "rope_freqs.weight" not in tensors:
        raise BadCheckpoint("tensor rope_freqs.weight is missing")
    sliding_head = keys.size("attention.key_length_swa")
    for ending, head in (("", global_head), ("_swa", sliding_head)):
        keys.allow(f"attention.value_length{ending}", head)
        keys.allow(f"rope.dimension_count{ending}", head)
    keys.allow("attention.shared_kv_layers", 0)
    return {
        "layer_types": ["sliding_attention" if slide else "full_attention" for slide in slides],
        "num_key_value_heads": kv_heads[0],
        "head_dim": sliding_head,
        "per_layer_config": {
            str(n): {"head_dim": sliding_head if slides[n] else global_head, "num_key_value_heads": kv_heads[n]}
            for n in range(layers)
        },
        "attention_k_eq_v": f"blk.{layers - 1}.attn_v.weight" not in tensors,
        "sliding_window": keys.size("attention.sliding_window"),
        "rope_parameters": {
            "full_attention": common["rope_parameters"],
            "sliding_attention": {"rope_theta": keys.get("rope.freq_base_swa", float, 10000.0)},
        },
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 0) or None,
        "hidden_size_per_layer_input": keys.size("embedding_length_per_layer_input", 0),
        "enable_moe_block": common["num_experts"] > 0,
        "top_k_experts": common["num_experts_per_tok"] or None,
        "moe_intermediate_size": keys.size("expert_feed_forward_length", 0) or None,
    }
