"""Paged attention. For each KV head a page holds keys as [D, 32 tokens], then values as [D / 32, 32 tokens, 32].

The context is taken a block of pages at a time, with a running softmax. Blocks start at fixed positions, so a query's
result does not depend on the others in its piece.
"""

from typing import NamedTuple

import numpy as np

from gpud.device.cpu.attention_tiles import (
    SPAN,
    SPAN_ROWS,
    rotate_halves,
    score_tile,
    store_span,
    value_tile,
    weigh_scores,
)
from gpud.device.cpu.native import address_of, floats, ints, keep_alive, kernel, on_stack, pointer, read, routine
from gpud.device.cpu.rowwise import ROW_COST, rms_norm
from gpud.device.cpu.simd import F16
from gpud.device.cpu.thread_pool import share
from gpud.device.interface import PAGE_TOKENS

assert PAGE_TOKENS == SPAN, "a page's keys are one tile wide"
f32 = np.float32
LOG2_E = 1.4426950408889634
"""Scores are multiplied by this, so that their weights are powers of two."""
PREPARED_TOKENS = 2 * SPAN
"""In a piece. All of a page's keys share their cache lines, so two threads should seldom write to one page."""
BLOCK = 8 * SPAN
SCORE_STRIDE = 4 * BLOCK + 64
NO_SCORE = f32(-1e30)
PIECE_ROWS = 48
"""Query rows, over tokens and the heads of a group, that share each pass over the cache."""


class AttentionCall(NamedTuple):
    """`Device.attend`. An array that is absent has the address 0."""

    pool: int
    prepare_piece: int
    attention_piece: int
    qkv: int
    """[tokens, heads + 2 * kv_heads, depth], which is changed in place."""
    tokens: int
    heads: int
    kv_heads: int
    depth: int
    q_norm: int
    q_norm_size: int
    k_norm: int
    k_norm_size: int
    v_norm: int
    eps: float
    clip: float
    rotation: int
    rotary: int
    slots: int
    scale: float
    window: int
    sinks: int
    cache: int
    cache_kind: int
    part_bytes: int
    """Of one head's keys in a page, and of its values."""
    sequences: int
    sequence_count: int
    pages: int
    out: int


class QueryTile(NamedTuple):
    """Neighbouring queries of one sequence."""

    row: int
    queries: int
    position: int
    pages: int
    """The address of the sequence's list of pages."""


class Tiled(NamedTuple):
    """The arguments of a call, and its `QueryTile`s."""

    call: int
    tiles: int
    tile_count: int


class RunningSoftmax(NamedTuple):
    """A piece's running softmax, as the addresses of float32 arrays with a row for each query."""

    rows: int
    scores: int
    """Of one block. Rows are SCORE_STRIDE bytes apart."""
    peaks: int
    totals: int
    kept: int
    """What the last block left of the weight of those before it."""
    sums: int
    width: int
    """Of `sums`, the weighted values."""


