"""The last lines that an outside engine wrote, through all its restarts."""

import json
import re
import threading
from collections import deque
from collections.abc import Iterable
from typing import IO

from gpud.protocol.records import HIDDEN, Logs

MOST_CHARACTERS = 2**20
LONGEST_LINE = 2**16
SHORTEST_SECRET = 4
"""Hiding every `1` would protect nothing, and ruin the log."""
_CONTROLS = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0a-\x1f\x7f-\x9f]")


class EngineLog:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lines: deque[str] = deque()
        self._size = self._count = 0

    def add(self, line: str) -> None:
        """Without what would act on the reader's terminal."""
        line = _CONTROLS.sub("", line)
        with self._lock:
            self._lines.append(line)
            self._size, self._count = self._size + _cost(line), self._count + 1
            while self._size > MOST_CHARACTERS:
                self._size -= _cost(self._lines.popleft())

    def capture(self, stream: IO[str], secrets: "Secrets") -> None:
        """Until the stream ends."""
        inside = False
        while line := stream.readline(LONGEST_LINE):
            cut = len(line) == LONGEST_LINE and not line.endswith("\n")
            if not inside:  # a line is kept whole or not at all, since a cut could fall inside a secret
                self.add("[a very long line is left out]" if cut else secrets.hide(_CONTROLS.sub("", line)))
            inside = cut

    def read(self, after: int = 0, tail: int | None = None) -> Logs:
        with self._lock:
            lines, count = list(self._lines), self._count
        wanted = count - after if after <= count else count  # the worker has restarted, and counts afresh
        wanted = min(wanted, len(lines), count if tail is None else tail)
        return Logs(lines[len(lines) - wanted :], count)


class Secrets:
    def __init__(self, values: Iterable[str]) -> None:
        lines = {_CONTROLS.sub("", line).strip() for value in values for line in value.splitlines()}
        # Programs also print their environment as a quoted structure.
        forms = {line for line in lines if len(line) >= SHORTEST_SECRET}
        forms |= {quote(line)[1:-1] for line in forms for quote in (repr, json.dumps)}
        self._pattern = re.compile("|".join(map(re.escape, sorted(forms, key=len, reverse=True))) or "(?!)")

    def hide(self, text: str) -> str:
        return self._pattern.sub(HIDDEN, text)


def _cost(line: str) -> int:
    """An empty line takes memory too."""
    return len(line) + 64
