"""Both ends of an encrypted call, on a real server in this process."""

import contextlib
import hashlib
import http.client
import random
import socket
import ssl
import threading
import time
from datetime import UTC, datetime, timedelta

import flask
import pytest
from waitress.channel import HTTPChannel

from gpud import tls
from gpud.api.http import encryption
from gpud.api.http.access import Access
from gpud.api.http.server import HttpServer
from gpud.certificates import Authority, PrivateKey, found_authority
from gpud.dialer import Dialer
from gpud.errors import Unavailable
from gpud.http import ControllerClient, Unproven, WrongCertificate
from gpud.protocol import wire
from gpud.tokens import token_hash
from tests.support.daemons import wait_for

OURS, THEIRS = Authority(*found_authority()), Authority(*found_authority())
KEY, TOKEN = PrivateKey("secret"), "gpud_join"
LARGE = random.Random(0).randbytes(12 * 2**20 + 5)


class Server:
    """It notes the port and the token of each call."""

    def __init__(self):
        self.calls, self.release = [], threading.Event()
        self.show(OURS, tls.CONTROLLER)
        self.answer = lambda hint: wire.encode(tls.prove(OURS.certificate, hint, [token_hash(TOKEN)]))
        app = flask.Flask("test")
        app.config["MAX_CONTENT_LENGTH"], app.extensions["access"] = 2**25, Access(lambda: False, lambda _: None, list)
        app.before_request(self._note)
        for path, view in {
            tls.AUTHORITY_PATH: lambda: self.answer(flask.request.args["hint"]),
            "/scheme": lambda: flask.request.scheme,
            "/digest": lambda: hashlib.sha256(flask.request.get_data()).hexdigest(),
            "/large": lambda: LARGE,
            "/stream": self._stream,
        }.items():
            app.add_url_rule(path, path, view, methods=["GET", "POST"])
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.http = HttpServer("http", app, self.listener, 4, encryption.choosing(lambda _: self._context))
        for loop in self.http.loops:
            loop.start()

    def show(self, authority, daemon, hosts=(), now=None):
        self._context = KEY.server_context(authority.issue(daemon, KEY.request(list(hosts)), now).certificate)

    def _note(self):
        self.calls.append((flask.request.environ["REMOTE_PORT"], flask.request.headers.get("Authorization")))

    def _stream(self):
        yield b"first\n"
        self.release.wait()
        yield b"last\n"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("gpud.http.CONNECT_SECONDS", 120)
    made = Server()
    yield made
    made.release.set()
    for loop in made.http.loops:
        loop.stop(0)
    made.listener.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def dialer():
    return Dialer(lambda: OURS.certificate)


def call(dialer, server, path, body=None, daemon=tls.CONTROLLER):
    with contextlib.closing(dialer.connect(server.address, daemon, 120)) as connection:
        connection.request("POST", path, body)
        return connection.getresponse().read()


def test_one_port_speaks_both_and_large_bodies_arrive_whole(server, dialer):
    assert (call(Dialer(), server, "/scheme"), call(dialer, server, "/scheme")) == (b"http", b"https")
    assert call(dialer, server, "/digest", LARGE).decode() == hashlib.sha256(LARGE).hexdigest()
    with contextlib.closing(dialer.connect(server.address, tls.CONTROLLER, 120)) as connection:
        connection.request("GET", "/large", headers={"Connection": "close"})
        channels = server.http._server.active_channels
        wait_for(lambda: any(channel.total_outbufs_len > 2**16 for channel in list(channels.values())))
        assert connection.getresponse().read() == LARGE


def test_a_line_serves_the_next_call_only_if_its_reply_was_read_to_the_end(server, dialer):
    with contextlib.closing(dialer.connect(server.address, tls.CONTROLLER, 120)) as dropped:
        dropped.request("GET", "/stream")
        with dropped.getresponse() as reply:
            assert reply.readline() == b"first\n"
    server.release.set()
    with contextlib.closing(dialer.connect(server.address, tls.CONTROLLER, 120)) as whole:
        whole.request("GET", "/stream")
        assert whole.getresponse().read() == b"first\nlast\n"
    whole.cut()  # too late to touch the line
    assert call(dialer, server, "/scheme") == b"https"
    first, second, third = (port for port, _ in server.calls)
    assert first != second == third


def test_a_call_is_cut_from_another_thread(server, dialer):
    with contextlib.closing(dialer.connect(server.address, tls.CONTROLLER, 120)) as connection:
        connection.request("GET", "/stream")
        reply = connection.getresponse()
        threading.Thread(target=connection.cut).start()
        with pytest.raises((OSError, http.client.IncompleteRead)):
            reply.read()


@pytest.mark.parametrize("last_words", [b"", b"\x17\x03\x03\x00\x20" + bytes(32)], ids=["none", "a forged record"])
def test_a_write_just_after_the_caller_has_hung_up_is_no_error(server, dialer, monkeypatch, caplog, last_words):
    close, closed = HTTPChannel.handle_close, threading.Event()

    def close_after_a_write(channel):
        try:
            channel.write_soon(b"late")
        finally:
            close(channel)
            closed.set()

    monkeypatch.setattr(HTTPChannel, "handle_close", close_after_a_write)
    with contextlib.closing(dialer.connect(server.address, tls.CONTROLLER, 120)) as connection:
        connection.request("GET", "/stream")
        assert connection.getresponse().readline() == b"first\n"
        socket.socket.sendall(connection.sock, last_words)
        connection.sock.shutdown(socket.SHUT_WR)
        assert closed.wait(120)
    assert [record.message for record in caplog.records if record.exc_info] == []


