"""GGUF metadata -> the tokenizer, chat template and generation defaults, as the text files of a checkpoint."""

import enum
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from gpud.checkpoint.gguf.metadata import Metadata
from gpud.checkpoint.gguf.pre_tokenizers import MISNAMED, PRE_TOKENIZERS, PreTokenizer
from gpud.checkpoint.refusal import Unsupported
from gpud.errors import BadCheckpoint

Json = dict[str, Any]
_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_END_TOKENS = {
    "<eos>",
    "<turn|>",
    "<|call|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|im_end|>",
    "<|return|>",
}
"""A file seldom names every token that ends a turn, so llama.cpp knows these by their spelling."""
_SAMPLING = {
    "temp": ("temperature", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "penalty_repeat": ("repetition_penalty", float),
}
_LONGEST_PIECE = 256
"""Of a SentencePiece vocabulary, in characters. Finding a piece's merges takes the square of its length."""


class TokenType(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def derive_texts(metadata: Mapping[str, Any], embedding_rows: int) -> dict[str, str]:
    vocabulary = _Vocabulary(metadata)
    if len(vocabulary) > embedding_rows:
        raise BadCheckpoint(f"the vocabulary has {len(vocabulary)} tokens, but token_embd.weight only {embedding_rows}")
    tokens = {"eos_token_id": vocabulary.end_tokens(), "suppress_tokens": vocabulary.suppressed_tokens()}
    files = {
        "tokenizer.json": vocabulary.tokenizer(),
        "tokenizer_config.json": vocabulary.named_tokens() | {"chat_template": _templates(metadata)},
        "generation_config.json": _sampling(metadata) | tokens,
    }
    return {name: msgspec.json.encode(content).decode() for name, content in files.items()}


def check_pre_tokenizer(metadata: Mapping[str, Any]) -> None:
    """It needs no vocabulary, so it is cheap enough to come before a download."""
    keys = Metadata(metadata, "tokenizer.ggml.")
    if keys.get("model", str, None) == "gpt2":
        _pre_tokenizer(metadata["general.architecture"], keys)


def _pre_tokenizer(architecture: str, keys: Metadata) -> PreTokenizer:
    name = keys.get("pre", str)
    pre = PRE_TOKENIZERS.get(MISNAMED.get((architecture, name), name))
    if pre is None:
        raise Unsupported(f"GGUF pre-tokenizer {name!r} is not supported, only {', '.join(PRE_TOKENIZERS)}")
    return pre


def _templates(metadata: Mapping[str, Any]) -> list[Json]:
    keys = Metadata(metadata, "tokenizer.")
    names = {"default": "chat_template", "tool_use": "chat_template.tool_use"}
    return [{"name": name, "template": keys.get(key, str, None)} for name, key in names.items()]


def _sampling(metadata: Mapping[str, Any]) -> Json:
    keys = Metadata(metadata, "general.sampling.")
    keys.allow("mirostat", 0)
    keys.allow("xtc_probability", 0)
    given = {name: keys.get(key, kind, None) for key, (name, kind) in _SAMPLING.items()}
    return {name: round(value, 6) for name, value in given.items() if value is not None}  # they were float32


class _Vocabulary:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._architecture = metadata["general.architecture"]
        self._keys = Metadata(metadata, "tokenizer.ggml.")
        self._tokens: list[str] = self._keys.get("tokens", list[str])
        self._types = self._for_each_token("token_type", TokenType)
        numbered = enumerate(zip(self._tokens, self._types, strict=True))
        self._ids = {token: n for n, (token, kind) in numbered if kind != TokenType.UNUSED}

    def __len__(self) -> int:
        return len(self._tokens)

    def named_tokens(self) -> Json:
        ids = {name: self._id_of(role) for role, name in _ROLES.items()}
        return {name: self._tokens[n] for name, n in ids.items() if n is not None}

    def end_tokens(self) -> list[int]:
        named = {self._id_of(role) for role in ("eos", "eot", "eom")}
        return sorted(n for n in named | {self._ids.get(token) for token in _END_TOKENS} if n is not None)

    def suppressed_tokens(self) -> list[int]:
        tokens: list[int] = self._keys.get("suppress_tokens", list[int], [])
        return tokens

    def tokenizer(self) -> Json:
        for key in ("remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents"):
            self._keys.allow(key, False)
        self._keys.allow("metaspace.prepend_scheme", "never")
        kind = self._keys.get("model", str)
        if kind not in ("gemma4", "gpt2", "llama"):
            raise self._keys.unsupported("model")
        parts = self._byte_level() if kind == "gpt2" else self._sentence_piece(scored=kind == "llama")
        return {"version": "1.0", "added_tokens": self._added_tokens()} | parts

    def _byte_level(self) -> Json:
        pre = _pre_tokenizer(self._architecture, self._keys)
        self._keys.allow("add_space_prefix", False)
        cuts = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in pre.patterns
        ]
        spelling = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        merges = self._keys.get("merges", list[str], [])
        if not merges and self._types.count(TokenType.NORMAL) > 256:
            raise BadCheckpoint("GGUF metadata: tokenizer.ggml.merges is missing")
        return {
            "normalizer": {"type": "NFC"} if self._keys.get("normalizer.nfc", bool, pre.composes) else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*cuts, spelling]},
            "model": {"type": "BPE", "vocab": self._ids, "merges": merges, "ignore_merges": pre.whole_words},
            "post_processor": self._framing(pre.adds_bos),
            "decoder": spelling,
        }

    def _sentence_piece(self, scored: bool) -> Json:
        """Its merges follow from the tokens' scores, or else are listed."""
        merges = self._merges_by_score() if scored else self._keys.get("merges", list[str])
        self._keys.allow("normalizer.nfc", False)
        normalizers: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
        decoders: list[Json] = [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
        ]
        if self._keys.get("add_space_prefix", bool, scored):
            normalizers.append({"type": "Prepend", "prepend": "▁"})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "model": {"type": "BPE", "vocab": self._ids, "merges": merges, "byte_fallback": True},
            "post_processor": self._framing(adds_bos=True),
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins the neighbours that make the piece with the best score."""
        scores = self._for_each_token("scores", float)
        pieces = {token: n for token, n in self._ids.items() if self._types[n] == TokenType.NORMAL}
        if max(map(len, pieces), default=0) > _LONGEST_PIECE:
            raise BadCheckpoint(f"GGUF metadata: tokenizer.ggml.tokens has one of over {_LONGEST_PIECE} characters")
        ranked = sorted(pieces, key=lambda piece: -scores[pieces[piece]])
        cuts = ((piece[:n], piece[n:]) for piece in ranked for n in range(len(piece) - 1, 0, -1))
        return [(left, right) for left, right in cuts if left in pieces and right in pieces]

    def _added_tokens(self) -> list[Json]:
        plain = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
        return [
            plain | {"id": n, "content": token, "special": self._types[n] != TokenType.USER_DEFINED}
            for token, n in self._ids.items()
            if self._types[n] in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
        ]

    def _framing(self, adds_bos: bool) -> Json:
        """What is put around a text that has been through no chat template."""
        wanted = {
            "bos": self._keys.get("add_bos_token", bool, adds_bos),
            "eos": self._keys.get("add_eos_token", bool, False),
        }
        ids = {role: self._id_of(role) for role in wanted if wanted[role]}
        tokens = {
            role: {"id": role, "ids": [n], "tokens": [self._tokens[n]]} for role, n in ids.items() if n is not None
        }
        bos, eos = ([{"SpecialToken": {"id": role, "type_id": 0}}] if role in tokens else [] for role in wanted)
        template = [*bos, {"Sequence": {"id": "A", "type_id": 0}}, *eos]
        return {"type": "TemplateProcessing", "single": template, "pair": template, "special_tokens": tokens}

    def _id_of(self, role: str) -> int | None:
        number: int | None = self._keys.get(f"{role}_token_id", Annotated[int, Meta(ge=0, lt=len(self._tokens))], None)
        return number

    def _for_each_token(self, key: str, kind: Any) -> list[Any]:
        count = len(self._tokens)
        values: list[Any] = self._keys.get(key, Annotated[list[kind], Meta(min_length=count, max_length=count)])
        return values
