"""What commands make of replies, from a server that gives one fixed body."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from click.testing import CliRunner

from gpud.cli import main
from gpud.control.store.backup import archive
from gpud.control.store.store import Store

HELLO = b'data: {"choices": [{"delta": {"content": "Hello"}}]}\n\n'


def run(body, *arguments):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server, contextlib.ExitStack() as stack:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        stack.callback(server.shutdown)
        environment = {"GPUD_URL": f"127.0.0.1:{server.server_port}", "GPUD_TOKEN": "any"}
        return CliRunner().invoke(main, arguments, env=environment, catch_exceptions=False)


def test_chat_reads_all_that_an_outside_engine_may_send():
    extras = b':\n\n: ping\n\nevent: message\nid: 1\ndata:{"choices": [{}], "error": null}\n\ndata: {"usage": {}}\n\n'
    result = run(extras + HELLO + b"data: [DONE]\n\n", "chat", "--model", "m", "Hi")
    assert (result.exit_code, result.stdout) == (0, "Hello\n")


@pytest.mark.parametrize(
    "event",
    [b'data: {"error": {"message": "no room"}}', b'data: {"error": "no room"}', b'error: {"message": "no room"}'],
)
def test_chat_shows_an_engines_error(event):
    result = run(HELLO + event + b"\n\ndata: [DONE]\n\n", "chat", "--model", "m", "Hi")
    assert (result.exit_code, result.stderr) == (1, "Error: no room\n")


@pytest.mark.parametrize("with_tokens", [False, True])
def test_backup_says_whether_the_archive_has_the_tokens(tmp_path, with_tokens):
    Store(tmp_path / "gpud.db").close()
    (tmp_path / "admin.token").write_text("secret")
    said = run(archive(tmp_path, with_tokens), "backup", str(tmp_path / "saved.tar")).stdout
    assert ("with the tokens" if with_tokens else "without the tokens") in said
