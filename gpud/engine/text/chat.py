"""From a conversation to a prompt that holds all of it. What the template would leave out is reworded, or refused."""

import contextlib
import functools
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from gpud.engine.text.chat_formats import ChatFormat
from gpud.engine.text.history import (
    CallShape,
    Function,
    Message,
    one_call_each,
    rename_calls,
    results_in_order,
    words_into_reasoning,
)
from gpud.engine.text.omissions import MarkedCopy, Omission
from gpud.engine.text.output_parser import OutputSpec
from gpud.engine.text.rewrites import ORIGIN, REWRITES, Fault, Rewrite, Wording
from gpud.engine.text.template import INPUT_BYTES, Template, TemplateFailed
from gpud.errors import Invalid

T = TypeVar("T")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_SWITCHES = ("enable_thinking", "thinking")
_CUT = "CONTINUE_FINAL_MESSAGE_TAG"


@dataclass(frozen=True)
class Conversation:
    """What a caller asks a chat model, in no API's terms."""

    messages: Sequence[Message]
    functions: Sequence[Function] = ()
    must_call: str | bool = False
    """A function's name, or True for any."""
    parallel_calls: bool = True
    effort: str | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    strict: Collection[str] = ()
    """The names of the functions whose arguments must fit their schemas."""
    continues: bool = False
    """The last message is the start of the answer."""
    effort_is_hint: bool = False
    """A model that lacks this `effort` gets its nearest, or none. Otherwise the request is refused."""


class Chat:
    """Makes prompts with one chat template, and knows the markup of the answers that follow them."""

    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        self._template = Template(source)
        self.format = ChatFormat.of(source)
        self._defaults = {**special_tokens, "tools": None, "documents": None, "add_generation_prompt": True}

    def render(
        self, messages: Sequence[Message], variables: Mapping[str, Any], caller: str = "", most_bytes: int = INPUT_BYTES
    ) -> str:
        """Just what transformers would give."""
        return self._template.render({**self._defaults, **variables, "messages": messages}, caller, most_bytes)

    def prompt(self, conversation: Conversation, caller: str = "") -> tuple[str, OutputSpec]:
        """`caller` is an opaque id of the key that asks. Callers do not wait for each other's prompts."""
        if conversation.continues:
            prompt, begun = self._continued(conversation, caller)
        else:
            prompt, opener = self._whole_prompt(conversation, caller), self.format.thinking.opener
            begun = opener if prompt[-256:].rstrip().endswith(opener) else ""
        thinking, must_call = self.format.thinking, conversation.must_call
        forced = ""
        if must_call:
            name = must_call if isinstance(must_call, str) else None
            forced = (thinking.closer if begun else "") + self.format.call_start(name)
        schemas = {function["name"]: function.get("parameters") for function in conversation.functions} or None
        one_call = isinstance(must_call, str) or not conversation.parallel_calls
        return prompt + forced, OutputSpec(self.format, schemas, begun + forced, one_call, self._may_reason(prompt))

    def _may_reason(self, prompt: str) -> bool:
        thinking = self.format.thinking
        if thinking.on_request:
            return thinking.closer in prompt
        is_known = bool(thinking.sign) or thinking.closer in self._template.source
        is_declined = prompt[-256:].rstrip().endswith(thinking.closer) and not thinking.answer_start
        return is_known and not is_declined

    def _continued(self, conversation: Conversation, caller: str) -> tuple[str, str]:
        """The prompt up to the end of the last message's words, and the opener of reasoning that they leave open."""
        *earlier, last = conversation.messages
        if last.get("tool_calls") or conversation.must_call:
            raise Invalid("messages: a message that is continued can neither have a call nor be made to", "messages")
        # As in transformers, the space shows whether the template trims a message.
        marked = [*earlier, last | {"content": f"{last['content']}{_CUT} "}]
        variables = {**conversation.variables, "add_generation_prompt": False}
        whole = self._whole_prompt(replace(conversation, messages=marked, variables=variables), caller)
        prompt, found, rest = whole.rpartition(_CUT)
        if not found:
            raise Invalid("messages: this model's chat template changes the last one, so it cannot be continued")
        thinking = self.format.thinking
        is_reasoning = last["content"].rfind(thinking.opener) > last["content"].rfind(thinking.closer)
        is_trimmed = last["content"] and not rest.startswith(" ")
        return prompt.rstrip() if is_trimmed else prompt, thinking.opener if is_reasoning else ""

    def _whole_prompt(self, conversation: Conversation, caller: str) -> str:
        """The conversation is rewritten only for as long as the template fails on it, or leaves some of it out."""
        variables = self._effort(conversation.effort, conversation.effort_is_hint) | dict(conversation.variables)
        messages = [message | {ORIGIN: place} for place, message in enumerate(conversation.messages)]
        wording: Wording | None = Wording(list(results_in_order(messages)), list(conversation.functions))
        untried = list(REWRITES)
        error: Invalid | None = None
        while wording:
            faults: Sequence[tuple[Fault, int]]
            try:
                prompt = self._render(wording.messages, wording.functions, variables, caller, INPUT_BYTES)
            except TemplateFailed as failure:
                faults = [("refusal" if failure.on_purpose else "crash", 0)]
                error = error or failure  # a later failure is a rewrite's, and would only puzzle the caller
            else:
                omissions = self._omissions(wording, variables, caller)
                if not omissions:
                    return prompt
                faults, error = omissions, _left_out(wording, omissions)
            wording = _rewritten(wording, faults, untried)
        assert error
        raise error

    def _omissions(self, wording: Wording, variables: Mapping[str, Any], caller: str) -> list[Omission]:
        copy = MarkedCopy(wording.messages, wording.functions, wording.spelt_out)
        try:
            prompt = self._render(copy.messages, copy.functions, variables, caller, 2 * INPUT_BYTES)
        except TemplateFailed as failure:
            raise Invalid(
                f"messages: nothing shows that they all reach the prompt. On a marked copy, {failure}"
            ) from None
        return copy.missing_from(prompt)

    def _render(
        self,
        given: Sequence[Message],
        functions: Sequence[Function],
        variables: Mapping[str, Any],
        caller: str,
        most_bytes: int,
    ) -> str:
        messages, row = self._shaped(given), self.format.calls
        if functions and self._template.reads("tools"):
            tools = [{"type": "function", "function": _with_defaults(f, row.function_defaults)} for f in functions]
            variables = {"tools": tools, **variables}
        elif functions and row.instructions:
            listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
            text = f"## Tools\nThese tools are available:\n{listed}\n\n{row.instructions}"
            messages = _with_system_text(messages, text)
        elif functions:
            raise Invalid("`tools` is not supported: this model's chat template does not read them")
        return self.render(messages, variables, caller, most_bytes)

    def _effort(self, effort: str | None, is_hint: bool) -> dict[str, Any]:
        if effort is None:
            return {}
        variables: dict[str, Any] = {name: effort != "none" for name in _SWITCHES if self._template.reads(name)}
        if self._template.reads("reasoning_effort"):
            known = self.format.calls.efforts
            if known and effort not in known and not is_hint:
                raise Invalid(f"`reasoning_effort` must be one of {', '.join(known)} for this model")
            level = _nearest(effort, known or self._accepted_efforts) if is_hint else effort
            if level:
                variables["reasoning_effort"] = level
        asks_for_change = effort != "none" or self.format.thinking.closer in self._template.source
        if asks_for_change and not (variables or is_hint):
            raise Invalid("`reasoning_effort` is not supported: this model's chat template has no such setting")
        return variables

    @functools.cached_property
    def _accepted_efforts(self) -> list[str]:
        """Some templates refuse a level that their model lacks."""
        accepted = []
        for level in EFFORTS:
            with contextlib.suppress(TemplateFailed):
                self.render([{"role": "user", "content": "Hello"}], {"reasoning_effort": level})
                accepted.append(level)
        return accepted

    def _shaped(self, given: Sequence[Message]) -> list[Message]:
        """Copies, with calls, results and reasoning as this template takes them."""
        row = self.format.calls
        messages = [{key: value for key, value in message.items() if key != ORIGIN} for message in given]
        if row.id:
            rename_calls(messages, row.id)
        if row.words_as_reasoning:
            words_into_reasoning(messages)
        shaped: list[Message] = []
        for message in one_call_each(messages) if row.one_per_message else messages:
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
        if self._call_shape:
            return self._call_shape.apply(message)
        marker = self.format.calls.listed_after
        if not marker:
            raise Invalid("messages: `tool_calls` is not supported: this model's chat template leaves them out")
        calls = json.dumps([call["function"] for call in message.pop("tool_calls")], ensure_ascii=False)
        return [message | {"content": message["content"] + marker + calls}]

    @functools.cached_property
    def _call_shape(self) -> CallShape | None:
        """Found by trial, because it differs even between the releases of one model."""
        shapes = [CallShape(as_text, null) for null in (False, True) for as_text in (False, True)]
        trials = {shape: [*shape.apply(_SAMPLE_CALL), _SAMPLE_RESULT] for shape in shapes}
        return self._first_shown(trials, "sample_function")

    @functools.cached_property
    def _result_role(self) -> str | None:
        """Granite 3.0 knows a result only as `tool_response`."""
        call = (self._call_shape or CallShape()).apply(_SAMPLE_CALL)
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
_SAMPLE_RESULT: Message = {"role": "tool", "content": "sample_result", "tool_call_id": "123456789"}


