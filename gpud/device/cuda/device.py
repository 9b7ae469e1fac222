"""The device interface on a GPU: picks kernels, tiles and grids."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gpud.device.cuda import attention, latent, matmul, panels, rowwise, tiles, vector
from gpud.device.cuda.handover import CudaHandover
from gpud.device.cuda.launch import Buffer, Driver, Variant, variant
from gpud.device.cuda.recorder import CudaRecorder
from gpud.device.cuda.recurrence import CudaRecurrence
from gpud.device.cuda.sparse import CudaSparse
from gpud.device.cuda.storage import MlpStorage, input_dtype, mlp_storage, storage
from gpud.device.cuda.streams import CudaStreams
from gpud.device.interface import (
    PAGE_TOKENS,
    AttentionParameters,
    Batch,
    ExpertTable,
    LatentParameters,
    Linear,
    Phase,
    Routing,
    padded_head,
)
from gpud.device.sparse import Context, Picks, Rows, Softmax
from gpud.formats.floats import Floats
from gpud.formats.format import STORED, ceil_div
from gpud.formats.mlp import MlpLayout
from gpud.formats.panels import Panels
from gpud.formats.weight import Weight

_F16, _F32, _I32, _I64 = map(np.dtype, (np.float16, np.float32, np.int32, np.int64))
_F16_MAX = 65504


def _cover(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _vector(kernel: object, tile: tiles.Tile, rows: int, depth: int, **constants: int) -> tuple[Variant, int]:
    """With its number of programs."""
    step = min(tile.depth, _cover(depth))
    ahead = min(tile.stages, ceil_div(depth, step))
    return variant(kernel, tile.warps, 1, **constants, BN=tile.outputs, BK=step, AHEAD=ahead), ceil_div(
        rows, tile.outputs
    )


def _is_plain(layout: MlpLayout) -> bool:
    """Whether it is three matrices of one kind of floats, and nothing else."""
    formats = {matrix.format for matrix in layout.matrices}
    is_swiglu = layout.activation == "silu" and not (layout.bias or layout.clamp)
    return len(formats) == 1 and isinstance(formats.pop(), Floats) and is_swiglu


class _HeadSizes(NamedTuple):
    """The attention kernels' constants of these names."""

    HEADS: int
    KV_HEADS: int
    DEPTH: int
    STRIDE: int


class Sorted(NamedTuple):
    """A call's pairs, in tiles of one expert each. For one token, each pair is a tile."""

    tile_count: int
    order: Buffer | None = None
    tiles: Buffer | None = None


class _Product(NamedTuple):
    """What a call's two products share."""

    form: MlpStorage
    ids: Buffer
    addresses: Buffer
    pairs: Sorted


