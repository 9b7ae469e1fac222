"""The calling side of the expert channel.

ZeroMQ notices a killed peer but not a frozen or hung one, and would replay queued calls to a restarted one. So a link
carries one call at a time and is closed at its first failure, a slow peer is pinged over a second link, and only
an answer revives a peer. A peer that is only busy says so, in reply to the ping or the call, and is waited for.
"""

import functools
import logging
import math
import os
import secrets
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import zmq

from gpud.errors import GpudError
from gpud.experts.channel import messages
from gpud.experts.channel.messages import ExpertCall, ExpertReply
from gpud.loop import Loop, backoff, show_life
from gpud.protocol.wire import Peer

log = logging.getLogger(__name__)

PING_AFTER = 0.1
PING_PATIENCE = 1.0
SPIN_SECONDS = 0.001
IDLE_LINKS = 8
LARGE_FLIGHTS = 8
"""More than these wait in the calling process, where they take no memory for copies of their arrays."""
_POLL_SECONDS, _LONGEST_TURN = 0.02, 0.1
_BROKEN = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
_READABLE = int(zmq.POLLIN)


@functools.cache
def context() -> "zmq.Context[zmq.Socket[bytes]]":
    shared: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    shared.set(zmq.MAX_SOCKETS, 16384)
    shared.setsockopt(zmq.LINGER, 0)
    shared.setsockopt(zmq.MAXMSGSIZE, messages.MAX_BYTES)
    # A machine that loses power closes nothing, and a firewall forgets a connection that stays silent.
    shared.setsockopt(zmq.TCP_KEEPALIVE, 1)
    shared.setsockopt(zmq.TCP_KEEPALIVE_IDLE, 30)
    return shared


def readable(sources: Sequence[Any], seconds: float, eager: bool) -> list[Any]:
    """The sockets or descriptors that can be read, within `seconds`.

    `eager` keeps the core awake for a moment first. Waking an idle one costs more than all the rest of a round trip.
    """
    items = [(source, _READABLE) for source in sources]
    until, ready = time.monotonic() + SPIN_SECONDS, []
    while eager and not (ready := zmq.zmq_poll(items, 0)) and time.monotonic() < until:
        os.sched_yield()
    return [source for source, _ in ready or zmq.zmq_poll(items, int(1000 * seconds))]


class CallOutcome(NamedTuple):
    answer: ExpertReply
    """Its `error` also tells of a peer that did not answer."""
    payload: memoryview = memoryview(b"")


class _Link:
    def __init__(self, peer: Peer) -> None:
        self.peer = peer
        self.nonce = secrets.randbits(62)
        self.socket = context().socket(zmq.DEALER)
        self.socket.ipv6 = "[" in peer.endpoint.address
        # Each attempt to reconnect would add an event, and an idle link's full monitor blocks all of ZeroMQ.
        self.socket.reconnect_ivl = -1
        self.monitor = self.socket.get_monitor_socket(_BROKEN, f"inproc://monitor-{self.nonce}")
        try:
            if peer.endpoint.curve_key:
                self.socket.curve_publickey, self.socket.curve_secretkey = zmq.curve_keypair()
                self.socket.curve_serverkey = peer.endpoint.curve_key.encode()
            self.socket.connect(peer.endpoint.address)
        except zmq.ZMQError:
            self.close()
            raise

    def send(self, call: ExpertCall, arrays: Sequence[np.ndarray] = ()) -> None:
        self.nonce = call.nonce = self.nonce + 1
        self._by_controller = call.caller == messages.CONTROLLER
        self.socket.send(messages.pack(call, arrays, self.peer.key), zmq.DONTWAIT, copy=False)

    def receive(self) -> CallOutcome:
        frame = self.socket.recv()
        answer, payload = messages.unpack(frame, ExpertReply)
        if answer.error:  # a refusal may be unsigned, and forging one gains no more than cutting the line
            return CallOutcome(answer)
        messages.check_signature(frame, self.peer.key)
        # The controller must notice a restart. A router may go on, since each of its calls names the checkpoint.
        if answer.nonce != self.nonce or (self._by_controller and answer.boot != self.peer.boot):
            raise GpudError("another process answers at its address")
        return CallOutcome(answer, payload)

    def close(self) -> None:
        self.socket.disable_monitor()
        self.monitor.close()
        self.socket.close()


