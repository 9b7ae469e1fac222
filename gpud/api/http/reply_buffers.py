"""waitress copies a whole reply into a buffer and out again, and its loop spins while a thread sends from there."""

import contextlib
import select
from typing import Any

from waitress.channel import HTTPChannel

KEEPING_UP_MILLISECONDS = 50
"""A large reply goes round the buffer for as long as its reader makes room within this time."""


class DirectChannel(HTTPChannel):
    """A connection that buffers only what its socket will not take at once, and little of that.

    The rest makes the request's thread wait, so a reply that is not being read still counts as an open request.
    """

    held_back = b""
    """Goes out at the front of the next write."""

    def write_soon(self, data: Any) -> int:
        if not isinstance(data, bytes):
            return super().write_soon(data)
        data, self.held_back = self.held_back + data, b""
        rest, most = memoryview(data), self.adj.outbuf_high_watermark
        while True:
            with self.outbuf_lock, contextlib.suppress(OSError):  # waitress deals with a broken socket below
                if self.connected and not self.total_outbufs_len:
                    rest = rest[self.send(rest, do_close=False) :]  # type: ignore[arg-type]
            if rest and len(data) > most and self._has_room_soon():
                continue
            super().write_soon(bytes(rest[:most]))  # which waits while the buffer is above the watermark
            rest = rest[most:]
            if not rest:
                return len(data)

    def _has_room_soon(self) -> bool:
        if (line := self._fileno) is None or self.total_outbufs_len or not self.connected:  # type: ignore[attr-defined]
            return False
        watch = select.poll()
        watch.register(line, select.POLLOUT)
        return watch.poll(KEEPING_UP_MILLISECONDS) == [(line, select.POLLOUT)]
