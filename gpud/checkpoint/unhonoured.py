"""Config keys that transformers, vLLM or a model's card acts on, and that gpud cannot: these are refused by name.

A key that nobody acts on for a family is ignored, as it is everywhere else.
"""

import reprlib
from collections.abc import Mapping
from typing import Any

Unhonoured = Mapping[str, tuple[object, ...]]
"""A key -> the values at which it changes nothing. Null always is one."""

EXPERTS: Unhonoured = {"per_layer_config": ({},)}
"""In any family. These could change what an expert computes."""

DECODER: Unhonoured = {
    "attention_chunk_size": (),
    "dual_chunk_attention_config": ({},),
    "is_causal": (True,),
    "kv_sharing_modes": ([],),
    "sliding_window": (0,),
}
"""In any family whose own layers do not read them: engines apply these in their masks and caches."""

LATENT: Unhonoured = {"index_topk": (), "llama_4_scaling": ()}
"""vLLM runs DeepSeek's relatives with the same code, and tells them apart by these."""

GENERIC: Unhonoured = {
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "kv_lora_rank": (),
    "logit_scale": (1,),
    "n_group": (1,),
    "routed_scaling_factor": (1,),
}
"""vLLM applies these to each family that it has no code of its own for."""


def first_unhonoured(file: str, keys: Mapping[str, Any], unhonoured: Unhonoured) -> str | None:
    """A sentence that names the first key that is in effect."""
    for key, harmless in unhonoured.items():
        value = keys.get(key)
        if value is not None and value not in harmless:
            return f"{file}: {key} {reprlib.repr(value)} is not supported"
    return None