@dataclass
class _Pending:
    """A call that has no answer yet. Its times are in seconds that the flight has waited."""

    link: _Link
    call: ExpertCall
    arrays: Sequence[np.ndarray]
    queued_at: float = 0.0
    """When the peer last said that the call waits its turn. Patience counts from then."""
    refusals: int = 0
    resend_at: float = math.inf
    ping: _Link | None = None
    heard_at: float = 0.0
    """When the peer last answered a ping, or when the ping that it owes was sent."""

    @property
    def ping_patience(self) -> float:
        """A ping shares the network, and the threads at both ends, with the arrays of calls like this one."""
        return PING_PATIENCE + sum(array.nbytes for array in self.arrays) / messages.SLOW_LINK


class Channel:
    """A process's links to the workers that it calls, and its own view of which of them are lost."""

    def __init__(self, on_loss: Callable[[], None] = lambda: None, on_miss: Callable[[], None] = lambda: None) -> None:
        """`on_miss` hears of each answer that an expert is not held, which shows that the routes are stale."""
        self.caller = messages.CONTROLLER
        self.lost: Mapping[Peer, str] = {}
        """Peers that failed and have not answered since, with the cause. Replaced, never changed."""
        self.loop = Loop("channel-revival", self._revive, 5.0)
        self._on_loss, self._on_miss = on_loss, on_miss
        self._lock = threading.Lock()
        self._idle: dict[Peer, list[_Link]] = {}
        self._large_flights = threading.Semaphore(LARGE_FLIGHTS)

    def set_peers(self, peers: Collection[Peer]) -> None:
        """Links are kept open only to these."""
        with self._lock:
            before, self._idle = self._idle, {peer: self._idle.get(peer, []) for peer in peers}
            self.lost = {peer: cause for peer, cause in self.lost.items() if peer in self._idle}
        for peer in before.keys() - set(peers):
            for link in before[peer]:
                link.close()

    def send(self, calls: Mapping[Peer, tuple[ExpertCall, Sequence[np.ndarray]]]) -> "Flight":
        return Flight(self, calls)

    def ask(self, peers: Collection[Peer], call: ExpertCall) -> dict[Peer, ExpertReply]:
        """Send each peer the same short call, and wait for them all."""
        outcomes = self.send(dict.fromkeys(peers, (call, ()))).wait()
        return {peer: outcome.answer for peer, outcome in outcomes.items()}

    def mark_lost(self, peer: Peer, cause: str) -> None:
        with self._lock:
            if peer in self.lost or peer not in self._idle:
                return
            self.lost = {**self.lost, peer: cause}
            stale, self._idle[peer] = self._idle[peer], []
        for link in stale:
            link.close()
        log.warning("routing around worker %s: %s", peer.name, cause)
        self._on_loss()
        self.loop.wake()

    def _revive(self) -> float | None:
        if not self.lost:
            return None
        for peer, answer in self.ask(self.lost, messages.call("ping")).items():
            if not answer.error:
                log.info("worker %s answers again", peer.name)
                with self._lock:
                    self.lost = {other: cause for other, cause in self.lost.items() if other != peer}
        return 0.2

    def _borrow(self, peer: Peer, call: ExpertCall, arrays: Sequence[np.ndarray] = ()) -> _Link:
        with self._lock:
            idle = self._idle.get(peer)
            link = idle.pop() if idle else None
        link = link or _Link(peer)
        call.caller = self.caller
        try:
            link.send(call, arrays)
        except zmq.ZMQError:
            link.close()
            raise
        return link

    def _give_back(self, link: _Link) -> None:
        with self._lock:
            idle = self._idle.get(link.peer)
            if idle is not None and len(idle) < IDLE_LINKS:
                idle.append(link)
                return
        link.close()


