"""Finds where a tool call ends while it is being written."""

import re

from gpud.engine.text.chat_formats import TAGS, Calls, Tags
from gpud.engine.text.scanner import Piece

_MOST_OPENERS = 4
"""In a row, before a call's first word."""


class OpenCall:
    """Collects a call's text up to its closer, or up to the next call's opener.

    An argument may quote those markers. So inside a JSON string they end nothing. Inside a bare value they end nothing
    yet: if the value is never closed, the call ended at the first of them.
    """

    def __init__(self, row: Calls, head: str, written: str, look_ahead: bool) -> None:
        self.head = head
        """What the call's text starts with: its opener, or the name from its header."""
        self.written = written
        """The same, as the model wrote it."""
        self.length = 0
        self.is_empty = head == written
        """There is nothing but openers so far."""
        self.looked_ahead = False
        """It has read past a marker that could have ended it."""
        self._row = row
        self._look_ahead = look_ahead
        self._pieces: list[str] = []
        self._openers = 1
        self._end: int | None = None
        """The index of the piece that ends the call, as far as is known."""
        self._tags: Tags | None = None
        self._in_value = False
        self._in_string = False
        self._escaped = False

    def add(self, piece: Piece) -> bool:
        """True once the end is certain."""
        text = piece.text
        self._pieces.append(text)
        self.length += len(text)
        if piece.is_marker and text in self._row.openers and self.is_empty and self._openers < _MOST_OPENERS:
            self._openers += 1
            return False
        if piece.is_marker and text in self._row.openers + self._row.closers:
            return self._at_boundary(text)
        self.is_empty = self.is_empty and text.isspace()
        if piece.is_marker and not self._tags and not self._in_string:
            self._tags = next((tags for tags in TAGS if tags.key_start == text), None)
        if self._row.quote:
            self._in_string ^= piece == Piece(self._row.quote, is_marker=True)
        elif not self._tags:
            self._follow_quotes(text)
        elif piece.is_marker and text == self._tags.value_end:
            self._in_value, self._end = False, None
        elif piece.is_marker and text == self._tags.key_start and self._end is not None:
            return True
        elif not text.isspace():
            self._in_value = True
        return False

    def split(self) -> tuple[str, str, str]:
        """The text after the head; the closer, if there is one; and what was read beyond the call."""
        end = len(self._pieces) if self._end is None else self._end
        body, after = "".join(self._pieces[:end]), self._pieces[end:]
        closer = after.pop(0) if after and after[0] in self._row.closers else ""
        return body, closer, "".join(after)

    def _at_boundary(self, marker: str) -> bool:
        self._escaped = False
        here = len(self._pieces) - 1
        if not (self._look_ahead and (self._in_string or self._in_value)):
            self._end = here
            return True
        self.looked_ahead = True
        if self._in_value:
            has_closer = self._end is not None and self._pieces[self._end] in self._row.closers
            if self._end is None or (marker in self._row.closers and not has_closer):
                self._end = here
        return False

    def _follow_quotes(self, text: str) -> None:
        start, self._escaped = int(self._escaped), False
        for sign in re.findall(r'(?s)"|\\.?', text[start:]):
            if sign == '"':
                self._in_string = not self._in_string
            self._escaped = sign == "\\"
