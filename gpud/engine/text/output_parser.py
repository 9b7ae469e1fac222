"""Splits a chat's answer into reasoning, content and tool calls as it is written, the same however it is cut.

Markers, and the line breaks beside them, are all that is left out. A slip of markup that has one plain meaning is read
so, and any other call that does not parse is text. The time taken is linear in the answer's length.
"""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpud.engine.text import harmony
from gpud.engine.text.chat_formats import ChatFormat, State
from gpud.engine.text.events import Content, Event, Reasoning, ToolCall
from gpud.engine.text.open_call import OpenCall
from gpud.engine.text.scanner import Markers, Piece, Scanner
from gpud.engine.text.tool_calls import CallReader, Ending

_HEAD_LENGTH = 512
"""Characters within which a header must end, and a call's arguments must begin. Until then, text is held back."""
_MOST_REREADS = 16
"""Of text that a call looked ahead at in vain. After so many, a marker ends a call even inside an argument."""


@dataclass(frozen=True)
class OutputSpec:
    """What the prompt says of the answer."""

    format: ChatFormat
    schemas: Mapping[str, Any] | None = None
    """The parameters of each function. None where no call is expected."""
    begun: str = ""
    """The start of the answer, which is in the prompt."""
    one_call: bool = False
    """The first call ends the answer."""
    may_reason: bool = False
    """The model is one that reasons, and the prompt has not told it not to."""


class OutputParser:
    """Turns the text of one answer into events. `chat_formats.py` says which marker leads to which state."""

    def __init__(self, spec: OutputSpec) -> None:
        self.calls = 0
        self.in_call = False
        """Whether part of a call has been given. Here a call is given whole, since it may yet turn out to be text."""
        self._spec = spec
        self._moves = spec.format.moves(spec.schemas is not None)
        self._markers = _markers(spec.format, spec.schemas is not None)
        self._reader = CallReader(spec.format.calls, spec.schemas or {})
        self._scanner = Scanner()
        self._scanner.append(spec.begun)
        self._state: State = "between"
        self._came_from: State = "between"
        """The state before this header or call."""
        self._reasoning, self._content = Prose(), Prose()
        self._header = ""
        self._call: OpenCall | None = None
        self._rereads = 0
        self._draft_calls: list[ToolCall] = []
        """Calls inside the reasoning. A model may think about a call, so they count only if nothing follows them."""
        self._draft_text: list[str] = []
        self._events: list[Event] = []

    @property
    def over(self) -> bool:
        return self._spec.one_call and self.calls > 0

    def feed(self, text: str, last: bool = False, cut_short: bool = False) -> list[Event]:
        """What is now certain. `cut_short` says of the last text that a limit or a stop string ended the answer."""
        self._scanner.append(text)
        while not self.over:
            in_draft = self._state == "call" and self._came_from == "reasoning"
            if piece := self._scanner.take(self._markers["draft" if in_draft else self._state], last):
                self._read(piece)
            elif last and self._state == "call":
                self._end_call("cut short" if cut_short else "open")
            elif last and self._state == "header":
                self._end_header_without_body("between" if cut_short else "content")
            else:
                break
        if last and not self.over:
            self._end_answer(cut_short)
        events, self._events = self._events, []
        return _joined(events) if len(events) > 1 else events

    def _read(self, piece: Piece) -> None:
        if self._state == "call":
            self._read_call(piece)
        elif self._state == "header":
            self._read_header(piece)
        elif piece.is_marker and not self._is_only_mentioned(piece.text):
            self._follow(piece.text)
        elif self._state == "between" and not piece.text.isspace():
            self._scanner.put_back(piece.text)
            self._state = "content"
        else:
            self._write(piece.text)

    def _is_only_mentioned(self, marker: str) -> bool:
        """A closer with no call before it, or an opener in the middle of the reasoning, is a word like any other."""
        if "header" in self._moves:
            return False
        if marker in self._spec.format.calls.closers:
            return not (self._draft_calls or (self.calls and self._state == "between"))
        return self._state == "reasoning" and marker == self._spec.format.thinking.opener and self._reasoning.has_begun

    def _follow(self, marker: str) -> None:
        self._came_from, self._state = self._state, self._moves[self._state][marker]
        if self._state == "call":
            self._begin_call(marker, marker)
        elif self._state == "header":
            self._scanner.put_back(marker)
        elif self._came_from == self._state == "reasoning" and self._draft_calls:
            self._draft_text.append(marker)
        else:
            self._pass_marker()

    def _pass_marker(self) -> None:
        self._reasoning.pass_marker()
        self._content.pass_marker()

    def _write(self, text: str) -> None:
        if self._draft_calls and not text.isspace():
            self._give_draft_as_reasoning()
        if self._state != "reasoning":
            self._give(Content, self._content.add(text))
        elif self._draft_calls:
            self._draft_text.append(text)
        else:
            self._give(Reasoning, self._reasoning.add(text))

    def _give(self, kind: type[Reasoning | Content], text: str) -> None:
        if text:
            self._events.append(kind(text))

    def _give_draft_as_reasoning(self) -> None:
        self._give(Reasoning, self._reasoning.add("".join(self._draft_text)))
        self._draft_calls, self._draft_text = [], []

    def _give_calls(self, calls: list[ToolCall]) -> None:
        calls = calls[:1] if self._spec.one_call else calls
        self._events += calls
        self.calls += len(calls)
        self._pass_marker()

    def _end_answer(self, cut_short: bool) -> None:
        if self._draft_calls and not cut_short:
            self._give_calls(self._draft_calls)
        else:
            self._give_draft_as_reasoning()
        self._give(Content, self._content.end())

    def _begin_call(self, head: str, written: str) -> None:
        self._state = "call"
        self._call = OpenCall(self._spec.format.calls, head, written, look_ahead=self._rereads < _MOST_REREADS)

    def _read_call(self, piece: Piece) -> None:
        assert self._call
        call, length_before = self._call, self._call.length
        if piece.is_marker and piece.text not in self._moves["call"]:  # it ends the reasoning around a draft
            self._scanner.put_back(piece.text)
            self._end_call("open")
        elif call.add(piece):
            self._end_call("followed")
        elif length_before < _HEAD_LENGTH <= call.length:
            start = call.head + "".join(call.split())[:_HEAD_LENGTH]
            if not self._reader.may_begin(start):
                self._call_is_text()

    def _end_call(self, without_closer: Ending) -> None:
        assert self._call
        call = self._call
        body, closer, beyond = call.split()
        calls, rest = self._reader.read(call.head + body, "closed" if closer else without_closer)
        if call.is_empty and (self._draft_calls or (self.calls and self._came_from == "between")):
            rest = ""  # an opener where a closer was meant, or a section with no more calls in it
        elif not calls:
            self._call_is_text()
            return
        if rest.strip():
            self._rereads += call.looked_ahead
        self._scanner.put_back(rest + closer + beyond if rest else beyond)
        if self._came_from == "reasoning":
            self._state = "reasoning"
            self._draft_calls += calls
            self._draft_text.append(call.written + (body.removesuffix(rest) if rest else body + closer))
        else:
            self._state = "between"
            if calls:
                self._give_draft_as_reasoning()
            self._give_calls(calls)

    def _call_is_text(self) -> None:
        """A real call may begin inside it, so all but its opener is read again."""
        assert self._call
        self._rereads += self._call.looked_ahead
        self._scanner.put_back("".join(self._call.split()))
        self._state = "reasoning" if self._came_from == "reasoning" else "content"
        self._write(self._call.written)

    def _read_header(self, piece: Piece) -> None:
        if piece.is_marker and piece.text == harmony.BODY:
            header, self._header = self._header, ""
            self._begin_message(header + piece.text, "content")
        elif piece.is_marker:
            self._scanner.put_back(piece.text)
            self._end_header_without_body("between")
        else:
            text = self._header + piece.text
            self._header = text[:_HEAD_LENGTH]
            if len(text) > _HEAD_LENGTH:
                self._scanner.put_back(text[_HEAD_LENGTH:])
                self._end_header_without_body("content" if self._came_from == "content" else "reasoning")

    def _end_header_without_body(self, otherwise: State) -> None:
        """Words in the header are the message. If its channel does not place them, `between` drops them as garble."""
        (header, words), self._header = harmony.split_header(self._header), ""
        if not header:  # it only began like one
            self._state = "content"
            self._write(words[:1])
            self._scanner.put_back(words[1:])
            return
        self._begin_message(header, otherwise)
        is_garble = otherwise == "between" and self._state != "call" and not any(map(str.isalnum, words))
        if self._state != "between" and not is_garble:
            self._scanner.put_back(words)

    def _begin_message(self, header: str, otherwise: State) -> None:
        channel, function = harmony.read_header(header, self._spec.schemas)
        if function:
            self._came_from = "between"
            self._begin_call(function + " ", "" if channel == "final" else header)
            return
        self._pass_marker()
        states: dict[str | None, State] = {"analysis": "reasoning", "final": "content"}
        self._state = states.get(channel, otherwise)


