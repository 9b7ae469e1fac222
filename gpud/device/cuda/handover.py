"""Carries a split layer's pairs to the host and their sums back. Kernels read and write pinned host memory for it
themselves, so it takes no call beside the graphs' launches."""

import math
from collections.abc import Callable

import numpy as np
import triton
import triton.language as tl

from gpud.device.cuda.chain import follow
from gpud.device.cuda.launch import Buffer, Driver, variant
from gpud.device.interface import ExpertTable
from gpud.device.recording import Pairs
from gpud.formats.format import ceil_div

_BLOCK = 1024


@triton.jit
def _lacks_an_expert(ids: tl.tensor, table: tl.tensor, TOP_K: tl.constexpr) -> tl.tensor:
    k = tl.arange(0, triton.next_power_of_2(TOP_K))
    experts = tl.load(ids + k, k < TOP_K, -1)
    return tl.min(tl.load(table + experts, experts >= 0, 1)) == 0


@triton.jit
def send_pairs(
    x: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    host_x: tl.tensor,
    host_ids: tl.tensor,
    host_weights: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    follow(CHAINED)
    t, i = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if tl.program_id(1) == 0:
        k = tl.arange(0, triton.next_power_of_2(TOP_K))
        tl.store(host_ids + t * TOP_K + k, tl.load(ids + t * TOP_K + k, k < TOP_K), k < TOP_K)
        tl.store(host_weights + t * TOP_K + k, tl.load(weights + t * TOP_K + k, k < TOP_K), k < TOP_K)
    if _lacks_an_expert(ids + t * TOP_K, table, TOP_K):
        tl.store(host_x + t * HIDDEN + i, tl.load(x + t * HIDDEN + i, i < HIDDEN).to(tl.float32), i < HIDDEN)


@triton.jit
def receive_sums(
    total: tl.tensor,
    ids: tl.tensor,
    table: tl.tensor,
    host_sums: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The host gives nothing for a layer whose pairs were all here, so other tokens' rows may be an earlier layer's."""
    follow(CHAINED)
    t, i = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if _lacks_an_expert(ids + t * TOP_K, table, TOP_K):
        at = t * HIDDEN + i
        tl.store(total + at, tl.load(total + at, i < HIDDEN) + tl.load(host_sums + at, i < HIDDEN), i < HIDDEN)


class CudaHandover:
    """One serves all layers: the host has read a layer's pairs before it launches the next one's routing."""

    def __init__(self, driver: Driver, tokens: int, hidden: int, top_k: int) -> None:
        self._driver = driver
        self._x, self._sums = (driver.pinned(4 * tokens * hidden).view(np.float32) for _ in range(2))
        self._ids, self._weights = (driver.pinned(4 * tokens * top_k).view(kind) for kind in (np.int32, np.float32))

    def send(self, x: Buffer, ids: Buffer, weights: Buffer, table: ExpertTable) -> Pairs:
        pairs = Pairs(_start(self._x, x), _start(self._ids, ids), _start(self._weights, weights))
        self._launch(send_pairs, x, ids, weights, table.addresses, *map(_as_buffer, pairs))
        return pairs

    def receive(self, total: Buffer, ids: Buffer, table: ExpertTable) -> Callable[[np.ndarray], None]:
        sums = _start(self._sums, total)
        self._launch(receive_sums, total, ids, table.addresses, _as_buffer(sums))
        return lambda given: np.copyto(sums[: len(given)], given)

    def _launch(self, kernel: object, rows: Buffer, ids: Buffer, *others: Buffer) -> None:
        tokens, hidden = rows.shape
        chosen = variant(kernel, HIDDEN=hidden, TOP_K=ids.shape[1], BLOCK=_BLOCK)
        self._driver.launch(chosen, (tokens, ceil_div(hidden, _BLOCK)), rows, ids, *others)


def _start(memory: np.ndarray, like: Buffer) -> np.ndarray:
    return memory[: math.prod(like.shape)].reshape(like.shape)


def _as_buffer(pinned: np.ndarray) -> Buffer:
    return Buffer(pinned.ctypes.data, pinned.shape, pinned.dtype, pinned)
