"""The kernels that make and store the rows of sparse attention. `count` is the number of the batch's sequences."""

import triton
import triton.language as tl

from gpud.device.cuda.chain import follow
from gpud.device.interface import PAGE_TOKENS

PAGE = tl.constexpr(PAGE_TOKENS)
_F16_MAX = tl.constexpr(65504.0)


@triton.jit
def place_of(sequences: tl.tensor, count: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where a token's sequence starts in `sequences` and in `states`, and the token's position."""
    begun = 0
    for first in range(0, count, 64):
        s = first + tl.arange(0, 64)
        begun += tl.sum((tl.load(sequences + 4 * s, s < count, 0x7FFFFFFF) <= row).to(tl.int32))
    at = 4 * (begun - 1)
    return at, tl.load(sequences + at + 2) - tl.load(sequences + at + 1) + row - tl.load(sequences + at)


@triton.jit
def row_numbers(pages: tl.tensor, blocks: tl.tensor, live: tl.tensor, SPAN: tl.constexpr) -> tl.tensor:
    """In `Rows` with all pages one after another, of blocks of the sequence that has these pages."""
    last = (blocks + 1) * SPAN - 1
    return tl.load(pages + last // PAGE, live, 0).to(tl.int64) * ((PAGE + SPAN - 1) // SPAN) + last % PAGE // SPAN


@triton.jit
def recent_rows(
    run: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    x: tl.tensor,
    history: tl.tensor,
    WIDTH: tl.constexpr,
    LENGTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Where some of a sequence's tokens are: in x if they are of this step, and else in the history."""
    start = tl.load(run + 2) - tl.load(run + 1)
    new = x + (tl.load(run) + positions - start).to(tl.int64) * WIDTH
    old = history + (tl.load(slots).to(tl.int64) * LENGTH + positions % LENGTH) * COLUMNS
    return tl.where(positions >= start, new, old)


@triton.jit
def as_stored(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if tl.float16 == DTYPE:
        values = tl.clamp(values.to(tl.float32), -_F16_MAX, _F16_MAX, tl.PropagateNan.ALL)
    return values.to(DTYPE)


@triton.jit
def _scaled(values: tl.tensor, gain: tl.tensor, bias: tl.tensor, at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    if gain is not None:
        values *= tl.load(gain + at, inside, 0.0)
    if bias is not None:
        values += tl.load(bias + at, inside, 0.0)
    return values


@triton.jit
def prepare(
    x: tl.tensor,
    eps: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    frequencies: tl.tensor,
    rotation_gain: tl.tensor,
    sequences: tl.tensor,
    count: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
    GAIN_STEP: tl.constexpr,
    PAIRS: tl.constexpr,
    TURNED_FROM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BACK: tl.constexpr,
    BH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """BH heads of a token. Each number is loaded a second time, by the one that it turns with."""
    follow(CHAINED)
    t, h = tl.program_id(0), (tl.program_id(1) * BH + tl.arange(0, BH))[:, None]
    i = tl.arange(0, triton.next_power_of_2(DEPTH))[None, :]
    head, inside = x + t.to(tl.int64) * WIDTH + FIRST + h * STEP, (h < HEADS) & (i < DEPTH)
    values = tl.load(head + i, inside, 0.0)
    mean, scale = 0.0, 1.0
    if eps is not None:
        if bias is not None:
            mean = tl.sum(values, 1, keep_dims=True) / DEPTH
        values = tl.where(inside, values - mean, 0.0)
        scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / DEPTH + eps)
    values = _scaled(values * scale, gain, bias, h * GAIN_STEP + i, inside)
    if frequencies is not None:
        n = i - TURNED_FROM
        turns = (n >= 0) & (n < 2 * PAIRS)
        if INTERLEAVED:
            pair, is_low, distance = n // 2, n % 2 == 0, 1
        else:
            pair, is_low, distance = n % PAIRS, n < PAIRS, PAIRS
        other = tl.where(is_low, i + distance, i - distance)
        partners = (tl.load(head + other, inside & turns, 0.0) - mean) * scale
        partners = _scaled(partners, gain, bias, h * GAIN_STEP + other, inside & turns)
        _, position = place_of(sequences, count, t)
        angles = (position - BACK).to(tl.float32) * tl.load(frequencies + pair, turns, 0.0)
        turned = values * tl.cos(angles) + tl.where(is_low, -partners, partners) * tl.sin(angles)
        values = tl.where(turns, turned * rotation_gain, values)
    tl.store(out + (t.to(tl.int64) * HEADS + h) * DEPTH + i, values, inside)


@triton.jit
def pool(
    x: tl.tensor,
    history: tl.tensor,
    gate_bias: tl.tensor,
    sequences: tl.tensor,
    count: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    LENGTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPAN: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    BC: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """BC columns of a token's row. BLOCKS is 2 where they overlap."""
    follow(CHAINED)
    t, i = tl.program_id(0), tl.program_id(1) * BC + tl.arange(0, BC)
    at, position = place_of(sequences, count, t)
    row = tl.zeros([BC], tl.float32)
    if (position + 1) % SPAN == 0:
        n = tl.arange(0, triton.next_power_of_2(BLOCKS * SPAN))
        positions = position + 1 - BLOCKS * SPAN + n
        live = ((n < BLOCKS * SPAN) & (positions >= 0))[:, None] & (i < DEPTH)[None, :]
        rows = recent_rows(sequences + at, states + at, positions, x + FIRST, history, WIDTH, LENGTH, COLUMNS)[:, None]
        columns = (n // SPAN * DEPTH)[:, None] + i[None, :]
        gates = tl.where(live, 0.0, -1e30)
        if gate_bias is not None:
            gates += tl.load(rows + BLOCKS * DEPTH + columns, live, 0.0)
            gates += tl.load(gate_bias + (n % SPAN * BLOCKS * DEPTH)[:, None] + columns, live, 0.0)
        weights = tl.exp(gates - tl.max(gates, 0, keep_dims=True))
        row = tl.sum(weights * tl.load(rows + columns, live, 0.0), 0) / tl.sum(weights, 0)
    tl.store(out + t.to(tl.int64) * DEPTH + i, row, i < DEPTH)


@triton.jit
def remember(
    x: tl.tensor,
    history: tl.tensor,
    sequences: tl.tensor,
    states: tl.tensor,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    LENGTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    BT: tl.constexpr,
    BC: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A tile of one sequence's history: first in the slot that is saved, and then in its target."""
    follow(CHAINED)
    n, i = tl.program_id(0) * BT + tl.arange(0, BT), (tl.program_id(1) * BC + tl.arange(0, BC))[None, :]
    run, slots = sequences + 4 * tl.program_id(2), states + 4 * tl.program_id(2)
    start = tl.load(run + 2) - tl.load(run + 1)
    for turn in tl.static_range(2):
        slot, end = tl.load(slots + 2 - turn), start + tl.load(run + 1 if turn else slots + 3)
        positions = n + (end - 1 - n) // LENGTH * LENGTH
        changes = (slot >= 0) & (n < LENGTH) & (n < end) & ((positions >= start) | (slot != tl.load(slots)))
        live = changes[:, None] & (i < COLUMNS)
        rows = recent_rows(run, slots, positions, x + FIRST, history, WIDTH, LENGTH, COLUMNS)
        target = history + (slot.to(tl.int64) * LENGTH + n) * COLUMNS
        tl.store(target[:, None] + i, tl.load(rows[:, None] + i, live), live)
        tl.debug_barrier()


@triton.jit
def store(
    x: tl.tensor,
    rows: tl.tensor,
    sequences: tl.tensor,
    count: tl.tensor,
    pages: tl.tensor,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    DEPTH: tl.constexpr,
    STRIDE: tl.constexpr,
    SPAN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    follow(CHAINED)
    t, i = tl.program_id(0), tl.arange(0, triton.next_power_of_2(DEPTH))
    at, position = place_of(sequences, count, t)
    ends_block = (position + 1) % SPAN == 0
    if ends_block:
        row = row_numbers(pages + tl.load(sequences + at + 3), position // SPAN, ends_block, SPAN)
        values = tl.load(x + t.to(tl.int64) * WIDTH + FIRST + i, i < DEPTH)
        tl.store(rows + row * STRIDE + i, as_stored(values, rows.dtype.element_ty), i < DEPTH)
