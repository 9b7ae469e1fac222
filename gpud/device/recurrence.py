"""What layers with a recurrent state ask of a device. T tokens, C channels.

Each token is computed from the one before it and in one way, so results do not depend on chunks or on the batch.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np

from gpud.device.interface import Array, Batch

LONGEST_BLOCK = 1024
LONGEST_REACH = 16
"""How far back a convolution may look."""
LONGEST_KEY = 256


class Columns(NamedTuple):
    """Some of an array's columns. Checkpoints order a projection's rows in many ways, and weights stay as stored."""

    starts: Array
    """int32: the first column of each block."""
    block: int

    @property
    def channels(self) -> int:
        return int(self.starts.shape[0] * self.block)


def blocks_of(runs: Iterable[tuple[int, int]]) -> tuple[np.ndarray, int]:
    """The fields of `Columns` for runs of columns, each as its start and its length."""
    columns = np.concatenate([np.arange(start, start + length, dtype=np.int32) for start, length in runs])
    common = math.gcd(len(columns), *(np.flatnonzero(np.diff(columns) != 1) + 1).tolist())
    block = max(size for size in range(1, LONGEST_BLOCK + 1) if common % size == 0)
    return columns[::block], block


class Convolution(NamedTuple):
    """Causal, and of each channel on its own."""

    columns: Columns
    taps: Array
    """float32 [taps, C], the current token's last."""
    bias: Array | None
    history: Array
    """float32 [slots, (taps - 1) * dilation, C]: the last inputs, oldest first."""
    dilation: int = 1


class HeadColumns(NamedTuple):
    """Where a head's inputs start: the first three in the convolution's result, and the others in the projection's."""

    query: int
    key: int
    value: int
    step: int
    strength: int


class HeadRates(NamedTuple):
    rate: float
    """Negative."""
    step_bias: float
    skip: float


class Scan(NamedTuple):
    """Each head has a matrix S [key size, value size]. With dt = softplus(step + step_bias), a token does this:

        S *= exp(rate * dt)
        S += outer(key, sigmoid(strength) * (value - key @ S))    by the delta rule
        S += outer(key, dt * value)                               otherwise, as in Mamba-2
        result = query @ S + skip * value

    By the delta rule, keys get the length 1 and queries 1 / sqrt(key size). All of those come before the first value.
    """

    columns: Array
    """int32 [heads]: `HeadColumns`."""
    rates: Array
    """float32 [heads]: `HeadRates`."""
    key_heads: int
    key_size: int
    value_size: int
    delta_rule: bool
    matrices: Array
    """float32 [slots, heads, key_size, padded_head(value_size)]. The layout inside a head is the device's own."""


class Gate(NamedTuple):
    """Multiplies by the SiLU of some columns, or by their sigmoid. There may be an RMS norm before or after that."""

    columns: Columns
    group: int
    """So many neighbours are normalised together."""
    sigmoid: bool = False
    gain: Array | None = None
    """float32 [C]"""
    norm_first: bool = True
    eps: float = 0.0


class Recurrence(Protocol):
    """A device's operations for such layers. `Batch.states` says which slots they read and write."""

    def states(self, *shape: int) -> Array:
        """float32, with nothing in it yet."""

    def pick(self, x: Array, columns: Columns) -> Array:
        """float32 [T, C]"""

    def convolve(self, x: Array, convolution: Convolution, batch: Batch) -> Array:
        """Then SiLU: float32 [T, C]."""

    def scan(self, convolved: Array, projected: Array, scan: Scan, batch: Batch) -> Array:
        """float32 [T, heads * value_size]. It may change `convolved`."""

    def gate(self, x: Array, projected: Array, gate: Gate, dtype: np.dtype) -> Array:
        """x [T, C] gated by columns of `projected`, to be multiplied by weights of `dtype`."""