def test_slow_and_broken_handshakes_hold_up_nobody_and_are_ended(server, dialer):
    with contextlib.ExitStack() as stack:
        broken, *slow = (
            stack.enter_context(socket.create_connection(server.listener.getsockname())) for _ in range(40)
        )
        for line in slow:
            line.sendall(b"\x16\x03\x01\x02\x00\x01")
        broken.sendall(b"\x16" + b"nonsense" * 100)
        assert call(dialer, server, "/scheme") == b"https"
        while broken.recv(4096):
            pass
        sessions = [channel._session for channel in list(server.http._server.active_channels.values())]
        for session in sessions:
            if session and session.deadline:
                session.deadline = time.monotonic()
        server.http._next_sweep = 0
        assert call(dialer, server, "/scheme") == b"https"
        assert slow[0].recv(4096) == b""


def test_only_the_daemon_that_is_meant_gets_a_call(server, dialer):
    claimed = [tls.daemon_name(tls.CONTROLLER), "Worker-8.GPUD.invalid", "*.gpud.invalid", "worker-8.gpud.invalid."]
    server.show(OURS, 7, claimed)
    assert call(dialer, server, "/scheme", daemon=7) == b"https"
    for daemon in (8, tls.CONTROLLER):
        with pytest.raises(WrongCertificate, match="wrong certificate: Hostname mismatch"):
            dialer.connect(server.address, daemon, 120)
    server.show(THEIRS, 7)
    with pytest.raises(WrongCertificate, match="wrong certificate: unable to get local issuer"):
        dialer.client(server.address, 7, "secret").send("GET", "/scheme", timeout=120)
    with pytest.raises(Unavailable, match="until the controller has given it a certificate"):
        Dialer(lambda: "").connect(server.address, 7)
    assert len(server.calls) == 1


@pytest.mark.parametrize("days", [-1000, 1000])
def test_a_certificates_dates_matter_to_clients_and_part_no_daemons(server, dialer, days):
    def greet():
        with socket.create_connection(server.listener.getsockname()) as line:
            strict.wrap_socket(line, server_hostname="127.0.0.1").close()

    strict = ssl.create_default_context(cadata=OURS.certificate)
    strict.verify_flags |= ssl.VERIFY_X509_STRICT
    server.show(OURS, 7, ["127.0.0.1"])
    greet()
    server.show(OURS, 7, ["127.0.0.1"], datetime.now(UTC) + timedelta(days))
    assert call(dialer, server, "/scheme", daemon=7) == b"https"
    with pytest.raises(ssl.SSLCertVerificationError, match=r"has expired|not yet valid"):
        greet()


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_token_proves_the_controller_also_when_that_has_a_new_authority(server, scheme):
    client = ControllerClient(f"{scheme}://{server.address}", TOKEN)
    assert client.send("GET", "/scheme").text == "https"
    server.show(THEIRS, tls.CONTROLLER)
    server.answer = lambda hint: wire.encode(tls.prove(THEIRS.certificate, hint, [token_hash(TOKEN)]))
    client.close()
    assert client.send("GET", "/scheme").text == "https"
    assert [token for _, token in server.calls] == [None, f"Bearer {TOKEN}"] * 2


def test_a_proxy_whose_certificate_has_lapsed_is_used_again_once_it_is_renewed(server, tmp_path, monkeypatch):
    (tmp_path / "public.pem").write_text(THEIRS.certificate)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "public.pem"))
    client = ControllerClient(f"https://{server.address}", TOKEN)
    server.show(THEIRS, 7, ["127.0.0.1"], datetime.now(UTC) - timedelta(1000))
    with pytest.raises(WrongCertificate, match="has expired"):
        client.send("GET", "/scheme")
    server.show(THEIRS, 7, ["127.0.0.1"])
    assert client.send("GET", "/scheme").text == "https"
    assert [token for _, token in server.calls] == [None, f"Bearer {TOKEN}"]


def test_the_proof_is_waited_for_as_long_as_the_call_would_be(server, monkeypatch):
    waits, getresponse = [], http.client.HTTPConnection.getresponse
    monkeypatch.setattr(
        http.client.HTTPConnection,
        "getresponse",
        lambda connection: waits.append(connection.sock.gettimeout()) or getresponse(connection),
    )
    ControllerClient(server.address, TOKEN).send("GET", "/scheme", timeout=(100, 200))
    assert waits == [200, 200]


def test_an_impostor_never_sees_the_token(server):
    def refusal(kind):
        with pytest.raises(kind) as caught:
            ControllerClient(server.address, TOKEN).send("GET", "/scheme")
        return str(caught.value)

    genuine = tls.prove(OURS.certificate, tls.hint_at(TOKEN), [token_hash(TOKEN)])
    server.show(THEIRS, tls.CONTROLLER)
    assert "wrong certificate" in refusal(WrongCertificate)  # it replays the whole answer
    server.show(OURS, 7)
    assert "wrong certificate" in refusal(WrongCertificate)  # a worker of the pool does
    server.show(THEIRS, tls.CONTROLLER)
    server.answer = lambda _: wire.encode(tls.ProvenAuthority(THEIRS.certificate, genuine.proofs))
    assert "cannot prove that it knows the token" in refusal(Unproven)
    server.answer = lambda hint: wire.encode(tls.prove(THEIRS.certificate, hint, [hint]))
    assert "cannot prove that it knows the token" in refusal(Unproven)
    server.answer = lambda _: ({"error": {"message": "this worker was deleted"}}, 410)
    assert "does not answer like a controller" in refusal(Unproven)
    assert {token for _, token in server.calls} == {None}
