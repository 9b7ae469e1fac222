"""The parameters that clients of OpenAI, vLLM, SGLang and llama.cpp send, and that gpud does not act on."""

import json
from collections.abc import Collection
from typing import Any

from gpud.errors import Invalid

# Accepted only with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    # OpenAI's. Each route honours some of these, and then they are not looked up here.
    "audio": (),
    "best_of": (1,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"], []),
    "moderation": (),
    "parallel_tool_calls": (True, False),
    "prediction": (),
    "reasoning_effort": (),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "verbosity": ("medium",),
    "web_search_options": (),
    # vLLM's and SGLang's
    "allowed_token_ids": (),
    "bad_words": ([],),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "documents": ([],),
    "early_stopping": (False,),
    "include_reasoning": (True,),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "min_tokens": (0,),
    "no_stop_trim": (False,),
    "priority": (0,),
    "prompt_logprobs": (),
    "return_hidden_states": (False,),
    "return_tokens_as_token_ids": (False,),
    "separate_reasoning": (True,),
    "spaces_between_special_tokens": (True,),
    "stream_reasoning": (True,),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    # llama.cpp's, and its relatives'
    "cache_prompt": (True,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "grammar": ("",),
    "min_keep": (0,),
    "mirostat": (0,),
    "mirostat_mode": (0,),
    "n_predict": (-1,),
    "n_probs": (0,),
    "repeat_penalty": (1,),
    "tfs_z": (1,),
    "top_a": (0,),
    "top_n_sigma": (-1, 0),
    "typical_p": (1,),
    "xtc_probability": (0,),
}
_HARMLESS = {"user", "metadata", "store", "service_tier", "safety_identifier"}
_HARMLESS |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
# These act only together with one that is refused.
_HARMLESS |= {"dry_allowed_length", "dry_base", "dry_penalty_last_n", "dry_sequence_breakers", "dynatemp_exponent"}
_HARMLESS |= {"mirostat_eta", "mirostat_tau", "repeat_last_n", "xtc_threshold"}


def without_idle_fields(fields: dict[str, Any], honoured: Collection[str]) -> dict[str, Any]:
    """Leaves out what asks for nothing. What is neither honoured nor known here stays, to be refused as unknown."""
    kept = {}
    for name, value in fields.items():
        if value is None or name in _HARMLESS:  # a client sends null for parameters that are newer than gpud
            continue
        if name in honoured or name not in _NEUTRAL:
            kept[name] = value
        elif value not in _NEUTRAL[name] and (name, value) != ("best_of", fields.get("n")):
            but = f", except as {json.dumps(_NEUTRAL[name][0])}" if _NEUTRAL[name] else ""
            raise Invalid(f"`{name}` is not supported{but}", name)
    return kept