def _nearest(effort: str, levels: Sequence[str]) -> str | None:
    return min(levels, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)), default=None)


def _with_defaults(function: Function, defaults: Mapping[str, str]) -> Function:
    return function | {key: value for key, value in defaults.items() if key not in function}


def _with_system_text(messages: list[Message], text: str) -> list[Message]:
    """At the end of the last system message, because some of these templates show no other."""
    for place in reversed(range(len(messages))):
        if messages[place]["role"] == "system":
            longer = messages[place] | {"content": f"{messages[place]['content']}\n\n{text}"}
            return [*messages[:place], longer, *messages[place + 1 :]]
    return [{"role": "system", "content": text}, *messages]


def _rewritten(wording: Wording, faults: Sequence[tuple[Fault, int]], untried: list[Rewrite]) -> Wording | None:
    """By the first of `untried` that fits a fault and changes something. That one is taken off the list."""
    for rewrite in untried:
        places = {place for fault, place in faults if fault in rewrite.faults}
        rewritten = rewrite.apply(wording, places) if places else wording
        if rewritten != wording:
            untried.remove(rewrite)
            return rewritten
    return None


def _left_out(wording: Wording, omissions: Sequence[Omission]) -> Invalid:
    # These are the least of it: they can be reworded wherever the text around them comes through.
    kind, place = min(omissions, key=lambda omission: omission.kind in ("name", "description", "schema"))
    if kind in ("function", "description", "schema"):
        return Invalid(
            f"tools: this model's chat template leaves out {wording.functions[place]['name']}, or part of it"
        )
    message = wording.messages[place]
    part = {"words": "`content` beside `tool_calls`", "name": "`name`", "call": "`tool_calls`"}.get(kind, "`content`")
    return Invalid(
        f"messages[{message[ORIGIN]}]: this model's chat template leaves out this {message['role']} message's {part}. "
        "Remove it, or move it to another message"
    )
