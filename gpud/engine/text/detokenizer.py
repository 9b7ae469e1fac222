"""From tokens to text, as they come."""

from collections.abc import Callable, Sequence

from gpud.engine.text.tokenizer import REPLACEMENT

_CONTEXT_TOKENS = 4
"""Enough for any character."""
_MOST_TOKENS = 32
"""That are decoded together. A model can write any number of bytes that never make a character."""


class Detokenizer:
    """Turns one sequence's tokens into text. It holds back half a character, and what may be a stop string."""

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int], stops: Sequence[str]) -> None:
        self.stop_string: str | None = None
        """The one that has ended the text."""
        self.length = 0
        """In characters, with those held back."""
        self._decode, self._stops = decode, stops
        # A token's text can depend on the one before it: SentencePiece drops a leading space at the start.
        ends = (list(prompt[-count:]) for count in range(_CONTEXT_TOKENS, 0, -1))
        self._context = next((end for end in ends if REPLACEMENT not in decode(end)), [])
        self._given = len(decode(self._context))
        """How much of the context's text is not new."""
        self._pending: list[int] = []
        self._held = ""

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def add(self, token: int | None, last: bool) -> str:
        """The text that is now certain."""
        if token is not None:
            self._pending.append(token)
        new = self._whole_characters(last)
        self.length += len(new)
        text = self._held + new
        found = [(text.index(stop) + len(stop), text.index(stop)) for stop in self._stops if stop in text]
        if found:
            end, start = min(found)
            self.stop_string = text[start:end]
            return text[:start]
        certain = len(text) if last else self._start_of_possible_stop(text)
        self._held = text[certain:]
        return text[:certain]

    def _whole_characters(self, last: bool) -> str:
        new = self._decode(self._context + self._pending)[self._given :]
        if new.endswith(REPLACEMENT) and not last:
            if len(self._pending) < _MOST_TOKENS:
                return ""
            new, self._context = new[:-1], self._pending[-_CONTEXT_TOKENS:]
            self._given = max(len(self._decode(self._context)) - 1, 0)
        elif new:
            self._context = self._pending
            self._given = len(self._decode(self._context))
        self._pending = []
        return new

    def _start_of_possible_stop(self, text: str) -> int:
        for start in range(len(text) if self._stops else 0):
            end = text[start:]
            if any(stop.startswith(end) for stop in self._stops):
                return start
        return len(text)
