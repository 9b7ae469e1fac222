"""What latent attention adds. Its cache is [pages, PAGE, STRIDE]: each token's latent vector, then its rotated key."""

import triton
import triton.language as tl

from gpud.device.cuda import products
from gpud.device.cuda.chain import follow


@triton.jit
def head_linear(
    x: tl.tensor,
    w: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    X_WIDTH: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """out[t, h, :ROWS] = w[h] @ x[t, h, :DEPTH]"""
    follow(CHAINED)
    n, t = tl.program_id(0) * BN + tl.arange(0, BN), tl.program_id(1) * BM + tl.arange(0, BM)
    head = tl.program_id(2)
    rows = t.to(tl.int64) * HEADS + head
    total = products.plain(x, rows, t < tokens, w, head * ROWS + tl.minimum(n, ROWS - 1), X_WIDTH, DEPTH, BK)
    tl.store(out + rows[:, None] * OUT_WIDTH + n[None, :], total, (t < tokens)[:, None] & (n < ROWS)[None, :])


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    rotation: tl.tensor,
    live: tl.tensor,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    HALF: tl.constexpr = ROTARY // 2
    i = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    inside = live & (i < HALF)
    source += 2 * i if INTERLEAVED else i
    low, high = tl.load(source, inside), tl.load(source + (1 if INTERLEAVED else HALF), inside)
    cos, sin = tl.load(rotation + i, i < HALF), tl.load(rotation + HALF + i, i < HALF)
    tl.store(target + i, low * cos - high * sin, inside)
    tl.store(target + HALF + i, high * cos + low * sin, inside)


@triton.jit
def prepare_latent(
    q: tl.tensor,
    kv: tl.tensor,
    norm: tl.tensor,
    rotation: tl.tensor,
    slots: tl.tensor,
    eps: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    HEADS: tl.constexpr,
    PLAIN: tl.constexpr,
    RANK: tl.constexpr,
    ROTARY: tl.constexpr,
    STRIDE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Two programs for each token: one puts its rotated queries behind the first RANK, and one fills its cache row."""
    follow(CHAINED)
    t = tl.program_id(0).to(tl.int64)
    rotation += t * ROTARY
    if tl.program_id(1) == 0:
        h = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
        source, target = q + (t * HEADS + h) * (PLAIN + ROTARY), queries + (t * HEADS + h) * (RANK + ROTARY)
        _rotate(source + PLAIN, target + RANK, rotation, h < HEADS, ROTARY, INTERLEAVED)
    else:
        i = tl.arange(0, triton.next_power_of_2(RANK))
        vector, row = kv + t * (RANK + ROTARY), cache + tl.load(slots + t).to(tl.int64) * STRIDE
        values = tl.load(vector + i, i < RANK, 0.0)
        values *= tl.rsqrt(tl.sum(values * values) / RANK + eps) * tl.load(norm + i, i < RANK)
        tl.store(row + i, values, i < RANK)
        _rotate(vector + RANK, row + RANK, rotation, True, ROTARY, INTERLEAVED)
