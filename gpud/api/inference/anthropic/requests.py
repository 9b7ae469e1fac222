"""A request for a message, and what it asks of the engine."""

import dataclasses
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from gpud.api.inference.conversation import MAX_MESSAGES, MAX_TOOLS, Label, Name
from gpud.api.inference.open_fields import read_part, type_of, unsupported
from gpud.api.inference.sampling import SamplingRequest, Stops
from gpud.api.inference.transcript import Transcript, join
from gpud.engine.constraints.kinds import JsonSchema
from gpud.engine.generation import GenerationRequest
from gpud.engine.sampling.sampler import Sampling
from gpud.engine.text.chat import Conversation
from gpud.errors import Invalid

REFUSED = {"thread": "gpud stores nothing, so send the whole conversation in `messages`"}
_BILLING_HEADER = "x-anthropic-billing-header:"
"""Claude Code's first system block is for Anthropic's servers. It varies, so no prefix after it would be cached."""

Blocks = Annotated[list[dict[str, Any]], Meta(max_length=2 * MAX_TOOLS)]


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | Blocks = ""


class ThinkingChoice(Struct):
    """Its `budget_tokens` is ignored."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class ToolUseChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Name | None = None
    disable_parallel_tool_use: bool | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class _Text(Struct):
    text: str


class _Thought(Struct):
    thinking: str


class _ToolUse(Struct):
    id: Label
    name: Name
    input: dict[str, Any] = {}


class _ToolResult(Struct):
    tool_use_id: Label
    content: str | Blocks = ""
    is_error: bool = False


class _ToolReference(Struct):
    tool_name: Name


class _Source(Struct):
    type: Label
    data: str = ""
    content: str | Blocks = ""


class _Document(Struct):
    source: _Source
    title: str = ""
    context: str = ""


class _SearchResult(Struct):
    source: str
    title: str
    content: Blocks


class _ClientTool(Struct):
    name: Name
    input_schema: dict[str, Any]
    description: str | None = None
    strict: bool = False


class _ChangedTool(Struct):
    name: Label = ""
    definition: dict[str, Any] | None = None


class _ToolChange(Struct):
    tool: _ChangedTool


class CountRequest(SamplingRequest, kw_only=True):
    """All that makes the prompt. It ignores `cache_control`, `context_management` and `defer_loading`."""

    messages: Annotated[list[InputMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | Blocks = ""
    tools: Annotated[list[dict[str, Any]], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: ToolUseChoice | None = None
    thinking: ThinkingChoice | None = None
    output_config: OutputConfig | None = None
    output_format: Annotated[OutputFormat, Meta(description="The earlier name of `output_config.format`")] | None = None
    max_tokens: int | None = None
    stop_sequences: Stops = []
    chat_template_kwargs: dict[str, Any] = {}

    def conversation(self) -> Conversation:
        transcript, choice = Transcript("messages"), self.tool_choice or ToolUseChoice()
        for number, tool in enumerate(self.tools):
            _add_tool(transcript, tool, f"tools[{number}]")
        if system := join([text for text in _texts(self.system, "system") if not _is_billing_header(text)]):
            transcript.add_text("system", system)
        for number, message in enumerate(self.messages):
            _add_message(transcript, message, f"messages[{number}].content")
        if choice.type == "none":
            transcript.functions.clear()
        if choice.type == "tool" and not choice.name:
            raise Invalid("a `tool_choice` of the type tool needs a `name`", "tool_choice.name")
        must_call = choice.name if choice.type == "tool" and choice.name else choice.type == "any"
        parallel_calls = not choice.disable_parallel_tool_use
        return _with_prefill(
            transcript.conversation(must_call, parallel_calls, self._effort(), self.chat_template_kwargs)
        )

    def _effort(self) -> str | None:
        """As in Anthropic's API, a model does not think unless it is asked to."""
        effort = self.output_config.effort if self.output_config else None
        if self.thinking is None:
            return effort or "none"
        return "none" if self.thinking.type == "disabled" else effort or "medium"


