"""Named tuples as JSON objects. msgspec writes them as arrays, which a new or moved field would silently shift."""

from typing import Any

from msgspec import inspect


def with_names(value: Any) -> Any:
    """Turns a named tuple, and those among its fields, into dictionaries."""
    if not hasattr(value, "_asdict"):
        return value
    return {name: with_names(field) for name, field in value._asdict().items()}


def in_order(value: Any, kind: inspect.Type) -> Any:
    """The reverse: the arrays that msgspec reads as `kind`."""
    options = kind.types if isinstance(kind, inspect.UnionType) else [kind]
    record = next((option for option in options if isinstance(option, inspect.NamedTupleType)), None)
    if record is None or value is None:
        return value
    return [
        in_order(value[field.name], field.type) if field.required or field.name in value else field.default
        for field in record.fields
    ]
