"""Finds what a chat template leaves out of a conversation.

Searching the prompt for each text would not do: templates trim and escape, and "yes" may be there by chance. So a copy
of the conversation is rendered too, with a numbered word in each part, and one pass finds the words that came through.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

from gpud.engine.text.history import Function, Message

Kind = Literal["system", "content", "words", "name", "call", "function", "description", "schema"]
"""`words` are the content of a message with calls. The last three are parts of a function."""

_WORD = re.compile(r"qzx(\d{1,9})xzq")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMA_CHOICES = ("anyOf", "oneOf", "allOf")
_SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "not", "if", "then", "else")
_CONSTRAINTS = (
    *("const", "format", "pattern", "minLength", "maxLength", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
)


class Omission(NamedTuple):
    kind: Kind
    place: int
    """In the messages, or in the functions."""


class MarkedCopy:
    """A conversation with a word of its own in each part that must reach the prompt. Reasoning has none."""

    def __init__(self, messages: Sequence[Message], functions: Sequence[Function], spelt_out: Collection[int]) -> None:
        """The functions at the places `spelt_out` have their schemas in their descriptions."""
        self._parts: list[Omission] = []
        self.messages = [self._message(message, place) for place, message in enumerate(messages)]
        self.functions = [self._function(given, place, place in spelt_out) for place, given in enumerate(functions)]

    def missing_from(self, prompt: str) -> list[Omission]:
        found = {int(match[1]) for match in _WORD.finditer(prompt)}
        return list(dict.fromkeys(part for number, part in enumerate(self._parts) if number not in found))

    def _word(self, kind: Kind, place: int) -> str:
        self._parts.append(Omission(kind, place))
        return f"qzx{len(self._parts) - 1}xzq"

    def _message(self, message: Message, place: int) -> Message:
        marked, role, content = dict(message), message["role"], message["content"]
        if content.strip() and role == "assistant":
            # Either end will do, because a template may cut off the reasoning that a client left in the content.
            word = self._word("words" if message.get("tool_calls") else "content", place)
            marked["content"] = word + content + word
        elif content.strip():
            kind: Kind = "system" if role == "system" else "content"
            marked["content"] = self._word(kind, place) + content + self._word(kind, place)
        if message.get("name") and role != "tool":  # a result's name only repeats its call's
            marked["name"] = message["name"] + self._word("name", place)
        if message.get("tool_calls"):
            marked["tool_calls"] = [self._call(call, place) for call in message["tool_calls"]]
        return marked

    def _call(self, call: dict[str, Any], place: int) -> dict[str, Any]:
        name, arguments = call["function"]["name"], dict(call["function"]["arguments"])
        for key in list(arguments)[-1:]:  # the last stands for all, of which there may be very many
            arguments[key] = self._word("call", place)
        return call | {"function": {"name": name + self._word("call", place), "arguments": arguments}}

    def _function(self, function: Function, place: int, is_spelt_out: bool) -> Function:
        marked = function | {"name": function["name"] + self._word("function", place)}
        if function.get("description"):
            marked["description"] += self._word("description", place)
        if function.get("parameters") and not is_spelt_out:
            parameters = function["parameters"]
            # Generators of schemas repeat the function's description at the top.
            repeated = {key: value for key, value in parameters.items() if key == "description"}
            others = {key: value for key, value in parameters.items() if key not in repeated}
            marked["parameters"] = self._schema(others, place) | repeated
        return marked

    def _schema(self, schema: Any, place: int) -> Any:
        if isinstance(schema, list):
            return [self._schema(part, place) for part in schema]
        if not isinstance(schema, dict):
            return schema
        return {key: self._keyword(key, value, place) for key, value in schema.items()}

    def _keyword(self, key: str, value: Any, place: int) -> Any:
        if key in _CONSTRAINTS:
            return self._word("schema", place)
        if not value:
            return value
        if key == "description" and isinstance(value, str):
            return value + self._word("schema", place)
        if key == "enum" and isinstance(value, list):
            return [*value, self._word("schema", place)]
        if key in _SCHEMA_CHOICES and isinstance(value, list):
            return [*self._schema(value, place), {"type": "string", "enum": [self._word("schema", place)]}]
        if key in _SCHEMA_MAPS and isinstance(value, dict):
            parts = {name: self._schema(part, place) for name, part in value.items()}
            return parts | {self._word("schema", place): {"type": "string", "description": ""}}
        return self._schema(value, place) if key in _SUBSCHEMAS else value