class MessageRequest(CountRequest, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=1, description="The end of the context also ends the answer")]

    def for_engine(self, defaults: Sampling) -> GenerationRequest:
        formats = {"output_config.format": (self.output_config or OutputConfig()).format}
        formats["output_format"] = self.output_format
        constraints = (JsonSchema(f"{field}.schema", given.schema) for field, given in formats.items() if given)
        return dataclasses.replace(
            self.generation(self.conversation(), defaults, self.stop_sequences),
            max_tokens=self.max_tokens,
            max_tokens_must_fit=False,
            constraint=next(constraints, None),
        )


def _with_prefill(conversation: Conversation) -> Conversation:
    """A last message of the assistant's is the start of the answer."""
    *earlier, last = conversation.messages
    if last["role"] != "assistant":
        return conversation
    if earlier and last == {"role": "assistant", "content": ""}:
        return dataclasses.replace(conversation, messages=earlier)
    return dataclasses.replace(conversation, continues=True)


def _is_billing_header(text: str) -> bool:
    return text.startswith(_BILLING_HEADER) and "\n" not in text


def _add_tool(transcript: Transcript, fields: dict[str, Any], place: str) -> None:
    """A tool of any other type is one that only Anthropic can run, or whose schema only its models know."""
    if type_of(fields, place, "custom") == "custom":
        tool = read_part(fields, _ClientTool, place)
        transcript.add_function(tool.name, tool.description, tool.input_schema, tool.strict)


def _add_message(transcript: Transcript, message: InputMessage, place: str) -> None:
    """Results go before the words that come with them, since they must follow their calls."""
    if isinstance(message.content, str):
        transcript.add_text(message.role, message.content)
        return
    texts = []
    for number, block in enumerate(message.content):
        at = f"{place}[{number}]"
        match message.role, type_of(block, at):
            case "assistant", "thinking":
                transcript.add_reasoning(read_part(block, _Thought, at).thinking)
            case "assistant", "tool_use":
                call = read_part(block, _ToolUse, at)
                transcript.add_call(call.id, call.name, call.input)
            case "assistant", kind if _is_vendors_own(kind):
                pass
            case "user", "tool_result":
                result = read_part(block, _ToolResult, at)
                text = join(_texts(result.content, f"{at}.content"))
                transcript.add_result(result.tool_use_id, f"Error: {text}" if result.is_error else text)
            case "system", "tool_addition":
                if definition := read_part(block, _ToolChange, at).tool.definition:
                    _add_tool(transcript, definition, f"{at}.tool.definition")
            case "system", "tool_removal":
                transcript.functions.pop(read_part(block, _ToolChange, at).tool.name, None)
            case role, "thinking" | "tool_use" | "tool_result" as kind:
                raise Invalid(f"{at}: a message with the role {role} cannot have a block of the type {kind}", at)
            case _:
                texts.append(_text_of(block, at))
    if texts or (not message.content and message.role != "system"):
        transcript.add_text(message.role, join(texts))


def _is_vendors_own(kind: str) -> bool:
    """What Anthropic's servers put into a conversation that began there."""
    return kind in ("redacted_thinking", "server_tool_use", "mcp_tool_use") or kind.endswith("_tool_result")


def _texts(content: str | list[dict[str, Any]], place: str, nested: bool = False) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [_text_of(block, f"{place}[{number}]", nested) for number, block in enumerate(content)]


def _text_of(block: dict[str, Any], place: str, nested: bool = False) -> str:
    """A block that is `nested` in a document or a search result can only be text."""
    match type_of(block, place):
        case "text":
            return read_part(block, _Text, place).text
        case "tool_reference":
            return f"The tool {read_part(block, _ToolReference, place).tool_name} is available."
        case "search_result" if not nested:
            result = read_part(block, _SearchResult, place)
            return join([result.title, result.source, *_texts(result.content, f"{place}.content", nested=True)])
        case "document" if not nested:
            document = read_part(block, _Document, place)
            source = document.source
            if source.type not in ("text", "content"):
                raise unsupported(source.type, f"{place}.source")
            parts = _texts(source.content, f"{place}.source.content", nested=True)
            return join([document.title, document.context, source.data, *parts])
        case kind:
            raise unsupported(kind, place)
