"""/api/v1/backup"""

from pathlib import Path

import flask

from gpud.api.gate import Gate
from gpud.api.routing import Routes
from gpud.control.backup import archive
from gpud.tokens import ADMIN

TAR = "application/x-tar"
_PIECE = 2**20


def add_backup(route: Routes, folder: Path) -> None:
    gate = Gate(2, "backups")

    def send() -> flask.Response:
        data = archive(folder)
        pieces = (data[start : start + _PIECE] for start in range(0, len(data), _PIECE))  # or waitress spools to disk
        return flask.Response(pieces, content_type=TAR, headers={"Content-Length": str(len(data))})

    @route("GET /api/v1/backup", TAR, roles=[ADMIN])
    def backup() -> flask.Response:
        """A consistent copy of the database, with the tokens. It needs the admin token even while tokens are off"""
        return gate.through(send)
