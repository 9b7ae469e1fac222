"""JSON from a caller. Parsing holds the interpreter, and a value takes up to thirty times its text in memory.

So the text is first counted through in short slices, between which other threads run.
"""

import codecs
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Raw

from gpud.errors import Invalid

Fields = dict[str, Raw]
"""An object whose values are still text. It takes no more memory than the body."""

VALUES, CONTAINERS, STRINGS = "values", "lists and objects", "strings and field names"
FRACTIONS = "decimal points and exponents"
LIMITS = {VALUES: 2**21, CONTAINERS: 2**18, STRINGS: 2**19, FRACTIONS: 2**15}
"""The hardest fractions take a hundred times as long to read as any other value."""
MAX_FIELDS = 1024
MAX_DIGITS = 100

_NOT_UTF8 = "the body is not UTF-8; send it in that encoding"
_SLICE_BYTES = 2**15
_BACKSLASH, _MASKED_BACKSLASH = rb"\\", b"\0\0"
"""With escaped backslashes masked, each backslash that is left starts an escape."""
_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(rb"%s(?!%s)|%s(?<!%s%s)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))
_OPEN_END = re.compile(rb"(?:%s)?(?:\\(?:u.{0,3})?)?\Z" % _HIGH, re.DOTALL)
_SHAPES = bytes.maketrans(b"123456789E{", b"000000000e[")


class JsonAllowance:
    """How much JSON one request may have parsed, over all the texts that it holds."""

    def __init__(self, limits: Mapping[str, int] = LIMITS, what: str = "the body") -> None:
        self._limits, self._what = limits, what
        self._counts = Counter({VALUES: 1})  # and one more after each comma

    def admit(self, data: bytes) -> bytes:
        """Returns the text with U+FFFD for each lone surrogate, which JavaScript leaves when it cuts an emoji."""
        in_string, has_halves = False, False
        for text in _masked_slices(data):
            parts = text.replace(rb"\"", b"").split(b'"')
            self._count(b"".join(parts[1 if in_string else 0 :: 2]), quotes=len(parts) - 1, in_string=in_string)
            in_string ^= len(parts) % 2 == 0
            has_halves = has_halves or bool(_LONE_SURROGATE.search(text))
        if not has_halves or b"\0" in data:  # which is no JSON, and would be taken for the mask
            return data
        mended = (_LONE_SURROGATE.sub(rb"\\ufffd", text) for text in _masked_slices(data))
        return b"".join(text.replace(_MASKED_BACKSLASH, _BACKSLASH) for text in mended)

    def _count(self, outside_strings: bytes, quotes: int, in_string: bool) -> None:
        shapes, counts = outside_strings.translate(_SHAPES), self._counts
        counts[VALUES] += shapes.count(b",")
        counts[CONTAINERS] += shapes.count(b"[")
        counts[STRINGS] += quotes // 2 if in_string else (quotes + 1) // 2
        counts[FRACTIONS] += shapes.count(b".") + shapes.count(b"0e")
        for kind, limit in self._limits.items():
            if counts[kind] > limit:
                raise Invalid(f"{self._what} may have at most {limit} {kind}")
        if b"0" * (MAX_DIGITS + 1) in shapes:
            raise Invalid(f"a number in {self._what} may have at most {MAX_DIGITS} digits")


def _masked_slices(data: bytes) -> Iterator[bytes]:
    """No slice ends within an escape, or between the halves of a pair."""
    start = 0
    while start < len(data):
        text = data[start : start + _SLICE_BYTES].replace(_BACKSLASH, _MASKED_BACKSLASH)
        if start + len(text) < len(data):
            open_end = _OPEN_END.search(text, len(text) - 12)
            assert open_end
            text = text[: open_end.start()]
        yield text
        start += len(text)


def split_fields(data: bytes, limits: Mapping[str, int] = LIMITS) -> Fields:
    """No text is an empty object."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise Invalid(_NOT_UTF8)
    data = JsonAllowance(limits).admit(data.removeprefix(codecs.BOM_UTF8))
    fields: Fields = parse(data, Fields, "the body is not a JSON object") if data and not data.isspace() else {}
    if len(fields) > MAX_FIELDS:
        raise Invalid(f"the body may have at most {MAX_FIELDS} fields")
    return fields


def parse_fields(fields: Fields) -> dict[str, Any]:
    return {name: parse_field(fields, name) for name in fields}


def parse_field(fields: Fields, name: str) -> Any:
    return parse(fields[name], Any, f"`{name}` cannot be read") if name in fields else None


def as_field(value: object) -> Raw:
    return Raw(msgspec.json.encode(value))


def parse(text: bytes | Raw, kind: Any, complaint: str) -> Any:
    """For text that an allowance has admitted."""
    try:
        return msgspec.json.decode(text, type=kind)
    except UnicodeError:
        raise Invalid(_NOT_UTF8) from None
    except RecursionError:
        raise Invalid("the body is nested too deeply") from None
    except msgspec.DecodeError as error:
        raise Invalid(f"{complaint}: {error}") from None
