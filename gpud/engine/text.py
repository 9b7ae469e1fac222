"""A checkpoint's tokenizer, chat template and generation defaults."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Annotated, Any, NoReturn, TypeVar

import jinja2
import msgspec
from jinja2.sandbox import ImmutableSandboxedEnvironment
from msgspec import Meta, Struct
from tokenizers import Tokenizer

from gpud.errors import BadCheckpoint, GpudError, Invalid

T = TypeVar("T")
REPLACEMENT = "\ufffd"


class Defaults(Struct):
    """From generation_config.json."""

    eos_token_id: int | list[int] | None = None
    do_sample: bool | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: int | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None
    max_new_tokens: Annotated[int, Meta(gt=0)] | None = None


class Text:
    def __init__(self, files: Mapping[str, str], eos_tokens: Sequence[int]) -> None:
        if "tokenizer.json" not in files:
            raise BadCheckpoint(
                "tokenizer.json is missing; write one with transformers' "
                "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
            )
        try:
            self._tokenizer = Tokenizer.from_str(files["tokenizer.json"])
        except Exception as error:  # the library raises no narrower class
            raise BadCheckpoint(f"tokenizer.json: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.defaults = _parse(files, "generation_config.json", Defaults)
        config = _parse(files, "special_tokens_map.json", dict) | _parse(files, "tokenizer_config.json", dict)
        self._special = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, dict | str)
        }
        self._source = files.get("chat_template.jinja") or _default_template(
            _parse(files, "chat_template.json", dict).get("chat_template") or config.get("chat_template")
        )
        listed = self.defaults.eos_token_id
        named = self._tokenizer.token_to_id(str(self._special.get("eos_token")))
        self.eos_tokens = frozenset([*eos_tokens, *(listed if isinstance(listed, list) else [listed]), named]) - {None}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # The batch call is the one that lets go of the interpreter lock.
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        text: str = self._tokenizer.decode(list(tokens), skip_special_tokens)
        return text

    def token_bytes(self, token: int) -> bytes:
        """A token may be a part of a character."""
        piece = self._tokenizer.id_to_token(token) or ""
        text = self.decode([token], skip_special_tokens=False)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        if REPLACEMENT in text and set(piece) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[character] for character in piece)
        return piece.replace("▁", " ").encode() if piece.startswith("▁") else text.encode()

    def render_chat(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        """`variables` has `add_generation_prompt`, and whatever else the template reads."""
        try:
            return self._template.render({**self._special, **variables, "messages": messages})
        except GpudError:
            raise
        except Exception as error:  # a template can fail in any way that Python can
            raise Invalid(f"the chat template failed on these messages: {error}") from None

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        if not self._source:
            raise Invalid("this checkpoint has no chat template; use /v1/completions")
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        # The `generation` tag marks the assistant's part for training, and adds nothing.
        source = re.sub(r"({%[-+]?\s*)generation(\s*[-+]?%})", r"\1if true\2", self._source)
        return environment.from_string(re.sub(r"({%[-+]?\s*)endgeneration\b", r"\1endif", source))


def _refuse(message: str) -> NoReturn:
    raise Invalid(f"the chat template refuses these messages: {message}")


def _parse(files: Mapping[str, str], name: str, kind: type[T]) -> T:
    try:
        # Through the standard library, because transformers writes Infinity into these files.
        return msgspec.convert(json.loads(files.get(name, "{}")), kind)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise BadCheckpoint(f"{name}: {error}") from None


def _default_template(templates: object) -> str | None:
    if isinstance(templates, list):
        named = (entry for entry in templates if isinstance(entry, dict) and entry.get("name") == "default")
        templates = next(named, {}).get("template")
    return templates if isinstance(templates, str) else None


def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies write printable bytes as themselves, and the others as U+0100 onwards."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(0x100 + n): byte for n, byte in enumerate(others)}


_BYTE_OF = _byte_alphabet()
