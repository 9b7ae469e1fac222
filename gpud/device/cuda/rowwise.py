"""Kernels that treat each token on its own. A BLOCK is a power of two that covers a row."""

import triton
import triton.language as tl

from gpud.device.cuda.chain import follow

_NEVER = tl.constexpr(-0x7FFFFFFF)


@triton.jit
def gather(
    table: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """out[t] = scale * table[rows[t]], in out's dtype. Without `rows`, a conversion."""
    follow(CHAINED)
    t = tl.program_id(0).to(tl.int64)
    row = t if rows is None else tl.load(rows + t).to(tl.int64)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(table + row * WIDTH + i, i < WIDTH).to(tl.float32)
    tl.store(out + t * WIDTH + i, values * scale, i < WIDTH)


@triton.jit
def add(
    x: tl.tensor, delta: tl.tensor, scale: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    follow(CHAINED)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + i, i < WIDTH
    tl.store(x + at, tl.load(x + at, inside) + scale * tl.load(delta + at, inside), inside)


@triton.jit
def soft_cap(x: tl.tensor, cap: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr) -> None:
    follow(CHAINED)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + i, i < WIDTH
    tl.store(x + at, cap * (2 * tl.sigmoid(2 * tl.load(x + at, inside, 0.0) / cap) - 1), inside)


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
    CHAINED: tl.constexpr,
) -> None:
    i = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + i, i < WIDTH
    gains = tl.load(gain + i, inside)
    follow(CHAINED)
    values = tl.load(x + at, inside, 0.0)
    if delta is not None:
        values += scale * tl.load(delta + at, inside, 0.0)
        tl.store(x + at, values, inside)
    tl.store(out + at, values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * gains, inside)


@triton.jit
def block_maxima(
    x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, SIZE: tl.constexpr, BLOCKS: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    """out[t, b] = the largest of x[t]'s b-th SIZE numbers, or NaN if there is one among them."""
    follow(CHAINED)
    t, block = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    i = block[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    values = tl.load(x + t * WIDTH + i, i < WIDTH, float("-inf"))
    maxima = tl.where(tl.max((values != values).to(tl.int32), 1) > 0, float("nan"), tl.max(values, 1))
    tl.store(out + t * triton.cdiv(WIDTH, SIZE) + block, maxima, block * SIZE < WIDTH)


@triton.jit
def _ordered(values: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats. Even among NaNs, each pick is then a distinct, valid one."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(valid, tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), _NEVER + 1), _NEVER)


@triton.jit
def _in_best_groups(choices: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr) -> tl.tensor:
    """Whether each lane's group is one of those whose two best are best. Spare lanes hold -inf."""
    ROWS: tl.constexpr = triton.next_power_of_2(GROUPS)
    members = tl.reshape(choices, [ROWS, choices.shape[0] // ROWS])
    group, member = tl.arange(0, ROWS), tl.arange(0, members.shape[1])
    best, place = tl.max(members, 1, return_indices=True)
    second = tl.max(tl.where(member[None, :] == place[:, None], float("-inf"), members), 1)
    keys = _ordered(best + second, group < GROUPS)
    ahead = (keys[None, :] > keys[:, None]) | ((keys[None, :] == keys[:, None]) & (group[None, :] < group[:, None]))
    kept = tl.sum(ahead.to(tl.int32), 1) < TOP_GROUPS
    return tl.reshape(tl.broadcast_to(kept[:, None], members.shape), choices.shape)


@triton.jit
def route(
    logits: tl.tensor,
    score_bias: tl.tensor,
    given: tl.tensor,
    scales: tl.tensor,
    real_rows: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    tally: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    SOFTPLUS_ROOT: tl.constexpr,
    NORMALISE: tl.constexpr,
    SCALE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Each group of experts has BLOCK lanes."""
    follow(CHAINED)
    SIZE: tl.constexpr = EXPERTS // GROUPS
    t, lane = tl.program_id(0), tl.arange(0, triton.next_power_of_2(GROUPS) * BLOCK)
    expert, valid = lane // BLOCK * SIZE + lane % BLOCK, (lane // BLOCK < GROUPS) & (lane % BLOCK < SIZE)
    row = tl.load(logits + t * EXPERTS + expert, valid, float("-inf"))
    scores = tl.sigmoid(row) if SIGMOID else tl.exp(row - tl.max(row))
    if SOFTPLUS_ROOT:
        small = tl.exp(-tl.abs(row))
        scores = tl.sqrt(tl.maximum(row, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small)))
    if score_bias is not None:
        row = scores + tl.load(score_bias + expert, valid, float("-inf"))
        if TOP_GROUPS < GROUPS:
            valid &= _in_best_groups(row, GROUPS, TOP_GROUPS)
    keys, rank = _ordered(row, valid), tl.full(lane.shape, TOP_K, tl.int32)
    for k in tl.static_range(TOP_K):
        if given is None:
            picked = lane == tl.min(tl.where(keys == tl.max(keys), lane, lane.shape[0]))
        else:
            picked = valid & (expert == tl.load(given + t * TOP_K + k).to(tl.int32))
        rank = tl.where(picked, k, rank)
        keys = tl.where(picked, _NEVER, keys)
    if NORMALISE:
        scores /= tl.sum(tl.where(rank < TOP_K, scores, 0.0)) + 1e-20
    elif not SIGMOID:
        scores /= tl.sum(scores)
    if scales is not None:
        scores *= tl.load(scales + expert, valid, 0.0)
    if real_rows is not None:
        expert = tl.where(t < tl.load(real_rows), expert, -1)
    tl.store(ids + t * TOP_K + rank, expert, rank < TOP_K)
    tl.store(weights + t * TOP_K + rank, scores * SCALE, rank < TOP_K)
    if tally is not None:
        tl.atomic_add(tally + expert, 1, (rank < TOP_K) & (expert >= 0), sem="relaxed")
