"""Vector code for the host's registers, from which the innermost loops are made.

LLVM's auto-vectoriser does not keep a tile of sums in registers, so those few loops are spelt out. Each is emitted
once for every tile height, behind a switch. Addresses are int64 and strides are in bytes.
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

BF16, F16, F32, BYTES, E8M0 = range(5)
"""How an array is stored."""
KINDS = {"BF16": BF16, "F16": F16, "F32": F32, "F8_E8M0": E8M0, "F8_E4M3": BYTES}

_TRIPLE, _, _features = cpu_target.target_context.codegen().magic_tuple()
FEATURES = {feature[1:] for feature in _features.split(",") if feature.startswith("+")}
AVX512 = "avx512bw" in FEATURES
LANES = 16 if AVX512 else 8 if "avx" in FEATURES else 4
_CONVERTS_HALVES = "f16c" in FEATURES or not _TRIPLE.startswith("x86")
"""Without F16C, LLVM would call a routine that Numba cannot link, and abort."""

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOAT = ir.FloatType()
FLOATS = ir.VectorType(FLOAT, LANES)
_STORED = {BF16: (I16, "i16"), F16: (I16, "i16"), F32: (FLOAT, "f32"), BYTES: (I8, "i8"), E8M0: (I8, "i8")}
ELEMENT_BYTES = {BF16: 2, F16: 2, F32: 4, BYTES: 1, E8M0: 1}
FP8_GAIN = 256
"""`Emitter.e4m3` gives values that are this many times too small. The scales must make up for it."""


def like(value: Any, element: Any) -> Any:
    """The type with a value's shape, a scalar or a vector, and another element."""
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def filled(kind: Any, number: float) -> Any:
    """A constant of a scalar or vector type."""
    return kind([number] * kind.count) if isinstance(kind, ir.VectorType) else kind(number)


