"""A checkpoint's tokenizer, chat template and generation defaults."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import tokenizers

from gpud.checkpoint.generation_config import parse_defaults
from gpud.checkpoint.text_files import is_tiktoken, parse_object
from gpud.engine.text import tiktoken
from gpud.engine.text.chat import Chat
from gpud.engine.text.own_templates import own_template
from gpud.engine.text.turns import CallerTurns
from gpud.errors import BadCheckpoint, Invalid

T = TypeVar("T")
REPLACEMENT = "\ufffd"
_SHORT_TEXT = 2**14
"""Characters. Tokenising takes over a hundred times a text's size in memory, so longer texts take turns."""
_LONG_TEXTS = CallerTurns(2)


class Tokenizer:
    """Turns text into one checkpoint's tokens and back, and holds what else its text files say."""

    def __init__(
        self, files: Mapping[str, str], eos_tokens: Sequence[int], family: str = "", chat_template: str | None = None
    ) -> None:
        """`chat_template` replaces the checkpoint's. `family` stands in for what a checkpoint has only as code."""
        self._tokenizer = _load(files, family)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._bytes: dict[int, bytes] = {}
        self.defaults = parse_defaults(files.get("generation_config.json"))
        config = _parse(files, "special_tokens_map.json", dict) | _parse(files, "tokenizer_config.json", dict)
        special = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, dict | str)
        }
        sources = _templates(
            chat_template
            or files.get("chat_template.jinja")
            or _parse(files, "chat_template.json", dict).get("chat_template")
            or config.get("chat_template")
        )
        sources["default"] = sources.get("default") or own_template(family)
        self._chats = {name: Chat(sources[name], special) for name in ("default", "tool_use") if sources.get(name)}
        listed = self.defaults.eos_token_id
        eos = special.get("eos_token")
        named = self.token_id(eos) if isinstance(eos, str) else None
        self.eos_tokens = frozenset([*eos_tokens, *(listed if isinstance(listed, list) else [listed]), named]) - {None}

    def encode(self, text: str, add_special_tokens: bool = True, caller: str = "") -> list[int]:
        if len(text) <= _SHORT_TEXT:
            return self._encode(text, add_special_tokens)
        with _LONG_TEXTS.take(caller):
            return self._encode(text, add_special_tokens)

    def is_far_longer(self, text: str, tokens: int, caller: str = "") -> bool:
        """Whether a text plainly has over twice so many tokens. It counts in pieces, which take little memory."""
        if len(text) <= 4 * tokens:
            return False
        count = 0
        with _LONG_TEXTS.take(caller):
            for start in range(0, len(text), _SHORT_TEXT):
                count += len(self._encode(text[start : start + _SHORT_TEXT], add_special_tokens=False))
                if count > 2 * tokens:
                    return True
        return False

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch call is the one that lets go of the interpreter lock.
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        text: str = self._tokenizer.decode(list(tokens), skip_special_tokens)
        return text

    def decoder(self, skip_special_tokens: bool, markers: str = "") -> Callable[[Sequence[int]], str]:
        """Special tokens that are spelt in `markers` are never skipped."""
        kept = {token for token, spelling in self._special_tokens.items() if markers and spelling in markers}
        if not (skip_special_tokens and kept):
            return functools.partial(self.decode, skip_special_tokens=skip_special_tokens)
        skipped = self._special_tokens.keys() - kept
        return lambda tokens: self.decode([t for t in tokens if t not in skipped], skip_special_tokens=False)

    @functools.cached_property
    def _special_tokens(self) -> dict[int, str]:
        return {n: token.content for n, token in self._tokenizer.get_added_tokens_decoder().items() if token.special}

    @functools.cached_property
    def end_tokens(self) -> set[int]:
        """All that end an answer, in any chat's format."""
        stops = (self.token_id(chat.format.calls.stop_token or "") for chat in self._chats.values())
        return {token for token in (*self.eos_tokens, *stops) if token is not None}

    def spellings(self, count: int) -> list[bytes]:
        """Of the first `count` ids. A special token has none unless it is in a chat's markup, nor has an unused id."""
        markup = "\0".join(chat.format.markup for chat in self._chats.values())
        skipped = {token for token, spelling in self._special_tokens.items() if spelling not in markup}
        return [b"" if token in skipped else self._spell(token) for token in range(count)]

    def spell(self, tokens: Sequence[int]) -> str:
        """Exactly the text that a grammar sees in them."""
        return b"".join(map(self.token_bytes, tokens)).decode(errors="replace")

    def token_id(self, spelling: str) -> int | None:
        token: int | None = self._tokenizer.token_to_id(spelling)
        return token

    def token_bytes(self, token: int) -> bytes:
        """A token may be a part of a character."""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        return self._bytes[token]

    def _spell(self, token: int) -> bytes:
        piece = self._tokenizer.id_to_token(token) or ""
        text = self.decode([token], skip_special_tokens=False)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        if REPLACEMENT in text and set(piece) <= tiktoken.BYTE_OF.keys():
            return bytes(tiktoken.BYTE_OF[character] for character in piece)
        return piece.replace("▁", " ").encode() if piece.startswith("▁") else text.encode()

    def chat(self, with_tools: bool = False) -> Chat:
        name = "tool_use" if with_tools and "tool_use" in self._chats else "default"
        if name not in self._chats:
            raise Invalid("this checkpoint has no chat template; use /v1/completions, or set the model's chat_template")
        return self._chats[name]


def _load(files: Mapping[str, str], family: str) -> tokenizers.Tokenizer:
    if "tokenizer.json" in files:
        name, text = "tokenizer.json", files["tokenizer.json"]
    elif name := next(filter(is_tiktoken, files), ""):
        text = tiktoken.as_tokenizer_json(name, files, family)
    else:
        raise BadCheckpoint(
            "tokenizer.json is missing. Write one with transformers' "
            "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER). Then deploy that folder"
        )
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises no narrower class
        raise BadCheckpoint(f"{name}: {error}") from None


def _parse(files: Mapping[str, str], name: str, kind: type[T]) -> T:
    parsed: T = parse_object(name, files.get(name, "{}"), kind)
    return parsed


def _templates(given: object) -> dict[str, str]:
    """By name. A checkpoint has one, or a list."""
    entries = given if isinstance(given, list) else [{"name": "default", "template": given}]
    named = {str(entry.get("name")): entry.get("template") for entry in entries if isinstance(entry, dict)}
    return {name: source for name, source in named.items() if isinstance(source, str)}
