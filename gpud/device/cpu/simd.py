"""The innermost loops, as vector code for the host's registers.

LLVM's auto-vectoriser does not keep a tile of sums in registers, so these few loops are spelt out. Each is emitted
once for every stored dtype and tile height, behind a switch. Addresses are int64 and strides are in bytes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

BF16, F16, F32 = KINDS = range(3)
"""How an array is stored."""
BF16_PAIRS = 3
"""For `dot_tile` alone: bf16 weights, with inputs rounded to bf16 too."""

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


def _wide(context: Any, builder: Any) -> _Emitter:
    # Without this, LLVM splits 512-bit vectors in two on Intel's cores.
    set.add(builder.function.attributes, f'"min-legal-vector-width"="{32 * LANES}"')
    return _Emitter(builder)


def _dot_turn(e: _Emitter, kind: int, inputs: list[Any], rows: list[Any], sums: list[list[Any]], count: Any) -> None:
    """Add the products of one vector's worth of stored weights at each of `rows` with those at each of `inputs`."""
    stored = BF16 if kind == BF16_PAIRS else kind
    raw = [e.load(row, stored, _turn_length(kind), count) for row in rows]
    for half in range(2 if kind == BF16 else 1):
        if kind == BF16:
            weights = [e.alternate(vector, half) for vector in raw]
        else:
            weights = [vector if kind == BF16_PAIRS else e.widen(vector, kind) for vector in raw]
        for address, totals in zip(inputs, sums, strict=True):
            x = e.load(e.at(address, half, 4 * LANES), F32)
            for total, w in zip(totals, weights, strict=True):
                e.accumulate(total, e.pair_fma if kind == BF16_PAIRS else e.fma, w, x)


def _turn_length(kind: int) -> int:
    return 2 * LANES if kind in (BF16, BF16_PAIRS) else LANES


@intrinsic
def dot_tile(
    _: Any, kind: Any, tokens: Any, x: Any, w: Any, depth: Any, rows: Any, out: Any, stride: Any, ahead: Any, pace: Any
) -> Any:
    """float32 out[t, r] = x[t] . w[r], for t below `tokens` and the DOT_ROWS numbers r in `rows`.

    `x` points to the addresses of the inputs. These are float32 and padded with zeros to a multiple of 2 * LANES.
    For BF16, each such run has its even elements first; for BF16_PAIRS, the inputs are bf16 too.
    Meanwhile `pace` / 64 bytes are prefetched from `ahead` for each byte that is read of w.
    A sum does not depend on the tile that it is part of, so results do not change with the batch.
    """

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        kind, tokens, x, w, depth, rows, out, stride, ahead, pace = args
        e, rows = _wide(context, builder), cgutils.unpack_tuple(builder, rows)
        for case, height in e.cases(kind, tokens, [*KINDS, BF16_PAIRS] if PAIRED else KINDS, DOT_TOKENS):
            length, size = _turn_length(case), 4 if case == F32 else 2
            inputs = [builder.load(builder.inttoptr(e.at(x, t, 8), _I64.as_pointer())) for t in range(height)]
            starts = [e.at(w, builder.mul(row, depth), size) for row in rows]
            sums = [e.sums(DOT_ROWS) for _ in range(height)]
            x_step, lines = length * (2 if case == BF16_PAIRS else 4), max(DOT_ROWS * length * size // 64, 1)
            turns, rest = builder.udiv(depth, _I64(length)), builder.urem(depth, _I64(length))
            with e.loop(turns) as turn:
                for line in range(lines):
                    e.prefetch(e.at(ahead, e.at(_I64(line), turn, lines), pace))
                at = [e.at(address, turn, x_step) for address in inputs], [e.at(a, turn, length * size) for a in starts]
                _dot_turn(e, case, *at, sums, None)
            with builder.if_then(builder.icmp_signed("!=", rest, _I64(0)), likely=False):
                at = [e.at(a, turns, x_step) for a in inputs], [e.at(a, turns, length * size) for a in starts]
                _dot_turn(e, case, *at, sums, rest)
            for t in range(height):
                totals = e.reduce([builder.load(total) for total in sums[t]])
                for r, row in enumerate(rows):
                    target = builder.inttoptr(e.at(e.at(out, t, stride), row, 4), ir.FloatType().as_pointer())
                    builder.store(builder.extract_element(totals, _I32(r)), target)
        return context.get_dummy_value()

    word = types.int64
    return types.void(*[word] * 5, types.UniTuple(word, DOT_ROWS), *[word] * 4), emit


@intrinsic
def span_tile(
    _: Any,
    kind: Any,
    rows: Any,
    a: Any,
    a_stride: Any,
    b: Any,
    depth: Any,
    out: Any,
    out_stride: Any,
    keep: Any,
    ahead: Any,
) -> Any:
    """out [rows, SPAN] = a [rows, depth] @ b [depth, SPAN], added to what out holds if `keep`.

    a and out are float32. As many bytes as b has are prefetched from `ahead`.
    """

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        kind, rows, a, a_stride, b, depth, out, out_stride, keep, ahead = args
        e, vectors = _wide(context, builder), range(SPAN // LANES)
        for stored, height in e.cases(kind, rows, (F16, F32), SPAN_ROWS):
            size = _STORED[stored][2]
            sums = [e.sums(len(vectors)) for _ in range(height)]
            places = {(r, v): e.at(e.at(out, r, out_stride), v, 4 * LANES) for r in range(height) for v in vectors}
            with builder.if_then(builder.icmp_signed("!=", keep, _I64(0))):
                for (r, v), place in places.items():
                    builder.store(e.load(place, F32), sums[r][v])
            with e.loop(depth) as k:
                e.prefetch(e.at(ahead, k, SPAN * size))
                line = [
                    e.widen(e.load(e.at(e.at(b, k, SPAN * size), v, LANES * size), stored), stored) for v in vectors
                ]
                for r in range(height):
                    factor = builder.load(
                        builder.inttoptr(e.at(e.at(a, r, a_stride), k, 4), ir.FloatType().as_pointer())
                    )
                    for v in vectors:
                        e.accumulate(sums[r][v], e.fma, e.splat(factor), line[v])
            for (r, v), place in places.items():
                builder.store(builder.load(sums[r][v]), builder.inttoptr(place, _FLOATS.as_pointer()), align=4)
        return context.get_dummy_value()

    return types.void(*[types.int64] * 10), emit


@intrinsic
def half_bits(_: Any, value: Any) -> Any:
    """float32 -> the bits of the nearest float16."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.bitcast(builder.fptrunc(args[0], ir.HalfType()), ir.IntType(16))

    return types.uint16(types.float32), emit


@intrinsic
def reinterpret(_: Any, value: Any, kind: Any) -> Any:
    """The same bits as another NumPy scalar type."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(kind.instance_type))

    return kind.instance_type(value, kind), emit
