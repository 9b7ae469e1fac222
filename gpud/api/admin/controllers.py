"""/api/v1/controllers"""

from typing import Annotated, Literal

import flask
from msgspec import Meta, Struct

from gpud.api.http.access import current_caller
from gpud.api.http.routing import Routes, read_message, respond
from gpud.checkpoint.extent import Extent
from gpud.control.etcd.elected import ElectedController
from gpud.control.etcd.leader_link import STATE_PATH
from gpud.control.etcd.lending import LEND_PATH
from gpud.errors import Forbidden
from gpud.formats.weight import Span
from gpud.tokens import ADMIN, WORKER


class ControllerRecord(Struct):
    url: str
    state: Literal["leader", "standby"]
    answering: Annotated[bool, Meta(description="Whether this is the one that was asked")]


class ControllerList(Struct):
    items: list[ControllerRecord]
    etcd_error: Annotated[str, Meta(description="Why etcd is of no use, so that the list may be old")] = ""


def add_controllers(route: Routes, elected: ElectedController | None) -> None:
    @route("GET /api/v1/controllers", ControllerList)
    def index() -> ControllerList:
        """List the controllers that share an etcd, as this one sees them. A single controller lists none"""
        if elected is None:
            return ControllerList([])
        election = elected.election
        own, leader = election.member.url, election.leader.controllers[0] if election.leader else None
        urls = sorted({own, *election.others})
        items = [ControllerRecord(url, "leader" if url == leader else "standby", url == own) for url in urls]
        return ControllerList(items, election.outage)

    if elected is None:
        return

    @route(f"GET {STATE_PATH}", roles=[WORKER])  # which marks a route between daemons
    def state() -> flask.Response:
        _admit_controller()
        query = flask.request.args
        return respond(elected.link.state(query.get("known", ""), query.get("hold") == "1"))

    @route(f"POST {LEND_PATH}/<int:model>", roles=[WORKER])
    def weight(model: int) -> flask.Response:
        _admit_controller()
        extent = elected.lend(model, Extent(read_message(tuple[Span, ...])))
        headers = {"Content-Length": str(extent.size)}
        return flask.Response(extent.chunks(), headers=headers, content_type="application/octet-stream")


def _admit_controller() -> None:
    """Also while tokens are off."""
    if current_caller().role != ADMIN:
        raise Forbidden("this route is for the other controllers")
