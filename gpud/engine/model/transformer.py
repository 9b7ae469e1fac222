"""The pass from tokens to logits: the embedding, the layers on their residual stream, and the head."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from gpud.checkpoint.architecture import Architecture
from gpud.device.interface import Array
from gpud.engine.model.weights import DenseWeights
from gpud.layers.layer import Forward, Step


class _Sublayer(NamedTuple):
    norm: Array
    forward: Forward
    mixes_tokens: bool


class Transformer:
    """A model's dense weights and caches on one device."""

    def __init__(self, model: Architecture, weights: DenseWeights) -> None:
        self._model, self._device, self._dtype = model, weights.device, weights.dtype

        def build(number: int) -> list[_Sublayer]:
            layer, parts = model.layers[number], weights.of_layer(number)
            halves = (("attention_norm", layer.mixer), ("mlp_norm", layer.feed_forward))
            return [
                _Sublayer(parts.vector(key), half.build(parts), half is layer.mixer) for key, half in halves if half
            ]

        with ThreadPoolExecutor(8, "load-dense") as pool:
            ends = pool.map(weights.linear, [key for key in ("embedding", "head") if key in weights])
            sublayers = [sublayer for layer in pool.map(build, range(len(model.layers))) for sublayer in layer]
            tables = list(ends)
        mixed = max((n + 1 for n, sublayer in enumerate(sublayers) if sublayer.mixes_tokens), default=1)
        self._body, self._tail = sublayers[:mixed], sublayers[mixed:]
        self._embedding, self._head = tables[0], tables[-1]
        self._norm = self._device.upload(weights.decoded("norm").reshape(-1) * model.logit_scale)

    def forward(self, step: Step) -> Array | None:
        """float32 [L, vocabulary], or None if the batch asks for no logits."""
        device, batch, wanted = self._device, step.batch, step.batch.logit_rows.shape[0]
        stream, delta = device.embed(self._embedding, batch.tokens, self._model.embedding_scale), None
        for sublayer in self._body:
            delta = sublayer.forward(self._add_norm(stream, delta, sublayer.norm), step)
        # Every token is in the caches now, so the rest is needed only for logits.
        if not wanted:
            return None
        if wanted < batch.tokens.shape[0]:
            stream, delta = device.gather(stream, batch.logit_rows), device.gather(delta, batch.logit_rows)
        for sublayer in self._tail:
            delta = sublayer.forward(self._add_norm(stream, delta, sublayer.norm), step)
        return device.linear(self._add_norm(stream, delta, self._norm), self._head)

    def _add_norm(self, stream: Array, delta: Array | None, gain: Array) -> Array:
        return self._device.add_norm(stream, delta, self._model.residual_scale, gain, self._model.norm_eps, self._dtype)
