"""/api/v1/backup"""

import flask

from gpud.api.http.access import bearer_token
from gpud.api.http.request_limit import RequestLimit
from gpud.api.http.routing import Routes
from gpud.control.controller import Controller
from gpud.tokens import ADMIN

TAR = "application/x-tar"
_PIECE = 2**20


def add_backup(route: Routes, controller: Controller) -> None:
    limit = RequestLimit(2, "backups")

    def send() -> flask.Response:
        data = controller.backup(with_tokens=controller.role_of(bearer_token()) == ADMIN)
        pieces = (data[start : start + _PIECE] for start in range(0, len(data), _PIECE))  # or waitress spools to disk
        return flask.Response(pieces, content_type=TAR, headers={"Content-Length": str(len(data))})

    @route("GET /api/v1/backup", TAR)
    def backup() -> flask.Response:
        """A consistent copy of the database, with the tokens if the caller shows the admin token"""
        return limit.through(send)
