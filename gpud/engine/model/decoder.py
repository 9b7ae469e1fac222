"""Runs steps through a model: from a recording where it can, and in halves where that hides other workers' time."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import cast

import numpy as np

from gpud.checkpoint.manifest import Manifest
from gpud.device.batch import Run, step_phase
from gpud.device.interface import PAGE_TOKENS, Array, Device, Gpu, Phase
from gpud.engine.model import overlap
from gpud.engine.model.graph_check import GraphCheck
from gpud.engine.model.graphs import Graphs
from gpud.engine.model.inputs import Batches, Inputs
from gpud.engine.model.limits import Limits
from gpud.engine.model.mtp import MtpHead
from gpud.engine.model.padding import Padding
from gpud.engine.model.transformer import HIDDEN, Transformer
from gpud.engine.model.weights import DenseWeights, Locate
from gpud.engine.sampling.sampler import BLOCK, Logits
from gpud.experts.router import Router
from gpud.experts.tables import AddressTables
from gpud.layers.layer import Experts, Step


def _nothing() -> None:
    pass


class Decoder:
    """One instance's model. Its routed experts are reached through the router."""

    def __init__(self, manifest: Manifest, locate: Locate, device: Device, router: Router, limits: Limits) -> None:
        self.limits = limits
        self._spec, self._device, self._router = manifest.spec, device, router
        self._gpu = cast(Gpu, device) if device.is_gpu else None
        spec, model = manifest.spec, manifest.check_decoder()
        pages, window_pages, slots = limits.kv_pages, limits.window_pages or limits.kv_pages, limits.state_slots
        spare = 1 if self._gpu else 0  # for padding, which on a CPU would cost as much as real tokens
        weights = DenseWeights(
            manifest, device, locate, pages + spare, window_pages + spare, limits.step_tokens, slots + spare
        )
        self._transformer, self._inputs = Transformer(model, weights), Inputs(model, weights, limits)
        self._weights, self._mtp = weights, manifest.layout.mtp
        self.head: MtpHead | None = None
        self._tables = AddressTables(spec, device)
        self._graphs = Graphs(spec, self._tables, self._inputs, limits.decode_tokens)
        if self._gpu:
            self._graphs.pad_with(Padding(limits.decode_tokens, pages, window_pages, slots))
        self._no_tally = np.zeros(max(spec.expert_count, 1), np.int64)  # a GPU has no empty arrays
        self._tally = device.upload(self._no_tally)
        self._tallies = device.split(self._tally, [((spec.experts,), np.dtype(np.int64))] * len(spec.moe_layers))

    def step(self, runs: Sequence[Run], meanwhile: Callable[[], object] = _nothing) -> list[Logits]:
        """Extend each sequence by its run. Returns the rows of logits that the runs ask for, in their order.

        `meanwhile` is called once: when a GPU has been given the whole step, or else before the step.
        """
        tokens = sum(len(run.tokens) for run in runs)
        is_decoding = step_phase(runs) is Phase.DECODE and tokens <= self.limits.decode_tokens
        if is_decoding and (logits := self._replay(self._router, runs, meanwhile)):
            return logits
        meanwhile()
        overlaps = tokens >= overlap.FEWEST_TOKENS and self._router.calls_peers(self._device, tokens // 2)
        return self._compute(self._router, overlap.halves(runs) if overlaps else [runs])

    def add_head(self) -> None:
        """Load the checkpoint's multi-token head, to which every step then hands its hidden states.

        It comes before `warm_up`. If it raises, the decoder is as it was.
        """
        assert self._mtp
        head = MtpHead(self._spec, self._mtp, self._weights, self._transformer, self._router, self.limits)
        self.head, self._transformer.finishes_every_token = head, True

    def tally(self) -> np.ndarray:
        """int64 [expert number]: the tokens routed so far."""
        return self._device.download(self._tally)[: self._spec.expert_count].copy()

    def warm_up(self) -> None:
        """Compile every kernel, with no experts, and try a GPU's graphs. It writes to the first pages and states."""
        spec, limits = self._spec, self.limits
        page = np.zeros(1, np.int32)
        shapes = [(Phase.DECODE, 1, 1), (Phase.DECODE, 2, 1), (Phase.PREFILL, 1, 2)]
        if gpu := self._gpu:
            gpu.add(*(gpu.upload(np.zeros((1, spec.hidden), np.float32)) for _ in range(2)))
            shapes += [(Phase.DECODE, count, 1) for count in (17, 33, limits.decode_tokens)]
            shapes += [(Phase.PREFILL, count, PAGE_TOKENS) for count in (1, 2, 4, 8, 16, 32, 64)]
        absent = AddressTables(spec, self._device)

        def experts(moe_index: int, x: Array, ids: Array, weights: Array, plus: Array | None) -> Array:
            return self._device.experts(x, ids, weights, absent[moe_index], plus)

        for phase, count, length in shapes:
            if count * length <= limits.step_tokens:
                runs = [Run([0] * length, 0, page, phase)] * count
                self._inputs.prepare(runs)
                self._fetch(self._hand_over(self._forward(self._inputs.upload(runs)(), experts, None)))
        if self._gpu:
            self._check_graphs()
        if self.head:
            self.head.graphs.forms = self._graphs.forms
            self.head.warm_up()
        self._device.upload(self._no_tally, into=self._tally)

    def _check_graphs(self) -> None:
        def plain(router: Router, runs: Sequence[Run]) -> np.ndarray:
            return np.array([logits.row for logits in self._compute(router, [runs])])

        def replayed(router: Router, runs: Sequence[Run]) -> np.ndarray:
            return np.array([logits.row for logits in self._replay(router, runs, _nothing)])

        GraphCheck(self._spec, self._device, self.limits, plain, replayed).restrict(self._graphs)

    def _compute(self, router: Router, parts: Sequence[Sequence[Run]]) -> list[Logits]:
        """Operation by operation. The parts of a step take turns."""
        self._inputs.prepare([run for part in parts for run in part])
        experts, steps, first_row = partial(router.begin, self._tables), [], 0
        for part in parts:
            steps.append(Step(*self._inputs.upload(part)(), experts, self._tallies, {}, first_row=first_row))
            first_row += steps[-1].batch.tokens.shape[0]
        results = [logits for logits in self._transformer.forward(*steps) if logits is not None]
        if self.head:
            self.head.hidden = [step.handed_on[HIDDEN] for step in steps]
        if not results:
            self._device.download(steps[-1].batch.tokens)  # which waits, so that steps do not queue up on a GPU
        return [row for logits in results for row in self._fetch(self._survey(logits))]

    def _replay(self, router: Router, runs: Sequence[Run], meanwhile: Callable[[], object]) -> list[Logits]:
        """Empty, with nothing done, if there can be no recording."""
        outputs = self._graphs.run(self._forward, router, runs, meanwhile)
        if outputs is None:
            return []
        fields = self._hand_over(outputs)
        rows = self._fetch(fields if self._gpu else [fields[0].copy()])
        if len(rows) == sum(run.logit_rows for run in runs):
            return rows
        ends = accumulate(len(run.tokens) for run in runs)
        return [row for run, end in zip(runs, ends, strict=True) for row in rows[end - run.logit_rows : end]]

    def _forward(self, batches: Batches, experts: Experts, real_rows: Array | None) -> list[Array]:
        """The fields of `Logits`, and then the hidden states if there is a head for them."""
        step = Step(*batches, experts, self._tallies, {}, real_rows)
        (logits,) = self._transformer.forward(step)
        return self._survey(logits) + ([step.handed_on[HIDDEN]] if self.head else [])

    def _hand_over(self, outputs: list[Array]) -> list[Array]:
        """Gives the head its part of them, and returns the rest."""
        if not self.head:
            return outputs
        self.head.hidden = outputs[-1:]
        return outputs[:-1]

    def _survey(self, logits: Array) -> list[Array]:
        """The fields of `Logits`. A GPU finds their maxima too, which spares the sampler a pass over each row."""
        return [logits, self._gpu.block_maxima(logits, BLOCK)] if self._gpu else [logits]

    def _fetch(self, fields: Sequence[Array]) -> list[Logits]:
        return list(map(Logits, *(self._gpu.download_all(*fields) if self._gpu else fields)))
