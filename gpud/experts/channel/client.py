"""The calling side of the expert channel: its links, and when it gives a peer up.

A transport notices a killed peer but not a frozen or hung one, and might replay queued calls to a restarted one. So a
link carries one call at a time and is closed at its first failure, a slow peer is pinged over a second link, and only
an answer revives a peer. A peer that is only busy says so, in reply to the ping or the call, and is waited for.
"""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from gpud.errors import GpudError
from gpud.experts.channel import messages
from gpud.experts.channel.link import CallOutcome, PeerLink
from gpud.experts.channel.links import LinkPool
from gpud.experts.channel.messages import ExpertCall, ExpertReply
from gpud.experts.channel.transport import Disconnected, Spin, sleep_on
from gpud.experts.channel.ucx import Ucx
from gpud.loop import Loop, backoff, show_life
from gpud.protocol.wire import Peer

log = logging.getLogger(__name__)

PING_AFTER = 0.1
PING_PATIENCE = 1.0
LARGE_SENDERS = 8
"""More threads than these wait with their large calls, which so take no memory for copies of their arrays."""
_POLL_SECONDS, _LONGEST_TURN = 0.02, 0.1

Calls = Mapping[Peer, tuple[ExpertCall, Sequence[np.ndarray]]]


class _Senders:
    """Bounds the threads that have large calls under way. One that has some never waits, so none can deadlock."""

    def __init__(self) -> None:
        self._flights: Counter[int] = Counter()
        self._changed = threading.Condition()

    def enter(self) -> int:
        thread = threading.get_ident()
        with self._changed:
            while thread not in self._flights and len(self._flights) >= LARGE_SENDERS:
                self._changed.wait(1)
                show_life()
            self._flights[thread] += 1
        return thread

    def leave(self, thread: int) -> None:
        with self._changed:
            self._flights -= Counter([thread])
            self._changed.notify()


class Channel:
    """A process's links to the workers that it calls, and its own view of which of them are lost."""

    def __init__(
        self,
        on_loss: Callable[[], None] = lambda: None,
        on_miss: Callable[[], None] = lambda: None,
        ucx: Ucx | None = None,
    ) -> None:
        """`on_miss` hears of each answer that an expert is not held, which shows that the routes are stale."""
        self.links = LinkPool(ucx)
        self.lost: Mapping[Peer, str] = {}
        """Peers that failed and have not answered since, with the cause. Replaced, never changed."""
        self.loop = Loop("channel-revival", self._revive, 5.0)
        self._on_loss, self._on_miss = on_loss, on_miss
        self._lock = threading.Lock()
        self._large_senders = _Senders()

    @property
    def caller(self) -> int:
        """The id under which this process calls."""
        return self.links.caller

    @caller.setter
    def caller(self, caller: int) -> None:
        self.links.caller = caller

    def set_peers(self, peers: Collection[Peer]) -> None:
        """Links are kept open only to these, and only these can be lost."""
        self.links.set_peers(peers)
        with self._lock:
            if not all(peer in self.links for peer in self.lost):
                self.lost = {peer: cause for peer, cause in self.lost.items() if peer in self.links}

    def send(self, calls: Calls) -> "Flight":
        return Flight(self, calls)

    def ask(self, peers: Collection[Peer], call: ExpertCall) -> dict[Peer, ExpertReply]:
        """Send each peer the same short call, and wait for them all."""
        outcomes = self.send(dict.fromkeys(peers, (call, ()))).wait()
        return {peer: outcome.answer for peer, outcome in outcomes.items()}

    def echo(self, peer: Peer, size: int, count: int = 1) -> list[float]:
        """The seconds of round trips that carry `size` bytes each way, as a decoding step's calls travel.

        Any worker may be asked. One that fails raises a GpudError, and is not marked lost.
        """
        link, arrays = self.links.take_best(peer), [np.zeros(size, np.uint8)]
        call = messages.call("echo", patience=PING_PATIENCE + 2 * size / messages.SLOW_LINK)
        try:
            seconds = [link.round_trip(call, arrays) for _ in range(1 + count)]
        except BaseException:
            link.close()
            raise
        self.links.give_back(link)
        return seconds[1:]  # the first opened the connection, and woke the peer

    def mark_lost(self, peer: Peer, cause: str) -> None:
        with self._lock:
            if peer in self.lost or peer not in self.links:
                return
            self.lost = {**self.lost, peer: cause}
        self.links.reset([peer])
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


def _start(link: PeerLink, call: ExpertCall, arrays: Sequence[np.ndarray] = ()) -> PeerLink:
    try:
        link.send(call, arrays)
    except GpudError:
        link.close()
        raise
    return link


class _Pending:
    """A call that has no answer yet. Its times are in seconds that the flight has waited."""

    queued_at = 0.0
    """When the peer last said that the call waits its turn. Patience counts from then."""
    refusals = 0
    resend_at = math.inf
    ping: PeerLink | None = None
    heard_at = 0.0
    """When the peer last answered a ping, or when the ping that it owes was sent."""

    def __init__(self, link: PeerLink, call: ExpertCall, arrays: Sequence[np.ndarray]) -> None:
        self.link, self.call, self.arrays = link, call, arrays

    @property
    def ping_patience(self) -> float:
        """A ping shares the network, and the threads at both ends, with the arrays of calls like this one."""
        return PING_PATIENCE + sum(array.nbytes for array in self.arrays) / messages.SLOW_LINK


