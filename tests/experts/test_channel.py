"""The router and the channel, against real servers in this process."""

import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from gpud.errors import GpudError, NoLiveCopy
from gpud.experts import relief
from gpud.experts.channel import client as calling
from gpud.experts.channel import lanes, messages, patience, server, service
from gpud.experts.channel.cipher import Cipher
from gpud.experts.channel.link import PeerLink
from gpud.experts.channel.messages import ExpertCall
from gpud.experts.channel.zeromq import ZeromqConnection
from gpud.experts.store import LocalWork
from gpud.experts.tables import AddressTables
from gpud.protocol.expert_set import ExpertSet
from gpud.protocol.speeds import PaceTarget
from gpud.protocol.wire import PROTOCOL, Credentials, KeyLimits, ModelTarget, Target
from gpud.tokens import ADMIN, INFER, SCRAPE, lookup_hash
from tests.experts.nets import ALL, CASE, IDS, WEIGHTS, Net, X, check, exchange, frame, raw_call, store_of
from tests.support.daemons import wait_for


@pytest.fixture(params=["zeromq", pytest.param("ucx", marks=pytest.mark.slow)])
def net(request):
    with Net(request.param) as made:
        yield made


zeromq_only = pytest.mark.parametrize("net", ["zeromq"], indirect=True)


@pytest.mark.parametrize("copies", [1, 900])
def test_pairs_count_once_among_overlapping_copies_and_stale_routes(net, copies):
    routes = {net.serve(held): ALL for held in ([8, 9, 10, 11], [10, 11, 12], [9, 13, 14, 15])}
    check(net.route(routes, store_of([11, 12])), copies)
    assert not net.channel.lost  # "not held" is no failure


def test_a_token_alone_gets_the_same_bits_while_the_workers_experts_change(net, monkeypatch):
    peer, spare = net.serve(ALL), net.serve(ALL)
    routed, planned, plan = net.route({peer: ALL, spare: ALL}), [], service.plan
    together = routed.forward(1, X, IDS, WEIGHTS)
    monkeypatch.setattr(service, "plan", lambda *given: planned.append(1) or plan(*given))

    def alone():
        return np.concatenate([routed.forward(1, X[n : n + 1], IDS[n : n + 1], WEIGHTS[n : n + 1]) for n in range(5)])

    assert np.array_equal(alone(), together) and len(planned) < 5  # none, unless a ping came at the same moment
    net.servers[0].stores[1, "print"].keep_only({"cpu": ALL - ExpertSet.of([8 + int(IDS[0, 0])])})
    assert np.allclose(alone(), together, rtol=1e-4, atol=1e-6) and planned and not net.channel.lost


def test_copies_share_a_large_call_by_speed_and_a_small_one_goes_to_the_fastest(net, monkeypatch):
    slow, fast = (replace(net.serve(ALL), speed=speed) for speed in (10**10, 4 * 10**10))
    routed, sizes, send = net.route({slow: ALL, fast: ALL}), [], net.channel.send
    monkeypatch.setattr(
        net.channel, "send", lambda calls: sizes.append({p: c.tokens for p, (c, _) in calls.items()}) or send(calls)
    )
    check(routed)
    check(routed, copies=100)
    assert sizes == [{fast: 5}, {fast: pytest.approx(400, abs=2), slow: pytest.approx(100, abs=2)}]


def pace_with(peer, speed=1e6, fewest_streams=1):
    decoding = {
        "own_speed": speed,
        "speeds": {peer.id: speed},
        "delays": {peer.id: 1e-4},
        "fewest_streams": fewest_streams,
    }
    return PaceTarget(**decoding, own_prompt_weight=1, prompt_weights={peer.id: 3}, overlaps=True)


