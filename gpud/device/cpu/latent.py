"""Latent attention. A page holds one row for each of its 32 tokens: the latent vector, then the rotated key.

Queries are taken into the latent space, so that every head reads the same rows, as its keys and as its values.
"""

from typing import NamedTuple

import numpy as np

from gpud.device.cpu.attention import (
    BLOCK,
    LOG2_E,
    PIECE_ROWS,
    SCORE_STRIDE,
    QueryTile,
    Tiled,
    add_values,
    finish_row,
    page_addresses,
    start_softmax,
    weigh_row,
)
from gpud.device.cpu.attention_tiles import SPAN, SPAN_ROWS, store_span
from gpud.device.cpu.matmul import token_batch
from gpud.device.cpu.native import address_of, call, floats, ints, keep_alive, kernel, on_stack, read, routine
from gpud.device.cpu.operand import Operand, Product, input_rows
from gpud.device.cpu.rowwise import piece_tokens, rms_norm
from gpud.device.cpu.simd import F16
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
    row, size = np.zeros(depth, np.float32), 2 if own.cache_kind == F16 else 4
    for t in piece_tokens(piece, own.tokens):
        for h in range(own.heads):
            _rotate(q[t, h, own.q_width - rotary :], rotation[t], own.interleaved, queries[t, h, rank:])
            query = queries[t, h]
            for i in range(depth):
                query[i] = query[i] * f32(own.scale * LOG2_E) if i < rank + rotary else 0
        rms_norm(kv[t, :rank], floats(own.norm, rank), own.eps, row)
        _rotate(kv[t, rank:], rotation[t], own.interleaved, row[rank:])
        slot = np.int64(ints(own.slots, own.tokens)[t])
        for first in range(0, depth, SPAN):
            store_span(own.cache_kind, address_of(row) + 4 * first, SPAN, own.cache + size * (slot * depth + first), 0)
    keep_alive(row)


@routine
def latent_piece(arguments: int, piece: int) -> None:
    """A few query rows of one sequence. Here a tile counts rows, of which each token has one for each head."""
    job = read(arguments, Tiled, 0)
    own, tile = read(job.call, LatentCall, 0), read(job.tiles, QueryTile, piece)
    heads, depth, rank, kind, rows = own.heads, own.depth, own.rank, own.cache_kind, tile.queries
    size, end = 2 if kind == F16 else 4, (tile.position + rows - 1) // heads + 1
    pages = page_addresses(tile.pages, end, own.cache, SPAN * depth * size)
    inputs = own.queries + 4 * depth * np.arange(tile.row, tile.row + rows)
    memory, softmax = start_softmax(rows, rank)

    for first in range(0, end, BLOCK):
        tokens, first_page = min(BLOCK, end - first), first // SPAN
        for n in range(-(-tokens // SPAN)):
            product = Product(
                operand=own.page_operand,
                memory=pages[first_page + n],
                first=0,
                rows=min(SPAN, tokens - n * SPAN),
                inputs=address_of(inputs),
                tokens=rows,
                out=softmax.scores + 4 * n * SPAN,
                out_stride=SCORE_STRIDE,
                then=pages[first_page + n + 1],
            )
            call(read(own.page_operand, Operand, 0).multiply, (on_stack(product),))
        for r in range(rows):
            weigh_row(softmax, r, tokens, np.int64(0), (tile.position + r) // heads + 1 - first)
        add_values(softmax, kind, address_of(pages) + 8 * first_page, tokens, np.int64(0), SPAN * size, depth * size)

    for r in range(rows):
        finish_row(softmax, r, floats(own.out + 4 * (tile.row + r) * rank, rank))
    keep_alive(inputs, memory, pages)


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
    job = Tiled(call=arguments, tiles=address_of(tiles), tile_count=count)
    share(own.pool, own.latent_piece, on_stack(job), count, 2 * seen * heads * own.depth)
    keep_alive(tiles)
