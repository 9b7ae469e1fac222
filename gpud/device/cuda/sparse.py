"""`Sparse` on a GPU."""

import math

import numpy as np
import triton.language as tl
from triton import next_power_of_2

from gpud.device.cuda import attention, row_kernels, selection_kernels, tiles
from gpud.device.cuda.launch import TYPE_NAMES, Buffer, Driver, variant
from gpud.device.interface import PAGE_TOKENS, Batch, Phase
from gpud.device.sparse import (
    SCORED_TOKENS,
    Context,
    HeadNorm,
    Heads,
    History,
    Picks,
    Pooling,
    Rotation,
    Rows,
    Softmax,
    rows_shape,
)
from gpud.formats.format import ceil_div

_F16, _F32, _I32 = map(np.dtype, (np.float16, np.float32, np.int32))
_TILE_NUMBERS = 4096


class CudaSparse:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def rows(self, pages: int, depth: int, span: int, dtype: np.dtype) -> Rows:
        shape = rows_shape(pages, depth, span)
        address, owner = self._driver.reserve(math.prod(shape) * dtype.itemsize)
        return Rows(Buffer(address, shape, _stored_as(dtype), owner), depth, span)

    def prepare(
        self, x: Buffer, heads: Heads, norm: HeadNorm | None, rotation: Rotation | None, batch: Batch
    ) -> Buffer:
        (tokens, width), turn = x.shape, rotation or Rotation(None, 1.0, 0, False)
        eps, gain, bias = (float(norm.eps), norm.gain, norm.bias) if norm else (None, None, None)
        out = self._empty(_F32, tokens, heads.number * heads.depth)
        together = min(next_power_of_2(heads.number), max(1024 // next_power_of_2(heads.depth), 1))
        kernel = variant(
            row_kernels.prepare,
            WIDTH=width,
            FIRST=heads.first,
            HEADS=heads.number,
            DEPTH=heads.depth,
            STEP=heads.depth + heads.gap,
            GAIN_STEP=heads.depth if gain and gain.shape[0] > heads.depth else 0,
            PAIRS=turn.frequencies.shape[0] if rotation else 0,
            TURNED_FROM=turn.first,
            INTERLEAVED=turn.interleaved,
            BACK=turn.back,
            BH=together,
        )
        inputs = (x, eps, gain, bias, turn.frequencies, float(turn.gain), *_sequences(batch))
        self._driver.launch(kernel, (tokens, ceil_div(heads.number, together)), *inputs, out)
        return out

    def pool(self, x: Buffer, history: History, pooling: Pooling, batch: Batch) -> Buffer:
        tokens, blocks = x.shape[0], 2 if pooling.overlap else 1
        out = self._empty(_F32, tokens, pooling.depth)
        columns = min(next_power_of_2(pooling.depth), max(_TILE_NUMBERS // next_power_of_2(blocks * pooling.span), 1))
        sizes = _history_sizes(x, history) | {"SPAN": pooling.span, "DEPTH": pooling.depth, "BLOCKS": blocks}
        inputs = (x, history.array, pooling.gate_bias, *_sequences(batch), batch.states)
        grid = (tokens, ceil_div(pooling.depth, columns))
        self._driver.launch(variant(row_kernels.pool, **sizes, BC=columns), grid, *inputs, out)
        return out

    def remember(self, x: Buffer, history: History, batch: Batch) -> None:
        _, length, columns = history.array.shape
        kernel = variant(row_kernels.remember, **_history_sizes(x, history), BT=16, BC=256)
        grid = (ceil_div(length, 16), ceil_div(columns, 256), batch.sequences.shape[0])
        self._driver.launch(kernel, grid, x, history.array, batch.sequences, batch.states)

    def store(self, x: Buffer, first: int, rows: Rows, batch: Batch) -> None:
        (tokens, width), stride = x.shape, rows.array.shape[2]
        kernel = variant(row_kernels.store, WIDTH=width, FIRST=first, DEPTH=rows.depth, STRIDE=stride, SPAN=rows.span)
        self._driver.launch(kernel, (tokens,), x, rows.array, *_sequences(batch), batch.pages)

    def select(self, queries: Buffer, weights: Buffer | None, keys: Rows, count: int, batch: Batch) -> Picks:
        """A graph cannot know how long its sequences will be, so there is room for the scores of a whole cache."""
        tokens, heads, (pages, _, stride) = queries.shape[0], queries.shape[1] // keys.depth, keys.array.shape
        most_blocks = ceil_div(pages * PAGE_TOKENS, keys.span)
        scores, out = self._empty(_F32, min(tokens, SCORED_TOKENS), most_blocks), self._empty(_I32, tokens, count)
        score = variant(
            selection_kernels.score,
            stages=2,
            HEADS=heads,
            DEPTH=keys.depth,
            STRIDE=stride,
            WEIGHT_WIDTH=weights.shape[1] if weights else 0,
            SPAN=keys.span,
            PICKED=count,
            BH=max(next_power_of_2(heads), 16),
            BN=128 // keys.array.dtype.itemsize,
        )
        pick = variant(selection_kernels.pick, warps=16, SPAN=keys.span, PICKED=count, BN=_TILE_NUMBERS)
        for first in range(0, tokens, SCORED_TOKENS):
            rows = min(SCORED_TOKENS, tokens - first)
            splits = min(ceil_div(2 * self._driver.chip.processors, rows), ceil_div(most_blocks, 64))
            inputs = (queries, weights, keys.array, *_sequences(batch), batch.pages, first)
            self._driver.launch(score, (splits, rows), *inputs, scores, most_blocks)
            self._driver.launch(pick, (rows,), scores, most_blocks, *_sequences(batch), first, out)
        return Picks(out, keys.span)

    def attend(self, queries: Buffer, context: Context, softmax: Softmax, batch: Batch) -> Buffer:
        (keys, values, picks, recent), (heads, kv_heads, depth, *_) = context, softmax
        tokens, decoding, chip = queries.shape[0], batch.phase is Phase.DECODE, self._driver.chip
        dtype = keys.array.dtype if keys else _stored_as(softmax.dtype)
        if values:
            tile = tiles.attention_tile(decoding, next_power_of_2(depth), dtype.itemsize)
        else:
            tile = tiles.latent_tile(decoding, dtype.itemsize, chip.shared_bytes)
        if recent and chip.shared_bytes < 160_000:  # whose rows pass through shared memory too
            tile = tile._replace(tokens=16, outputs=16)
        together = min(max(next_power_of_2(heads // kv_heads), 16), tile.tokens)
        head_tiles = kv_heads * ceil_div(heads // kv_heads, together)
        # A few decoding sequences would leave most of the GPU idle, so their rows are split.
        room = 2 * chip.processors // (tokens * head_tiles)
        splits = max(min(room, attention.MAX_SPLITS.value), 1) if decoding else 1
        out = self._empty(_F32, tokens, heads * depth)
        parts = self._empty(_F32, tokens, heads, splits, depth) if decoding else out
        log_sums = self._empty(_F32, tokens, heads, splits) if decoding else None
        kernel = variant(
            selection_kernels.attend_picked,
            tile.warps,
            tile.stages,
            HEADS=heads,
            KV_HEADS=kv_heads,
            DEPTH=depth,
            EXTRA=queries.shape[1] // heads - depth,
            STRIDE=keys.array.shape[2] if keys else 0,
            SPAN=keys.span if keys else 1,
            PICKED=picks.blocks.shape[1] if picks else 0,
            BLOCK_ROWS=picks.span // keys.span if picks and keys else 1,
            WINDOW=recent[1].array.shape[1] if recent else 0,
            DTYPE=tl.dtype(TYPE_NAMES[dtype]),
            BM=together,
            BN=tile.outputs,
        )
        stored = (keys.array if keys else None, values.array if values else None, picks.blocks if picks else None)
        near = (recent[0], recent[1].array) if recent else (None, None)
        inputs = (queries, *stored, *near, softmax.sinks, float(softmax.scale), *_sequences(batch), batch.pages)
        self._driver.launch(kernel, (tokens, head_tiles, splits), *inputs, batch.states, parts, log_sums)
        if decoding:
            self._driver.launch(variant(attention.merge, DEPTH=depth), (tokens * heads,), parts, log_sums, splits, out)
        return out

    def _empty(self, dtype: np.dtype, *shape: int) -> Buffer:
        address, owner = self._driver.scratch(math.prod(shape) * dtype.itemsize)
        return Buffer(address, shape, dtype, owner)


def _stored_as(dtype: np.dtype) -> np.dtype:
    return _F16 if dtype.itemsize == 2 else _F32


def _sequences(batch: Batch) -> tuple[Buffer, int]:
    return batch.sequences, batch.sequences.shape[0]


def _history_sizes(x: Buffer, history: History) -> dict[str, int]:
    _, length, columns = history.array.shape
    return {"WIDTH": x.shape[1], "FIRST": history.first, "LENGTH": length, "COLUMNS": columns}
