"""Turns one sequence's tokens into text as they come. It holds back half a character, and what may be a stop string."""

from collections.abc import Callable, Sequence

from gpud.engine.text.tokenizer import REPLACEMENT

_CONTEXT_TOKENS = 4


class Detokenizer:
    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int], stops: Sequence[str]) -> None:
        self.stopped = False
        self.length = 0
        """In characters, with those held back."""
        self._decode, self._stops = decode, stops
        # A token's text can depend on the one before it: SentencePiece drops a leading space at the start.
        ends = (list(prompt[-count:]) for count in range(_CONTEXT_TOKENS, 0, -1))
        self._context = next((end for end in ends if REPLACEMENT not in decode(end)), [])
        self._pending: list[int] = []
        self._held = ""

    def add(self, token: int | None, last: bool) -> str:
        """The text that is now certain."""
        self._pending += [] if token is None else [token]
        new = self._decode(self._context + self._pending)[len(self._decode(self._context)) :]
        if new.endswith(REPLACEMENT) and not last:
            return ""
        if new:
            self._context = self._pending
        self._pending = []
        self.length += len(new)

        text = self._held + new
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)[1]]
        keep = len(text) if last else min((_overlap(text, stop) for stop in self._stops), default=len(text))
        self._held = text[keep:]
        return text[:keep]


def _overlap(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    return next(start for start in range(max(len(text) - len(stop), 0), len(text) + 1) if stop.startswith(text[start:]))
