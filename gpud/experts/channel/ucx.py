"""The optional transport: UCX, which takes RDMA where both ends have it, and otherwise shared memory or TCP.

A connection begins on a plain TCP socket, over which the ends trade their UCX addresses. That socket then stays open as
a lifeline: its closing tells either end at once that the other has gone, which shared memory and RDMA would not.
"""

import contextlib
import errno
import hmac
import os
import secrets
import select
import socket
import threading
import time
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np

from gpud.errors import GpudError, Invalid
from gpud.experts.channel.cipher import Frame
from gpud.experts.channel.messages import MAX_BYTES
from gpud.experts.channel.transport import Disconnected
from gpud.protocol.wire import Endpoint, UcxEndpoint

_DEFAULTS = {
    # The UCX in the wheel has no driver for RDMA. The system's has.
    "RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY": "true",
    # Frames are in host memory, and a CUDA context would take from a GPU's budget.
    "UCX_TLS": "^cuda",
    "UCX_RNDV_FRAG_MEM_TYPE": "host",
    # A step's frames go out at once, without a handshake that would need the sender while it computes.
    "UCX_RNDV_THRESH": "256k",
    # Signals stay the daemon's.
    "UCX_ERROR_SIGNALS": "",
    "UCX_DEBUG_SIGNO": "0",
    "UCX_WARN_UNUSED_ENV_VARS": "n",
}
_TRANSPORT_SETTINGS = {"MM_ERROR_HANDLING": "y"}
"""Without this, endpoints that survive their peer's death use no shared memory."""
_OK = 0
_GREETING_BYTES = 2**16
_MOST_UNGREETED = 64
_MOST_UNREAD = 4
"""Replies to one connection, which should carry one call at a time."""
_PUSH_SECONDS = 0.01
"""Over TCP a large frame moves only while its sender tends it, so a caller does, before it turns to its own work."""


class Ucx:
    """The library, loaded. Its context is not safe for several threads, so whoever uses any part holds the `lock`."""

    def __init__(self) -> None:
        before = dict(os.environ)
        os.environ.update(_DEFAULTS | before)
        try:
            from ucxx._lib import arr, libucxx

            self.context = libucxx.UCXContext(_TRANSPORT_SETTINGS, (libucxx.Feature.TAG, libucxx.Feature.WAKEUP))
        except ModuleNotFoundError:
            raise Invalid('channel = "ucx" needs UCX: pip install "gpud[ucx]", or set channel = "zeromq"') from None
        except Exception as error:
            raise GpudError(f'cannot start UCX: {error}; mend that, or set channel = "zeromq"') from None
        finally:  # UCX has read them, and an engine that this worker starts may have a UCX of its own
            for name in os.environ.keys() - before.keys():
                del os.environ[name]
        self.library, self.array = libucxx, arr.Array
        self.lock = threading.RLock()


class _Transfer(NamedTuple):
    request: Any
    buffer: Any
    """UCX uses it until the request is completed."""
    tag: int


def _take_completed(transfers: list[_Transfer]) -> _Transfer | None:
    for n, transfer in enumerate(transfers):
        if transfer.request.completed:
            return transfers.pop(n)
    return None


