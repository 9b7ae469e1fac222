"""Reads the requests of APIs that grow with each release of their clients. A field that is new to gpud is ignored."""

import difflib
from collections.abc import Mapping
from typing import Any, TypeVar

from gpud.api.http.routing import validate
from gpud.api.inference.openai.parameters import without_idle_fields
from gpud.errors import Invalid

T = TypeVar("T")
_OF_OTHER_APIS = {
    *("messages", "prompt", "input", "system", "instructions", "structured_outputs", "logprobs", "n"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "stop", "stop_sequences"),
}


def read_request(fields: dict[str, Any], kind: type[T], refused: Mapping[str, str]) -> T:
    """`refused` has the reason for each field that would change the answer. A misspelt field is refused too."""
    for name, reason in refused.items():
        if fields.get(name):
            raise Invalid(f"`{name}` is not supported: {reason}", name)
    known = kind.__struct_fields__  # type: ignore[attr-defined]

    def is_meant(name: str) -> bool:
        return name in known or name in _OF_OTHER_APIS or bool(difflib.get_close_matches(name[:64], known, 1, 0.9))

    return validate({name: value for name, value in without_idle_fields(fields, known).items() if is_meant(name)}, kind)


def read_part(fields: dict[str, Any], kind: type[T], place: str) -> T:
    """An item, a block or a tool. They are read one by one, since their `type` may be one that gpud leaves out."""
    try:
        return validate(fields, kind)
    except Invalid as error:
        raise Invalid(f"{place}: {error}", f"{place}.{error.param}" if error.param else place) from None


def type_of(fields: dict[str, Any], place: str, default: str = "") -> str:
    kind = fields.get("type") or default
    if not kind or not isinstance(kind, str):
        raise Invalid(f"{place} needs a `type`", f"{place}.type")
    return kind


def unsupported(kind: str, place: str, advice: str = "gpud's models read only text") -> Invalid:
    return Invalid(f"{place}: the type {kind[:64]!r} is not supported; {advice}", place)
