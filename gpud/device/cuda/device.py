"""The device interface on a GPU: picks kernels, tiles and grids."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import triton.language as tl
from msgspec.structs import astuple

from gpud.checkpoint.architecture import Routing
from gpud.checkpoint.block import Block, activation_dtype, scale_tile
from gpud.checkpoint.layout import Weight
from gpud.checkpoint.shards import DTYPES, STORED
from gpud.device.cuda import attention, latent, matmul, rowwise, tiles, vector
from gpud.device.cuda.launch import TYPE_NAMES, Buffer, Driver, Variant
from gpud.device.interface import PAGE_TOKENS, Attention, Batch, ExpertTable, LatentAttention, Phase, padded_head

_F16, _F32, _I32, _I64 = map(np.dtype, (np.float16, np.float32, np.int32, np.int64))
_F16_MAX = 65504


def _blocks(count: int, size: int) -> int:
    return -(-count // size)


def _cover(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _vector(kernel: object, tile: tiles.Tile, rows: int, depth: int, *constants: int) -> tuple[Variant, int]:
    """With its number of programs."""
    step = min(tile.depth, _cover(depth))
    sizes = (tile.outputs, step, min(tile.stages, _blocks(depth, step)))
    return Variant(kernel, (*constants, *sizes), tile.warps, 1), _blocks(rows, tile.outputs)


def _triton_type(dtype: str | None) -> tl.dtype | None:
    return tl.dtype(TYPE_NAMES[DTYPES[dtype]]) if dtype else None


@functools.cache
def _form(block: Block, top_k: int) -> matmul.Form:
    down, *grids, bias, down_bias, _ = block.offsets()
    found, scales = [], block.scales
    for start, grid, depth, biases in zip(
        (0, down), grids, (block.hidden, block.width), (bias, down_bias), strict=True
    ):
        fp8 = (_triton_type(scales.dtype), scales.rows, scales.columns(depth)) if scales else (None, 0, 0)
        found.append(matmul.Storage(block.dtype, start, grid, *fp8, biases, _triton_type(block.bias)))
    limit, alpha = astuple(block.clamp) if block.clamp else (None, 1.0)
    return matmul.Form(top_k, block.hidden, block.width, limit, alpha, scales.up_row if scales else block.width, *found)


class Sorted(NamedTuple):
    """A call's pairs, in tiles of one expert each. For one token, each pair is a tile."""

    tile_count: int
    order: Buffer | None = None
    tiles: Buffer | None = None


