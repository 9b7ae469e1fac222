"""Where a model's weights lie in its files, and what they are in memory."""

from typing import NamedTuple

import numpy as np
from msgspec import Struct

from gpud.checkpoint.architecture import Architecture
from gpud.device.interface import PAGE_TOKENS
from gpud.formats.matrix import Stack
from gpud.formats.mlp import MlpLayout
from gpud.formats.weight import Weight
from gpud.layers.mtp import MtpInput


class AsStored(NamedTuple):
    """A tensor that the host reads as it lies in its file."""

    dtype: str
    shape: tuple[int, ...]
    size: int
    """In a device's memory. 0 for a table that stays on disk."""


class DenseWeight(NamedTuple):
    """A weight that is no routed expert. A vector is a stack of matrices with one column."""

    weight: Weight
    layout: Stack | MlpLayout | AsStored
    decoded: np.dtype | None = None
    """The floats that it becomes, if it does not keep its format."""
    offset: float = 0.0
    """What is then added to each."""

    @property
    def size(self) -> int:
        """In memory."""
        if self.decoded and isinstance(self.layout, Stack):
            return self.layout.rows * self.layout.depth * self.decoded.itemsize
        return self.layout.size


class MtpMemory(Struct, frozen=True):
    """What a multi-token head adds to an instance."""

    fixed_bytes: int
    step_token_bytes: int
    kv_token_bytes: int

    def total(self, kv_pages: int, step_tokens: int) -> int:
        return self.fixed_bytes + step_tokens * self.step_token_bytes + kv_pages * PAGE_TOKENS * self.kv_token_bytes


class Mtp(NamedTuple):
    """A multi-token head: a model of one layer, with a start of its own."""

    model: Architecture
    start: MtpInput
    weights: dict[str, DenseWeight]
    """Under keys such as `mtp.norm`, `mtp.0.qkv` and `mtp.expert.3`."""
    memory: MtpMemory


class Layout(Struct, frozen=True):
    name: str
    """How the experts are stored."""
    experts: list[Weight]
    """By expert number."""
    dense: dict[str, DenseWeight]
    """What else the decoder needs, under its keys: `embedding`, `3.qkv`, `3.qkv_bias` and so on."""
    mtp: Mtp | None = None
    mtp_refusal: str = ""
    """Why a head that the checkpoint has cannot be used."""

    @property
    def mtp_weights(self) -> dict[str, DenseWeight]:
        return self.mtp.weights if self.mtp else {}
