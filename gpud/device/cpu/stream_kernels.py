"""The kernels of `Streams`. Each piece is a few tokens, and an array that is absent has the address 0."""

from typing import NamedTuple

import numpy as np

from gpud.device.cpu.native import floats, kernel, read, routine
from gpud.device.cpu.rowwise import exp, piece_tokens

f32 = np.float32


@kernel
def _row(array: int, t: int, width: int) -> np.ndarray:
    row: np.ndarray = floats(array + 4 * t * width, width)
    return row


@kernel
def _sigmoid(x: np.float32) -> np.float32:
    return f32(f32(1) / (f32(1) + exp(-x)))


@kernel
def _add_times(target: np.ndarray, weight: np.float32, source: np.ndarray) -> None:
    for i in range(len(target)):
        target[i] += weight * source[i]


class WriteCall(NamedTuple):
    tokens: int
    streams: int
    stream_count: int
    hidden: int
    delta: int
    weights: int
    weight_count: int


@routine
def write(arguments: int, piece: int) -> None:
    own = read(arguments, WriteCall, 0)
    count, hidden, carried = own.stream_count, own.hidden, own.weight_count > own.stream_count
    before = np.empty((count if carried else 0, hidden), np.float32)
    for t in piece_tokens(piece, own.tokens):
        weights = _row(own.weights, t, own.weight_count)
        for c in range(len(before)):
            stream = _row(own.streams, t * count + c, hidden)
            for i in range(hidden):
                before[c, i], stream[i] = stream[i], 0
        for c in range(count):
            stream = _row(own.streams, t * count + c, hidden)
            for other in range(len(before)):
                _add_times(stream, weights[count + other * count + c], before[other])
            _add_times(stream, weights[c] if own.weights else f32(1), _row(own.delta, t, hidden))


class SiluCall(NamedTuple):
    tokens: int
    x: int
    x_width: int
    width: int
    out: int


@routine
def silu(arguments: int, piece: int) -> None:
    own = read(arguments, SiluCall, 0)
    for t in piece_tokens(piece, own.tokens):
        x, out = _row(own.x, t, own.x_width), _row(own.out, t, own.width)
        for i in range(own.width):
            out[i] = x[i] / (f32(1) + exp(-x[i]))


class ReadGatedCall(NamedTuple):
    tokens: int
    streams: int
    stream_count: int
    hidden: int
    gates: int
    logits: int
    logit_count: int
    out: int
    weights: int


@routine
def read_gated(arguments: int, piece: int) -> None:
    own = read(arguments, ReadGatedCall, 0)
    count, hidden = own.stream_count, own.hidden
    for t in piece_tokens(piece, own.tokens):
        out, logits = _row(own.out, t, hidden), _row(own.logits, t, own.logit_count)
        out[:] = 0
        for c in range(count):
            stream, gates = _row(own.streams, t * count + c, hidden), _row(own.gates, t * count + c, hidden)
            for i in range(hidden):
                out[i] += stream[i] / (f32(1) + exp(-gates[i]))
            _row(own.weights, t, count)[c] = 2 * _sigmoid(logits[own.logit_count - count + c])


class ReadMixedCall(NamedTuple):
    tokens: int
    streams: int
    stream_count: int
    hidden: int
    logits: int
    logit_count: int
    scales: int
    biases: int
    iterations: int
    eps: float
    norm_eps: float
    out: int
    weights: int


@kernel
def _divide_lines(matrix: np.ndarray, count: int, across: int, along: int, eps: float) -> None:
    """Each row or column of a flattened square, by its sum. Lines start `across` apart, and go in steps of `along`."""
    for line in range(count):
        total = f32(eps)
        for n in range(count):
            total += matrix[line * across + n * along]
        for n in range(count):
            matrix[line * across + n * along] /= total


@kernel
def _sinkhorn(logits: np.ndarray, count: int, iterations: int, eps: float, out: np.ndarray) -> None:
    one = np.int64(1)
    for first in range(0, count * count, count):
        highest = logits[first]
        for n in range(first, first + count):
            highest = max(highest, logits[n])
        for n in range(first, first + count):
            out[n] = exp(logits[n] - highest)
    _divide_lines(out, count, count, one, 0.0)
    for n in range(count * count):
        out[n] += eps
    _divide_lines(out, count, one, count, eps)
    for _ in range(iterations - 1):
        _divide_lines(out, count, count, one, eps)
        _divide_lines(out, count, one, count, eps)


@routine
def read_mixed(arguments: int, piece: int) -> None:
    own = read(arguments, ReadMixedCall, 0)
    count, hidden, logits = own.stream_count, own.hidden, np.empty(own.logit_count, np.float32)
    scales, biases = floats(own.scales, own.logit_count), floats(own.biases, own.logit_count)
    for t in piece_tokens(piece, own.tokens):
        flat, squares, out = _row(own.streams, t, count * hidden), f32(0), _row(own.out, t, hidden)
        for i in range(len(flat)):
            squares += flat[i] * flat[i]
        root = f32(np.sqrt(squares / len(flat) + own.norm_eps))
        for n in range(own.logit_count):
            logits[n] = _row(own.logits, t, own.logit_count)[n] / root * scales[n] + biases[n]
        out[:] = 0
        for c in range(count):
            _add_times(out, _sigmoid(logits[c]) + f32(own.eps), _row(own.streams, t * count + c, hidden))
        if own.logit_count > count:
            weights = _row(own.weights, t, count + count * count)
            for c in range(count):
                weights[c] = 2 * _sigmoid(logits[count + c])
            _sinkhorn(logits[2 * count :], count, own.iterations, own.eps, weights[count:])


class MatchCall(NamedTuple):
    tokens: int
    keys: int
    queries: int
    stream_count: int
    hidden: int
    values: int
    out: int


@routine
def match(arguments: int, piece: int) -> None:
    own = read(arguments, MatchCall, 0)
    for t in piece_tokens(piece, own.tokens):
        for row in range(t * own.stream_count, (t + 1) * own.stream_count):
            key, query, product = _row(own.keys, row, own.hidden), _row(own.queries, row, own.hidden), f32(0)
            for i in range(own.hidden):
                product += key[i] * query[i]
            root = np.sqrt(max(abs(product) / np.sqrt(own.hidden), 1e-6)) * np.sign(product)
            gate, values, out = _sigmoid(f32(root)), _row(own.values, t, own.hidden), _row(own.out, row, own.hidden)
            for i in range(own.hidden):
                out[i] = gate * values[i]
