"""The innermost loops of attention. Scores are float32, and a page of the cache holds SPAN tokens."""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpud.device.cpu.simd import AVX512, ELEMENT_BYTES, F16, F32, FLOAT, FLOATS, I32, I64, LANES, Emitter, filled, wide

SPAN = 32
SPAN_ROWS = 8 if AVX512 else 2
_WORDS = ir.VectorType(I32, LANES)
_HALF_MAX = 65504.0
_SMALLEST_POWER = -86.0
"""Keeps the products of weights and values clear of subnormal numbers, which are slow."""


def _add_products(
    e: Emitter, sums: list[list[Any]], a: Any, a_stride: Any, b: Any, b_stride: Any, kind: int, depth: Any, ahead: Any
) -> None:
    """sums [rows, SPAN] += float32 a [rows, depth] @ stored b [depth, SPAN]. Prefetches what lies like b at `ahead`."""
    size = ELEMENT_BYTES[kind]
    with e.loop(depth) as k:
        e.prefetch(e.at(ahead, k, b_stride))
        line = [e.widen(e.load(e.at(e.at(b, k, b_stride), n, size), kind), kind) for n in range(0, SPAN, LANES)]
        for r, totals in enumerate(sums):
            factor = e.splat(e.scalar(e.at(e.at(a, r, a_stride), k, 4), FLOAT))
            for total, vector in zip(totals, line, strict=True):
                e.accumulate(total, e.fma, factor, vector)


def _places(e: Emitter, sums: list[list[Any]], out: Any, stride: Any) -> list[tuple[Any, Any]]:
    return [
        (total, e.at(e.at(out, r, stride), v, 4 * LANES)) for r, own in enumerate(sums) for v, total in enumerate(own)
    ]


