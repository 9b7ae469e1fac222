"""Gets each (token, expert) pair computed exactly once, in this process or on a worker that holds the expert."""

import functools
import threading
import time
from collections.abc import Collection, Mapping
from itertools import product
from typing import NamedTuple

import numpy as np
from prometheus_client import Counter, Histogram

from gpud.errors import NoLiveCopy
from gpud.experts.channel import widths
from gpud.experts.channel.client import Channel
from gpud.experts.channel.link import CallOutcome
from gpud.experts.channel.messages import MAX_TOKENS, ExpertCall
from gpud.experts.channel.patience import call_seconds
from gpud.experts.division import LONG_CALL_TOKENS, Division, Holder
from gpud.experts.store import ExpertStore
from gpud.loop import show_life
from gpud.protocol.expert_set import ExpertSet
from gpud.protocol.wire import PROTOCOL, Peer

FAILOVERS = Counter("gpud_expert_failovers", "Times that a router turned away from a worker that failed or was lost")
CALL_SECONDS = Histogram(
    "gpud_expert_call_seconds",
    "From sending a layer's calls to other workers until all their answers are in hand",
    buckets=(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5),
)

_Refusals = dict[Peer, np.ndarray]
"""bool [E] for each peer: the experts of a layer that it has failed to compute during one round."""


class Pace(NamedTuple):
    """How fast the caller and its peers are, by worker id, with None for the caller.

    It lets peers take some of what the caller holds too. Without it, the caller computes all that it can.
    """

    speeds: Mapping[int | None, float] = {}
    """Bytes of weights a second, for one token. A peer that is missing has its `Peer.speed`."""
    delays: Mapping[int, float] = {}
    """The seconds that a call adds to its computing, for each peer that may relieve the caller in short calls."""
    prompt_weights: Mapping[int | None, float] = {}
    """The shares of a long call's tokens, for the caller and each peer that may relieve it then."""
    overlaps: bool = True
    """Whether a long step that calls peers is worth cutting in halves."""

    def holder(self, peer: Peer | None, held: np.ndarray, own: np.ndarray, size: int, long: bool) -> Holder:
        """`held` and `own` are its and the caller's experts of a layer, each of `size` bytes."""
        key, own_speed = peer.id if peer else None, self.speeds.get(None, 1.0)
        speed = self.speeds.get(key, peer.speed if peer else own_speed)
        if peer and key not in (self.prompt_weights if long else self.delays):
            held = held & ~own
        if long:
            return Holder(peer, held, 1 / self.prompt_weights.get(key, speed / own_speed))
        return Holder(peer, held, size / speed, self.delays.get(peer.id, 0.0) if peer else 0.0)


class _Known(NamedTuple):
    """The divisions of the layers, for as long as what they were worked out from stays the same."""

    routes: Mapping[Peer, ExpertSet]
    lost: Mapping[Peer, str]
    divisions: dict[tuple[int, bool], tuple[int, Division]]
    """By MoE index, and whether the call is long. Each with the store's count of changes to its layer."""


