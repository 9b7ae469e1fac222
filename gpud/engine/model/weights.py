"""Loads the weights that are not routed experts."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import count, takewhile

import numpy as np

from gpud.checkpoint.layout import AsStored, Mtp
from gpud.checkpoint.manifest import Manifest
from gpud.device.batch import Run
from gpud.device.interface import Array, Device, ExpertTable, Linear
from gpud.formats.format import STORED
from gpud.formats.matrix import Stack
from gpud.formats.mlp import MlpLayout
from gpud.formats.weight import Weight
from gpud.layers.layer import RowReader

Locate = Callable[[str], AbstractContextManager[Weight]]
"""A weight's name -> the weight, in files on this machine that stay there while the context is open."""


class DenseWeights:
    """The `Parts` from which layers are built."""

    def __init__(
        self,
        manifest: Manifest,
        device: Device,
        locate: Locate,
        kv_pages: int,
        window_pages: int,
        step_tokens: int,
        state_slots: int,
    ) -> None:
        self.device, self.dtype = device, manifest.spec.activation_dtype
        self.kv_pages, self.step_tokens, self.state_slots = kv_pages, step_tokens, state_slots
        self.window_pages = window_pages
        self._dense, self._locate, self._prefix = manifest.layout.dense, locate, ""
        self.before_each_step: list[Callable[[Sequence[Run]], None]] = []

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self._dense

    def of_layer(self, number: int) -> "DenseWeights":
        own = copy.copy(self)
        own._prefix = f"{self._prefix}{number}."
        return own

    def of_mtp(self, mtp: Mtp, state_slots: int) -> "DenseWeights":
        own = copy.copy(self)
        own._dense, own._prefix, own.state_slots, own.before_each_step = mtp.weights, "mtp.", state_slots, []
        return own

    def vector(self, key: str) -> Array:
        return self.device.upload(self.decoded(key).reshape(-1))

    def linear(self, key: str) -> Linear:
        stack = self._dense[self._prefix + key].layout
        assert isinstance(stack, Stack)
        return Linear(stack, self._load(key), self.vector(f"{key}_bias") if f"{key}_bias" in self else None)

    def decoded(self, key: str) -> np.ndarray:
        _, stack, dtype, offset = self._dense[self._prefix + key]
        assert isinstance(stack, Stack)
        with self._locate(self._prefix + key) as weight:
            numbers = stack.dequantise(weight.read())
        return (numbers + offset if offset else numbers).astype(dtype, copy=False)

    def mlp(self, *keys: str) -> tuple[ExpertTable, Array]:
        """A table of these networks, which have one layout, and the memory that it points to."""
        layout, memory = self._dense[self._prefix + keys[0]].layout, list(map(self._load, keys))
        assert isinstance(layout, MlpLayout)
        return ExpertTable(self.device.upload(np.array(list(map(self.device.address, memory)))), layout), memory

    def integers(self, key: str) -> np.ndarray:
        stored = self._as_stored(key)
        with self._locate(self._prefix + key) as weight:
            return weight.read().view(STORED[stored.dtype]).reshape(stored.shape)

    def table(self, key: str) -> RowReader:
        from gpud.engine.model.disk_table import DiskTable  # compiled only for the models that need it

        scale = self.decoded(f"{key}_scale").item() if f"{key}_scale" in self else 1.0
        table = DiskTable(self._as_stored(f"{key}.0").dtype, scale)
        for shard in takewhile(self.__contains__, (f"{key}.{number}" for number in count())):
            with self._locate(self._prefix + shard) as weight:
                table.append(weight.spans[0], self._as_stored(shard).shape[0])
        return table

    def _as_stored(self, key: str) -> AsStored:
        stored = self._dense[self._prefix + key].layout
        assert isinstance(stored, AsStored)
        return stored

    def _load(self, key: str) -> Array:
        with self._locate(self._prefix + key) as weight:
            return self.device.load(weight)