@zeromq_only
def test_lending_goes_by_the_tokens_that_are_no_drafts_and_pauses_when_it_loses(net, monkeypatch):
    monkeypatch.setattr(relief, "WINDOW_SECONDS", 1e-6)
    monkeypatch.setattr(relief, "FIRST_PAUSE", relief.LONGEST_PAUSE)
    peer = net.serve(ALL)
    routed = net.route({peer: ALL}, store_of(ALL))
    routed.set_routes({peer: ALL}, pace=pace_with(peer, speed=1e18, fewest_streams=4))
    tables = AddressTables(routed.store.spec, routed.store.layer("cpu", 1).device)
    assert routed.own_layer(tables, 1, tokens=16, undrafted=3).whole
    assert routed.own_layer(tables, 1, tokens=4, undrafted=4) is None
    x, ids = np.ones((4, routed.store.spec.hidden), np.float32), np.int32([[0, 1]] * 4)
    for _ in range(25):  # alone it would take no time at all
        routed.begin(tables, 1, x, ids, np.ones((4, 2), np.float32), None).finish()
    assert routed.own_layer(tables, 1, tokens=4, undrafted=4).whole


def test_with_a_pace_a_peer_takes_some_of_what_the_caller_holds_until_it_is_lost(net, monkeypatch):
    peer, pairs, send = net.serve(ALL), [], net.channel.send
    routed = net.route({peer: ALL}, store_of(ALL))
    assert not routed.dispatcher.lends(1, 5)
    routed.set_routes({peer: ALL}, pace=pace_with(peer))
    monkeypatch.setattr(
        net.channel, "send", lambda calls: pairs.extend((a[1] >= 0).sum() for _, a in calls.values()) or send(calls)
    )
    check(routed)
    check(routed, copies=100)
    assert routed.dispatcher.lends(1, 5) and pairs == [5, pytest.approx(750, abs=4)]
    net.channel.mark_lost(peer, "gone")
    check(routed)
    assert not routed.dispatcher.lends(1, 5) and len(pairs) == 2


@zeromq_only
def test_experts_on_a_gpu_and_in_host_memory_are_summed(net, device):
    store = store_of(range(11, 16), store=store_of(range(8, 13), device))
    check(net.route({}, store), tolerance=0.02)


def test_more_experts_for_each_token_than_the_model_picks_go_a_few_at_a_time(net):
    peer = net.serve(ALL)
    ids, weights = np.tile(IDS, 3)[:, :5], np.tile(WEIGHTS, 3)[:, :5] * np.float32([0.25, 0.5, 0.25, 0.5, 0.5])
    output = net.route({peer: ALL}).forward(CASE["layer"], X, ids, weights)
    assert np.linalg.norm(output - CASE["output"]) <= 1e-4 * np.linalg.norm(CASE["output"])
    assert "at most 2 experts" in raw_call(peer, frame(X, ids.copy(), weights, top_k=5)).error


def test_another_checkpoint_under_the_same_id_is_not_used(net):
    with pytest.raises(NoLiveCopy, match="of layer 1 has no live copy"):
        check(net.route({net.serve(ALL): ALL}, fingerprint="other"))


def test_a_hung_call_is_made_elsewhere_and_its_late_reply_counts_for_nothing(net, monkeypatch):
    slow, spare = net.serve(ALL), net.serve(ALL)
    release, first, plain = threading.Event(), threading.Lock(), LocalWork.add_to

    def hang_once(share, total):
        if share.tasks and first.acquire(blocking=False):
            release.wait()
        plain(share, total)

    monkeypatch.setattr(LocalWork, "add_to", hang_once)
    monkeypatch.setattr(service, "QUICK_BYTES", 0)  # so that pings are answered meanwhile
    monkeypatch.setattr(patience, "FIXED_SECONDS", 2 * calling.PING_PATIENCE)
    routed = net.route({slow: ALL, spare: ALL})
    try:
        check(routed)
        assert re.search("no answer in|past its deadline", net.channel.lost[slow])  # both ends give up together
        wait_for(lambda: "past its deadline" in net.channel.ask([slow], messages.call("ping"))[slow].error)
    finally:
        release.set()
    net.channel.loop.start()
    wait_for(lambda: not net.channel.lost)
    check(routed, copies=2)


@pytest.fixture
def gate(monkeypatch):
    """Each large call needs a permit before it computes."""
    gate, plain = SimpleNamespace(permits=threading.Semaphore(0), entered=[]), LocalWork.add_to

    def gated(share, total):
        if share.tasks and len(total) > messages.SMALL_TOKENS:
            gate.entered.append(len(total))
            gate.permits.acquire()
        plain(share, total)

    monkeypatch.setattr(LocalWork, "add_to", gated)
    monkeypatch.setattr(service, "QUICK_BYTES", 0)
    yield gate
    gate.permits.release(1000)


