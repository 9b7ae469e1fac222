"""Paged attention. For each KV head a page holds keys as [D, 32 tokens], then values as [D / 32, 32 tokens, 32]."""

from typing import NamedTuple

import numpy as np

from gpud.device.cpu.native import address_of, floats, ints, keep_alive, kernel, on_stack, pointer, read, routine
from gpud.device.cpu.rowwise import PIECE_TOKENS, ROW_COST, exp, piece_tokens, rms_norm
from gpud.device.cpu.simd import F16, SPAN, SPAN_ROWS, half_bits, reinterpret, span_tile
from gpud.device.cpu.thread_pool import share
from gpud.device.interface import PAGE_TOKENS

assert PAGE_TOKENS == SPAN, "a page's keys are one tile wide"
f32 = np.float32
HALF_MAX = f32(65504)
PIECE_ROWS = 32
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


@kernel
def store(kind: int, start: int, index: int, value: np.float32) -> None:
    if kind == F16:
        pointer(start, np.uint16)[index] = half_bits(min(max(value, -HALF_MAX), HALF_MAX))
    else:
        pointer(start, np.float32)[index] = value


@routine
def prepare_piece(arguments: int, piece: int) -> None:
    """Normalise, clip and rotate some tokens' qkv, and store their keys and values."""
    own = read(arguments, AttentionCall, 0)
    heads, kv_heads, depth, half = own.heads, own.kv_heads, own.depth, own.rotary // 2
    width = (heads + 2 * kv_heads) * depth
    for t in piece_tokens(piece, own.tokens):
        flat = floats(own.qkv + 4 * t * width, width)
        row, done = flat.reshape(-1, depth), 0
        while own.q_norm and done < (heads + kv_heads) * depth:
            gain = floats(own.q_norm, own.q_norm_size) if done < heads * depth else floats(own.k_norm, own.k_norm_size)
            part = flat[done : done + len(gain)]
            rms_norm(part, gain, own.eps, part)
            done += len(gain)
        if own.clip < np.inf:
            for i in range(width):
                flat[i] = min(max(flat[i], f32(-own.clip)), f32(own.clip))
        rotation = floats(own.rotation + 4 * t * own.rotary, own.rotary)
        cos, sin = rotation[:half], rotation[half:]
        for h in range(heads + kv_heads):
            low, high = row[h, :half], row[h, half:]
            for i in range(half):
                low[i], high[i] = low[i] * cos[i] - high[i] * sin[i], high[i] * cos[i] + low[i] * sin[i]
        page, offset = divmod(np.int64(ints(own.slots, own.tokens)[t]), SPAN)
        for h in range(kv_heads):
            keys = own.cache + 2 * (page * kv_heads + h) * own.part_bytes
            for i in range(depth):
                store(own.cache_kind, keys, i * SPAN + offset, row[heads + h, i])
            for start in range(0, depth, SPAN):
                part = row[heads + kv_heads + h, start : start + SPAN]
                for i in range(len(part)):
                    store(own.cache_kind, keys + own.part_bytes, (start + offset) * SPAN + i, part[i])


@kernel
def softmax(scores: np.ndarray, sink: np.float32) -> np.float32:
    """Replaces scores by their unnormalised weights, and returns the sum of those and the sink's."""
    # As integers, since LLVM vectorises no maximum of floats that may be NaN. Flipping makes negative ones sort too.
    bits, best = scores.view(np.int32), np.int32(-(2**31))
    for i in range(len(bits)):
        best = max(best, np.int32(bits[i] ^ ((bits[i] >> np.int32(31)) & np.int32(0x7FFFFFFF))))
    highest = reinterpret(np.int32(best ^ ((best >> np.int32(31)) & np.int32(0x7FFFFFFF))), np.float32)
    total: np.float32 = exp(sink - highest)
    for i in range(len(scores)):
        # The floor keeps products with values clear of subnormal numbers, which are slow.
        gap = scores[i] - highest
        scores[i] = exp(f32(-60) if gap < f32(-60) else gap)
        total += scores[i]
    return total


