"""A message, whole or as server-sent events."""

import secrets
from typing import Any

from msgspec import Raw, Struct

from gpud.api.inference.blocks import Block, BlockWriter, named_event
from gpud.api.inference.whole import WholeChoice
from gpud.engine.generation import EndOfChoice, Generation

SIGNATURE = "gpud"
"""Clients send back only the thinking that has one. gpud checks none."""
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageUsage(Struct, kw_only=True):
    """The prompt's tokens are the sum of the first three."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int = 0
    output_tokens: int


class AssistantMessage(Struct, kw_only=True):
    id: str
    type: str = "message"
    role: str = "assistant"
    model: str
    content: list[dict[str, Any]]
    stop_reason: str | None = None
    stop_sequence: str | None = None
    usage: MessageUsage


class MessageEvent(Struct):
    """Its other fields follow from its `type`."""

    type: str


class TokenCount(Struct):
    input_tokens: int


class MessageWriter(BlockWriter):
    """Writes the reply to one request for a message."""

    def __init__(self, model: str, generation: Generation) -> None:
        super().__init__()
        self._id, self._model, self._generation = f"msg_{secrets.token_hex(12)}", model, generation

    def whole(self, choice: WholeChoice) -> AssistantMessage:
        assert choice.ending
        self.gather(choice.events(), choice.ending)
        content = [_content(block, block.text, SIGNATURE) for block in self.blocks]
        stop = _stop(choice.ending)
        return AssistantMessage(id=self._id, model=self._model, content=content, usage=self._usage(), **stop)

    def _usage(self) -> MessageUsage:
        prompt, cached, output = self._generation.counts
        return MessageUsage(input_tokens=prompt - cached, cache_read_input_tokens=cached, output_tokens=output)

    def _begin(self) -> bytes:
        message = AssistantMessage(id=self._id, model=self._model, content=[], usage=self._usage())
        return named_event("message_start", message=message)

    def _open(self, block: Block) -> bytes:
        return self._block_event("start", content_block=_content(block, "", ""))

    def _grow(self, block: Block, piece: str) -> bytes:
        kind, field = _DELTAS[block.kind]
        return self._block_event("delta", delta={"type": kind, field: piece})

    def _close(self, block: Block) -> bytes:
        if block.kind != "reasoning":
            return self._block_event("stop")
        signed = self._block_event("delta", delta={"type": "signature_delta", "signature": SIGNATURE})
        return signed + self._block_event("stop")

    def _end(self, ending: EndOfChoice) -> bytes:
        return named_event("message_delta", delta=_stop(ending), usage=self._usage()) + named_event("message_stop")

    def _pulse(self) -> bytes:
        return named_event("ping")

    def _block_event(self, what: str, **fields: object) -> bytes:
        return named_event(f"content_block_{what}", index=len(self.blocks) - 1, **fields)


def _content(block: Block, text: str, signature: str) -> dict[str, Any]:
    if block.kind == "call":
        arguments = Raw(text if text and not block.cut_short else "{}")  # half an object is no JSON
        return {"type": "tool_use", "id": f"toolu_{block.key}", "name": block.function, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": signature}
    return {"type": "text", "text": text}


def _stop(ending: EndOfChoice) -> dict[str, Any]:
    reason = "stop_sequence" if ending.stop_string else _STOP_REASONS[ending.reason]
    return {"stop_reason": reason, "stop_sequence": ending.stop_string}
