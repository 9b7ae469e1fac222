"""What a function's arguments may be, in the terms of the format that the model writes them in."""

import functools
import re
from dataclasses import dataclass, field
from typing import Any

from gpud.engine.constraints.json_schema import PreparedSchema, Schema
from gpud.engine.text.chat_formats import Writing
from gpud.errors import Invalid

MAX_TAGS = 256
"""The arguments of one function, in a format that writes each between tags."""
_TEXT_KEYWORDS = {"type", "enum", "const", "minLength", "maxLength"}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}


@dataclass(frozen=True)
class Text:
    """A string that is written bare, without JSON's quotes and escapes."""

    choices: list[str] = field(default_factory=list)
    shortest: int = 0
    longest: int | None = None
    or_null: bool = False


Value = Text | Schema | None
"""What has a schema is written as JSON. None is anything, written either way."""


@dataclass(frozen=True)
class Tag:
    """One argument."""

    key: str | None
    """None stands for any number of arguments, with any keys."""
    value: Value
    required: bool = False


class Arguments:
    """Of one function. Unless it `is_held` to its schema, they are any object."""

    def __init__(self, name: str, given: Any, is_held: bool, writing: Writing) -> None:
        self.given, self.is_held = given, is_held
        self.schema = PreparedSchema(_as_object(given) if is_held else {"type": "object"}, f"tools[{name}].parameters")
        self._writing = writing

    @functools.cached_property
    def tags(self) -> list[Tag]:
        """For a format that has them."""
        if not self.is_held:
            return [Tag(None, None)]
        root = self._object()
        others, required = root.get("additionalProperties", True), root.get("required", [])
        listed = root.get("properties", {}) | {key: others for key in required if key not in root.get("properties", {})}
        if len(listed) > MAX_TAGS:
            raise self.schema.refusal(".properties", f"a function may have {MAX_TAGS} with this model")
        if not listed and others is not False and ("additionalProperties" in root or "properties" not in root):
            return [Tag(None, None if others is True else self._value(others))]
        possible = {key: part for key, part in listed.items() if part is not False or key in required}
        return [Tag(key, self._value(part), key in required) for key, part in possible.items()]

    def _object(self) -> dict[str, Any]:
        root = self.schema.root
        if isinstance(root, dict) and root.keys() - {"type"} in ({"$ref"}, {"allOf"}):
            root = self.schema.resolved({keyword: root[keyword] for keyword in root.keys() - {"type"}})
        if not isinstance(root, dict):
            return {}
        if other := min(root.keys() - _OBJECT_KEYWORDS, default=None):
            why = "this model writes each argument by itself, so this can only be held inside one of `properties`"
            raise self.schema.refusal(f".{other}", why)
        required = root.get("required", [])
        if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
            raise self.schema.refusal(".required", "must be a list of strings")
        for key in (*root.get("properties", ()), *required):
            if not re.fullmatch(r"[^\s<>][^<>\n]*", key):
                raise self.schema.refusal(f".properties.{key}", "this model cannot write such a name between its tags")
        return root

    def _value(self, part: Schema) -> Value:
        """Bare where that has one meaning: for a string with few rules, or null."""
        target = self.schema.resolved(part)
        or_null = False
        if isinstance(target, dict) and target.keys() == {"anyOf"} and {"type": "null"} in target["anyOf"]:
            others = [choice for choice in target["anyOf"] if choice != {"type": "null"}]
            target, or_null = self.schema.resolved(others[0]) if len(others) == 1 else False, True
        if not isinstance(target, dict) or target.keys() - _TEXT_KEYWORDS:
            return part
        kinds = target.get("type")
        if kinds not in ("string", ["string"], ["string", "null"], ["null", "string"], None):
            return part
        if "enum" in target or "const" in target:
            choices = target.get("enum", [target.get("const")])
            is_plain = len(target.keys() - {"type"}) == 1 and isinstance(choices, list) and choices
            return Text(choices, or_null=or_null) if is_plain and all(map(self._can_be_bare, choices)) else part
        shortest, longest = target.get("minLength", 0), target.get("maxLength")
        if not (kinds and type(shortest) is int and type(longest) in (int, type(None))):
            return part
        if not 0 <= shortest <= (shortest if longest is None else longest) < 2**31:
            return part
        return Text([], shortest, longest, or_null or "null" in kinds)

    def _can_be_bare(self, choice: object) -> bool:
        return isinstance(choice, str) and choice != "null" and self._writing.around(is_text=True)[1] not in choice


def _as_object(given: Any) -> Any:
    """A function without a schema takes no arguments."""
    if not given:
        return {"type": "object", "additionalProperties": False}
    kinds = given.get("type", "object")
    if "object" not in (kinds if isinstance(kinds, list) else [kinds]):
        raise Invalid("tools: the `parameters` of a function must have the type object", "tools")
    return given | {"type": "object"}
