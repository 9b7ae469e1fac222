"""A controller's routes, in front of stand-ins for workers with outside engines."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from gpud.api.app import _routes
from gpud.api.http.access import Access
from gpud.api.http.request_limit import RequestLimit
from gpud.api.inference import routes
from gpud.api.inference.anthropic.dialects import MessageDialect
from gpud.api.inference.blocks import named_event
from gpud.api.inference.openai.dialects import ChatDialect
from gpud.api.inference.relay import PIECE_BYTES, event_stream
from gpud.api.usage.journal import Journal
from gpud.protocol.directory import Directory, DirectoryEntry, Server
from gpud.tokens import INFER
from tests.support.routes import accounts_for, dispatcher_for

LONG = json.dumps({"text": "x" * 3 * PIECE_BYTES}).encode()
VECTORS, USAGE = {"data": [{"embedding": [0.5] * PIECE_BYTES}]}, {"usage": {"prompt_tokens": 77, "total_tokens": 77}}
EMBEDDINGS = {
    "usage first": json.dumps({"model": "m", "object": "list"} | USAGE | VECTORS).encode(),
    "usage last": json.dumps({"echo": {"usage": {"prompt_tokens": 999}}} | VECTORS | USAGE).encode(),
}
EVENTS = b"event: text\ndata: {}\n\nevent: stop\ndata: {}\n\n"


class OtherDialect(ChatDialect):
    path = "/v1/other"

    def ends_stream(self, event):
        return event.startswith(b"event: stop")

    def render_error(self, error):
        return {"fault": str(error)}


class StandIn(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        act = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["act"]
        self.server.asked.append(act)
        if act == "die":
            return
        self.send_response(503 if act in ("refuse", "lose engine") else 200)
        self.send_header("Content-Type", "text/event-stream" if act == "stream" else "application/json")
        if act == "lose engine":
            self.send_header("X-Should-Retry", "false")
        self.end_headers()
        refusal = b'{"error": {"type": "unavailable_error", "message": "no"}}'
        self.wfile.write({"long": LONG, "stream": EVENTS, **EMBEDDINGS}.get(act, refusal))


@pytest.fixture
def pool(monkeypatch, tmp_path):
    monkeypatch.setattr(routes, "DIALECTS", [*routes.DIALECTS, OtherDialect()])
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as stand_in, contextlib.ExitStack() as stack:
        stand_in.asked = []
        threading.Thread(target=stand_in.serve_forever, args=[0.01]).start()
        stack.callback(stand_in.shutdown)
        address = f"127.0.0.1:{stand_in.server_port}"
        workers = tuple(Server(id=n, name=f"w{n}", address=address, token="t") for n in range(4))
        directory = Directory(models={"m": DirectoryEntry(created=0, builtin=False, running=workers)})
        route = _routes(Access(lambda: True, {"key": INFER}.get, list))
        routes.add_inference(
            route,
            dispatcher_for(directory),
            RequestLimit(4, "requests"),
            accounts_for(route, tmp_path),
        )

        def ask(body, path="/v1/completions"):
            options = {"headers": {"X-Api-Key": "key"}, "environ_base": {"waitress.client_disconnected": lambda: False}}
            return stack.enter_context(route.app.test_client().post(path, json=body, **options))

        yield SimpleNamespace(ask=ask, asked=stand_in.asked)


@pytest.mark.parametrize(
    ("act", "tried", "retry"), [("die", 2, "false"), ("lose engine", 2, "false"), ("refuse", 4, None)]
)
def test_a_request_that_workers_die_on_is_not_sent_to_them_all(pool, act, tried, retry):
    reply = pool.ask({"act": act})
    assert (reply.status_code, len(pool.asked), reply.headers.get("X-Should-Retry")) == (503, tried, retry)


def test_a_long_reply_is_passed_on_in_pieces(pool):
    pieces = list(pool.ask({"act": "long"}).iter_encoded())
    assert b"".join(pieces) == LONG and max(map(len, pieces)) == PIECE_BYTES


@pytest.mark.parametrize("act", EMBEDDINGS)
def test_a_long_reply_is_counted_whichever_end_has_its_usage(pool, tmp_path, act):
    assert pool.ask({"act": act}, "/v1/embeddings").data == EMBEDDINGS[act]
    assert [entry.input_tokens for entry in Journal(tmp_path / "usage").read()] == [77]


def test_a_stream_is_settled_before_its_end_is_sent_also_when_that_is_two_events(tmp_path):
    route = _routes(Access(lambda: True, {"key": INFER}.get, list))
    accounts, end = accounts_for(route, tmp_path), named_event("message_delta") + named_event("message_stop")
    accounts.cover("POST /v1/messages")

    @route("POST /v1/messages", roles=[INFER])
    def answer():
        accounts.open().ends_stream = MessageDialect().ends_stream
        return event_stream(iter([end]))

    options = {"headers": {"X-Api-Key": "key"}, "environ_base": {"waitress.client_disconnected": lambda: False}}
    with route.app.test_client().post("/v1/messages", **options) as reply:
        assert next(reply.iter_encoded()) == end
        assert [entry.requests for entry in Journal(tmp_path / "usage").read()] == [1]


def test_a_dialect_says_how_its_streams_end_and_its_errors_look(pool):
    assert pool.ask({"act": "stream"}, "/v1/other").data == EVENTS
    assert b"was lost" in pool.ask({"act": "stream"}).data
    assert "no model named 'absent'" in pool.ask({"model": "absent"}, "/v1/other").json["fault"]