class Flight:
    """Calls to several peers, all under way. `wait` must follow."""

    def __init__(self, channel: Channel, calls: Mapping[Peer, tuple[ExpertCall, Sequence[np.ndarray]]]) -> None:
        self._channel = channel
        self._eager = any(call.kind == "experts" for call, _ in calls.values())
        self._pending: list[_Pending] = []
        self._outcomes: dict[Peer, CallOutcome] = {}
        self._large = any(call.tokens > messages.SMALL_TOKENS for call, _ in calls.values())
        while self._large and not channel._large_flights.acquire(timeout=1):
            show_life()
        for peer, (call, arrays) in calls.items():
            if self._large and (cause := channel.lost.get(peer)):  # while this flight waited
                self._outcomes[peer] = CallOutcome(ExpertReply(error=cause))
                continue
            try:
                self._pending.append(_Pending(channel._borrow(peer, call, arrays), call, arrays))
            except zmq.ZMQError as error:
                self._outcomes[peer] = CallOutcome(
                    ExpertReply(error=f"cannot send to {peer.endpoint.address}: {error}")
                )

    def wait(self) -> dict[Peer, CallOutcome]:
        try:
            self._collect()
        finally:
            self.abandon()  # after Ctrl-C in a client
        return self._outcomes

    def abandon(self) -> None:
        for pending in self._pending[:]:
            self._finish(pending, CallOutcome(ExpertReply(error="the call was interrupted")))
        if self._large:
            self._large = False
            self._channel._large_flights.release()

    def _collect(self) -> None:
        waited, turned_at = 0.0, time.monotonic()
        while self._pending:
            sockets = [socket for p in self._pending for socket in (p.link.socket, p.link.monitor)]
            sockets += [p.ping.socket for p in self._pending if p.ping]
            # A pause of this process is no peer's fault: ZeroMQ's thread stood still too, perhaps with the call unsent.
            now = time.monotonic()
            waited, turned_at = waited + min(now - turned_at, _LONGEST_TURN), now
            ready = readable(sockets, _POLL_SECONDS, eager=self._eager and waited < SPIN_SECONDS)
            for pending in self._pending[:]:
                try:
                    if pending.link.socket in ready:
                        self._receive(pending, waited)
                    else:
                        self._watch(pending, ready, waited)
                except (GpudError, zmq.ZMQError) as error:
                    self._finish(pending, CallOutcome(ExpertReply(error=str(error))))

    def _receive(self, pending: _Pending, waited: float) -> None:
        outcome = pending.link.receive()
        if outcome.answer.busy:
            pending.refusals += 1
            pending.resend_at = pending.queued_at = waited + backoff(pending.refusals, 0.05, 1.0)
        else:
            self._finish(pending, outcome)

    def _watch(self, pending: _Pending, ready: Collection[object], waited: float) -> None:
        if pending.link.monitor in ready:
            raise GpudError(f"the connection to {pending.link.peer.endpoint.address} failed")
        if waited > pending.queued_at + pending.call.patience:
            raise GpudError(f"no answer in {pending.call.patience:.1f} s")
        if waited >= pending.resend_at:
            pending.link.send(pending.call, pending.arrays)
            pending.resend_at = math.inf
        if pending.call.patience > PING_PATIENCE:
            self._keep_pinging(pending, ready, waited)

    def _keep_pinging(self, pending: _Pending, ready: Collection[object], waited: float) -> None:
        if pending.ping and pending.ping.socket in ready:
            reply = pending.ping.receive().answer
            if reply.error:
                raise GpudError(reply.error)
            if reply.queued:
                pending.queued_at = waited
            show_life()
            self._channel._give_back(pending.ping)
            pending.ping, pending.heard_at = None, waited
        elif pending.ping and waited - pending.heard_at > pending.ping_patience:
            raise GpudError(f"no answer to a ping in {round(pending.ping_patience, 1):g} s")
        elif not pending.ping and waited - pending.heard_at > PING_AFTER:
            ping = messages.call("ping")
            ping.about = pending.link.nonce
            pending.ping, pending.heard_at = self._channel._borrow(pending.link.peer, ping), waited

    def _finish(self, pending: _Pending, outcome: CallOutcome) -> None:
        self._pending.remove(pending)
        self._outcomes[pending.link.peer] = outcome
        if pending.ping:
            pending.ping.close()
        if outcome.answer.error:
            pending.link.close()
        else:
            self._channel._give_back(pending.link)
        if outcome.answer.missing:
            self._channel._on_miss()
