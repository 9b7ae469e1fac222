"""Runs a model's multi-token head: from a position's hidden state and the token after it, to logits for the next."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from msgspec.structs import replace

from gpud.checkpoint.layout import Mtp
from gpud.checkpoint.spec import ModelSpec
from gpud.device.batch import Run
from gpud.device.interface import PAGE_TOKENS, Array, Gpu, Phase
from gpud.engine.model.graphs import Graphs
from gpud.engine.model.inputs import Batches, Inputs
from gpud.engine.model.limits import Limits
from gpud.engine.model.transformer import HIDDEN, Transformer
from gpud.engine.model.weights import DenseWeights
from gpud.experts.router import Router
from gpud.experts.tables import AddressTables
from gpud.layers.layer import Step

_GIVEN = "given states"


class MtpHead:
    """It shares the model's embedding, output matrix and page numbers. Its cache, states and experts are its own."""

    def __init__(
        self, spec: ModelSpec, mtp: Mtp, weights: DenseWeights, main: Transformer, router: Router, limits: Limits
    ) -> None:
        self.limits = limits
        self.hidden: list[Array] = []
        """The states that `predict` starts from, in parts: those of each token of the model's last step, or else of
        each row that it last predicted."""
        self._device, self._router = weights.device, router
        self._gpu = cast(Gpu, self._device) if self._device.is_gpu else None
        own = weights.of_mtp(mtp, state_slots=2 * limits.sequences)
        join = mtp.start.build(own)

        def start(embeddings: Array, step: Step) -> Array:
            return join(embeddings, step.handed_on.pop(_GIVEN), step.batch)

        self._transformer = Transformer(mtp.model, own, tables=main.tables, start=start)
        self._experts = own.mlp(*(f"expert.{n}" for n in range(spec.experts))) if mtp.model.moe_layers else None
        self._tally = self._device.upload(np.zeros(max(spec.experts, 1), np.int64))  # which nobody reads
        self._inputs = Inputs(mtp.model, own, limits)
        in_the_pool = AddressTables(replace(spec, expert_layouts=()), self._device)
        self.graphs = Graphs(spec, in_the_pool, self._inputs, limits.decode_tokens)
        self._width = mtp.model.residual.count * mtp.model.hidden
        self._recorded = self._device.upload(np.zeros((limits.decode_tokens, self._width), np.float32))

    def predict(self, runs: Sequence[Run], rows: Sequence[int]) -> np.ndarray:
        """The rows of logits that the runs ask for, which last until the next call.

        A run's tokens are those that came after its positions. `rows` says where each position is in `hidden`.
        """
        phase = Phase.DECODE if len(rows) <= self.limits.decode_tokens else Phase.PREFILL
        runs, outputs = [run._replace(phase=phase) for run in runs], None
        if phase is Phase.DECODE:
            self._device.upload(self._on_host(rows), into=self._recorded)
            (states,) = self._device.split(self._recorded, [((len(rows), self._width), np.dtype(np.float32))])
            outputs = self.graphs.run(lambda batches, *_: self._forward(batches, states), self._router, runs, _nothing)
        if outputs is None:
            outputs = self._forward(self._inputs.upload(runs)(), self._on_device(rows))
        self.hidden = outputs[1:]
        return self._device.download(outputs[0]) if outputs else np.empty((0, 0), np.float32)

    def warm_up(self) -> None:
        """Compile its kernels. It writes to the first page and state."""
        page, shapes = np.zeros(1, np.int32), [(1, 1), (2, 1), (1, 2), (3, PAGE_TOKENS)]
        if self._gpu:
            shapes += [(17, 1), (33, 1), *((count, PAGE_TOKENS) for count in (2, 4, 8, 16, 32, 64))]
        for count, length in shapes:
            if count * length <= self.limits.step_tokens:
                self.hidden = [self._device.upload(np.ones((1, self._width), np.float32))]
                self.predict([Run([0] * length, 0, page, Phase.PREFILL)] * count, [0] * count * length)
        self.hidden = []

    def _on_host(self, rows: Sequence[int]) -> np.ndarray:
        parts = self._gpu.download_all(*self.hidden) if self._gpu else self.hidden
        return np.concatenate(parts)[list(rows)].astype(np.float32)

    def _on_device(self, rows: Sequence[int]) -> Array:
        if len(self.hidden) > 1:
            return self._device.upload(self._on_host(rows))
        return self._device.gather(self.hidden[0], self._device.upload(np.array(rows, np.int32)))

    def _forward(self, batches: Batches, states: Array) -> list[Array]:
        """The logits and their hidden states, if any are wanted."""

        def experts(moe_index: int, x: Array, ids: Array, weights: Array, plus: Array | None) -> Array:
            assert self._experts
            return self._device.experts(x, ids, weights, self._experts[0], plus)

        step = Step(*batches, experts, [self._tally], {_GIVEN: states})
        (logits,) = self._transformer.forward(step)
        return [] if logits is None else [logits, step.handed_on[HIDDEN]]


def _nothing() -> None:
    pass
