"""Products of activations with stored weights: plain ones, and feed-forward blocks grouped by expert.

A tile is BM tokens by BN outputs, summed BK terms at a time. A pair is one (token, expert), numbered token * TOP_K + k.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from gpud.device.cuda import products


@dataclass(frozen=True)
class Storage:
    """How one matrix of a feed-forward block is stored. `start`, `scales` and `bias` are offsets in bytes."""

    coding: str
    start: int
    scales: int
    scale_type: tl.dtype | None
    band: int
    """How many rows share a row of FP8 scales."""
    columns: int
    bias: int
    bias_type: tl.dtype | None


@triton.jit
def linear(
    x: tl.tensor,
    w: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    BAND: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    n = tl.program_id(0) * BN + tl.arange(0, BN)
    t = tl.program_id(1) * BM + tl.arange(0, BM)
    rows = tl.minimum(n, ROWS - 1)
    if scales is None:
        total = products.plain(x, t, t < tokens, w, rows, DEPTH, DEPTH, BK)
    else:
        total = products.fp8(x, t, t < tokens, w, rows, scales, rows // BAND, COLUMNS, DEPTH, BK)
    if bias is not None:
        total += tl.load(bias + n, n < ROWS)[None, :]
    tl.store(out + t.to(tl.int64)[:, None] * ROWS + n[None, :], total, (t < tokens)[:, None] & (n < ROWS)[None, :])


@triton.jit
def sort_pairs(
    ids: tl.tensor, table: tl.tensor, pairs: tl.tensor, order: tl.tensor, ranges: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """One program for each expert e. It lists e's pairs in `order`, and puts their (start, count) in ranges[e]."""
    expert, i = tl.program_id(0), tl.arange(0, BLOCK)
    lower = tl.zeros([BLOCK], tl.int32)
    for done in range(0, pairs, BLOCK):
        lower += (tl.load(ids + done + i, done + i < pairs, expert) < expert).to(tl.int32)
    start = tl.sum(lower)
    end = start
    if tl.load(table + expert) != 0:
        for done in range(0, pairs, BLOCK):
            mine = tl.load(ids + done + i, done + i < pairs, -1) == expert
            tl.store(order + end + tl.cumsum(mine.to(tl.int32)) - 1, done + i, mine)
            end += tl.sum(mine.to(tl.int32))
    tl.store(ranges + 2 * expert, start)
    tl.store(ranges + 2 * expert + 1, end - start)


