"""Dot products of bytes on each instruction set. A quad is int32 [16]: four bytes of weights for each of 16 rows."""

from collections.abc import Sequence
from typing import Any

from llvmlite import binding, ir

from gpud.device.cpu.simd import AVX512, FEATURES, I8, I16, I32, Emitter, filled

WORDS = ir.VectorType(I32, 16)
_BYTES = ir.VectorType(I8, 64)

if AVX512 and "avx512vnni" in FEATURES:
    INSTRUCTIONS, _LANES = "AVX-512 VNNI", 16
elif "avxvnni" in FEATURES:
    INSTRUCTIONS, _LANES = "AVX-VNNI", 8
elif "avx2" in FEATURES:
    INSTRUCTIONS, _LANES = "AVX2", 8
elif "dotprod" in FEATURES:
    INSTRUCTIONS, _LANES = "Arm dot product", 4
else:
    INSTRUCTIONS, _LANES = "portable", 4

_SHORTS = ir.VectorType(I16, 2 * _LANES)
LARGEST_UNSIGNED = 127 if INSTRUCTIONS in ("AVX2", "Arm dot product") else 255
"""Weights that could be larger must be given as signed bytes."""


class Dot:
    """A running sum for each of 16 rows, in as many registers as that takes."""

    def __init__(self, e: Emitter, start: Any, signed: bool, largest: int) -> None:
        """The weights are `signed` bytes or not, and no further from 0 than `largest`."""
        self._e, self._signed, self._totals = e, signed, e.cut(start, _LANES)
        # AVX2 adds products in 16 bits for as long as those cannot overflow.
        self._pairs, self._pending = [_SHORTS(None)] * len(self._totals), 0
        self._most_pending = 2**15 // (2 * 127 * largest)

    def add(self, quad: Any, four: Any) -> None:
        """The quad's rows times the four int8 in an int32."""
        e, parts, x = self._e, self._e.cut(quad, _LANES), self._e.splat(four, _LANES)
        if INSTRUCTIONS != "AVX2":
            add = {"Arm dot product": _arm, "portable": _portable}.get(INSTRUCTIONS, _vnni)
            self._totals = [add(e, total, w, x) for total, w in zip(self._totals, parts, strict=True)]
            return
        if self._pending == self._most_pending:
            self._widen()
        products = [_avx2(e, w, x, self._signed) for w in parts]
        self._pairs = [e.settled(e.b.add(*both)) for both in zip(self._pairs, products, strict=True)]
        self._pending += 1

    def total(self) -> Any:
        """int32 [16]"""
        if self._pending:
            self._widen()
        return self._e.join(self._totals)

    def _widen(self) -> None:
        for n, pairs in enumerate(self._pairs):
            sums = self._e.invoke("llvm.x86.avx2.pmadd.wd", self._totals[n].type, pairs, filled(_SHORTS, 1))
            self._totals[n], self._pairs[n] = self._e.settled(self._e.b.add(self._totals[n], sums)), _SHORTS(None)
        self._pending = 0


def pair_products(e: Emitter, first: Any, second: Any) -> Any:
    """Each int32 is two int16. Returns the sums of their two products. LLVM knows this pattern as one instruction."""
    b, count = e.b, 2 * first.type.count
    wide = [b.sext(b.bitcast(words, ir.VectorType(I16, count)), ir.VectorType(I32, count)) for words in (first, second)]
    products = b.mul(*wide)
    return b.add(*(e.shuffle(products, products, range(n, count, 2)) for n in range(2)))


def look_up(e: Emitter, table: Sequence[int], quad: Any) -> Any:
    """Replaces each byte, which is below 16, by its entry in the table."""
    width, b = 4 * _LANES, e.b
    kind = ir.VectorType(I8, width)
    entries, parts = kind([entry % 256 for entry in table] * (width // 16)), e.cut(b.bitcast(quad, _BYTES), width)
    if INSTRUCTIONS == "portable":
        for n, part in enumerate(parts):
            for lane in map(I32, range(width)):
                parts[n] = b.insert_element(parts[n], b.extract_element(entries, b.extract_element(part, lane)), lane)
    else:
        name = {64: "x86.avx512.pshuf.b.512", 32: "x86.avx2.pshuf.b", 16: "aarch64.neon.tbl1.v16i8"}[width]
        parts = [e.invoke(f"llvm.{name}", kind, entries, part) for part in parts]
    return b.bitcast(e.join(parts), WORDS)


def _as_bytes(e: Emitter, words: Any) -> Any:
    return e.b.bitcast(words, ir.VectorType(I8, 4 * words.type.count))


def _vnni(e: Emitter, total: Any, quad: Any, inputs: Any) -> Any:
    operands = [quad, inputs]
    if binding.llvm_version_info[0] >= 22:
        operands = [_as_bytes(e, operand) for operand in operands]
    return e.invoke(f"llvm.x86.avx512.vpdpbusd.{32 * _LANES}", total.type, total, *operands)


def _avx2(e: Emitter, quad: Any, inputs: Any, signed: bool) -> Any:
    """The sums of neighbouring products."""
    w, x = _as_bytes(e, quad), _as_bytes(e, inputs)
    if signed:  # the instruction wants unsigned weights, so their signs move to the inputs
        w, x = (e.invoke("llvm.x86.avx2.psign.b", w.type, operand, w) for operand in (w, x))
    return e.invoke("llvm.x86.avx2.pmadd.ub.sw", _SHORTS, w, x)


def _arm(e: Emitter, total: Any, quad: Any, inputs: Any) -> Any:
    operands = _as_bytes(e, quad), _as_bytes(e, inputs)
    return e.invoke("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, *operands)


def _portable(e: Emitter, total: Any, quad: Any, inputs: Any) -> Any:
    """Even bytes, then odd ones, as 16-bit numbers."""
    b, eight = e.b, filled(_SHORTS, 8)
    w, x = b.bitcast(quad, _SHORTS), b.bitcast(inputs, _SHORTS)
    for weights, values in ((b.shl(w, eight), b.shl(x, eight)), (w, x)):
        halves = b.lshr(weights, eight), b.ashr(values, eight)
        total = b.add(total, pair_products(e, *(b.bitcast(half, total.type) for half in halves)))
    return total