def waiting(served):
    return sum(map(len, served._large_calls._waiting.copy().values()))


def large_call(peer, **fields):
    return raw_call(peer, frame(*(np.tile(array, (60, 1)) for array in (X, IDS, WEIGHTS)), tokens=300, **fields))


def test_a_call_that_waits_its_turn_for_longer_than_its_patience_is_no_hang(net, gate, monkeypatch):
    peer, pings, renew = net.serve(ALL), [], lanes.CallLane.renew
    net.route({peer: ALL})
    monkeypatch.setattr(patience, "FIXED_SECONDS", 3600)
    monkeypatch.setattr(lanes.CallLane, "renew", lambda *arguments: pings.append(time.monotonic()) or renew(*arguments))
    call = ExpertCall(protocol=PROTOCOL, model=1, fingerprint="print", row=1, tokens=300, top_k=2, patience=1.5)
    arrays = [np.tile(array, (60, 1)) for array in (X, IDS, WEIGHTS)]
    with ThreadPoolExecutor() as callers:
        ahead = [callers.submit(large_call, peer, patience=0) for _ in range(lanes.THREADS)]  # which is not believed
        wait_for(lambda: len(gate.entered) == lanes.THREADS)
        last = callers.submit(lambda: net.channel.send({peer: (call, arrays)}).wait()[peer])
        wait_for(lambda: last.done() or (pings and pings[-1] - pings[0] > 1.2 * call.patience))
        gate.permits.release(3)
        assert not last.result().answer.error and not any(reply.result().error for reply in ahead)


def test_a_flood_of_large_calls_queues_within_a_bound_and_holds_up_no_small_call_or_other_caller(
    net, gate, monkeypatch
):
    monkeypatch.setattr(lanes, "MAX_BYTES", 1)
    monkeypatch.setattr(patience, "FIXED_SECONDS", 3600)
    peer, refusals, backoff = net.serve(ALL), [], calling.backoff
    monkeypatch.setattr(calling, "backoff", lambda *arguments: refusals.append(1) or backoff(1, 0.02, 1))
    routed = net.route({peer: ALL})
    with ThreadPoolExecutor(20) as callers:
        try:
            flood = [callers.submit(check, routed, 100) for _ in range(12)]
            wait_for(lambda: len(gate.entered) == lanes.THREADS and refusals and waiting(net.servers[0]) == 1)
            check(routed)
            other = callers.submit(large_call, peer, caller=7)
            wait_for(lambda: waiting(net.servers[0]) == 2)
            gate.permits.release(2)
            wait_for(lambda: len(gate.entered) == lanes.THREADS + 2)
            assert 300 in gate.entered
        finally:
            gate.permits.release(1000)
        assert [call.result() for call in flood] == [None] * 12 and not other.result().error
    assert not net.channel.lost


@pytest.mark.slow
def test_the_only_copy_is_waited_for_while_its_worker_stands_still(net, monkeypatch):
    peer, moving, receive = net.serve(ALL), threading.Event(), server.ChannelServer._receive
    routed = net.route({peer: ALL}, heal_seconds=60)
    monkeypatch.setattr(server.ChannelServer, "_receive", lambda *arguments: moving.wait() and receive(*arguments))
    net.channel.loop.start()
    with ThreadPoolExecutor() as callers:
        call = callers.submit(check, routed)
        try:
            wait_for(lambda: peer in net.channel.lost)
        finally:
            moving.set()
        call.result()
    assert not net.channel.lost


def test_a_pause_of_the_caller_is_not_blamed_on_the_peer(net, monkeypatch):
    peer, turns, plain = net.serve(ALL), iter(range(3)), PeerLink.receive
    net.route({peer: ALL})

    def paused(link):
        """After the pause, the transport takes two more turns to catch up."""
        if (turn := next(turns, None)) is None:
            return plain(link)
        time.sleep(1.1 * calling.PING_PATIENCE * (turn == 0))
        return None

    monkeypatch.setattr(PeerLink, "receive", paused)
    assert net.channel.ask([peer], messages.call("ping"))[peer].error == ""


