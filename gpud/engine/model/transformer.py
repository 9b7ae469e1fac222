"""The pass from tokens to logits: the embedding, the layers on their residual stream, and the head."""

import contextlib
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from gpud.checkpoint.architecture import Architecture
from gpud.device.interface import Array, Linear
from gpud.engine.model.weights import DenseWeights
from gpud.layers.layer import Forward, Pending, Step
from gpud.layers.residual import Read, Scales, Stream, build_whole_read

HIDDEN = "hidden states"
"""A pass hands on under this key what a multi-token head starts from: the output matrix's input, or the
residual streams if there are several."""


class _Sublayer(NamedTuple):
    read: Read
    forward: Forward
    needs_every_token: bool

    def run(self, stream: Stream, step: Step) -> Generator[None, None, Stream]:
        """Pauses while its result is pending."""
        x, weights = self.read(stream, step)
        result = self.forward(x, step)
        if isinstance(result, Pending):
            try:
                yield
            except GeneratorExit:
                result.abandon()
                raise
            result = result.finish()
        return Stream(stream.values, result, weights)


class Transformer:
    """A model's dense weights and caches on one device."""

    def __init__(
        self,
        model: Architecture,
        weights: DenseWeights,
        tables: Sequence[Linear] = (),
        start: Callable[[Array, Step], Array] | None = None,
    ) -> None:
        """A multi-token head gives another's `tables`, and a `start` from the embeddings to the residual streams."""
        self.finishes_every_token = False
        """Whether `HIDDEN` has a row for each token, and not only for those whose logits are wanted."""
        self._model, self._device = model, weights.device
        residual, scales = model.residual, Scales(model.norm_eps, delta=model.residual_scale)

        def build(number: int) -> list[_Sublayer]:
            layer, parts = model.layers[number], weights.of_layer(number)
            built = [_Sublayer(build_whole_read(parts.device), layer.lookup.build(parts), True)] if layer.lookup else []
            for place, _, half in layer.places:
                needs_every_token = half is layer.mixer or half.reads_token_ids
                built.append(_Sublayer(residual.build(parts, place, scales), half.build(parts), needs_every_token))
            return built

        with ThreadPoolExecutor(8, "load-dense") as pool:
            ends = pool.map(weights.linear, [key for key in ("embedding", "head") if key in weights])
            sublayers = [sublayer for layer in pool.map(build, range(len(model.layers))) for sublayer in layer]
            self.tables = tables = tables or list(ends)
        mixed = max((n + 1 for n, sublayer in enumerate(sublayers) if sublayer.needs_every_token), default=1)
        self._body, self._tail = sublayers[:mixed], sublayers[mixed:]
        self._embedding, self._head = tables[0], tables[-1]
        spread = residual.build_start(self._device, model.hidden)
        self._start = start or (lambda embeddings, _: spread(embeddings))
        self._read_last = residual.build(weights, "norm", scales._replace(gain=model.logit_scale))

    def forward(self, *steps: Step) -> list[Array | None]:
        """For each step float32 [L, vocabulary], or None if it asks for no logits.

        Steps take turns at each pending result, so that one computes while the other waits. If the same layers are
        pending for all, each passes a layer before the next does, which may therefore go on with its sequences.
        """
        logits: list[Array | None] = [None] * len(steps)
        with contextlib.ExitStack() as stack:
            passes = {n: stack.enter_context(contextlib.closing(self._pass(step))) for n, step in enumerate(steps)}
            while passes:
                for n in list(passes):
                    try:
                        next(passes[n])
                    except StopIteration as end:
                        logits[n] = end.value
                        del passes[n]
        return logits

    def _pass(self, step: Step) -> Generator[None, None, Array | None]:
        device, batch, wanted = self._device, step.batch, step.batch.logit_rows.shape[0]
        stream = Stream(self._start(device.embed(self._embedding, batch.tokens, self._model.embedding_scale), step))
        for sublayer in self._body:
            stream = yield from sublayer.run(stream, step)
        # Every token is in the caches now, so the rest is needed only for logits and hidden states.
        if not self.finishes_every_token:
            if not wanted:
                return None
            stream = Stream(*(None if part is None else self._logit_rows(part, step) for part in stream))
        for sublayer in self._tail:
            stream = yield from sublayer.run(stream, step)
        x, _ = self._read_last(stream, step)
        step.handed_on[HIDDEN] = x if self._model.residual.count == 1 else stream.values
        if not wanted:
            return None
        logits = device.linear(self._logit_rows(x, step), self._head)
        return device.soft_cap(logits, self._model.logit_cap) if self._model.logit_cap else logits

    def _logit_rows(self, x: Array, step: Step) -> Array:
        rows = step.batch.logit_rows
        return self._device.gather(x, rows) if rows.shape[0] < x.shape[0] else x
