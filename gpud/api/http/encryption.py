"""TLS on the port that also speaks plain HTTP. It runs in waitress's own loop, and never waits for a client."""

import contextlib
import functools
import ssl
import time
from collections.abc import Callable
from typing import Any

from waitress.task import WSGITask

from gpud.api.http.reply_buffers import DirectChannel

HANDSHAKE_SECONDS = 30
_HANDSHAKE_RECORD = b"\x16"
"""How every TLS connection begins, and no HTTP request."""
_PIECE_BYTES = 2**17


def choosing(context_for: Callable[[str], ssl.SSLContext | None]) -> ssl.SSLContext:
    """A context that takes its certificate from another, by the name that the client asks for."""

    def choose(session: Any, name: str | None, _: object) -> int | None:
        chosen = context_for(name or "")
        if chosen is None:
            return ssl.ALERT_DESCRIPTION_HANDSHAKE_FAILURE
        session.context = chosen
        return None

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.options |= ssl.OP_NO_RENEGOTIATION | ssl.OP_NO_TICKET
    context.num_tickets = 0
    context.sni_callback = choose
    return context


class _Session:
    """One connection's TLS, between buffers."""

    def __init__(self, context: ssl.SSLContext) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._unsent = memoryview(b"")
        self.deadline: float | None = time.monotonic() + HANDSHAKE_SECONDS
        """None once the handshake is done."""
        self.has_ended = False

    @property
    def is_blocked(self) -> bool:
        """Whether the last flush left something. It may be asked without the lock."""
        return bool(self._unsent)

    def decrypt(self, data: bytes) -> bytes:
        self._incoming.write(data)
        pieces = []
        try:
            if self.deadline is not None:
                self._tls.do_handshake()
                self.deadline = None
            while self._incoming.pending and not self.has_ended:
                pieces.append(self._tls.read(_PIECE_BYTES))
                self.has_ended = not pieces[-1]
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError:  # the client learns why from the alert
            self.has_ended = True
        return b"".join(pieces)

    def encrypt(self, data: memoryview) -> int:
        return self._tls.write(data[:_PIECE_BYTES])

    def say_goodbye(self) -> None:
        with contextlib.suppress(ssl.SSLError):  # the client's own goodbye is not waited for
            self._tls.unwrap()

    def flush(self, send: Callable[[Any], int]) -> bool:
        """Returns whether `send` took everything."""
        while self._unsent or self._outgoing.pending:
            self._unsent = self._unsent or memoryview(self._outgoing.read())
            self._unsent = self._unsent[send(self._unsent) :]
            if self._unsent:
                return False
        return True


class _Task(WSGITask):
    def write(self, data: bytes) -> None:
        """The head goes in one piece with a short first chunk, which spares the reader a wake-up."""
        begins_body = not self.wrote_header and self.has_body and self.content_length != 0
        if begins_body and 0 < len(data) <= _PIECE_BYTES:
            channel: Any = self.channel
            channel.held_back, self.wrote_header = self.build_response_header(), True
        super().write(data)

    def set_close_on_finish(self) -> None:
        """waitress closes the connection after every stream, which would cost the next request a handshake."""
        request: Any = self.request
        begins_stream = self.chunked_response and not self.wrote_header and request.command != "HEAD"
        if not (begins_stream and (request.url_scheme == "https" or request.path.startswith("/api/v1/tokens"))):
            super().set_close_on_finish()


class EncryptingChannel(DirectChannel):
    """A connection that is encrypted if its first byte asks for that. `outbuf_lock` also guards the session."""

    task_class = _Task

    def __init__(self, context: ssl.SSLContext | None, *arguments: Any, **options: Any) -> None:
        self._context = context
        """Until the first byte has come."""
        self._session: _Session | None = None
        self._encrypted_ahead = 0
        """Bytes that are in the session's output already, and that waitress will offer again."""
        super().__init__(*arguments, **options)

    @property
    def scheme(self) -> str:
        return "https" if self._session else "http"

    def end_slow_handshake(self, now: float) -> None:
        if self._session and self._session.deadline is not None and now > self._session.deadline:
            self.handle_close()

    def received(self, data: bytes) -> bool:
        if self._context and data.startswith(_HANDSHAKE_RECORD):
            self._session = _Session(self._context)
        self._context = None
        if not self._session:
            return super().received(data)
        with self.outbuf_lock:
            data = self._session.decrypt(data)
        self._flush_session()
        if self._session.has_ended:
            self.handle_close()
        return self.connected and super().received(data)

    def send(self, data: Any, do_close: bool = True) -> int:
        """Counts bytes as sent only once the socket has them, so that waitress waits and closes as without TLS."""
        send = functools.partial(super().send, do_close=do_close)
        if not self._session:
            return send(data)
        offered, sent = memoryview(data), 0
        with self.outbuf_lock:  # a request's thread may come here between the session's end and the connection's
            while self._session.flush(send) and sent < len(offered) and not self._session.has_ended:
                if self._encrypted_ahead:
                    count = min(self._encrypted_ahead, len(offered) - sent)
                    sent, self._encrypted_ahead = sent + count, self._encrypted_ahead - count
                else:
                    self._encrypted_ahead = self._session.encrypt(offered[sent:])
        return sent

    def readable(self) -> bool:
        return super().readable() and not self._is_backed_up()

    def writable(self) -> bool:
        return super().writable() or self._is_backed_up()

    def handle_write(self) -> None:
        if self._is_backed_up():
            self._flush_session()
        if self.socket:
            super().handle_write()

    def handle_close(self) -> None:
        with self.outbuf_lock, contextlib.suppress(OSError):
            if self._session and self.socket and not self._session.has_ended:
                self._session.has_ended = True
                self._session.say_goodbye()
                self._session.flush(self.socket.send)
        super().handle_close()

    def _is_backed_up(self) -> bool:
        """With the session's own messages. A reply's bytes are waitress's to flush."""
        return self._session is not None and not self._encrypted_ahead and self._session.is_blocked

    def _flush_session(self) -> None:
        if not self._session:
            return
        try:
            with self.outbuf_lock:
                self._session.flush(super().send)
        except OSError:
            self.handle_close()
