"""The innermost loops for weights that are multiplied as floats: unquantised ones, FP8 and gpt-oss's MXFP4."""

from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpud.device.cpu.simd import (
    AVX512,
    BF16,
    BYTES,
    ELEMENT_BYTES,
    F16,
    F32,
    FEATURES,
    FLOAT,
    FLOATS,
    I32,
    I64,
    LANES,
    Emitter,
    wide,
)
from gpud.formats import mxfp4

FP8, MXFP4, BF16_PAIRS = range(5, 8)
"""Kinds of weights beside the floats. The last is bf16 weights, with inputs rounded to bf16 too."""
PAIRED = AVX512 and "avx512bf16" in FEATURES
"""Whether one instruction multiplies and adds pairs of bf16, which doubles the rate."""
DOT_TOKENS = 6 if AVX512 else 3
DOT_ROWS = 4

_STORED = {BF16: BF16, F16: F16, F32: F32, FP8: BYTES, MXFP4: BYTES, BF16_PAIRS: BF16}
_PERMUTE = "llvm.x86.avx512.permvar.sf.512" if AVX512 else "llvm.x86.avx2.permps" if "avx2" in FEATURES else None


class _BFloat(ir.Type):  # type: ignore[misc]
    """llvmlite has no bf16 type."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def _pair_fma(e: Emitter, total: Any, first: Any, second: Any) -> Any:
    pairs = (e.b.bitcast(value, ir.VectorType(_BFloat(), 32)) for value in (first, second))
    return e.invoke("llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *pairs)


def _alternate(e: Emitter, halves: Any, odd: int) -> Any:
    """The even or odd elements of a bf16 vector, as floats. Either takes one instruction."""
    words = ir.VectorType(I32, LANES)
    pairs = e.b.bitcast(halves, words)
    bits = e.b.and_(pairs, words([-0x10000] * LANES)) if odd else e.b.shl(pairs, words([16] * LANES))
    return e.b.bitcast(bits, FLOATS)


def _e2m1(e: Emitter, codes: Any, scale: Any, odd: int) -> Any:
    """The even or odd elements of MXFP4 bytes, looked up in the row for their scale."""
    words = ir.VectorType(I32, LANES)
    nibbles = e.b.lshr(e.b.zext(codes, words), words([4 * odd] * LANES))
    row = e.at(_mxfp4_table(e.b), e.b.zext(scale, I64), 64)
    if _PERMUTE:
        values = e.invoke(_PERMUTE, FLOATS, e.load(row, F32), nibbles)
    else:
        values = FLOATS(None)
        for lane in map(I32, range(LANES)):
            index = e.b.zext(e.b.and_(e.b.extract_element(nibbles, lane), I32(7)), I64)
            values = e.b.insert_element(values, e.scalar(e.at(row, index, 4), FLOAT), lane)
    if AVX512:
        return values
    signs = e.b.shl(nibbles, words([28] * LANES))
    return e.b.bitcast(e.b.xor(e.b.bitcast(values, words), signs), FLOATS)


def _mxfp4_table(builder: Any) -> Any:
    """The address of float32 [scale, code].

    With fewer than 16 lanes only the magnitudes are looked up, and the whole code is then XORed into the top four bits
    to set the sign. These entries undo what its other three bits do there.
    """
    if (table := builder.module.globals.get("mxfp4")) is None:
        scales, codes = np.arange(256, dtype=np.uint8), np.arange(16, dtype=np.uint8)
        with np.errstate(over="ignore"):
            values = np.multiply.outer(
                scales.view(ml_dtypes.float8_e8m0fnu), codes.view(ml_dtypes.float4_e2m1fn), dtype=np.float32
            )
        bits = values.view(np.uint32) ^ (0 if AVX512 else codes.astype(np.uint32) << 28)
        table = cgutils.global_constant(builder.module, "mxfp4", cgutils.make_bytearray(bits.tobytes()))
        table.align = 64
    return builder.ptrtoint(table, I64)


class _Tile(NamedTuple):
    """One case of `dot_tile`, with the addresses at which its inputs, its rows and their scales start."""

    kind: int
    inputs: list[Any]
    rows: list[Any]
    scales: list[Any]
    depth_shift: Any
    """Takes a column to its scale in a row of FP8 scales."""
    sums: list[list[Any]]

    @property
    def length(self) -> int:
        """Of one turn. A tall FP8 tile has no registers for the longer, cheaper decoding."""
        short = self.kind in (F16, F32) or (self.kind == FP8 and len(self.inputs) > DOT_TOKENS // 2)
        return LANES if short else 2 * LANES

    @property
    def turn_bytes(self) -> int:
        return LANES if self.kind == MXFP4 else self.length * ELEMENT_BYTES[_STORED[self.kind]]

    def turn(self, e: Emitter, turn: Any, count: Any = None) -> None:
        """Add the products of `length` weights of each row, or only `count`, with those of each input."""
        kind, pairs = self.kind, self.kind == BF16_PAIRS
        stored = self.turn_bytes // ELEMENT_BYTES[_STORED[kind]]
        raw = [e.load(e.at(row, turn, self.turn_bytes), _STORED[kind], stored, count) for row in self.rows]
        for half in range(1 if pairs else self.length // LANES):
            weights = [self._decode(e, turn, *row, half) for row in zip(raw, self.scales, strict=True)]
            for address, totals in zip(self.inputs, self.sums, strict=True):
                x = e.load(e.at(e.at(address, turn, self.length * (2 if pairs else 4)), half, 4 * LANES), F32)
                for total, w in zip(totals, weights, strict=True):
                    e.accumulate(total, partial(_pair_fma, e) if pairs else e.fma, w, x)

    def _decode(self, e: Emitter, turn: Any, raw: Any, scales: Any, half: int) -> Any:
        if self.kind == FP8:
            scale = e.at(scales, e.b.lshr(e.b.mul(turn, I64(self.length)), self.depth_shift), 4)
            return e.b.fmul(e.e4m3(raw)[half], e.splat(e.scalar(scale, FLOAT)))
        if self.kind == MXFP4:
            scale = e.at(scales, e.b.udiv(turn, I64(mxfp4.GROUP // self.length)))
            return _e2m1(e, raw, e.scalar(scale, ir.IntType(8)), half)
        if self.kind == BF16:
            return _alternate(e, raw, half)
        return raw if self.kind == BF16_PAIRS else e.widen(raw, self.kind)


@intrinsic(prefer_literal=True)
def dot_tile(
    _: Any,
    kind: Any,
    tokens: Any,
    x: Any,
    w: Any,
    depth: Any,
    rows: Any,
    grid: Any,
    out: Any,
    stride: Any,
    ahead: Any,
    pace: Any,
) -> Any:
    """float32 out[t, r] = x[t] . w[r], for t below `tokens` and the DOT_ROWS numbers r in `rows`.

    `kind` is a constant. `x` points to the addresses of the inputs.
    These are float32 and padded with zeros to a multiple of 2 * LANES.
    For BF16 and MXFP4, each such run has its even elements first; for BF16_PAIRS, the inputs are bf16 too.
    `grid` is (address, columns, phase, shift, depth shift): row r has row (r + phase) >> shift of those scales.
    Meanwhile `pace` / 64 bytes are prefetched from `ahead` for each byte that is read of w.
    A sum does not depend on the tile that it is part of, so results do not change with the batch.
    """

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        code, tokens, x, w, depth, rows, grid, out, stride, ahead, pace = args
        e, rows = wide(context, builder), cgutils.unpack_tuple(builder, rows)
        scales, columns, phase, shift, depth_shift = cgutils.unpack_tuple(builder, grid)
        for case, height in e.cases(code, tokens, [kind.literal_value], DOT_TOKENS):
            row_bytes = (
                builder.lshr(depth, I64(1)) if case == MXFP4 else e.at(I64(0), depth, ELEMENT_BYTES[_STORED[case]])
            )
            bands = [builder.mul(builder.lshr(e.at(row, phase), shift), columns) for row in rows]
            tile = _Tile(
                case,
                [e.scalar(e.at(x, t, 8), I64) for t in range(height)],
                [e.at(w, row, row_bytes) for row in rows],
                [e.at(scales, band, 4 if case == FP8 else 1) for band in bands],
                depth_shift,
                sums := [e.sums(DOT_ROWS) for _ in range(height)],
            )
            turns, rest = builder.udiv(depth, I64(tile.length)), builder.urem(depth, I64(tile.length))
            with e.loop(turns) as turn:
                for line in range(lines := max(DOT_ROWS * tile.turn_bytes // 64, 1)):
                    e.prefetch(e.at(ahead, e.at(I64(line), turn, lines), pace))
                tile.turn(e, turn)
            if case != MXFP4:  # whose rows are whole turns
                with builder.if_then(builder.icmp_signed("!=", rest, I64(0)), likely=False):
                    tile.turn(e, turns, rest)
            for t in range(height):
                totals = e.reduce([builder.load(total) for total in sums[t]])
                for r, row in enumerate(rows):
                    e.store(builder.extract_element(totals, I32(r)), e.at(e.at(out, t, stride), row, 4))
        return context.get_dummy_value()

    word = types.int64
    return types.void(kind, *[word] * 4, types.UniTuple(word, DOT_ROWS), types.UniTuple(word, 5), *[word] * 4), emit


@intrinsic
def put_evens_first(_: Any, source: Any, target: Any) -> Any:
    """Copy 2 * LANES floats into the order in which `dot_tile` reads them."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        e = wide(context, builder)
        halves = [e.load(e.at(args[0], half, 4 * LANES), F32) for half in range(2)]
        for odd in range(2):
            e.store(e.shuffle(halves[0], halves[1], range(odd, 2 * LANES, 2)), e.at(args[1], odd, 4 * LANES))
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), emit


@intrinsic
def unpack_mxfp4(_: Any, codes: Any, scales: Any, count: Any, out: Any) -> Any:
    """`count` elements, in whole groups -> bf16, which holds each of them exactly."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        codes, scales, count, out = args
        e, words = wide(context, builder), ir.VectorType(I32, LANES)
        with e.loop(builder.udiv(count, I64(2 * LANES))) as turn:
            raw = e.load(e.at(codes, turn, LANES), BYTES)
            scale = e.scalar(e.at(scales, builder.udiv(turn, I64(mxfp4.GROUP // (2 * LANES)))), ir.IntType(8))
            even, odd = (builder.bitcast(_e2m1(e, raw, scale, half), words) for half in range(2))
            pairs = builder.or_(builder.lshr(even, words([16] * LANES)), odd)
            e.store(pairs, e.at(out, turn, 4 * LANES))
        return context.get_dummy_value()

    return types.void(*[types.int64] * 4), emit
