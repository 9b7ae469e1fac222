"""The kinds of tool that a client runs itself. A model knows only functions, so each is offered as one."""

from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from gpud.api.inference.conversation import MAX_TOOLS, Name
from gpud.api.inference.open_fields import read_part, type_of
from gpud.api.inference.transcript import Transcript
from gpud.errors import Invalid

SEARCH = "tool_search"
"""The function with which a model asks the client for more tools."""
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}

Tools = Annotated[list[dict[str, Any]], Meta(max_length=MAX_TOOLS)]


class ToolIdentity(NamedTuple):
    """A tool as its client knows it."""

    type: Literal["function", "custom", "tool_search"]
    name: str
    namespace: str | None = None


class _FunctionTool(Struct):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class _InputFormat(Struct):
    syntax: str = ""
    definition: str = ""


class _CustomTool(Struct):
    name: Name
    description: str = ""
    format: _InputFormat | None = None


class _Namespace(Struct):
    name: Name
    tools: Tools


class _SearchTool(Struct):
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Toolbox:
    """Adds tools to a transcript as functions, and remembers what each of those stands for."""

    def __init__(self, transcript: Transcript) -> None:
        self.identities: dict[str, ToolIdentity] = {}
        """By the function's name."""
        self._transcript = transcript

    def add_all(self, tools: list[dict[str, Any]], place: str, namespace: str | None = None) -> list[str]:
        """Returns the functions' names."""
        return [name for n, tool in enumerate(tools) for name in self.add(tool, f"{place}[{n}]", namespace)]

    def add(self, fields: dict[str, Any], place: str, namespace: str | None = None) -> list[str]:
        """Any other type is a tool that only OpenAI can run, or whose schema only its models know. It is left out."""
        match type_of(fields, place):
            case "function":
                tool = read_part(fields, _FunctionTool, place)
                identity = ToolIdentity("function", tool.name, namespace)
                return self._offer(identity, tool.description, tool.parameters, tool.strict)
            case "custom":
                custom = read_part(fields, _CustomTool, place)
                return self._offer(ToolIdentity("custom", custom.name, namespace), _described(custom), _FREE_TEXT)
            case "tool_search" if fields.get("execution") == "client":
                search = read_part(fields, _SearchTool, place)
                return self._offer(ToolIdentity("tool_search", SEARCH), search.description, search.parameters)
            case "namespace" if not namespace:
                group = read_part(fields, _Namespace, place)
                return self.add_all(group.tools, f"{place}.tools", group.name)
        return []

    def _offer(
        self, tool: ToolIdentity, description: str | None, parameters: dict[str, Any] | None, strict: bool = False
    ) -> list[str]:
        name = function_name(tool.name, tool.namespace)
        if self.identities.setdefault(name, tool) != tool:
            raise Invalid(f"tools: the model would know two of them as {name}; rename one", "tools")
        self._transcript.add_function(name, description, parameters, strict)
        return [name]


def function_name(name: str, namespace: str | None) -> str:
    joined = f"{namespace.removesuffix('__')}__{name}" if namespace else name
    if len(joined) > 256:
        raise Invalid(f"tools: {joined} is longer than 256 characters", "tools")
    return joined


def _described(tool: _CustomTool) -> str:
    lines = [tool.description, "The whole text goes into the argument `input`."]
    if tool.format and tool.format.definition:
        lines += [f"It must follow this {tool.format.syntax} grammar:", tool.format.definition]
    return "\n".join(lines).lstrip()


def free_text(arguments: str) -> str:
    """Of a call to a custom tool. Arguments of another shape are passed on whole, for the tool to complain of."""
    try:
        (text,) = msgspec.json.decode(arguments, type=dict[str, str]).values()
    except (ValueError, RecursionError):
        return arguments
    return text
