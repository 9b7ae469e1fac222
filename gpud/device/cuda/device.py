"""The device interface on a GPU: picks kernels, tiles and grids."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from gpud.checkpoint.layout import Weight
from gpud.checkpoint.shards import STORED
from gpud.device.cuda import attention, matmul, rowwise, tiles
from gpud.device.cuda.launch import Buffer, Driver, Variant
from gpud.device.interface import PAGE_TOKENS, Attention, Bank, Batch, Scoring, padded_head

_F32, _I32 = np.dtype(np.float32), np.dtype(np.int32)


def _blocks(count: int, size: int) -> int:
    return -(-count // size)


def _cover(count: int) -> int:
    return 1 << (count - 1).bit_length()


class CudaDevice:
    replays = True

    def __init__(self, name: str, driver: Driver) -> None:
        self.name = name
        self._driver = driver

    def load(self, weight: Weight) -> Buffer:
        address, owner = self._driver.reserve(weight.size)
        if weight.turned:
            self._driver.write(weight.read(), address)
        else:
            self._driver.read_files(weight.spans, address)
        return Buffer(address, weight.shape, STORED[weight.dtype], owner)

    def address(self, array: Buffer) -> int:
        return array.address

    def upload(self, host: np.ndarray, into: Buffer | None = None) -> Buffer:
        into = into or self._empty(host.dtype, *host.shape)
        self._driver.write(np.ascontiguousarray(host), into.address)
        return into

    def download(self, array: Buffer) -> np.ndarray:
        return self._driver.read(array)

    def split(self, array: Buffer, parts: Sequence[tuple[tuple[int, ...], np.dtype]]) -> list[Buffer]:
        views, address = [], array.address
        for shape, dtype in parts:
            views.append(Buffer(address, shape, dtype, array.owner))
            address += views[-1].nbytes
        return views

    def cache(self, pages: int, kv_heads: int, head_dim: int, dtype: np.dtype) -> Buffer:
        shape = (pages, kv_heads, 2, PAGE_TOKENS, padded_head(head_dim))
        address, owner = self._driver.reserve(math.prod(shape) * dtype.itemsize)
        return Buffer(address, shape, dtype, owner)

    def record(self, work: Callable[[], Buffer]) -> Callable[[], np.ndarray]:
        return self._driver.record(work)

    def gather(self, table: Buffer, rows: Buffer, scale: float) -> Buffer:
        return self._gather(table, rows, scale, _F32)

    def add_norm(
        self, x: Buffer, delta: Buffer | None, scale: float, gain: Buffer, eps: float, dtype: np.dtype
    ) -> Buffer:
        tokens, hidden = x.shape
        out = self._empty(dtype, tokens, hidden)
        variant = Variant(rowwise.add_norm, (hidden, _cover(hidden)), 8)
        self._driver.launch(variant, (tokens,), x, delta, float(scale), gain, float(eps), out)
        return out

    def linear(self, x: Buffer, weight: Buffer, bias: Buffer | None = None) -> Buffer:
        tokens, (rows, depth) = x.shape[0], weight.shape
        out, tile = self._empty(_F32, tokens, rows), tiles.linear_tile(tokens, rows)
        constants = (rows, depth, *tile.sizes(depth, weight.dtype.itemsize))
        grid = (_blocks(rows, tile.outputs), _blocks(tokens, tile.tokens))
        variant = Variant(matmul.linear, constants, tile.warps, tile.stages)
        self._driver.launch(variant, grid, self._converted(x, weight.dtype), weight, bias, out, tokens)
        return out

    def attend(self, qkv: Buffer, layer: Attention, cache: Buffer, batch: Batch) -> Buffer:
        tokens, heads, depth = qkv.shape[0], layer.heads, layer.head_dim
        sizes = (heads, layer.kv_heads, depth, padded_head(depth))
        queries, out = (self._empty(cache.dtype, tokens, heads * depth) for _ in range(2))
        per_head = layer.q_norm is not None and layer.q_norm.shape == (depth,)
        inputs = (qkv, layer.q_norm, layer.k_norm, batch.rotation, batch.slots, float(layer.eps), float(layer.clip))
        self._driver.launch(Variant(attention.prepare, (*sizes, per_head)), (tokens, 3), *inputs, queries, cache)

        # A few decoding sequences would leave most of the GPU idle, so their contexts are split.
        decoding, sequences = batch.longest_run == 1, batch.sequences.shape[0]
        room = 2 * self._driver.chip.processors // (sequences * layer.kv_heads)
        splits = max(min(room, attention.MAX_SPLITS.value), 1) if decoding else 1
        parts = self._empty(_F32, tokens, heads, splits, depth) if decoding else out
        log_sums = self._empty(_F32, tokens, heads, splits) if decoding else None
        tile = tiles.attention_tile(decoding, _cover(depth), cache.dtype.itemsize)
        grid = (_blocks(batch.longest_run * heads // layer.kv_heads, tile.tokens), layer.kv_heads * splits, sequences)
        variant = Variant(attention.attend, (*sizes, tile.tokens, tile.outputs), tile.warps, tile.stages)
        scalars = (float(layer.scale), layer.window or 2**31 - 1, splits)
        self._driver.launch(variant, grid, queries, cache, batch.sequences, batch.pages, *scalars, parts, log_sums)
        if decoding:
            self._driver.launch(Variant(attention.merge, (depth,)), (tokens * heads,), parts, log_sums, splits, out)
        return out

    def route(self, logits: Buffer, top_k: int, scoring: Scoring, tally: Buffer | None = None) -> tuple[Buffer, Buffer]:
        tokens, experts = logits.shape
        ids, weights = self._empty(_I32, tokens, top_k), self._empty(_F32, tokens, top_k)
        variant = Variant(rowwise.route, (experts, top_k, scoring, max(_cover(experts), 2)), 1)
        self._driver.launch(variant, (tokens,), logits, ids, weights, tally)
        return ids, weights

    def experts(self, x: Buffer, ids: Buffer, weights: Buffer, bank: Bank, plus: Buffer | None = None) -> Buffer:
        (tokens, hidden), top_k, experts, width = x.shape, ids.shape[1], bank.table.shape[0], bank.width
        pairs = tokens * top_k
        first, second = tiles.expert_tiles(tokens, pairs / experts)
        order, ranges, blocks = None, None, pairs
        if tokens > 1:
            order, ranges = self._empty(_I32, pairs), self._empty(_I32, experts, 2)
            blocks = min(pairs, pairs // first.tokens + experts)
            variant = (
                Variant(matmul.sort_pairs, (512,), 4) if first.tokens <= 16 else Variant(matmul.sort_pairs, (4096,), 16)
            )
            self._driver.launch(variant, (experts,), ids, bank.table, pairs, order, ranges)
        routing = (ids, bank.table, order, ranges)

        inner = self._empty(bank.dtype, pairs, width)
        constants = (experts, top_k, hidden, width, *first.sizes(hidden, bank.dtype.itemsize))
        variant = Variant(matmul.expert_inner, constants, first.warps, first.stages)
        self._driver.launch(
            variant, (_blocks(2 * width, first.outputs), blocks), self._converted(x, bank.dtype), *routing, inner
        )

        parts = self._empty(bank.dtype, pairs, hidden)
        sizes = (experts, hidden, width, *second.sizes(width, bank.dtype.itemsize))
        variant = Variant(matmul.expert_outer, sizes, second.warps, second.stages)
        self._driver.launch(variant, (_blocks(hidden, second.outputs), blocks), inner, *routing, parts)

        out = self._empty(_F32, tokens, hidden)
        variant = Variant(matmul.sum_parts, (top_k, hidden, 512))
        self._driver.launch(variant, (tokens, _blocks(hidden, 512)), parts, ids, weights, bank.table, plus, out)
        return out

    def _empty(self, dtype: np.dtype, *shape: int) -> Buffer:
        address, owner = self._driver.scratch(math.prod(shape) * dtype.itemsize)
        return Buffer(address, shape, dtype, owner)

    def _converted(self, x: Buffer, dtype: np.dtype) -> Buffer:
        return x if x.dtype == dtype else self._gather(x, None, 1.0, dtype)

    def _gather(self, table: Buffer, rows: Buffer | None, scale: float, dtype: np.dtype) -> Buffer:
        tokens, width = (rows or table).shape[0], table.shape[1]
        out = self._empty(dtype, tokens, width)
        self._driver.launch(
            Variant(rowwise.gather, (width, 1024)), (tokens, _blocks(width, 1024)), table, rows, float(scale), out
        )
        return out
