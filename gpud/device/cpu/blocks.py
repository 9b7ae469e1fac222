"""Feed-forward blocks, with their tokens grouped by expert."""

import functools

import numpy as np
from numba import carray

from gpud.checkpoint.block import MX_GROUP, SCALE_BLOCK, Block
from gpud.device.cpu.matmul import Coding, bytes_in_row, input_rows, piece_rows, put, read_floats, token_batch
from gpud.device.cpu.native import address_of, call, keep_alive, kernel, long_kernel, pointer, task
from gpud.device.cpu.rowwise import exp
from gpud.device.cpu.simd import KINDS, MXFP4
from gpud.device.cpu.thread_pool import share

f32 = np.float32
_NO_BIAS, _FORM_WORDS = -1, 13


@functools.cache
def describe(block: Block) -> np.ndarray:
    """The block's form, as the int64 words that `_block_rows` names. The last two are its clamp, as float64."""
    scales, clamp = block.scales, block.clamp
    grid = (KINDS[scales.dtype], scales.rows.bit_length() - 1, scales.up_row) if scales else (0, 0, block.width)
    limits = np.array((clamp.limit, clamp.alpha) if clamp else (0, 0), np.float64).view(np.int64)
    return np.array((block.width, *block.offsets(), *grid, KINDS[block.bias] if block.bias else _NO_BIAS, *limits))


@kernel
def _block_rows(
    coding: Coding,
    block: int,
    form: np.ndarray,
    down: bool,
    first: int,
    depth: int,
    x: int,
    out: np.ndarray,
    count: int,
) -> None:
    """out[:, :count] = the products with `count` rows from `first`: of gate and up, or of `down`."""
    width, down_start, scales, down_scales, biases, down_biases, _, scale_kind, shift, up_row, bias_kind, _, _ = form
    kind, multiply = coding
    row_bytes, row = bytes_in_row(kind, depth), first + (0 if down or first < width else up_row - width)
    columns = depth // MX_GROUP if kind == MXFP4 else -(-depth // SCALE_BLOCK) if shift else 1
    w = block + (down_start if down else 0) + first * row_bytes
    then = w + width * row_bytes if not down and first < width else w
    grid = (block + (down_scales if down else scales), scale_kind, columns, row, shift)
    call(multiply, (x, len(out), w, count, depth, address_of(out), out.strides[0], then, *grid))
    if bias_kind != _NO_BIAS:
        bias = read_floats(bias_kind, block + (down_biases if down else biases), first, count, 1)
        for t in range(len(out)):
            for i in range(count):
                out[t, i] += bias[i]


@task
def expert_piece(arguments: int, piece: int) -> None:
    """A slice of one group's inner activations or, once those are all known, of its outputs."""
    second, size, kind, multiply, groups, hidden, width, x, inner, y, words = carray(pointer(arguments, np.int64), 11)
    form, rows = carray(pointer(words, np.int64), _FORM_WORDS), hidden if second else width
    group, first = pointer(groups + 24 * (piece // -(-rows // size)), np.int64), piece % -(-rows // size) * size
    block, start, tokens, count = group[0], group[1], group[2], min(size, rows - first)
    x, inner = x + 8 * start, inner + 8 * start
    if second:
        out = carray(pointer(y + 4 * (start * hidden + first), np.float32), (tokens, hidden))
        _block_rows((kind, multiply), block, form, bool(second), first, width, inner, out, count)
        return
    limit, alpha = form[-2:].view(np.float64)
    both = np.empty((tokens, 2 * count), np.float32)
    if limit:
        _block_rows((kind, multiply), block, form, bool(second), 2 * first, hidden, x, both, 2 * count)
    else:
        ups = carray(pointer(address_of(both) + 4 * count, np.float32), both.shape)
        _block_rows((kind, multiply), block, form, bool(second), first, hidden, x, both, count)
        _block_rows((kind, multiply), block, form, bool(second), width + first, hidden, x, ups, count)
    values, limit, alpha = np.empty(count, np.float32), f32(limit), f32(alpha)
    for t in range(tokens):
        row = both[t]  # Numba takes the rows that iterating gives for strided ones, and loops over those are slow
        if limit:
            for i in range(count):
                gate, up = row[2 * i], row[2 * i + 1]
                gate, up = limit if gate > limit else gate, limit if up > limit else -limit if up < -limit else up
                values[i] = (up + f32(1)) * gate / (f32(1) + exp(-alpha * gate))
        else:
            gates, up_row = row[:count], row[count:]
            for i in range(count):
                values[i] = gates[i] * up_row[i] / (f32(1) + exp(-gates[i]))
        put(kind, values, pointer(inner, np.int64)[t], first)


@kernel
def _group(ids: np.ndarray, table: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Sort (token, expert) pairs by expert.

    Returns each pair's place or -1, groups of (address, first place, pairs), and the number of places.
    """
    counts = np.zeros(len(table), np.int64)
    for expert in ids:
        if expert >= 0 and table[expert]:
            counts[expert] += 1
    groups = np.empty((len(table) + len(ids) // most, 3), np.int64)
    used = start = 0
    for expert, count in enumerate(counts):
        parts = -(-count // most)
        for part in range(parts):
            first = part * count // parts
            groups[used, 0], groups[used, 1] = table[expert], start + first
            groups[used, 2] = (part + 1) * count // parts - first
            used += 1
        counts[expert] = start
        start += int(count)
    places = np.empty(len(ids), np.int64)
    for pair, expert in enumerate(ids):
        places[pair] = -1
        if expert >= 0 and table[expert]:
            places[pair] = counts[expert]
            counts[expert] += 1
    return places, groups[:used], start


@long_kernel
def experts(
    board: int,
    piece: int,
    coding: Coding,
    x: np.ndarray,
    ids: np.ndarray,
    weights: np.ndarray,
    table: np.ndarray,
    form: np.ndarray,
    out: np.ndarray,
) -> None:
    """out += the weighted sum, added in the order of `ids` so that it does not depend on the threads."""
    (tokens, hidden), top_k, width, kind = x.shape, ids.shape[1], form[0], coding[0]
    places, groups, pairs = _group(ids[:tokens].ravel(), table, token_batch(max(hidden, width)))
    x_memory, inputs = input_rows(tokens, hidden)
    inner_memory, inner = input_rows(pairs, width)
    sorted_inputs, y = np.empty(pairs, np.int64), np.empty((pairs, hidden), np.float32)
    for t in range(tokens):
        put(kind, x[t], inputs[t], 0)
    for pair, place in enumerate(places):
        if place >= 0:
            sorted_inputs[place] = inputs[pair // top_k]

    arrays = (address_of(sorted_inputs), address_of(inner), address_of(y))
    job = np.array((0, 0, *coding, address_of(groups), hidden, width, *arrays, address_of(form)))
    for second, (rows, depth) in enumerate(((width, hidden), (hidden, width))):
        job[0], job[1] = second, piece_rows(board, kind, depth, len(groups) * rows)
        share(board, piece, address_of(job), len(groups) * -(-rows // job[1]), pairs * rows * depth)
    keep_alive(x_memory, inner_memory, inner, sorted_inputs, groups, job)

    for pair, place in enumerate(places):
        if place >= 0:
            weight, total, part = weights[pair // top_k, pair % top_k], out[pair // top_k], y[place]
            for i in range(hidden):
                total[i] += weight * part[i]
