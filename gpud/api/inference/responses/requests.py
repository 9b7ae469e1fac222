"""A request for a response, and what it asks of the engine."""

import base64
import dataclasses
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Raw, Struct

from gpud.api.http.json_bodies import as_field
from gpud.api.inference.conversation import MAX_MESSAGES, MAX_TOOLS, Label, Name, check_nesting
from gpud.api.inference.open_fields import read_part, type_of, unsupported
from gpud.api.inference.responses.tools import SEARCH, Toolbox, ToolIdentity, Tools, function_name
from gpud.api.inference.sampling import SamplingRequest
from gpud.api.inference.transcript import Transcript, join
from gpud.engine.constraints.kinds import JsonSchema
from gpud.engine.generation import GenerationRequest
from gpud.engine.sampling.sampler import Sampling
from gpud.errors import Invalid

_NOTHING_STORED = "gpud stores nothing, so send the whole conversation in `input`"
_NO_LOGPROBS = "ask /v1/chat/completions for log probabilities"
REFUSED = {
    **dict.fromkeys(("previous_response_id", "conversation", "prompt"), _NOTHING_STORED),
    "background": "gpud stores nothing, so wait for the response, or stream it",
    "top_logprobs": _NO_LOGPROBS,
}
_VENDORS_OWN = {
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_list_tools", "mcp_call", "mcp_approval_request", "mcp_approval_response"),
}
"""What OpenAI's servers put into a conversation that began there."""
_SEAL = "gpud:"

Parts = Annotated[list[dict[str, Any]], Meta(max_length=MAX_TOOLS)]


class ReasoningOptions(Struct, omit_defaults=True):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: Label | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextOptions(Struct):
    format: TextFormat | None = None


class ChosenTool(Struct, omit_defaults=True):
    """One tool by its `name`, or with the type `allowed_tools`, a `mode` for some `tools`."""

    type: Label
    name: Name | None = None
    namespace: Name | None = None
    mode: Literal["auto", "required"] | None = None
    tools: Tools = []


