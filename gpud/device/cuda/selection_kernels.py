"""The kernels that pick blocks, and attend to those alone. `count` is the number of the batch's sequences."""

import triton
import triton.language as tl

from gpud.device.cuda.chain import follow
from gpud.device.cuda.products import PRECISION
from gpud.device.cuda.row_kernels import as_stored, place_of, recent_rows, row_numbers

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def score(
    queries: tl.tensor,
    weights: tl.tensor,
    keys: tl.tensor,
    sequences: tl.tensor,
    count: tl.tensor,
    pages: tl.tensor,
    first_row: tl.tensor,
    scores: tl.tensor,
    most_blocks: tl.tensor,
    HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    STRIDE: tl.constexpr,
    WEIGHT_WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    PICKED: tl.constexpr,
    BH: tl.constexpr,
    BN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A token's programs take turns at BN of its blocks."""
    follow(CHAINED)
    t = first_row + tl.program_id(1)
    at, position = place_of(sequences, count, t)
    blocks = (position + 1) // SPAN
    if blocks > PICKED:
        pages += tl.load(sequences + at + 3)
        h, d = tl.arange(0, BH)[:, None], tl.arange(0, triton.next_power_of_2(STRIDE))[None, :]
        q = tl.load(queries + (t.to(tl.int64) * HEADS + h) * DEPTH + d, (h < HEADS) & (d < DEPTH), 0.0)
        q = as_stored(q, keys.dtype.element_ty)
        head_weights = 1.0
        if weights is not None:
            head_weights = tl.load(weights + (t.to(tl.int64) + 1) * WEIGHT_WIDTH - HEADS + h, h < HEADS, 0.0)
        for done in range(tl.program_id(0) * BN, blocks, tl.num_programs(0) * BN):
            n = done + tl.arange(0, BN)
            rows = keys + row_numbers(pages, n, n < blocks, SPAN)[:, None] * STRIDE
            products = tl.dot(q, tl.trans(tl.load(rows + d, (n < blocks)[:, None] & (d < DEPTH), 0.0)), None, PRECISION)
            sums = tl.sum(tl.maximum(products, 0.0) * head_weights, 0)
            tl.store(scores + tl.program_id(1).to(tl.int64) * most_blocks + n, sums, n < blocks)


@triton.jit
def _ranks(scores: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Numbers below 2 ** 32 that are in the floats' order. Both zeros have the same."""
    bits = tl.load(scores, live, 0.0).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64) + 0x7FFFFFFF + 1


@triton.jit
def pick(
    scores: tl.tensor,
    most_blocks: tl.tensor,
    sequences: tl.tensor,
    count: tl.tensor,
    first_row: tl.tensor,
    out: tl.tensor,
    SPAN: tl.constexpr,
    PICKED: tl.constexpr,
    BN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Finds the rank of a token's last block that is picked, a byte at a time, and then collects the blocks."""
    follow(CHAINED)
    t, lanes, byte = first_row + tl.program_id(0), tl.arange(0, BN), tl.arange(0, 256)
    _, position = place_of(sequences, count, t)
    blocks = (position + 1) // SPAN
    scores += tl.program_id(0).to(tl.int64) * most_blocks
    out += t.to(tl.int64) * PICKED
    if blocks <= PICKED:
        for done in range(0, blocks, BN):
            tl.store(out + done + lanes, done + lanes, done + lanes < blocks)
    else:
        threshold, wanted = tl.full([], 0, tl.int64), tl.full([], PICKED, tl.int32)
        for known in range(4):
            counts = tl.zeros([256], tl.int32)
            for done in range(0, blocks, BN):
                live = done + lanes < blocks
                leading = _ranks(scores + done + lanes, live) >> (24 - 8 * known)
                counts += tl.histogram((leading & 255).to(tl.int32), 256, live & (leading >> 8 == threshold))
            above = tl.sum(counts) - tl.cumsum(counts)
            found = tl.min(tl.where(above < wanted, byte, 255))
            wanted -= tl.sum(tl.where(byte == found, above, 0))
            threshold = threshold * 256 + found
        written = 0
        for done in range(0, blocks, BN):
            live = done + lanes < blocks
            ranks = _ranks(scores + done + lanes, live)
            ties = (live & (ranks == threshold)).to(tl.int32)
            taken = (live & (ranks > threshold)) | ((ties > 0) & (tl.cumsum(ties) <= wanted))
            tl.store(out + written + tl.cumsum(taken.to(tl.int32)) - 1, done + lanes, taken)
            written += tl.sum(taken.to(tl.int32))
            wanted -= tl.sum(ties)


@triton.jit
def _weigh(
    scores: tl.tensor, live: tl.tensor, values: tl.tensor, highest: tl.tensor, total: tl.tensor, sums: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A step of the running softmax."""
    scores = tl.where(live[None, :], scores, float("-inf"))
    higher = tl.maximum(highest, tl.max(scores, 1))
    shares, decay = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
    sums = tl.dot(shares.to(values.dtype), values, sums * decay[:, None], PRECISION)
    return higher, total * decay + tl.sum(shares, 1), sums


@triton.jit
def attend_picked(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    picks: tl.tensor,
    recent: tl.tensor,
    history: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    sequences: tl.tensor,
    count: tl.tensor,
    pages: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    EXTRA: tl.constexpr,
    STRIDE: tl.constexpr,
    SPAN: tl.constexpr,
    PICKED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    WINDOW: tl.constexpr,
    DTYPE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """BM heads of one token and KV head. Its splits take turns at BN rows, and leave what `attention.attend`'s do.

    Queries and keys are EXTRA longer than DEPTH. One pick stands for BLOCK_ROWS rows.
    """
    follow(CHAINED)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TILES: tl.constexpr = (GROUP + BM - 1) // BM
    t, kv_head, split, splits = tl.program_id(0), tl.program_id(1) // TILES, tl.program_id(2), tl.num_programs(2)
    at, position = place_of(sequences, count, t)
    r = tl.program_id(1) % TILES * BM + tl.arange(0, BM)
    d = tl.arange(0, triton.next_power_of_2((DEPTH + 31) // 32 * 32))[None, :]
    rows, is_head = t.to(tl.int64) * HEADS + kv_head * GROUP + r, r < GROUP
    query = queries + rows[:, None] * (DEPTH + EXTRA)
    q = as_stored(tl.load(query + d, is_head[:, None] & (d < DEPTH), 0.0), DTYPE)
    if EXTRA:
        e = tl.arange(0, triton.next_power_of_2((EXTRA + 31) // 32 * 32))[None, :]
        q_extra = as_stored(tl.load(query + DEPTH + e, is_head[:, None] & (e < EXTRA), 0.0), DTYPE)

    highest, total, sums = tl.full([BM], -1e30, tl.float32), tl.zeros([BM], tl.float32), tl.zeros(q.shape, tl.float32)
    if sinks is not None:
        highest = tl.where(split == 0, tl.load(sinks + kv_head * GROUP + r, is_head, 0.0) * _LOG2_E, highest)
        total += (split == 0).to(tl.float32)
    if recent is not None:
        seen = tl.minimum(position + 1, WINDOW)
        for done in tl.range(split * BN, seen, splits * BN, num_stages=1):
            n = done + tl.arange(0, BN)
            near = recent_rows(sequences + at, states + at, position - n, recent, history, DEPTH, WINDOW, DEPTH)
            both = as_stored(tl.load(near[:, None] + d, (n < seen)[:, None] & (d < DEPTH), 0.0), DTYPE)
            scores = tl.dot(q, tl.trans(both), None, PRECISION) * (scale * _LOG2_E)
            highest, total, sums = _weigh(scores, n < seen, both, highest, total, sums)
    if keys is not None:
        pages += tl.load(sequences + at + 3)
        blocks, unfinished = (position + 1) // SPAN // BLOCK_ROWS, (position + 1) // SPAN % BLOCK_ROWS
        picked = blocks if picks is None else tl.minimum(blocks, PICKED)
        end = picked * BLOCK_ROWS + unfinished
        for done in range(split * BN, end, splits * BN):
            n = done + tl.arange(0, BN)
            block, live = n // BLOCK_ROWS, n < end
            if picks is not None:
                block = tl.load(picks + t.to(tl.int64) * PICKED + block, block < picked, blocks)
            start = row_numbers(pages, block * BLOCK_ROWS + n % BLOCK_ROWS, live, SPAN)[:, None] * STRIDE
            start += kv_head * (DEPTH + EXTRA)
            k = tl.load(keys + start + d, live[:, None] & (d < DEPTH), 0.0)
            scores = tl.dot(q, tl.trans(k), None, PRECISION)
            if EXTRA:
                extra = tl.load(keys + start + DEPTH + e, live[:, None] & (e < EXTRA), 0.0)
                scores = tl.dot(q_extra, tl.trans(extra), scores, PRECISION)
            v = k if values is None else tl.load(values + start + d, live[:, None] & (d < DEPTH), 0.0)
            highest, total, sums = _weigh(scores * (scale * _LOG2_E), live, v, highest, total, sums)

    rows = rows * splits + split
    total = tl.maximum(total, 1e-30, tl.PropagateNan.ALL)  # a split may be empty
    tl.store(out + rows[:, None] * DEPTH + d, sums / total[:, None], is_head[:, None] & (d < DEPTH))
    if log_sums is not None:
        tl.store(log_sums + rows, highest + tl.log2(total), is_head)
