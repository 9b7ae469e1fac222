"""The innermost loops, as vector code for the host's registers.

LLVM's auto-vectoriser does not keep a tile of sums in registers, so these few loops are spelt out. Each is emitted
once for every stored dtype and tile height, behind a switch. Addresses are int64 and strides are in bytes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from gpud.checkpoint.block import MX_GROUP, SCALE_BLOCK

BF16, F16, F32 = range(3)
"""How an array is stored."""
FP8, MXFP4, BF16_PAIRS = range(3, 6)
"""For `dot_tile` alone: quantised weights; and bf16 weights, with inputs rounded to bf16 too."""
KINDS = {"BF16": BF16, "F16": F16, "F32": F32, "FP8": FP8, "MXFP4": MXFP4}

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
_AVX512 = "+avx512bw" in _FEATURES
_AVX = "+avx" in _FEATURES
LANES = 16 if _AVX512 else 8 if _AVX else 4
PAIRED = _AVX512 and "+avx512bf16" in _FEATURES
"""Whether one instruction multiplies and adds pairs of bf16, which doubles the rate."""

DOT_TOKENS = 6 if _AVX512 else 3
DOT_ROWS = 4
SPAN = 32
SPAN_ROWS = 8 if _AVX512 else 2

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)


class _BFloat(ir.Type):  # type: ignore[misc]
    """llvmlite has no bf16 type."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


_STORED = {BF16: (ir.IntType(16), "i16", 2), F16: (ir.HalfType(), "f16", 2), F32: (ir.FloatType(), "f32", 4)}
_STORED |= {FP8: (ir.IntType(8), "i8", 1), MXFP4: (ir.IntType(8), "i8", 1), BF16_PAIRS: _STORED[BF16]}
FP8_GAIN = 256
"""`dot_tile` reads E4M3 as a float16 that is this many times too small. The scales must make up for it."""
_PERMUTE = "llvm.x86.avx512.permvar.sf.512" if _AVX512 else "llvm.x86.avx2.permps" if "+avx2" in _FEATURES else None


