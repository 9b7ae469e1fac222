"""What the channel needs of a way to move frames. A transport knows nothing of keys, deadlines or experts."""

from collections.abc import Iterable
from typing import Any, Protocol

import zmq

from gpud.errors import GpudError
from gpud.experts.channel.cipher import Frame

SPIN_SECONDS = 0.0025
"""Between a step's layers both ends poll for so long before they sleep, as waking a core costs more than a hop."""
READABLE = int(zmq.POLLIN)


class Disconnected(GpudError):
    """The other end refused the connection, or closed it."""


class Connection(Protocol):
    """A caller's end. No method waits for the peer, and once it is broken they raise a GpudError."""

    def send(self, frame: bytes) -> None: ...

    def receive(self) -> Frame | None: ...

    def sources(self) -> list[Any] | None:
        """The sockets or descriptors to sleep on after `receive` gave nothing, or None if it must be called again."""

    def close(self) -> None: ...


class Listener(Protocol):
    """A worker's end of all its callers' connections. One thread uses it, and no method waits for a caller."""

    def receive(self) -> tuple[Any, Frame] | None:
        """A frame, after its sender."""

    def send(self, receiver: Any, frame: bytes) -> None:
        """The frame is dropped if that sender has gone."""

    def sources(self) -> list[Any] | None: ...

    def close(self) -> None: ...


def sleep_on(ends: Iterable[Connection | Listener], seconds: float, *descriptors: int) -> None:
    """Until there may be something to receive, or one of the descriptors can be read."""
    sources: list[Any] = list(descriptors)
    for end in ends:
        if (own := end.sources()) is None:
            return
        sources += own
    zmq.zmq_poll([(source, READABLE) for source in sources], int(1000 * seconds))
