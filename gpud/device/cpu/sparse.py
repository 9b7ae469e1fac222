"""`Sparse` on the CPU."""

import math
from collections.abc import Callable

import numpy as np

from gpud.device.cpu import matmul, row_kernels, selection_kernels, simd
from gpud.device.cpu.attention import BLOCK
from gpud.device.cpu.attention_tiles import SPAN_ROWS
from gpud.device.cpu.launcher import Launcher
from gpud.device.cpu.native import built_once, start_of
from gpud.device.cpu.rowwise import PIECE_TOKENS, ROW_COST
from gpud.device.cpu.thread_pool import thread_count
from gpud.device.interface import Batch, padded_head
from gpud.device.sparse import Context, HeadNorm, Heads, History, Picks, Pooling, Rotation, Rows, Softmax, rows_shape
from gpud.formats.floats import Floats
from gpud.formats.format import DTYPES, ceil_div
from gpud.formats.matrix import Matrix, Placed

_F32, _I32 = np.dtype(np.float32), np.dtype(np.int32)
_PIECE_HEADS = 64
"""The most that share one gathering of a token's keys."""
_LONG = 2**40
"""The products of an operation whose length only the kernel can tell."""


class CpuSparse:
    def __init__(self, launcher: Launcher, pool: int, reserve: Callable[[int], np.ndarray]) -> None:
        """`reserve` gives bytes that take memory once they are used."""
        self._launcher, self._pool, self._reserve = launcher, pool, reserve

    def rows(self, pages: int, depth: int, span: int, dtype: np.dtype) -> Rows:
        shape, stored = rows_shape(pages, depth, span), DTYPES[_stored_as(dtype)]
        return Rows(self._reserve(math.prod(shape) * stored.itemsize).view(stored).reshape(shape), depth, span)

    def prepare(
        self, x: np.ndarray, heads: Heads, norm: HeadNorm | None, rotation: Rotation | None, batch: Batch
    ) -> np.ndarray:
        out = self._launcher.empty(_F32, len(x), heads.number * heads.depth)
        eps, gain, bias = norm or HeadNorm(0.0)
        turn = rotation or Rotation(None, 1.0, 0, False)
        call = row_kernels.PrepareCall(
            **_batch_arrays(x, batch),
            x=_at(x) + 4 * heads.first,
            width=x.shape[1],
            heads=heads.number,
            depth=heads.depth,
            step=heads.depth + heads.gap,
            normalised=norm is not None,
            eps=eps,
            gain=_at(gain),
            bias=_at(bias),
            gain_size=heads.depth if gain is None else len(gain),
            frequencies=_at(turn.frequencies),
            pairs=len(turn.frequencies) if rotation else 0,
            rotation_gain=turn.gain,
            rotation_first=turn.first,
            interleaved=turn.interleaved,
            back=turn.back,
            out=_at(out),
        )
        self._launcher.run(row_kernels.prepare, call, ceil_div(len(x), PIECE_TOKENS), ROW_COST * out.size)
        return out

    def pool(self, x: np.ndarray, history: History, pooling: Pooling, batch: Batch) -> np.ndarray:
        out = self._launcher.empty(_F32, len(x), pooling.depth)
        call = row_kernels.PoolCall(
            **_batch_arrays(x, batch),
            **_history_arrays(x, history),
            span=pooling.span,
            depth=pooling.depth,
            gate_bias=_at(pooling.gate_bias),
            overlap=pooling.overlap,
            out=_at(out),
        )
        self._launcher.run(row_kernels.pool, call, ceil_div(len(x), PIECE_TOKENS), ROW_COST * x.size)
        return out

    def remember(self, x: np.ndarray, history: History, batch: Batch) -> None:
        call = row_kernels.RememberCall(**_batch_arrays(x, batch), **_history_arrays(x, history))
        self._launcher.run(row_kernels.remember, call, len(batch.sequences), x.size)

    def store(self, x: np.ndarray, first: int, rows: Rows, batch: Batch) -> None:
        call = row_kernels.StoreCall(
            **_batch_arrays(x, batch),
            x=_at(x) + 4 * first,
            width=x.shape[1],
            depth=rows.depth,
            span=rows.span,
            rows=_start(rows),
            row_bytes=rows.array.strides[1],
            kind=simd.KINDS[_stored_as(rows.array.dtype)],
        )
        self._launcher.run(row_kernels.store, call, ceil_div(len(x), PIECE_TOKENS), ROW_COST * len(x) * rows.depth)

    def select(self, queries: np.ndarray, weights: np.ndarray | None, keys: Rows, count: int, batch: Batch) -> Picks:
        heads, out = queries.shape[1] // keys.depth, self._launcher.empty(_I32, len(queries), count)
        call = selection_kernels.SelectCall(
            **_batch_arrays(queries, batch),
            pool=self._pool,
            score_piece=selection_kernels.score_piece.address,
            pick_piece=selection_kernels.pick_piece.address,
            queries=_at(queries),
            heads=heads,
            depth=keys.depth,
            weights=0 if weights is None else _at(weights) + 4 * (weights.shape[1] - heads),
            weight_width=0 if weights is None else weights.shape[1],
            keys=_start(keys),
            key_operand=_at(_key_operand(_stored_as(keys.array.dtype), keys.depth)),
            span=keys.span,
            picked=count,
            out=_at(out),
        )
        self._launcher.run(selection_kernels.select, call, 1, _LONG)
        return Picks(out, keys.span)

    def attend(self, queries: np.ndarray, context: Context, softmax: Softmax, batch: Batch) -> np.ndarray:
        """A head of `queries` may be padded."""
        (keys, values, picks, recent), heads, kv_heads = context, softmax.heads, softmax.kv_heads
        tokens, step, stored = len(queries), queries.shape[1] // heads, _stored_as(softmax.dtype)
        depth = keys.depth // kv_heads if keys else step
        piece_heads = min(max(tokens * heads // thread_count(self._pool) // SPAN_ROWS, 1) * SPAN_ROWS, _PIECE_HEADS)
        out = self._launcher.empty(_F32, tokens, heads * softmax.value_depth)
        call = selection_kernels.AttendCall(
            **_batch_arrays(queries, batch),
            queries=_at(queries),
            query_step=step,
            heads=heads,
            kv_heads=kv_heads,
            depth=depth,
            value_depth=softmax.value_depth,
            piece_heads=piece_heads,
            scale=softmax.scale,
            sinks=_at(softmax.sinks),
            kind=simd.KINDS[stored],
            key_operand=_at(_key_operand(stored, depth)),
            keys=_start(keys),
            values=_start(values),
            row_bytes=keys.array.strides[1] if keys else 0,
            span=keys.span if keys else 1,
            picks=_at(picks.blocks) if picks else 0,
            picked=picks.blocks.shape[1] if picks else 0,
            block_rows=picks.span // keys.span if picks and keys else 1,
            recent=_at(recent[0]) if recent else 0,
            history=_at(recent[1].array) if recent else 0,
            window=recent[1].array.shape[1] if recent else 0,
            out=_at(out),
        )
        pieces = kv_heads * tokens * ceil_div(heads // kv_heads, piece_heads)
        self._launcher.run(selection_kernels.attend, call, pieces, _LONG)
        return out


def _at(array: np.ndarray | None) -> int:
    return 0 if array is None else start_of(array)


def _start(rows: Rows | None) -> int:
    return start_of(rows.array.view(np.uint8)) if rows else 0  # Numba has no float16


def _stored_as(dtype: np.dtype) -> str:
    return "F16" if dtype.itemsize == 2 else "F32"


def _batch_arrays(x: np.ndarray, batch: Batch) -> dict[str, int]:
    sequences = batch.sequences
    return row_kernels.BatchArrays(
        len(x), _at(sequences), len(sequences), _at(batch.pages), _at(batch.states)
    )._asdict()


def _history_arrays(x: np.ndarray, history: History) -> dict[str, int]:
    _, length, columns = history.array.shape
    start = _at(x) + 4 * history.first
    return {"x": start, "width": x.shape[1], "history": _at(history.array), "length": length, "columns": columns}


@built_once
def _key_operand(dtype: str, depth: int) -> np.ndarray:
    return matmul.operands((Placed(Matrix(Floats(dtype), BLOCK, padded_head(depth)), 0, 0),), False)
