"""The two ways in which a chat or a completion asks for constrained content: OpenAI's, and vLLM's."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from gpud.api.http.json_bodies import JsonAllowance
from gpud.engine.constraints.kinds import Constraint, Grammar, JsonSchema, OneOf, Regex
from gpud.errors import Invalid

MAX_TEXTS = 10_000


class NamedSchema(Struct):
    """It is always held to, whatever `strict` says."""

    schema: dict[str, Any] | bool | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    schema: Annotated[dict[str, Any], Meta(description="With `json_object`, as llama.cpp takes it")] | None = None

    def constraints(self) -> list[Constraint]:
        if self.type == "json_object":
            return [JsonSchema("response_format.schema", self.schema or {"type": "object"})]
        if self.type == "text":
            return []
        if not self.json_schema or self.json_schema.schema is None:
            raise Invalid("a `response_format` of the type json_schema needs `json_schema.schema`", "response_format")
        return [JsonSchema("response_format.json_schema.schema", self.json_schema.schema)]


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    json: Annotated[dict[str, Any] | str, Meta(description="A schema, or its text")] | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1, max_length=MAX_TEXTS)] | None = None
    grammar: Annotated[str, Meta(description="In Lark's notation or in GBNF")] | None = None

    def constraints(self) -> list[Constraint]:
        found: list[Constraint] = []
        if self.json is not None:
            found.append(JsonSchema("structured_outputs.json", _schema(self.json)))
        if self.json_object:
            found.append(JsonSchema("structured_outputs.json_object", {"type": "object"}))
        if self.regex is not None:
            found.append(Regex("structured_outputs.regex", self.regex))
        if self.choice is not None:
            found.append(OneOf("structured_outputs.choice", self.choice))
        if self.grammar is not None:
            found.append(Grammar("structured_outputs.grammar", self.grammar))
        return found


def _schema(given: dict[str, Any] | str) -> dict[str, Any]:
    if isinstance(given, dict):
        return given
    text = JsonAllowance(what="structured_outputs.json").admit(given.encode())
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise Invalid(f"structured_outputs.json is not a JSON object: {error}", "structured_outputs") from None


def constraint_of(*given: ResponseFormat | StructuredOutputs | None) -> Constraint | None:
    found = [constraint for field in given if field for constraint in field.constraints()]
    if len(found) > 1:
        raise Invalid(f"an answer can have one constraint, not both {found[0].field} and {found[1].field}")
    return found[0] if found else None
