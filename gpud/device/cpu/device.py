"""The device interface on NumPy arrays."""

import contextlib
import math
import mmap
from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import astuple

from gpud.checkpoint.architecture import Routing
from gpud.checkpoint.block import scale_tile
from gpud.checkpoint.layout import Weight
from gpud.checkpoint.shards import DTYPES, STORED
from gpud.device.cpu import attention, blocks, matmul, rowwise, simd
from gpud.device.cpu.thread_pool import ThreadPool
from gpud.device.interface import PAGE_TOKENS, Attention, Batch, CpuOptions, ExpertTable, LatentAttention, padded_head

_KINDS = {dtype: simd.KINDS[name] for name, dtype in DTYPES.items()} | {STORED["F8_E4M3"]: simd.FP8}
_ABSENT, _NO_TALLY = np.empty(0, np.float32), np.empty(0, np.int64)
_PAIR_FROM_TOKENS = 32
"""Below this, memory is the limit and rounding would gain nothing."""


class CpuDevice:
    name = "cpu"
    replays = False

    def __init__(self, options: CpuOptions) -> None:
        self._team = ThreadPool(options.threads)
        self._pairs = options.bf16_prefill and simd.PAIRED
        if self._pairs:  # no warm-up is sure to be long enough to need it
            matmul.multiplier(simd.BF16_PAIRS)

    def load(self, weight: Weight) -> np.ndarray:
        return weight.read(_map(weight.size)).view(STORED[weight.dtype]).reshape(weight.shape)

    def load_all(self, weights: Sequence[Weight]) -> list[np.ndarray]:
        return list(map(self.load, weights))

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

    def cache(self, pages: int, kv_heads: int, head_dim: int, dtype: np.dtype, parts: int = 2) -> np.ndarray:
        """float16 for every 16-bit model, as it has three more bits than bf16. Pages take memory once they are used."""
        shape = (pages, kv_heads, parts, PAGE_TOKENS * padded_head(head_dim) * dtype.itemsize)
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

    def linear(
        self, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None = None, scales: np.ndarray | None = None
    ) -> np.ndarray:
        out, grid = np.empty((len(x), len(weight)), np.float32), (0, 0, 0)
        if scales is not None:
            grid = scales.ctypes.data, scales.shape[1], scale_tile(weight, scales)[0].bit_length() - 1
        coding = self._coding(_KINDS[weight.dtype], len(x))
        matmul.linear(self._team.board, matmul.linear_piece.address, coding, x, weight.ctypes.data, grid, out)
        if bias is not None:
            out += bias
        return out

    def attend(self, qkv: np.ndarray, layer: Attention, cache: np.ndarray, batch: Batch) -> np.ndarray:
        tokens = len(qkv)
        qkv, kind = qkv.reshape(tokens, -1, layer.head_dim), _cache_kind(cache, layer.head_dim)
        norms = (_ABSENT, _ABSENT) if layer.q_norm is None else (layer.q_norm, layer.k_norm)
        attention.prepare(qkv, layer.heads, *norms, layer.eps, layer.clip, batch.rotation, batch.slots, kind, cache)
        out = np.empty((tokens, layer.heads, layer.head_dim), np.float32)
        team = self._team.board, attention.attention_piece.address
        sinks = _ABSENT if layer.sinks is None else layer.sinks
        attention.attend(*team, qkv, layer.scale, layer.window, sinks, kind, cache, batch.sequences, batch.pages, out)
        return out.reshape(tokens, -1)

    def attend_latent(
        self, q: np.ndarray, kv: np.ndarray, layer: LatentAttention, cache: np.ndarray, batch: Batch
    ) -> np.ndarray:
        from gpud.device.cpu import latent  # compiled only for the models that need it

        def each_head(x: np.ndarray, weight: np.ndarray, width: int) -> np.ndarray:
            out, coding = np.empty((tokens, heads, width), np.float32), self._coding(_KINDS[weight.dtype], tokens)
            latent.head_linear(board, latent.head_piece.address, coding, x, weight.ctypes.data, *weight.shape[1:], out)
            return out

        (tokens, depth), (heads, rank, _), board = kv.shape, layer.keys.shape, self._team.board
        q, kind, start = q.reshape(tokens, heads, -1), _cache_kind(cache, depth), cache.ctypes.data
        queries = each_head(q, layer.keys, padded_head(depth))
        latent.prepare(
            q, kv, layer.norm, layer.eps, batch.rotation, layer.interleaved, batch.slots, kind, start, queries
        )
        mixed, piece = np.empty((tokens, heads, rank), np.float32), latent.latent_piece.address
        latent.attend(
            board, piece, queries, layer.scale, self._coding(kind), start, batch.sequences, batch.pages, mixed
        )
        return each_head(mixed, layer.values, layer.values.shape[1]).reshape(tokens, -1)

    def route(
        self,
        logits: np.ndarray,
        routing: Routing,
        preference: np.ndarray | None = None,
        tally: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        shape, rules = (len(logits), routing.top_k), astuple(routing)[1:]
        ids, weights = np.empty(shape, np.int32), np.empty(shape, np.float32)
        preference = _ABSENT if preference is None else preference
        rowwise.route(logits, *rules, preference, ids, weights, _NO_TALLY if tally is None else tally)
        return ids, weights

    def experts(
        self, x: np.ndarray, ids: np.ndarray, weights: np.ndarray, bank: ExpertTable, plus: np.ndarray | None = None
    ) -> np.ndarray:
        out = np.zeros_like(x) if plus is None else plus.copy()
        coding, form = self._coding(simd.KINDS[bank.block.dtype], len(x)), blocks.describe(bank.block)
        blocks.experts(self._team.board, blocks.expert_piece.address, coding, x, ids, weights, bank.table, form, out)
        return out

    def _coding(self, kind: int, tokens: int = 1) -> matmul.Coding:
        if kind == simd.BF16 and self._pairs and tokens >= _PAIR_FROM_TOKENS:
            kind = simd.BF16_PAIRS
        return kind, matmul.multiplier(kind).address


def _cache_kind(cache: np.ndarray, head_dim: int) -> int:
    return simd.F16 if cache.shape[3] == 2 * PAGE_TOKENS * padded_head(head_dim) else simd.F32


def _map(size: int) -> np.ndarray:
    """Bytes straight from the kernel. Unlike malloc's, they always go back to it."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # a kernel built without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)
