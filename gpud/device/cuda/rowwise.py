"""Kernels that treat each token on its own. A BLOCK is a power of two that covers a row."""

import triton
import triton.language as tl


@triton.jit
def gather(
    table: tl.tensor, rows: tl.tensor, scale: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """out[t] = scale * table[rows[t]], in out's dtype. Without `rows`, a conversion."""
    t = tl.program_id(0).to(tl.int64)
    row = t if rows is None else tl.load(rows + t).to(tl.int64)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(table + row * WIDTH + i, i < WIDTH).to(tl.float32)
    tl.store(out + t * WIDTH + i, values * scale, i < WIDTH)


@triton.jit
def add_norm(
    x: tl.tensor,
    delta: tl.tensor,
    scale: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + i, i < WIDTH
    gains = tl.load(gain + i, inside)
    values = tl.load(x + at, inside, 0.0)
    if delta is not None:
        values += scale * tl.load(delta + at, inside, 0.0)
        tl.store(x + at, values, inside)
    tl.store(out + at, values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * gains, inside)


@triton.jit
def route(
    logits: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    tally: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SCORING: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    t, expert = tl.program_id(0), tl.arange(0, BLOCK)
    row = tl.load(logits + t * EXPERTS + expert, expert < EXPERTS, float("-inf"))
    # Integers in the order of the floats. Even among NaNs, each pick is then a distinct, valid expert.
    bits = row.to(tl.int32, bitcast=True)
    keys = tl.where(expert < EXPERTS, tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), -0x7FFFFFFE), -0x7FFFFFFF)
    rank = tl.full([BLOCK], TOP_K, tl.int32)
    for k in tl.static_range(TOP_K):
        picked = expert == tl.min(tl.where(keys == tl.max(keys), expert, BLOCK))
        rank = tl.where(picked, k, rank)
        keys = tl.where(picked, -0x7FFFFFFF, keys)
    if SCORING == "sigmoid":
        scores = tl.sigmoid(row)
    else:
        scores = tl.exp(row - tl.max(row))
        scores /= tl.sum(scores if SCORING == "softmax" else tl.where(rank < TOP_K, scores, 0.0))
    tl.store(ids + t * TOP_K + rank, expert, rank < TOP_K)
    tl.store(weights + t * TOP_K + rank, scores, rank < TOP_K)
    if tally is not None:
        tl.atomic_add(tally + expert, 1, rank < TOP_K, sem="relaxed")
