"""Latent attention. A page holds one row for each of its 32 tokens: the latent vector, then the rotated key.

Queries are taken into the latent space, so that every head reads the same rows, as its keys and as its values.
"""

from typing import NamedTuple

import numpy as np

from gpud.device.cpu.attention import PIECE_ROWS, QueryTile, Tiled, softmax, store
from gpud.device.cpu.matmul import token_batch
from gpud.device.cpu.native import address_of, call, floats, ints, keep_alive, kernel, on_stack, read, routine
from gpud.device.cpu.operand import Operand, Product, input_rows
from gpud.device.cpu.rowwise import piece_tokens, rms_norm
from gpud.device.cpu.simd import F16, SPAN, SPAN_ROWS, span_tile
from gpud.device.cpu.thread_pool import share, thread_count

f32 = np.float32


class HeadLinearCall(NamedTuple):
    """out[t, h, :rows] = the h-th matrix @ x[t, h, :depth]"""

    operand: int
    """The first of `heads` matrices, which lie one after another."""
    memory: int
    heads: int
    x: int
    x_width: int
    tokens: int
    out: int
    out_width: int


@routine
def head_linear(arguments: int, piece: int) -> None:
    """One head, for a batch of tokens."""
    own = read(arguments, HeadLinearCall, 0)
    matrix = read(own.operand, Operand, 0)
    batch = token_batch(matrix.input_bytes)
    head, t = piece % own.heads, piece // own.heads * batch
    count = min(batch, own.tokens - t)
    memory, inputs = input_rows(count, matrix.input_bytes)
    for n in range(count):
        call(matrix.prepare, (own.x + 4 * ((t + n) * own.heads + head) * own.x_width, matrix.depth, inputs[n], 0))
    product = Product(
        operand=own.operand,
        memory=own.memory + head * matrix.rows * matrix.row_bytes,
        first=0,
        rows=matrix.rows,
        inputs=address_of(inputs),
        tokens=count,
        out=own.out + 4 * (t * own.heads + head) * own.out_width,
        out_stride=4 * own.heads * own.out_width,
        then=0,
    )
    call(matrix.multiply, (on_stack(product),))
    keep_alive(memory, inputs)


class LatentCall(NamedTuple):
    """From queries [tokens, heads, depth] in the latent space to out [tokens, heads, rank]."""

    pool: int
    latent_piece: int
    q: int
    q_width: int
    kv: int
    queries: int
    tokens: int
    heads: int
    rank: int
    depth: int
    """Of a row of the cache."""
    norm: int
    eps: float
    rotation: int
    rotary: int
    interleaved: int
    slots: int
    scale: float
    cache: int
    cache_kind: int
    page_operand: int
    """A page, as a matrix."""
    sequences: int
    sequence_count: int
    pages: int
    out: int


@kernel
def _rotate(source: np.ndarray, rotation: np.ndarray, interleaved: int, target: np.ndarray) -> None:
    half = len(rotation) // 2
    for i in range(half):
        low, high = (source[2 * i], source[2 * i + 1]) if interleaved else (source[i], source[half + i])
        cos, sin = rotation[i], rotation[half + i]
        target[i], target[half + i] = low * cos - high * sin, high * cos + low * sin


@routine
def prepare(arguments: int, piece: int) -> None:
    """Store kv [T, rank + rotary], and put the rotated ends of q [T, heads, *] behind the first `rank` of queries."""
    own = read(arguments, LatentCall, 0)
    rank, rotary, depth = own.rank, own.rotary, own.depth
    q, queries = (
        floats(own.q, (own.tokens, own.heads, own.q_width)),
        floats(own.queries, (own.tokens, own.heads, depth)),
    )
    kv, rotation = floats(own.kv, (own.tokens, rank + rotary)), floats(own.rotation, (own.tokens, rotary))
    row = np.zeros(depth, np.float32)
    for t in piece_tokens(piece, own.tokens):
        for h in range(own.heads):
            _rotate(q[t, h, own.q_width - rotary :], rotation[t], own.interleaved, queries[t, h, rank:])
            queries[t, h, rank + rotary :] = 0
        rms_norm(kv[t, :rank], floats(own.norm, rank), own.eps, row)
        _rotate(kv[t, rank:], rotation[t], own.interleaved, row[rank:])
        slot = np.int64(ints(own.slots, own.tokens)[t])
        for i in range(depth):
            store(own.cache_kind, own.cache, slot * depth + i, row[i])


@routine
def latent_piece(arguments: int, piece: int) -> None:
    """A few query rows of one sequence. Here a tile counts rows, of which each token has one for each head."""
    job = read(arguments, Tiled, 0)
    own, tile = read(job.call, LatentCall, 0), read(job.tiles, QueryTile, piece)
    heads, depth, rank, kind, rows = own.heads, own.depth, own.rank, own.cache_kind, tile.queries
    size, end = 2 if kind == F16 else 4, (tile.position + rows - 1) // heads + 1
    pages = own.cache + ints(tile.pages, -(-end // SPAN)).astype(np.int64) * (SPAN * depth * size)
    inputs = own.queries + 4 * depth * np.arange(tile.row, tile.row + rows)

    scores = np.empty((rows, len(pages) * SPAN + 16), np.float32)
    stride, last = scores.strides[0], len(pages) - 1
    for n, page in enumerate(pages):
        product = Product(
            operand=own.page_operand,
            memory=page,
            first=0,
            rows=min(SPAN, end - n * SPAN),
            inputs=address_of(inputs),
            tokens=rows,
            out=address_of(scores[0, n * SPAN :]),
            out_stride=stride,
            then=pages[min(n + 1, last)],
        )
        call(read(own.page_operand, Operand, 0).multiply, (on_stack(product),))

    totals = np.empty(rows, np.float32)
    for r in range(rows):
        stop = (tile.position + r) // heads + 1
        seen = scores[r, :stop]
        for i in range(stop):
            seen[i] *= f32(own.scale)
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

    result = floats(own.out + 4 * tile.row * rank, (rows, rank))
    for r in range(rows):
        for i in range(rank):
            result[r, i] = sums[r, i] / totals[r]
    keep_alive(inputs, scores)


@routine
def attend(arguments: int, _: int) -> None:
    own = read(arguments, LatentCall, 0)
    heads, rows = own.heads, own.tokens * own.heads
    step = min(max(rows // thread_count(own.pool) // SPAN_ROWS, 1) * SPAN_ROWS, PIECE_ROWS)
    tiles, count, seen = np.empty((rows // step + own.sequence_count, 4), np.int64), 0, 0
    for row, new, length, first_page in ints(own.sequences, (own.sequence_count, 4)):
        seen += np.int64(new) * length
        for done in range(0, new * heads, step):
            position = (length - new) * heads + done
            tiles[count] = row * heads + done, min(step, new * heads - done), position, own.pages + 4 * first_page
            count += 1
    job = Tiled(call=arguments, tiles=address_of(tiles))
    share(own.pool, own.latent_piece, on_stack(job), count, 2 * seen * heads * own.depth)
    keep_alive(tiles)
