"""What a caller may ask an answer's content to be, in no API's terms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Constraint:
    field: str
    """Where the request has it, in the words of its API. Errors name it."""


@dataclass(frozen=True)
class JsonSchema(Constraint):
    schema: Mapping[str, Any] | bool


@dataclass(frozen=True)
class Regex(Constraint):
    pattern: str


@dataclass(frozen=True)
class OneOf(Constraint):
    texts: Sequence[str]


@dataclass(frozen=True)
class Grammar(Constraint):
    text: str
    """In Lark's notation or in GBNF."""
