"""Gets a layer's experts computed for a device: by itself where it holds them, and otherwise through the host."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, cast

import numpy as np

from gpud.device.interface import Array, Device, Gpu
from gpud.experts.channel.client import Channel
from gpud.experts.dispatch import Dispatcher, Pace
from gpud.experts.store import ExpertStore, WholeModel
from gpud.protocol.expert_set import ExpertSet
from gpud.protocol.wire import Peer


class _Pairs(NamedTuple):
    """A layer's inputs on the host."""

    x: np.ndarray
    ids: np.ndarray
    weights: np.ndarray


class Router:
    """Decides where each expert is computed: on the caller's device, or wherever the `Dispatcher` finds it."""

    def __init__(self, model: int, fingerprint: str, store: ExpertStore, channel: Channel, heal_seconds: float) -> None:
        self.store = store
        self.dispatcher = Dispatcher(model, fingerprint, store, channel, heal_seconds)

    def set_routes(
        self, routes: Mapping[Peer, ExpertSet], lost: Collection[int] = (), pace: Pace | None = None
    ) -> None:
        self.dispatcher.set_routes(routes, lost, pace)

    def close(self) -> None:
        self.dispatcher.close()

    def whole_on(self, device: Device) -> WholeModel | None:
        """Its tables, if a device holds every expert. A step then needs nothing of the router."""
        return self.store.whole_model(device.name)

    def run(self, device: Device, moe_index: int, x: Array, ids: Array, weights: Array, plus: Array | None) -> Array:
        """`forward` on a device's arrays, added to `plus`. What the device holds never leaves it."""
        total, rest = self._start_on(device, moe_index, x, ids, weights, plus)
        if rest is None:
            return total
        remainder = self.forward(moe_index, rest.x, rest.ids, rest.weights)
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
        """x [T,H], int32 ids [T,K] and float32 weights [T,K] give the weighted sum, float32 [T,H]."""
        return self.dispatcher.forward(moe_index, x, ids, weights)
