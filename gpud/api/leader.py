"""With several controllers, the routes that only the leader can answer. A standby passes their requests on."""

import contextlib
import functools
import http.client
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import flask

from gpud.api.http.access import ClientLeft, current_caller
from gpud.api.http.request_limit import held_until_sent
from gpud.api.http.routing import PUBLIC, Route, Routes, View, client_left
from gpud.control.etcd.elected import ElectedController
from gpud.control.etcd.leader_link import LEADER_SECONDS
from gpud.control.etcd.term import passed_on_request
from gpud.control.fleet.credentials import LOGS
from gpud.dialer import PeerConnection
from gpud.errors import NotLeader, OutcomeUnknown, Unavailable
from gpud.http import Unreachable, error_in
from gpud.loop import Loop
from gpud.protocol.leadership import Leadership

ID_HEADER, REPEAT_HEADER = "X-Gpud-Passed-On", "X-Gpud-Repeated"
PIECE_BYTES = 2**20
_ASKING = ("Authorization", "X-Api-Key", "Content-Type", "Accept", "Accept-Encoding", "If-None-Match")
_OF_THE_HOP = ("connection", "transfer-encoding", "date", "server")


@dataclass
class _Errand:
    """One request, over all the tries that it takes."""

    route: Route
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    unanswered_in: int | None = None
    """The term whose leader was sent it and gave no answer, if it may have changed something there."""

    @property
    def is_the_admins(self) -> bool:
        return not self.route.roles


class LeaderRoutes:
    """Has a request answered by whoever leads, and holds it through a change of leader."""

    def __init__(self, elected: ElectedController) -> None:
        self.loop = Loop("passed-on", self._cut_hopeless, 0.1)
        self.elected, self._election, self._link = elected, elected.election, elected.link
        self._open: dict[PeerConnection, Callable[[], bool]] = {}
        """Each with whether to give it up."""

    def cover(self, route: Routes, endpoints: Iterable[str]) -> None:
        views = route.app.view_functions
        for endpoint in endpoints:
            if PUBLIC not in route.declared[endpoint].roles:
                views[endpoint] = functools.partial(self._answer, route.declared[endpoint], views[endpoint])

    def _answer(self, declared: Route, view: View, /, **arguments: Any) -> flask.Response:
        here, headers = functools.partial(view, **arguments), flask.request.headers
        if current_caller().role == LOGS:  # the leader asks this daemon's worker
            return here()  # type: ignore[no-any-return]
        if ID_HEADER in headers:
            return self._answer_here(here, _Errand(declared, headers[ID_HEADER][:32]), REPEAT_HEADER in headers)
        # A worker tries again by itself, and a whole fleet's requests would take every thread.
        errand, deadline = _Errand(declared), time.monotonic() + (0 if declared.between_daemons else LEADER_SECONDS)
        has_left = client_left()
        while True:
            try:
                return self._try(here, errand)
            except NotLeader as error:
                if has_left():
                    raise ClientLeft("the client has left") from None
                if time.monotonic() >= deadline or self._election.outage:
                    raise self._final(error, errand) from None
            time.sleep(0.05)

    def _final(self, error: NotLeader, errand: _Errand) -> Unavailable:
        outage = self._election.outage
        cause = f"{error}, and {outage}" if outage and outage not in str(error) else str(error)
        if errand.unanswered_in is None:
            return NotLeader(cause)
        return OutcomeUnknown(f"the change may or may not have been made: {cause}")

    def _try(self, here: View, errand: _Errand) -> flask.Response:
        if self._election.term:
            return self._answer_here(here, errand, errand.unanswered_in is not None)
        leader = self._link.leader()
        if leader.term == errand.unanswered_in:  # only a later term's log says whether it was made
            raise NotLeader(f"the leader at {leader.controllers[0]} gave no answer")
        response = self._pass_on(leader, errand)
        if response.status_code < 300 and (errand.is_the_admins or flask.request.path == "/api/v1/enrol"):
            self._link.refresh()
        return response

    def _answer_here(self, here: View, errand: _Errand, is_repeated: bool) -> flask.Response:
        election = self._election
        if (term := election.term) is None:
            raise NotLeader(f"the controller at {election.member.url} does not lead")
        # It may have just woken up, with a database that is long out of date.
        if errand.is_the_admins and not election.outage and (term.in_doubt or not term.is_confirmed):
            raise NotLeader(f"etcd has yet to confirm that the controller at {election.member.url} leads")
        if is_repeated and errand.is_the_admins and election.has_made(errand.id):
            raise OutcomeUnknown("the change was made, but its answer was lost with the controller that led")
        token = passed_on_request.set(errand.id if ID_HEADER in flask.request.headers else "")
        try:
            return here()  # type: ignore[no-any-return]
        finally:
            passed_on_request.reset(token)

    def _pass_on(self, leader: Leadership, errand: _Errand) -> flask.Response:
        url, has_left = leader.controllers[0], client_left()
        try:
            connection = self._link.connect(url)
        except Unreachable as error:
            raise NotLeader(f"the leader does not answer: {error}") from None
        with contextlib.ExitStack() as stack:
            stack.callback(connection.close)
            self._open[connection] = lambda: has_left() or self._link.has_gone(url)
            stack.callback(self._open.pop, connection)
            try:
                reply = _send(connection, errand)
                is_long = (reply.length or 0) > PIECE_BYTES
                body = _pieces(reply) if is_long else reply.read()
            except (OSError, http.client.HTTPException):
                if errand.is_the_admins and errand.route.method != "GET":
                    errand.unanswered_in = leader.term
                raise NotLeader(f"the leader at {url} gave no answer") from None
            refusal = error_in(503, body) if reply.status == 503 and isinstance(body, bytes) else None
            if refusal and refusal.code == NotLeader.code:
                raise NotLeader(str(refusal))
            headers = [(name, value) for name, value in reply.getheaders() if name.lower() not in _OF_THE_HOP]
            flask.g.counted_by_leader = True
            return held_until_sent(flask.Response(body, reply.status, headers), stack)

    def _cut_hopeless(self) -> None:
        for connection, is_hopeless in self._open.copy().items():
            if is_hopeless():
                connection.cut()


def _send(connection: PeerConnection, errand: _Errand) -> http.client.HTTPResponse:
    request = flask.request
    headers = {name: request.headers[name] for name in _ASKING if name in request.headers} | {ID_HEADER: errand.id}
    if errand.unanswered_in is not None:
        headers[REPEAT_HEADER] = "1"
    query = quote(request.query_string, safe="%&=+,")
    connection.sock.settimeout(None)  # a wait for events may take an hour, and the loop ends one that is in vain
    connection.request(request.method, f"{quote(request.path)}?{query}", request.get_data() or None, headers)
    return connection.getresponse()


def _pieces(reply: http.client.HTTPResponse) -> Iterator[bytes]:
    """One that breaks off is shorter than its Content-Length, which tells the caller."""
    with contextlib.suppress(OSError, http.client.HTTPException):
        yield from iter(lambda: reply.read(PIECE_BYTES), b"")
