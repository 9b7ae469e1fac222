"""A response, whole or as server-sent events."""

import itertools
import re
import secrets
import time
from typing import Any

from msgspec import Raw, Struct

from gpud.api.inference.blocks import Block, BlockWriter, named_event, read_seen
from gpud.api.inference.openai.errors import openai_error
from gpud.api.inference.responses.requests import ResponseStyle, sealed
from gpud.api.inference.responses.tools import ToolIdentity, free_text
from gpud.api.inference.whole import WholeChoice
from gpud.engine.generation import EndOfChoice, Generation
from gpud.errors import GpudError

_SEQUENCE_NUMBER = re.compile(rb'"sequence_number": ?(\d{1,18})')
_ITEM_PREFIXES = {"reasoning": "rs", "text": "msg", "function": "fc", "custom": "ctc", "tool_search": "tsc"}
_TEXT_EVENTS = {"reasoning": "reasoning_text", "text": "output_text"}


class ResponseUsage(Struct, kw_only=True):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class ModelResponse(Struct, kw_only=True):
    """The fields from `model` to `tools` repeat the request. `tools` lacks those that were left out."""

    id: str
    object: str = "response"
    created_at: int
    status: str = "in_progress"
    error: dict[str, str] | None = None
    incomplete_details: dict[str, str] | None = None
    output: list[dict[str, Any]] = []
    previous_response_id: None = None
    store: bool = False
    model: Raw
    instructions: Raw
    max_output_tokens: Raw
    metadata: Raw
    parallel_tool_calls: Raw
    reasoning: Raw
    temperature: Raw
    top_p: Raw
    text: Raw
    tool_choice: Raw
    tools: Raw
    usage: ResponseUsage | None = None


class ResponseEvent(Struct):
    """Its other fields follow from its `type`."""

    type: str
    sequence_number: int


class ResponseWriter(BlockWriter):
    """Writes the reply to one request for a response."""

    def __init__(self, style: ResponseStyle, generation: Generation) -> None:
        super().__init__()
        self._style, self._generation, self._numbers = style, generation, itertools.count()
        echoed: dict[str, Any] = style.echoed
        self._response = ModelResponse(id=f"resp_{secrets.token_hex(12)}", created_at=int(time.time()), **echoed)

    def whole(self, choice: WholeChoice) -> ModelResponse:
        assert choice.ending
        self.gather(choice.events(), choice.ending)
        return self._finished(choice.ending)

    def _finished(self, ending: EndOfChoice) -> ModelResponse:
        response, (prompt, cached, output) = self._response, self._generation.counts
        response.status, response.output = "completed", [self._item(block) for block in self.blocks]
        if ending.reason == "length":
            response.status, response.incomplete_details = "incomplete", {"reason": "max_output_tokens"}
        response.usage = ResponseUsage(
            input_tokens=prompt,
            input_tokens_details={"cached_tokens": cached, "cache_write_tokens": 0},
            output_tokens=output,
            output_tokens_details={"reasoning_tokens": self._generation.reasoning_tokens},
            total_tokens=prompt + output,
        )
        return response

    def _begin(self) -> bytes:
        return self._event("created", response=self._response) + self._event("in_progress", response=self._response)

    def _open(self, block: Block) -> bytes:
        added = self._item_event("added", self._item(block, is_whole=False))
        if block.kind == "call":
            return added
        return added + self._part_event("content_part.added", block, part=_part(block))

    def _grow(self, block: Block, piece: str) -> bytes:
        if block.kind != "call":
            return self._part_event(f"{_TEXT_EVENTS[block.kind]}.delta", block, delta=piece, **_logprobs(block))
        if self._tool(block).type == "function":
            return self._block_event("function_call_arguments.delta", block, delta=piece)
        return b""  # the others' arguments are translated, once they are whole

    def _close(self, block: Block) -> bytes:
        item, events = self._item(block), []
        if block.kind != "call":
            done = f"{_TEXT_EVENTS[block.kind]}.done"
            events.append(self._part_event(done, block, text=block.text, **_logprobs(block)))
            events.append(self._part_event("content_part.done", block, part=_part(block)))
        elif item["type"] == "function_call":
            fields = {"name": item["name"], "arguments": block.text}
            events.append(self._block_event("function_call_arguments.done", block, **fields))
        elif item["type"] == "custom_tool_call":
            events.append(self._block_event("custom_tool_call_input.delta", block, delta=item["input"]))
            events.append(self._block_event("custom_tool_call_input.done", block, input=item["input"]))
        return b"".join([*events, self._item_event("done", item)])

    def _end(self, ending: EndOfChoice) -> bytes:
        response = self._finished(ending)
        return self._event(response.status, response=response)

    def _pulse(self) -> bytes:
        return b": still writing\n\n"

    def _tool(self, block: Block) -> ToolIdentity:
        """A model may call a function that it was not given."""
        return self._style.tools.get(block.function) or ToolIdentity("function", block.function)

    def _item_id(self, block: Block) -> str:
        return f"{_ITEM_PREFIXES[self._tool(block).type if block.kind == 'call' else block.kind]}_{block.key}"

    def _item(self, block: Block, is_whole: bool = True) -> dict[str, Any]:
        status = "incomplete" if block.cut_short else "completed"
        item: dict[str, Any] = {"id": self._item_id(block), "status": status if is_whole else "in_progress"}
        if block.kind == "call":
            return item | _call(self._tool(block), block)
        item["content"] = [_part(block)] if is_whole else []
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant"}
        if is_whole and self._style.seals_reasoning:
            item["encrypted_content"] = sealed(block.text)
        return item | {"type": "reasoning", "summary": []}

    def _event(self, kind: str, **fields: object) -> bytes:
        return named_event(f"response.{kind}", **fields, sequence_number=next(self._numbers))

    def _item_event(self, what: str, item: dict[str, Any]) -> bytes:
        return self._event(f"output_item.{what}", output_index=len(self.blocks) - 1, item=item)

    def _block_event(self, kind: str, block: Block, **fields: object) -> bytes:
        return self._event(kind, item_id=self._item_id(block), output_index=len(self.blocks) - 1, **fields)

    def _part_event(self, kind: str, block: Block, **fields: object) -> bytes:
        return self._block_event(kind, block, content_index=0, **fields)


def _part(block: Block) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _logprobs(block: Block) -> dict[str, list[object]]:
    return {"logprobs": []} if block.kind == "text" else {}


def _call(tool: ToolIdentity, block: Block) -> dict[str, Any]:
    call = {"call_id": f"call_{block.key}"}
    if tool.type == "tool_search":
        arguments = "{}" if block.cut_short else block.text.replace("\n", " ").replace("\r", " ") or "{}"  # on one line
        return call | {"type": "tool_search_call", "execution": "client", "arguments": Raw(arguments)}
    call |= {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
    if tool.type == "custom":
        return call | {"type": "custom_tool_call", "input": free_text(block.text)}
    return call | {"type": "function_call", "arguments": block.text}


class _Created(Struct):
    response: dict[str, Raw] = {}


def failure_events(error: GpudError, first: bytes, last: bytes) -> bytes:
    """Libraries raise on the first of these, and Codex reads the second."""
    problem = openai_error(error)["error"]
    numbers = _SEQUENCE_NUMBER.findall(last)
    number = int(numbers[-1]) + 1 if numbers else 0
    details = {"code": problem.get("code", "server_error"), "message": problem["message"]}
    response = read_seen(first, _Created).response | {"status": "failed", "error": details}
    said = named_event("error", **details, param=error.param, error=problem, sequence_number=number)
    return said + named_event("response.failed", response=response, sequence_number=number + 1)
