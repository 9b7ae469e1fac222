"""Reads JSON as models write it: with Python's quotes and words, bare keys, a trailing comma or a raw line break."""

import contextlib
import json
import re
from typing import Any

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""Jinja writes these into some prompts, and so the model writes them too."""
_CLOSERS = {"{": "}", "[": "]"}
_TOKEN = re.compile(
    r"""(?P<quote>["'])(?P<string>(?:(?!(?P=quote))[^\\]|\\.)*+)(?P<unquote>["'])?"""
    r"|(?P<nothing>\s++|,(?=\s*+[}\]])|```\s*+\Z)|(?P<key>\w++)(?=\s*+:)|[\w.+-]++|.",
    re.DOTALL,
)


class SpeltFloat(float):
    """Remembers its spelling, because 1.10 may turn out to be the string "1.10"."""

    spelling: str

    def __new__(cls, spelling: str) -> "SpeltFloat":
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


def _refuse_constant(word: str) -> None:
    raise ValueError(f"{word} is not JSON")


_DECODER = json.JSONDecoder(strict=False, parse_float=SpeltFloat, parse_constant=_refuse_constant)


def read_value(text: str, start: int = 0, close_brackets: bool = False) -> tuple[Any, int]:
    """The value at `start` and where it ends, or ValueError.

    With `close_brackets`, a text that ends on a closing bracket gets those that are still missing.
    """
    if start == 0:  # further in, each failure would cost a pass over all that came before
        with contextlib.suppress(ValueError):
            return _DECODER.raw_decode(text)
    mended, end = _mend(text, start, close_brackets)
    return _DECODER.decode(mended), end


def read_whole(text: str) -> Any:
    text = text.strip()
    value, end = read_value(text)
    if end < len(text):
        raise ValueError("more than one value")
    return value


def _mend(text: str, start: int, close_brackets: bool) -> tuple[str, int]:
    tokens: list[str] = []
    missing: list[str] = []
    for match in _TOKEN.finditer(text, start):
        if match["nothing"]:
            continue
        if match["quote"]:
            if not match["unquote"]:
                raise ValueError("a string is not closed")
            token = _quoted(match["string"])
        elif match["key"]:
            token = _quoted(match["key"])
        else:
            token = PYTHON_WORDS.get(match[0], match[0])
        tokens.append(token)
        if token in _CLOSERS:
            missing.append(_CLOSERS[token])
        elif missing and token == missing[-1]:
            missing.pop()
        if not missing:
            return " ".join(tokens), match.end()
    if close_brackets and tokens and tokens[-1] in _CLOSERS.values():
        tokens += reversed(missing)
    return " ".join(tokens), len(text)


def _quoted(string: str) -> str:
    escapes = set(re.findall(r"\\(.)", string, re.DOTALL))
    # In `\d+` the backslash stands for itself. In `C:\new\dir` nobody can tell, so that stays an error.
    literal_backslashes = escapes.isdisjoint("bfnrtu")

    def mended(match: re.Match[str]) -> str:
        if match[0] == '"':
            return '\\"'
        if match[1] == "'":
            return "'"
        return "\\" + match[0] if literal_backslashes and match[1] not in '"\\/' else match[0]

    return '"' + re.sub(r'\\(.)|"', mended, string, flags=re.DOTALL) + '"'
