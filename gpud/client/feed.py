"""Keeps a client's router supplied with the controller's routes, and the controller with the client's token counts."""

import contextlib
import logging
import threading
import time

import numpy as np
from numpy.typing import ArrayLike

from gpud.errors import Conflict, Forbidden, Gone, GpudError, Invalid, NoLiveCopy, NotFound, Unauthorized
from gpud.experts.channel.client import Channel
from gpud.experts.inputs import checked_forward
from gpud.experts.lease import Lease, Outline, Renewal
from gpud.experts.router import Router
from gpud.experts.store import ExpertStore
from gpud.http import Client, Unproven, path_of
from gpud.loop import Loop
from gpud.protocol import wire
from gpud.protocol.expert_set import ExpertSet

log = logging.getLogger(__name__)

URGENT_SECONDS = 0.05
"""The least time between renewals, and the time between them while a call may be waiting for a route."""


def _is_refusal(error: GpudError) -> bool:
    """The controller itself says no. After any other failure, a stranger's word included, the routes stay in use."""
    return isinstance(error, Conflict | Forbidden | NotFound | Unauthorized) and not isinstance(error, Unproven)


class Feed:
    def __init__(self, http: Client, name: str, heal_seconds: float | None) -> None:
        self._http, self._name, self._heal_seconds = http, name, heal_seconds
        self._loop = Loop("client-routes", self._step, 1.0)
        self._channel = Channel(self._loop.wake, self._loop.wake)
        self._lock = threading.Lock()
        self._model = self._calls = 0
        self._closed = False
        self._gaps = True
        """Some expert has no route to a worker that answers."""
        self._failure: GpudError | None = None
        """Of the last renewal."""
        self._router: Router | None = None
        lease = self._renew({}, timeout=60)
        assert lease.outline
        self.outline: Outline = lease.outline
        self._tokens = np.zeros((len(self.outline.spec.moe_layers), self.outline.spec.experts), np.int64)
        self._follow(lease)
        self._renewed_at = time.monotonic()
        self._loop.start()
        self._channel.loop.start()

    def forward(self, row: int, hidden_states: ArrayLike, topk_ids: ArrayLike, topk_weights: ArrayLike) -> np.ndarray:
        with self._lock:
            router = self._usable()
            self._calls += 1
        try:
            if self._gaps:
                self._loop.wake()
            total, counts = checked_forward(router, row, hidden_states, topk_ids, topk_weights)
            with self._lock:
                self._tokens[row] += counts
            return total
        except NoLiveCopy as error:
            with self._lock:
                self._usable()
                raise NoLiveCopy(f"{error}; {self._failure}" if self._failure else str(error)) from None
        finally:
            with self._lock:
                self._calls -= 1

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._halt()
        self._loop.stop()
        self._channel.loop.stop()
        if self._tokens.any() and not self._failure:
            with contextlib.suppress(GpudError):
                self._renew(self._take_tokens(), timeout=1)
        self._http.close()

    def _usable(self) -> Router:
        if self._closed:
            raise Gone(f"this client of {self._name} is closed")
        if self._router is None:
            assert self._failure
            raise type(self._failure)(str(self._failure))
        return self._router

    def _step(self) -> float:
        time.sleep(max(self._renewed_at + URGENT_SECONDS - time.monotonic(), 0))
        tokens = self._take_tokens()
        try:
            self._follow(self._renew(tokens, timeout=3))
        except GpudError as error:
            if str(error) != str(self._failure):
                log.warning("no routes for %s from the controller: %s", self._name, error)
            with self._lock:
                self._tokens.flat[list(tokens)] += np.array(list(tokens.values()), np.int64)
                if _is_refusal(error):
                    self._halt()
                if self._router or _is_refusal(error):
                    self._failure = error
        self._renewed_at = time.monotonic()
        reached = ExpertSet.union(held for peer, held in self._routes.items() if peer not in self._channel.lost)
        self._gaps = len(reached) < self.outline.spec.expert_count
        return URGENT_SECONDS if self._calls and self._gaps else self._interval

    def _take_tokens(self) -> dict[int, int]:
        with self._lock:
            counts, self._tokens = self._tokens.ravel(), np.zeros_like(self._tokens)
        numbers = counts.nonzero()[0]
        return dict(zip(numbers.tolist(), counts[numbers].tolist(), strict=True))

    def _renew(self, tokens: dict[int, int], timeout: float) -> Lease:
        suspects = [peer.id for peer in self._channel.lost]
        body = wire.encode(Renewal(protocol=wire.PROTOCOL, model=self._model, suspects=suspects, tokens=tokens))
        reply = self._http.send("POST", path_of("models", self._name, "lease"), data=body, timeout=timeout)
        try:
            return wire.decode(reply.content, Lease)
        except Invalid as error:
            raise GpudError(f"{self._http.url} does not answer like this release of gpud: {error}") from None

    def _follow(self, lease: Lease) -> None:
        """A model that was deployed anew has another id, and is followed if its checkpoint is the same."""
        outline = lease.outline or self.outline
        if outline.fingerprint != self.outline.fingerprint:
            raise Conflict(f"{self._name} is now another checkpoint than when this client began; make a new client")
        with self._lock:
            if self._closed:
                return
            if self._router is None or lease.model != self._model:
                # A call that waits for healing on the old router would wait for ever, so it is ended.
                self._halt()
                heal = outline.heal_seconds if self._heal_seconds is None else self._heal_seconds
                store = ExpertStore(outline.spec)
                self._router = Router(lease.model, outline.fingerprint, store, self._channel, heal)
            self._model, self._interval, self._failure = lease.model, lease.interval, None
            self._routes = {peer: lease.routes[peer.id] for peer in lease.peers}
            self._channel.caller = lease.caller
            self._channel.set_peers(lease.peers)
            self._router.set_routes(self._routes, lease.lost)

    def _halt(self) -> None:
        """End the calls that wait for healing, and close the idle links."""
        if self._router:
            self._router.close()
        self._router = None
        self._channel.set_peers([])
