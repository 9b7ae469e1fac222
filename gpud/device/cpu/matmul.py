"""Products of activations with stored weights: plain ones, and feed-forward blocks grouped by expert."""

import numpy as np

from gpud.device.cpu.native import address_of, keep_alive, kernel, long_kernel, pointer, task
from gpud.device.cpu.rowwise import exp
from gpud.device.cpu.simd import BF16, BF16_PAIRS, DOT_ROWS, DOT_TOKENS, F32, LANES, dot_tile, reinterpret
from gpud.device.cpu.team import share, team_size

PIECE_BYTES = 512 * 1024
"""The most weights for one piece of a job."""
BLOCK_BYTES = 32 * 1024
"""Of weights that stay in cache while the tokens pass by."""
TOKEN_BYTES = 384 * 1024
"""Of activations that stay in L2 while the weights pass by."""
RUN = 32
"""Rows of inputs are padded to a multiple of this, and pieces start on one."""


@kernel
def _row_bytes(kind: int, depth: int) -> int:
    return depth * (4 if kind == F32 else 2)


@kernel
def _piece_rows(board: int, kind: int, depth: int, rows: int) -> int:
    """Long pieces stream best, but each thread needs a few of the job's `rows`, so that all finish together."""
    return max(min(PIECE_BYTES // _row_bytes(kind, depth), rows // (4 * team_size(board))) // RUN, 1) * RUN


@kernel
def _batch(depth: int) -> int:
    return max(TOKEN_BYTES // (4 * depth * DOT_TOKENS), 8) * DOT_TOKENS


@kernel
def _input_rows(count: int, depth: int) -> tuple[np.ndarray, np.ndarray]:
    """Memory for rows of inputs, and each row's address. An odd number of cache lines apart, they share no set."""
    stride = -(-depth // RUN) * 4 * RUN + 64
    memory, addresses = np.empty(count * stride + 64, np.uint8), np.empty(count, np.int64)
    for n in range(count):
        addresses[n] = -(-address_of(memory) // 64) * 64 + n * stride
    return memory, addresses


@kernel
def _put(kind: int, values: np.ndarray, row: int, start: int) -> None:
    """Write `values`, padded to a whole RUN, into a row of inputs from column `start`, as `dot_tile` reads it."""
    count, padded = len(values), -(-len(values) // RUN) * RUN
    if kind == BF16_PAIRS:
        halves = pointer(row + 2 * start, np.uint16)
        for i in range(count):
            bits = reinterpret(values[i], np.uint32)
            halves[i] = np.uint32(bits + np.uint32(0x7FFF) + ((bits >> np.uint32(16)) & np.uint32(1))) >> np.uint32(16)
        for i in range(count, padded):
            halves[i] = 0
        return
    floats, source = pointer(row + 4 * start, np.float32), pointer(address_of(values), np.float32)
    whole = count // RUN * RUN
    if kind == BF16:
        for first in range(0, whole, 2 * LANES):
            for i in range(LANES):
                floats[first + i], floats[first + LANES + i] = source[first + 2 * i], source[first + 2 * i + 1]
    else:
        for i in range(whole):
            floats[i] = source[i]
    for i in range(whole, padded):
        place = i - i % (2 * LANES) + i % 2 * LANES + i % (2 * LANES) // 2 if kind == BF16 else i
        floats[place] = source[i] if i < count else 0


@kernel
def _multiply(kind: int, x: int, tokens: int, w: int, rows: int, depth: int, out: int, stride: int, then: int) -> None:
    """out [tokens, rows] = x @ w.T.

    `x` points to the inputs' addresses, and `then` to the weights that this thread will probably read afterwards.
    """
    row_bytes, last, tiles = _row_bytes(kind, depth), rows - 1, -(-tokens // DOT_TOKENS)
    if tiles == 1:
        # Memory is the limit, and four long streams draw the most from it.
        gap = -(-rows // DOT_ROWS)
        for r in range(gap):
            numbers = (r, min(r + gap, last), min(r + 2 * gap, last), min(r + 3 * gap, last))
            dot_tile(kind, tokens, x, w, depth, numbers, out, stride, x, 0)
        return
    # Arithmetic is the limit. While one block of weights is in use, the next is prefetched at an even pace.
    block = max(BLOCK_BYTES // row_bytes // DOT_ROWS, 1) * DOT_ROWS
    for first in range(0, rows, block):
        ahead = w + (first + block) * row_bytes if first + block < rows else then
        for tile in range(tiles):
            t = tile * tokens // tiles
            height = (tile + 1) * tokens // tiles - t
            for r in range(first, min(first + block, rows), DOT_ROWS):
                numbers = (r, min(r + 1, last), min(r + 2, last), min(r + 3, last))
                dot_tile(kind, height, x + 8 * t, w, depth, numbers, out + t * stride, stride, ahead, -(-64 // tiles))
                ahead += DOT_ROWS * row_bytes // tiles


@task
def linear_piece(arguments: int, piece: int) -> None:
    job = pointer(arguments, np.int64)
    kind, x, tokens, w, rows, depth, out = job[0], job[1], job[2], job[3], job[4], job[5], job[6]
    size, batch = job[7], _batch(depth)
    t, first = piece // -(-rows // size) * batch, piece % -(-rows // size) * size
    w, out = w + first * _row_bytes(kind, depth), out + 4 * (t * rows + first)
    _multiply(kind, x + 8 * t, min(batch, tokens - t), w, min(size, rows - first), depth, out, 4 * rows, w)


@long_kernel
def linear(board: int, piece: int, kind: int, x: np.ndarray, w: int, out: np.ndarray) -> None:
    (tokens, depth), rows = x.shape, out.shape[1]
    memory, inputs = _input_rows(tokens, depth)
    for t in range(tokens):
        _put(kind, x[t], inputs[t], 0)
    size = _piece_rows(board, kind, depth, rows)
    job = np.array((kind, address_of(inputs), tokens, w, rows, depth, address_of(out), size))
    share(board, piece, address_of(job), -(-tokens // _batch(depth)) * -(-rows // size), tokens * rows * depth)
    keep_alive(memory, inputs, job)


@task
def expert_piece(arguments: int, piece: int) -> None:
    """A slice of one group's inner activations or, once those are all known, of its outputs."""
    job = pointer(arguments, np.int64)
    second, kind, groups, hidden, width, x, inner, y = job[0], job[1], job[2], job[3], job[4], job[5], job[6], job[7]
    rows, depth = (hidden, width) if second else (width, hidden)
    row_bytes, size = _row_bytes(kind, depth), job[8]
    group, first = pointer(groups + 24 * (piece // -(-rows // size)), np.int64), piece % -(-rows // size) * size
    start, tokens, count, matrix = group[1], group[2], min(size, rows - first), rows * row_bytes
    w, inner = group[0] + first * row_bytes, inner + 8 * start
    if second:
        w += 2 * matrix
        _multiply(kind, inner, tokens, w, count, depth, y + 4 * (start * hidden + first), 4 * hidden, w)
        return
    gates, ups = np.empty((tokens, count), np.float32), np.empty((tokens, count), np.float32)
    _multiply(kind, x + 8 * start, tokens, w, count, depth, address_of(gates), 4 * count, w + matrix)
    _multiply(kind, x + 8 * start, tokens, w + matrix, count, depth, address_of(ups), 4 * count, w)
    for t in range(tokens):
        gate, up = gates[t], ups[t]
        for i in range(count):
            gate[i] = gate[i] * up[i] / (np.float32(1) + exp(-gate[i]))
        _put(kind, gate, pointer(inner, np.int64)[t], first)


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
    kind: int,
    x: np.ndarray,
    ids: np.ndarray,
    weights: np.ndarray,
    table: np.ndarray,
    width: int,
    out: np.ndarray,
) -> None:
    """out += the weighted sum, added in the order of `ids` so that it does not depend on the threads."""
    (tokens, hidden), top_k = x.shape, ids.shape[1]
    places, groups, pairs = _group(ids[:tokens].ravel(), table, _batch(max(hidden, width)))
    x_memory, inputs = _input_rows(tokens, hidden)
    inner_memory, inner = _input_rows(pairs, width)
    sorted_inputs, y = np.empty(pairs, np.int64), np.empty((pairs, hidden), np.float32)
    for t in range(tokens):
        _put(kind, x[t], inputs[t], 0)
    for pair, place in enumerate(places):
        if place >= 0:
            sorted_inputs[place] = inputs[pair // top_k]

    arrays = (address_of(sorted_inputs), address_of(inner), address_of(y))
    job = np.array((0, kind, address_of(groups), hidden, width, *arrays, 0))
    for second, (rows, depth) in enumerate(((width, hidden), (hidden, width))):
        job[0], job[8] = second, _piece_rows(board, kind, depth, len(groups) * rows)
        share(board, piece, address_of(job), len(groups) * -(-rows // job[8]), pairs * rows * depth)
    keep_alive(x_memory, inner_memory, inner, sorted_inputs, groups, job)

    for pair, place in enumerate(places):
        if place >= 0:
            weight, total, part = weights[pair // top_k, pair % top_k], out[pair // top_k], y[place]
            for i in range(hidden):
                total[i] += weight * part[i]