class Prose:
    """The white space of the reasoning, or of the content. It is held until words follow it."""

    def __init__(self) -> None:
        self.has_begun = False
        self._blanks: list[str] = []
        self._after_marker = False

    def pass_marker(self) -> None:
        self._after_marker = True
        if not self.has_begun:
            self._blanks = []

    def add(self, text: str) -> str:
        """What is now certain."""
        words = text.rstrip()
        if not words:
            self._blanks.append(text)
            return ""
        certain, self._blanks = "".join(self._blanks) + words, [text[len(words) :]]
        if self._after_marker and not self.has_begun:  # empty lines go, and the first line keeps its indentation
            indent_end = len(certain) - len(certain.lstrip())
            certain = certain[certain.rfind("\n", 0, indent_end) + 1 :]
        self.has_begun, self._after_marker = True, False
        return certain

    def end(self) -> str:
        return "" if self._after_marker else "".join(self._blanks)


@functools.cache
def _markers(format: ChatFormat, with_calls: bool) -> dict[str, Markers]:
    """By state. A `draft` is a call inside the reasoning."""
    moves = format.moves(with_calls)
    markers: dict[str, Markers] = {state: Markers(table) for state, table in moves.items()}
    markers["draft"] = Markers([*moves.get("call", ()), format.thinking.closer])
    return markers


def _joined(events: list[Event]) -> list[Event]:
    joined: list[Event] = []
    for kind, run in itertools.groupby(events, type):
        if kind is ToolCall:
            joined += run
        else:
            joined.append(kind("".join(event.text for event in run if not isinstance(event, ToolCall))))
    return joined
