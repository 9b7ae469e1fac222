"""The one way by which a daemon opens a connection to another of its pool."""

import contextlib
import http.client
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from gpud import tls
from gpud.errors import Unavailable
from gpud.http import Client, Pin, unreachable

IDLE_SECONDS = 60.0
"""How long a connection is kept for another call. The other end keeps it for twice as long."""
MOST_IDLE = 256
_SHORT_BYTES = 2**17


class _Idle(NamedTuple):
    callee: tuple[str, Pin | None]
    line: socket.socket
    since: float


class PeerConnection(http.client.HTTPConnection):
    """For one call. If its reply was read to the end, closing it keeps the line for the next call."""

    def __init__(self, address: str, line: socket.socket, keep: Callable[[socket.socket], None]) -> None:
        super().__init__(address)
        self.sock, self.auto_open = line, 0  # a line that it opened by itself would not be encrypted
        self._line, self._keep, self._closing = line, keep, threading.Lock()
        self._is_kept = self._is_cut = False
        self._gathered: list[bytes] | None = None
        self._reply: _Reply | None = None

    def connect(self) -> None:
        """It is connected already."""

    def request(self, *arguments: Any, **options: Any) -> None:
        """The head and a short body go in one piece, which spares the other end a wake-up."""
        self._gathered = []
        super().request(*arguments, **options)
        pieces, self._gathered = self._gathered, None
        for piece in pieces if sum(map(len, pieces)) > _SHORT_BYTES else [b"".join(pieces)]:
            self.send(piece)

    def send(self, data: Any) -> None:
        if self._gathered is None:
            super().send(data)
        else:
            self._gathered.append(data)

    def getresponse(self) -> http.client.HTTPResponse:
        self.response_class = _Reply
        reply = super().getresponse()
        assert isinstance(reply, _Reply)
        self._reply = reply
        return reply

    def cut(self) -> None:
        """Ends the call from any thread. Once it is closed, this does nothing."""
        with self._closing, contextlib.suppress(OSError):
            self._is_cut = True
            if not self._is_kept:  # `sock` is None while a reply is read that ends with its connection
                self._line.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._closing:
            if self.sock and self._reply and self._reply.is_whole and not self._is_cut:
                self.sock, self._is_kept = None, True
                self._keep(self._line)
            super().close()


class _Reply(http.client.HTTPResponse):
    """Knows whether all of it was read, which `isclosed` does not tell from a reply that was dropped or broke off."""

    _has_last_chunk = False

    @property
    def is_whole(self) -> bool:
        return self._has_last_chunk or self.length == 0

    def _read_and_discard_trailer(self) -> None:
        super()._read_and_discard_trailer()  # type: ignore[misc]
        self._has_last_chunk = True


class Dialer:
    """With tokens on, a call is encrypted and reaches only the daemon that is meant. Its token says who calls.

    `daemon` is a worker's id, or `tls.CONTROLLER`. `address` is HOST:PORT.
    """

    def __init__(self, authority: Callable[[], str | None] = lambda: None) -> None:
        """`authority` gives the pool's certificate: None while tokens are off, and empty while it is not known."""
        self._authority = authority
        self._idle: deque[_Idle] = deque()
        self._lock = threading.Lock()

    def client(self, address: str, daemon: int, token: str, timeout: float = 60.0) -> Client:
        return Client(address, token, timeout, self._pin(daemon))

    def connect(self, address: str, daemon: int, timeout: float = 3.0) -> PeerConnection:
        """For calls whose delay counts, or that must be cut. If this raises, nothing was sent."""
        callee = address, self._pin(daemon)
        line = self._take_idle(callee) or _open(*callee, timeout)
        line.settimeout(timeout)
        return PeerConnection(address, line, lambda line: self._keep(callee, line))

    def _pin(self, daemon: int) -> Pin | None:
        authority = self._authority()
        if authority is None:
            return None
        if not authority:
            raise Unavailable("this worker calls no other until the controller has given it a certificate")
        return Pin(tls.trusting(authority), tls.daemon_name(daemon))

    def _keep(self, callee: tuple[str, Pin | None], line: socket.socket) -> None:
        with self._lock:
            self._idle.append(_Idle(callee, line, time.monotonic()))
            if len(self._idle) > MOST_IDLE:
                self._idle.popleft().line.close()

    def _take_idle(self, callee: tuple[str, Pin | None]) -> socket.socket | None:
        with self._lock:
            while self._idle and self._idle[0].since < time.monotonic() - IDLE_SECONDS:
                self._idle.popleft().line.close()
            for idle in [idle for idle in reversed(self._idle) if idle.callee == callee]:
                self._idle.remove(idle)
                if _is_silent(idle.line):
                    return idle.line
                idle.line.close()
        return None


def _open(address: str, pin: Pin | None, timeout: float) -> socket.socket:
    try:
        plain = http.client.HTTPConnection(address, timeout=timeout)
        plain.connect()
        line: socket.socket = plain.sock
        return pin.context.wrap_socket(line, server_hostname=pin.name) if pin else line
    except (OSError, http.client.HTTPException) as error:
        raise unreachable(address, error) from None


def _is_silent(line: socket.socket) -> bool:
    """An idle line has something to read only if the other end has closed it."""
    watch = select.poll()
    watch.register(line, select.POLLIN)
    return not watch.poll(0)
