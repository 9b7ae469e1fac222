"""Which bodies the server stores while they arrive, and what the caller of a dropped one hears."""

import contextlib
import http.client
import json
import socket
from types import SimpleNamespace

import flask
import pytest

from gpud.api.app import _routes
from gpud.api.http.access import Access
from gpud.api.http.request_bodies import FULL_BODIES, PATIENCE_SECONDS, SLOWEST_RATE, SMALL_BYTES
from gpud.api.http.server import HttpServer
from gpud.tokens import INFER, WORKER
from tests.support.daemons import wait_for

LARGEST = 2**20


class Server:
    def __init__(self, stack):
        self.roles, self._stack = {"key": INFER, "other key": INFER, "worker": WORKER}, stack
        route = _routes(Access(lambda: True, self.roles.get, list))
        route.app.config["MAX_CONTENT_LENGTH"] = LARGEST
        route("POST /size", roles=[INFER, WORKER])(lambda: len(flask.request.get_data()))
        self._listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._server = HttpServer("http", route.app, self._listener, 4)
        self._server.loops[0].start()
        stack.callback(self._stop)

    def _stop(self):
        self._server.loops[0].stop(60)
        self._server._threads.shutdown()
        for channel in list(self._server._sockets.values()):
            channel.close()

    def connect(self, token, body, headers=()):
        connection = http.client.HTTPConnection(*self._listener.getsockname(), timeout=120)
        self._stack.callback(connection.close)
        connection.request("POST", "/size", body, {"Authorization": f"Bearer {token}", **dict(headers)})
        return connection

    def begin(self, token, size, sent=None):
        """A request that the server has taken in, by default all but its last byte."""
        before, sent = self.arrived(), sent or size - 1
        connection = self.connect(token, bytes(sent), {"Content-Length": str(size)})
        wait_for(lambda: self.arrived() == before + sent)
        return connection

    def arrived(self, at_most=LARGEST):
        """The bytes of the unfinished requests that have `at_most` so far."""
        requests = (getattr(channel, "request", None) for channel in list(self._server._sockets.values()))
        sizes = [request.body_bytes_received for request in requests if request]
        return sum(size for size in sizes if size <= at_most)

    def ask(self, token, body):
        return answer(self.connect(token, body))


def answer(connection, rest=b""):
    connection.send(rest)
    reply = connection.getresponse()
    return reply.status, json.load(reply)


@pytest.fixture
def clock(monkeypatch):
    """The server's, which stands still unless a test moves it."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    for module in ("server", "request_bodies"):
        monkeypatch.setattr(f"gpud.api.http.{module}.time", clock)
    return clock


@pytest.fixture
def server(clock):
    with contextlib.ExitStack() as stack:
        yield Server(stack)


def test_a_token_that_becomes_valid_while_its_body_is_dropped_is_told_to_try_again(server):
    early = server.begin("new", 100)
    server.roles["new"] = INFER
    status, body = answer(early, b" ")
    assert status == 503 and "send it again" in body["error"]["message"]
    assert server.ask("new", bytes(100)) == (200, 100)


def fill_share(server):
    """The starts of the bodies count apart, which leaves room for one more."""
    return [server.begin("key", LARGEST) for _ in range(FULL_BODIES * LARGEST // (LARGEST - SMALL_BYTES))]


def test_a_caller_that_fills_its_share_with_stalled_uploads_keeps_nobody_else_out(server):
    first, *_ = fill_share(server)
    for body in (bytes(LARGEST), iter([bytes(LARGEST)])):
        status, reply = server.ask("key", body)
        assert status == 429 and "its share" in reply["error"]["message"]
    assert server.ask("key", bytes(SMALL_BYTES)) == (200, SMALL_BYTES)
    for other in ("other key", "worker"):
        assert server.ask(other, bytes(LARGEST)) == (200, LARGEST)

    assert answer(first, b" ") == (200, LARGEST)
    wait_for(lambda: server.ask("key", bytes(LARGEST)) == (200, LARGEST))


def test_a_caller_that_leaves_gives_its_room_back(server):
    first, *_ = fill_share(server)
    assert server.ask("key", bytes(LARGEST))[0] == 429
    first.close()
    wait_for(lambda: server.ask("key", bytes(LARGEST)) == (200, LARGEST))


def test_stalled_uploads_are_ended_at_their_deadline_however_fast_they_began(server, clock):
    stalled = fill_share(server)
    steady, sent = server.begin("other key", LARGEST, sent=1), 1
    for _ in range(4):
        clock.now += PATIENCE_SECONDS / 3
        steady.send(piece := bytes(SLOWEST_RATE * PATIENCE_SECONDS // 5))
        sent += len(piece)
        wait_for(lambda goal=sent: server.arrived(at_most=LARGEST - 2) == goal)
    for connection in stalled:
        status, reply = answer(connection)
        assert status == 408 and "too slowly" in reply["error"]["message"]
    assert answer(steady, bytes(LARGEST - sent)) == (200, LARGEST)
    assert server.ask("key", bytes(LARGEST)) == (200, LARGEST)


def test_an_upload_ends_when_its_key_is_revoked(server, clock):
    upload, other = server.begin("key", LARGEST), server.begin("other key", LARGEST)
    del server.roles["key"]
    clock.now += 1
    status, reply = answer(upload)
    assert status == 401 and "revoked" in reply["error"]["message"]
    assert answer(other, b" ") == (200, LARGEST)


def test_chunks_are_held_to_the_largest_size(server):
    assert server.ask("key", iter([bytes(LARGEST)])) == (200, LARGEST)
    assert server.ask("key", iter([bytes(LARGEST), b" "]))[0] == 413


@pytest.mark.parametrize("start", [b"", b"0\r\n"], ids=["size", "trailer"])
def test_the_lines_between_chunks_are_bounded_too(server, start):
    connection = server.connect("key", None, {"Transfer-Encoding": "chunked"})
    status, body = answer(connection, start + b"0" * (SMALL_BYTES + 1))
    assert status == 400 and "too long" in body["error"]["message"]
