"""What the channel needs of a way to move frames. A transport knows nothing of keys, deadlines or experts."""

import os
import threading
import time
from collections.abc import Iterable
from typing import Any, Protocol

import zmq

from gpud.errors import GpudError
from gpud.experts.channel.cipher import Frame

SPIN_SECONDS = 0.0025
_CORE_LOST, _REST_SECONDS = 0.0015, 0.05
READABLE = int(zmq.POLLIN)


class Disconnected(GpudError):
    """The other end refused the connection, or closed it."""


class Connection(Protocol):
    """A caller's end. No method waits for the peer, and once it is broken they raise a GpudError."""

    def send(self, frame: Frame) -> None: ...

    def receive(self) -> Frame | None: ...

    def sources(self) -> list[Any] | None:
        """The sockets or descriptors to sleep on after `receive` gave nothing, or None if it must be called again."""

    def close(self) -> None: ...


class Listener(Protocol):
    """A worker's end of all its callers' connections. One thread uses it, and no method waits for a caller."""

    def receive(self) -> tuple[Any, Frame] | None:
        """A frame, after its sender."""

    def send(self, receiver: Any, frame: Frame) -> None:
        """The frame is dropped if that sender has gone."""

    def sources(self) -> list[Any] | None: ...

    def close(self) -> None: ...


class _ThisThread(threading.local):
    rests_until = 0.0


_thread = _ThisThread()


class Spin:
    """Between a step's layers both ends poll for a moment before they sleep, as waking a core costs more than a hop.

    On a core that others want, polling loses whole time slices, and a sleeper is woken first. So it then rests.
    """

    def __init__(self) -> None:
        now = time.monotonic()
        self._until = now + SPIN_SECONDS if now > _thread.rests_until else 0.0

    def again(self) -> bool:
        """Lets the transport's own thread run, and tells whether to poll once more."""
        before = time.monotonic()
        if before > self._until:
            return False
        os.sched_yield()
        if time.monotonic() - before > _CORE_LOST:
            _thread.rests_until = time.monotonic() + _REST_SECONDS
        return True


def sleep_on(ends: Iterable[Connection | Listener], seconds: float, *descriptors: int) -> None:
    """Until there may be something to receive, or one of the descriptors can be read."""
    sources: list[Any] = list(descriptors)
    for end in ends:
        if (own := end.sources()) is None:
            return
        sources += own
    zmq.zmq_poll([(source, READABLE) for source in sources], int(1000 * seconds))
