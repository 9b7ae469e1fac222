"""Where an outside engine listens, so that only gpud can use it."""

import contextlib
import os
import socket
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

from gpud.config import Backend
from gpud.errors import Unavailable

LONGEST_SOCKET_PATH = 107


class EngineAddress(NamedTuple):
    """A port on the machine's loopback, a Unix socket, or a port in a network of its own with a socket to it."""

    port: int | None = None
    socket: str | None = None
    own_network: bool = False

    @property
    def for_gpud(self) -> str:
        return self.socket or f"127.0.0.1:{self.port}"


@contextlib.contextmanager
def reserve_address(entry: Backend) -> Iterator[EngineAddress]:
    port = _free_port() if "port" in entry.placeholders else None
    if port and not entry.needs_own_network:
        yield EngineAddress(port)
        return
    with tempfile.TemporaryDirectory(prefix="gpud-") as private_folder:
        path = os.path.join(private_folder, "engine.sock")  # llama-server knows a socket by this ending
        if len(os.fsencode(path)) > LONGEST_SOCKET_PATH:
            raise Unavailable(f"the path {path} is too long for the engine's socket; set TMPDIR to a shorter one")
        yield EngineAddress(port, path, entry.needs_own_network)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
        return port
