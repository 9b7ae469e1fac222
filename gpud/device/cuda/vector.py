"""Products of one token, which only memory limits.

They need neither tensor cores nor shared memory. Each program takes BN rows, BK numbers at a time, and has the first
AHEAD steps on their way into registers before the token itself exists.
"""

import triton
import triton.language as tl

from gpud.device.cuda import panels, products
from gpud.device.cuda.chain import follow


@triton.jit
def _dots(
    x: tl.tensor,
    w: tl.tensor,
    live: tl.tensor,
    DEPTH: tl.constexpr,
    BK: tl.constexpr,
    AHEAD: tl.constexpr,
    CHAINED: tl.constexpr,
) -> tl.tensor:
    """float32 [N]: the products of the vectors at x and at w [N,1], where they are `live`."""
    k, early = tl.arange(0, BK)[None, :], ()
    for step in tl.static_range(AHEAD):
        ahead = tl.load(w + step * BK + k, live & (step * BK + k < DEPTH), 0, eviction_policy="evict_first")
        early += (ahead,)  # type: ignore[assignment]
    follow(CHAINED)
    x += tl.zeros(w.shape, tl.int32)  # each row's threads read it themselves, and not through shared memory
    total = tl.zeros([w.shape[0], BK], tl.float32)
    for step in tl.static_range(AHEAD):
        total += early[step].to(tl.float32) * tl.load(x + step * BK + k, step * BK + k < DEPTH, 0).to(tl.float32)
    for done in tl.range(AHEAD * BK, DEPTH, BK, loop_unroll_factor=AHEAD):
        weights = tl.load(w + done + k, live & (done + k < DEPTH), 0, eviction_policy="evict_first")
        total += weights.to(tl.float32) * tl.load(x + done + k, done + k < DEPTH, 0).to(tl.float32)
    return tl.sum(total, 1)


@triton.jit
def vector_linear(
    x: tl.tensor,
    w: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    AHEAD: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    n = tl.program_id(0) * BN + tl.arange(0, BN)
    total = _dots(x, w + n.to(tl.int64)[:, None] * DEPTH, (n < ROWS)[:, None], DEPTH, BK, AHEAD, CHAINED)
    if bias is not None:
        total += tl.load(bias + n, n < ROWS)
    tl.store(out + n, total, n < ROWS)


@triton.jit
def vector_panels(
    x: tl.tensor,
    memory: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    STORAGE: tl.constexpr,
    FIRST: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """With one matrix of a stack, whose results start at out[FIRST]."""
    eights = products.rows_from(tl.program_id(0) * BN, BN, STORAGE) // 8
    total = panels.one_token(x, memory + STORAGE.values, eights, STORAGE, BK, CHAINED)
    n = tl.program_id(0) * BN + tl.arange(0, BN)[None, :]
    if bias is not None:
        total += tl.load(bias + FIRST + n, n < STORAGE.rows)
    tl.store(out + FIRST + n, total, n < STORAGE.rows)


@triton.jit
def vector_inner(
    x: tl.tensor,
    ids: tl.tensor,
    table: tl.tensor,
    inner: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    AHEAD: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """inner[k] = the activation of the token's k-th expert, or zeros. A program takes gate and up rows in turn."""
    follow(CHAINED)
    pair, both = tl.program_id(1), tl.program_id(0) * BN + tl.arange(0, BN)[:, None]
    expert = tl.load(ids + pair)
    address = tl.load(table + expert, expert >= 0, 0)
    w = tl.multiple_of(address.to(tl.pointer_type(x.dtype.element_ty)), 16) + (both // 2 + both % 2 * WIDTH) * HIDDEN
    gate, up = tl.split(
        tl.reshape(_dots(x, w, (address != 0) & (both < 2 * WIDTH), HIDDEN, BK, AHEAD, 0), [BN // 2, 2])
    )
    n = tl.program_id(0) * (BN // 2) + tl.arange(0, BN // 2)
    tl.store(inner + pair * WIDTH + n, gate * tl.sigmoid(gate) * up, n < WIDTH)


@triton.jit
def vector_outer(
    inner: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    plus: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    AHEAD: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """out = plus + the weighted sum of down(inner[k]). It must come right after `vector_inner`, to read ids early."""
    row = tl.arange(0, BN * triton.next_power_of_2(TOP_K))
    pair, n = row % triton.next_power_of_2(TOP_K), tl.program_id(0) * BN + row // triton.next_power_of_2(TOP_K)
    expert = tl.load(ids + pair, pair < TOP_K, -1, cache_modifier=".cg")
    address = tl.load(table + expert, expert >= 0, 0)
    shares = tl.load(weights + pair, address != 0, 0.0, cache_modifier=".cg")
    down = tl.multiple_of(address.to(tl.pointer_type(inner.dtype.element_ty)), 16) + (2 * HIDDEN + n) * WIDTH
    x, live = inner + tl.minimum(pair, TOP_K - 1) * WIDTH, (address != 0) & (n < HIDDEN)
    parts = _dots(x[:, None], down[:, None], live[:, None], WIDTH, BK, AHEAD, CHAINED) * shares
    total, n = tl.sum(tl.reshape(parts, [BN, row.shape[0] // BN]), 1), tl.program_id(0) * BN + tl.arange(0, BN)
    if plus is not None:
        total += tl.load(plus + n, n < HIDDEN)
    tl.store(out + n, total, n < HIDDEN)
