"""Products of activations with stored weights: plain ones, and feed-forward blocks grouped by expert."""

import numpy as np
from numba import carray

from gpud.device.cpu.native import address_of, keep_alive, kernel, long_kernel, pointer, task
from gpud.device.cpu.rowwise import exp
from gpud.device.cpu.simd import BF16_PAIRS, DOT_ROWS, DOT_TOKENS, F32, dot_tile, reinterpret
from gpud.device.cpu.team import share

PIECE_BYTES = 256 * 1024
"""Of weights, for one piece of a job."""
BLOCK_BYTES = 32 * 1024
"""Of weights that stay in cache while the tokens pass by."""
TOKEN_BYTES = 384 * 1024
"""Of activations that stay in L2 while the weights pass by."""


@kernel
def _row_bytes(kind: int, depth: int) -> int:
    return depth * (4 if kind == F32 else 2)


@kernel
def _stride(kind: int, depth: int) -> int:
    """Of a row of inputs: whole cache lines, and an odd number of them, so that rows spread over the cache's sets."""
    return (-(-depth * (2 if kind == BF16_PAIRS else 4) // 64) | 1) * 64


@kernel
def _aligned(scratch: np.ndarray) -> int:
    return -(-address_of(scratch) // 64) * 64


@kernel
def _put(kind: int, values: np.ndarray, row: int, start: int, depth: int) -> None:
    """Write `values` into a row of inputs from column `start`. The last of them are followed by the padding."""
    count, size = len(values), 2 if kind == BF16_PAIRS else 4
    if kind == BF16_PAIRS:
        halves = carray(pointer(row + 2 * start, np.uint16), count)
        for i in range(count):
            bits = reinterpret(values[i], np.uint32)
            halves[i] = np.uint32(bits + np.uint32(0x7FFF) + ((bits >> np.uint32(16)) & np.uint32(1))) >> np.uint32(16)
    else:
        floats = carray(pointer(row + 4 * start, np.float32), count)
        for i in range(count):
            floats[i] = values[i]
    if start + count == depth:
        carray(pointer(row + size * depth, np.uint8), -size * depth % 64)[:] = 0


@kernel
def _piece_rows(row_bytes: int) -> int:
    return max(PIECE_BYTES // row_bytes // 16, 1) * 16


@kernel
def _multiply(kind: int, x: int, tokens: int, w: int, rows: int, depth: int, out: int, out_stride: int, then: int) -> None:
    """out [tokens, rows] = x @ w.T. `then` is the address of the weights that this thread will probably read next."""
    x_stride, row_bytes, last = _stride(kind, depth), _row_bytes(kind, depth), rows - 1
    if tokens <= DOT_TOKENS:
        # Memory is the limit, and four long streams draw the most from it.
        gap = -(-rows // DOT_ROWS)
        for r in range(gap):
            numbers = (r, min(r + gap, last), min(r + 2 * gap, last), min(r + 3 * gap, last))
            dot_tile(kind, tokens, x, x_stride, w, depth, numbers, out, out_stride, x, 0)
        return
    # Arithmetic is the limit. While a block of weights is in use, the next one is prefetched at an even pace.
    tiles = -(-tokens // DOT_TOKENS)
    block = max(BLOCK_BYTES // row_bytes // DOT_ROWS, 1) * DOT_ROWS
    share_bytes = DOT_ROWS * row_bytes // tiles
    step = -(-share_bytes * 64 // x_stride)
    for first in range(0, rows, block):
        ahead = w + (first + block) * row_bytes if first + block < rows else then
        for tile in range(tiles):
            t = tile * tokens // tiles
            height = (tile + 1) * tokens // tiles - t
            for r in range(first, min(first + block, rows), DOT_ROWS):
                numbers = (r, min(r + 1, last), min(r + 2, last), min(r + 3, last))
                target = out + t * out_stride
                dot_tile(kind, height, x + t * x_stride, x_stride, w, depth, numbers, target, out_stride, ahead, step)
                ahead += share_bytes


@task
def linear_piece(arguments: int, piece: int) -> None:
    kind, x, tokens, w, rows, depth, out, batch = carray(pointer(arguments, np.int64), 8)
    row_bytes = _row_bytes(kind, depth)
    size = _piece_rows(row_bytes)
    run, first = divmod(piece, -(-rows // size))
    t, first = run * batch, first * size
    x, w, out = x + t * _stride(kind, depth), w + first * row_bytes, out + 4 * (t * rows + first)
    _multiply(kind, x, min(batch, tokens - t), w, min(size, rows - first), depth, out, 4 * rows, w)


@long_kernel
def linear(board: int, piece: int, kind: int, x: np.ndarray, w: int, out: np.ndarray) -> None:
    (tokens, depth), rows = x.shape, out.shape[1]
    stride = _stride(kind, depth)
    scratch = np.empty(tokens * stride + 64, np.uint8)
    for t in range(tokens):
        _put(kind, x[t], _aligned(scratch) + t * stride, 0, depth)
    batch = max(TOKEN_BYTES // stride // DOT_TOKENS, 1) * DOT_TOKENS
    arguments = np.array([kind, _aligned(scratch), tokens, w, rows, depth, address_of(out), batch])
    share(board, piece, address_of(arguments), -(-tokens // batch) * -(-rows // _piece_rows(_row_bytes(kind, depth))))
    keep_alive(scratch, arguments)


@task
def expert_piece(arguments: int, piece: int) -> None:
    """A slice of one group's inner activations or, once those are all known, of its outputs."""
    second, kind, groups, hidden, width, x, inner, y = carray(pointer(arguments, np.int64), 8)
    inner_stride = _stride(kind, width)
    rows, depth = (hidden, width) if second else (width, hidden)
    row_bytes = _row_bytes(kind, depth)
    size = _piece_rows(row_bytes)
    group, first = divmod(piece, -(-rows // size))
    expert, start, tokens = carray(pointer(groups + 24 * group, np.int64), 3)
    first *= size
    count, matrix = min(size, rows - first), rows * row_bytes
    w, inner = expert + first * row_bytes, inner + start * inner_stride
    if second:
        w += 2 * matrix
        _multiply(kind, inner, tokens, w, count, depth, y + 4 * (start * hidden + first), 4 * hidden, w)
        return
    x += start * _stride(kind, hidden)
    both = np.empty((2, tokens, count), np.float32)
    _multiply(kind, x, tokens, w, count, depth, address_of(both[0]), 4 * count, w + matrix)
    _multiply(kind, x, tokens, w + matrix, count, depth, address_of(both[1]), 4 * count, w)
    for t in range(tokens):
        gate, up = both[0, t], both[1, t]
        for i in range(count):
            gate[i] = gate[i] * up[i] / (np.float32(1) + exp(-gate[i]))
        _put(kind, gate, inner + t * inner_stride, first, width)


@kernel
def _group(ids: np.ndarray, table: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Sort (token, expert) pairs by expert: each pair's place, or -1, and groups of (address, first place, pairs)."""
    counts = np.zeros(len(table), np.int64)
    for expert in ids.flat:
        if expert >= 0 and table[expert]:
            counts[expert] += 1
    groups = np.empty((len(table) + ids.size // most, 3), np.int64)
    used = start = 0
    for expert, count in enumerate(counts):
        parts = -(-count // most)
        for part in range(parts):
            first = part * count // parts
            groups[used] = table[expert], start + first, (part + 1) * count // parts - first
            used += 1
        counts[expert] = start
        start += count
    places = np.full(ids.shape, -1, np.int64)
    for index, expert in np.ndenumerate(ids):
        if expert >= 0 and table[expert]:
            places[index] = counts[expert]
            counts[expert] += 1
    return places, groups[:used]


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
    tokens, hidden = x.shape
    x_stride, inner_stride = _stride(kind, hidden), _stride(kind, width)
    places, groups = _group(ids[:tokens], table, max(TOKEN_BYTES // max(x_stride, inner_stride), 8 * DOT_TOKENS))
    pairs = groups[:, 2].sum()
    scratch = np.empty(pairs * (x_stride + inner_stride + 4 * hidden) + 64, np.uint8)
    sorted_x = _aligned(scratch)
    inner = sorted_x + pairs * x_stride
    y = carray(pointer(inner + pairs * inner_stride, np.float32), (pairs, hidden))
    for (t, _), place in np.ndenumerate(places):
        if place >= 0:
            _put(kind, x[t], sorted_x + place * x_stride, 0, hidden)

    arguments = np.array([0, kind, address_of(groups), hidden, width, sorted_x, inner, address_of(y)])
    share(board, piece, address_of(arguments), len(groups) * -(-width // _piece_rows(_row_bytes(kind, hidden))))
    arguments[0] = 1
    share(board, piece, address_of(arguments), len(groups) * -(-hidden // _piece_rows(_row_bytes(kind, width))))

    for (t, k), place in np.ndenumerate(places):
        if place >= 0:
            weight, total, part = weights[t, k], out[t], y[place]
            for i in range(hidden):
                total[i] += weight * part[i]
    keep_alive(scratch, arguments, groups)
