"""The headers of gpt-oss's messages, such as `<|start|>assistant<|channel|>commentary to=functions.NAME json`.

The model garbles a few in every hundred, so a header is searched for what it says, and not held to a grammar.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

HEADER_STARTS = ("<|start|>", "<|channel|>")
BODY = "<|message|>"
ENDS = ("<|end|>", "<|call|>", "<|return|>")
LOOSE_HEADER_STARTS = (
    "to=",
    "<|constrain|>",
    "assistant<|channel|>",
    *(channel + BODY for channel in ("", "analysis", "commentary", "final")),
)
"""These begin a header only where a message may begin."""

_CHANNEL = re.compile(r"(?:^|<\|channel\|>)\s*(analysis|commentary|final)")
_RECIPIENT = re.compile(r"(?:to=|\|>) ?(functions[./:])?([\w.:/-]+)")
_FIELDS = re.compile(
    r"(?:\s*(?:(?:<\|start\|>)?assistant(?=<| to=)|<\|start\|>(?:assistant)?|<\|constrain\|>\w*|to=[\w.:/-]+|json\b"
    r"|<\|channel\|>\s*(?:analysis|commentary|final)?))*+ ?"
)


class MessageHeader(NamedTuple):
    channel: str | None
    function: str | None
    """The one that the message calls."""


def read_header(text: str, functions: Collection[str] | None) -> MessageHeader:
    """Of a field that is there twice, the last counts. Without `functions`, no message is a call."""
    text = text.rpartition("<|start|>")[2]
    channel = function = None
    for match in _CHANNEL.finditer(text):
        channel = match[1]
    for match in _RECIPIENT.finditer(text):
        prefix, name = match.groups()
        if functions is not None and (prefix or (match[0].startswith("to=") and name in functions)):
            function = name
    return MessageHeader(channel, function)


def split_header(text: str) -> tuple[str, str]:
    """The header and the body of a message that has no marker between them."""
    fields = _FIELDS.match(text)
    end = fields.end() if fields and ("<|" in text or "to=functions" in text) else 0
    return text[:end], text[end:]
