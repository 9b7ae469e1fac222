"""Reads the text of a tool call. It has one of three shapes, whatever the markers around it:

- JSON that holds names and arguments: one object, a list, or several objects in a row;
- a name, and its arguments as JSON;
- a name, and its arguments between tags.
"""

import functools
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from gpud.engine.text import loose_json
from gpud.engine.text.chat_formats import NAME, TAGS, Calls, Tags
from gpud.engine.text.events import ToolCall
from gpud.engine.text.scanner import any_of
from gpud.engine.text.schema import Schema

Ending = Literal["closed", "followed", "open", "cut short"]
"""A call's text ended at its closer; or without one, at the next call, where the model stopped, or at a limit."""

_LEFTOVERS = re.compile(r"(?:\s*+(?:[}\];]|```(?!\w)|</\w{0,16}+>?))*+")
"""After whole JSON: a bracket too many, the end of a fence, a misspelt closer."""
_NEXT_OBJECT = re.compile(r"\s*+,?\s*+(?=\{)")
_BARE_KEY = re.compile(r"""(?<=[{,])([^][{},:"']++):""")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")


class CallReader:
    """Reads calls in one format, to the functions of one request."""

    def __init__(self, row: Calls, parameters: Mapping[str, Any]) -> None:
        self._row = row
        self._parameters = parameters
        self._schemas: dict[str, Schema] = {}

    def may_begin(self, text: str) -> bool:
        return text[self._head(text).end() :][:1] in ("{", "[", "<", "")

    def read(self, text: str, ending: Ending) -> tuple[list[ToolCall], str]:
        """The calls that `text` starts with, and the words after them. No calls, unless their meaning is plain."""
        is_unmarked = ending != "closed" and text.startswith("{")
        if is_unmarked and self._row.closers:
            return [], text  # without any marker, JSON is an answer
        if ending == "cut short" and not self._row.ends_with_json:
            return [], text
        head = self._head(text)
        name, body = head["name"], text[head.end() :]
        try:
            if not name or body.startswith("{"):
                calls, rest = self._read_json(name, _with_json_quotes(body, self._row.quote), ending)
                is_answer = is_unmarked and any(call.name not in self._parameters for call in calls)
                return ([], text) if is_answer else (calls, rest)
            name = self._declared(name)
            return [self._call(name, self._read_tags(name, body, ending))], ""
        except (ValueError, RecursionError):
            return [], text

    def _head(self, text: str) -> re.Match[str]:
        head = _head_pattern(self._row).match(text)
        assert head, "every part of a head is optional"
        return head

    def _read_json(self, name: str | None, body: str, ending: Ending) -> tuple[list[ToolCall], str]:
        finished = ending == "closed" or (ending != "cut short" and not self._row.closers)
        value, end = loose_json.read_value(body, close_brackets=finished)
        if name:
            calls = [self._json_call(name, value)]
        else:
            entries = value if isinstance(value, list) else [value]
            while gap := _NEXT_OBJECT.match(body, end):
                value, end = loose_json.read_value(body, gap.end(), close_brackets=finished)
                entries.append(value)
            calls = [self._json_call(*_name_and_arguments(entry)) for entry in entries]
        leftovers = _LEFTOVERS.match(body, end)
        rest = body[leftovers.end() if leftovers else end :]
        if rest.strip() and (ending == "closed" or rest.lstrip()[0] in ',"'):
            raise ValueError("the arguments may go on after their closing bracket")
        return calls, rest

    def _read_tags(self, name: str, body: str, ending: Ending) -> dict[str, Any]:
        body, schema = body.rstrip(), self._schema(name)
        if body.endswith("</function>"):  # in a format that has no such closer
            body, ending = body.removesuffix("</function>"), "closed"
        tags = next((tags for tags in TAGS if body.startswith(tags.key_start)), None)
        if ending != "closed":
            is_whole = (ending == "followed" or body.endswith(tags.value_end)) if tags else not schema.keys
            if ending == "cut short" or name not in self._parameters or not is_whole:
                raise ValueError("the call may be unfinished, or only a mention")
        if not tags:
            if body:
                raise ValueError("not arguments")
            return {}
        arguments = {}
        for key, text, is_text in _pairs(tags if self._row.pads_values else replace(tags, padding=""), body, schema):
            arguments[key] = schema.property(key).fit(text) if is_text else schema.property(key).read_bare(text)
        return arguments

    def _json_call(self, name: str, arguments: object) -> ToolCall:
        if isinstance(arguments, str):
            arguments = loose_json.read_whole(arguments.strip() or "{}")
        if not isinstance(arguments, dict | None):
            raise ValueError("the arguments are not an object")
        name = self._declared(name)
        schema = self._schema(name)
        return self._call(name, {key: schema.property(key).fit(value) for key, value in (arguments or {}).items()})

    def _call(self, name: str, arguments: dict[str, Any]) -> ToolCall:
        if not re.fullmatch(NAME, name):
            raise ValueError("not a name")
        # Half of a surrogate pair fails to encode, as it would later in the reply.
        return ToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode())

    def _declared(self, name: str) -> str:
        """Without the namespace and the number that some formats put around a name."""
        name = name.strip()
        unnumbered = re.sub(r":\d*\Z", "", name)
        namespace = self._row.namespace
        spellings = (name, name.removeprefix(namespace), unnumbered, unnumbered.removeprefix(namespace))
        return next((spelling for spelling in spellings if spelling in self._parameters), spellings[-1])

    def _schema(self, name: str) -> Schema:
        if name not in self._schemas:
            self._schemas[name] = Schema.of(self._parameters.get(name))
        return self._schemas[name]


