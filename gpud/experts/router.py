"""Gets each (token, expert) pair computed exactly once, here or on a worker that holds the expert."""

import threading
import time
from collections.abc import Collection, Mapping
from itertools import product
from typing import NamedTuple, cast

import numpy as np
from prometheus_client import Counter, Histogram

from gpud.device.interface import Array, Device, Gpu
from gpud.errors import NoLiveCopy
from gpud.experts.channel.client import CallOutcome, Channel
from gpud.experts.channel.messages import MAX_TOKENS, ExpertCall
from gpud.experts.channel.patience import call_seconds
from gpud.experts.store import ExpertStore, WholeModel
from gpud.loop import show_life
from gpud.protocol.expert_set import ExpertSet
from gpud.protocol.wire import PROTOCOL, Peer

FAILOVERS = Counter("gpud_expert_failovers", "Times that a router turned away from a worker that failed or was lost")
CALL_SECONDS = Histogram(
    "gpud_expert_call_seconds",
    "From sending a layer's calls to other workers until all their answers are in hand",
    buckets=(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5),
)

SHARED_TOKENS = 8
"""From so many in a call, an expert's copies share its work. For fewer, that is not worth more messages."""


class _Route(NamedTuple):
    peer: Peer
    held: np.ndarray
    """bool [E], for one layer."""
    whole: bool


class _Pairs(NamedTuple):
    """A layer's inputs on the host."""

    x: np.ndarray
    ids: np.ndarray
    weights: np.ndarray