class Flight:
    """Calls to several peers, all under way. `wait` or `abandon` must follow."""

    def __init__(self, channel: Channel, calls: Calls) -> None:
        self._channel = channel
        self._pending: list[_Pending] = []
        self._outcomes: dict[Peer, CallOutcome] = {}
        self._large_sender = 0
        for peer, (call, arrays) in calls.items():
            try:
                if call.tokens > messages.SMALL_TOKENS:
                    self._large_sender = self._large_sender or channel._large_senders.enter()
                    if cause := channel.lost.get(peer):  # while this flight waited
                        raise GpudError(cause)
                self._pending.append(_Pending(_start(channel.links.take(peer), call, arrays), call, arrays))
            except GpudError as error:
                self._outcomes[peer] = CallOutcome(ExpertReply(error=str(error)))

    def wait(self) -> dict[Peer, CallOutcome]:
        try:
            if self._pending and self._pending[0].call.kind == "experts":
                self._spin()
            if self._pending:
                self._watch_all()
        finally:
            if self._pending or self._large_sender:  # some are pending after Ctrl-C in a client
                self.abandon()
        return self._outcomes

    def abandon(self) -> None:
        for pending in self._pending[:]:
            self._fail(pending, GpudError("the call was interrupted"))
        if self._large_sender:
            self._channel._large_senders.leave(self._large_sender)
            self._large_sender = 0

    def _spin(self) -> None:
        spin = Spin()
        while True:
            for pending in self._pending[:]:
                self._receive(pending, 0.0)
            if not self._pending or not spin.again():
                return

    def _watch_all(self) -> None:
        waited, turned_at = 0.0, time.monotonic()
        while self._pending:
            # A pause of this process is no peer's fault: its transport stood still too, perhaps with the call unsent.
            now = time.monotonic()
            waited, turned_at = waited + min(now - turned_at, _LONGEST_TURN), now
            sleep_on([link.connection for p in self._pending for link in (p.link, p.ping) if link], _POLL_SECONDS)
            for pending in self._pending[:]:
                self._receive(pending, waited)
            for pending in self._pending[:]:
                try:
                    self._watch(pending, waited)
                except GpudError as error:
                    self._fail(pending, error)

    def _receive(self, pending: _Pending, waited: float) -> None:
        try:
            outcome = self._receive_or_redial(pending)
        except GpudError as error:
            self._fail(pending, error)
            return
        if outcome and outcome.answer.busy:
            pending.refusals += 1
            pending.resend_at = pending.queued_at = waited + backoff(pending.refusals, 0.05, 1.0)
        elif outcome:
            self._finish(pending, outcome)

    def _receive_or_redial(self, pending: _Pending) -> CallOutcome | None:
        """A link that served before may have been closed only since its peer began afresh. A new one tells."""
        try:
            return pending.link.receive()
        except Disconnected:
            if not pending.link.has_answered or pending.call.kind != "experts":
                raise
        links, stale = self._channel.links, pending.link
        links.reset([stale.peer])
        pending.link, pending.resend_at = _start(links.open(stale.peer), pending.call, pending.arrays), math.inf
        stale.close()
        if pending.ping:
            pending.ping.close()
            pending.ping = None
        return None

    def _watch(self, pending: _Pending, waited: float) -> None:
        if waited > pending.queued_at + pending.call.patience:
            raise GpudError(f"no answer in {pending.call.patience:.1f} s")
        if waited >= pending.resend_at:
            pending.link.send(pending.call, pending.arrays)
            pending.resend_at = math.inf
        if pending.call.patience > PING_PATIENCE:
            self._keep_pinging(pending, waited)

    def _keep_pinging(self, pending: _Pending, waited: float) -> None:
        if pending.ping is None:
            if waited - pending.heard_at > PING_AFTER:
                ping = messages.call("ping")
                ping.about = pending.link.nonce
                pending.ping, pending.heard_at = _start(self._channel.links.take(pending.link.peer), ping), waited
        elif outcome := pending.ping.receive():
            if outcome.answer.error:
                raise GpudError(outcome.answer.error)
            if outcome.answer.queued:
                pending.queued_at = waited
            show_life()
            self._channel.links.give_back(pending.ping)
            pending.ping, pending.heard_at = None, waited
        elif waited - pending.heard_at > pending.ping_patience:
            raise GpudError(f"no answer to a ping in {round(pending.ping_patience, 1):g} s")

    def _fail(self, pending: _Pending, error: GpudError) -> None:
        self._finish(pending, CallOutcome(ExpertReply(error=str(error), closed=isinstance(error, Disconnected))))

    def _finish(self, pending: _Pending, outcome: CallOutcome) -> None:
        self._pending.remove(pending)
        self._outcomes[pending.link.peer] = outcome
        if pending.ping:
            pending.ping.close()
        if outcome.answer.error:
            pending.link.close()
        else:
            self._channel.links.give_back(pending.link)
        if outcome.answer.missing:
            self._channel._on_miss()