class _MessageItem(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Parts


class _TextPart(Struct):
    text: str


class _RefusalPart(Struct):
    refusal: str


class _ReasoningItem(Struct):
    content: Parts = []
    summary: Parts = []
    encrypted_content: str = ""


class _CallItem(Struct):
    call_id: Label
    name: Name
    namespace: Name | None = None
    arguments: str | dict[str, Any] | None = None
    input: str = ""


class _ResultItem(Struct):
    call_id: Label
    output: str | Parts


class _ToolsItem(Struct):
    tools: Tools
    call_id: Label = ""


class ResponseStyle(NamedTuple):
    """What the reply needs of its request."""

    echoed: dict[str, Raw]
    """The fields that a response repeats, as JSON, which takes far less memory than their values."""
    tools: dict[str, ToolIdentity]
    seals_reasoning: bool


class ResponseRequest(SamplingRequest, kw_only=True):
    input: str | Annotated[list[dict[str, Any]], Meta(max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1, description="The end of the context ends it too")] | None = None
    tools: Tools = []
    tool_choice: Literal["none", "auto", "required"] | ChosenTool = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    include: Annotated[list[Label], Meta(max_length=64)] = []
    chat_template_kwargs: dict[str, Any] = {}

    def for_engine(self, defaults: Sampling, metadata: object) -> tuple[GenerationRequest, ResponseStyle]:
        if "message.output_text.logprobs" in self.include:
            raise Invalid(f"`include`: message.output_text.logprobs is not supported; {_NO_LOGPROBS}", "include")
        transcript = Transcript("input")
        toolbox = Toolbox(transcript)
        offered = [tool for number, tool in enumerate(self.tools) if toolbox.add(tool, f"tools[{number}]")]
        if self.instructions:
            transcript.add_text("system", self.instructions)
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        for number, item in enumerate(items):
            _add_item(transcript, toolbox, item, f"input[{number}]")
        must_call = self._choose_tools(transcript)
        effort = self.reasoning.effort if self.reasoning else None
        conversation = transcript.conversation(must_call, self.parallel_tool_calls, effort, self.chat_template_kwargs)
        generation = dataclasses.replace(
            self.generation(conversation, defaults),
            max_tokens=self.max_output_tokens,
            max_tokens_must_fit=False,
            constraint=self._constraint(),
        )
        echoed = self._echoed(generation.sampling, offered, metadata)
        return generation, ResponseStyle(echoed, toolbox.identities, "reasoning.encrypted_content" in self.include)

    def _choose_tools(self, transcript: Transcript) -> str | bool:
        """Takes away the functions that may not be called. Returns the one that must be, or True for any."""
        choice = self.tool_choice
        if choice == "none":
            transcript.functions.clear()
        if isinstance(choice, str):
            return choice == "required"
        if choice.type != "allowed_tools":
            return _chosen_function(choice)
        listed = (read_part(tool, ChosenTool, f"tool_choice.tools[{n}]") for n, tool in enumerate(choice.tools))
        for name in transcript.functions.keys() - set(map(_chosen_function, listed)):
            del transcript.functions[name]
        return choice.mode == "required"

    def _constraint(self) -> JsonSchema | None:
        given = self.text.format if self.text else None
        if given is None or given.type == "text":
            return None
        if given.type == "json_object":
            return JsonSchema("text.format", {"type": "object"})
        if given.schema is None:
            raise Invalid("a `text.format` of the type json_schema needs a `schema`", "text.format.schema")
        return JsonSchema("text.format.schema", given.schema)

    def _echoed(self, sampling: Sampling, tools: list[dict[str, Any]], metadata: object) -> dict[str, Raw]:
        check_nesting("metadata", metadata)
        fields = {
            "model": self.model,
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": metadata or {},
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning": self.reasoning,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "text": {"format": (self.text and self.text.format) or TextFormat("text")},
            "tool_choice": self.tool_choice,
            "tools": tools,
        }
        try:
            return {name: as_field(value) for name, value in fields.items()}
        except RecursionError:
            raise Invalid("the body is nested too deeply") from None


def _chosen_function(choice: ChosenTool) -> str:
    return function_name(choice.name or choice.type, choice.namespace)


def _add_item(transcript: Transcript, toolbox: Toolbox, item: dict[str, Any], place: str) -> None:
    match type_of(item, place, "message"):
        case "message":
            message = read_part(item, _MessageItem, place)
            role = "system" if message.role == "developer" else message.role
            transcript.add_text(role, _text_of(message.content, f"{place}.content"))
        case "reasoning":
            reasoning = read_part(item, _ReasoningItem, place)
            text = _text_of(reasoning.content, f"{place}.content") or _unsealed(reasoning.encrypted_content, place)
            if text := text or _text_of(reasoning.summary, f"{place}.summary"):
                transcript.add_reasoning(text)
        case "function_call" | "custom_tool_call" as kind:
            call = read_part(item, _CallItem, place)
            arguments = call.arguments if kind == "function_call" else {"input": call.input}
            transcript.add_call(call.call_id, function_name(call.name, call.namespace), arguments)
        case "function_call_output" | "custom_tool_call_output":
            result = read_part(item, _ResultItem, place)
            transcript.add_result(result.call_id, _text_of(result.output, f"{place}.output"))
        case "tool_search_call":
            if item.get("call_id"):  # one that OpenAI ran has none
                call = read_part(item | {"name": SEARCH}, _CallItem, place)
                transcript.add_call(call.call_id, SEARCH, call.arguments)
        case "tool_search_output" | "additional_tools":
            found = read_part(item, _ToolsItem, place)
            names = toolbox.add_all(found.tools, f"{place}.tools")
            if found.call_id:
                transcript.add_result(found.call_id, f"These tools were found: {', '.join(names) or 'none'}")
        case "item_reference" | "compaction" as kind:
            raise unsupported(kind, place, _NOTHING_STORED)
        case kind if kind not in _VENDORS_OWN:
            raise unsupported(kind, place, "send messages, reasoning, and calls of your own tools with their outputs")


def _text_of(content: str | list[dict[str, Any]], place: str) -> str:
    if isinstance(content, str):
        return content
    return join([_text_of_part(part, f"{place}[{number}]") for number, part in enumerate(content)])


def _text_of_part(part: dict[str, Any], place: str) -> str:
    kind = type_of(part, place)
    if kind == "refusal":
        return read_part(part, _RefusalPart, place).refusal
    if kind not in ("input_text", "output_text", "reasoning_text", "summary_text", "text"):
        raise unsupported(kind, place)
    return read_part(part, _TextPart, place).text


def sealed(reasoning: str) -> str:
    """For `encrypted_content`, which is all that some clients send back. It hides nothing, since `content` shows it."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def _unsealed(content: str, place: str) -> str:
    """OpenAI's own cannot be read."""
    try:
        return base64.b64decode(content.removeprefix(_SEAL)).decode() if content.startswith(_SEAL) else ""
    except ValueError:
        raise Invalid(f"{place}: `encrypted_content` has been changed", f"{place}.encrypted_content") from None
