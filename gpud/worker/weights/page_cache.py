"""A fetched weight is in a device's memory once it is loaded, so the kernel's copy of its file only takes room."""

import contextlib
import os
import threading
from pathlib import Path
from queue import SimpleQueue


class PageCacheRelease:
    """Has files written out and dropped from memory, on a thread that a slow disk may hold up.

    The next fetch then reuses those pages, which is faster than taking fresh ones and pushes nothing else out.
    """

    def __init__(self) -> None:
        self._files: SimpleQueue[Path] = SimpleQueue()
        threading.Thread(target=self._run, name="page-cache", daemon=True).start()

    def add(self, file: Path) -> None:
        self._files.put(file)

    def _run(self) -> None:
        while True:
            batch = [self._files.get(), *(self._files.get() for _ in range(self._files.qsize()))]
            for wait in (False, True):  # the first round starts all writes, so that they overlap
                for file in batch:
                    _drop(file, wait)


def _drop(file: Path, wait: bool) -> None:
    """The kernel keeps pages that are not written yet."""
    with contextlib.suppress(OSError), file.open("rb", buffering=0) as stream:
        if wait:
            os.fdatasync(stream)
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
