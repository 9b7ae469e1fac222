"""JSON schemas made from a seed."""

import random

_KEYS = ["a", "ab", "city", "two words", "naïve", "x-y", "null", "$ref", "type"]
_PLAIN = [
    *({"type": kind} for kind in ("string", "integer", "number", "boolean", "null")),
    {"type": ["string", "null"]},
    {"type": ["string", "integer"], "minimum": 20, "maxLength": 2},
    {"type": "string", "minLength": 2, "maxLength": 5},
    {"type": "string", "pattern": "^[A-C]{2}-\\d+$"},
    {"type": "string", "format": "uuid"},
    {"type": "string", "format": "nobody-knows", "maxLength": 1},
    {"type": "integer", "minimum": -5, "exclusiveMaximum": 120, "multipleOf": 3},
    {"type": "number", "minimum": 0.5, "maximum": 2},
    {"enum": ["red", "reddish", "12", 'a "b"\n', " "]},
    {"enum": ["null", None, 1, [2]]},
    {"const": "</tool_call></think><|end|></parameter>"},
    {},
]


def generated_schema(seed):
    """Of an object."""
    rng = random.Random(seed)
    tree = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Tree"}}, "additionalProperties": False}
    return _object(rng, depth=2) | {"$defs": {"Tree": tree, "Plain": rng.choice(_PLAIN)}}


def _object(rng, depth):
    keys = rng.sample(_KEYS, rng.randint(0, 4))
    return {
        "type": "object",
        "properties": {key: _value(rng, depth) for key in keys},
        "required": [key for key in keys if rng.random() < 0.7],
        "additionalProperties": rng.choice([False, False, {"type": "boolean"}]),
    }


def _value(rng, depth):
    match rng.randrange(10) if depth else None:
        case 0:
            return _object(rng, depth - 1)
        case 1:
            return {"type": "array", "items": _value(rng, depth - 1), "minItems": rng.randint(0, 2), "maxItems": 3}
        case 2:
            return {"anyOf": [_value(rng, depth - 1), rng.choice([{"type": "null"}, _value(rng, depth - 1)])]}
        case 3:
            return {"$ref": rng.choice(["#/$defs/Tree", "#/$defs/Plain"]), "description": "A remark"}
    return rng.choice(_PLAIN)
