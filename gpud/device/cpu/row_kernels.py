"""The kernels that make and store the rows of sparse attention. An array that is absent has the address 0."""

from typing import NamedTuple

import numpy as np

from gpud.device.cpu.attention_tiles import SPAN, store_span
from gpud.device.cpu.native import floats, ints, kernel, read, routine
from gpud.device.cpu.rowwise import exp, piece_tokens
from gpud.device.cpu.simd import F16
from gpud.device.interface import PAGE_TOKENS

f32 = np.float32


class BatchArrays(NamedTuple):
    """A `Batch`. These are the first fields of each call here, so that its address is theirs too."""

    tokens: int
    sequences: int
    sequence_count: int
    pages: int
    states: int


class Place(NamedTuple):
    """Where a token is."""

    position: int
    start: int
    """The position of its sequence's first token in this step."""
    first_row: int
    """That token's row."""
    pages: int
    """The address of the sequence's list of pages."""
    slot: int
    """Of the sequence's state before the step."""


@kernel
def place_of(arguments: int, row: int) -> Place:
    batch = read(arguments, BatchArrays, 0)
    sequences, s = ints(batch.sequences, (batch.sequence_count, 4)), batch.sequence_count - 1
    while sequences[s, 0] > row:
        s -= 1
    first_row, start = int(np.int64(sequences[s, 0])), int(np.int64(sequences[s, 2] - sequences[s, 1]))
    slot = int(np.int64(ints(batch.states, (batch.sequence_count, 4))[s, 0]))
    return Place(start + row - first_row, start, first_row, batch.pages + 4 * sequences[s, 3], slot)