class _Mailbox:
    """A UCX worker, with its frames on their way in and out. A frame's tag names its connection."""

    def __init__(self, ucx: Ucx) -> None:
        self._library, self._array = ucx.library, ucx.array
        self._worker = ucx.library.UCXWorker(ucx.context)
        self._worker.init_blocking_progress_mode()
        self.address = bytes(self._worker.address)
        self._any_tag = ucx.library.UCXXTag(0), ucx.library.UCXXTagMask(0), True
        self._endpoints: dict[int, tuple[Any, Any]] = {}
        self._incoming: list[_Transfer] = []
        self._outgoing: list[_Transfer] = []

    def open(self, tag: int, address: bytes) -> None:
        there = self._library.UCXAddress.create_from_buffer(address)
        endpoint = self._library.UCXEndpoint.create_from_worker_address(self._worker, there, True)
        self._endpoints[tag] = endpoint, self._library.UCXXTag(tag)

    def shut(self, tag: int) -> None:
        if tag in self._endpoints:
            self._endpoints.pop(tag)[0].close_blocking()

    def send(self, tag: int, frame: Frame) -> None:
        endpoint, label = self._endpoints[tag]
        request = endpoint.tag_send(self._array(frame), label)
        if not request.completed:
            self._outgoing.append(_Transfer(request, frame, tag))

    def unsent(self, tag: int) -> int:
        """Moves the frames on, and counts those that have yet to leave."""
        if not self._outgoing:
            return 0
        self._worker.progress_once()
        return sum(transfer.tag == tag and not transfer.request.completed for transfer in self._outgoing)

    def receive(self) -> tuple[int, Frame | None] | None:
        """A tag and its frame, or None for a frame if its connection has failed."""
        worker = self._worker
        worker.progress_once()
        probe = worker.tag_probe(*self._any_tag)
        if probe.matched:
            tag = probe.sender_tag.value
            wanted = tag in self._endpoints and probe.length <= MAX_BYTES
            buffer = np.empty(probe.length if wanted else 0, np.uint8)  # one that is too short discards the frame
            self._incoming.append(_Transfer(worker.tag_recv_with_handle(self._array(buffer), probe), buffer, tag))
        if self._incoming and (arrived := _take_completed(self._incoming)):
            return arrived.tag, arrived.buffer.data if arrived.request.status == _OK else None
        if self._outgoing and (left := _take_completed(self._outgoing)) and left.request.status != _OK:
            return left.tag, None
        return None

    def sources(self) -> list[Any] | None:
        self._worker.progress()
        done = any(transfer.request.completed for transfer in self._incoming + self._outgoing)
        if done or self._worker.tag_probe(*self._any_tag[:2]).matched or not self._worker.arm():
            return None
        return [self._worker.epoll_file_descriptor]

    def close(self) -> None:
        for tag in list(self._endpoints):
            self.shut(tag)
        self._worker.cancel_inflight_requests()
        self._worker.progress()
        del self._worker, self._incoming, self._outgoing


class _Lifeline:
    """A connection's TCP socket. Each end sends one greeting on it: a length, a signature, the tag and its address."""

    def __init__(self, line: socket.socket, ticket: bytes) -> None:
        self.socket, self._ticket = line, ticket
        self.tag: int | None = None
        """Once the other end has greeted."""
        self._heard = b""
        line.setblocking(False)
        line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)

    def greet(self, tag: int, address: bytes) -> None:
        text = tag.to_bytes(8, "little") + address
        self.socket.sendall(len(text).to_bytes(4, "little") + hmac.digest(self._ticket, text, "sha256") + text)

    def listen(self) -> bytes | None:
        """The other end's address, when its greeting is whole. Raises an OSError if the line is cut or misused."""
        try:
            data = self.socket.recv(_GREETING_BYTES)
        except BlockingIOError:
            return None
        self._heard += data
        length = int.from_bytes(self._heard[:4], "little")
        if not data or self.tag is not None or length > _GREETING_BYTES:
            raise ConnectionResetError(errno.ECONNRESET, "the other end has closed it")
        signature, text = self._heard[4:36], self._heard[36:]
        if len(signature) < 32 or len(text) < length:
            return None
        if not hmac.compare_digest(signature, hmac.digest(self._ticket, text, "sha256")):
            raise PermissionError(errno.EACCES, "another process answers there")
        self.tag = int.from_bytes(text[:8], "little")
        return text[8:]


class UcxConnection:
    """It has a UCX worker of its own, so that a thread can sleep on it, and closing leaves no late reply behind."""

    def __init__(self, ucx: Ucx, endpoint: Endpoint) -> None:
        assert endpoint.ucx
        host, port = urlsplit(endpoint.address).hostname, endpoint.ucx.port
        self._ucx, self._name = ucx, f"UCX on {host} port {port}"
        self._tag, self._greeted = secrets.randbits(63), False
        self._failure = ""
        """Of a send. As with ZeroMQ, `receive` tells of it."""
        self._waiting: list[Frame] = []
        """Frames that were sent before the other end greeted."""
        self._errors = OSError, ucx.library.UCXError
        try:
            family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            with ucx.lock:
                self._mailbox = _Mailbox(ucx)
            self._line = _Lifeline(socket.socket(family, kind), endpoint.ucx.ticket)
        except self._errors as error:
            raise GpudError(f"cannot send to {self._name}: {error}") from None
        self._line.socket.connect_ex(address)
        self._poll = select.poll()
        self._poll.register(self._line.socket, select.POLLOUT)

    def send(self, frame: Frame) -> None:
        if self._line.tag is None:
            self._waiting.append(frame)
            return
        try:
            with self._ucx.lock:
                self._mailbox.send(self._tag, frame)
            until = time.monotonic() + _PUSH_SECONDS
            while self._is_sending() and time.monotonic() < until:
                os.sched_yield()
        except self._errors as error:
            self._failure = str(error)

    def receive(self) -> Frame | None:
        if self._failure:
            raise self._failed(self._failure)
        try:
            with self._ucx.lock:
                arrival = self._mailbox.receive()
                if arrival is None and self._poll.poll(0):
                    self._tend_line()
        except self._errors as error:
            raise self._failed(error) from None
        if arrival and arrival[1] is None:
            raise self._failed("a frame was lost")
        return arrival[1] if arrival else None

    def sources(self) -> list[Any] | None:
        if not self._greeted:
            self._poll.poll(1)  # connecting makes the socket writable, and callers sleep only until one is readable
            return None
        with self._ucx.lock:
            own = self._mailbox.sources()
        return own and [*own, self._line.socket.fileno()]

    def close(self) -> None:
        self._line.socket.close()
        with self._ucx.lock:
            self._mailbox.close()

    def _is_sending(self) -> bool:
        with self._ucx.lock:
            return self._mailbox.unsent(self._tag) > 0

    def _tend_line(self) -> None:
        if not self._greeted:
            self._line.greet(self._tag, self._mailbox.address)
            self._poll.modify(self._line.socket, select.POLLIN)
            self._greeted = True
        elif address := self._line.listen():
            self._mailbox.open(self._tag, address)
            while self._waiting:
                self._mailbox.send(self._tag, self._waiting.pop(0))

    def _failed(self, cause: object) -> Disconnected:
        return Disconnected(f"the connection to {self._name} failed: {cause}")