@intrinsic
def score_tile(
    _: Any, kind: Any, rows: Any, queries: Any, depth: Any, keys: Any, out: Any, stride: Any, ahead: Any
) -> Any:
    """out [rows, SPAN] = queries [rows, depth] @ one page's keys [depth, SPAN]"""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        kind, rows, queries, depth, keys, out, stride, ahead = args
        e = wide(context, builder)
        for stored, height in e.cases(kind, rows, (F16, F32), SPAN_ROWS):
            sums, key_stride = [e.sums(SPAN // LANES) for _ in range(height)], I64(SPAN * ELEMENT_BYTES[stored])
            _add_products(e, sums, queries, builder.mul(depth, I64(4)), keys, key_stride, stored, depth, ahead)
            for total, place in _places(e, sums, out, stride):
                e.store(builder.load(total), place)
        return context.get_dummy_value()

    return types.void(*[types.int64] * 8), emit


@intrinsic
def value_tile(
    _: Any,
    kind: Any,
    rows: Any,
    weights: Any,
    weight_stride: Any,
    pages: Any,
    offset: Any,
    value_stride: Any,
    tokens: Any,
    kept: Any,
    out: Any,
    stride: Any,
) -> Any:
    """out [rows, SPAN] = out * kept [rows] + weights [rows, tokens] @ values [tokens, SPAN]

    `pages` points to the address of each page, and of two more to prefetch. Their values start at `offset`.
    """

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        kind, rows, weights, weight_stride, pages, offset, value_stride, tokens, kept, out, stride = args
        e = wide(context, builder)
        for stored, height in e.cases(kind, rows, (F16, F32), SPAN_ROWS):
            sums = [e.sums(SPAN // LANES) for _ in range(height)]
            for n, (total, place) in enumerate(_places(e, sums, out, stride)):
                share = e.splat(e.scalar(e.at(kept, n // (SPAN // LANES), 4), FLOAT))
                builder.store(builder.fmul(e.load(place, F32), share), total)
            with e.loop(builder.udiv(e.at(tokens, SPAN - 1), I64(SPAN))) as page:
                values, ahead = (e.at(e.scalar(e.at(e.at(pages, page, 8), n, 8), I64), offset) for n in (0, 2))
                count = e.invoke("llvm.smin.i64", I64, e.at(tokens, page, -SPAN), I64(SPAN))
                _add_products(
                    e, sums, e.at(weights, page, 4 * SPAN), weight_stride, values, value_stride, stored, count, ahead
                )
            for total, place in _places(e, sums, out, stride):
                e.store(builder.load(total), place)
        return context.get_dummy_value()

    return types.void(*[types.int64] * 11), emit


def _power_of_two(e: Emitter, power: Any) -> Any:
    """For powers up to 0, within 3e-6. A NaN stays one."""
    b, floor = e.b, filled(FLOATS, _SMALLEST_POWER)
    power = b.select(b.fcmp_ordered("<", power, floor), floor, power)
    whole = e.invoke(f"llvm.rint.v{LANES}f32", FLOATS, power)
    fraction, series = b.fsub(power, whole), filled(FLOATS, math.log(2) ** 5 / math.factorial(5))
    for n in reversed(range(5)):
        series = e.fma(filled(FLOATS, math.log(2) ** n / math.factorial(n)), series, fraction)
    exponent = b.shl(b.add(b.fptosi(whole, _WORDS), filled(_WORDS, 127)), filled(_WORDS, 23))
    return b.fmul(series, b.bitcast(exponent, FLOATS))


@intrinsic
def weigh_scores(_: Any, scores: Any, count: Any, start: Any, stop: Any, highest: Any) -> Any:
    """Replaces `count` scores, in whole pages, by 2 ** (score - peak), and by 0 outside [start, stop).

    The peak is the largest of those scores and `highest`. Returns it, the weights' sum and 2 ** (highest - peak).
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        scores, count, start, stop, highest = args
        e, b = wide(context, builder), builder
        vectors, lanes = b.udiv(count, I64(LANES)), _WORDS(list(range(LANES)))
        seen = e.splat(b.trunc(e.invoke("llvm.smax.i64", I64, b.sub(stop, start), I64(0)), I32))

        def is_seen(vector: Any) -> Any:
            return b.icmp_unsigned(
                "<", b.add(lanes, e.splat(b.trunc(b.sub(b.mul(vector, I64(LANES)), start), I32))), seen
            )

        def larger(first: Any, second: Any) -> Any:
            return b.select(b.fcmp_ordered(">", second, first), second, first)

        peaks, (totals,) = cgutils.alloca_once_value(b, e.splat(highest)), e.sums(1)
        with e.loop(vectors) as n:
            e.accumulate(peaks, larger, b.select(is_seen(n), e.load(e.at(scores, n, 4 * LANES), F32), e.splat(highest)))
        peak = b.load(peaks)
        for step in (LANES >> n for n in range(1, LANES.bit_length())):
            peak = larger(peak, e.shuffle(peak, peak, [lane ^ step for lane in range(LANES)]))
        with e.loop(vectors) as n:
            place = e.at(scores, n, 4 * LANES)
            weights = b.select(is_seen(n), _power_of_two(e, b.fsub(e.load(place, F32), peak)), FLOATS(None))
            e.store(weights, place)
            e.accumulate(totals, b.fadd, weights)
        results = (peak, e.reduce([b.load(totals)]), _power_of_two(e, b.fsub(e.splat(highest), peak)))
        return context.make_tuple(b, signature.return_type, [b.extract_element(vector, I32(0)) for vector in results])

    return types.UniTuple(types.float32, 3)(*[types.int64] * 4, types.float32), emit


@intrinsic
def rotate_halves(_: Any, head: Any, rotation: Any, half: Any) -> Any:
    """Turns the pairs (head[i], head[half + i]) by float32 `rotation`: `half` cosines, and then as many sines."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        (head, rotation, half), e, b = args, wide(context, builder), builder
        with e.loop(b.udiv(e.at(half, LANES - 1), I64(LANES))) as n:
            left = e.at(half, n, -LANES)
            places = [e.at(e.at(start, n, 4 * LANES), half, 4 * k) for start in (head, rotation) for k in range(2)]
            low, high, cos, sin = (e.load(place, F32, count=left) for place in places)
            e.store_first(b.fsub(b.fmul(low, cos), b.fmul(high, sin)), left, places[0])
            e.store_first(b.fadd(b.fmul(high, cos), b.fmul(low, sin)), left, places[1])
        return context.get_dummy_value()

    return types.void(*[types.int64] * 3), emit


@intrinsic
def store_span(_: Any, kind: Any, source: Any, count: Any, target: Any, scattered: Any) -> Any:
    """SPAN floats into the cache, with zeros after the first `count`: side by side, or SPAN elements apart."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        (kind, source, count, target, scattered), e, b = args, wide(context, builder), builder
        for stored, form in e.cases(kind, e.at(scattered, 1), (F16, F32), 2):
            for first in range(0, SPAN, LANES):
                values = e.load(e.at(source, first, 4), F32, count=e.at(count, -first))
                if stored == F16:
                    for beyond, limit in ((">", filled(FLOATS, _HALF_MAX)), ("<", filled(FLOATS, -_HALF_MAX))):
                        values = b.select(b.fcmp_ordered(beyond, values, limit), limit, values)
                    values = e.to_half(values)
                if form == 1:
                    e.store(values, e.at(target, first, ELEMENT_BYTES[stored]))
                else:
                    for lane in range(LANES):
                        place = e.at(target, first + lane, SPAN * ELEMENT_BYTES[stored])
                        e.store(b.extract_element(values, I32(lane)), place)
        return context.get_dummy_value()

    return types.void(*[types.int64] * 5), emit
