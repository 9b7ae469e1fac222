"""Earlier calls and their results, in the shapes that different templates take."""

import itertools
import json
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

Message = dict[str, Any]
"""As transformers has it: `content` is text, a call's `arguments` are a dict, and there may be `reasoning_content`."""
Function = dict[str, Any]
"""A tool's `name`, and perhaps its `description` and `parameters`."""


class CallShape(NamedTuple):
    """How a template takes an earlier call."""

    arguments_as_text: bool = False
    null_content: bool = False

    def apply(self, message: Message) -> list[Message]:
        if self.arguments_as_text:
            message = message | {"tool_calls": [_with_text_arguments(call) for call in message["tool_calls"]]}
        if not self.null_content:
            return [message]
        words = [{"role": "assistant", "content": message["content"]}] if message["content"] else []
        return [*words, message | {"content": None}]


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def results_in_order(messages: Sequence[Message]) -> Iterator[Message]:
    """Most templates write no ids, so that only its place says which call a result answers."""
    places: dict[str | None, int] = {}
    for are_results, group in itertools.groupby(messages, key=lambda message: message["role"] == "tool"):
        run = list(group)
        if are_results:
            run.sort(key=lambda result: places.get(result.get("tool_call_id"), len(places)))
        places = {call["id"]: place for place, call in enumerate(run[-1].get("tool_calls", ()))}
        yield from run


def rename_calls(messages: list[Message], form: str) -> None:
    """They are numbered through the conversation."""
    ids, numbers = {}, itertools.count()
    for message in messages:
        if calls := message.get("tool_calls"):
            message["tool_calls"] = []
            for call in calls:
                ids[call["id"]] = form.format(name=call["function"]["name"], number=next(numbers))
                message["tool_calls"].append(call | {"id": ids[call["id"]]})
        if message.get("tool_call_id") in ids:
            message["tool_call_id"] = ids[message["tool_call_id"]]


def words_into_reasoning(messages: list[Message]) -> None:
    """Those beside the calls since the user last spoke."""
    for message in itertools.takewhile(lambda message: message["role"] != "user", reversed(messages)):
        if message.get("tool_calls") and message["content"]:
            thoughts = filter(None, (message.get("reasoning_content"), message["content"]))
            message.update(reasoning_content="\n\n".join(thoughts), content="")


def one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Each call in a message of its own, just before its result."""
    waiting: deque[Message] = deque()
    for message in messages:
        while waiting:
            call = waiting.popleft()
            yield call
            if message["role"] == "tool" and message.get("tool_call_id", "") == call["tool_calls"][0]["id"]:
                break
        if not (calls := message.get("tool_calls")):
            yield message
            continue
        waiting.append(message | {"tool_calls": calls[:1]})
        wordless = {key: value for key, value in message.items() if key not in ("name", "reasoning_content")}
        waiting += (wordless | {"content": "", "tool_calls": [call]} for call in calls[1:])
    yield from waiting
