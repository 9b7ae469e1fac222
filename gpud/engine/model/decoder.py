"""Runs steps through a model: it packs their tokens, replays them from a recording where it can, and fetches logits."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from gpud.checkpoint.manifest import Manifest
from gpud.checkpoint.rope import Rope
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
    window: int = 0
    window_pages: int = 0
    """For the layers that see only that window. 0 if they go by the same pages as the others."""
    idle_window_pages: float = math.inf


_Batches = tuple[Batch, Batch]
"""The first two fields of a `Step`."""


class _Input:
    """Brings a step's tokens to the device, as the layers with one RoPE and one set of pages see them."""

    def __init__(self, device: Device, packer: Packer, limits: Limits) -> None:
        self._device, self._packer = device, packer
        pages = limits.sequences * -(-limits.context // PAGE_TOKENS)
        words = packer.size(limits.sequences, limits.sequences, limits.sequences, pages)
        self._recorded = device.upload(np.zeros(words, np.int32))

    def upload(self, runs: Sequence[Run], recorded: bool) -> Callable[[], Batch]:
        """Recordings read it from a fixed place, and need the `Batch` only when they are made."""
        packed = self._device.upload(self._packer.pack(runs), self._recorded if recorded else None)
        return partial(self._packer.unpack, self._device, packed, runs)


def _nothing() -> None:
    pass


class Decoder:
    """One instance's model. Its routed experts are reached through the router."""

    def __init__(self, manifest: Manifest, locate: Locate, device: Device, router: Router, limits: Limits) -> None:
        self.limits = limits
        self._spec, self._device, self._router = manifest.spec, device, router
        self._gpu = cast(Gpu, device) if device.is_gpu else None
        spec, model = manifest.spec, manifest.check_decoder()
        pages = (limits.kv_pages, limits.window_pages or limits.kv_pages)
        weights = DenseWeights(manifest, device, locate, *pages, limits.step_tokens, limits.state_slots)
        self._transformer, self._before_each_step = Transformer(model, weights), weights.before_each_step
        rope, self._window_input = _with_stored_divisors(model.rope, weights), None
        self._input = _Input(device, Packer(rope.frequencies, rope.gain), limits)
        if model.window_rope or limits.window_pages:
            rope = model.window_rope or rope
            self._window_input = _Input(device, Packer(rope.frequencies, rope.gain), limits)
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
        batches = self._upload(runs)()
        logits = self._transformer.forward(Step(*batches, partial(self._router.run, self._device), self._tallies, {}))
        if logits is None:
            self._device.download(batches[0].tokens)  # which waits, so that steps do not queue up on a GPU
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
                self._fetch(self._forward_with(tables, self._upload(runs)()))
        self._device.upload(self._no_tally, into=self._tally)

    def _upload(self, runs: Sequence[Run], recorded: bool = False) -> Callable[[], _Batches]:
        """Gives the device all that a step takes from the host."""
        for prepare in self._before_each_step:
            prepare(runs)
        unpack = self._input.upload(runs, recorded)
        if self._window_input is None:
            return lambda: (batch := unpack(), batch)
        in_windows = [run if run.window_pages is None else run._replace(pages=run.window_pages) for run in runs]
        unpack_windows = self._window_input.upload(in_windows, recorded)
        return lambda: (unpack(), unpack_windows())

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
        unpack = self._upload(runs, recorded=True)
        if len(runs) not in self._recordings:
            if len(self._recordings) == self._device.recordings:
                del self._recordings[next(iter(self._recordings))]
            tables = [layer.table for layer in experts.layers]
            self._recordings[len(runs)] = self._device.record(partial(self._forward_with, tables, unpack()))
        if self._gpu:
            return self._fetch(self._recordings[len(runs)](), meanwhile)
        meanwhile()
        return self._fetch(self._recordings[len(runs)]())

    def _forward_with(self, tables: Sequence[ExpertTable], batches: _Batches) -> Array:
        """With no experts but those that the tables have."""

        def experts(moe_index: int, x: Array, ids: Array, weights: Array, plus: Array | None) -> Array:
            return self._device.experts(x, ids, weights, tables[moe_index], plus)

        return self._transformer.forward(Step(*batches, experts, self._tallies, {}))


def _with_stored_divisors(rope: Rope, weights: DenseWeights) -> Rope:
    """GGUF keeps some kinds of RoPE scaling as a tensor."""
    if "rope_divisors" not in weights:
        return rope
    frequencies = rope.frequencies / weights.decoded("rope_divisors").reshape(-1)
    return Rope(tuple(frequencies.tolist()), rope.gain, rope.max_context)