@routine
def attention_piece(arguments: int, piece: int) -> None:
    """One KV head, for a few tokens of one sequence."""
    job = read(arguments, Tiled, 0)
    own = read(job.call, AttentionCall, 0)
    heads, depth, window, kind = own.heads, own.depth, own.window, own.cache_kind
    tile, head = read(job.tiles, QueryTile, piece // own.kv_heads), piece % own.kv_heads
    group, end = heads // own.kv_heads, tile.position + tile.queries
    first_page = max(tile.position + 1 - window, 0) // SPAN if window else 0
    pages = ints(tile.pages, -(-end // SPAN))[first_page:]
    rows, base = tile.queries * group, first_page * SPAN
    page_bytes, cache = 2 * own.part_bytes * own.kv_heads, own.cache + 2 * own.part_bytes * head

    source = floats(own.qkv, (own.tokens, heads + 2 * own.kv_heads, depth))
    queries = np.empty((rows, depth), np.float32)
    for r in range(rows):
        query = source[tile.row + r // group, head * group + r % group]
        for i in range(depth):
            queries[r, i] = query[i] * f32(own.scale)

    scores = np.empty((rows, len(pages) * SPAN + 16), np.float32)
    stride = scores.strides[0]
    for n, page in enumerate(pages):
        keys, ahead = cache + page * page_bytes, cache + pages[min(n + 2, len(pages) - 1)] * page_bytes
        for r in range(0, rows, SPAN_ROWS):
            height, target = min(SPAN_ROWS, rows - r), address_of(scores[r, n * SPAN :])
            span_tile(kind, height, address_of(queries[r]), 4 * depth, keys, SPAN, depth, target, stride, 0, ahead)

    totals = np.empty(rows, np.float32)
    for r in range(rows):
        stop = tile.position + r // group + 1 - base
        start = max(stop - window, 0) if window else 0
        sink = floats(own.sinks, heads)[head * group + r % group] if own.sinks else f32(-np.inf)
        totals[r] = softmax(scores[r, start:stop], sink)
        scores[r, :start] = 0
        scores[r, stop:] = 0

    spans = -(-depth // SPAN)
    sums = np.empty((rows, spans * SPAN), np.float32)
    for n, page in enumerate(pages):
        count = min(SPAN, end - base - n * SPAN)
        for span in range(spans):
            part = cache + own.part_bytes + span * own.part_bytes // spans
            values, ahead = part + page * page_bytes, part + pages[min(n + 2, len(pages) - 1)] * page_bytes
            for r in range(0, rows, SPAN_ROWS):
                height, target = min(SPAN_ROWS, rows - r), address_of(sums[r, span * SPAN :])
                shares = address_of(scores[r, n * SPAN :])
                span_tile(kind, height, shares, stride, values, SPAN, count, target, sums.strides[0], n, ahead)

    result = floats(own.out, (own.tokens, heads, depth))
    for r in range(rows):
        target_row = result[tile.row + r // group, head * group + r % group]
        for i in range(depth):
            target_row[i] = sums[r, i] / totals[r]
    keep_alive(queries, scores)


@routine
def attend(arguments: int, _: int) -> None:
    own = read(arguments, AttentionCall, 0)
    numbers = own.tokens * own.heads * own.depth
    share(own.pool, own.prepare_piece, arguments, -(-own.tokens // PIECE_TOKENS), ROW_COST * numbers)

    step = max(PIECE_ROWS * own.kv_heads // own.heads, 1)
    tiles, count, seen = np.empty((own.tokens, 4), np.int64), 0, 0
    for row, new, length, first_page in ints(own.sequences, (own.sequence_count, 4)):
        seen += np.int64(new) * length
        for done in range(0, new, step):
            tiles[count] = row + done, min(step, new - done), length - new + done, own.pages + 4 * first_page
            count += 1
    job = Tiled(call=arguments, tiles=address_of(tiles))
    share(own.pool, own.attention_piece, on_stack(job), count * own.kv_heads, 4 * seen * own.heads * own.depth)
    keep_alive(tiles)