class Emitter:
    """Shorthand for the instructions that kernels are made of."""

    def __init__(self, builder: Any) -> None:
        self.b = builder

    def at(self, address: Any, index: Any = 0, stride: Any = 1) -> Any:
        index, stride = (I64(value) if isinstance(value, int) else value for value in (index, stride))
        return self.b.add(address, self.b.mul(index, stride))

    def invoke(self, name: str, result: Any, *args: Any) -> Any:
        signature = ir.FunctionType(result, [arg.type for arg in args])
        return self.b.call(cgutils.get_or_insert_function(self.b.module, signature, name), args)

    def splat(self, value: Any, lanes: int = LANES) -> Any:
        vector = self.b.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, I32(0))
        return self.shuffle(vector, vector, [0] * lanes)

    def shuffle(self, first: Any, second: Any, order: Sequence[int]) -> Any:
        return self.b.shuffle_vector(first, second, ir.VectorType(I32, len(order))(list(order)))

    def load(self, address: Any, kind: int, lanes: int = LANES, count: Any = None) -> Any:
        """`lanes` stored elements, or only `count` of them and then zeros."""
        (element, code), size = _STORED[kind], ELEMENT_BYTES[kind]
        vector = ir.VectorType(element, lanes)
        source = self.b.inttoptr(address, vector.as_pointer())
        if count is None:
            return self.b.load(source, align=size)
        mask = self._first(count, lanes)
        return self.invoke(f"llvm.masked.load.v{lanes}{code}.p0", vector, source, I32(size), mask, vector(None))

    def store(self, value: Any, address: Any) -> None:
        self.b.store(value, self.b.inttoptr(address, value.type.as_pointer()), align=1)

    def store_first(self, floats: Any, count: Any, address: Any) -> None:
        """Only so many of a vector's floats, which may be none or more than it has."""
        lanes, target = floats.type.count, self.b.inttoptr(address, floats.type.as_pointer())
        with self.b.if_else(self.b.icmp_signed(">=", count, I64(lanes)), likely=True) as (whole, part):
            with whole:
                self.store(floats, address)
            with part:
                mask = self._first(count, lanes)
                self.invoke(f"llvm.masked.store.v{lanes}f32.p0", ir.VoidType(), floats, target, I32(4), mask)

    def _first(self, count: Any, lanes: int) -> Any:
        numbers = ir.VectorType(I32, lanes)(list(range(lanes)))
        return self.b.icmp_signed("<", numbers, self.splat(self.b.trunc(count, I32), lanes))

    def widen(self, stored: Any, kind: int) -> Any:
        """Stored elements, one or a vector of them, as float32."""
        if kind == F32:
            return stored
        b, words, floats = self.b, like(stored, I32), like(stored, FLOAT)
        if kind == F16 and _CONVERTS_HALVES:
            return b.fpext(b.bitcast(stored, like(stored, ir.HalfType())), floats)
        bits = b.zext(stored, words)
        if kind == BF16:
            return b.bitcast(b.shl(bits, filled(words, 16)), floats)
        if kind == E8M0:  # whose lowest power is subnormal, and whose highest code is NaN
            ends = b.or_(*(b.icmp_unsigned("==", bits, filled(words, code)) for code in (0, 255)))
            return b.bitcast(
                b.or_(b.shl(bits, filled(words, 23)), b.shl(b.zext(ends, words), filled(words, 22))), floats
            )
        # Under float32's fields, a float16 is 2^112 times too small.
        size = b.shl(b.and_(bits, filled(words, 0x7FFF)), filled(words, 13))
        scaled = b.bitcast(b.fmul(b.bitcast(size, floats), filled(floats, 2.0**112)), words)
        finite = b.icmp_unsigned("<", size, filled(words, 0x7C00 << 13))
        size = b.select(finite, scaled, b.or_(size, filled(words, 0x7F800000)))
        return b.bitcast(b.or_(size, b.shl(b.and_(bits, filled(words, 0x8000)), filled(words, 16))), floats)

    def to_half(self, value: Any) -> Any:
        """The bits of the nearest float16, for NaN and for values within its range."""
        b, words = self.b, like(value, I32)
        if _CONVERTS_HALVES:
            return b.bitcast(b.fptrunc(value, like(value, ir.HalfType())), like(value, I16))
        bits = b.bitcast(b.fmul(value, filled(value.type, 2.0**-112)), words)
        size, sign = b.and_(bits, filled(words, 0x7FFFFFFF)), b.lshr(bits, filled(words, 31))
        odd = b.and_(b.lshr(size, filled(words, 13)), filled(words, 1))
        size = b.lshr(b.add(b.add(size, filled(words, 0xFFF)), odd), filled(words, 13))
        size = b.select(b.icmp_unsigned("<", size, filled(words, 0x7C00)), size, filled(words, 0x7E00))
        return b.trunc(b.or_(size, b.shl(sign, filled(words, 15))), like(value, I16))

    def scalar(self, address: Any, kind: Any) -> Any:
        return self.b.load(self.b.inttoptr(address, kind.as_pointer()))

    def e4m3(self, codes: Any, lanes: int = LANES) -> list[Any]:
        """Vectors of the codes' values over FP8_GAIN, by way of float16, which has one more bit of exponent."""
        count = codes.type.count
        shorts = ir.VectorType(ir.IntType(16), count)
        bits = self.b.shl(self.b.sext(codes, shorts), shorts([7] * count))
        # That bit now repeats the sign. It is cleared, unless a carry reaches it from the code for NaN.
        bits = self.b.xor(bits, self.b.and_(self.b.add(bits, shorts([0x80] * count)), shorts([0x4000] * count)))
        return [self.widen(part, F16) for part in self.cut(bits, lanes)]

    def cut(self, vector: Any, lanes: int) -> list[Any]:
        return [self.shuffle(vector, vector, range(n, n + lanes)) for n in range(0, vector.type.count, lanes)]

    def join(self, vectors: list[Any]) -> Any:
        while len(vectors) > 1:
            order = range(2 * vectors[0].type.count)
            vectors = [self.shuffle(*pair, order) for pair in zip(vectors[::2], vectors[1::2], strict=True)]
        return vectors[0]

    def fma(self, total: Any, first: Any, second: Any) -> Any:
        return self.invoke(f"llvm.fmuladd.v{total.type.count}f32", total.type, first, second, total)

    def settled(self, vector: Any) -> Any:
        """The same integers, worked out here and now. LLVM would put a sum off, and run out of registers meanwhile."""
        if "avx2" not in FEATURES:
            return vector
        parts = self.cut(vector, vector.type.count if vector.type.element == I16 else LANES)
        signature = ir.FunctionType(parts[0].type, [parts[0].type])
        return self.join([self.b.asm(signature, "", "=v,0", [part], side_effect=True) for part in parts])

    def prefetch(self, address: Any) -> None:
        """Into L2, for reading."""
        line = self.b.inttoptr(address, ir.IntType(8).as_pointer())
        self.invoke("llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(2), I32(1))

    def sums(self, count: int) -> list[Any]:
        return [cgutils.alloca_once_value(self.b, FLOATS(None)) for _ in range(count)]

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


def wide(context: Any, builder: Any) -> Emitter:
    """For a function with vectors. Without this attribute, LLVM splits 512-bit vectors in two on Intel's cores."""
    set.add(builder.function.attributes, f'"min-legal-vector-width"="{32 * LANES}"')
    return Emitter(builder)


@intrinsic
def reinterpret(_: Any, value: Any, kind: Any) -> Any:
    """The same bits as another NumPy scalar type."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(kind.instance_type))

    return kind.instance_type(value, kind), emit


@intrinsic
def stored_float(_: Any, kind: Any, address: Any, index: Any) -> Any:
    """One element of a stored array, as float32."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        kind, address, index = args
        e, result = Emitter(builder), cgutils.alloca_once_value(builder, FLOAT(0))
        for case, _ in e.cases(kind, I64(1), (BF16, F16, F32, E8M0), 1):
            builder.store(e.widen(e.scalar(e.at(address, index, ELEMENT_BYTES[case]), _STORED[case][0]), case), result)
        return builder.load(result)

    return types.float32(types.int64, types.int64, types.int64), emit
