"""What a device offers so that a step can be done again without Python, in segments between which the host acts."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from gpud.device.interface import Array, ExpertTable

Result = TypeVar("Result")
Replay = Callable[[int, int], None]
"""(first, stop): does those segments again, on what their input arrays then hold. A GPU only queues them."""


class Recorder(Protocol):
    """Its recordings share their memory with each other and with nothing else. So what one segment leaves is there
    for the next, whatever else the device does meanwhile, until another of these recordings is replayed."""

    def record(self, work: Callable[[], Result]) -> tuple[Result, Replay]:
        """The operations that `work` asks of the device are noted, and not done. Their inputs are not kept alive."""

    def cut(self) -> None:
        """Within `work`: ends a segment."""

    def borrow(self, array: Array) -> Array:
        """The same place in memory, which later operations may use again once the array itself is let go."""


class Pairs(NamedTuple):
    """An MoE layer's inputs, on the host. A pair is one (token, expert)."""

    x: np.ndarray
    """float32 [T,H]"""
    ids: np.ndarray
    """int32 [T,K]"""
    weights: np.ndarray
    """float32 [T,K]"""


class Handover(Protocol):
    """The fixed place where a recording leaves the pairs whose experts its device lacks, and takes their sums from.

    Both calls are made while recording. Only tokens that have such a pair are sure to have their row of x carried.
    """

    def send(self, x: Array, ids: Array, weights: Array, table: ExpertTable) -> Pairs:
        """Where the host finds them when the segment is done."""

    def receive(self, total: Array, ids: Array, table: ExpertTable) -> Callable[[np.ndarray], None]:
        """Starts a segment. Before that is replayed, the function takes what to add to the first rows of `total`."""
