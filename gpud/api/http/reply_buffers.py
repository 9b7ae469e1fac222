"""waitress copies a reply into a buffer and out again, and its loop spins while a request's thread sends from there."""

import contextlib
from typing import Any

from waitress.channel import HTTPChannel


class DirectChannel(HTTPChannel):
    """A connection that buffers only what its socket will not take at once."""

    def write_soon(self, data: Any) -> int:
        sent = 0
        with self.outbuf_lock, contextlib.suppress(OSError):  # waitress deals with a broken socket below
            if isinstance(data, bytes) and self.connected and not self.total_outbufs_len:
                sent = self.send(data, do_close=False)
                data = data[sent:]
        return sent + super().write_soon(data)
