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

LARGEST_UNSIGNED = 127 if INSTRUCTIONS in ("AVX2", "Arm dot product") else 255
"""Weights that could be larger must be given as signed bytes."""
FUSED = INSTRUCTIONS != "AVX2"
"""Whether a product goes straight into 32-bit sums."""


def add_dots(e: Emitter, total: Any, quads: Sequence[Any], inputs: Sequence[Any], signed: bool) -> Any:
    """total + each quad's rows times the four int8 in the int32 of `inputs` that goes with it.

    There may be no more quads than `quads_at_once` allows.
    """
    totals, pieces = e.cut(total, _LANES), [e.cut(quad, _LANES) for quad in quads]
    spread = [e.splat(four, _LANES) for four in inputs]
    add = {"AVX2": _avx2, "Arm dot product": _arm, "portable": _portable}.get(INSTRUCTIONS, _vnni)
    return e.join([add(e, part, [piece[n] for piece in pieces], spread, signed) for n, part in enumerate(totals)])


def quads_at_once(largest: int) -> int:
    """For weights up to this size. AVX2 adds as many as cannot overflow in 16 bits before it widens their sum."""
    return 1 if FUSED else 1 << (2**15 // (2 * 127 * largest)).bit_length() - 1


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


def _vnni(e: Emitter, total: Any, quads: Sequence[Any], inputs: Sequence[Any], signed: bool) -> Any:
    operands = [quads[0], inputs[0]]
    if binding.llvm_version_info[0] >= 22:
        operands = [_as_bytes(e, operand) for operand in operands]
    return e.invoke(f"llvm.x86.avx512.vpdpbusd.{32 * _LANES}", total.type, total, *operands)


def _avx2(e: Emitter, total: Any, quads: Sequence[Any], inputs: Sequence[Any], signed: bool) -> Any:
    shorts = ir.VectorType(I16, 2 * _LANES)
    pairs = shorts(None)
    for quad, four in zip(quads, inputs, strict=True):
        w, x = _as_bytes(e, quad), _as_bytes(e, four)
        if signed:  # the instruction wants unsigned weights, so their signs move to the inputs
            w, x = (e.invoke("llvm.x86.avx2.psign.b", w.type, operand, w) for operand in (w, x))
        pairs = e.b.add(pairs, e.invoke("llvm.x86.avx2.pmadd.ub.sw", shorts, w, x))
    return e.b.add(total, e.invoke("llvm.x86.avx2.pmadd.wd", total.type, pairs, filled(shorts, 1)))


def _arm(e: Emitter, total: Any, quads: Sequence[Any], inputs: Sequence[Any], signed: bool) -> Any:
    operands = _as_bytes(e, quads[0]), _as_bytes(e, inputs[0])
    return e.invoke("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, *operands)


def _portable(e: Emitter, total: Any, quads: Sequence[Any], inputs: Sequence[Any], signed: bool) -> Any:
    """Even bytes, then odd ones, as 16-bit numbers whose products are added in pairs. LLVM knows that pattern."""
    b, shorts, wide = e.b, ir.VectorType(I16, 2 * _LANES), ir.VectorType(I32, 2 * _LANES)
    w, x, eight = b.bitcast(quads[0], shorts), b.bitcast(inputs[0], shorts), filled(shorts, 8)
    for weights, values in ((b.shl(w, eight), b.shl(x, eight)), (w, x)):
        products = b.mul(b.sext(b.lshr(weights, eight), wide), b.sext(b.ashr(values, eight), wide))
        even, odd = (e.shuffle(products, products, range(n, 2 * _LANES, 2)) for n in range(2))
        total = b.add(total, b.add(even, odd))
    return total