@functools.cache
def _head_pattern(row: Calls) -> re.Pattern[str]:
    """Of all that comes before the arguments, or before the JSON that holds the name too."""
    markers = any_of([*row.openers, *row.separators, "<function=", "<function name=", "```json", "```"])
    gap = rf"(?:\s|{markers})*+"
    return re.compile(rf"""{gap}(?:function\b{gap}(?=\w))?(?:["']?(?P<name>[\w.:/-]++)["']?>?{gap})?""")


def _with_json_quotes(text: str, quote: str | None) -> str:
    if not quote or (quote not in text and '"' in text):
        return text
    parts = text.split(quote)
    if len(parts) % 2 == 0:
        raise ValueError("a string is not closed")
    parts[::2] = [_BARE_KEY.sub(lambda key: json.dumps(key[1].strip()) + ":", part) for part in parts[::2]]
    parts[1::2] = [json.dumps(part, ensure_ascii=False) for part in parts[1::2]]
    return "".join(parts)


def _name_and_arguments(entry: object) -> tuple[str, object]:
    if isinstance(entry, dict) and "name" not in entry:
        entry = entry.get("function")  # as OpenAI's API nests it
    if not isinstance(entry, dict) or not isinstance(entry.get("name"), str):
        raise ValueError("not a call")
    for key in _ARGUMENT_KEYS:
        if key in entry:
            return entry["name"], entry[key]
    beside = {key: value for key, value in entry.items() if key != "name" and (key, value) != ("type", "function")}
    return entry["name"], beside


def _pairs(tags: Tags, body: str, schema: Schema) -> list[tuple[str, str, bool]]:
    """Each key, its value, and whether the tag calls that text.

    A value ends at its closing tag, or else where the next key begins. It may quote tags.
    """
    found = list(re.finditer(tags.key, body))
    if not found or found[0].start():
        raise ValueError("not a key")
    unclosed = len(found) - body.count(tags.value_end)
    keys, depth, position = [], 0, 0
    for key in found:
        depth = max(depth - body.count(tags.value_end, position, key.start()), 0)
        position = key.end()
        if (
            depth
            and unclosed > 0
            and (key[1].strip() in schema.keys or not schema.keys or body[key.start() - 1] == "\n")
        ):
            depth = 0
        if not depth:
            keys.append(key)
        depth += 1
    pairs = []
    for key, end in zip(keys, [*(key.start() for key in keys[1:]), len(body)], strict=True):
        value = _value(tags, key[1].strip(), body[key.end() : end], doubled_tags=unclosed < 0)
        pairs.append((key[1].strip(), value, key.lastindex == 2))
    return pairs


def _value(tags: Tags, key: str, text: str, doubled_tags: bool) -> str:
    trimmed = text.rstrip()
    if trimmed.endswith(tags.value_end):
        text = trimmed.removesuffix(tags.value_end)
        if doubled_tags and text.rstrip().endswith(tags.value_end):
            text = text.rstrip().removesuffix(tags.value_end)
    elif tags.value_end in text:
        raise ValueError("words between two arguments")
    else:
        misspelt = [tags.value_end[:-1], "</arg_key>"] + ([] if f"<{key}" in text else [f"</{key}>"])
        closer = next((closer for closer in misspelt if trimmed.endswith(closer)), None)
        text = trimmed.removesuffix(closer) if closer else text.removesuffix("\n") + tags.padding
    return text.removeprefix(tags.padding).removesuffix(tags.padding)