class UcxListener:
    def __init__(self, ucx: Ucx, host: str) -> None:
        try:
            self._socket = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise GpudError(f"cannot open the channel for UCX on {host}: {error.strerror}") from None
        self._socket.setblocking(False)
        self.endpoint = UcxEndpoint(port=self._socket.getsockname()[1], ticket=secrets.token_bytes(32))
        self._ucx, self._errors = ucx, (OSError, ucx.library.UCXError)
        with ucx.lock:
            self._mailbox = _Mailbox(ucx)
        self._lines: dict[int, _Lifeline] = {}
        """By descriptor."""
        self._callers: dict[int, _Lifeline] = {}
        """Those that have greeted, by tag."""
        self._events = select.epoll()
        self._events.register(self._socket, select.EPOLLIN)

    def receive(self) -> tuple[int, Frame] | None:
        with self._ucx.lock:
            arrival = self._mailbox.receive()
            if arrival is None:
                for descriptor, _ in self._events.poll(0, 16):
                    self._tend(descriptor)
                return None
            tag, frame = arrival
            if tag in self._callers and frame is None:
                self._drop(self._callers[tag])
        return (tag, frame) if tag in self._callers and frame is not None else None

    def send(self, receiver: int, frame: Frame) -> None:
        with self._ucx.lock:
            if line := self._callers.get(receiver):
                try:
                    self._mailbox.send(receiver, frame)
                except self._errors:
                    self._drop(line)
                if self._mailbox.unsent(receiver) > _MOST_UNREAD:  # it calls, and reads no replies
                    self._drop(line)

    def sources(self) -> list[Any] | None:
        with self._ucx.lock:
            own = self._mailbox.sources()
        return own and [*own, self._events.fileno()]

    def reset(self) -> None:
        """Close every caller's connection. Any thread may do this."""
        with self._ucx.lock:
            for line in list(self._lines.values()):
                self._drop(line)

    def close(self) -> None:
        self.reset()
        self._socket.close()
        self._events.close()
        with self._ucx.lock:
            self._mailbox.close()

    def _tend(self, descriptor: int) -> None:
        if descriptor == self._socket.fileno():
            self._accept()
        elif line := self._lines.get(descriptor):
            try:
                if (address := line.listen()) and line.tag is not None:
                    self._callers[line.tag] = line
                    self._mailbox.open(line.tag, address)
                    line.greet(line.tag, self._mailbox.address)
            except self._errors:
                self._drop(line)

    def _accept(self) -> None:
        ungreeted = [line for line in self._lines.values() if line.tag is None]
        if len(ungreeted) >= _MOST_UNGREETED:
            self._drop(ungreeted[0])
        with contextlib.suppress(BlockingIOError, ConnectionError):
            line = _Lifeline(self._socket.accept()[0], self.endpoint.ticket)
            self._lines[line.socket.fileno()] = line
            self._events.register(line.socket, select.EPOLLIN)

    def _drop(self, line: _Lifeline) -> None:
        if self._lines.pop(line.socket.fileno(), None):
            self._events.unregister(line.socket)
            line.socket.close()
        if line.tag in self._callers:
            del self._callers[line.tag]
            self._mailbox.shut(line.tag)
