"""How each byte-level vocabulary cuts a text before it merges. A GGUF file has only a name for that."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before it left."""
    composes: bool = False
    """Whether the text is first brought into Unicode's form NFC."""
    whole_words: bool = False
    """Whether a piece that is a token is taken as it is, without merging."""
    adds_bos: bool = False
    """Unless the file says otherwise."""


_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(digits: int) -> str:
    return rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: int, suffix: str, after_signs: str, without: str = "") -> str:
    upper, lower = (rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}{without}]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    words = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[{after_signs}]*|{_SPACES}"


_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_QWEN35 = rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_KIMI = r"\p{Han}+|" + _by_case(3, f"{_SUFFIX}?", r"\r\n", without=r"&&[^\p{Han}]")
_LLAMA3 = PreTokenizer((_by_letters(3),), whole_words=True, adds_bos=True)
_QWEN2 = PreTokenizer((_by_letters(1),), composes=True)
_TEKKEN = PreTokenizer((_by_case(1, "", r"\r\n/"),), whole_words=True, adds_bos=True)

PRE_TOKENIZERS = {
    "dbrx": PreTokenizer((_by_letters(3),)),
    "deepseek-r1-qwen": _QWEN2,
    "deepseek-v3": PreTokenizer(_DEEPSEEK),
    "glm4": PreTokenizer((_by_letters(3),), whole_words=True),
    "glm5": PreTokenizer((_by_letters(3),), whole_words=True),
    "gpt-2": PreTokenizer((_GPT2,)),
    "gpt-4o": PreTokenizer((_by_case(3, f"{_SUFFIX}?", r"\r\n/"),), whole_words=True),
    "joyai-llm": PreTokenizer(_DEEPSEEK),
    "kimi-k2": PreTokenizer((_KIMI,), whole_words=True),
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "minimax-m2": PreTokenizer((_by_case(3, f"{_SUFFIX}?", r"\r\n/"),), composes=True),
    "olmo": PreTokenizer((_GPT2,), composes=True),
    "pixtral": _TEKKEN,
    "qwen2": _QWEN2,
    "qwen35": PreTokenizer((_QWEN35,), composes=True),
    "refact": PreTokenizer((r"\p{N}", _GPT2)),
    "smaug-bpe": PreTokenizer((_by_letters(3),)),
    "smollm": PreTokenizer((r"\p{N}", _GPT2)),
    "tekken": _TEKKEN,
}
"""By `tokenizer.ggml.pre`."""

MISNAMED = {("granitemoe", "refact"): "gpt-2"}
"""(architecture, name) -> the right name. The converter guesses from one sample text, on which these two agree."""
