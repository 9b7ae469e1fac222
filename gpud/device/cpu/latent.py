"""Latent attention. A page holds one row for each of its 32 tokens: the latent vector, then the rotated key.

Queries are taken into the latent space, so that every head reads the same rows, as its keys and as its values.
"""

import numpy as np
from numba import carray

from gpud.device.cpu.attention import PIECE_ROWS, softmax, store
from gpud.device.cpu.matmul import NO_SCALES, Coding, bytes_in_row, input_rows, put, token_batch
from gpud.device.cpu.native import address_of, call, keep_alive, kernel, long_kernel, pointer, task
from gpud.device.cpu.rowwise import rms_norm
from gpud.device.cpu.simd import F16, SPAN, SPAN_ROWS, reinterpret, span_tile
from gpud.device.cpu.thread_pool import share, team_size

f32 = np.float32


@task
def head_piece(arguments: int, piece: int) -> None:
    kind, multiply, x, tokens, heads, x_width, w, rows, depth, out, out_width = carray(pointer(arguments, np.int64), 11)
    head, t = piece % heads, piece // heads * token_batch(depth)
    count, w = min(token_batch(depth), tokens - t), w + head * rows * bytes_in_row(kind, depth)
    source = carray(pointer(x, np.float32), (tokens, heads, x_width))
    memory, inputs = input_rows(count, depth)
    for n in range(count):
        put(kind, source[t + n, head, :depth], inputs[n], 0)
    out += 4 * (t * heads + head) * out_width
    call(multiply, (address_of(inputs), count, w, rows, depth, out, 4 * heads * out_width, w, *NO_SCALES))
    keep_alive(memory, inputs)


@long_kernel
def head_linear(
    board: int, piece: int, coding: Coding, x: np.ndarray, w: int, rows: int, depth: int, out: np.ndarray
) -> None:
    """out[t, h, :rows] = w[h] @ x[t, h, :depth]"""
    tokens, heads, width = x.shape
    job = np.array((*coding, address_of(x), tokens, heads, width, w, rows, depth, address_of(out), out.shape[2]))
    share(board, piece, address_of(job), heads * -(-tokens // token_batch(depth)), tokens * heads * rows * depth)
    keep_alive(job)


@kernel
def _rotate(source: np.ndarray, rotation: np.ndarray, interleaved: bool, target: np.ndarray) -> None:
    half = len(rotation) // 2
    for i in range(half):
        low, high = (source[2 * i], source[2 * i + 1]) if interleaved else (source[i], source[half + i])
        cos, sin = rotation[i], rotation[half + i]
        target[i], target[half + i] = low * cos - high * sin, high * cos + low * sin


@kernel
def prepare(
    q: np.ndarray,
    kv: np.ndarray,
    norm: np.ndarray,
    eps: float,
    rotation: np.ndarray,
    interleaved: bool,
    slots: np.ndarray,
    kind: int,
    cache: int,
    queries: np.ndarray,
) -> None:
    """Store kv [T, rank + rotary], and put the rotated ends of q [T, heads, *] behind the first `rank` of queries."""
    rank, rotary, depth = len(norm), rotation.shape[1], queries.shape[2]
    row = np.zeros(depth, np.float32)
    for t in range(len(q)):
        for h in range(q.shape[1]):
            _rotate(q[t, h, q.shape[2] - rotary :], rotation[t], interleaved, queries[t, h, rank:])
            queries[t, h, rank + rotary :] = 0
        rms_norm(kv[t, :rank], norm, eps, row)
        _rotate(kv[t, rank:], rotation[t], interleaved, row[rank:])
        for i in range(depth):
            store(kind, cache, np.int64(slots[t]) * depth + i, row[i])


@task
def latent_piece(arguments: int, piece: int) -> None:
    """A few query rows (tokens by heads) of one sequence."""
    kind, multiply, queries, heads, depth, rank, scale, cache, tiles, out = carray(pointer(arguments, np.int64), 10)
    row, rows, place, page_list = carray(pointer(tiles + 32 * piece, np.int64), 4)
    size, end = 2 if kind == F16 else 4, (place + rows - 1) // heads + 1
    pages = cache + carray(pointer(page_list, np.int32), -(-end // SPAN)).astype(np.int64) * (SPAN * depth * size)
    inputs = queries + 4 * depth * np.arange(row, row + rows)

    scores = np.empty((rows, len(pages) * SPAN + 16), np.float32)
    stride, last = scores.strides[0], len(pages) - 1
    for n, page in enumerate(pages):
        count, target = min(SPAN, end - n * SPAN), address_of(scores[0, n * SPAN :])
        ahead = pages[min(n + 1, last)]
        call(multiply, (address_of(inputs), rows, page, count, depth, target, stride, ahead, *NO_SCALES))

    totals = np.empty(rows, np.float32)
    for r in range(rows):
        stop = (place + r) // heads + 1
        seen = scores[r, :stop]
        for i in range(stop):
            seen[i] *= f32(reinterpret(scale, np.float64))
        totals[r] = softmax(seen, f32(-np.inf))
        scores[r, stop:] = 0

    sums = np.empty((rows, depth), np.float32)
    for n, page in enumerate(pages):
        count, ahead = min(SPAN, end - n * SPAN), pages[min(n + 1, last)]
        for first in range(0, rank, SPAN):
            for r in range(0, rows, SPAN_ROWS):
                height, shares = min(SPAN_ROWS, rows - r), address_of(scores[r, n * SPAN :])
                values, target = page + first * size, address_of(sums[r, first:])
                span_tile(
                    kind, height, shares, stride, values, depth, count, target, 4 * depth, n, ahead + first * size
                )

    result = carray(pointer(out + 4 * row * rank, np.float32), (rows, rank))
    for r in range(rows):
        for i in range(rank):
            result[r, i] = sums[r, i] / totals[r]
    keep_alive(inputs, scores)


@long_kernel
def attend(
    board: int,
    piece: int,
    queries: np.ndarray,
    scale: float,
    coding: Coding,
    cache: int,
    sequences: np.ndarray,
    pages: np.ndarray,
    out: np.ndarray,
) -> None:
    """out [T, heads, rank], from queries [T, heads, a row of the cache]."""
    tokens, heads, depth = queries.shape
    step = min(max(tokens * heads // team_size(board) // SPAN_ROWS, 1) * SPAN_ROWS, PIECE_ROWS)
    tiles, count, seen = np.empty((tokens * heads // step + len(sequences), 4), np.int64), 0, 0
    for row, new, length, first_page in sequences:
        seen += np.int64(new) * length
        for done in range(0, new * heads, step):
            rows, place = min(step, new * heads - done), (length - new) * heads + done
            tiles[count] = row * heads + done, rows, place, address_of(pages[first_page:])
            count += 1
    sizes = (heads, depth, out.shape[2], reinterpret(scale, np.int64))
    arguments = np.array((*coding, address_of(queries), *sizes, cache, address_of(tiles), address_of(out)))
    share(board, piece, address_of(arguments), count, 2 * seen * heads * depth)
    keep_alive(arguments, tiles)