class Dispatcher:
    """Has one model's experts computed on host arrays. It knows who holds them, and turns to another if one fails."""

    def __init__(self, model: int, fingerprint: str, store: ExpertStore, channel: Channel, heal_seconds: float) -> None:
        self.store, self.channel = store, channel
        self.routes: Mapping[Peer, ExpertSet] = {}
        self.remote_layers: frozenset[int] = frozenset()
        """The MoE indices that have a route to a peer."""
        self._model, self._fingerprint, self._heal_seconds = model, fingerprint, heal_seconds
        self._pace: Pace | None = None
        self._held: dict[Peer, np.ndarray] = {}
        """bool [layers, E]"""
        self._known = _Known(self.routes, {}, {})
        self._patience = functools.lru_cache(1024)(functools.partial(call_seconds, store.spec))
        self._used: set[Peer] = set()
        self._changed = threading.Condition()
        self._closed = False

    def set_routes(
        self, routes: Mapping[Peer, ExpertSet], lost: Collection[int] = (), pace: Pace | None = None
    ) -> None:
        """`lost` has the ids of the workers that the controller has lost."""
        for peer in self.routes:
            if peer.id in lost:
                self._turn_from(peer)
        if routes == self.routes and pace == self._pace:
            return
        spec = self.store.spec
        held = {peer: experts.mask(spec.expert_count).reshape(-1, spec.experts) for peer, experts in routes.items()}
        with self._changed:
            self._used = {peer for peer in routes if peer in self._used or peer not in self.routes}
            self._held, self._pace = held, pace
            self.remote_layers = frozenset(n for mask in held.values() for n in np.flatnonzero(mask.any(1)).tolist())
            self.routes = dict(routes)  # last, since a new one outdates the divisions
            self._changed.notify_all()

    def close(self) -> None:
        """End the calls that wait for healing."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def begin(self, moe_index: int, x: np.ndarray, ids: np.ndarray, weights: np.ndarray) -> "Round":
        """Send other workers their part of a layer, and return at once. The arrays must not change until it ends.

        They are contiguous: x [T,H] of any float type, int32 ids [T,K] with -1 for none, and float32 weights [T,K].
        """
        return Round(self, moe_index, x, ids, weights)

    def forward(self, moe_index: int, x: np.ndarray, ids: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The weighted sum, float32 [T,H]."""
        return Round(self, moe_index, x, ids, weights).finish()

    @property
    def overlaps(self) -> bool:
        return self._pace is None or self._pace.overlaps

    def lends(self, moe_index: int, tokens: int) -> bool:
        """Whether, in a call of so many tokens, a live peer may take some of the experts that the caller holds."""
        return self._division(moe_index, tokens > LONG_CALL_TOKENS, {}).lends

    def _division(self, moe_index: int, long: bool, refused: _Refusals) -> Division:
        if refused:
            return self._new_division(moe_index, long, refused)
        known, routes, lost, changes = self._known, self.routes, self.channel.lost, self.store.changes[moe_index]
        if known.routes is not routes or known.lost is not lost:
            known = self._known = _Known(routes, lost, {})
        kept = known.divisions.get((moe_index, long))
        if kept is None or kept[0] != changes:
            kept = known.divisions[moe_index, long] = changes, self._new_division(moe_index, long, refused)
        return kept[1]

    def _new_division(self, moe_index: int, long: bool, refused: _Refusals) -> Division:
        spec, pace, own = self.store.spec, self._pace or Pace(), self.store.held(moe_index)
        size, holders = spec.expert_layouts[moe_index].size, []
        for peer, layers in self._held.items():
            held = layers[moe_index] & ~refused.get(peer, np.False_)
            if peer not in self.channel.lost:
                holders.append(pace.holder(peer, held, own, size, long))
            elif held.any():
                self._turn_from(peer)
        holders.sort(key=lambda holder: -holder.held.sum())  # among equals, the fewest messages
        holders.insert(0, pace.holder(None, own, own, size, long))
        return Division([holder for holder in holders if holder.held.any()], spec.experts, self.channel.caller)

    def _turn_from(self, peer: Peer) -> None:
        """Count a failover, once for each loss of a peer that it could have called."""
        with self._changed:
            if peer in self._used:
                self._used.remove(peer)
                FAILOVERS.inc()

    def _call(self, moe_index: int, x: widths.Narrowed, tokens: int, top_k: int) -> ExpertCall:
        return ExpertCall(
            protocol=PROTOCOL,
            model=self._model,
            fingerprint=self._fingerprint,
            row=moe_index,
            tokens=tokens,
            top_k=top_k,
            width=x.width,
            block=x.block,
            patience=self._patience(moe_index, tokens, top_k),
        )

    def _note_failure(self, peer: Peer, outcome: CallOutcome, refused: _Refusals) -> None:
        answer, experts = outcome.answer, self.store.spec.experts
        missing = np.isin(np.arange(experts), answer.missing) & ~refused.get(peer, np.False_)
        refused[peer] = missing | refused.get(peer, np.False_) if missing.any() else np.ones(experts, bool)
        if not answer.missing:
            self.channel.mark_lost(peer, answer.error or "its answer has the wrong size")
            self._turn_from(peer)

    def _wait_for_healing(self, moe_index: int, expert: int, since: float) -> None:
        if self._closed or time.monotonic() > since + self._heal_seconds:
            layer, causes = self.store.spec.moe_layers[moe_index], self.channel.lost.items()
            lost = "".join(f"; worker {peer.name} is lost: {cause}" for peer, cause in causes)
            raise NoLiveCopy(f"expert {expert} of layer {layer} has no live copy{lost}")
        with self._changed:
            self._changed.wait(0.02)  # a local load or a revived peer does not notify
        show_life()