@kernel
def start_softmax(rows: int, value_size: int) -> tuple[np.ndarray, RunningSoftmax]:
    """With its memory."""
    width = -(-value_size // SPAN) * SPAN
    memory = np.empty(rows * (SCORE_STRIDE + 4 * width + 12) + 64, np.uint8)
    scores = -(-address_of(memory) // 64) * 64
    sums = scores + rows * SCORE_STRIDE
    peaks = sums + 4 * rows * width
    softmax = RunningSoftmax(
        rows=rows, scores=scores, peaks=peaks, totals=peaks + 4 * rows, kept=peaks + 8 * rows, sums=sums, width=width
    )
    for i in range(rows * width):
        pointer(sums, np.float32)[i] = 0
    for r in range(rows):
        pointer(peaks, np.float32)[r], pointer(softmax.totals, np.float32)[r] = NO_SCORE, 0
    return memory, softmax


@kernel
def weigh_row(softmax: RunningSoftmax, row: int, tokens: int, start: int, stop: int) -> None:
    """Turns a row's scores for a block of `tokens` into weights. It sees those from `start` to before `stop`."""
    peaks, totals = pointer(softmax.peaks, np.float32), pointer(softmax.totals, np.float32)
    peak, total, kept = weigh_scores(
        softmax.scores + row * SCORE_STRIDE, -(-tokens // SPAN) * SPAN, start, stop, peaks[row]
    )
    peaks[row], totals[row], pointer(softmax.kept, np.float32)[row] = peak, totals[row] * kept + total, kept


@kernel
def add_values(
    softmax: RunningSoftmax, kind: int, pages: int, tokens: int, offset: int, span_step: int, token_step: int
) -> None:
    """Of a block, whose `pages` are as `value_tile` takes them. The steps are in bytes."""
    for span in range(softmax.width // SPAN):
        for r in range(0, softmax.rows, SPAN_ROWS):
            height, weights = min(SPAN_ROWS, softmax.rows - r), softmax.scores + r * SCORE_STRIDE
            out, kept, start = (
                softmax.sums + 4 * (r * softmax.width + span * SPAN),
                softmax.kept + 4 * r,
                offset + span * span_step,
            )
            value_tile(
                kind, height, weights, SCORE_STRIDE, pages, start, token_step, tokens, kept, out, 4 * softmax.width
            )


@kernel
def finish_row(softmax: RunningSoftmax, row: int, out: np.ndarray) -> None:
    sums, share = (
        floats(softmax.sums + 4 * row * softmax.width, len(out)),
        f32(1) / pointer(softmax.totals, np.float32)[row],
    )
    for i in range(len(out)):
        out[i] = sums[i] * share


@kernel
def page_addresses(page_list: int, tokens: int, cache: int, page_bytes: int) -> np.ndarray:
    """For so many tokens of a sequence. The last is there three times, for those who prefetch."""
    numbers = ints(page_list, -(-tokens // SPAN))
    addresses = np.empty(len(numbers) + 2, np.int64)
    for n in range(len(addresses)):
        addresses[n] = cache + numbers[min(n, len(numbers) - 1)] * page_bytes
    return addresses


@routine
def prepare_piece(arguments: int, piece: int) -> None:
    """Normalise, clip and rotate some tokens' qkv, and store their keys and values."""
    own = read(arguments, AttentionCall, 0)
    heads, kv_heads, depth, half = own.heads, own.kv_heads, own.depth, own.rotary // 2
    width, size = (heads + 2 * kv_heads) * depth, 2 if own.cache_kind == F16 else 4
    tokens = range(piece * PREPARED_TOKENS, min((piece + 1) * PREPARED_TOKENS, own.tokens))
    for t in tokens:
        flat = floats(own.qkv + 4 * t * width, width)
        done = 0
        while own.q_norm and done < (heads + kv_heads) * depth:
            gain = floats(own.q_norm, own.q_norm_size) if done < heads * depth else floats(own.k_norm, own.k_norm_size)
            part = flat[done : done + len(gain)]
            rms_norm(part, gain, own.eps, part)
            done += len(gain)
        for h in range(kv_heads if own.v_norm else 0):
            part = flat[(heads + kv_heads + h) * depth :][:depth]
            rms_norm(part, floats(own.v_norm, depth), own.eps, part)
        if own.clip < np.inf:
            for i in range(width):
                flat[i] = min(max(flat[i], f32(-own.clip)), f32(own.clip))
        for h in range(heads + kv_heads):
            rotate_halves(address_of(flat) + 4 * h * depth, own.rotation + 4 * t * own.rotary, half)
    for h in range(kv_heads):
        for t in tokens:
            page, offset = divmod(np.int64(ints(own.slots, own.tokens)[t]), SPAN)
            keys, key = (
                own.cache + 2 * (page * kv_heads + h) * own.part_bytes,
                own.qkv + 4 * (t * width + (heads + h) * depth),
            )
            values, value = keys + own.part_bytes, key + 4 * kv_heads * depth
            for first in range(0, depth, SPAN):
                store_span(own.cache_kind, key + 4 * first, depth - first, keys + size * (first * SPAN + offset), 1)
                store_span(own.cache_kind, value + 4 * first, depth - first, values + size * (first + offset) * SPAN, 0)


@routine
def attention_piece(arguments: int, piece: int) -> None:
    """One KV head, for a few tokens of one sequence."""
    job = read(arguments, Tiled, 0)
    own = read(job.call, AttentionCall, 0)
    heads, depth, window, kind = own.heads, own.depth, own.window, own.cache_kind
    head, tile = piece // job.tile_count, read(job.tiles, QueryTile, job.tile_count - 1 - piece % job.tile_count)
    group, end, size = heads // own.kv_heads, tile.position + tile.queries, 2 if kind == F16 else 4
    pages = page_addresses(tile.pages, end, own.cache + 2 * own.part_bytes * head, 2 * own.part_bytes * own.kv_heads)
    rows = tile.queries * group
    memory, softmax = start_softmax(rows, depth)

    source = floats(own.qkv, (own.tokens, heads + 2 * own.kv_heads, depth))
    queries = np.empty((rows, depth), np.float32)
    for r in range(rows):
        query = source[tile.row + r // group, head * group + r % group]
        for i in range(depth):
            queries[r, i] = query[i] * f32(own.scale * LOG2_E)
        if own.sinks:
            floats(softmax.peaks, rows)[r] = floats(own.sinks, heads)[head * group + r % group] * f32(LOG2_E)
            floats(softmax.totals, rows)[r] = 1

    oldest = max(tile.position + 1 - window, 0) // SPAN * SPAN if window else 0
    for block in range(oldest // BLOCK * BLOCK, end, BLOCK):
        first = max(block, oldest)
        tokens, first_page = min(block + BLOCK, end) - first, first // SPAN
        for n in range(-(-tokens // SPAN)):
            keys, ahead = pages[first_page + n], pages[first_page + n + 2]
            for r in range(0, rows, SPAN_ROWS):
                height, scores = min(SPAN_ROWS, rows - r), softmax.scores + r * SCORE_STRIDE + 4 * n * SPAN
                score_tile(kind, height, address_of(queries) + 4 * r * depth, depth, keys, scores, SCORE_STRIDE, ahead)
        for token in range(tile.queries):
            stop = tile.position + token + 1 - first
            for r in range(token * group, (token + 1) * group):
                weigh_row(softmax, r, tokens, stop - window if window else 0, stop)
        add_values(
            softmax, kind, address_of(pages) + 8 * first_page, tokens, own.part_bytes, SPAN * SPAN * size, SPAN * size
        )

    result = floats(own.out, (own.tokens, heads, depth))
    for r in range(rows):
        finish_row(softmax, r, result[tile.row + r // group, head * group + r % group])
    keep_alive(queries, memory, pages)


@routine
def attend(arguments: int, _: int) -> None:
    own = read(arguments, AttentionCall, 0)
    numbers = own.tokens * own.heads * own.depth
    share(own.pool, own.prepare_piece, arguments, -(-own.tokens // PREPARED_TOKENS), ROW_COST * numbers)

    step = max(PIECE_ROWS * own.kv_heads // own.heads, 1)
    tiles, count, seen = np.empty((own.tokens, 4), np.int64), 0, 0
    for row, new, length, first_page in ints(own.sequences, (own.sequence_count, 4)):
        seen += np.int64(new) * length
        for done in range(0, new, step):
            tiles[count] = row + done, min(step, new - done), length - new + done, own.pages + 4 * first_page
            count += 1
    job = Tiled(call=arguments, tiles=address_of(tiles), tile_count=count)
    share(own.pool, own.attention_piece, on_stack(job), count * own.kv_heads, 4 * seen * own.heads * own.depth)
    keep_alive(tiles)
