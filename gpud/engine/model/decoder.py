"""Runs steps through a model: it packs their tokens, replays them from a recording where it can, and fetches logits."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from gpud.checkpoint.manifest import Manifest
from gpud.device.batch import Packer, Run, step_phase
from gpud.device.interface import PAGE_TOKENS, Array, Batch, Device, ExpertTable, Gpu, Phase
from gpud.engine.model.transformer import Transformer
from gpud.engine.model.weights import DenseWeights, Locate
from gpud.engine.sampling.sampler import BLOCK, Logits
from gpud.experts.router import Router
from gpud.experts.store import WholeModel
from gpud.layers.layer import Step


class Limits(NamedTuple):
    context: int
    kv_pages: int
    step_tokens: int
    sequences: int
    idle_pages: float = math.inf
    shared_prompt_tokens: int = 1024
    """The most tokens of prompts in a step while several callers use the instance."""
    state_slots: int = 0
    """For the recurrent states of running sequences, and for saved ones. 0 for a model that has none."""
    idle_states: float = math.inf


def _nothing() -> None:
    pass


class Decoder:
    """One instance's model. Its routed experts are reached through the router."""

    def __init__(self, manifest: Manifest, locate: Locate, device: Device, router: Router, limits: Limits) -> None:
        self.limits = limits
        self._spec, self._device, self._router = manifest.spec, device, router
        self._gpu = cast(Gpu, device) if device.is_gpu else None
        spec, model = manifest.spec, manifest.check_decoder()
        weights = DenseWeights(manifest, device, locate, limits.kv_pages, limits.step_tokens, limits.state_slots)
        self._transformer, self._before_each_step = Transformer(model, weights), weights.before_each_step
        self._packer = Packer(model.rope.frequencies, model.rope.gain)
        pages = limits.sequences * -(-limits.context // PAGE_TOKENS)
        words = self._packer.size(limits.sequences, limits.sequences, limits.sequences, pages)
        self._recorded_input = device.upload(np.zeros(words, np.int32))
        self._recordings: dict[int, Callable[[], Array]] = {}
        """By the number of sequences, oldest first. They are good while the device's experts stay where they are."""
        self._recorded_version = -1
        self._no_tally = np.zeros(max(spec.expert_count, 1), np.int64)  # a GPU has no empty arrays
        self._tally = device.upload(self._no_tally)
        self._tallies = device.split(self._tally, [((spec.experts,), np.dtype(np.int64))] * len(spec.moe_layers))

    def step(self, runs: Sequence[Run], meanwhile: Callable[[], object] = _nothing) -> list[Logits]:
        """Extend each sequence by its run. Returns the rows of logits that the runs ask for, in their order.

        `meanwhile` is called once: when a GPU has been given the whole step, or else before the step.
        """
        if step_phase(runs) is Phase.DECODE and (experts := self._router.whole_on(self._device)):
            return self._replay(runs, experts, meanwhile)
        meanwhile()
        batch = self._upload(runs)
        logits = self._transformer.forward(Step(batch, partial(self._router.run, self._device), self._tallies, {}))
        if logits is None:
            self._device.download(batch.tokens)  # which waits, so that steps do not queue up on a GPU
            return []
        return self._fetch(logits)

    def tally(self) -> np.ndarray:
        """int64 [expert number]: the tokens routed so far."""
        return self._device.download(self._tally)[: self._spec.expert_count].copy()

    def warm_up(self) -> None:
        """Compile every kernel, with no experts. Only the cache's first page and the first state are touched."""
        spec, limits = self._spec, self.limits
        absent = self._device.upload(self._no_tally[: max(spec.experts, 1)])
        tables = [ExpertTable(absent, layout) for layout in spec.expert_layouts]
        page = np.zeros(1, np.int32)
        shapes = [(Phase.DECODE, 1, 1), (Phase.DECODE, 2, 1), (Phase.PREFILL, 1, 2)]
        if gpu := self._gpu:
            gpu.add(*(gpu.upload(np.zeros((1, spec.hidden), np.float32)) for _ in range(2)))
            shapes += [(Phase.DECODE, count, 1) for count in (17, 33, limits.sequences)]
            shapes += [(Phase.PREFILL, count, PAGE_TOKENS) for count in (1, 2, 4, 8, 16, 32, 64)]
        for phase, count, length in shapes:
            if count * length <= limits.step_tokens:
                runs = [Run([0] * length, 0, page, phase)] * count
                self._fetch(self._forward_with(tables, self._upload(runs)))
        self._device.upload(self._no_tally, into=self._tally)

    def _upload(self, runs: Sequence[Run]) -> Batch:
        return self._packer.unpack(self._device, self._pack(runs), runs)

    def _pack(self, runs: Sequence[Run], into: Array | None = None) -> Array:
        """Gives the device all that a step takes from the host."""
        for prepare in self._before_each_step:
            prepare(runs)
        return self._device.upload(self._packer.pack(runs), into)

    def _fetch(self, logits: Array, meanwhile: Callable[[], object] = _nothing) -> list[Logits]:
        """A GPU surveys the logits too, which spares the sampler a pass over each row."""
        if self._gpu is None:
            return [Logits(row) for row in self._device.download(logits)]
        maxima = self._gpu.block_maxima(logits, BLOCK)
        meanwhile()
        return list(map(Logits, *self._gpu.download_all(logits, maxima)))

    def _replay(self, runs: Sequence[Run], experts: WholeModel, meanwhile: Callable[[], object]) -> list[Logits]:
        """`experts` stay in memory until the logits are here."""
        if experts.version != self._recorded_version:
            self._recordings, self._recorded_version = {}, experts.version
        self._pack(runs, into=self._recorded_input)
        if len(runs) not in self._recordings:
            if len(self._recordings) == self._device.recordings:
                del self._recordings[next(iter(self._recordings))]
            batch = self._packer.unpack(self._device, self._recorded_input, runs)
            tables = [layer.table for layer in experts.layers]
            self._recordings[len(runs)] = self._device.record(partial(self._forward_with, tables, batch))
        if self._gpu:
            return self._fetch(self._recordings[len(runs)](), meanwhile)
        meanwhile()
        return self._fetch(self._recordings[len(runs)]())

    def _forward_with(self, tables: Sequence[ExpertTable], batch: Batch) -> Array:
        """With no experts but those that the tables have."""

        def experts(moe_index: int, x: Array, ids: Array, weights: Array, plus: Array | None) -> Array:
            return self._device.experts(x, ids, weights, tables[moe_index], plus)

        return self._transformer.forward(Step(batch, experts, self._tallies, {}))
