"""A daemon's usage entries on its own disk, so that they outlive it until the controller has stored them."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

from gpud.errors import Invalid
from gpud.protocol import wire
from gpud.protocol.usage import UsageEntry
from gpud.tokens import write_private

log = logging.getLogger(__name__)

JOURNAL = "usage.jsonl"
PATIENCE_SECONDS = 0.1
"""How long a request waits for the file while the disk is slow. The ledger's thread then writes in its place."""
GROWTH_BYTES = 2**20
"""Once this much has been appended, the file is written anew, without the entries that were superseded."""


class Journal:
    """A file with an entry on each line. An append only reaches the kernel, which is enough to survive `kill -9`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._appended_bytes = GROWTH_BYTES if path.exists() else 0
        self._failure = ""

    def read(self) -> list[UsageEntry]:
        """A power cut or a full disk may have left a line incomplete."""
        entries = []
        for line in self._path.read_bytes().split(b"\n") if self._path.exists() else []:
            with contextlib.suppress(Invalid):
                entries.append(wire.decode(line, UsageEntry))
        return entries

    def append(self, entries: Iterable[UsageEntry]) -> bool:
        """Returns whether they were written."""
        if not self._lock.acquire(timeout=PATIENCE_SECONDS):
            return False
        try:
            with open(self._path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                self._appended_bytes += file.write(_lines(entries))
            self._failure = ""
        except OSError as error:
            if str(error) != self._failure:
                log.error("cannot write %s, so usage is lost if this daemon dies: %s", self._path, error.strerror)
            self._failure = str(error)
        finally:
            self._lock.release()
        return not self._failure

    def compact(self, current: Callable[[], Iterable[UsageEntry]]) -> None:
        if self._appended_bytes >= GROWTH_BYTES:
            with self._lock:
                write_private(self._path, _lines(current()))
                self._appended_bytes = 0


def _lines(entries: Iterable[UsageEntry]) -> bytes:
    """Each begins with a line break, which ends an incomplete one before it."""
    return b"".join(b"\n" + wire.encode(entry) for entry in entries)
