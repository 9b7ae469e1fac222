"""A leader that lacks a checkpoint's files reads them from a standby that has them."""

import contextlib
import http.client
import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from gpud.checkpoint.extent import Extent
from gpud.control.etcd.leader_link import LeaderLink
from gpud.dialer import PeerConnection
from gpud.errors import GpudError, NotFound
from gpud.protocol import wire

LEND_PATH = "/api/v1/controllers/weights"
SILENCE_SECONDS = 20.0


def lend(database: Path, model: int, extent: Extent) -> Extent:
    """The same bytes on this machine. They must lie in the files that the model was deployed with."""
    with contextlib.closing(sqlite3.connect(database)) as db:
        found = db.execute("SELECT folder, pinned FROM models WHERE id = ? AND pinned NOT NULL", [model]).fetchone()
    if found:
        folder, stamps = Path(found[0]), json.loads(found[1])["stamps"]
        with contextlib.suppress(KeyError, OSError):
            if all(stamps[file][0] == (folder / file).stat().st_size for file in extent.files):
                return extent.under(folder)
    raise NotFound(f"this controller does not have those files of the model with id {model}")


def borrow(link: LeaderLink, standbys: list[str], model: int, extent: Extent) -> Iterator[bytes] | None:
    """None if none has them."""
    for url in standbys:
        with contextlib.suppress(GpudError):
            path, body = f"{LEND_PATH}/{model}", wire.encode(extent.spans)
            return _chunks(*link.open(url, "POST", path, body, SILENCE_SECONDS))
    return None


def _chunks(connection: PeerConnection, reply: http.client.HTTPResponse) -> Iterator[bytes]:
    """If they break off, the worker finds them too few."""
    with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
        yield from iter(lambda: reply.read(2**20), b"")
