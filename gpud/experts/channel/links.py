"""A caller's idle links, and which transport new ones take."""

import logging
import threading
from collections.abc import Collection

from gpud.errors import GpudError
from gpud.experts.channel import messages
from gpud.experts.channel.link import PeerLink
from gpud.experts.channel.ucx import Ucx, UcxConnection
from gpud.experts.channel.zeromq import ZeromqConnection
from gpud.loop import Loop, backoff
from gpud.protocol.wire import Peer

log = logging.getLogger(__name__)

IDLE_LINKS = 8


class LinkPool:
    """Lends links, each to one call at a time.

    A peer is called through ZeroMQ at first and after each failure, and through UCX once it has answered there. So a
    fabric or a firewall that keeps two workers' UCX apart costs speed, and no call.
    """

    def __init__(self, ucx: Ucx | None) -> None:
        self.caller = messages.CONTROLLER
        self.loop = Loop("channel-ucx", self._try_ucx_for_all, 10.0)
        self.through_ucx: frozenset[Peer] = frozenset()
        self._ucx = ucx
        self._lock = threading.Lock()
        self._idle: dict[Peer, list[PeerLink]] = {}
        self._warned: set[Peer] = set()
        self._vain_rounds = 0

    def __contains__(self, peer: Peer) -> bool:
        return peer in self._idle

    def set_peers(self, peers: Collection[Peer]) -> None:
        """Links are kept open only to these."""
        with self._lock:
            before, self._idle = self._idle, {peer: self._idle.get(peer, []) for peer in peers}
            self.through_ucx = self.through_ucx.intersection(peers)
            self._warned.intersection_update(peers)
        for peer in before.keys() - set(peers):
            _close(before[peer])
        if set(peers) - before.keys():
            self._try_ucx_soon()

    def reset(self, peers: Collection[Peer] | None = None) -> None:
        """Begin afresh with these peers, or with all."""
        stale = []
        with self._lock:
            chosen = self._idle.keys() & (self._idle.keys() if peers is None else peers)
            self.through_ucx = self.through_ucx - chosen
            for peer in chosen:
                stale += self._idle[peer]
                self._idle[peer] = []
        _close(stale)
        self._try_ucx_soon()

    def take(self, peer: Peer) -> PeerLink:
        with self._lock:
            idle = self._idle.get(peer)
            link = idle.pop() if idle else None
        if link and link.caller == self.caller:
            return link
        if link:
            link.close()
        return self.open(peer)

    def open(self, peer: Peer) -> PeerLink:
        if self._ucx and peer in self.through_ucx:
            return PeerLink(peer, self.caller, UcxConnection(self._ucx, peer.endpoint))
        return PeerLink(peer, self.caller, ZeromqConnection(peer.endpoint.address))

    def take_best(self, peer: Peer) -> PeerLink:
        """For any worker, also one that is not called yet. It may wait a second to find out which is best."""
        return (peer not in self.through_ucx and self._try_ucx(peer)) or self.take(peer)

    def give_back(self, link: PeerLink) -> None:
        with self._lock:
            idle = self._idle.get(link.peer)
            current = isinstance(link.connection, UcxConnection) == (link.peer in self.through_ucx)
            if idle is not None and current and len(idle) < IDLE_LINKS:
                idle.append(link)
                return
        link.close()

    def _try_ucx_soon(self) -> None:
        self._vain_rounds = 0
        self.loop.wake()

    def _try_ucx_for_all(self) -> float:
        for peer in self._idle.keys() - self.through_ucx:
            if link := self._try_ucx(peer):
                with self._lock:
                    stale = self._idle.get(peer, [])[:]
                    if peer in self._idle:
                        self._idle[peer], self.through_ucx = [], self.through_ucx | {peer}
                _close(stale)
                self.give_back(link)
                log.info("calling worker %s through UCX", peer.name)
        self._vain_rounds += 1
        return backoff(self._vain_rounds, 0.25, self.loop.interval)

    def _try_ucx(self, peer: Peer) -> PeerLink | None:
        if not self._ucx or not peer.endpoint.ucx:
            return None
        link = None
        try:
            link = PeerLink(peer, self.caller, UcxConnection(self._ucx, peer.endpoint))
            link.round_trip(messages.call("echo"))
        except GpudError as error:
            if link:
                link.close()
            if peer not in self._warned:
                log.warning("worker %s is called through ZeroMQ until it answers through UCX: %s", peer.name, error)
            self._warned.add(peer)
            return None
        self._warned.discard(peer)
        return link


def _close(links: Collection[PeerLink]) -> None:
    for link in links:
        link.close()
