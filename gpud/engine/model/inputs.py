"""Brings a step's tokens to the device."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from gpud.checkpoint.architecture import Architecture
from gpud.checkpoint.rope import Rope
from gpud.device.batch import Packer, Run
from gpud.device.interface import PAGE_TOKENS, Batch, Device
from gpud.engine.model.limits import Limits
from gpud.engine.model.weights import DenseWeights

Batches = tuple[Batch, Batch]
"""The first two fields of a `Step`."""


class _Input:
    """The tokens as the layers with one RoPE and one set of pages see them."""

    def __init__(self, device: Device, rope: Rope, limits: Limits) -> None:
        self._device, self._packer = device, Packer(rope.frequencies, rope.gain)
        most = limits.decode_tokens
        pages = limits.sequences * -(-limits.context // PAGE_TOKENS) + most  # padding has one for each run
        self._recorded = device.upload(np.zeros(self._packer.size(most, most, most, pages), np.int32))

    def upload(self, runs: Sequence[Run], recorded: bool) -> Callable[[], Batch]:
        packed = self._device.upload(self._packer.pack(runs), self._recorded if recorded else None)
        return partial(self._packer.unpack, self._device, packed, runs)


class Inputs:
    """Gives the device all that a step takes from the host."""

    def __init__(self, model: Architecture, weights: DenseWeights, limits: Limits) -> None:
        self._before_each_step = weights.before_each_step
        rope = _with_stored_divisors(model.rope, weights)
        self._input, self._window_input = _Input(weights.device, rope, limits), None
        if model.window_rope or limits.window_pages:
            self._window_input = _Input(weights.device, model.window_rope or rope, limits)

    def prepare(self, runs: Sequence[Run]) -> None:
        """What layers want done for a whole step, even if that is then computed in halves."""
        for prepare in self._before_each_step:
            prepare(runs)

    def upload(self, runs: Sequence[Run], recorded: bool = False) -> Callable[[], Batches]:
        """Recordings read the runs from a fixed place, and need the batches only when they are made."""
        unpack = self._input.upload(runs, recorded)
        if self._window_input is None:
            return lambda: (batch := unpack(), batch)
        in_windows = [run if run.window_pages is None else run._replace(pages=run.window_pages) for run in runs]
        unpack_windows = self._window_input.upload(in_windows, recorded)
        return lambda: (unpack(), unpack_windows())


def _with_stored_divisors(rope: Rope, weights: DenseWeights) -> Rope:
    """GGUF keeps some kinds of RoPE scaling as a tensor."""
    if "rope_divisors" not in weights:
        return rope
    frequencies = rope.frequencies / weights.decoded("rope_divisors").reshape(-1)
    return Rope(tuple(frequencies.tolist()), rope.gain, rope.max_context)
