"""The device interface on NumPy arrays."""

import contextlib
import math
import mmap
from collections.abc import Callable, Sequence

import numpy as np

from gpud.checkpoint.layout import Weight
from gpud.checkpoint.shards import DTYPES, STORED
from gpud.device.cpu import attention, matmul, rowwise, simd
from gpud.device.cpu.team import Team
from gpud.device.interface import PAGE_TOKENS, Attention, Bank, Batch, CpuOptions, Scoring, padded_head

_KINDS = {DTYPES["BF16"]: simd.BF16, DTYPES["F16"]: simd.F16, DTYPES["F32"]: simd.F32}
_SCORINGS = {"softmax": rowwise.SOFTMAX, "normalised": rowwise.NORMALISED, "sigmoid": rowwise.SIGMOID}
_NO_NORM, _NO_TALLY = np.empty(0, np.float32), np.empty(0, np.int64)
_PAIR_FROM_TOKENS = 32
"""Below this, memory is the limit and rounding would gain nothing."""


class CpuDevice:
    name = "cpu"
    replays = False

    def __init__(self, options: CpuOptions) -> None:
        self._team = Team(options.threads)
        self._pairs = options.bf16_prefill and simd.PAIRED

    def load(self, weight: Weight) -> np.ndarray:
        return weight.read(_map(weight.size)).view(STORED[weight.dtype]).reshape(weight.shape)

    def address(self, array: np.ndarray) -> int:
        return array.ctypes.data

    def upload(self, host: np.ndarray, into: np.ndarray | None = None) -> np.ndarray:
        if into is None:
            return np.array(host, order="C")
        into[: len(host)] = host
        return into

    def download(self, array: np.ndarray) -> np.ndarray:
        return array

    def split(self, array: np.ndarray, parts: Sequence[tuple[tuple[int, ...], np.dtype]]) -> list[np.ndarray]:
        views, offset = [], 0
        for shape, dtype in parts:
            views.append(np.ndarray(shape, dtype, array, offset))
            offset += views[-1].nbytes
        return views

    def cache(self, pages: int, kv_heads: int, head_dim: int, dtype: np.dtype) -> np.ndarray:
        """float16 for every 16-bit model, as it has three more bits than bf16. Pages take memory once they are used."""
        shape = (pages, kv_heads, 2, PAGE_TOKENS * padded_head(head_dim) * dtype.itemsize)
        return _map(math.prod(shape)).reshape(shape)

    def record(self, work: Callable[[], np.ndarray]) -> Callable[[], np.ndarray]:
        return work

    def gather(self, table: np.ndarray, rows: np.ndarray, scale: float) -> np.ndarray:
        scaled: np.ndarray = np.multiply(table[rows], scale, dtype=np.float32)
        return scaled

    def add_norm(
        self, x: np.ndarray, delta: np.ndarray | None, scale: float, gain: np.ndarray, eps: float, dtype: np.dtype
    ) -> np.ndarray:
        out = np.empty_like(x)
        rowwise.add_norm(x, x if delta is None else delta, 0.0 if delta is None else scale, gain, eps, out)
        return out

    def linear(self, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
        out = np.empty((len(x), len(weight)), np.float32)
        kind = self._kind(weight.dtype, len(x))
        matmul.linear(self._team.board, matmul.linear_piece.address, kind, x, weight.ctypes.data, out)
        if bias is not None:
            out += bias
        return out

    def attend(self, qkv: np.ndarray, layer: Attention, cache: np.ndarray, batch: Batch) -> np.ndarray:
        tokens = len(qkv)
        qkv = qkv.reshape(tokens, -1, layer.head_dim)
        kind = simd.F16 if cache.shape[3] == 2 * PAGE_TOKENS * padded_head(layer.head_dim) else simd.F32
        norms = (_NO_NORM, _NO_NORM) if layer.q_norm is None else (layer.q_norm, layer.k_norm)
        attention.prepare(qkv, layer.heads, *norms, layer.eps, layer.clip, batch.rotation, batch.slots, kind, cache)
        out = np.empty((tokens, layer.heads, layer.head_dim), np.float32)
        board, piece = self._team.board, attention.attention_piece.address
        attention.attend(board, piece, qkv, layer.scale, layer.window, kind, cache, batch.sequences, batch.pages, out)
        return out.reshape(tokens, -1)

    def route(
        self, logits: np.ndarray, top_k: int, scoring: Scoring, tally: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        ids, weights = np.empty((len(logits), top_k), np.int32), np.empty((len(logits), top_k), np.float32)
        rowwise.route(logits, _SCORINGS[scoring], ids, weights, _NO_TALLY if tally is None else tally)
        return ids, weights

    def experts(
        self, x: np.ndarray, ids: np.ndarray, weights: np.ndarray, bank: Bank, plus: np.ndarray | None = None
    ) -> np.ndarray:
        out = np.zeros_like(x) if plus is None else plus.copy()
        board, piece = self._team.board, matmul.expert_piece.address
        matmul.experts(board, piece, self._kind(bank.dtype, len(x)), x, ids, weights, bank.table, bank.width, out)
        return out

    def _kind(self, dtype: np.dtype, tokens: int) -> int:
        kind = _KINDS[dtype]
        return simd.BF16_PAIRS if kind == simd.BF16 and self._pairs and tokens >= _PAIR_FROM_TOKENS else kind


def _map(size: int) -> np.ndarray:
    """Bytes straight from the kernel. Unlike malloc's, they always go back to it."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # a kernel built without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)
