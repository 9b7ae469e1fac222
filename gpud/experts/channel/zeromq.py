"""The transport that every daemon and client has: ZeroMQ over TCP."""

import functools
import secrets
from typing import Any

import zmq

from gpud.errors import GpudError
from gpud.experts.channel.cipher import Frame
from gpud.experts.channel.messages import MAX_BYTES
from gpud.experts.channel.transport import READABLE, Disconnected

_BROKEN = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
_DONTWAIT, _MORE = int(zmq.DONTWAIT), int(zmq.SNDMORE)


@functools.cache
def context() -> "zmq.Context[zmq.Socket[bytes]]":
    shared: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    shared.set(zmq.MAX_SOCKETS, 16384)
    shared.setsockopt(zmq.LINGER, 0)
    shared.setsockopt(zmq.MAXMSGSIZE, MAX_BYTES)
    # A machine that loses power closes nothing, and a firewall forgets a connection that stays silent.
    shared.setsockopt(zmq.TCP_KEEPALIVE, 1)
    shared.setsockopt(zmq.TCP_KEEPALIVE_IDLE, 30)
    return shared


def _send(socket: "zmq.Socket[bytes]", frame: Frame) -> None:
    socket.send(frame, _DONTWAIT, len(frame) < zmq.COPY_THRESHOLD)


class ZeromqConnection:
    def __init__(self, address: str) -> None:
        self._address = address
        try:
            self.socket = context().socket(zmq.DEALER)
            self.socket.ipv6 = "[" in address
            # Each attempt to reconnect would add an event, and an idle link's full monitor blocks all of ZeroMQ.
            self.socket.reconnect_ivl = -1
            self._monitor = self.socket.get_monitor_socket(_BROKEN, f"inproc://monitor-{secrets.token_hex(8)}")
        except zmq.ZMQError as error:
            raise self._unsent(error) from None
        self._both = [(self.socket, READABLE), (self._monitor, READABLE)]
        try:
            self.socket.connect(address)
        except zmq.ZMQError as error:
            self.close()
            raise self._unsent(error) from None

    def send(self, frame: Frame) -> None:
        try:
            _send(self.socket, frame)
        except zmq.Again:
            pass  # the connection has gone, which `receive` tells
        except zmq.ZMQError as error:
            raise self._unsent(error) from None

    def receive(self) -> Frame | None:
        ready = zmq.zmq_poll(self._both, 0)
        if not ready:
            return None
        if ready[0][0] is self._monitor:
            raise Disconnected(f"the connection to {self._address} failed")
        return self.socket.recv(0, False).buffer

    def sources(self) -> list[Any]:
        return [self.socket, self._monitor]

    def close(self) -> None:
        self.socket.disable_monitor()
        self._monitor.close()
        self.socket.close()

    def _unsent(self, error: zmq.ZMQError) -> GpudError:
        return GpudError(f"cannot send to {self._address}: {error}")


class ZeromqListener:
    def __init__(self, host: str, port: int) -> None:
        self.socket = context().socket(zmq.ROUTER)
        self.socket.ipv6 = ":" in host
        self.socket.rcvhwm = 2  # a link carries one call at a time; by default a stranger could park 1,000 here
        self.socket.sndhwm = 4  # and as many replies that it never reads
        try:
            self.socket.bind(f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}")
        except zmq.ZMQError as error:
            self.socket.close()
            raise GpudError(f"cannot open the channel on {host} port {port}: {error.strerror}") from None
        self.port = int(self.socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self._own = [(self.socket, READABLE)]

    def receive(self) -> tuple[bytes, Frame] | None:
        if not zmq.zmq_poll(self._own, 0):
            return None
        sender, frame = self.socket.recv(), self.socket.recv(0, False)
        more = frame.more
        while more:  # no caller sends these
            more = self.socket.recv(0, False).more
        return sender, frame.buffer

    def send(self, receiver: bytes, frame: Frame) -> None:
        self.socket.send(receiver, _MORE)
        _send(self.socket, frame)

    def sources(self) -> list[Any]:
        return [self.socket]

    def close(self) -> None:
        self.socket.close()