class Router:
    """Decides where each expert is computed: on the caller's device, on another of this worker's, or on a peer."""

    def __init__(self, model: int, fingerprint: str, store: ExpertStore, channel: Channel, heal_seconds: float) -> None:
        self.store = store
        self._model, self._fingerprint = model, fingerprint
        self._channel, self._heal_seconds = channel, heal_seconds
        self._routes: list[list[_Route]] = [[] for _ in store.spec.moe_layers]
        self._peers: Mapping[Peer, ExpertSet] = {}
        self._used: set[Peer] = set()
        self._changed = threading.Condition()
        self._closed = False

    def set_routes(self, routes: Mapping[Peer, ExpertSet], lost: Collection[int] = ()) -> None:
        """`lost` has the ids of the workers that the controller has lost."""
        for peer in self._peers:
            if peer.id in lost:
                self._turn_from(peer)
        if routes == self._peers:
            return
        spec = self.store.spec
        table: list[list[_Route]] = [[] for _ in spec.moe_layers]
        for peer, experts in routes.items():
            held = experts.mask(spec.expert_count).reshape(-1, spec.experts)
            for moe_index in np.flatnonzero(held.any(1)):
                table[moe_index].append(_Route(peer, held[moe_index], bool(held[moe_index].all())))
        for options in table:  # clearly faster workers first, and then the fewest messages
            options.sort(key=lambda option: (-(option.peer.speed.bit_length() // 2), -option.held.sum()))
        with self._changed:
            self._used = {peer for peer in routes if peer in self._used or peer not in self._peers}
            self._routes, self._peers = table, routes
            self._changed.notify_all()

    def _turn_from(self, peer: Peer) -> None:
        """Count a failover, once for each loss of a peer that it could have called."""
        with self._changed:
            if peer in self._used:
                self._used.remove(peer)
                FAILOVERS.inc()

    def close(self) -> None:
        """End the calls that wait for healing."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def whole_on(self, device: Device) -> WholeModel | None:
        """Its tables, if a device holds every expert. A step then needs nothing of the router."""
        return self.store.whole_model(device.name)

    def run(self, device: Device, moe_index: int, x: Array, ids: Array, weights: Array, plus: Array | None) -> Array:
        """`forward` on a device's arrays, added to `plus`. What the device holds never leaves it."""
        total, rest = self._start_on(device, moe_index, x, ids, weights, plus)
        if rest is None:
            return total
        remainder = self.forward(moe_index, rest.x.astype(np.float32, copy=False), rest.ids, rest.weights)
        if total is None:
            return device.upload(remainder)
        return cast(Gpu, device).add(total, device.upload(remainder)) if device.is_gpu else total + remainder

    def _start_on(
        self, device: Device, moe_index: int, x: Array, ids: Array, weights: Array, plus: Array | None
    ) -> tuple[Array | None, _Pairs | None]:
        """Returns the sum that the device has been given, and the pairs that are left.

        The CPU takes no part of a split layer here, since it does that while its calls to other workers are under way.
        """
        layer = self.store.layer(device.name, moe_index)
        if layer and layer.whole:
            return device.experts(x, ids, weights, layer.table, plus), None
        if not device.is_gpu:
            return plus, _Pairs(x, ids, weights)
        pairs = _Pairs(*cast(Gpu, device).download_all(x, ids, weights))
        if layer is None or not layer.held[pairs.ids].any():
            return plus, pairs
        here, total = layer.held[pairs.ids], device.experts(x, ids, weights, layer.table, plus)
        return total, None if here.all() else pairs._replace(ids=np.where(here, -1, pairs.ids))

    def forward(self, moe_index: int, x: np.ndarray, ids: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """float32 x [T,H], int32 ids [T,K] and float32 weights [T,K] give the weighted sum [T,H]."""
        total, top_k = np.zeros(x.shape, np.float32), self.store.spec.top_k
        # Scratch memory grows with the pairs, so a caller's are taken no more at a time than the model's own.
        for start, first in product(range(0, len(x), MAX_TOKENS), range(0, ids.shape[1], top_k)):
            part, picks = slice(start, start + MAX_TOKENS), slice(first, first + top_k)
            some_ids, some_weights = np.ascontiguousarray(ids[part, picks]), np.ascontiguousarray(weights[part, picks])
            self._complete(moe_index, x[part], some_ids, some_weights, total[part])
        return total

    def _complete(self, moe_index: int, x: np.ndarray, ids: np.ndarray, weights: np.ndarray, total: np.ndarray) -> None:
        """`ids` holds the pairs that are still owed, and -1 for those whose result is in `total`."""
        refused: dict[Peer, np.ndarray] = {}
        deadline = None
        while True:
            if (owed := self._attempt(moe_index, x, ids, weights, total, refused)) is None:
                return
            if owed is not ids:
                ids = owed
                continue
            deadline = deadline or time.monotonic() + self._heal_seconds
            if self._closed or time.monotonic() > deadline:
                layer, causes = self.store.spec.moe_layers[moe_index], self._channel.lost.items()
                lost = "".join(f"; worker {peer.name} is lost: {cause}" for peer, cause in causes)
                raise NoLiveCopy(f"expert {ids.max()} of layer {layer} has no live copy{lost}")
            with self._changed:
                self._changed.wait(0.02)  # a local load or a revived peer does not notify
            show_life()
            refused.clear()

    def _attempt(
        self,
        moe_index: int,
        x: np.ndarray,
        ids: np.ndarray,
        weights: np.ndarray,
        total: np.ndarray,
        refused: dict[Peer, np.ndarray],
    ) -> np.ndarray | None:
        """One round of calls. Returns the pairs still owed, if any: `ids` itself if there was nobody to ask."""
        local = self.store.compute(moe_index, x, ids, weights)
        rest, calls, options = local.rest, {}, []
        for option in self._routes[moe_index]:
            if option.peer in self._channel.lost:
                self._turn_from(option.peer)
            elif refused and option.peer in refused:
                options.append(_Route(option.peer, option.held & ~refused[option.peer], False))
            else:
                options.append(option)
        asked: dict[Peer, tuple[np.ndarray | slice, np.ndarray]] = {}
        if rest is not None and options:
            asked, rest = _divide(options, rest, self._channel.caller)
        for peer, (tokens, wanted) in asked.items():
            arrays = x[tokens], wanted[tokens], weights[tokens]
            calls[peer] = self._call(moe_index, *arrays[1].shape), arrays
            self._used.add(peer)
        began, flight = time.monotonic(), self._channel.send(calls)
        try:
            local.add_to(total)
        finally:
            outcomes = flight.wait()
        if calls:
            CALL_SECONDS.observe(time.monotonic() - began)
        for peer, (tokens, wanted) in asked.items():  # in a fixed order, whoever answered first
            sent = calls[peer][1][0]
            if self._accept(peer, outcomes[peer], sent.nbytes, refused):
                total[tokens] += np.frombuffer(outcomes[peer].payload, np.float32).reshape(sent.shape)
            else:
                rest = wanted.copy() if rest is None else np.maximum(rest, wanted)
        return rest

    def _accept(self, peer: Peer, outcome: CallOutcome, size: int, refused: dict[Peer, np.ndarray]) -> bool:
        answer, experts = outcome.answer, self.store.spec.experts
        if not answer.error and not answer.missing and len(outcome.payload) == size:
            return True
        missing = np.isin(np.arange(experts), answer.missing) & ~refused.get(peer, np.False_)
        refused[peer] = missing | refused.get(peer, np.False_) if missing.any() else np.ones(experts, bool)
        if not answer.missing:
            self._channel.mark_lost(peer, answer.error or "its answer has the wrong size")
            self._turn_from(peer)
        return False

    def _call(self, moe_index: int, tokens: int, top_k: int) -> ExpertCall:
        return ExpertCall(
            protocol=PROTOCOL,
            model=self._model,
            fingerprint=self._fingerprint,
            row=moe_index,
            tokens=tokens,
            top_k=top_k,
            patience=call_seconds(self.store.spec, moe_index, tokens, top_k),
        )


def _divide(
    options: list[_Route], ids: np.ndarray, caller: int
) -> tuple[dict[Peer, tuple[np.ndarray | slice, np.ndarray]], np.ndarray | None]:
    """Give each pair of ids [T,K] to one holder. Returns each one's tokens and ids, and the pairs that nobody holds."""
    if options[0].whole and (len(ids) < SHARED_TOKENS or len(options) == 1):  # the usual case
        return {options[0].peer: (slice(None), ids)}, None
    reach = np.cumsum([option.held * float(option.peer.speed) for option in options], 0)[:, ids]  # [P,T,K]
    # By speed, with multiples of the golden ratio as lots: they spread evenly, and are the same for the same call.
    lots = (np.arange(len(ids)) + caller % 1024) * 0.618034 % 1 * (len(ids) >= SHARED_TOKENS)
    chosen = np.where(ids >= 0, (reach <= lots[:, None] * reach[-1]).sum(0), -1)
    asked: dict[Peer, tuple[np.ndarray | slice, np.ndarray]] = {}
    for number, option in enumerate(options):
        if (theirs := chosen == number).any():
            asked[option.peer] = theirs.any(1).nonzero()[0], np.where(theirs, ids, -1)
    nowhere = chosen == len(options)
    return asked, ids if not asked else np.where(nowhere, ids, -1) if nowhere.any() else None
