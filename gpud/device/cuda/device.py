"""The device interface on a GPU: picks kernels, tiles and grids."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import triton.language as tl
from msgspec.structs import astuple

from gpud.checkpoint.architecture import Routing
from gpud.checkpoint.block import Block, activation_dtype, scale_tile
from gpud.checkpoint.layout import Weight
from gpud.checkpoint.shards import DTYPES, STORED
from gpud.device.cuda import attention, latent, matmul, rowwise, tiles
from gpud.device.cuda.launch import TYPE_NAMES, Buffer, Driver, Variant
from gpud.device.interface import PAGE_TOKENS, Attention, Bank, Batch, LatentAttention, padded_head

_F16, _F32, _I32 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.int32)
_F16_MAX = 65504


def _blocks(count: int, size: int) -> int:
    return -(-count // size)


def _cover(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _triton_type(dtype: str | None) -> tl.dtype | None:
    return tl.dtype(TYPE_NAMES[DTYPES[dtype]]) if dtype else None


@functools.cache
def _storage(block: Block) -> list[matmul.Storage]:
    """Of gate and up, and of down."""
    down, *grids, bias, down_bias, _ = block.offsets()
    found, scales = [], block.scales
    for start, grid, depth, biases in zip(
        (0, down), grids, (block.hidden, block.width), (bias, down_bias), strict=True
    ):
        fp8 = (_triton_type(scales.dtype), scales.rows, scales.columns(depth)) if scales else (None, 0, 0)
        found.append(matmul.Storage(block.dtype, start, grid, *fp8, biases, _triton_type(block.bias)))
    return found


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

    def cache(self, pages: int, kv_heads: int, head_dim: int, dtype: np.dtype, parts: int = 2) -> Buffer:
        shape = (pages, kv_heads, parts, PAGE_TOKENS, padded_head(head_dim))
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

    def linear(self, x: Buffer, weight: Buffer, bias: Buffer | None = None, scales: Buffer | None = None) -> Buffer:
        x, (rows, depth) = self._converted(x, activation_dtype(weight.dtype)), weight.shape
        tokens = x.shape[0]
        out, tile = self._empty(_F32, tokens, rows), tiles.linear_tile(tokens, rows, bool(scales))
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
        tile = tiles.attention_tile(batch.longest_run == 1, _cover(depth), cache.dtype.itemsize)
        return self._mix(queries, cache, batch, (*sizes, 0), tile, dtype, layer.scale, layer.window, layer.sinks)

    def attend_latent(self, q: Buffer, kv: Buffer, layer: LatentAttention, cache: Buffer, batch: Batch) -> Buffer:
        (tokens, depth), (heads, rank, plain) = kv.shape, layer.keys.shape
        queries = self._head_linear(q, layer.keys, depth, cache.dtype)
        constants = (heads, plain, rank, depth - rank, padded_head(depth), layer.interleaved)
        inputs = (q, kv, layer.norm, batch.rotation, batch.slots, float(layer.eps))
        self._driver.launch(Variant(latent.prepare_latent, constants), (tokens, 2), *inputs, queries, cache)
        tile = tiles.latent_tile(batch.longest_run == 1, cache.dtype.itemsize, self._driver.chip.shared_bytes)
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

    def experts(self, x: Buffer, ids: Buffer, weights: Buffer, bank: Bank, plus: Buffer | None = None) -> Buffer:
        (tokens, hidden), top_k, experts, block = x.shape, ids.shape[1], bank.table.shape[0], bank.block
        pairs, width, dtype = tokens * top_k, block.width, activation_dtype(block.dtype)
        first, second = tiles.expert_tiles(tokens, pairs / experts, block.dtype not in DTYPES)
        order, ranges, blocks = None, None, pairs
        if tokens > 1:
            order, ranges = self._empty(_I32, pairs), self._empty(_I32, experts, 2)
            blocks = min(pairs, pairs // first.tokens + experts)
            variant = (
                Variant(matmul.sort_pairs, (512,), 4) if first.tokens <= 16 else Variant(matmul.sort_pairs, (4096,), 16)
            )
            self._driver.launch(variant, (experts,), ids, bank.table, pairs, order, ranges)
        routing = (ids, bank.table, order, ranges)

        inner, (gate_up, down) = self._empty(dtype, pairs, width), _storage(block)
        clamp = astuple(block.clamp) if block.clamp else (None, 1.0)
        sizes = (experts, top_k, *clamp, block.scales.up_row if block.scales else width, hidden, width)
        constants = (*sizes, gate_up, *first.sizes(hidden, dtype.itemsize))
        variant = Variant(matmul.expert_inner, constants, first.warps, first.stages)
        grid = (_blocks(2 * width, first.outputs), blocks)
        self._driver.launch(variant, grid, self._converted(x, dtype), *routing, inner)

        parts = self._empty(dtype, pairs, hidden)
        constants = (experts, hidden, width, down, *second.sizes(width, dtype.itemsize))
        variant = Variant(matmul.expert_outer, constants, second.warps, second.stages)
        self._driver.launch(variant, (_blocks(hidden, second.outputs), blocks), inner, *routing, parts)

        out = self._empty(_F32, tokens, hidden)
        variant = Variant(matmul.sum_parts, (top_k, hidden, 512))
        self._driver.launch(variant, (tokens, _blocks(hidden, 512)), parts, ids, weights, bank.table, plus, out)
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
        decoding, sequences = batch.longest_run == 1, batch.sequences.shape[0]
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
