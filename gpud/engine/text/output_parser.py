"""Splits a chat's answer into reasoning, content and tool calls as it is written, the same however it is cut.

Markers, and the white space beside them, are all that is left out: a call that does not parse is content.
"""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpud.engine.text.chat_formats import Format, State
from gpud.engine.text.events import Content, Event, Reasoning, ToolCall
from gpud.engine.text.tool_calls import read_calls

MOST_MISSES = 64
"""Attempts to read a call that may fail in one answer. Each costs a pass over the text; after them, all is content."""


@dataclass(frozen=True)
class OutputSpec:
    """What the prompt says of the answer."""

    format: Format
    schemas: Mapping[str, Any] | None = None
    """The parameters of each function. None where no call is expected."""
    begun: str = ""
    """The start of the answer, which is in the prompt."""
    one_call: bool = False
    """The first call ends the answer."""


@dataclass(slots=True)
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class _Markers(NamedTuple):
    moves: Mapping[str, State]
    whole: re.Pattern[str]
    begun: re.Pattern[str]
    """The start of a marker at the end of a text."""


@functools.cache
def _markers(format: Format, with_calls: bool) -> dict[State, _Markers]:
    def any_of(words: set[str], end: str = "") -> re.Pattern[str]:
        choice = "|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)"
        return re.compile(f"(?:{choice}){end}")

    return {
        state: _Markers(moves, any_of(set(moves)), any_of({m[:n] for m in moves for n in range(1, len(m))}, r"\Z"))
        for state, moves in format.moves(with_calls).items()
    }


class OutputParser:
    def __init__(self, expectation: OutputSpec) -> None:
        self.calls = 0
        self._expectation = expectation
        self._markers = _markers(expectation.format, expectation.schemas is not None)
        self._state: State = "between"
        self._text = expectation.begun
        """Not yet placed."""
        self._opener = ""
        self._searched = 0
        """How far into a call's text no closer has ended it."""
        self._misses = 0
        self._after_marker = False
        self._blanks = {"reasoning": "", "content": ""}
        """White space that is held until text follows it."""
        self._written: set[str] = set()

    @property
    def over(self) -> bool:
        return self._expectation.one_call and self.calls > 0

    def feed(self, text: str, last: bool = False, cut_short: bool = False) -> list[Event]:
        """What is now certain. `cut_short` says of the last text that a limit or a stop string ended the answer."""
        parts = self.add(text, last)
        events: list[Event] = [Reasoning(parts.reasoning)] if parts.reasoning else []
        return [*events, *([Content(parts.content)] if parts.content else []), *parts.calls]

    def add(self, text: str, last: bool) -> Parts:
        """What is now certain."""
        self._text += text
        parts = Parts()
        while not self.over and (self._call(parts, last) if self._state == "call" else self._prose(parts, last)):
            pass
        if last and not self._after_marker:
            parts.content += self._blanks["content"]
        return parts

    def _prose(self, parts: Parts, last: bool) -> bool:
        """Place text up to the next marker. True if the state has changed."""
        text, markers = self._text, self._markers[self._state]
        begun = None if last else markers.begun.search(text)
        certain = begun.start() if begun else len(text)
        marker = markers.whole.search(text)
        if marker and marker.start() >= certain:
            marker = None
        end = marker.start() if marker else certain
        if self._state == "between" and text[:end].strip():
            self._state = "content"
            return True
        self._write(parts, "reasoning" if self._state == "reasoning" else "content", text[:end])
        self._text = text[end:]
        if not marker:
            return False
        self._state = markers.moves[marker[0]]
        if self._state == "call":
            self._opener, self._searched = marker[0], 0
        else:
            self._text, self._after_marker = text[marker.end() :], True
        return True

    def _write(self, parts: Parts, kind: str, text: str) -> None:
        if self._after_marker and kind not in self._written:
            text, self._blanks[kind] = text.lstrip(), ""
        if body := text.rstrip():
            setattr(parts, kind, getattr(parts, kind) + self._blanks[kind] + body)
            self._blanks[kind], self._after_marker = "", False
            self._written.add(kind)
        self._blanks[kind] += text[len(body) :]

    def _call(self, parts: Parts, last: bool) -> bool:
        """A closer may be part of an argument, so each is tried in turn. True if the state has changed."""
        row, schemas, text = self._expectation.format.calls, self._expectation.schemas or {}, self._text
        while self._misses < MOST_MISSES:
            closer = text.find(row.closer, self._searched) if row.closer else -1
            if closer < 0 and not last:
                self._searched = max(self._searched, len(text) - len(row.closer or ""))
                return False
            self._searched = len(text) if closer < 0 else closer + len(row.closer or "")
            if found := read_calls(row, text[: self._searched], schemas):
                calls = found[0][:1] if self._expectation.one_call else found[0]
                parts.calls += calls
                self.calls += len(calls)
                self._state, self._text, self._after_marker = "between", text[found[1] :], True
                return True
            self._misses += 1
            if closer < 0:
                break
        self._write(parts, "content", self._opener)
        self._state, self._text = "content", text[len(self._opener) :]
        return True
