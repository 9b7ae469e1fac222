"""For a long prompt, the host's experts visit the GPU: each layer's cross while the layer before it computes."""

import numpy as np

from gpud.experts.cache import policy
from gpud.experts.cache.copier import Arrival, Copier


class Streamer:
    """It borrows slots for two layers from the coldest of the cache. What finds no slot stays with the CPU."""

    def __init__(self, copier: Copier, layers: int, layer_experts: int) -> None:
        self._copier, self._layers, self._layer_experts = copier, layers, layer_experts
        self._layer: int | None = None
        self._visitors: list[int] = []
        self._ahead: tuple[int, Arrival] | None = None

    def bring(self, moe_index: int, heat: np.ndarray) -> None:
        """Returns once this layer's experts are on the GPU, with the next layer's on their way."""
        if moe_index == self._layer:  # as for the second half of a chunk
            return
        if self._ahead and self._ahead[0] != moe_index:
            self.end()
        self._copier.drop(self._visitors)
        self._layer, self._visitors = moe_index, []
        arrive = self._ahead[1] if self._ahead else self._begin(moe_index, heat)
        self._ahead = None
        try:
            # The last layer's experts mostly get only the few tokens whose logits are wanted.
            if moe_index + 2 < self._layers:
                self._ahead = moe_index + 1, self._begin(moe_index + 1, heat)
        finally:
            self._visitors = arrive()

    def end(self) -> None:
        """Gives all slots back."""
        ahead, self._ahead = self._ahead, None
        self._copier.drop([*self._visitors, *(ahead[1]() if ahead else ())])
        self._layer, self._visitors = None, []

    def _begin(self, moe_index: int, heat: np.ndarray) -> Arrival:
        copier, each = self._copier, self._layer_experts
        cached, on_host = copier.masks()
        layer = slice(moe_index * each, (moe_index + 1) * each)
        missing = (layer.start + np.flatnonzero(on_host[layer] & ~cached[layer]))[: copier.slots.allowed // 2]
        if (lack := len(missing) - copier.slots.available) > 0:
            cached[max(layer.start - each, 0) : layer.stop] = False  # those are about to be used
            copier.drop(policy.lowest(heat, np.flatnonzero(cached), lack).tolist())
        return copier.begin(missing.tolist(), "prompt")
