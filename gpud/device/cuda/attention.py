"""Paged attention. The cache is [pages, KV_HEADS, keys or values, PAGE, STRIDE], where STRIDE is DEPTH padded."""

import triton
import triton.language as tl

from gpud.device.cuda.chain import follow
from gpud.device.cuda.products import PRECISION
from gpud.device.interface import PAGE_TOKENS

PAGE = tl.constexpr(PAGE_TOKENS)
MAX_SPLITS = tl.constexpr(32)
_LOG2_E = tl.constexpr(1.4426950408889634)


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
    ROTARY: tl.constexpr,
    STEP: tl.constexpr,
    PER_HEAD: tl.constexpr,
) -> None:
    """Normalise, clip and rotate a token's COUNT heads on their way to `target`, where they lie STEP apart."""
    HALF: tl.constexpr = DEPTH // 2
    h = tl.arange(0, triton.next_power_of_2(COUNT))[:, None]
    i = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    inside = (h < COUNT) & (i < HALF)
    # Each number is paired with the one that it turns with. Those past the first ROTARY are paired too, and turn by 0.
    TURNS: tl.constexpr = ROTARY // 2
    if ROTARY == DEPTH:
        first, second = i, HALF + i
    else:
        first, second = tl.where(i < TURNS, i, TURNS + i), tl.where(i < TURNS, TURNS + i, HALF + i)
    low, high = tl.load(source + h * DEPTH + first, inside, 0.0), tl.load(source + h * DEPTH + second, inside, 0.0)
    if norm is not None:
        squares = tl.sum(low * low + high * high, 1, keep_dims=True) / DEPTH
        scale = tl.rsqrt((squares if PER_HEAD else tl.sum(squares) / COUNT) + eps)
        gains = norm + h * (0 if PER_HEAD else DEPTH)
        low *= scale * tl.load(gains + first, inside)
        high *= scale * tl.load(gains + second, inside)
    low = tl.clamp(low, -clip, clip, tl.PropagateNan.ALL)
    high = tl.clamp(high, -clip, clip, tl.PropagateNan.ALL)
    if rotation is not None:
        cos, sin = tl.load(rotation + i, i < TURNS, 1.0), tl.load(rotation + TURNS + i, i < TURNS, 0.0)
        low, high = low * cos - high * sin, high * cos + low * sin
    tl.store(target + h * STEP + first, low, inside)
    tl.store(target + h * STEP + second, high, inside)


