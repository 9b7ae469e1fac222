"""A tiktoken vocabulary -> the same tokenizer as a tokenizer.json.

The file has only each token's bytes and rank. How a text is cut before merging is in the checkpoint's code, so that
comes from the model's family.
"""

import base64
from collections.abc import Mapping

import msgspec
from msgspec import Struct

from gpud.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from gpud.checkpoint.text_files import parse_object
from gpud.errors import BadCheckpoint

_PRE_TOKENIZERS = {"deepseek_v3": "kimi-k2", "kimi": "kimi-k2", "qwen4": "qwen35"}
"""By the start of `model_type`. The models that call themselves DeepSeek-V3 and have such a file are Kimi's."""
_LONGEST_TOKEN = 1024
"""In bytes. Finding a token's merges takes the square of its length."""


def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies write printable bytes as themselves, and the others as U+0100 onwards."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(0x100 + n): byte for n, byte in enumerate(others)}


BYTE_OF = _byte_alphabet()
_LETTER_OF = {byte: letter for letter, byte in BYTE_OF.items()}


class _AddedToken(Struct):
    content: str
    special: bool = True


class _Config(Struct):
    added_tokens_decoder: dict[int, _AddedToken] = {}


def as_tokenizer_json(name: str, files: Mapping[str, str], family: str) -> str:
    """`name` is the vocabulary's among the `files`."""
    kind = next((kind for start, kind in _PRE_TOKENIZERS.items() if f"{family}_".startswith(f"{start}_")), None)
    added = parse_object(
        "tokenizer_config.json", files.get("tokenizer_config.json", "{}"), _Config
    ).added_tokens_decoder
    if not kind or not added:
        unknown = "its special tokens" if kind else f"how model_type {family!r} cuts a text"
        raise BadCheckpoint(
            f"tokenizer.json is missing, and beside {name} only code tells {unknown}. Convert it with "
            "transformers.integrations.tiktoken.convert_tiktoken_to_fast, and put the result in the checkpoint's folder"
        )
    ranks, pre = _read_ranks(name, files[name]), PRE_TOKENIZERS[kind]
    cuts = [{"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False} for p in pre.patterns]
    spelling = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    plain = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    vocabulary = ranks | {token.content: n for n, token in added.items()}  # or the library would number them anew
    tokenizer = {
        "added_tokens": [plain | {"id": n, "content": t.content, "special": t.special} for n, t in added.items()],
        "normalizer": {"type": "NFC"} if pre.composes else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*cuts, spelling]},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": _merges(ranks), "ignore_merges": True},
        "decoder": spelling,
    }
    return msgspec.json.encode(tokenizer).decode()


def _read_ranks(name: str, text: str) -> dict[str, int]:
    ranks = {}
    for number, line in enumerate(text.splitlines(), start=1):
        if line:
            try:
                token, rank = line.split()
                spelt = base64.b64decode(token, validate=True).decode("latin-1").translate(_LETTER_OF)
                ranks[spelt] = int(rank)
            except ValueError:
                raise BadCheckpoint(f"{name}: line {number} is not a token in base64 and its rank") from None
    if not BYTE_OF.keys() <= ranks.keys():
        raise BadCheckpoint(f"{name} lacks a token for some byte; the file may be truncated")
    if max(map(len, ranks)) > _LONGEST_TOKEN:
        raise BadCheckpoint(f"{name} has a token of over {_LONGEST_TOKEN} bytes")
    return ranks


def _merges(ranks: Mapping[str, int]) -> list[tuple[str, str]]:
    """tiktoken joins the neighbours that make the token of the lowest rank."""
    cuts = ((token[:n], token[n:]) for token in sorted(ranks, key=ranks.__getitem__) for n in range(1, len(token)))
    return [(left, right) for left, right in cuts if left in ranks and right in ranks]