class _Emitter:
    def __init__(self, builder: Any) -> None:
        self.b = builder

    def at(self, address: Any, index: Any = 0, stride: Any = 1) -> Any:
        index, stride = (_I64(value) if isinstance(value, int) else value for value in (index, stride))
        return self.b.add(address, self.b.mul(index, stride))

    def invoke(self, name: str, result: Any, *args: Any) -> Any:
        signature = ir.FunctionType(result, [arg.type for arg in args])
        return self.b.call(cgutils.get_or_insert_function(self.b.module, signature, name), args)

    def splat(self, value: Any, lanes: int = LANES) -> Any:
        vector = self.b.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, _I32(0))
        return self.shuffle(vector, vector, [0] * lanes)

    def shuffle(self, first: Any, second: Any, order: Sequence[int]) -> Any:
        return self.b.shuffle_vector(first, second, ir.VectorType(_I32, len(order))(list(order)))

    def load(self, address: Any, kind: int, lanes: int = LANES, count: Any = None) -> Any:
        """`lanes` stored elements, or only `count` of them and then zeros."""
        element, code, size = _STORED[kind]
        vector = ir.VectorType(element, lanes)
        source = self.b.inttoptr(address, vector.as_pointer())
        if count is None:
            return self.b.load(source, align=size)
        numbers = ir.VectorType(_I32, lanes)(list(range(lanes)))
        mask = self.b.icmp_signed("<", numbers, self.splat(self.b.trunc(count, _I32), lanes))
        return self.invoke(f"llvm.masked.load.v{lanes}{code}.p0", vector, source, _I32(size), mask, vector(None))

    def widen(self, stored: Any, kind: int) -> Any:
        return self.b.fpext(stored, _FLOATS) if kind == F16 else stored

    def alternate(self, halves: Any, odd: int) -> Any:
        """The even or odd elements of a bf16 vector, as floats. Either takes one instruction."""
        words = ir.VectorType(_I32, LANES)
        pairs = self.b.bitcast(halves, words)
        bits = self.b.and_(pairs, words([-0x10000] * LANES)) if odd else self.b.shl(pairs, words([16] * LANES))
        return self.b.bitcast(bits, _FLOATS)

    def scalar(self, address: Any, kind: Any) -> Any:
        return self.b.load(self.b.inttoptr(address, kind.as_pointer()))

    def e4m3(self, codes: Any) -> list[Any]:
        """Vectors of the codes' values over FP8_GAIN, by way of float16, which has one more bit of exponent."""
        count = codes.type.count
        shorts = ir.VectorType(ir.IntType(16), count)
        bits = self.b.shl(self.b.sext(codes, shorts), shorts([7] * count))
        # That bit now repeats the sign. It is cleared, unless a carry reaches it from the code for NaN.
        bits = self.b.xor(bits, self.b.and_(self.b.add(bits, shorts([0x80] * count)), shorts([0x4000] * count)))
        halves = self.b.bitcast(bits, ir.VectorType(ir.HalfType(), count))
        return [self.widen(self.shuffle(halves, halves, range(n, n + LANES)), F16) for n in range(0, count, LANES)]

    def e2m1(self, codes: Any, scale: Any, odd: int) -> Any:
        """The even or odd elements of MXFP4 bytes, looked up in the row for their scale."""
        words = ir.VectorType(_I32, LANES)
        nibbles = self.b.lshr(self.b.zext(codes, words), words([4 * odd] * LANES))
        row = self.at(_mxfp4_table(self.b), self.b.zext(scale, _I64), 64)
        if _PERMUTE:
            values = self.invoke(_PERMUTE, _FLOATS, self.load(row, F32), nibbles)
        else:
            values = _FLOATS(None)
            for lane in map(_I32, range(LANES)):
                index = self.b.zext(self.b.and_(self.b.extract_element(nibbles, lane), _I32(7)), _I64)
                values = self.b.insert_element(values, self.scalar(self.at(row, index, 4), ir.FloatType()), lane)
        if _AVX512:
            return values
        signs = self.b.shl(nibbles, words([28] * LANES))
        return self.b.bitcast(self.b.xor(self.b.bitcast(values, words), signs), _FLOATS)

    def fma(self, total: Any, first: Any, second: Any) -> Any:
        return self.invoke(f"llvm.fmuladd.v{LANES}f32", _FLOATS, first, second, total)

    def pair_fma(self, total: Any, first: Any, second: Any) -> Any:
        pairs = (self.b.bitcast(value, ir.VectorType(_BFloat(), 32)) for value in (first, second))
        return self.invoke("llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, total, *pairs)

    def prefetch(self, address: Any) -> None:
        """Into L2, for reading."""
        line = self.b.inttoptr(address, ir.IntType(8).as_pointer())
        self.invoke("llvm.prefetch.p0", ir.VoidType(), line, _I32(0), _I32(2), _I32(1))

    def sums(self, count: int) -> list[Any]:
        return [cgutils.alloca_once_value(self.b, _FLOATS(None)) for _ in range(count)]

    def accumulate(self, total: Any, step: Callable[..., Any], *operands: Any) -> None:
        self.b.store(step(self.b.load(total), *operands), total)

    def reduce(self, vectors: list[Any]) -> Any:
        """The sum of each vector's lanes, as one short vector. Vectors merge as they shrink, to share the additions."""
        width = LANES
        while width > 1:
            first_half = [n for n in range(vectors[0].type.count * min(2, len(vectors))) if n % width < width // 2]
            second_half = [n + width // 2 for n in first_half]
            pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
            vectors = [self.b.fadd(self.shuffle(*pair, first_half), self.shuffle(*pair, second_half)) for pair in pairs]
            width //= 2
        return vectors[0]

    @contextmanager
    def loop(self, count: Any) -> Iterator[Any]:
        with cgutils.for_range(self.b, count) as loop:
            yield loop.index

    def cases(self, kind: Any, height: Any, kinds: Sequence[int], tallest: int) -> Iterator[tuple[int, int]]:
        """A switch over (kind, height). The body of the caller's loop is emitted into each case."""
        end = self.b.append_basic_block()
        switch = self.b.switch(self.at(height, kind, 16), end)
        for case in product(kinds, range(1, tallest + 1)):
            block = self.b.append_basic_block()
            switch.add_case(case[0] * 16 + case[1], block)
            self.b.position_at_end(block)
            yield case
            self.b.branch(end)
        self.b.position_at_end(end)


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
        bits = values.view(np.uint32) ^ (0 if _AVX512 else codes.astype(np.uint32) << 28)
        table = cgutils.global_constant(builder.module, "mxfp4", cgutils.make_bytearray(bits.tobytes()))
        table.align = 64
    return builder.ptrtoint(table, _I64)


def _wide(context: Any, builder: Any) -> _Emitter:
    # Without this, LLVM splits 512-bit vectors in two on Intel's cores.
    set.add(builder.function.attributes, f'"min-legal-vector-width"="{32 * LANES}"')
    return _Emitter(builder)


class _Tile(NamedTuple):
    """One case of `dot_tile`, with the addresses at which its inputs, its rows and their scales start."""

    kind: int
    inputs: list[Any]
    rows: list[Any]
    scales: list[Any]
    scale_step: Any
    """Between the scales of an FP8 row."""
    sums: list[list[Any]]

    @property
    def length(self) -> int:
        """Of one turn. A tall FP8 tile has no registers for the longer, cheaper decoding."""
        short = self.kind in (F16, F32) or (self.kind == FP8 and len(self.inputs) > DOT_TOKENS // 2)
        return LANES if short else 2 * LANES

    @property
    def turn_bytes(self) -> int:
        return LANES if self.kind == MXFP4 else self.length * _STORED[self.kind][2]

    def turn(self, e: _Emitter, turn: Any, count: Any = None) -> None:
        """Add the products of `length` weights of each row, or only `count`, with those of each input."""
        kind, pairs = self.kind, self.kind == BF16_PAIRS
        stored = self.turn_bytes // _STORED[kind][2]
        raw = [e.load(e.at(row, turn, self.turn_bytes), kind, stored, count) for row in self.rows]
        for half in range(1 if pairs else self.length // LANES):
            weights = [self._decode(e, turn, *row, half) for row in zip(raw, self.scales, strict=True)]
            for address, totals in zip(self.inputs, self.sums, strict=True):
                x = e.load(e.at(e.at(address, turn, self.length * (2 if pairs else 4)), half, 4 * LANES), F32)
                for total, w in zip(totals, weights, strict=True):
                    e.accumulate(total, e.pair_fma if pairs else e.fma, w, x)

    def _decode(self, e: _Emitter, turn: Any, raw: Any, scales: Any, half: int) -> Any:
        if self.kind == FP8:
            scale = e.at(scales, e.b.udiv(turn, _I64(SCALE_BLOCK // self.length)), self.scale_step)
            return e.b.fmul(e.e4m3(raw)[half], e.splat(e.scalar(scale, ir.FloatType())))
        if self.kind == MXFP4:
            scale = e.at(scales, e.b.udiv(turn, _I64(MX_GROUP // self.length)))
            return e.e2m1(raw, e.scalar(scale, ir.IntType(8)), half)
        return e.alternate(raw, half) if self.kind == BF16 else e.widen(raw, self.kind)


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
    `grid` is (address, columns, phase, shift): the scales of row r are row (r + phase) >> shift of that array.
    Meanwhile `pace` / 64 bytes are prefetched from `ahead` for each byte that is read of w.
    A sum does not depend on the tile that it is part of, so results do not change with the batch.
    """

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        code, tokens, x, w, depth, rows, grid, out, stride, ahead, pace = args
        e, rows = _wide(context, builder), cgutils.unpack_tuple(builder, rows)
        scales, columns, phase, shift = cgutils.unpack_tuple(builder, grid)
        for case, height in e.cases(code, tokens, [kind.literal_value], DOT_TOKENS):
            row_bytes = builder.lshr(depth, _I64(1)) if case == MXFP4 else e.at(_I64(0), depth, _STORED[case][2])
            bands = [builder.mul(builder.lshr(e.at(row, phase), shift), columns) for row in rows]
            tile = _Tile(
                case,
                [e.scalar(e.at(x, t, 8), _I64) for t in range(height)],
                [e.at(w, row, row_bytes) for row in rows],
                [e.at(scales, band, 4 if case == FP8 else 1) for band in bands],
                builder.select(builder.icmp_signed(">", columns, _I64(1)), _I64(4), _I64(0)),
                sums := [e.sums(DOT_ROWS) for _ in range(height)],
            )
            turns, rest = builder.udiv(depth, _I64(tile.length)), builder.urem(depth, _I64(tile.length))
            with e.loop(turns) as turn:
                for line in range(lines := max(DOT_ROWS * tile.turn_bytes // 64, 1)):
                    e.prefetch(e.at(ahead, e.at(_I64(line), turn, lines), pace))
                tile.turn(e, turn)
            if case != MXFP4:  # whose rows are whole turns
                with builder.if_then(builder.icmp_signed("!=", rest, _I64(0)), likely=False):
                    tile.turn(e, turns, rest)
            for t in range(height):
                totals = e.reduce([builder.load(total) for total in sums[t]])
                for r, row in enumerate(rows):
                    target = builder.inttoptr(e.at(e.at(out, t, stride), row, 4), ir.FloatType().as_pointer())
                    builder.store(builder.extract_element(totals, _I32(r)), target)
        return context.get_dummy_value()

    word = types.int64
    return types.void(kind, *[word] * 4, types.UniTuple(word, DOT_ROWS), types.UniTuple(word, 4), *[word] * 4), emit


@intrinsic
def put_evens_first(_: Any, source: Any, target: Any) -> Any:
    """Copy 2 * LANES floats into the order in which `dot_tile` reads them."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        e = _wide(context, builder)
        halves = [e.load(e.at(args[0], half, 4 * LANES), F32) for half in range(2)]
        for odd in range(2):
            place = builder.inttoptr(e.at(args[1], odd, 4 * LANES), _FLOATS.as_pointer())
            builder.store(e.shuffle(halves[0], halves[1], range(odd, 2 * LANES, 2)), place, align=4)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), emit


@intrinsic
def unpack_mxfp4(_: Any, codes: Any, scales: Any, count: Any, out: Any) -> Any:
    """`count` elements, in whole groups -> bf16, which holds each of them exactly."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        codes, scales, count, out = args
        e, words = _wide(context, builder), ir.VectorType(_I32, LANES)
        with e.loop(builder.udiv(count, _I64(2 * LANES))) as turn:
            raw = e.load(e.at(codes, turn, LANES), MXFP4)
            scale = e.scalar(e.at(scales, builder.udiv(turn, _I64(MX_GROUP // (2 * LANES)))), ir.IntType(8))
            even, odd = (builder.bitcast(e.e2m1(raw, scale, half), words) for half in range(2))
            pairs = builder.or_(builder.lshr(even, words([16] * LANES)), odd)
            builder.store(pairs, builder.inttoptr(e.at(out, turn, 4 * LANES), words.as_pointer()), align=4)
        return context.get_dummy_value()

    return types.void(*[types.int64] * 4), emit


@intrinsic
def span_tile(
    _: Any,
    kind: Any,
    rows: Any,
    a: Any,
    a_stride: Any,
    b: Any,
    b_row: Any,
    depth: Any,
    out: Any,
    out_stride: Any,
    keep: Any,
    ahead: Any,
) -> Any:
    """out [rows, SPAN] = a [rows, depth] @ b [depth, SPAN], added to what out holds if `keep`.

    a and out are float32, and b's rows are `b_row` elements apart. Bytes that lie like b's are prefetched from `ahead`.
    """

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        kind, rows, a, a_stride, b, b_row, depth, out, out_stride, keep, ahead = args
        e, vectors = _wide(context, builder), range(SPAN // LANES)
        for stored, height in e.cases(kind, rows, (F16, F32), SPAN_ROWS):
            size = _STORED[stored][2]
            sums = [e.sums(len(vectors)) for _ in range(height)]
            places = {(r, v): e.at(e.at(out, r, out_stride), v, 4 * LANES) for r in range(height) for v in vectors}
            with builder.if_then(builder.icmp_signed("!=", keep, _I64(0))):
                for (r, v), place in places.items():
                    builder.store(e.load(place, F32), sums[r][v])
            with e.loop(depth) as k:
                offset = e.at(_I64(0), builder.mul(k, b_row), size)
                e.prefetch(e.at(ahead, offset))
                line = [e.widen(e.load(e.at(e.at(b, offset), v, LANES * size), stored), stored) for v in vectors]
                for r in range(height):
                    factor = builder.load(
                        builder.inttoptr(e.at(e.at(a, r, a_stride), k, 4), ir.FloatType().as_pointer())
                    )
                    for v in vectors:
                        e.accumulate(sums[r][v], e.fma, e.splat(factor), line[v])
            for (r, v), place in places.items():
                builder.store(builder.load(sums[r][v]), builder.inttoptr(place, _FLOATS.as_pointer()), align=4)
        return context.get_dummy_value()

    return types.void(*[types.int64] * 11), emit


@intrinsic
def half_bits(_: Any, value: Any) -> Any:
    """float32 -> the bits of the nearest float16."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.bitcast(builder.fptrunc(args[0], ir.HalfType()), ir.IntType(16))

    return types.uint16(types.float32), emit


@intrinsic
def from_half(_: Any, bits: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.fpext(builder.bitcast(args[0], ir.HalfType()), ir.FloatType())

    return types.float32(types.uint16), emit


@intrinsic
def reinterpret(_: Any, value: Any, kind: Any) -> Any:
    """The same bits as another NumPy scalar type."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(kind.instance_type))

    return kind.instance_type(value, kind), emit