class Round:
    """One layer's pairs, from when their calls are sent until all are summed. `finish` or `abandon` must follow."""

    def __init__(
        self, dispatcher: Dispatcher, moe_index: int, x: np.ndarray, ids: np.ndarray, weights: np.ndarray
    ) -> None:
        self._dispatcher, self._moe_index = dispatcher, moe_index
        self._x, self._ids, self._weights = x, ids, weights
        self._narrowed: dict[int, widths.Narrowed] = {}
        self._refused: _Refusals = {}
        self._fits = 0 < len(x) <= MAX_TOKENS and ids.shape[1] <= dispatcher.store.spec.top_k
        if self._fits:
            self._send(ids)

    def finish(self, out: np.ndarray | None = None) -> np.ndarray:
        """Compute this process's share and add the others'. Returns the sum, float32 [T,H]: `out`, if that is given."""
        total = np.empty(self._x.shape, np.float32) if out is None else out
        total.fill(0)
        if self._fits:
            self._complete(total)
        else:
            self._complete_in_parts(total)
        return total

    def abandon(self) -> None:
        """Give up the calls that are under way. It does nothing after `finish`."""
        if self._fits:
            self._flight.abandon()

    def _complete_in_parts(self, total: np.ndarray) -> None:
        """Scratch memory grows with the pairs, so a caller's are taken no more at a time than the model's own."""
        top_k = self._dispatcher.store.spec.top_k
        for start, first in product(range(0, len(total), MAX_TOKENS), range(0, self._ids.shape[1], top_k)):
            part, picks = slice(start, start + MAX_TOKENS), slice(first, first + top_k)
            ids, weights = (np.ascontiguousarray(array[part, picks]) for array in (self._ids, self._weights))
            Round(self._dispatcher, self._moe_index, self._x[part], ids, weights)._complete(total[part])

    def _complete(self, total: np.ndarray) -> None:
        stuck_since = None
        while (owed := self._collect(total)) is not None:
            if self._own is None and not self._asked:
                stuck_since = stuck_since or time.monotonic()
                self._dispatcher._wait_for_healing(self._moe_index, owed.max(), stuck_since)
                self._refused.clear()
            self._send(owed)

    def _send(self, ids: np.ndarray) -> None:
        """`ids` holds the pairs that are still owed, and -1 for those whose result is in hand."""
        dispatcher, calls = self._dispatcher, {}
        division = dispatcher._division(self._moe_index, len(ids) > LONG_CALL_TOKENS, self._refused)
        shares, self._unheld = division.divide(ids)
        self._own: np.ndarray | None = None
        self._asked: list[tuple[Peer, np.ndarray, np.ndarray | None]] = []
        """Each peer, its pairs, and the tokens that it was sent, or None for all."""
        for peer, pairs in shares:
            if peer is None:
                self._own = pairs
                continue
            tokens, x = _tokens_of(pairs), self._x_for(peer)
            arrays = (*x.arrays, pairs, self._weights)
            if tokens is not None:
                arrays = tuple(array[tokens] for array in arrays)
            calls[peer] = dispatcher._call(self._moe_index, x, *arrays[-1].shape), arrays
            self._asked.append((peer, pairs, tokens))
        self._flight = dispatcher.channel.send(calls)
        self._sent_at = time.monotonic()
        dispatcher._used.update(calls)

    def _x_for(self, peer: Peer) -> widths.Narrowed:
        block = 0
        if peer.cpu_only and self._x.nbytes >= widths.LEAST_BYTES:
            block = widths.rounding_block(self._dispatcher.store.spec.expert_layouts[self._moe_index])
        if block not in self._narrowed:
            self._narrowed[block] = widths.narrow(self._x, block)
        return self._narrowed[block]

    def _collect(self, total: np.ndarray) -> np.ndarray | None:
        """Add the results of what was last sent. Returns the pairs that are still owed, if any."""
        owed = self._unheld
        try:
            if self._own is not None:
                x = self._x.astype(np.float32, copy=False)
                local = self._dispatcher.store.compute(self._moe_index, x, self._own, self._weights)
                local.add_to(total)
                owed = _together(owed, local.rest)  # which were evicted meanwhile
        except BaseException:
            self._flight.abandon()
            raise
        outcomes = self._flight.wait()
        if outcomes:
            CALL_SECONDS.observe(time.monotonic() - self._sent_at)
        for peer, pairs, tokens in self._asked:  # in a fixed order, whoever answered first
            answer, payload = outcome = outcomes[peer]
            shape = total.shape if tokens is None else (len(tokens), total.shape[1])
            if answer.error or answer.missing or len(payload) != 4 * shape[0] * shape[1]:
                self._dispatcher._note_failure(peer, outcome, self._refused)
                owed = _together(owed, pairs)
            elif tokens is None:
                total += np.ndarray(shape, np.float32, payload)
            else:
                total[tokens] += np.ndarray(shape, np.float32, payload)
        return owed


def _tokens_of(pairs: np.ndarray) -> np.ndarray | None:
    """The tokens that have any of these pairs, or None if all do."""
    if len(pairs) == 1:
        return None
    tokens = (pairs.max(1) >= 0).nonzero()[0]
    return tokens if 0 < len(tokens) < len(pairs) else None


def _together(some: np.ndarray | None, others: np.ndarray | None) -> np.ndarray | None:
    if some is None or others is None:
        return others if some is None else some
    return np.where(some >= 0, some, others)
