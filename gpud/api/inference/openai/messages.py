"""The messages and tools of a chat request, and what a chat template is given for them."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from gpud.api.http.json_bodies import JsonAllowance
from gpud.api.inference.conversation import MAX_TOOLS, Label, Name, earlier_call
from gpud.errors import Invalid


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
        return earlier_call(self.id, self.function.name, self.function.arguments, allowance)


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