@triton.jit
def _find_pairs(
    ids: tl.tensor, table: tl.tensor, order: tl.tensor, ranges: tl.tensor, EXPERTS: tl.constexpr, BM: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's expert (its address, or 0 for no work), its pairs [BM], and which of those are real."""
    block, i = tl.program_id(1), tl.arange(0, BM)
    if order is None:  # a block for each pair
        expert = tl.load(ids + block)
        address = tl.load(table + expert, expert >= 0, 0)
        pairs, live = block + i, i == 0
    else:
        e = tl.arange(0, triton.next_power_of_2(EXPERTS))
        starts, counts = tl.load(ranges + 2 * e, e < EXPERTS, 0), tl.load(ranges + 2 * e + 1, e < EXPERTS, 0)
        addresses = tl.load(table + e, e < EXPERTS, 0)
        blocks = tl.cdiv(counts, BM)
        skipped = (block - tl.cumsum(blocks) + blocks) * BM
        mine = (skipped >= 0) & (skipped < counts)
        address = tl.sum(tl.where(mine, addresses, 0))
        live = i < tl.sum(tl.where(mine, counts - skipped, 0))
        pairs = tl.load(order + tl.sum(tl.where(mine, starts + skipped, 0)) + i, live, 0)
    return address, pairs, live


@triton.jit
def _block_product(
    x: tl.tensor,
    x_rows: tl.tensor,
    live: tl.tensor,
    address: tl.tensor,
    rows: tl.tensor,
    grid_rows: tl.tensor,
    STORAGE: tl.constexpr,
    DEPTH: tl.constexpr,
    BK: tl.constexpr,
) -> tl.tensor:
    """With `rows` of one matrix of the block at `address`."""
    block = tl.multiple_of(address.to(tl.pointer_type(tl.uint8)), 16)
    if STORAGE.coding == "FP8":
        scales = (address + STORAGE.scales).to(tl.pointer_type(STORAGE.scale_type))
        total = products.fp8(
            x, x_rows, live, block + STORAGE.start, rows, scales, grid_rows // STORAGE.band, STORAGE.columns, DEPTH, BK
        )
    elif STORAGE.coding == "MXFP4":
        total = products.mxfp4(x, x_rows, live, block + STORAGE.start, rows, block + STORAGE.scales, DEPTH, BK)
    else:
        w = tl.multiple_of(address.to(tl.pointer_type(x.dtype.element_ty)), 16)
        w += STORAGE.start // (x.dtype.element_ty.primitive_bitwidth // 8)
        total = products.plain(x, x_rows, live, w, rows, DEPTH, DEPTH, BK)
    if STORAGE.bias_type is not None:
        total += tl.load((address + STORAGE.bias).to(tl.pointer_type(STORAGE.bias_type)) + rows).to(tl.float32)[None, :]
    return total


@triton.jit
def expert_inner(
    x: tl.tensor,
    ids: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    ranges: tl.tensor,
    inner: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    UP_ROW: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    STORAGE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """inner[pair] = the activation. A tile takes gate and up rows in turn, so that one product gives both."""
    address, pairs, live = _find_pairs(ids, table, order, ranges, EXPERTS, BM)
    if address != 0:
        both = tl.program_id(0) * BN + tl.arange(0, BN)
        unit, is_up = tl.minimum(both // 2, WIDTH - 1), both % 2
        rows = unit + is_up * WIDTH if LIMIT is None else 2 * unit + is_up
        grid_rows = unit + is_up * UP_ROW if LIMIT is None else rows
        total = _block_product(x, pairs // TOP_K, live, address, rows, grid_rows, STORAGE, HIDDEN, BK)
        gate, up = tl.split(tl.reshape(total, [BM, BN // 2, 2]))
        if LIMIT is not None:
            gate = tl.minimum(gate, LIMIT, tl.PropagateNan.ALL)
            up = tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL) + 1
        n = tl.program_id(0) * (BN // 2) + tl.arange(0, BN // 2)
        at = pairs.to(tl.int64)[:, None] * WIDTH + n[None, :]
        tl.store(inner + at, gate * tl.sigmoid(ALPHA * gate) * up, live[:, None] & (n < WIDTH)[None, :])


@triton.jit
def expert_outer(
    inner: tl.tensor,
    ids: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    ranges: tl.tensor,
    parts: tl.tensor,
    EXPERTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    STORAGE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """parts[pair] = down(inner[pair])"""
    address, pairs, live = _find_pairs(ids, table, order, ranges, EXPERTS, BM)
    if address != 0:
        n = tl.program_id(0) * BN + tl.arange(0, BN)
        rows = tl.minimum(n, HIDDEN - 1)
        total = _block_product(inner, pairs, live, address, rows, rows, STORAGE, WIDTH, BK)
        at = pairs.to(tl.int64)[:, None] * HIDDEN + n[None, :]
        tl.store(parts + at, total, live[:, None] & (n < HIDDEN)[None, :])


@triton.jit
def sum_parts(
    parts: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    plus: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    t, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    k = tl.arange(0, triton.next_power_of_2(TOP_K))
    pairs = t * TOP_K + k
    values = tl.load(parts + pairs[:, None] * HIDDEN + i[None, :], (k < TOP_K)[:, None] & (i < HIDDEN)[None, :])
    values = values.to(tl.float32) * tl.load(weights + pairs, k < TOP_K)[:, None]
    experts = tl.load(ids + pairs, k < TOP_K, -1)
    held = tl.load(table + experts, experts >= 0, 0) != 0
    total = tl.sum(tl.where(held[:, None], values, 0.0), 0)
    if plus is not None:
        total += tl.load(plus + t * HIDDEN + i, i < HIDDEN)
    tl.store(out + t * HIDDEN + i, total, i < HIDDEN)
