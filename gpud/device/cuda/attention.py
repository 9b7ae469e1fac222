"""Paged attention. The cache is [pages, KV_HEADS, keys or values, PAGE, STRIDE], where STRIDE is DEPTH padded."""

import triton
import triton.language as tl

from gpud.device.interface import PAGE_TOKENS

PAGE = tl.constexpr(PAGE_TOKENS)
MAX_SPLITS = tl.constexpr(32)


@triton.jit
def _move_heads(
    source: tl.tensor,
    target: tl.tensor,
    norm: tl.tensor,
    rotation: tl.tensor,
    eps: tl.tensor,
    clip: tl.tensor,
    COUNT: tl.constexpr,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
    PER_HEAD: tl.constexpr,
) -> None:
    """Normalise, clip and rotate a token's COUNT heads on their way to `target`, where they lie STEP apart."""
    HALF: tl.constexpr = DEPTH // 2
    h = tl.arange(0, triton.next_power_of_2(COUNT))[:, None]
    i = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    inside = (h < COUNT) & (i < HALF)
    low, high = tl.load(source + h * DEPTH + i, inside, 0.0), tl.load(source + h * DEPTH + HALF + i, inside, 0.0)
    if norm is not None:
        squares = tl.sum(low * low + high * high, 1, keep_dims=True) / DEPTH
        scale = tl.rsqrt((squares if PER_HEAD else tl.sum(squares) / COUNT) + eps)
        gains = norm + h * (0 if PER_HEAD else DEPTH) + i
        low *= scale * tl.load(gains, inside)
        high *= scale * tl.load(gains + HALF, inside)
    low = tl.clamp(low, -clip, clip, tl.PropagateNan.ALL)
    high = tl.clamp(high, -clip, clip, tl.PropagateNan.ALL)
    if rotation is not None:
        cos, sin = tl.load(rotation + i, i < HALF), tl.load(rotation + HALF + i, i < HALF)
        low, high = low * cos - high * sin, high * cos + low * sin
    tl.store(target + h * STEP + i, low, inside)
    tl.store(target + h * STEP + HALF + i, high, inside)


@triton.jit
def prepare(
    qkv: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    rotation: tl.tensor,
    slots: tl.tensor,
    eps: tl.tensor,
    clip: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    STRIDE: tl.constexpr,
    PER_HEAD: tl.constexpr,
) -> None:
    """Three programs for each token: one writes its queries, and the others its keys and values."""
    t, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    qkv += t * (HEADS + 2 * KV_HEADS) * DEPTH
    rotation += t * DEPTH
    slot = tl.load(slots + t).to(tl.int64)
    STEP: tl.constexpr = 2 * PAGE * STRIDE
    keys = cache + slot // PAGE * (KV_HEADS * STEP) + slot % PAGE * STRIDE
    if part == 0:
        _move_heads(qkv, queries + t * HEADS * DEPTH, q_norm, rotation, eps, clip, HEADS, DEPTH, DEPTH, PER_HEAD)
    elif part == 1:
        _move_heads(qkv + HEADS * DEPTH, keys, k_norm, rotation, eps, clip, KV_HEADS, DEPTH, STEP, PER_HEAD)
    else:
        values = qkv + (HEADS + KV_HEADS) * DEPTH
        _move_heads(values, keys + PAGE * STRIDE, None, None, eps, clip, KV_HEADS, DEPTH, STEP, PER_HEAD)


@triton.jit
def attend(
    queries: tl.tensor,
    cache: tl.tensor,
    sequences: tl.tensor,
    pages: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    splits: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    STRIDE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """BM query rows (tokens by the heads of a group) of one sequence and KV head, against a split of its context.

    out is [T, HEADS, splits, DEPTH]. With several splits, `log_sums` tells `merge` how to weigh them.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # the longest rows start first
    head, split = tl.program_id(1) // splits, tl.program_id(1) % splits
    sequences += 4 * tl.program_id(2)
    first_row, new, length = tl.load(sequences), tl.load(sequences + 1), tl.load(sequences + 2)
    pages += tl.load(sequences + 3)
    if tile * BM < new * GROUP:
        r, d = tile * BM + tl.arange(0, BM), tl.arange(0, triton.next_power_of_2(STRIDE))
        live, positions = r < new * GROUP, length - new + r // GROUP
        rows = (first_row + r // GROUP).to(tl.int64) * HEADS + head * GROUP + r % GROUP
        q = tl.load(queries + rows[:, None] * DEPTH + d[None, :], live[:, None] & (d < DEPTH)[None, :], 0.0)

        start = tl.maximum(length - new + tile * BM // GROUP + 1 - window, 0) // BN * BN
        end = tl.minimum(length - new + tl.cdiv(tile * BM + BM, GROUP), length)
        share = tl.cdiv(end - start, splits * BN) * BN
        start += split * share
        end = tl.minimum(end, start + share)

        highest = tl.full([BM], -1e30, tl.float32)
        total = tl.zeros([BM], tl.float32)
        sums = tl.zeros(q.shape, tl.float32)
        for done in range(start, end, BN):
            n = done + tl.arange(0, BN)
            page = tl.load(pages + n // PAGE, n < end, 0).to(tl.int64)
            at = cache + (((page * KV_HEADS + head) * 2 * PAGE + n % PAGE) * STRIDE)[:, None] + d[None, :]
            stored = (n < end)[:, None] & (d < DEPTH)[None, :]
            scores = tl.dot(q, tl.trans(tl.load(at, stored, 0.0))) * (scale * 1.4426950408889634)
            age = positions[:, None] - n[None, :]
            scores = tl.where((age >= 0) & (age < window), scores, float("-inf"))
            higher = tl.maximum(highest, tl.max(scores, 1))
            shares, decay = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
            total = total * decay + tl.sum(shares, 1)
            sums = tl.dot(shares.to(q.dtype), tl.load(at + PAGE * STRIDE, stored, 0.0), sums * decay[:, None])
            highest = higher

        rows = rows * splits + split
        total = tl.maximum(total, 1e-30, tl.PropagateNan.ALL)  # a split may be empty
        tl.store(out + rows[:, None] * DEPTH + d[None, :], sums / total[:, None], live[:, None] & (d < DEPTH)[None, :])
        if log_sums is not None:
            tl.store(log_sums + rows, highest + tl.log2(total), live)


@triton.jit
def merge(parts: tl.tensor, log_sums: tl.tensor, splits: tl.tensor, out: tl.tensor, DEPTH: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    s, d = tl.arange(0, MAX_SPLITS), tl.arange(0, triton.next_power_of_2(DEPTH))
    logs = tl.load(log_sums + row * splits + s, s < splits, float("-inf"))
    values = tl.load(
        parts + (row * splits + s)[:, None] * DEPTH + d[None, :], (s < splits)[:, None] & (d < DEPTH)[None, :], 0.0
    )
    shares = tl.exp2(logs - tl.max(logs))
    tl.store(out + row * DEPTH + d, tl.sum(values * shares[:, None], 0) / tl.sum(shares), d < DEPTH)