def test_one_thread_may_have_several_large_calls_under_way(net, monkeypatch):
    monkeypatch.setattr(calling, "LARGE_SENDERS", 1)
    dispatcher = net.route({net.serve(ALL): ALL}).dispatcher
    arrays = [np.tile(array, (60, 1)) for array in (X, IDS, WEIGHTS)]
    first, dropped, last = (dispatcher.begin(CASE["layer"], *arrays) for _ in range(3))
    dropped.abandon()
    assert np.array_equal(first.finish(), last.finish()) and not net.channel.lost
    with ThreadPoolExecutor() as other:
        assert other.submit(dispatcher.forward, CASE["layer"], *arrays).result().any()


def test_any_worker_with_its_key_may_time_a_link_and_nothing_more(net, monkeypatch):
    monkeypatch.setattr(calling, "PING_PATIENCE", 3600)
    peer = replace(net.serve(ALL, b"secret"), key=messages.pair_key(b"secret", 5))
    net.channel.caller = 5
    assert len(seconds := net.channel.echo(peer, 100_000, 3)) == 3 and min(seconds) > 0
    assert "not among" in net.channel.ask([peer], messages.call("ping"))[peer].error
    with pytest.raises(GpudError, match="not among"):
        net.channel.echo(replace(peer, key=b"guess"), 1)


def test_a_worker_that_stops_is_routed_around_at_once(net, monkeypatch):
    monkeypatch.setattr(calling, "PING_PATIENCE", 3600)
    first, spare = net.serve(ALL), net.serve(ALL)
    routed = net.route({first: ALL, spare: ALL})
    check(routed)
    net.stop(0)
    check(routed)
    assert list(net.channel.lost) == [first] and "failed" in net.channel.lost[first]
    assert net.channel.ask([first], messages.call("ping"))[first].closed


def test_the_late_reply_to_an_abandoned_call_is_not_taken_for_the_next(net, gate):
    routed = net.route({net.serve(ALL): ALL})
    check(routed)
    first = routed.dispatcher.begin(1, *(np.tile(array, (60, 1)) for array in (-X, IDS, WEIGHTS)))
    wait_for(lambda: gate.entered)
    first.abandon()
    gate.permits.release(2)
    check(routed, copies=60)
    assert not net.channel.lost


@zeromq_only
def test_both_ends_of_a_link_notice_a_machine_that_vanishes(net):
    connection = ZeromqConnection(net.serve([]).endpoint.address)
    assert connection.socket.tcp_keepalive == net.servers[0]._listeners[0].socket.tcp_keepalive == 1
    connection.close()


def test_an_idle_link_to_a_dead_peer_does_not_keep_dialling():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connection = ZeromqConnection(f"tcp://127.0.0.1:{listener.getsockname()[1]}")
        listener.accept()[0].close()
        listener.settimeout(0.5)  # ZeroMQ would try again after 0.1 s
        with pytest.raises(TimeoutError):
            listener.accept()
        connection.close()


def test_malformed_messages_are_refused_and_disturb_nothing(net):
    peer = net.serve(ALL)
    for data, cause in [
        (b"", "malformed"),
        (b"\xff" * 100, "malformed"),
        (frame()[:-4], "are not 5 tokens"),
        (frame(tokens=4), "are not 4 tokens"),
        (frame(tokens=10**9), "malformed"),
        (frame(width="I8"), "are not 5 tokens"),
        (frame(width="I8", block=7), "are not 5 tokens"),
        (frame(width="BF16"), "are not 5 tokens"),
        (frame(width="F64"), "malformed"),
        (frame(tokens=1), "are not 1 tokens"),
        (frame(X[:1], IDS[:1] + 8, WEIGHTS[:1], tokens=1), "out of range"),
        (frame(X[:1], IDS[:1] - 9, WEIGHTS[:1], tokens=1), "out of range"),
        (frame(X[:1], IDS[:1], WEIGHTS[:1], tokens=1, row=2), "no MoE layer"),
        (frame(row=2), "no MoE layer"),
        (frame(row=-1), "malformed"),
        (frame(X, IDS + 7, WEIGHTS), "out of range"),
        (frame(X, IDS - 9, WEIGHTS), "out of range"),
        (frame(protocol=99), f"protocol 99 and the receiver {PROTOCOL}"),
    ]:
        assert cause in raw_call(peer, data).error
    check(net.route({peer: ALL}))


