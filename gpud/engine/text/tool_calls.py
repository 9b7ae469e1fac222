"""Reads the text of one tool call."""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any

from gpud.engine.text.chat_formats import NAME, Calls
from gpud.engine.text.events import ToolCall

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""Jinja writes these into Qwen3-Coder's prompts, and so the model writes them too."""
_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
}


def read_calls(row: Calls, text: str, schemas: Mapping[str, Any]) -> tuple[list[ToolCall], int] | None:
    """The calls that `text` starts with, and where they end. `schemas` has each function's parameters."""
    if not (match := re.match(row.pattern, text, re.DOTALL)):
        return None
    groups = match.groupdict()
    try:
        if "json" in groups:
            found = _decode(groups["json"])
            listed = found if isinstance(found, list) else [found]
            calls = [_call(call["name"], call.get("arguments", call.get("parameters"))) for call in listed]
        elif "pairs" in groups:
            calls = [_call(match["name"], _pairs(row.pair, groups["pairs"], schemas.get(match["name"])))]
        else:
            calls = [_call(match["name"], groups["arguments"])]
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    return (calls, match.end()) if calls else None


def _decode(text: str) -> Any:
    return json.loads(text, strict=False)  # models leave line breaks in strings


def _call(name: str, arguments: object) -> ToolCall:
    if isinstance(arguments, str):
        arguments = _decode(arguments.strip() or "null")
    if not re.fullmatch(NAME, name) or not isinstance(arguments, dict | None):
        raise ValueError("not a call")
    # Half of a surrogate pair fails to encode, as it would later in the reply.
    return ToolCall(name, json.dumps(arguments or {}, ensure_ascii=False, allow_nan=False).encode().decode())


def _pairs(pattern: str, text: str, schema: object) -> dict[str, Any]:
    arguments, text, position = {}, text.strip(), 0
    pair = re.compile(rf"\s*{pattern}", re.DOTALL)
    while position < len(text):
        if not (match := pair.match(text, position)):
            raise ValueError("not a key and a value")
        key, position = match[1].strip(), match.end()
        arguments[key] = _typed(match[2], _types(_part(_part(schema, "properties"), key), schema))
    return arguments


def _typed(text: str, types: set[str]) -> Any:
    """Strings are written bare, so only the schema tells 12 from "12"."""
    try:
        value = _decode(_PYTHON_WORDS.get(text.strip(), text))
        json.dumps(value, allow_nan=False)
    except ValueError:
        return text
    kinds = _TYPES.get(type(value), set())
    return value if kinds and ("string" not in types or kinds & types) else text


def _types(schema: object, root: object) -> set[str]:
    """The JSON types that a schema allows, or none if it does not say."""
    types: set[str] = set()
    pending, followed = [schema], set()
    for schema in pending:  # which grows
        types.update(kind for kind in _listed(_part(schema, "type")) if isinstance(kind, str))
        if any(isinstance(value, str) for key in ("enum", "const") for value in _listed(_part(schema, key))):
            types.add("string")
        pending += [part for key in ("anyOf", "oneOf", "allOf") for part in _listed(_part(schema, key)) if part]
        if isinstance(reference := _part(schema, "$ref"), str) and reference not in followed:
            followed.add(reference)
            pending.append(functools.reduce(_part, reference.split("/")[1:], root))
    return types


def _part(schema: object, key: str) -> object:
    return schema.get(key) if isinstance(schema, dict) else None


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]
