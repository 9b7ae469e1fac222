"""Fill in the middle: the markers with which code models are shown the text on both sides of a gap."""

# ruff: noqa: RUF001  (DeepSeek writes its markers with full-width bars)

import re

from gpud.engine.text.tokenizer import Tokenizer
from gpud.errors import Invalid

_LAYOUTS = (
    "<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>",  # Qwen, Granite 4, OLMo
    "<fim_prefix>{prefix}<fim_suffix>{suffix}<fim_middle>",  # Granite 3, MiniMax
    "<｜fim▁begin｜>{prefix}<｜fim▁hole｜>{suffix}<｜fim▁end｜>",  # DeepSeek
    "<|code_prefix|>{prefix}<|code_suffix|>{suffix}<|code_middle|>",  # GLM
    "[SUFFIX]{suffix}[PREFIX]{prefix}",  # Mistral
)
ENDS = ("<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<|repo_name|>", "<|endoftext|>")
"""A model may end the middle with any of these, although they do not end its other answers."""


def fill_in_prompt(tokenizer: Tokenizer, prefix: str | list[int], suffix: str) -> str:
    if not isinstance(prefix, str):
        raise Invalid("`suffix` needs `prompt` to be text, not token ids", "suffix")
    for layout in _LAYOUTS:
        markers = filter(None, re.split("{prefix}|{suffix}", layout))
        if all(tokenizer.token_id(marker) is not None for marker in markers):
            return layout.format(prefix=prefix, suffix=suffix)
    raise Invalid("`suffix` is not supported: this model's tokenizer has no markers for filling in a gap", "suffix")
