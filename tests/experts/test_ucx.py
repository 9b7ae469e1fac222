"""What is particular to UCX. tests/experts/test_channel.py runs on it too."""

import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from msgspec.structs import replace

from gpud.errors import Invalid
from gpud.experts.channel import ucx as transport
from gpud.experts.channel.link import PeerLink
from gpud.experts.channel.transport import Disconnected
from gpud.protocol.wire import Endpoint
from tests.experts.nets import ALL, Net, check, exchange
from tests.support.daemons import wait_for


@pytest.fixture
def net():
    with Net("ucx") as made:
        yield made


@pytest.fixture
def used(monkeypatch):
    """The transport of each call for experts."""
    names, send = [], PeerLink.send

    def noting(link, call, arrays=()):
        if call.kind == "experts":
            names.append(type(link.connection).__name__.removesuffix("Connection"))
        send(link, call, arrays)

    monkeypatch.setattr(PeerLink, "send", noting)
    return names


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "ucxx", None)
    monkeypatch.setitem(sys.modules, "ucxx._lib", None)
    before = dict(os.environ)
    with pytest.raises(Invalid, match=r'pip install "gpud\[ucx\]"'):
        transport.Ucx()
    assert os.environ == before


@pytest.mark.slow
def test_each_pair_uses_the_best_transport_that_both_have(net, used):
    both, plain = net.serve(ALL), net.serve(ALL, transport="zeromq")
    check(net.route({both: ALL}))
    check(net.route({plain: ALL}))
    with Net("zeromq") as without:
        check(without.route({both: ALL}))
    assert used == ["Ucx", "Zeromq", "Zeromq"]


@pytest.mark.slow
def test_a_peer_that_ucx_cannot_reach_is_called_through_zeromq_and_loses_no_call(net, used, caplog):
    peer = net.serve(ALL)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        walled = replace(peer.endpoint.ucx, port=silent.getsockname()[1])
        routed = net.route({replace(peer, endpoint=replace(peer.endpoint, ucx=walled)): ALL}, settle=False)
        check(routed)
        wait_for(lambda: "until it answers through UCX" in caplog.text)
        check(routed)
    assert used == ["Zeromq"] * 2 and not net.channel.lost


@pytest.mark.slow
@pytest.mark.parametrize("end", ["caller", "worker"])
def test_a_reset_at_either_end_replaces_the_connections_and_loses_no_call(net, used, end):
    peer = net.serve(ALL)
    routed, listener = net.route({peer: ALL}), net.listeners[0]
    check(routed)
    before = set(listener._callers)
    net.channel.links.reset() if end == "caller" else listener.reset()
    check(routed)
    wait_for(lambda: peer in net.channel.links.through_ucx and not before & set(listener._callers))
    check(routed)
    assert before and used[-1] == "Ucx" and not net.channel.lost


@pytest.mark.slow
def test_strangers_at_its_port_are_cut_off_and_disturb_nothing(net, monkeypatch):
    monkeypatch.setattr(transport, "_MOST_UNGREETED", 1)
    peer = net.serve(ALL)
    routed, address = net.route({peer: ALL}), ("127.0.0.1", peer.endpoint.ucx.port)
    with socket.create_connection(address) as silent:
        for greeting in (b"GET / HTTP/1.1\r\n\r\n", (12).to_bytes(4, "little") + bytes(32 + 12)):
            with socket.create_connection(address) as stranger:
                stranger.sendall(greeting)
                assert stranger.recv(1) == b""
        assert silent.recv(1) == b""
    check(routed)
    assert peer in net.channel.links.through_ucx


@pytest.mark.slow
def test_a_frame_beyond_the_limit_ends_its_own_connection_alone(net, monkeypatch):
    peer = net.serve(ALL)
    routed = net.route({peer: ALL})
    monkeypatch.setattr(transport, "MAX_BYTES", 10_000)
    with pytest.raises(Disconnected):
        exchange(peer, bytes(1_000_000))
    check(routed)
    assert peer in net.channel.links.through_ucx


@pytest.mark.slow
def test_over_tcp_a_large_frame_arrives_while_its_sender_does_other_work(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.setattr(transport, "_PUSH_SECONDS", 300)
    over_tcp, large = transport.Ucx(), os.urandom(2**20)
    listener = transport.UcxListener(over_tcp, "127.0.0.1")
    connection = transport.UcxConnection(over_tcp, Endpoint(address="tcp://127.0.0.1:1", ucx=listener.endpoint))
    with closing(listener), closing(connection), ThreadPoolExecutor() as caller:
        connection.send(b"hello")
        wait_for(lambda: connection.receive() or listener.receive(), pause=0)
        caller.submit(connection.send, large)
        assert wait_for(listener.receive, pause=0)[1] == large
