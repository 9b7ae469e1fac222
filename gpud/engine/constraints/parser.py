"""Reads an answer that a grammar holds to its layout.

The markup is certain here, so nothing has to be guessed or taken back: constrained content is given as it is, whatever
markers it quotes, and a call's arguments are given while they are written.
"""

import json
import re
from collections.abc import Collection, Generator
from typing import TypeVar

from gpud.engine.constraints.arguments import Arguments, Text, Value
from gpud.engine.constraints.grammar import ANY_KEY, head_pattern
from gpud.engine.constraints.kinds import JsonSchema
from gpud.engine.constraints.layout import AnswerLayout, Place, literal, markup
from gpud.engine.text.events import Content, Event, MoreArguments, Reasoning, ToolCall
from gpud.engine.text.output_parser import Prose
from gpud.engine.text.scanner import Markers, any_of
from gpud.engine.text.schema import Schema

T = TypeVar("T")
Reading = Generator[None, None, T]
"""It yields whenever it needs more text."""

_JSON_PIECE = re.compile(r'[^"\\{}\[\]]+|\\.|[^\\]', re.DOTALL)
_AFTER_SCALAR = re.compile(r"[^\w.+-]")


class ConstrainedParser:
    """Turns the text of one constrained answer into events, as `OutputParser` does that of a free one."""

    def __init__(self, layout: AnswerLayout) -> None:
        self.calls = 0
        """That are whole."""
        self.in_call = False
        self._layout, self._writing = layout, layout.format.calls.writing
        self._unread, self._is_last = "", False
        self._events: list[Event] = []
        self._reading = self._read(layout.begins)

    @property
    def over(self) -> bool:
        return self._layout.one_call and self.calls > 0

    def feed(self, text: str, last: bool = False, cut_short: bool = False) -> list[Event]:
        """What is now certain."""
        self._unread, self._is_last = self._unread + text, last
        next(self._reading, None)
        events, self._events = self._events, []
        return events

    def _take(self, count: int) -> str:
        taken, self._unread = self._unread[:count], self._unread[count:]
        return taken

    def _give(self, kind: type[Reasoning | Content | MoreArguments], text: str) -> None:
        if text:
            self._events.append(kind(text))

    # Reasoning and content

    def _read(self, place: Place) -> Reading[None]:
        layout, thinking = self._layout, self._layout.format.thinking
        if place in ("name", "arguments"):
            return (yield from self._calls(is_named=place == "arguments"))
        has_reasoning = place == "reasoning"
        if place == "start":
            has_reasoning = bool((yield from self._first_of([thinking.opener])))
        content = Prose()
        if has_reasoning:
            reasoning = Prose()
            reasoning.pass_marker()
            yield from self._prose(Reasoning, reasoning, [thinking.closer])
            content.pass_marker()
        opener = None
        if place != "content":
            opener = yield from self._first_of(layout.first_openers)
            if not opener:
                yield from self._expect(literal(thinking.answer_start + (layout.gap if has_reasoning else "")))
        if not opener and layout.content:
            return (yield from self._constrained_content())
        opener = opener or (yield from self._free_content(content))
        yield from self._expect(markup(layout.first_openers[opener]))
        yield from self._calls(is_named=False)

    def _first_of(self, markers: Collection[str]) -> Reading[str | None]:
        """The one that comes next, after blanks. If none does, nothing is read."""
        while True:
            words = self._unread.lstrip(" \n")
            if marker := next((marker for marker in markers if words.startswith(marker)), None):
                self._unread = words.removeprefix(marker)
                return marker
            if self._is_last or not any(marker.startswith(words) for marker in markers):
                return None
            yield

    def _expect(self, pattern: str) -> Reading[re.Match[str]]:
        compiled = re.compile(pattern)
        while not (found := compiled.match(self._unread)):
            yield
        self._take(found.end())
        return found

    def _before(self, markers: Markers, is_last: bool = False) -> tuple[str, str | None]:
        """The text that is certain to come before any marker, and the marker if one has come."""
        if found := markers.whole.search(self._unread):
            return self._take(found.end())[: found.start()], found[0]
        begun = None if is_last else markers.begun.search(self._unread)
        return self._take(begun.start() if begun else len(self._unread)), None

    def _prose(self, kind: type[Reasoning | Content], prose: Prose, ends: Collection[str]) -> Reading[str]:
        markers = Markers(ends)
        while True:
            text, marker = self._before(markers, self._is_last)
            self._give(kind, prose.add(text))
            if marker:
                prose.pass_marker()
                return marker
            if self._is_last and kind is Content:
                self._give(kind, prose.end())
            yield

    def _free_content(self, prose: Prose) -> Reading[str]:
        """Up to the opener of a call. Some models have markers around their content, which are left out."""
        openers, moves = self._layout.openers, self._layout.format.thinking.moves
        around = [*moves["content"], *(marker for marker, state in moves["between"].items() if state == "content")]
        while True:
            marker = yield from self._prose(Content, prose, [*openers, *around])
            if marker in openers:
                return marker

    def _constrained_content(self) -> Reading[None]:
        if isinstance(self._layout.content, JsonSchema):
            yield from self._expect(r"\s*(?=\S)")
        while True:
            self._give(Content, self._take(len(self._unread)))
            yield

    # Calls

    def _calls(self, is_named: bool) -> Reading[None]:
        layout, writing = self._layout, self._writing
        names = {layout.name_pattern(name): name for name in layout.functions}
        # Where nothing follows a name, only the next character tells it from a longer one.
        whole = "" if layout.format.calls.named.partition("NAME")[2].strip() else r"(?=[^\w.:/-])"
        any_name = "(?:" + "|".join(f"({pattern})" for pattern in names) + ")" + whole
        while True:
            number = 1 if is_named else (yield from self._expect(any_name)).lastindex
            name = list(names.values())[(number or 1) - 1]
            self.in_call = True
            self._events.append(ToolCall(name, "", is_whole=False))
            if writing.argument:
                yield from self._tags(layout.functions[name])
            else:
                yield from self._expect(r"\s*(?=\S)")
                yield from self._json()
            self._events.append(MoreArguments("", is_last=True))
            self.calls, self.in_call = self.calls + 1, False
            if writing.again is None or self.over:
                return
            yield from self._expect(markup(writing.after + writing.again))

    def _json(self) -> Reading[None]:
        """One value, which has begun."""
        if self._unread[0] not in '"[{':
            while not (end := _AFTER_SCALAR.search(self._unread)):
                yield
            self._give(MoreArguments, self._take(end.start()))
            return
        depth, in_string = 0, False
        while True:
            length = 0
            for piece in _JSON_PIECE.finditer(self._unread):
                length = piece.end()
                if piece[0] == '"':
                    in_string = not in_string
                elif not in_string:
                    depth += (piece[0] in ("[", "{")) - (piece[0] in ("]", "}"))
                if not (depth or in_string):
                    self._give(MoreArguments, self._take(length))
                    return
            self._give(MoreArguments, self._take(length))
            yield

    def _tags(self, function: Arguments) -> Reading[None]:
        """As a JSON object."""
        writing, values = self._writing, {tag.key: tag.value for tag in function.tags}
        keys = ANY_KEY if None in values else any_of([key for key in values if key is not None])
        (text_head, _), (json_head, json_closer) = writing.around(is_text=True), writing.around(is_text=False)
        as_text, as_json = head_pattern(text_head, f"(?P<text>{keys})"), head_pattern(json_head, f"(?P<json>{keys})")
        next_tag = rf"(?:{literal(writing.comma)})?(?:{as_text}|{as_json}\s*(?=[^\s<]))|(?={markup(writing.after)})"
        self._give(MoreArguments, "{")
        comma = ""
        while (head := (yield from self._expect(next_tag))).lastgroup:
            key = head["text"] or head["json"]
            self._give(MoreArguments, f"{comma}{_as_json(key)}: ")
            value, comma = values.get(key, values.get(None)), ", "
            if head["text"] and (value is None or isinstance(value, Text)):
                yield from self._bare(function, key, value)
            else:
                yield from self._expect(r"\s*(?=\S)")
                yield from self._json()
                yield from self._expect(r"\s*" + markup(json_closer))
        self._give(MoreArguments, "}")

    def _bare(self, function: Arguments, key: str, value: Value) -> Reading[None]:
        """It is held back for as long as it may be something other than a string."""
        closers, text = Markers([self._writing.around(is_text=True)[1]]), ""
        schema = Schema.of(function.given).property(key)
        may_be_any = value is None and not schema.is_text and not self._writing.text_argument
        may_be_null = isinstance(value, Text) and value.or_null and not self._writing.text_argument
        while True:
            more, closer = self._before(closers)
            text += more
            if closer and may_be_any:
                return self._give(MoreArguments, _as_json(schema.read_bare(text), otherwise=text))
            if closer and may_be_null and text == "null":
                return self._give(MoreArguments, text)
            if closer or not (may_be_any or (may_be_null and "null".startswith(text))):
                break
            yield
        self._give(MoreArguments, _as_json(text)[:-1])
        while not closer:
            yield
            text, closer = self._before(closers)
            self._give(MoreArguments, _as_json(text)[1:-1])
        self._give(MoreArguments, '"')


def _as_json(value: object, otherwise: str = "") -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
    except ValueError:  # a number that is too large, or half of a surrogate pair
        return json.dumps(otherwise, ensure_ascii=False)
