"""Which bodies the server stores while they arrive, and what the caller of a dropped one hears."""

import contextlib
import http.client
import json
import socket

import flask
import pytest

from gpud.api.app import _routes
from gpud.api.http.access import Access
from gpud.api.http.request_bodies import FULL_BODIES, SMALL_BYTES
from gpud.api.http.server import HttpServer
from gpud.tokens import INFER, WORKER
from tests.support.daemons import wait_for

LARGEST = 2**20


class Server:
    def __init__(self, stack):
        self.roles, self._stack = {"key": INFER, "worker": WORKER}, stack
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

    def begin(self, token, size):
        """A request that the server has taken in, all but its last byte."""
        before = self.arrived()
        connection = self.connect(token, bytes(size - 1), {"Content-Length": str(size)})
        wait_for(lambda: self.arrived() == before + size - 1)
        return connection

    def arrived(self):
        requests = (getattr(channel, "request", None) for channel in list(self._server._sockets.values()))
        return sum(request.body_bytes_received for request in requests if request)

    def ask(self, token, body):
        return answer(self.connect(token, body))


def answer(connection, rest=b""):
    connection.send(rest)
    reply = connection.getresponse()
    return reply.status, json.load(reply)


@pytest.fixture
def server():
    with contextlib.ExitStack() as stack:
        yield Server(stack)


def test_a_token_that_becomes_valid_while_its_body_is_dropped_is_told_to_try_again(server):
    early = server.begin("new", 100)
    server.roles["new"] = INFER
    status, body = answer(early, b" ")
    assert status == 503 and "send it again" in body["error"]["message"]
    assert server.ask("new", bytes(100)) == (200, 100)


def test_large_bodies_share_a_room_that_small_ones_and_workers_do_not_need(server):
    first, *_ = [server.begin("key", LARGEST) for _ in range(FULL_BODIES)]
    for body in (bytes(SMALL_BYTES + 1), iter([bytes(SMALL_BYTES), b" "])):
        status, reply = server.ask("key", body)
        assert status == 429 and "8 MiB of bodies" in reply["error"]["message"]
    assert server.ask("key", bytes(SMALL_BYTES)) == (200, SMALL_BYTES)
    assert server.ask("worker", bytes(LARGEST)) == (200, LARGEST)

    assert answer(first, b" ") == (200, LARGEST)
    wait_for(lambda: server.ask("key", bytes(LARGEST)) == (200, LARGEST))


def test_a_caller_that_leaves_gives_its_room_back(server):
    first, *_ = [server.begin("key", LARGEST) for _ in range(FULL_BODIES)]
    assert server.ask("key", bytes(LARGEST))[0] == 429
    first.close()
    wait_for(lambda: server.ask("key", bytes(LARGEST)) == (200, LARGEST))


def test_chunks_are_held_to_the_largest_size(server):
    assert server.ask("key", iter([bytes(LARGEST)])) == (200, LARGEST)
    assert server.ask("key", iter([bytes(LARGEST), b" "]))[0] == 413


@pytest.mark.parametrize("start", [b"", b"0\r\n"], ids=["size", "trailer"])
def test_the_lines_between_chunks_are_bounded_too(server, start):
    connection = server.connect("key", None, {"Transfer-Encoding": "chunked"})
    status, body = answer(connection, start + b"0" * (SMALL_BYTES + 1))
    assert status == 400 and "too long" in body["error"]["message"]
