"""Reads what a person wrote into a declared type, and says in words what is wrong with it."""

import difflib
import reprlib
import typing
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Struct, inspect, structs

from gpud.errors import Invalid

_SYNONYMS = {"yes": "true", "on": "true", "no": "false", "off": "false", "warn": "warning"}


def read_setting(value: Any, kind: Any, where: str = "") -> Any:
    """Other spellings with one plain meaning are taken: `"INFO"`, `"yes"`, a number for text, one item for a list."""
    value = _respelt(value, inspect.type_info(kind))
    bare = typing.get_args(kind)[0] if typing.get_origin(kind) is Annotated else kind
    inner = typing.get_args(bare)
    if isinstance(value, dict) and isinstance(bare, type) and issubclass(bare, Struct):
        value = _read_fields(value, bare, f"{where}." if where else "")
    elif isinstance(value, dict) and typing.get_origin(bare) is dict:
        keys = [read_setting(key, inner[0], f"a key of {where}") for key in value]
        value = {key: read_setting(value[key], inner[1], f"{where}.{key}") for key in keys}
    elif isinstance(value, list) and typing.get_origin(bare) in (list, tuple):
        value = [read_setting(item, inner[0], f"{where}[{place}]") for place, item in enumerate(value)]
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        raise Invalid(f"{where} must be {in_words(inspect.type_info(kind))}, not {reprlib.repr(value)}") from None


def _read_fields(table: dict[str, Any], kind: type[Struct], prefix: str) -> dict[str, Any]:
    fields = {field.name: field for field in structs.fields(kind)}
    for name in table:
        if name not in fields:
            close = difflib.get_close_matches(name.lower(), fields, 1)
            raise Invalid(f"unknown setting `{prefix}{name}`" + (f"; did you mean `{close[0]}`?" if close else ""))
    if missing := [name for name, field in fields.items() if field.required and name not in table]:
        raise Invalid(f"{prefix}{missing[0]} is missing")
    return {name: read_setting(value, fields[name].type, prefix + name) for name, value in table.items()}


def _respelt(value: Any, info: inspect.Type) -> Any:
    choices = list(_choices(info))
    is_text = isinstance(value, str)
    if is_text and any(isinstance(choice, inspect.LiteralType | inspect.BoolType) for choice in choices):
        word = value.strip().lower()
        return _SYNONYMS.get(word, word)
    if type(value) is int and all(isinstance(choice, inspect.StrType) for choice in choices):
        return str(value)
    is_one_item = type(value) is int or (is_text and len(value.replace(",", " ").split()) == 1)
    if is_one_item and isinstance(choices[0], inspect.CollectionType):
        return [value]
    return value


def _choices(info: inspect.Type) -> Iterator[inspect.Type]:
    if isinstance(info, inspect.Metadata):
        yield from _choices(info.type)
    elif isinstance(info, inspect.UnionType):
        for member in info.types:
            yield from _choices(member)
    elif not isinstance(info, inspect.NoneType):
        yield info


def in_words(info: inspect.Type) -> str:
    """A type with a pattern has a `description`, which stands for it."""
    match info:
        case inspect.Metadata(extra_json_schema={"description": str(description)}):
            return description
        case inspect.Metadata():
            return in_words(info.type)
        case inspect.UnionType():
            return " or ".join(in_words(member) for member in info.types if not isinstance(member, inspect.NoneType))
        case inspect.LiteralType():
            return f"one of {', '.join(map(str, info.values))}"
        case inspect.BoolType():
            return "true or false"
        case inspect.IntType() | inspect.FloatType():
            noun = "a whole number" if isinstance(info, inspect.IntType) else "a number"
            return noun if info.ge is None or info.le is None else f"{noun} from {info.ge} to {info.le}"
        case inspect.StrType():
            return "text" + _lengths(info.min_length, info.max_length, "characters")
        case inspect.CollectionType():
            return "a list in [brackets]" + _lengths(info.min_length, info.max_length, "items")
        case inspect.DictType():
            return "a table" + _lengths(info.min_length, info.max_length, "entries")
    return "a table"


def _lengths(least: int | None, most: int | None, unit: str) -> str:
    if most is not None:
        return f" of {least or 0} to {most} {unit}"
    return " that is not empty" if least else ""


def without_patterns(message: str, kind: Any) -> str:
    """One of msgspec's complaints about a `kind`, with words in place of the regular expression that it quotes."""
    before, found, rest = message.partition("`str` matching regex ")
    if not found:
        return message
    pattern, at, place = rest.partition(" - at ")
    schemas = _schemas(msgspec.json.schema(kind))
    described = (schema.get("description") for schema in schemas if repr(schema.get("pattern")) == pattern)
    return before + next(filter(None, described), "text without control characters") + at + place


def _schemas(node: object) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict):
        yield node
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _schemas(child)
