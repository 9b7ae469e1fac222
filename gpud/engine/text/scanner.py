"""Finds markers in text that arrives in pieces."""

import re
from collections import deque
from collections.abc import Collection
from typing import NamedTuple

_WINDOW = 256
"""Characters that are looked at in one step, so that a step's cost does not grow with the text. Any marker fits."""


class Markers:
    def __init__(self, markers: Collection[str]) -> None:
        self.whole = re.compile(any_of(markers))
        starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
        self.begun = re.compile(any_of(starts) + r"\Z")
        """The start of a marker at the end of a text."""


class Piece(NamedTuple):
    text: str
    is_marker: bool


class Scanner:
    """Gives the same markers however the text was cut. It holds back an end that may be the start of one."""

    def __init__(self) -> None:
        self._unread: deque[str] = deque()

    def append(self, text: str) -> None:
        self._unread.extend(_windows(text))

    def put_back(self, text: str) -> None:
        self._unread.extendleft(reversed(_windows(text)))

    def take(self, markers: Markers, last: bool) -> Piece | None:
        """A marker or some text before one, if any is certain. `last` says that no more text will come."""
        text = ""
        while self._unread and len(text) < _WINDOW:
            text += self._unread.popleft()
        if not text:
            return None
        begun = markers.begun.search(text) if self._unread or not last else None
        end, is_marker = begun.start() if begun else len(text), False
        marker = markers.whole.search(text)
        if marker and marker.start() < end:
            is_marker = marker.start() == 0
            end = marker.end() if is_marker else marker.start()
        if end < len(text):
            self._unread.appendleft(text[end:])
        return Piece(text[:end], is_marker) if end else None


def any_of(words: Collection[str]) -> str:
    """A pattern for the longest of `words` that fits."""
    choices = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
    return f"(?:{choices})" if words else "(?!)"


def _windows(text: str) -> list[str]:
    return [text[start : start + _WINDOW] for start in range(0, len(text), _WINDOW)]
