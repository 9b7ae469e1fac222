"""From a conversation to a prompt, in the shapes that the checkpoint's template takes. What it omits is refused."""

import functools
import itertools
import json
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from gpud.engine.text.chat_formats import Format
from gpud.engine.text.output_parser import OutputSpec
from gpud.engine.text.template import Template
from gpud.errors import Invalid

Message = dict[str, Any]
"""As transformers has it: `content` is text, a call's `arguments` are a dict, and there may be `reasoning_content`."""

T = TypeVar("T")
_SWITCHES = ("enable_thinking", "thinking")


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    functions: Sequence[dict[str, Any]] = ()
    must_call: str | bool = False
    """A function's name, or True for any."""
    parallel_calls: bool = True
    effort: str | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)


class _Shape(NamedTuple):
    """How a template takes an earlier call."""

    arguments_as_text: bool
    null_content: bool


class Chat:
    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        self._template = Template(source)
        self._format = Format.of(source)
        self._defaults = {**special_tokens, "tools": None, "documents": None, "add_generation_prompt": True}

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        return self._template.render({**self._defaults, **variables, "messages": messages})

    def prompt(self, conversation: Conversation) -> tuple[str, OutputSpec]:
        messages, functions = self._history(conversation.messages), conversation.functions
        row, variables = self._format.calls, self._effort(conversation.effort)
        tools = [{"type": "function", "function": _with_defaults(f, row.function_defaults)} for f in functions]
        if tools and self._template.reads("tools"):
            variables["tools"] = tools
        elif tools and row.instructions:
            listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
            text = f"## Tools\nThese tools are available:\n{listed}\n\n{row.instructions}"
            messages.append({"role": "system", "content": text})
            messages.sort(key=lambda message: message["role"] != "system")  # as these templates do
        elif tools:
            raise Invalid("`tools` is not supported: this model's chat template does not read them")
        prompt = self.render(messages, variables | dict(conversation.variables))

        thinking, forced = self._format.thinking, ""
        begun = thinking.opener if prompt[-256:].rstrip().endswith(thinking.opener) else ""
        if name := conversation.must_call:
            forced = (thinking.closer if begun else "") + self._format.call_start(None if name is True else name)
        schemas = {function["name"]: function.get("parameters") for function in functions} or None
        one_call = isinstance(conversation.must_call, str) or not conversation.parallel_calls
        return prompt + forced, OutputSpec(self._format, schemas, begun + forced, one_call)

    def _effort(self, effort: str | None) -> dict[str, Any]:
        if effort is None:
            return {}
        variables: dict[str, Any] = {name: effort != "none" for name in _SWITCHES if self._template.reads(name)}
        if self._template.reads("reasoning_effort"):
            if (known := self._format.calls.efforts) and effort not in known:
                raise Invalid(f"`reasoning_effort` must be one of {', '.join(known)} for this model")
            variables["reasoning_effort"] = effort
        if not variables and (effort != "none" or self._format.thinking.closer in self._template.source):
            raise Invalid("`reasoning_effort` is not supported: this model's chat template has no such setting")
        return variables

    def _history(self, given: Sequence[Message]) -> list[Message]:
        row = self._format.calls
        messages = [dict(message) for message in _results_in_order(given)]
        if row.id:
            _rename_calls(messages, row.id)
        shaped: list[Message] = []
        for message in _in_turns(messages) if row.one_per_message else messages:
            # A template that has one place for the words before a call refuses both.
            reasoning = message.pop("reasoning_content", None)
            if reasoning and not (row.one_per_message and message["content"]):
                message[row.reasoning_key] = reasoning
            if message["role"] == "tool":
                if not self._result_role:
                    raise Invalid("messages: the role tool is not supported: this model's chat template leaves it out")
                message["role"] = self._result_role
            shaped += self._with_calls(message) if "tool_calls" in message else [message]
        return shaped

    def _with_calls(self, message: Message) -> list[Message]:
        if shape := self._shape:
            return _shaped(message, shape)
        if not (marker := self._format.calls.listed_after):
            raise Invalid("messages: `tool_calls` is not supported: this model's chat template leaves them out")
        calls = json.dumps([call["function"] for call in message.pop("tool_calls")], ensure_ascii=False)
        return [message | {"content": message["content"] + marker + calls}]

    @functools.cached_property
    def _shape(self) -> _Shape | None:
        """Found by trial, because it differs even between the releases of one model."""
        shapes = itertools.starmap(_Shape, [(False, False), (True, False), (False, True), (True, True)])
        return self._first_shown({shape: _shaped(_SAMPLE_CALL, shape) for shape in shapes}, "sample_function")

    @functools.cached_property
    def _result_role(self) -> str | None:
        """Granite 3.0 knows a result only as `tool_response`."""
        call = _shaped(_SAMPLE_CALL, self._shape or _Shape(False, False))
        trials = {role: [*call, _SAMPLE_RESULT | {"role": role}] for role in ("tool", "tool_response")}
        return self._first_shown(trials, _SAMPLE_RESULT["content"])

    def _first_shown(self, trials: Mapping[T, list[Message]], word: str) -> T | None:
        """If the template fails on every trial, the first is as good as any: the user then sees that failure."""
        failed = []
        for key, messages in trials.items():
            try:
                if word in self.render([{"role": "user", "content": "Hello"}, *messages], {}):
                    return key
            except Invalid:
                failed.append(key)
        return failed[0] if len(failed) == len(trials) else None


_SAMPLE_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {"id": "123456789", "type": "function", "function": {"name": "sample_function", "arguments": {"key": 1}}}
    ],
}
_SAMPLE_RESULT: Message = {"content": "sample_result", "tool_call_id": "123456789"}


def _with_defaults(function: dict[str, Any], defaults: Mapping[str, str]) -> dict[str, Any]:
    return function | {key: value for key, value in defaults.items() if key not in function}


def _shaped(message: Message, shape: _Shape) -> list[Message]:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    if shape.arguments_as_text:
        message = message | {"tool_calls": list(map(as_text, message["tool_calls"]))}
    if not shape.null_content:
        return [message]
    words = [{"role": "assistant", "content": message["content"]}] if message["content"] else []
    return [*words, message | {"content": None}]


def _results_in_order(messages: Sequence[Message]) -> Iterator[Message]:
    """Most templates write no ids, so that only its place says which call a result answers."""
    places: dict[str | None, int] = {}
    for are_results, group in itertools.groupby(messages, key=lambda message: message["role"] == "tool"):
        run = list(group)
        if are_results:
            run.sort(key=lambda result: places.get(result.get("tool_call_id"), len(places)))
        places = {call["id"]: place for place, call in enumerate(run[-1].get("tool_calls", ()))}
        yield from run


def _rename_calls(messages: list[Message], form: str) -> None:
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


def _in_turns(messages: list[Message]) -> Iterator[Message]:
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
        waiting += ({"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:])
    yield from waiting