@triton.jit
def prepare(
    qkv: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    v_norm: tl.tensor,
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
    ROTARY: tl.constexpr,
    PER_HEAD: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Three programs for each token: one writes its queries, and the others its keys and values."""
    follow(CHAINED)
    t, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    qkv += t * (HEADS + 2 * KV_HEADS) * DEPTH
    rotation += t * ROTARY
    slot = tl.load(slots + t).to(tl.int64)
    STEP: tl.constexpr = 2 * PAGE * STRIDE
    keys = cache + slot // PAGE * (KV_HEADS * STEP) + slot % PAGE * STRIDE
    if part == 0:
        _move_heads(
            qkv, queries + t * HEADS * DEPTH, q_norm, rotation, eps, clip, HEADS, DEPTH, ROTARY, DEPTH, PER_HEAD
        )
    elif part == 1:
        _move_heads(qkv + HEADS * DEPTH, keys, k_norm, rotation, eps, clip, KV_HEADS, DEPTH, ROTARY, STEP, PER_HEAD)
    else:
        values = qkv + (HEADS + KV_HEADS) * DEPTH
        _move_heads(values, keys + PAGE * STRIDE, v_norm, None, eps, clip, KV_HEADS, DEPTH, DEPTH, STEP, True)


@triton.jit
def attend(
    queries: tl.tensor,
    cache: tl.tensor,
    sequences: tl.tensor,
    pages: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    splits: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    STRIDE: tl.constexpr,
    EXTRA: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """BM query rows (tokens by the heads of a group) of one sequence and KV head, against a split of its context.

    out is [T, HEADS, splits, DEPTH]. With several splits, `log_sums` tells `merge` how to weigh them.
    In latent attention, queries and keys are EXTRA longer than DEPTH, and the start of a key is also its value.
    """
    follow(CHAINED)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # the longest rows start first
    head, split = tl.program_id(1) // splits, tl.program_id(1) % splits
    sequences += 4 * tl.program_id(2)
    first_row, new, length = tl.load(sequences), tl.load(sequences + 1), tl.load(sequences + 2)
    pages += tl.load(sequences + 3)
    if tile * BM < new * GROUP:
        r, d = tile * BM + tl.arange(0, BM), tl.arange(0, triton.next_power_of_2((DEPTH + 31) // 32 * 32))
        live, positions = r < new * GROUP, length - new + r // GROUP
        rows = (first_row + r // GROUP).to(tl.int64) * HEADS + head * GROUP + r % GROUP
        query = queries + rows[:, None] * (DEPTH + EXTRA)
        q = tl.load(query + d[None, :], live[:, None] & (d < DEPTH)[None, :], 0.0)
        if EXTRA:
            e = tl.arange(0, triton.next_power_of_2((EXTRA + 31) // 32 * 32))[None, :]
            q_extra = tl.load(query + DEPTH + e, live[:, None] & (e < EXTRA), 0.0)

        oldest = tl.maximum(length - new + tile * BM // GROUP + 1 - window, 0)  # earlier pages may be another's by now
        start = oldest // BN * BN
        end = tl.minimum(length - new + tl.cdiv(tile * BM + BM, GROUP), length)
        share = tl.cdiv(end - start, splits * BN) * BN
        start += split * share
        end = tl.minimum(end, start + share)

        highest = tl.full([BM], -1e30, tl.float32)
        total = tl.zeros([BM], tl.float32)
        if sinks is not None:
            highest = tl.where(split == 0, tl.load(sinks + head * GROUP + r % GROUP) * _LOG2_E, highest)
            total += (split == 0).to(tl.float32)
        sums = tl.zeros(q.shape, tl.float32)
        for done in range(start, end, BN):
            n = done + tl.arange(0, BN)
            page = tl.load(pages + n // PAGE, n < end, 0).to(tl.int64)
            at = cache + (((page * KV_HEADS + head) * (1 if EXTRA else 2) * PAGE + n % PAGE) * STRIDE)[:, None]
            stored = ((n >= oldest) & (n < end))[:, None] & (d < DEPTH)[None, :]
            keys = tl.load(at + d[None, :], stored, 0.0)
            scores = tl.dot(q, tl.trans(keys), None, PRECISION)
            if EXTRA:
                extra = tl.load(at + DEPTH + e, (n < end)[:, None] & (e < EXTRA), 0.0)
                scores = tl.dot(q_extra, tl.trans(extra), scores, PRECISION)
            scores *= scale * _LOG2_E
            age = positions[:, None] - n[None, :]
            scores = tl.where((age >= 0) & (age < window), scores, float("-inf"))
            higher = tl.maximum(highest, tl.max(scores, 1))
            shares, decay = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
            total = total * decay + tl.sum(shares, 1)
            values = keys if EXTRA else tl.load(at + d[None, :] + PAGE * STRIDE, stored, 0.0)
            sums = tl.dot(shares.to(q.dtype), values, sums * decay[:, None], PRECISION)
            highest = higher

        rows = rows * splits + split
        total = tl.maximum(total, 1e-30, tl.PropagateNan.ALL)  # a split may be empty
        tl.store(out + rows[:, None] * DEPTH + d[None, :], sums / total[:, None], live[:, None] & (d < DEPTH)[None, :])
        if log_sums is not None:
            tl.store(log_sums + rows, highest + tl.log2(total), live)


@triton.jit
def merge(
    parts: tl.tensor, log_sums: tl.tensor, splits: tl.tensor, out: tl.tensor, DEPTH: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    follow(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    s, d = tl.arange(0, MAX_SPLITS), tl.arange(0, triton.next_power_of_2(DEPTH))
    logs = tl.load(log_sums + row * splits + s, s < splits, float("-inf"))
    values = tl.load(
        parts + (row * splits + s)[:, None] * DEPTH + d[None, :], (s < splits)[:, None] & (d < DEPTH)[None, :], 0.0
    )
    shares = tl.exp2(logs - tl.max(logs))
    tl.store(out + row * DEPTH + d, tl.sum(values * shares[:, None], 0) / tl.sum(shares), d < DEPTH)
