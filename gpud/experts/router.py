"""Gets a layer's experts computed for a device: by itself where it holds them, and otherwise through the host."""

import time
from collections.abc import Collection, Mapping
from typing import cast

import numpy as np

from gpud.device.interface import Array, Device, Gpu
from gpud.device.recording import Pairs
from gpud.experts.cache.cache import ExpertCache
from gpud.experts.channel.client import Channel
from gpud.experts.dispatch import Dispatcher, Pace
from gpud.experts.division import LONG_CALL_TOKENS
from gpud.experts.relief import ReliefWatch
from gpud.experts.store import ExpertStore, ResidentLayer
from gpud.experts.tables import AddressTables
from gpud.layers.layer import Pending
from gpud.protocol.expert_set import ExpertSet
from gpud.protocol.speeds import PaceTarget
from gpud.protocol.wire import Peer


class Router:
    """Decides where each expert is computed: on the caller's device, or wherever the `Dispatcher` finds it."""

    def __init__(self, model: int, fingerprint: str, store: ExpertStore, channel: Channel, heal_seconds: float) -> None:
        self.store = store
        self.dispatcher = Dispatcher(model, fingerprint, store, channel, heal_seconds)
        self.caches: dict[str, ExpertCache] = {}
        """By GPU."""
        self._pace: PaceTarget | None = None
        self._relief = ReliefWatch()

    def set_routes(
        self, routes: Mapping[Peer, ExpertSet], lost: Collection[int] = (), pace: PaceTarget | None = None
    ) -> None:
        self._pace = pace
        self.dispatcher.set_routes(routes, lost, _dispatchers_pace(pace) if pace else None)

    def close(self) -> None:
        self.dispatcher.close()

    def calls_peers(self, device: Device, tokens: int) -> bool:
        """Whether a step of so many tokens would wait for other workers, long enough to do another's work meanwhile."""
        layers = (self._own_layer(device, moe_index, tokens, tokens) for moe_index in self.dispatcher.remote_layers)
        return self.dispatcher.overlaps and not all(layer and layer.whole for layer in layers)

    def own_layer(self, tables: AddressTables, moe_index: int, tokens: int, undrafted: int) -> ResidentLayer | None:
        """The experts that the tables' device is to compute itself, which its table names from now on.

        `undrafted` of the step's tokens are no drafts. Only they count for sharing, so that drafts change no sum.
        Keep the result until the kernels that read the table are launched, and never while waiting for other workers.
        """
        layer = self._own_layer(tables.device, moe_index, tokens, undrafted)
        tables.point_to(moe_index, layer)
        return layer

    def begin(
        self, tables: AddressTables, moe_index: int, x: Array, ids: Array, weights: Array, plus: Array | None
    ) -> Pending:
        """`forward` on a device's arrays, added to `plus`. What the device holds never leaves it."""
        if cache := self.caches.get(tables.device.name):
            cache.before_layer(moe_index, x.shape[0])
        device, layer, rest = tables.device, self.own_layer(tables, moe_index, x.shape[0], x.shape[0]), None
        if not (layer and layer.whole):
            pairs = Pairs(*cast(Gpu, device).download_all(x, ids, weights)) if device.is_gpu else Pairs(x, ids, weights)
            rest = self.begin_rest(moe_index, layer, pairs)
        try:
            total = device.experts(x, ids, weights, tables[moe_index], plus) if layer else plus
        except BaseException:
            if rest:
                rest.abandon()
            raise
        if rest is None:
            return Pending(lambda: total)

        def finish() -> Array:
            sums = device.upload(rest.finish()) if device.is_gpu else rest.finish()
            return sums if total is None else device.add(total, sums)

        return Pending(finish, rest.abandon)

    def begin_rest(self, moe_index: int, layer: ResidentLayer | None, pairs: Pairs) -> Pending | None:
        """Start on those of a split layer's pairs that the device lacks, if any. The sum is a host's float32 [T,H].

        Each split layer's routing passes through here, recorded or not.
        """
        for cache in tuple(self.caches.values()):
            cache.note(moe_index, pairs.ids)
        if layer is None:
            return self._begin_watched(moe_index, pairs)
        ids = layer.lacking.take(pairs.ids)
        return self._begin_on_host(moe_index, Pairs(pairs.x, ids, pairs.weights)) if ids.max() >= 0 else None

    def _own_layer(self, device: Device, moe_index: int, tokens: int, undrafted: int) -> ResidentLayer | None:
        """None also where peers take some of what the device holds: the dispatcher then divides all the pairs."""
        if (
            moe_index in self.dispatcher.remote_layers
            and self._may_lend(tokens, undrafted)
            and self.dispatcher.lends(moe_index, tokens)
        ):
            return None
        return self.store.layer(device.name, moe_index)

    def _may_lend(self, tokens: int, undrafted: int) -> bool:
        if tokens > LONG_CALL_TOKENS:  # a lost time slice is nothing to a prompt
            return True
        is_enough = self._pace is None or undrafted >= self._pace.fewest_streams
        return is_enough and not self._relief.is_paused(time.monotonic())

    def _begin_watched(self, moe_index: int, pairs: Pairs) -> Pending:
        """A whole layer, timed against what this worker would take alone if peers may relieve it."""
        pace, began = self._pace, time.monotonic()
        started = self._begin_on_host(moe_index, pairs)
        tokens = len(pairs.ids)
        if pace is None or tokens > LONG_CALL_TOKENS or not self.dispatcher.lends(moe_index, tokens):
            return started
        weight_bytes = len(set(pairs.ids.ravel().tolist())) * self.store.spec.expert_layouts[moe_index].size

        def finish() -> Array:
            total, now = started.finish(), time.monotonic()
            self._relief.note(now - began, weight_bytes / pace.own_speed, now)
            return total

        return Pending(finish, started.abandon)

    def _begin_on_host(self, moe_index: int, pairs: Pairs) -> Pending:
        started = self.dispatcher.begin(moe_index, *pairs)
        return Pending(started.finish, started.abandon)

    def forward(self, moe_index: int, x: np.ndarray, ids: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """x [T,H], int32 ids [T,K] and float32 weights [T,K] give the weighted sum, float32 [T,H]."""
        return self.dispatcher.forward(moe_index, x, ids, weights)


def _dispatchers_pace(target: PaceTarget) -> Pace:
    speeds: dict[int | None, float] = dict([(None, target.own_speed), *target.speeds.items()])
    weights: dict[int | None, float] = dict([(None, target.own_prompt_weight), *target.prompt_weights.items()])
    return Pace(speeds, target.delays, weights, target.overlaps)
