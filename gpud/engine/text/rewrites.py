"""Other ways to say the same conversation, for a template that leaves out a part of it or fails on it."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from gpud.engine.text.history import Function, Message, one_call_each
from gpud.engine.text.omissions import Kind

Fault = Kind | Literal["refusal", "crash"]
"""What a template leaves out; or that it refuses on purpose; or that it fails."""
ORIGIN = "origin"
"""The key of a message's place in the request, by which an error names it. No template sees it."""


@dataclass(frozen=True)
class Wording:
    """The messages and functions of a conversation, as a template is to get them."""

    messages: list[Message]
    functions: list[Function]
    spelt_out: frozenset[int] = frozenset()
    """The places of the functions whose schemas have been added to their descriptions."""


def merge_system_messages(wording: Wording, _: Collection[int]) -> Wording:
    system, others = _system_and_others(wording.messages)
    return replace(wording, messages=[_joined(system), *others]) if system else wording


def move_system_to_user(wording: Wording, _: Collection[int]) -> Wording:
    system, others = _system_and_others(wording.messages)
    for place, message in enumerate(others):
        if message["role"] == "user":
            others[place] = _joined([*system, message]) | {"role": "user"}
            return replace(wording, messages=others)
    return wording


def move_names_to_content(wording: Wording, places: Collection[int]) -> Wording:
    messages = [_signed(message) if place in places else message for place, message in enumerate(wording.messages)]
    return replace(wording, messages=messages)


def separate_words_from_calls(wording: Wording, places: Collection[int]) -> Wording:
    messages = []
    for place, message in enumerate(wording.messages):
        if place in places:
            messages.append({key: value for key, value in message.items() if key != "tool_calls"})
            message = {"role": "assistant", "content": "", "tool_calls": message["tool_calls"], ORIGIN: message[ORIGIN]}
        messages.append(message)
    return replace(wording, messages=messages)


def separate_calls(wording: Wording, _: Collection[int]) -> Wording:
    return replace(wording, messages=list(one_call_each(wording.messages)))


def join_neighbours(wording: Wording, _: Collection[int]) -> Wording:
    runs: list[list[Message]] = []
    for message in wording.messages:
        before = runs[-1][-1] if runs else {}
        if before.get("role") == message["role"] != "tool" and not before.get("tool_calls"):
            runs[-1].append(message)
        else:
            runs.append([message])
    return replace(wording, messages=[_joined(run) for run in runs])


def spell_out_schemas(wording: Wording, places: Collection[int]) -> Wording:
    functions, new = list(wording.functions), set(places) - wording.spelt_out
    for place in new:
        function = functions[place]
        if parameters := function.get("parameters"):
            schema = f"The JSON schema of the arguments: {json.dumps(parameters, ensure_ascii=False)}"
            functions[place] = function | {"description": f"{function.get('description', '')} {schema}".lstrip()}
    return replace(wording, functions=functions, spelt_out=wording.spelt_out | new)


def move_descriptions_to_system(wording: Wording, places: Collection[int]) -> Wording:
    functions, lines = list(wording.functions), ["What the tools do:"]
    for place in sorted(places):
        lines.append(f"{functions[place]['name']}: {functions[place]['description']}")
        functions[place] = functions[place] | {"description": ""}
    first, *later = wording.messages
    added = {"role": "system", "content": "\n".join(lines), ORIGIN: first[ORIGIN]}
    start = [_joined([first, added])] if first["role"] == "system" else [added, first]
    return replace(wording, messages=[*start, *later], functions=functions)


def complete_functions(wording: Wording, _: Collection[int]) -> Wording:
    """Templates assume fields that are optional, and gpt-oss's that the default of a choice is text."""

    def completed(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        is_choice = "enum" in schema or "oneOf" in schema
        if is_choice and not isinstance(schema.get("default", ""), str):
            return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}
        return schema

    return replace(wording, functions=[_with_properties(function, completed) for function in wording.functions])


def simplify_schemas(wording: Wording, _: Collection[int]) -> Wording:
    """A template gets only the name and the type of each parameter to lay out. The description has the rest."""

    def simplified(schema: Any) -> dict[str, str]:
        kind = schema.get("type") if isinstance(schema, dict) else None
        return {"type": kind if kind in ("string", "number", "integer", "boolean") else "any", "description": ""}

    wording = spell_out_schemas(wording, range(len(wording.functions)))
    return replace(wording, functions=[_with_properties(function, simplified) for function in wording.functions])


def empty_schemas(wording: Wording, _: Collection[int]) -> Wording:
    """For a template that fails even on the type `any`."""
    wording = spell_out_schemas(wording, range(len(wording.functions)))
    empty = {"type": "object", "required": [], "properties": {}}
    return replace(wording, functions=[function | {"parameters": empty} for function in wording.functions])


class Rewrite(NamedTuple):
    faults: tuple[Fault, ...]
    apply: Callable[[Wording, Collection[int]], Wording]
    """It is given the places of the parts with those faults."""


REWRITES = (
    Rewrite(("crash",), complete_functions),
    Rewrite(("crash",), simplify_schemas),
    Rewrite(("crash",), empty_schemas),
    Rewrite(("name",), move_names_to_content),
    Rewrite(("system", "refusal", "crash"), merge_system_messages),
    Rewrite(("system",), move_system_to_user),
    Rewrite(("call", "refusal"), separate_calls),
    Rewrite(("refusal",), complete_functions),
    Rewrite(("words",), separate_words_from_calls),
    Rewrite(("content",), join_neighbours),
    Rewrite(("schema",), spell_out_schemas),
    Rewrite(("description",), move_descriptions_to_system),
)
"""The first that fits a fault is tried next, and each only once."""


def _system_and_others(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    system = [message for message in messages if message["role"] == "system"]
    return system, [message for message in messages if message["role"] != "system"]


def _signed(message: Message) -> Message:
    if not message.get("name"):
        return message
    unnamed = {key: value for key, value in message.items() if key != "name"}
    return unnamed | {"content": f"{message['name']}: {message['content']}"}


def _joined(messages: list[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    signed = [_signed(message) for message in messages]
    content = "\n\n".join(message["content"] for message in signed if message["content"])
    return signed[-1] | {"content": content, ORIGIN: messages[0][ORIGIN]}


def _with_properties(function: Function, change: Callable[[Any], Any]) -> Function:
    parameters = function.get("parameters", {})
    given = parameters.get("properties")
    properties = {key: change(schema) for key, schema in given.items()} if isinstance(given, dict) else {}
    parameters = {"type": "object", "required": []} | parameters | {"properties": properties}
    return {"name": function["name"], "description": function.get("description", ""), "parameters": parameters}
