"""Brings a JSON schema into the form that llguidance compiles. It may allow less afterwards, and never more."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from gpud.errors import Invalid

Schema = dict[str, Any] | bool

MAX_PARTS = 10_000
MAX_NAMES = 5000
"""Of properties. llguidance compiles an object by recursion, and many more overflow the stack."""
MAX_DEPTH = 48
"""Of schemas inside schemas, with references followed."""
MAX_PATTERN_CHARACTERS = 4096

_VALUES = {"type", "const", "enum", "required", "pattern", "multipleOf", "exclusiveMinimum", "exclusiveMaximum"}
_VALUES |= {end + what for end in ("min", "max") for what in ("imum", "Length", "Items", "Properties")}
_SCHEMAS = {"items", "additionalItems", "additionalProperties"}
_LISTS = {"anyOf", "oneOf", "allOf", "prefixItems", "items"}
_MAPS = {"properties", "patternProperties"}
_UNSUPPORTED = {"not", "if", "contains", "uniqueItems", "propertyNames", "unevaluatedItems", "unevaluatedProperties"}
_UNSUPPORTED |= {"dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"}
_IDLE: Mapping[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    "unevaluatedItems": (True,),
    "unevaluatedProperties": (True,),
}
"""With these values they ask for nothing."""
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
"""Any other is a remark, as all formats are by the standard."""
_WITHOUT_LOOKAHEAD = {
    # zod's e-mail address
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$": (
        r"^([A-Za-z0-9_'+-]+\.)*[A-Za-z0-9_'+-]*[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$"
    ),
    # pydantic's Decimal
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?(\d+\.?\d*|\.\d+)$",
}
_LOOKAROUND = re.compile(r"(?<!\\)\(\?<?[=!]")
_DEFINITIONS = "#/$defs/"


class PreparedSchema:
    """A schema without its remarks, whose references all lead into one table, so that any part can stand alone."""

    def __init__(self, given: object, field: str) -> None:
        self.field = field
        self.parts: list[tuple[str, dict[str, Any]]] = []
        """Each with its place in the request, the inner ones first."""
        self._given = given
        self._size = self._names = 0
        self._numbers: dict[tuple[str, ...], str] = {}
        self._definitions: dict[str, Schema] = {}
        self.root = self._prepare(given, "", depth=0)

    def standalone(self, part: Schema) -> dict[str, Any]:
        """With the definitions that it needs."""
        needed: dict[str, Schema] = {}
        pending: list[object] = [part]
        while pending:
            item = pending.pop()
            if isinstance(item, list):
                pending += item
            elif isinstance(item, dict):
                pending += item.values()
                number = str(item.get("$ref")).removeprefix(_DEFINITIONS) if "$ref" in item else ""
                if number in self._definitions and number not in needed:
                    needed[number] = self._definitions[number]
                    pending.append(needed[number])
        return (part if isinstance(part, dict) else {"allOf": [part]}) | {"$defs": needed}

    def resolved(self, part: Schema) -> Schema:
        """What a part stands for that is nothing but a reference."""
        for _ in range(MAX_DEPTH):
            if isinstance(part, dict) and part.keys() == {"$ref"}:
                part = self._definitions.get(part["$ref"].removeprefix(_DEFINITIONS), part)
            elif isinstance(part, dict) and part.keys() == {"allOf"} and len(part["allOf"]) == 1:
                part = part["allOf"][0]
            else:
                break
        return part

    def refusal(self, path: str, why: str) -> Invalid:
        return Invalid(f"{self.field}{path[:300]}: {why}", self.field)

    def _prepare(self, given: object, path: str, depth: int) -> Schema:
        self._count_part()
        if isinstance(given, bool):
            return given
        if not isinstance(given, Mapping):
            raise self.refusal(path, "a schema must be an object, true or false")
        if depth > MAX_DEPTH:
            raise self.refusal(path, f"schemas may be nested {MAX_DEPTH} deep, with references followed")
        if given.get("not") in ({}, True):  # zod's `never`
            return False
        part: dict[str, Any] = {}
        for keyword, value in self._reworded(given, path).items():
            here = f"{path}.{keyword}"
            patterns = [value] if keyword == "pattern" else value if keyword == "patternProperties" else ()
            if isinstance(patterns, list | Mapping) and any(len(str(p)) > MAX_PATTERN_CHARACTERS for p in patterns):
                raise self.refusal(here, f"a pattern may have {MAX_PATTERN_CHARACTERS} characters")
            if keyword in _LISTS and isinstance(value, list):
                items = _without_lookaround(value) if keyword == "anyOf" else value
                part[keyword] = [self._prepare(item, f"{here}[{n}]", depth + 1) for n, item in enumerate(items)]
            elif keyword in _SCHEMAS:
                part[keyword] = self._prepare(value, here, depth + 1)
            elif keyword in _MAPS and isinstance(value, Mapping):
                part[keyword] = {key: self._prepare(item, f"{here}.{key}", depth + 1) for key, item in value.items()}
            elif keyword in _LISTS or keyword in _MAPS:
                raise self.refusal(here, f"must be {'a list' if keyword in _LISTS else 'an object'}")
            elif keyword == "$ref":
                part[keyword] = self._define(value, here, depth + 1)
            elif keyword in _UNSUPPORTED and value not in _IDLE.get(keyword, ()):
                raise self.refusal(here, "no grammar can hold an answer to this. Remove it, and check the answer")
            elif keyword in _VALUES or (keyword == "format" and value in _FORMATS):
                self._check_value(value, here, depth)
                part[keyword] = value
        required = part["required"] if isinstance(part.get("required"), list) else ()
        self._count_names(len({*part.get("properties", ()), *map(str, required)}))
        if "oneOf" in part:
            part["oneOf"] = [self._spelt_out(choice) for choice in part["oneOf"]]
        self.parts.append((path, part))
        return part

    def _spelt_out(self, choice: Schema) -> Schema:
        """llguidance must see that the choices of a `oneOf` exclude each other, and follows no reference for that."""
        target = self.resolved(choice)
        pending = [] if target is choice else [target]
        while pending:
            self._count_part()
            pending += _inner_parts(pending.pop())
        return target

    def _count_part(self) -> None:
        self._size += 1
        if self._size > MAX_PARTS:
            raise self.refusal("", f"a schema may have {MAX_PARTS} parts")

    def _count_names(self, count: int) -> None:
        self._names += count
        if self._names > MAX_NAMES:
            raise self.refusal("", f"a schema may name {MAX_NAMES} properties")

    def _check_value(self, value: object, path: str, depth: int) -> None:
        """A constant is compiled as a schema of the same shape."""
        if not isinstance(value, dict | list):
            return
        if depth > MAX_DEPTH:
            raise self.refusal(path, f"schemas and their values may be nested {MAX_DEPTH} deep")
        if isinstance(value, dict):
            self._count_names(len(value))
        for item in value.values() if isinstance(value, dict) else value:
            self._check_value(item, path, depth + 1)

    def _define(self, reference: object, path: str, depth: int) -> str:
        steps, target = self._look_up(reference, path)
        if steps not in self._numbers:
            number = self._numbers[steps] = str(len(self._numbers))
            self._definitions[number] = self._prepare(target, "".join(f".{step}" for step in steps), depth)
        return _DEFINITIONS + self._numbers[steps]

    def _look_up(self, reference: object, path: str) -> tuple[tuple[str, ...], object]:
        """The way to what it refers to, and that."""
        if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
            raise self.refusal(path, "a reference must point into the same schema, as `#/$defs/Name` does")
        steps = tuple(unquote(step).replace("~1", "/").replace("~0", "~") for step in reference.split("/")[1:])
        target: Any = self._given
        try:
            for step in steps:
                target = target[int(step) if isinstance(target, list) else step]
        except (LookupError, TypeError, ValueError):
            raise self.refusal(path, f"there is nothing at {reference[:200]}") from None
        return steps, target

    def _reworded(self, given: Mapping[str, Any], path: str) -> dict[str, Any]:
        """What libraries write and llguidance lacks, in words that it has."""
        part = dict(given)
        if isinstance(part.get("pattern"), str):
            part["pattern"] = _WITHOUT_LOOKAHEAD.get(part["pattern"], part["pattern"])
            part.pop("format", None)  # the pattern says more exactly what is meant, and both are slow to compile
        names = part.get("propertyNames")
        if isinstance(names, Mapping) and names.keys() == {"$ref"}:
            _, names = self._look_up(names["$ref"], f"{path}.propertyNames")
        if isinstance(names, Mapping) and not part.keys() & _MAPS and (keys := _as_keys(names, part)) is not None:
            del part["propertyNames"]
            part |= keys
        return part


def _as_keys(names: Mapping[str, Any], part: Mapping[str, Any]) -> dict[str, Any] | None:
    """The keywords that say the same of a map as its `propertyNames`, if there are any."""
    rules = names.keys() & (_VALUES | _LISTS | _UNSUPPORTED | {"$ref"}) - {"type"}
    values = part.get("additionalProperties", True)
    if rules == {"enum"} and isinstance(names["enum"], list):
        return {"properties": dict.fromkeys(map(str, names["enum"]), values), "additionalProperties": False}
    if rules == {"pattern"}:
        return {"patternProperties": {str(names["pattern"]): values}, "additionalProperties": False}
    return None if rules else {}


def _inner_parts(part: Schema) -> list[Schema]:
    if isinstance(part, bool):
        return []
    inner = [part[keyword] for keyword in _SCHEMAS if isinstance(part.get(keyword), dict)]
    inner += [item for keyword in _LISTS if isinstance(part.get(keyword), list) for item in part[keyword]]
    return inner + [item for keyword in _MAPS for item in part.get(keyword, {}).values()]


def _without_lookaround(choices: list[Any]) -> list[Any]:
    """pydantic lets a bounded Decimal be a number, or a string whose pattern looks ahead. The number will do."""
    if not any(isinstance(choice, Mapping) and choice.get("type") == "number" for choice in choices):
        return choices
    return [c for c in choices if not (isinstance(c, Mapping) and _LOOKAROUND.search(str(c.get("pattern", ""))))]