class CudaDevice:
    is_gpu = True
    recordings = 256

    def __init__(self, name: str, driver: Driver) -> None:
        self.name = name
        self._driver = driver

    def load(self, weight: Weight) -> Buffer:
        return self.load_all([weight])[0]

    def load_all(self, weights: Sequence[Weight]) -> list[Buffer]:
        if any(weight.is_repacked for weight in weights):
            places = [self._driver.reserve(weight.size) for weight in weights]
            for weight, (address, _) in zip(weights, places, strict=True):
                self._driver.write(weight.read(), address)
        else:
            places = self._driver.read_files([weight.spans for weight in weights])
        return [Buffer(at, (w.size,), STORED["U8"], owner) for w, (at, owner) in zip(weights, places, strict=True)]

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

    def reserve(self, size: int) -> Buffer:
        address, owner = self._driver.reserve(size)
        return Buffer(address, (size,), STORED["U8"], owner)

    def pin(self, host: np.ndarray) -> None:
        self._driver.pin(host)

    def copy_beside(self, sources: Sequence[np.ndarray], targets: Sequence[Buffer]) -> Callable[[], None]:
        return self._driver.copy_beside(sources, [target.address for target in targets])

    def mark(self) -> Callable[[], None]:
        return self._driver.mark()

    def recorder(self) -> CudaRecorder:
        return CudaRecorder(self._driver)

    def handover(self, tokens: int, hidden: int, top_k: int) -> CudaHandover:
        return CudaHandover(self._driver, tokens, hidden, top_k)

    def recurrence(self) -> CudaRecurrence:
        return CudaRecurrence(self._driver)

    def sparse(self) -> CudaSparse:
        return CudaSparse(self._driver)

    def streams(self) -> CudaStreams:
        return CudaStreams(self._driver)

    def embed(self, table: Linear, rows: Buffer, scale: float) -> Buffer:
        (matrix,) = table.stack.matrices
        if isinstance(matrix.format, Panels):
            out = self._empty(_F32, rows.shape[0], matrix.depth)
            kernel = variant(panels.embed, warps=1, STORAGE=storage(table.stack.placed[0]), BK=1024)
            grid = (rows.shape[0], ceil_div(matrix.depth, 1024))
            self._driver.launch(kernel, grid, table.memory, rows, float(scale), out)
            return out
        floats = table.memory._replace(shape=(matrix.rows, matrix.depth), dtype=matrix.format.input_dtype)
        return self._gather(floats, rows, scale, _F32)

    def gather(self, x: Buffer, rows: Buffer) -> Buffer:
        return self._gather(x, rows, 1.0, _F32)

    def add_norm(
        self, x: Buffer, delta: Buffer | None, scale: float, gain: Buffer, eps: float, dtype: np.dtype
    ) -> Buffer:
        tokens, hidden = x.shape
        out = self._empty(dtype, tokens, hidden)
        kernel = variant(rowwise.add_norm, warps=8, WIDTH=hidden, BLOCK=_cover(hidden))
        self._driver.launch(kernel, (tokens,), x, delta, float(scale), gain, float(eps), out)
        return out

    def linear(self, x: Buffer, linear: Linear) -> Buffer:
        stack, memory, bias = linear
        x, tokens, depth, first = self._converted(x, input_dtype(stack.matrices)), x.shape[0], stack.depth, 0
        out = self._empty(_F32, tokens, stack.rows)
        for placed in stack.placed:
            rows, form, stored = placed.matrix.rows, placed.matrix.format, storage(placed)
            if tokens == 1 and isinstance(form, Floats) and rows == stack.rows:
                tile = tiles.vector_tile(depth)
                kernel, count = _vector(vector.vector_linear, tile, rows, depth, ROWS=rows, DEPTH=depth)
                self._driver.launch(kernel, (count,), x, memory._replace(dtype=x.dtype), bias, out)
            elif tokens == 1 and isinstance(form, Panels):
                tile = tiles.panel_vector_tile(depth, form.chunk)
                constants = {"STORAGE": stored, "FIRST": first, "BN": tile.outputs, "BK": tile.depth}
                kernel = variant(vector.vector_panels, tile.warps, tile.stages, **constants)
                self._driver.launch(kernel, (ceil_div(rows, tile.outputs),), x, memory, bias, out)
            else:
                tile = tiles.linear_tile(tokens, rows, stored.coding)
                place = {"STORAGE": stored, "FIRST": first, "OUT_WIDTH": stack.rows}
                kernel = variant(matmul.linear, tile.warps, tile.stages, **place, **tile.sizes(depth, x.dtype.itemsize))
                grid = (ceil_div(rows, tile.outputs), ceil_div(tokens, tile.tokens))
                self._driver.launch(kernel, grid, x, memory, bias, out, tokens)
            first += rows
        return out

    def linear_each(self, x: Buffer, matrices: Buffer) -> Buffer:
        return self._head_linear(x, matrices, matrices.shape[1], matrices.dtype)

    def attend(self, qkv: Buffer, layer: AttentionParameters, cache: Buffer, batch: Batch) -> Buffer:
        tokens, heads, depth, dtype, clip = qkv.shape[0], layer.heads, layer.head_dim, cache.dtype, layer.clip
        if dtype.itemsize == 2:  # float16 for every 16-bit model: it is as fast as bf16, and has three more bits
            cache, clip = cache._replace(dtype=_F16), min(clip, _F16_MAX)
        sizes = _HeadSizes(HEADS=heads, KV_HEADS=layer.kv_heads, DEPTH=depth, STRIDE=padded_head(depth))
        queries = self._empty(cache.dtype, tokens, heads * depth)
        per_head = layer.q_norm is not None and layer.q_norm.shape == (depth,)
        inputs = (
            qkv,
            layer.q_norm,
            layer.k_norm,
            layer.v_norm,
            batch.rotation,
            batch.slots,
            float(layer.eps),
            float(clip),
        )
        kernel = variant(attention.prepare, **sizes._asdict(), ROTARY=batch.rotation.shape[1], PER_HEAD=per_head)
        self._driver.launch(kernel, (tokens, 3), *inputs, queries, cache)
        tile = tiles.attention_tile(batch.phase is Phase.DECODE, _cover(depth), cache.dtype.itemsize)
        return self._mix(queries, cache, batch, sizes, tile, dtype, layer.scale, window=layer.window, sinks=layer.sinks)

    def attend_latent(
        self, q: Buffer, kv: Buffer, layer: LatentParameters, cache: Buffer, batch: Batch, picks: Picks | None = None
    ) -> Buffer:
        (tokens, depth), (heads, rank, plain) = kv.shape, layer.keys.shape
        queries = self._head_linear(q, layer.keys, depth, cache.dtype)
        kernel = variant(
            latent.prepare_latent,
            HEADS=heads,
            PLAIN=plain,
            RANK=rank,
            ROTARY=depth - rank,
            STRIDE=padded_head(depth),
            INTERLEAVED=layer.interleaved,
        )
        inputs = (q, kv, layer.norm, batch.rotation, batch.slots, float(layer.eps))
        self._driver.launch(kernel, (tokens, 2), *inputs, queries, cache)
        if picks:
            rows = Rows(cache._replace(shape=(cache.shape[0], PAGE_TOKENS, padded_head(depth))), depth, span=1)
            softmax = Softmax(heads, 1, rank, layer.scale, cache.dtype)
            mixed = self.sparse().attend(queries, Context(rows, picks=picks), softmax, batch)
        else:
            tile = tiles.latent_tile(batch.phase is Phase.DECODE, cache.dtype.itemsize, self._driver.chip.shared_bytes)
            sizes = _HeadSizes(HEADS=heads, KV_HEADS=1, DEPTH=rank, STRIDE=padded_head(depth))
            mixed = self._mix(queries, cache, batch, sizes, tile, cache.dtype, layer.scale, extra=depth - rank)
        return self._head_linear(mixed, layer.values, layer.values.shape[1], cache.dtype)

    def route(
        self,
        logits: Buffer,
        routing: Routing,
        score_bias: Buffer | None = None,
        tally: Buffer | None = None,
        scales: Buffer | None = None,
        given: Buffer | None = None,
        real_rows: Buffer | None = None,
    ) -> tuple[Buffer, Buffer]:
        tokens, experts = logits.shape
        ids, weights = self._empty(_I32, tokens, routing.top_k), self._empty(_F32, tokens, routing.top_k)
        kernel = variant(
            rowwise.route,
            warps=1,
            EXPERTS=experts,
            TOP_K=routing.top_k,
            SIGMOID=routing.sigmoid,
            SOFTPLUS_ROOT=routing.softplus_root,
            NORMALISE=routing.normalise,
            SCALE=routing.scale,
            GROUPS=routing.groups,
            TOP_GROUPS=routing.top_groups,
            BLOCK=max(_cover(experts // routing.groups), 2),
        )
        self._driver.launch(kernel, (tokens,), logits, score_bias, given, scales, real_rows, ids, weights, tally)
        return ids, weights

    def add(self, x: Buffer, delta: Buffer, scale: float = 1.0) -> Buffer:
        return self._in_place(rowwise.add, x, delta, float(scale))

    def soft_cap(self, x: Buffer, cap: float) -> Buffer:
        return self._in_place(rowwise.soft_cap, x, float(cap))

    def block_maxima(self, x: Buffer, size: int) -> Buffer:
        rows, width = x.shape
        out = self._empty(_F32, rows, ceil_div(width, size))
        kernel = variant(rowwise.block_maxima, WIDTH=width, SIZE=size, BLOCKS=8)
        self._driver.launch(kernel, (rows, ceil_div(width, 8 * size)), x, out)
        return out

    def experts(
        self, x: Buffer, ids: Buffer, weights: Buffer, table: ExpertTable, plus: Buffer | None = None
    ) -> Buffer:
        return self.sorted_experts(x, ids, self.sort_pairs(x.shape[0], ids, table), weights, table, plus)

    def sort_pairs(self, tokens: int, ids: Buffer, table: ExpertTable) -> Sorted:
        pairs, experts = tokens * ids.shape[1], table.addresses.shape[0]
        if tokens == 1:
            return Sorted(pairs)
        size = _expert_tiles(tokens, ids, table)[0].tokens
        count = min(pairs, pairs // size + experts)
        found = Sorted(count, self._empty(_I32, count, size), self._empty(_I64, count, 2))
        warps, block = (4, 512) if size <= 16 else (32, 8192)
        kernel = variant(matmul.sort_pairs, warps, BM=size, BLOCK=block)
        self._driver.launch(kernel, (experts,), ids, table.addresses, pairs, *found)
        return found

    def sorted_experts(
        self, x: Buffer, ids: Buffer, pairs: Sorted, weights: Buffer, table: ExpertTable, plus: Buffer | None = None
    ) -> Buffer:
        (tokens, hidden), top_k, (addresses, layout) = x.shape, ids.shape[1], table
        width, dtype = layout.width, input_dtype(layout.matrices)
        x, inner = self._converted(x, dtype), self._empty(dtype, tokens * top_k, width)
        out = self._empty(_F32, tokens, hidden)
        if tokens == 1 and _is_plain(layout):
            sizes = {"HIDDEN": hidden, "WIDTH": width}
            kernel, count = _vector(vector.vector_inner, tiles.VECTOR_INNER, 2 * width, hidden, **sizes)
            self._driver.launch(kernel, (count, top_k), x, ids, addresses, inner)
            kernel, count = _vector(vector.vector_outer, tiles.VECTOR_OUTER, hidden, width, TOP_K=top_k, **sizes)
            self._driver.launch(kernel, (count,), inner, ids, weights, addresses, plus, out)
            return out

        parts, (first, second) = self._empty(dtype, tokens * top_k, hidden), _expert_tiles(tokens, ids, table)
        product = _Product(mlp_storage(layout, top_k), ids, addresses, pairs)
        self._multiply(product, first, x, inner, outer=False)
        self._multiply(product, second, inner, parts, outer=True)
        kernel = variant(matmul.sum_parts, TOP_K=top_k, HIDDEN=hidden, BLOCK=1024)
        self._driver.launch(kernel, (tokens, ceil_div(hidden, 1024)), parts, ids, weights, addresses, plus, out)
        return out

    def _multiply(self, product: _Product, tile: tiles.Tile, x: Buffer, out: Buffer, outer: bool) -> None:
        form, ids, addresses, pairs = product
        rows, short_only = out.shape[1] * (1 if outer else 2), tile.persistent > 0
        if tile.persistent:
            listed = self._empty(_I32, 1 + pairs.tile_count)
            kernel = variant(matmul.list_long_tiles, SHORT=tile.short, BLOCK=512)
            self._driver.launch(kernel, (1,), pairs.tiles, pairs.tile_count, listed)
            sizes = tile.sizes(x.shape[1], x.dtype.itemsize) | {"BLOCKS": ceil_div(rows, tile.outputs)}
            kernel = variant(matmul.persistent_product, tile.warps, tile.stages, FORM=form, OUTER=outer, **sizes)
            grid = (tile.persistent * self._driver.chip.processors,)
            self._driver.launch(kernel, grid, x, pairs.order, pairs.tiles, listed, out)
            if not tile.short:
                return
            tile = tiles.SHORT_BESIDE_PERSISTENT._replace(tokens=tile.tokens, short=tile.short)
        kernel = variant(
            matmul.expert_product,
            tile.warps,
            tile.stages,
            FORM=form,
            OUTER=outer,
            SHORT=tile.short,
            SHORT_ONLY=short_only,
            **tile.sizes(x.shape[1], x.dtype.itemsize),
        )
        grid_of_tiles = (ceil_div(rows, tile.outputs), pairs.tile_count)
        self._driver.launch(kernel, grid_of_tiles, x, ids, addresses, pairs.order, pairs.tiles, out)

    def _mix(
        self,
        queries: Buffer,
        cache: Buffer,
        batch: Batch,
        sizes: _HeadSizes,
        tile: tiles.Tile,
        dtype: np.dtype,
        scale: float,
        window: int = 0,
        sinks: Buffer | None = None,
        extra: int = 0,
    ) -> Buffer:
        """Attention itself. Keys have `extra` numbers more than values."""
        tokens, heads, kv_heads, depth = queries.shape[0], sizes.HEADS, sizes.KV_HEADS, sizes.DEPTH
        decoding, sequences = batch.phase is Phase.DECODE, batch.sequences.shape[0]
        row_tiles = ceil_div(batch.longest_run * heads // kv_heads, tile.tokens)
        # A few decoding sequences would leave most of the GPU idle, so their contexts are split.
        room = 2 * self._driver.chip.processors // (sequences * kv_heads * row_tiles)
        splits = max(min(room, attention.MAX_SPLITS.value), 1) if decoding else 1
        out = self._empty(dtype, tokens, heads * depth)
        parts = self._empty(_F32, tokens, heads, splits, depth) if decoding else out
        log_sums = self._empty(_F32, tokens, heads, splits) if decoding else None
        kernel = variant(
            attention.attend, tile.warps, tile.stages, **sizes._asdict(), EXTRA=extra, BM=tile.tokens, BN=tile.outputs
        )
        inputs = (queries, cache, batch.sequences, batch.pages, sinks, float(scale), window or 2**31 - 1, splits)
        self._driver.launch(kernel, (row_tiles, kv_heads * splits, sequences), *inputs, parts, log_sums)
        if decoding:
            self._driver.launch(variant(attention.merge, DEPTH=depth), (tokens * heads,), parts, log_sums, splits, out)
        return out

    def _head_linear(self, x: Buffer, weight: Buffer, width: int, dtype: np.dtype) -> Buffer:
        """[T, heads * width], of which each head's start is filled."""
        tokens, (heads, rows, depth) = x.shape[0], weight.shape
        out, tile = self._empty(dtype, tokens, heads * width), tiles.linear_tile(tokens, heads * rows)
        kernel = variant(
            latent.head_linear,
            tile.warps,
            tile.stages,
            HEADS=heads,
            X_WIDTH=x.shape[1] // heads,
            OUT_WIDTH=width,
            ROWS=rows,
            DEPTH=depth,
            **tile.sizes(depth, weight.dtype.itemsize),
        )
        grid = (ceil_div(rows, tile.outputs), ceil_div(tokens, tile.tokens), heads)
        self._driver.launch(kernel, grid, self._converted(x, weight.dtype), weight, out, tokens)
        return out

    def _empty(self, dtype: np.dtype, *shape: int) -> Buffer:
        address, owner = self._driver.scratch(math.prod(shape) * dtype.itemsize)
        return Buffer(address, shape, dtype, owner)

    def _in_place(self, kernel: object, x: Buffer, *arguments: Buffer | float) -> Buffer:
        tokens, width = x.shape
        self._driver.launch(variant(kernel, WIDTH=width, BLOCK=1024), (tokens, ceil_div(width, 1024)), x, *arguments)
        return x

    def _converted(self, x: Buffer, dtype: np.dtype) -> Buffer:
        return x if x.dtype == dtype else self._gather(x, None, 1.0, dtype)

    def _gather(self, table: Buffer, rows: Buffer | None, scale: float, dtype: np.dtype) -> Buffer:
        tokens, width = (rows or table).shape[0], table.shape[1]
        out = self._empty(dtype, tokens, width)
        kernel = variant(rowwise.gather, WIDTH=width, BLOCK=1024)
        self._driver.launch(kernel, (tokens, ceil_div(width, 1024)), table, rows, float(scale), out)
        return out


def _expert_tiles(tokens: int, ids: Buffer, table: ExpertTable) -> tuple[tiles.Tile, tiles.Tile]:
    form = mlp_storage(table.layout, ids.shape[1])
    gate, up, down = form.gate, form.up or form.gate, form.down
    pairs_per_expert = tokens * ids.shape[1] / table.addresses.shape[0]
    first, second = tiles.expert_tiles(tokens, pairs_per_expert, {gate.coding, up.coding, down.coding})
    if tokens == 1 and gate.panels and up.panels:
        first = tiles.panel_vector_tile(form.hidden, max(gate.panels.chunk, up.panels.chunk))
    if tokens == 1 and down.panels:
        second = tiles.panel_vector_tile(form.width, down.panels.chunk)
    return first, second
