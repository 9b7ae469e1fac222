"""The kernels of `Recurrence`. A head's matrix is kept as strips [value size / STRIP, key size, STRIP]."""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from gpud.device.batch import NO_SLOT
from gpud.device.cpu.native import floats, ints, kernel, read, routine
from gpud.device.cpu.rowwise import exp, piece_tokens
from gpud.device.cpu.simd import F32, FLOAT, FLOATS, I64, LANES, wide

f32 = np.float32
STRIP = 2 * LANES
"""Columns of a matrix are independent, and a strip of so many stays in the first cache while all tokens pass."""
_AHEAD = 2
"""So many tokens ahead, queries and keys are prefetched."""


class PickCall(NamedTuple):
    x: int
    width: int
    tokens: int
    starts: int
    block: int
    channels: int
    out: int


@kernel
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(len(target)):
        target[i] = source[i]


@kernel
def _clear(target: np.ndarray) -> None:
    for i in range(len(target)):
        target[i] = 0


@routine
def pick(arguments: int, piece: int) -> None:
    own = read(arguments, PickCall, 0)
    for t in piece_tokens(piece, own.tokens):
        for n, start in enumerate(ints(own.starts, own.channels // own.block)):
            source = floats(own.x + 4 * (t * own.width + start), own.block)
            _copy(source, floats(own.out + 4 * (t * own.channels + n * own.block), own.block))


class ConvolveCall(NamedTuple):
    x: int
    width: int
    tokens: int
    starts: int
    block: int
    channels: int
    taps: int
    tap_count: int
    dilation: int
    bias: int
    """0 for none."""
    history: int
    sequences: int
    sequence_count: int
    states: int
    out: int


@kernel
def _input(own: ConvolveCall, sequence: int, block: int, token: int) -> int:
    """The address of a block of inputs, for a token that may be before the sequence's run. 0 stands for zeros."""
    first, source = ints(own.sequences + 16 * sequence, 4)[0], ints(own.states + 16 * sequence, 4)[0]
    if token >= 0:
        return int(own.x + 4 * ((first + token) * own.width + ints(own.starts + 4 * block, 1)[0]))
    return 0 if source == NO_SLOT else int(_history(own, source + 1, block, token))


@kernel
def _history(own: ConvolveCall, slot: int, block: int, row: int) -> int:
    return own.history + 4 * ((slot * (own.tap_count - 1) * own.dilation + row) * own.channels + block * own.block)


@routine
def convolve(arguments: int, piece: int) -> None:
    """One block of channels, for some tokens."""
    own = read(arguments, ConvolveCall, 0)
    blocks, sequences = own.channels // own.block, ints(own.sequences, (own.sequence_count, 4))
    block, sequence = piece % blocks, np.int64(0)
    for t in piece_tokens(piece // blocks, own.tokens):
        while t >= sequences[sequence, 0] + sequences[sequence, 1]:
            sequence += 1
        out = floats(own.out + 4 * (t * own.channels + block * own.block), own.block)
        if own.bias:
            _copy(floats(own.bias + 4 * block * own.block, own.block), out)
        else:
            _clear(out)
        for tap in range(own.tap_count):
            address = _input(
                own, sequence, block, t - sequences[sequence, 0] - (own.tap_count - 1 - tap) * own.dilation
            )
            x, weights = (
                floats(address, own.block),
                floats(own.taps + 4 * (tap * own.channels + block * own.block), own.block),
            )
            for i in range(own.block if address else 0):
                out[i] += weights[i] * x[i]
        for i in range(own.block):
            out[i] = out[i] / (f32(1) + exp(-out[i]))


@routine
def remember(arguments: int, piece: int) -> None:
    """Keeps one block of a sequence's last inputs. The saved ones go first, since the target may be the source."""
    own = read(arguments, ConvolveCall, 0)
    blocks, reach = own.channels // own.block, (own.tap_count - 1) * own.dilation
    sequence, block = piece // blocks, piece % blocks
    state, count = ints(own.states + 16 * sequence, 4), ints(own.sequences + 16 * sequence, 4)[1]
    for slot, end in ((state[2], state[3]), (state[1], count)):
        for row in range(0 if slot == NO_SLOT else reach):
            address, target = _input(own, sequence, block, end - reach + row), _history(own, slot, block, row)
            if address:
                _copy(floats(address, own.block), floats(target, own.block))
            else:
                _clear(floats(target, own.block))


class ScanCall(NamedTuple):
    convolved: int
    channels: int
    projected: int
    width: int
    tokens: int
    columns: int
    rates: int
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    delta_rule: int
    matrices: int
    head_floats: int
    factors: int
    """float32 [heads, tokens, 2]: what multiplies the matrix, and what multiplies the update."""
    sequences: int
    states: int
    out: int


@routine
def prepare_scan(arguments: int, piece: int) -> None:
    """Works out the factors, and gives queries and keys their lengths."""
    own = read(arguments, ScanCall, 0)
    columns, rates = ints(own.columns, (own.heads, 5)), floats(own.rates, (own.heads, 3))
    factors = floats(own.factors, (own.heads, own.tokens, 2))
    for t in piece_tokens(piece, own.tokens):
        projected = floats(own.projected + 4 * t * own.width, own.width)
        for head in range(own.heads):
            raw, strength = projected[columns[head, 3]] + rates[head, 1], projected[columns[head, 4]]
            step = raw if raw > f32(20) else np.log1p(np.exp(raw))
            factors[head, t, 0] = np.exp(rates[head, 0] * step)
            factors[head, t, 1] = f32(1) / (f32(1) + np.exp(-strength)) if own.delta_rule else step
        for n in range(2 * own.key_heads if own.delta_rule else 0):
            vector, squares = floats(own.convolved + 4 * (t * own.channels + n * own.key_size), own.key_size), f32(0)
            for i in range(own.key_size):
                squares += vector[i] * vector[i]
            scale = f32(1 / np.sqrt((squares + 1e-6) * (own.key_size if n < own.key_heads else 1)))
            for i in range(own.key_size):
                vector[i] *= scale


@intrinsic
def _scan_strip(_: Any, strip: Any, sizes: Any, inputs: Any, factors: Any, out: Any, erase: Any, skip: Any) -> Any:
    """Takes some tokens through a strip, with one pass over it for each: that also multiplies it by the next key.

    `strip` is (source, target), `sizes` (tokens, key size, columns), `inputs` (query, key, value, stride) and `out`
    (address, stride). `erase` is 1 by the delta rule, and otherwise 0.
    """

    def emit(context: Any, b: Any, _: Any, args: Any) -> Any:
        def fields(value: Any) -> list[Any]:
            return [b.extract_value(value, n) for n in range(value.type.count)]

        def each(address: Any, index: Any) -> Any:
            return e.splat(e.scalar(e.at(address, index, 4), FLOAT))

        def place(start: Any, row: Any, v: int) -> Any:
            return e.at(e.at(start, row, 4 * STRIP), v, 4 * LANES)

        e, vectors = wide(context, b), range(STRIP // LANES)
        (source, target), (tokens, depth, columns), (queries, keys, values, stride) = map(fields, args[:3])
        factors, (out, out_stride), keep, skip = args[3], fields(args[4]), e.splat(b.fneg(args[5])), e.splat(args[6])
        counts = [b.sub(columns, I64(v * LANES)) for v in vectors]
        recalled, results = e.sums(len(vectors)), e.sums(len(vectors))
        for total in recalled:
            b.store(FLOATS(None), total)
        with e.loop(depth) as row:
            for v in vectors:
                line = e.load(place(source, row, v), F32)
                e.store(line, place(target, row, v))
                e.accumulate(recalled[v], e.fma, each(keys, row), line)
        with e.loop(tokens) as t:
            query, key, value = (e.at(start, t, stride) for start in (queries, keys, values))
            next_key = b.select(b.icmp_signed("<", b.add(t, I64(1)), tokens), b.add(key, stride), key)
            with e.loop(b.lshr(b.add(depth, I64(15)), I64(4))) as n:
                for start in (query, next_key):
                    e.prefetch(e.at(e.at(start, _AHEAD, stride), n, 64))
            decay, strength, updates = each(e.at(factors, t, 8), 0), each(e.at(factors, t, 8), 1), []
            for v in vectors:
                e.prefetch(e.at(e.at(value, _AHEAD, stride), v, 4 * LANES))
                given = e.load(e.at(value, v, 4 * LANES), F32, count=counts[v])
                updates.append(b.fmul(strength, e.fma(given, b.fmul(keep, decay), b.load(recalled[v]))))
                b.store(b.fmul(skip, given), results[v])
                b.store(FLOATS(None), recalled[v])
            with e.loop(depth) as row:
                this, asked, following = each(key, row), each(query, row), each(next_key, row)
                for v in vectors:
                    line = e.fma(b.fmul(decay, e.load(place(target, row, v), F32)), this, updates[v])
                    e.store(line, place(target, row, v))
                    e.accumulate(results[v], e.fma, asked, line)
                    e.accumulate(recalled[v], e.fma, following, line)
            for v in vectors:
                e.store_first(b.load(results[v]), counts[v], e.at(e.at(out, t, out_stride), v, 4 * LANES))
        return context.get_dummy_value()

    pair, three, four = (types.UniTuple(types.int64, count) for count in (2, 3, 4))
    return types.void(pair, three, four, types.int64, pair, types.float32, types.float32), emit


@routine
def scan(arguments: int, piece: int) -> None:
    """One strip of one sequence's head: up to where its state is saved, and then to the end."""
    own = read(arguments, ScanCall, 0)
    strips = -(-own.value_size // STRIP)
    sequence, head, column = piece // strips // own.heads, piece // strips % own.heads, piece % strips * STRIP
    run, state = ints(own.sequences + 16 * sequence, 4), ints(own.states + 16 * sequence, 4)
    columns, skip = ints(own.columns + 20 * head, 5), floats(own.rates + 12 * head, 3)[2]
    strip, slot_bytes = (
        own.matrices + 4 * (head * own.head_floats + column * own.key_size),
        4 * own.heads * own.head_floats,
    )
    source, target, size = strip + state[0] * slot_bytes, strip + state[1] * slot_bytes, own.key_size * STRIP
    if state[0] == NO_SLOT:
        source = target
        _clear(floats(target, size))
    done, out_stride = np.int64(0), 4 * own.heads * own.value_size
    while done < run[1]:
        saving = state[2] != NO_SLOT and done == 0
        end, t = state[3] if saving else run[1], run[0] + done
        row = own.convolved + 4 * t * own.channels
        _scan_strip(
            (source, target),
            (end - done, own.key_size, own.value_size - column),
            (row + 4 * columns[0], row + 4 * columns[1], row + 4 * (columns[2] + column), 4 * own.channels),
            own.factors + 8 * (head * own.tokens + t),
            (own.out + t * out_stride + 4 * (head * own.value_size + column), out_stride),
            f32(own.delta_rule),
            skip,
        )
        if saving:
            _copy(floats(target, size), floats(strip + state[2] * slot_bytes, size))
        source, done = target, np.int64(end)


class GateCall(NamedTuple):
    x: int
    projected: int
    width: int
    tokens: int
    starts: int
    block: int
    channels: int
    group: int
    sigmoid: int
    gain: int
    """0 for no norm."""
    norm_first: int
    eps: float
    out: int


@routine
def gate(arguments: int, piece: int) -> None:
    own = read(arguments, GateCall, 0)
    for t in piece_tokens(piece, own.tokens):
        row = 4 * t * own.channels
        for n, start in enumerate(ints(own.starts, own.channels // own.block)):
            at, gates = row + 4 * n * own.block, floats(own.projected + 4 * (t * own.width + start), own.block)
            x, out = floats(own.x + at, own.block), floats(own.out + at, own.block)
            for i in range(own.block):
                out[i] = x[i] * (f32(1) if own.sigmoid else gates[i]) / (f32(1) + exp(-gates[i]))
        for at in range(0, 4 * own.channels if own.gain else 0, 4 * own.group):
            measured, squares = floats((own.x if own.norm_first else own.out) + row + at, own.group), f32(0)
            for i in range(own.group):
                squares += measured[i] * measured[i]
            scale = f32(1 / np.sqrt(squares / own.group + own.eps))
            out, gain = floats(own.out + row + at, own.group), floats(own.gain + at, own.group)
            for i in range(own.group):
                out[i] *= scale * gain[i]