@pytest.mark.parametrize("encrypted", [True, False])
def test_only_signed_messages_of_admitted_callers_are_served(net, encrypted):
    peer = net.serve(ALL, b"secret", encrypted)
    check(net.route({peer: ALL}))
    signed = frame(key=peer.key, encrypted=encrypted)
    assert not raw_call(peer, signed).error
    assert peer.key not in signed
    assert "not signed" in raw_call(peer, frame()).error
    assert "not signed" in raw_call(peer, signed[:-1] + bytes([signed[-1] ^ 1])).error
    assert "not signed" in raw_call(peer, frame(key=peer.key, encrypted=not encrypted)).error
    assert "not signed" in raw_call(peer, exchange(peer, signed)).error  # a reply is no call
    assert (
        "not among" in raw_call(peer, frame(caller=5, key=messages.pair_key(b"secret", 5), encrypted=encrypted)).error
    )


def test_a_client_has_its_own_key_for_experts_and_pings_while_its_token_is_valid(net):
    def error(token, signer=None, **fields):
        caller, signer = (messages.client_id(lookup_hash(name)) for name in (token, signer or token))
        return raw_call(peer, frame(caller=caller, key=messages.pair_key(b"secret", signer), **fields)).error

    def admit(**roles):
        credentials = Credentials(roles={lookup_hash(token): role for token, role in roles.items()})
        net.servers[0].admit(Target(channel_secret=b"secret", credentials=credentials))

    peer = net.serve(ALL, b"secret")
    admit(one=INFER, two=INFER, boss=ADMIN, meter=SCRAPE)
    assert not (error("one") or error("one", kind="ping") or error("boss"))
    assert "may only" in error("one", kind="digests") and "may only" in error("boss", kind="nudge")
    assert "not signed" in error("two", signer="one")
    assert "not among" in error("meter")
    admit(two=INFER)
    assert "token is not among" in error("one") and not error("two")


@pytest.mark.parametrize(
    ("limit", "refusal"),
    [
        ({"models": ["alias"]}, ""),
        ({"models": ["other"]}, "the key k may not use this model"),
        ({"expires_at": datetime(2020, 1, 1, tzinfo=UTC)}, "the key k has expired"),
        ({"tokens_per_day": 1}, "the client's token is not among this worker's callers"),
    ],
)
def test_a_client_is_held_to_its_keys_limits(net, limit, refusal):
    peer, digest = net.serve(ALL, b"secret"), lookup_hash("token")
    credentials = Credentials(roles={digest: INFER}, keys={digest: KeyLimits(name="k", **limit)})
    model = ModelTarget(id=1, name="m", aliases=["alias"], fingerprint="print", folder="")
    net.servers[0].admit(Target(channel_secret=b"secret", credentials=credentials, models=[model]))
    caller = messages.client_id(digest)
    assert raw_call(peer, frame(caller=caller, key=messages.pair_key(b"secret", caller))).error == refusal


@pytest.mark.parametrize("encrypted", [True, False])
def test_neither_a_call_nor_its_reply_can_be_read_on_the_way_unless_encryption_is_off(net, encrypted):
    peer = net.serve(ALL, b"secret", encrypted)
    call, result = frame(key=peer.key, encrypted=encrypted), net.route({peer: ALL}).forward(1, X, IDS, WEIGHTS)
    first, replayed = exchange(peer, call), exchange(peer, call)
    readable = [X[0].tobytes() in call, b"print" in call, result[0].tobytes() in first]
    assert readable == [not encrypted] * 3
    assert first[:32] != replayed[:32]  # no nonce is used twice


def test_a_reply_that_anybody_could_have_made_counts_for_nothing(net, monkeypatch):
    peer, reply = net.serve(ALL, b"secret"), server.ChannelServer._reply
    routed = net.route({peer: ALL})
    monkeypatch.setattr(server.ChannelServer, "_reply", lambda *given: reply(*given[:-1], Cipher(b"", 0, "worker")))
    with pytest.raises(NoLiveCopy, match="not signed"):
        check(routed)
