"""The usual call of a decoding step, computed with as little Python as can be: one copy, and a recorded kernel."""

import numpy as np

from gpud.checkpoint.spec import ModelSpec
from gpud.device.interface import Device, ExpertTable
from gpud.experts.channel import service
from gpud.experts.channel.messages import ExpertCall
from gpud.experts.store import ExpertStore
from gpud.formats.mlp import MlpLayout

MOST_TOKENS = 4


class _Recorded:
    """The CPU's experts on arrays that stay in place, for one shape of call and any layer with that layout."""

    def __init__(self, device: Device, spec: ModelSpec, layout: MlpLayout, tokens: int) -> None:
        self.weight_bytes = tokens * spec.top_k * layout.size
        words = np.zeros(tokens * (spec.hidden + 2 * spec.top_k), np.float32)
        self.payload = words.view(np.uint8).data
        x, ids, weights = (
            part.reshape(tokens, -1) for part in np.split(words, [tokens * spec.hidden, -tokens * spec.top_k])
        )
        self.ids, self.addresses = ids.view(np.int32), np.zeros(spec.experts, np.int64)
        table = ExpertTable(self.addresses, layout)
        self.total, self.replay = device.recorder().record(lambda: device.experts(x, self.ids, weights, table))


class Shortcut:
    """For one thread. Whatever is unusual about a call, malformed ones included, is left to `service.plan`."""

    def __init__(self) -> None:
        self._recorded: dict[tuple[MlpLayout, int, int, int], _Recorded] = {}

    def compute(self, store: ExpertStore, call: ExpertCall, payload: memoryview) -> np.ndarray | None:
        """The sum, which lasts until the next call, or None."""
        spec, layers = store.spec, store.layers(call.row)
        usual = 0 < call.tokens <= MOST_TOKENS and call.top_k == spec.top_k and call.width == "F32"
        if not usual or len(layers) != 1 or layers[0].device.is_gpu:
            return None
        layer, layout = layers[0], spec.expert_layouts[call.row]
        shape = layout, spec.experts, call.top_k, call.tokens
        recorded = self._recorded.get(shape)
        if recorded is None:
            recorded = self._recorded[shape] = _Recorded(layer.device, spec, layout, call.tokens)
        if len(payload) != len(recorded.payload) or recorded.weight_bytes > service.QUICK_BYTES:
            return None
        recorded.payload[:] = payload
        if not layer.has_all(recorded.ids):
            return None
        recorded.addresses[:] = layer.addresses
        recorded.replay(0, 1)
        total: np.ndarray = recorded.total
        return total
