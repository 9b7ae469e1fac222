"""Paged attention. For each KV head a page holds keys as [D, 32 tokens], then values as [D / 32, 32 tokens, 32]."""

import numpy as np
from numba import carray

from gpud.device.cpu.native import address_of, keep_alive, kernel, long_kernel, pointer, task
from gpud.device.cpu.rowwise import exp, rms_norm
from gpud.device.cpu.simd import F16, SPAN, SPAN_ROWS, half_bits, reinterpret, span_tile
from gpud.device.cpu.thread_pool import share
from gpud.device.interface import PAGE_TOKENS

assert PAGE_TOKENS == SPAN, "a page's keys are one tile wide"
f32 = np.float32
HALF_MAX = f32(65504)
PIECE_ROWS = 32
"""Query rows, over tokens and the heads of a group, that share each pass over the cache."""


@kernel
def store(kind: int, start: int, index: int, value: np.float32) -> None:
    if kind == F16:
        pointer(start, np.uint16)[index] = half_bits(min(max(value, -HALF_MAX), HALF_MAX))
    else:
        pointer(start, np.float32)[index] = value


@kernel
def prepare(
    qkv: np.ndarray,
    heads: int,
    q_norm: np.ndarray,
    k_norm: np.ndarray,
    eps: float,
    clip: float,
    rotation: np.ndarray,
    slots: np.ndarray,
    kind: int,
    cache: np.ndarray,
) -> None:
    """Normalise, clip and rotate qkv [T, heads + 2 * kv_heads, D] in place. cache is bytes [pages, kv_heads, 2, *]."""
    kv_heads, depth, half = cache.shape[1], qkv.shape[2], rotation.shape[1] // 2
    for t in range(len(qkv)):
        row, flat = qkv[t], qkv[t].reshape(-1)
        done = 0
        while len(q_norm) and done < (heads + kv_heads) * depth:
            gain = q_norm if done < heads * depth else k_norm
            part = flat[done : done + len(gain)]
            rms_norm(part, gain, eps, part)
            done += len(gain)
        if clip < np.inf:
            for i in range(len(flat)):
                flat[i] = min(max(flat[i], f32(-clip)), f32(clip))
        cos, sin = rotation[t, :half], rotation[t, half:]
        for h in range(heads + kv_heads):
            low, high = row[h, :half], row[h, half:]
            for i in range(half):
                low[i], high[i] = low[i] * cos[i] - high[i] * sin[i], high[i] * cos[i] + low[i] * sin[i]
        page, offset = divmod(slots[t], SPAN)
        for h in range(kv_heads):
            keys, values = address_of(cache[page, h, 0]), address_of(cache[page, h, 1])
            for i in range(depth):
                store(kind, keys, i * SPAN + offset, row[heads + h, i])
            for start in range(0, depth, SPAN):
                part = row[heads + kv_heads + h, start : start + SPAN]
                for i in range(len(part)):
                    store(kind, values, (start + offset) * SPAN + i, part[i])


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


@task
def attention_piece(arguments: int, piece: int) -> None:
    """One KV head, for a few tokens of one sequence."""
    kind, qkv, heads, kv_heads, depth, scale, window, sinks, cache, half_page, tiles, out = carray(
        pointer(arguments, np.int64), 12
    )
    tile, head = divmod(piece, kv_heads)
    row, tokens, position, page_list = carray(pointer(tiles + 32 * tile, np.int64), 4)
    group, end = heads // kv_heads, position + tokens
    first_page = max(position + 1 - window, 0) // SPAN if window else 0
    pages = carray(pointer(page_list, np.int32), -(-end // SPAN))[first_page:]
    rows, base = tokens * group, first_page * SPAN
    page_bytes, cache = 2 * half_page * kv_heads, cache + 2 * half_page * head

    source = carray(pointer(qkv, np.float32), (row + tokens, heads + 2 * kv_heads, depth))
    queries = np.empty((rows, depth), np.float32)
    for r in range(rows):
        query = source[row + r // group, head * group + r % group]
        for i in range(depth):
            queries[r, i] = query[i] * f32(reinterpret(scale, np.float64))

    scores = np.empty((rows, len(pages) * SPAN + 16), np.float32)
    stride = scores.strides[0]
    for n, page in enumerate(pages):
        keys, ahead = cache + page * page_bytes, cache + pages[min(n + 2, len(pages) - 1)] * page_bytes
        for r in range(0, rows, SPAN_ROWS):
            height, target = min(SPAN_ROWS, rows - r), address_of(scores[r, n * SPAN :])
            span_tile(kind, height, address_of(queries[r]), 4 * depth, keys, SPAN, depth, target, stride, 0, ahead)

    totals = np.empty(rows, np.float32)
    for r in range(rows):
        stop = position + r // group + 1 - base
        start = max(stop - window, 0) if window else 0
        sink = pointer(sinks, np.float32)[head * group + r % group] if sinks else f32(-np.inf)
        totals[r] = softmax(scores[r, start:stop], sink)
        scores[r, :start] = 0
        scores[r, stop:] = 0

    spans = -(-depth // SPAN)
    sums = np.empty((rows, spans * SPAN), np.float32)
    for n, page in enumerate(pages):
        count = min(SPAN, end - base - n * SPAN)
        for span in range(spans):
            part = cache + half_page + span * half_page // spans
            values, ahead = part + page * page_bytes, part + pages[min(n + 2, len(pages) - 1)] * page_bytes
            for r in range(0, rows, SPAN_ROWS):
                height, target = min(SPAN_ROWS, rows - r), address_of(sums[r, span * SPAN :])
                shares = address_of(scores[r, n * SPAN :])
                span_tile(kind, height, shares, stride, values, SPAN, count, target, sums.strides[0], n, ahead)

    result = carray(pointer(out, np.float32), (row + tokens, heads, depth))
    for r in range(rows):
        target_row = result[row + r // group, head * group + r % group]
        for i in range(depth):
            target_row[i] = sums[r, i] / totals[r]
    keep_alive(queries, scores)


@long_kernel
def attend(
    board: int,
    piece: int,
    qkv: np.ndarray,
    scale: float,
    window: int,
    sinks: np.ndarray,
    kind: int,
    cache: np.ndarray,
    sequences: np.ndarray,
    pages: np.ndarray,
    out: np.ndarray,
) -> None:
    """out [T, heads, D], from the queries that `prepare` left in qkv."""
    (tokens, heads, depth), kv_heads = out.shape, cache.shape[1]
    step = max(PIECE_ROWS * kv_heads // heads, 1)
    tiles, count, seen = np.empty((tokens, 4), np.int64), 0, 0
    for row, new, length, first_page in sequences:
        seen += np.int64(new) * length
        for done in range(0, new, step):
            tiles[count] = row + done, min(step, new - done), length - new + done, address_of(pages[first_page:])
            count += 1
    sizes = (heads, kv_heads, depth, reinterpret(scale, np.int64), window, address_of(sinks) if len(sinks) else 0)
    arguments = np.array(
        (kind, address_of(qkv), *sizes, address_of(cache), cache.shape[3], address_of(tiles), address_of(out))
    )
    share(board, piece, address_of(arguments), count * kv_heads, 2 * seen * heads * depth)
    keep_alive(arguments, tiles)
