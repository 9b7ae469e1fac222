"""Gives a call's arguments the types that its JSON schema asks for, where the model's spelling has one meaning."""

import functools
import json
import math
import re
from typing import Any

from gpud.engine.text import loose_json

_NUMBER = re.compile(r"[+-]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?")
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class Schema:
    """All that a value may be, with `$ref`, `anyOf`, `oneOf` and `allOf` followed. Any JSON is taken as a schema."""

    def __init__(self, given: list[object], root: object) -> None:
        self._root = root
        self._choices = _choices(given, root)
        self._properties: dict[str, Schema] = {}

    @classmethod
    def of(cls, parameters: object) -> "Schema":
        return cls([parameters], parameters)

    @functools.cached_property
    def keys(self) -> set[str]:
        listed = [choice.get("properties") for choice in self._choices]
        return {key for properties in listed if isinstance(properties, dict) for key in properties}

    @functools.cached_property
    def is_text(self) -> bool:
        """Whether a bare value always stands for itself."""
        return self._types == {"string"} and not self._constants

    def property(self, key: str) -> "Schema":
        if key not in self._properties:
            if key in self.keys:
                given = [_part(choice.get("properties"), key) for choice in self._choices]
            else:
                given = [choice.get("additionalProperties") for choice in self._choices]
            self._properties[key] = Schema(given, self._root)
        return self._properties[key]

    def read_bare(self, text: str) -> Any:
        """Some formats write strings without quotes, so only the schema tells 12 from "12"."""
        for spelling in (text, text.strip(), text.strip().strip("\"'")):
            if spelling in self._constants:
                return spelling
        if "string" not in self._types:
            fitted = self.fit(text)
            if not isinstance(fitted, str):
                return fitted
        try:
            value = loose_json.read_whole(text)
        except ValueError:
            return text
        if isinstance(value, str) or ("string" in self._types and not self._allows(value)):
            return text
        return self.fit(value) if _is_finite(value) else text

    def fit(self, value: Any) -> Any:
        """What cannot be made to fit stays as it is, for the caller to judge."""
        if not self._choices:
            return value
        if self._types and not self._allows(value):
            value = self._convert(value)
        if isinstance(value, dict):
            return {key: self.property(key).fit(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._items.fit(item) for item in value]
        return value

    def _convert(self, value: Any) -> Any:
        if value is None:
            return None
        meant = _meaning(value) if isinstance(value, str) else value
        if isinstance(meant, float) and meant.is_integer() and not self._allows(meant):
            meant = int(meant)
        if self._allows(meant) and _is_finite(meant):
            return meant
        if "boolean" in self._types and str(meant).strip().lower() in _TRUTHS:
            return _TRUTHS[str(meant).strip().lower()]
        if "string" in self._types:
            return value.spelling if isinstance(value, loose_json.SpeltFloat) else json.dumps(value, ensure_ascii=False)
        if "array" in self._types and meant is not None:
            if isinstance(meant, dict):
                return [meant]
            if not isinstance(value, str) or re.fullmatch(r"[^\s,\[\"'][^\n,]*", value):  # plainly a single item
                return [value]
        return value

    def _allows(self, value: Any) -> bool:
        kind = _type_of(value)
        return kind in self._types or (kind == "integer" and "number" in self._types)

    @functools.cached_property
    def _items(self) -> "Schema":
        return Schema([choice.get("items") for choice in self._choices], self._root)

    @functools.cached_property
    def _constants(self) -> list[object]:
        listed = [choice[key] for choice in self._choices for key in ("enum", "const") if key in choice]
        return [value for values in listed for value in _listed(values)]

    @functools.cached_property
    def _types(self) -> set[str]:
        """Empty if the schema does not say."""
        types = {kind for choice in self._choices for kind in _listed(choice.get("type")) if isinstance(kind, str)}
        if types and any(choice.get("nullable") for choice in self._choices):
            types.add("null")
        return types | {_type_of(value) for value in self._constants}


def _meaning(text: str) -> Any:
    """What a text says if it is not meant as a string, or else the text."""
    word = text.strip().strip("\"'")
    try:
        if _NUMBER.fullmatch(word):
            return int(word) if word.lstrip("+-").isdigit() else float(word)
        if word.lower() in ("null", "none"):
            return None
        value = loose_json.read_whole(text)
        return loose_json.read_whole(value) if isinstance(value, str) else value
    except ValueError:
        return text


def _type_of(value: object) -> str:
    kinds = ((bool, "boolean"), (int, "integer"), (float, "number"), (str, "string"), (list, "array"), (dict, "object"))
    return next((name for kind, name in kinds if isinstance(value, kind)), "null")


def _is_finite(value: object) -> bool:
    return not isinstance(value, float) or math.isfinite(value)


def _choices(given: list[object], root: object) -> list[dict[str, Any]]:
    choices, pending, followed = [], list(given), set()
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict):
            continue
        choices.append(schema)
        pending += [part for key in ("anyOf", "oneOf", "allOf") for part in _listed(schema.get(key))]
        reference = schema.get("$ref")
        if isinstance(reference, str) and reference not in followed:
            followed.add(reference)
            pending.append(functools.reduce(_part, reference.split("/")[1:], root))
    return choices


def _part(schema: object, key: str) -> object:
    return schema.get(key) if isinstance(schema, dict) else None


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]