class CudaDevice:
    replays = True

    def __init__(self, name: str, driver: Driver) -> None:
        self.name = name
        self._driver = driver

    def load(self, weight: Weight) -> Buffer:
        return self.load_all([weight])[0]

    def load_all(self, weights: Sequence[Weight]) -> list[Buffer]:
        if any(weight.turned for weight in weights):
            places = [self._driver.reserve(weight.size) for weight in weights]
            for weight, (address, _) in zip(weights, places, strict=True):
                self._driver.write(weight.read(), address)
        else:
            places = self._driver.read_files([weight.spans for weight in weights])
        return [Buffer(at, w.shape, STORED[w.dtype], owner) for w, (at, owner) in zip(weights, places, strict=True)]

    def address(self, array: Buffer) -> int:
        return array.address

    def upload(self, host: np.ndarray, into: Buffer | None = None) -> Buffer:
        into = into or self._empty(host.dtype, *host.shape)
        self._driver.write(np.ascontiguousarray(host), into.address)
        return into

    def download(self, array: Buffer) -> np.ndarray:
        return self._driver.read(array)[0]

    def download_all(self, *arrays: Buffer) -> list[np.ndarray]:
        return self._driver.read(*arrays)

    def split(self, array: Buffer, parts: Sequence[tuple[tuple[int, ...], np.dtype]]) -> list[Buffer]:
        views, address = [], array.address
        for shape, dtype in parts:
            views.append(Buffer(address, shape, dtype, array.owner))
            address += views[-1].nbytes
        return views

    def cache(self, pages: int, kv_heads: int, head_dim: int, dtype: np.dtype, parts: int = 2) -> Buffer:
        shape = (pages, kv_heads, parts, PAGE_TOKENS, padded_head(head_dim))
        address, owner = self._driver.reserve(math.prod(shape) * dtype.itemsize)
        return Buffer(address, shape, dtype, owner)

    def record(self, work: Callable[[], Buffer]) -> Callable[[], Buffer]:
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

    def linear(self, x: Buffer, weight: Buffer, bias: Buffer | None = None, scales: Buffer | None = None) -> Buffer:
        x, (rows, depth) = self._converted(x, activation_dtype(weight.dtype)), weight.shape
        tokens = x.shape[0]
        out = self._empty(_F32, tokens, rows)
        if tokens == 1 and not scales:
            variant, count = _vector(vector.vector_linear, tiles.vector_tile(depth), rows, depth, rows, depth)
            self._driver.launch(variant, (count,), x, weight, bias, out)
            return out
        tile = tiles.linear_tile(tokens, rows, bool(scales))
        bands = (scale_tile(weight, scales)[0], scales.shape[1]) if scales else (0, 0)
        constants = (*bands, rows, depth, *tile.sizes(depth, x.dtype.itemsize))
        grid = (_blocks(rows, tile.outputs), _blocks(tokens, tile.tokens))
        variant = Variant(matmul.linear, constants, tile.warps, tile.stages)
        self._driver.launch(variant, grid, x, weight, bias, scales, out, tokens)
        return out

    def attend(self, qkv: Buffer, layer: Attention, cache: Buffer, batch: Batch) -> Buffer:
        tokens, heads, depth, dtype, clip = qkv.shape[0], layer.heads, layer.head_dim, cache.dtype, layer.clip
        if dtype.itemsize == 2:  # float16 for every 16-bit model: it is as fast as bf16, and has three more bits
            cache, clip = cache._replace(dtype=_F16), min(clip, _F16_MAX)
        sizes = (heads, layer.kv_heads, depth, padded_head(depth))
        queries = self._empty(cache.dtype, tokens, heads * depth)
        per_head = layer.q_norm is not None and layer.q_norm.shape == (depth,)
        inputs = (qkv, layer.q_norm, layer.k_norm, batch.rotation, batch.slots, float(layer.eps), float(clip))
        variant = Variant(attention.prepare, (*sizes, batch.rotation.shape[1], per_head))
        self._driver.launch(variant, (tokens, 3), *inputs, queries, cache)
        tile = tiles.attention_tile(batch.phase is Phase.DECODE, _cover(depth), cache.dtype.itemsize)
        return self._mix(queries, cache, batch, (*sizes, 0), tile, dtype, layer.scale, layer.window, layer.sinks)

    def attend_latent(self, q: Buffer, kv: Buffer, layer: LatentAttention, cache: Buffer, batch: Batch) -> Buffer:
        (tokens, depth), (heads, rank, plain) = kv.shape, layer.keys.shape
        queries = self._head_linear(q, layer.keys, depth, cache.dtype)
        constants = (heads, plain, rank, depth - rank, padded_head(depth), layer.interleaved)
        inputs = (q, kv, layer.norm, batch.rotation, batch.slots, float(layer.eps))
        self._driver.launch(Variant(latent.prepare_latent, constants), (tokens, 2), *inputs, queries, cache)
        tile = tiles.latent_tile(batch.phase is Phase.DECODE, cache.dtype.itemsize, self._driver.chip.shared_bytes)
        sizes = (heads, 1, rank, padded_head(depth), depth - rank)
        mixed = self._mix(queries, cache, batch, sizes, tile, cache.dtype, layer.scale)
        return self._head_linear(mixed, layer.values, layer.values.shape[1], cache.dtype)

    def route(
        self, logits: Buffer, routing: Routing, preference: Buffer | None = None, tally: Buffer | None = None
    ) -> tuple[Buffer, Buffer]:
        tokens, experts = logits.shape
        ids, weights = self._empty(_I32, tokens, routing.top_k), self._empty(_F32, tokens, routing.top_k)
        variant = Variant(rowwise.route, (experts, *astuple(routing), max(_cover(experts // routing.groups), 2)), 1)
        self._driver.launch(variant, (tokens,), logits, preference, ids, weights, tally)
        return ids, weights

    def add(self, x: Buffer, delta: Buffer) -> Buffer:
        tokens, width = x.shape
        self._driver.launch(Variant(rowwise.add, (width, 1024)), (tokens, _blocks(width, 1024)), x, delta)
        return x

    def block_maxima(self, x: Buffer, size: int) -> Buffer:
        rows, width = x.shape
        out = self._empty(_F32, rows, _blocks(width, size))
        self._driver.launch(Variant(rowwise.block_maxima, (width, size, 8)), (rows, _blocks(width, 8 * size)), x, out)
        return out

    def experts(self, x: Buffer, ids: Buffer, weights: Buffer, bank: ExpertTable, plus: Buffer | None = None) -> Buffer:
        return self.sorted_experts(x, ids, self.sort_pairs(x.shape[0], ids, bank), weights, bank, plus)

    def sort_pairs(self, tokens: int, ids: Buffer, bank: ExpertTable) -> Sorted:
        pairs, experts = tokens * ids.shape[1], bank.table.shape[0]
        if tokens == 1:
            return Sorted(pairs)
        size = tiles.expert_tiles(tokens, pairs / experts, bank.block.dtype)[0].tokens
        count = min(pairs, pairs // size + experts)
        found = Sorted(count, self._empty(_I32, count, size), self._empty(_I64, count, 2))
        variant = (
            Variant(matmul.sort_pairs, (size, 512), 4) if size <= 16 else Variant(matmul.sort_pairs, (size, 8192), 32)
        )
        self._driver.launch(variant, (experts,), ids, bank.table, pairs, *found)
        return found

    def sorted_experts(
        self, x: Buffer, ids: Buffer, pairs: Sorted, weights: Buffer, bank: ExpertTable, plus: Buffer | None = None
    ) -> Buffer:
        (tokens, hidden), top_k, block = x.shape, ids.shape[1], bank.block
        width, dtype, table = block.width, activation_dtype(block.dtype), bank.table
        x, inner, out = (
            self._converted(x, dtype),
            self._empty(dtype, tokens * top_k, width),
            self._empty(_F32, *x.shape),
        )
        if tokens == 1 and block.dtype in DTYPES and not (block.bias or block.clamp):
            variant, count = _vector(vector.vector_inner, tiles.VECTOR_INNER, 2 * width, hidden, hidden, width)
            self._driver.launch(variant, (count, top_k), x, ids, table, inner)
            variant, count = _vector(vector.vector_outer, tiles.VECTOR_OUTER, hidden, width, top_k, hidden, width)
            self._driver.launch(variant, (count,), inner, ids, weights, table, plus, out)
            return out

        parts = self._empty(dtype, tokens * top_k, hidden)
        first, second = tiles.expert_tiles(tokens, tokens * top_k / table.shape[0], block.dtype)
        for tile, source, target, rows in ((first, x, inner, 2 * width), (second, inner, parts, hidden)):
            constants = (_form(block, top_k), target is parts, tile.short, *tile.sizes(source.shape[1], dtype.itemsize))
            variant = Variant(matmul.expert_product, constants, tile.warps, tile.stages)
            grid = (_blocks(rows, tile.outputs), pairs.tile_count)
            self._driver.launch(variant, grid, source, ids, table, pairs.order, pairs.tiles, target)
        variant = Variant(matmul.sum_parts, (top_k, hidden, 1024))
        self._driver.launch(variant, (tokens, _blocks(hidden, 1024)), parts, ids, weights, table, plus, out)
        return out

    def _mix(
        self,
        queries: Buffer,
        cache: Buffer,
        batch: Batch,
        sizes: tuple[int, ...],
        tile: tiles.Tile,
        dtype: np.dtype,
        scale: float,
        window: int = 0,
        sinks: Buffer | None = None,
    ) -> Buffer:
        """Attention itself. `sizes` are the kernel's constants from HEADS to EXTRA."""
        tokens, (heads, kv_heads, depth, *_) = queries.shape[0], sizes
        decoding, sequences = batch.phase is Phase.DECODE, batch.sequences.shape[0]
        row_tiles = _blocks(batch.longest_run * heads // kv_heads, tile.tokens)
        # A few decoding sequences would leave most of the GPU idle, so their contexts are split.
        room = 2 * self._driver.chip.processors // (sequences * kv_heads * row_tiles)
        splits = max(min(room, attention.MAX_SPLITS.value), 1) if decoding else 1
        out = self._empty(dtype, tokens, heads * depth)
        parts = self._empty(_F32, tokens, heads, splits, depth) if decoding else out
        log_sums = self._empty(_F32, tokens, heads, splits) if decoding else None
        variant = Variant(attention.attend, (*sizes, tile.tokens, tile.outputs), tile.warps, tile.stages)
        inputs = (queries, cache, batch.sequences, batch.pages, sinks, float(scale), window or 2**31 - 1, splits)
        self._driver.launch(variant, (row_tiles, kv_heads * splits, sequences), *inputs, parts, log_sums)
        if decoding:
            self._driver.launch(Variant(attention.merge, (depth,)), (tokens * heads,), parts, log_sums, splits, out)
        return out

    def _head_linear(self, x: Buffer, weight: Buffer, width: int, dtype: np.dtype) -> Buffer:
        """[T, heads * width], of which each head's start is filled."""
        tokens, (heads, rows, depth) = x.shape[0], weight.shape
        out, tile = self._empty(dtype, tokens, heads * width), tiles.linear_tile(tokens, heads * rows)
        constants = (heads, x.shape[1] // heads, width, rows, depth, *tile.sizes(depth, weight.dtype.itemsize))
        variant = Variant(latent.head_linear, constants, tile.warps, tile.stages)
        grid = (_blocks(rows, tile.outputs), _blocks(tokens, tile.tokens), heads)
        self._driver.launch(variant, grid, self._converted(x, weight.dtype), weight, out, tokens)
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
