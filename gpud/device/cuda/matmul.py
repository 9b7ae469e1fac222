"""Products of activations with stored weights: plain ones, and feed-forward networks grouped by expert.

A tile is BM tokens by BN outputs, summed BK terms at a time. A pair is one (token, expert), numbered token * TOP_K + k.
"""

import triton
import triton.language as tl

from gpud.device.cuda import products
from gpud.device.cuda.chain import follow


@triton.jit
def linear(
    x: tl.tensor,
    memory: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    STORAGE: tl.constexpr,
    FIRST: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """With one matrix of a stack, whose results start at column FIRST of out."""
    follow(CHAINED)
    n = tl.program_id(0) * BN + tl.arange(0, BN)
    t = tl.program_id(1) * BM + tl.arange(0, BM)
    rows = products.rows_from(tl.program_id(0) * BN, BN, STORAGE)
    total = products.stored(x, t, t < tokens, memory.to(tl.int64), rows, rows, STORAGE, BK)
    if bias is not None:
        total += tl.load(bias + FIRST + n, n < STORAGE.rows)[None, :]
    at = t.to(tl.int64)[:, None] * OUT_WIDTH + FIRST + n[None, :]
    tl.store(out + at, total, (t < tokens)[:, None] & (n < STORAGE.rows)[None, :])


@triton.jit
def _first_tile(pairs_before: tl.tensor, expert: tl.tensor, BM: tl.constexpr) -> tl.tensor:
    """Each of these two bounds leaves room for the tiles of all lower experts, without knowing their counts."""
    return tl.minimum(pairs_before, pairs_before // BM + expert)


@triton.jit
def sort_pairs(
    ids: tl.tensor,
    table: tl.tensor,
    pairs: tl.tensor,
    tile_count: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    BM: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program for each expert. It lists its pairs in order [tiles, BM], and gives each of its tiles its address
    and their number in tiles [tiles, 2]. A tile with no work gets address 0."""
    follow(CHAINED)
    expert, i = tl.program_id(0), tl.arange(0, BLOCK)
    address = tl.load(table + expert)
    lower, own = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    for done in range(0, pairs, BLOCK):
        some = tl.load(ids + done + i, done + i < pairs, -1)
        lower += ((some >= 0) & (some < expert)).to(tl.int32)
        own += (some == expert).to(tl.int32)
    before, count = tl.sum(lower), tl.sum(own)
    first = _first_tile(before, expert, BM)
    places = first * BM + tl.cumsum(own) - own
    for done in range(0, pairs, BLOCK):
        mine = tl.load(ids + done + i, done + i < pairs, -1) == expert
        tl.store(order + places, done + i, mine)
        places += mine.to(tl.int32)
    end = tl.where(expert == tl.num_programs(0) - 1, tile_count, _first_tile(before + count, expert + 1, BM))
    for start in range(first, end, 128):
        tile = start + tl.arange(0, 128)
        left = count - (tile - first) * BM
        tl.store(tiles + 2 * tile, tl.where(left > 0, address, 0), tile < end)
        tl.store(tiles + 2 * tile + 1, left, tile < end)


@triton.jit
def _find_tile(ids: tl.tensor, table: tl.tensor, tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's expert (its address, or 0 for no work), and how many of that one's pairs remain."""
    if tiles is None:  # a tile for each pair
        expert = tl.load(ids + tl.program_id(1))
        address, count = tl.load(table + expert, expert >= 0, 0), tl.full([], 1, tl.int32)
    else:
        tiles += 2 * tl.program_id(1)
        address, count = tl.load(tiles), tl.load(tiles + 1).to(tl.int32)
    return address, count


@triton.jit
def _find_pairs(
    order: tl.tensor, tile: tl.tensor, count: tl.tensor, BM: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The tile's first ROWS pairs, and which of those are real."""
    i = tl.arange(0, ROWS)
    return tile + i if order is None else tl.load(order + tile * BM + i, i < count, 0), i < count


@triton.jit
def _with_bias(total: tl.tensor, address: tl.tensor, rows: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    if TYPE is not None:
        total += tl.load(address.to(tl.pointer_type(TYPE)) + rows).to(tl.float32)[None, :]
    return total


@triton.jit
def _inner_tile(
    x: tl.tensor,
    address: tl.tensor,
    pairs: tl.tensor,
    live: tl.tensor,
    inner: tl.tensor,
    block: tl.tensor,
    FORM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = FORM.width
    GATE: tl.constexpr = FORM.gate
    UP: tl.constexpr = FORM.up
    RUN: tl.constexpr = GATE.run
    BM: tl.constexpr = pairs.shape[0]
    tokens, first = pairs // FORM.top_k, block * (BN // 2)
    if FORM.activation == "relu2":
        rows = products.rows_from(first, BN // 2, GATE)
        up = products.stored(x, tokens, live, address, rows, rows, GATE, BK)
        gate = up
    elif FORM.interleaved:
        rows = products.rows_from(2 * first, BN, GATE)
        total = products.stored(x, tokens, live, address, rows, rows, GATE, BK)
        both = tl.minimum(2 * first + tl.arange(0, BN), 2 * WIDTH - 1)
        total = _with_bias(total, address + FORM.gate_up_bias, both, FORM.bias_type)
        gate, up = tl.split(tl.reshape(total, [BM, BN // 2, 2]))
    elif UP is None:  # a tile takes runs of gate's and up's rows in turn, so that one product gives both
        run = tl.arange(0, BN // RUN)
        unit, is_up = tl.minimum(first + run // 2 * RUN, WIDTH - 1), run % 2
        rows, padded_rows = unit + is_up * WIDTH, unit + is_up * FORM.up_padded_row
        total = products.stored(x, tokens, live, address, rows, padded_rows, GATE, BK)
        total = tl.permute(tl.reshape(total, [BM, BN // 2 // RUN, 2, RUN]), [0, 1, 3, 2])
        gate, up = tl.split(tl.reshape(total, [BM, BN // 2, 2]))
    else:
        gate_rows, up_rows = products.rows_from(first, BN // 2, GATE), products.rows_from(first, BN // 2, UP)
        gate = products.stored(x, tokens, live, address, gate_rows, gate_rows, GATE, BK)
        up = products.stored(x, tokens, live, address, up_rows, up_rows, UP, BK)
    n = first + tl.arange(0, BN // 2)
    if not FORM.interleaved:
        units, biases = tl.minimum(n, WIDTH - 1), address + FORM.gate_up_bias
        gate = _with_bias(gate, biases, units, FORM.bias_type)
        up = _with_bias(up, biases, WIDTH + units, FORM.bias_type)
    if FORM.limit is not None:
        gate = tl.minimum(gate, FORM.limit, tl.PropagateNan.ALL)
        up = tl.clamp(up, -FORM.limit, FORM.limit, tl.PropagateNan.ALL) + FORM.up_offset
    if FORM.activation == "relu2":
        gate = tl.maximum(gate, 0.0, tl.PropagateNan.ALL)
    elif FORM.activation == "gelu":
        gate *= tl.sigmoid(gate * (1.5957691216 + 0.0713548163 * gate * gate))
    else:
        gate *= tl.sigmoid(FORM.alpha * gate)
    at = pairs.to(tl.int64)[:, None] * WIDTH + n[None, :]
    tl.store(inner + at, gate * up, live[:, None] & (n < WIDTH)[None, :])


@triton.jit
def _outer_tile(
    inner: tl.tensor,
    address: tl.tensor,
    pairs: tl.tensor,
    live: tl.tensor,
    parts: tl.tensor,
    block: tl.tensor,
    FORM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    DOWN: tl.constexpr = FORM.down
    n = block * BN + tl.arange(0, BN)
    rows = products.rows_from(block * BN, BN, DOWN)
    total = products.stored(inner, pairs, live, address, rows, rows, DOWN, BK)
    total = _with_bias(total, address + FORM.down_bias, tl.minimum(n, FORM.hidden - 1), FORM.bias_type)
    at = pairs.to(tl.int64)[:, None] * FORM.hidden + n[None, :]
    tl.store(parts + at, total, live[:, None] & (n < FORM.hidden)[None, :])


@triton.jit
def expert_product(
    x: tl.tensor,
    ids: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    FORM: tl.constexpr,
    OUTER: tl.constexpr,
    SHORT: tl.constexpr,
    SHORT_ONLY: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """out[pair] = the activation of its token in x; or if OUTER, down(x[pair]).

    An expert's last tile is often nearly empty, and then has only SHORT rows.
    """
    follow(CHAINED)
    TILE: tl.constexpr = _outer_tile if OUTER else _inner_tile
    address, count = _find_tile(ids, table, tiles)
    if address != 0:
        if SHORT > 0 and count <= SHORT:
            few, few_live = _find_pairs(order, tl.program_id(1), count, BM, SHORT)
            TILE(x, address, few, few_live, out, tl.program_id(0), FORM, BN, BK)
        elif not SHORT_ONLY:
            pairs, live = _find_pairs(order, tl.program_id(1), count, BM, BM)
            TILE(x, address, pairs, live, out, tl.program_id(0), FORM, BN, BK)


@triton.jit
def list_long_tiles(
    tiles: tl.tensor,
    tile_count: tl.tensor,
    listed: tl.tensor,
    SHORT: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program. It writes how many tiles have work for more than SHORT rows, and then their numbers."""
    follow(CHAINED)
    found = tl.zeros([], tl.int32)
    for done in range(0, tile_count, BLOCK):
        tile = done + tl.arange(0, BLOCK)
        address = tl.load(tiles + 2 * tile, tile < tile_count, 0)
        is_long = (address != 0) & (tl.load(tiles + 2 * tile + 1, tile < tile_count, 0) > SHORT)
        tl.store(listed + found + tl.cumsum(is_long.to(tl.int32)), tile, is_long)
        found += tl.sum(is_long.to(tl.int32))
    tl.store(listed, found)


@triton.jit
def persistent_product(
    x: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    listed: tl.tensor,
    out: tl.tensor,
    FORM: tl.constexpr,
    OUTER: tl.constexpr,
    BLOCKS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """`expert_product` for the listed tiles, by programs that each take many.

    Their two loops become one pipeline, so a tile's first loads are under way while the one before it is stored.
    """
    follow(CHAINED)
    TILE: tl.constexpr = _outer_tile if OUTER else _inner_tile
    for work in tl.range(tl.program_id(0), tl.load(listed) * BLOCKS, tl.num_programs(0), flatten=True):
        tile = tl.load(listed + 1 + work // BLOCKS)
        pairs, live = _find_pairs(order, tile, tl.load(tiles + 2 * tile + 1).to(tl.int32), BM, BM)
        TILE(x, tl.load(tiles + 2 * tile), pairs, live, out, work % BLOCKS, FORM, BN, BK)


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
    CHAINED: tl.constexpr,
) -> None:
    follow(CHAINED)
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