@kernel
def row_number(pages: int, block: int, span: int) -> int:
    """In `Rows` with all pages one after another, of a block of the sequence that has this list of pages."""
    index, offset = divmod((block + 1) * span - 1, PAGE_TOKENS)
    return int(np.int64(ints(pages, index + 1)[index]) * -(-PAGE_TOKENS // span) + offset // span)


@kernel
def recent_row(place: Place, position: int, x: int, width: int, history: int, length: int, columns: int) -> int:
    """The address of a token's floats: in x if it is of this step, and else in the history."""
    if position >= place.start:
        return x + 4 * width * (place.first_row + position - place.start)
    return history + 4 * columns * (place.slot * length + position % length)


@kernel
def put_row(kind: int, source: int, depth: int, target: int) -> None:
    """Floats into a row of a cache, which is padded with zeros."""
    for first in range(0, depth, SPAN):
        store_span(kind, source + 4 * first, depth - first, target + (2 if kind == F16 else 4) * first, 0)


class PrepareCall(NamedTuple):
    tokens: int
    sequences: int
    sequence_count: int
    pages: int
    states: int
    x: int
    """At the first head."""
    width: int
    heads: int
    depth: int
    step: int
    normalised: int
    eps: float
    gain: int
    bias: int
    gain_size: int
    frequencies: int
    pairs: int
    rotation_gain: float
    rotation_first: int
    interleaved: int
    back: int
    out: int


@kernel
def _normalise(own: PrepareCall, head: np.ndarray, number: int) -> None:
    mean, squares, offset = f32(0), f32(0), 4 * (number * own.depth % own.gain_size)
    if own.bias:
        for i in range(own.depth):
            mean += head[i]
        mean /= f32(own.depth)
    for i in range(own.depth):
        squares += (head[i] - mean) * (head[i] - mean)
    scale = f32(1 / np.sqrt(squares / own.depth + own.eps))
    gain, bias = floats(own.gain + offset, own.depth), floats(own.bias + offset, own.depth)
    for i in range(own.depth):
        head[i] = (head[i] - mean) * scale * (gain[i] if own.gain else f32(1)) + (bias[i] if own.bias else f32(0))


@routine
def prepare(arguments: int, piece: int) -> None:
    own = read(arguments, PrepareCall, 0)
    cos, sin = np.empty(own.pairs, np.float32), np.empty(own.pairs, np.float32)
    stride, partner = (2, 1) if own.interleaved else (1, own.pairs)
    for t in piece_tokens(piece, own.tokens):
        position = place_of(arguments, t).position - own.back if own.pairs else 0
        for i in range(own.pairs):
            angle = f32(position) * floats(own.frequencies, own.pairs)[i]  # in float32, as the models were trained
            cos[i], sin[i] = np.cos(angle) * own.rotation_gain, np.sin(angle) * own.rotation_gain
        for h in range(own.heads):
            source = floats(own.x + 4 * (t * own.width + h * own.step), own.depth)
            head = floats(own.out + 4 * (t * own.heads + h) * own.depth, own.depth)
            for i in range(own.depth):
                head[i] = source[i]
            if own.normalised:
                _normalise(own, head, h)
            for i in range(own.pairs):
                at = own.rotation_first + stride * i
                low, high = head[at], head[at + partner]
                head[at], head[at + partner] = low * cos[i] - high * sin[i], high * cos[i] + low * sin[i]


class PoolCall(NamedTuple):
    tokens: int
    sequences: int
    sequence_count: int
    pages: int
    states: int
    x: int
    """At the history's first column."""
    width: int
    history: int
    length: int
    columns: int
    span: int
    depth: int
    gate_bias: int
    overlap: int
    out: int


@routine
def pool(arguments: int, piece: int) -> None:
    own = read(arguments, PoolCall, 0)
    depth, value_columns = own.depth, (1 + own.overlap) * own.depth
    peaks, totals, gates = np.empty(depth, np.float32), np.empty(depth, np.float32), np.zeros(depth, np.float32)
    for t in piece_tokens(piece, own.tokens):
        place, out = place_of(arguments, t), floats(own.out + 4 * t * depth, depth)
        end = place.position + 1
        for i in range(depth):
            out[i], totals[i], peaks[i] = 0, 0, -1e30
        if end % own.span:
            continue
        for position in range(max(end - (1 + own.overlap) * own.span, 0), end):
            first = depth if own.overlap and position >= end - own.span else 0
            row = recent_row(place, position, own.x, own.width, own.history, own.length, own.columns) + 4 * first
            values = floats(row, depth)
            if own.gate_bias:
                stored = floats(row + 4 * value_columns, depth)
                bias = floats(own.gate_bias + 4 * (position % own.span * value_columns + first), depth)
                for i in range(depth):
                    gates[i] = stored[i] + bias[i]
            for i in range(depth):
                peak = max(peaks[i], gates[i])
                kept, weight = exp(peaks[i] - peak), exp(gates[i] - peak)
                out[i], totals[i], peaks[i] = out[i] * kept + weight * values[i], totals[i] * kept + weight, peak
        for i in range(depth):
            out[i] /= totals[i]


class RememberCall(NamedTuple):
    tokens: int
    sequences: int
    sequence_count: int
    pages: int
    states: int
    x: int
    """At the history's first column."""
    width: int
    history: int
    length: int
    columns: int


@kernel
def _write_history(own: RememberCall, place: Place, slot: int, end: int) -> None:
    """As it is before the token at position `end`."""
    oldest = place.start if slot == place.slot else 0
    for position in range(max(end - own.length, oldest), end):
        source = floats(
            recent_row(place, position, own.x, own.width, own.history, own.length, own.columns), own.columns
        )
        target = floats(own.history + 4 * own.columns * (slot * own.length + position % own.length), own.columns)
        for i in range(own.columns):
            target[i] = source[i]


@routine
def remember(arguments: int, sequence: int) -> None:
    own = read(arguments, RememberCall, 0)
    run, slots = ints(own.sequences + 16 * sequence, 4), ints(own.states + 16 * sequence, 4)
    place, target, saved = place_of(arguments, np.int64(run[0])), np.int64(slots[1]), np.int64(slots[2])
    if saved >= 0:
        _write_history(own, place, saved, place.start + slots[3])
    _write_history(own, place, target, place.start + run[1])


class StoreCall(NamedTuple):
    tokens: int
    sequences: int
    sequence_count: int
    pages: int
    states: int
    x: int
    """At the first column that is stored."""
    width: int
    depth: int
    span: int
    rows: int
    row_bytes: int
    kind: int


@routine
def store(arguments: int, piece: int) -> None:
    own = read(arguments, StoreCall, 0)
    for t in piece_tokens(piece, own.tokens):
        place = place_of(arguments, t)
        if (place.position + 1) % own.span == 0:
            row = row_number(place.pages, place.position // own.span, own.span)
            put_row(own.kind, own.x + 4 * t * own.width, own.depth, own.rows + row * own.row_bytes)
