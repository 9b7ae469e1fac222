"""The messages and tools of a chat request, and what a chat template is given for them."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from gpud.api.http.json_bodies import JsonAllowance
from gpud.engine.text.chat_formats import NAME
from gpud.errors import Invalid

MAX_MESSAGES = 16384
MAX_TOOLS = 1024
"""Also the most calls, and the most parts, in one message."""
MAX_DEPTH = 64
MAX_VALUES = 2**18
"""In the tools, in the template's variables, and in one call's arguments."""

Name = Annotated[str, Meta(pattern=f"^{NAME}$", max_length=256, description="a name of letters, digits and _ . : / -")]
Label = Annotated[str, Meta(max_length=1024)]


class Function(Struct):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct):
    function: Function
    type: Literal["function"] | None = None

    def for_template(self) -> dict[str, Any]:
        function = self.function
        if function.strict:
            raise Invalid(f"tools: `strict` is not supported; nothing holds {function.name}'s arguments to its schema")
        fields = {"name": function.name, "description": function.description, "parameters": function.parameters}
        return {key: value for key, value in fields.items() if value is not None}


class FunctionName(Struct):
    name: Name


class NamedTool(Struct):
    function: FunctionName
    type: Literal["function"] | None = None


class EarlierFunction(Struct):
    name: Name
    arguments: str | dict[str, Any] | None = None


class EarlierCall(Struct):
    function: EarlierFunction
    id: Label | None = None
    type: Literal["function"] | None = None

    def for_template(self, allowance: JsonAllowance) -> dict[str, Any]:
        name, arguments = self.function.name, self.function.arguments or {}
        field = f"messages: the `arguments` of a call to {name}"
        if isinstance(arguments, str):
            text = allowance.admit(arguments.strip().encode())
            try:
                arguments = msgspec.json.decode(text or b"{}", type=dict[str, Any] | None) or {}
            except (msgspec.DecodeError, RecursionError):
                # Clients send a malformed call back with the complaint about it. Templates take only an object.
                arguments = {"malformed_arguments": arguments}
        check_nesting(field, arguments)
        return {"id": self.id or "", "type": "function", "function": {"name": name, "arguments": arguments}}


class Part(Struct):
    type: Label
    text: str | None = None


class ChatMessage(Struct, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[Part], Meta(max_length=MAX_TOOLS)] | None | UnsetType = UNSET
    refusal: str | None = None
    name: Label | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_call_id: Label | None = None
    tool_calls: Annotated[list[EarlierCall], Meta(max_length=MAX_TOOLS)] | None = None
    function_call: Any = None
    audio: Any = None

    def for_template(self, allowance: JsonAllowance) -> dict[str, Any]:
        content, reasoning = self.content or self.refusal, self.reasoning_content or self.reasoning
        for field in ("function_call", "audio"):
            if getattr(self, field):
                raise Invalid(f"messages: {field} is not supported")
        if self.tool_calls and self.role != "assistant":
            raise Invalid(f"messages: a message with the role {self.role} cannot have `tool_calls`")
        if isinstance(content, list):
            if other := next((part for part in content if part.type != "text" or part.text is None), None):
                raise Invalid(f"messages: a content part of type {other.type!r} is not supported, only one with text")
            content = "\n".join(part.text or "" for part in content)
        # An assistant's answer may have been empty, which clients send back as null.
        lacks_content = self.content is UNSET or (self.content is None and self.role != "assistant")
        if lacks_content and not (content or self.tool_calls or reasoning or self.tool_call_id):
            raise Invalid(f"messages: a message with the role {self.role} needs `content`")
        extras = {
            "name": self.name,
            "reasoning_content": reasoning,
            "tool_call_id": self.tool_call_id,
            "tool_calls": [call.for_template(allowance) for call in self.tool_calls or ()],
        }
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": content or ""} | {key: value for key, value in extras.items() if value}


def check_nesting(field: str, value: object) -> None:
    level, room = [value], MAX_VALUES
    for _ in range(MAX_DEPTH + 1):
        groups = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if not groups:
            return
        if (room := room - sum(map(len, groups))) < 0:
            raise Invalid(f"{field} may have at most {MAX_VALUES} values")
        level = [item for group in groups for item in group]
    raise Invalid(f"{field} may be nested at most {MAX_DEPTH} deep")
