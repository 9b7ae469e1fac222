"""The kernels of `Recurrence`. A head's matrix is [KEY, STRIDE], where STRIDE is its value size padded."""

import triton
import triton.language as tl

from gpud.device.cuda.chain import follow


@triton.jit
def _columns(starts: tl.tensor, channel: tl.tensor, inside: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return tl.load(starts + channel // BLOCK, inside, 0) + channel % BLOCK


@triton.jit
def pick(
    x: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHANNELS: tl.constexpr,
    BC: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    t, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BC + tl.arange(0, BC)
    inside = channel < CHANNELS
    column = _columns(starts, channel, inside, BLOCK)
    follow(CHAINED)
    tl.store(out + t * CHANNELS + channel, tl.load(x + t * WIDTH + column, inside), inside)


@triton.jit
def _inputs(
    x: tl.tensor,
    past: tl.tensor,
    token: tl.tensor,
    wanted: tl.tensor,
    has_past: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Of tokens of a run that starts at x, or of those before it, whose history ends at `past`."""
    new = tl.load(x + token.to(tl.int64) * WIDTH, wanted & (token >= 0), 0.0)
    return new + tl.load(past + token * CHANNELS, wanted & (token < 0) & has_past, 0.0)


@triton.jit
def convolve(
    x: tl.tensor,
    starts: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    history: tl.tensor,
    sequences: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    BT: tl.constexpr,
    BC: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """BT covers the history, so only a run's first tile of tokens reads that. It then writes the new one."""
    REACH: tl.constexpr = (TAPS - 1) * DILATION
    channel, sequence = tl.program_id(0) * BC + tl.arange(0, BC)[None, :], tl.program_id(2)
    row, inside = tl.arange(0, BT)[:, None], channel < CHANNELS
    column = _columns(starts, channel, inside, BLOCK)
    follow(CHAINED)
    first, count = tl.load(sequences + 4 * sequence).to(tl.int64), tl.load(sequences + 4 * sequence + 1)
    if tl.program_id(1) * BT < count:
        source, token = tl.load(states + 4 * sequence).to(tl.int64), tl.program_id(1) * BT + row
        run, past = x + first * WIDTH + column, history + (source + 1) * REACH * CHANNELS + channel
        wanted, total = inside & (token < count), tl.zeros((BT, BC), tl.float32)
        if bias is not None:
            total += tl.load(bias + channel, inside, 0.0)
        for tap in tl.static_range(TAPS):
            inputs = _inputs(run, past, token - REACH + tap * DILATION, wanted, source >= 0, WIDTH, CHANNELS)
            total += tl.load(taps + tap * CHANNELS + channel, inside, 0.0) * inputs
        tl.store(out + (first + token) * CHANNELS + channel, total * tl.sigmoid(total), wanted)
        if tl.program_id(1) == 0:
            target, saved = tl.load(states + 4 * sequence + 1), tl.load(states + 4 * sequence + 2)
            saved_after, kept = tl.load(states + 4 * sequence + 3), inside & (row < REACH)
            last = _inputs(run, past, count - REACH + row, kept, source >= 0, WIDTH, CHANNELS)
            earlier = _inputs(run, past, saved_after - REACH + row, kept & (saved >= 0), source >= 0, WIDTH, CHANNELS)
            tl.debug_barrier()  # the target may be the source, which other threads read
            tl.store(history + (target.to(tl.int64) * REACH + row) * CHANNELS + channel, last, kept)
            tl.store(history + (saved.to(tl.int64) * REACH + row) * CHANNELS + channel, earlier, kept & (saved >= 0))


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """log(1 + e) would lose a small e, which is the step of a head that forgets slowly."""
    e = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(e < 0.01, e * (1 - e * (0.5 - e / 3)), tl.log(1 + e))


@triton.jit
def scan(
    convolved: tl.tensor,
    projected: tl.tensor,
    columns: tl.tensor,
    rates: tl.tensor,
    matrices: tl.tensor,
    sequences: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    STRIDE: tl.constexpr,
    DELTA_RULE: tl.constexpr,
    BV: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """BV columns of one sequence's head, which stay in registers while its tokens pass."""
    head, sequence = tl.program_id(1), tl.program_id(2)
    i, j = tl.arange(0, triton.next_power_of_2(KEY)), tl.program_id(0) * BV + tl.arange(0, BV)
    query_at, key_at = tl.load(columns + 5 * head) + i, tl.load(columns + 5 * head + 1) + i
    value_at = tl.load(columns + 5 * head + 2) + j
    step_at, strength_at = tl.load(columns + 5 * head + 3), tl.load(columns + 5 * head + 4)
    rate, step_bias, skip = tl.load(rates + 3 * head), tl.load(rates + 3 * head + 1), tl.load(rates + 3 * head + 2)
    follow(CHAINED)
    first, count = tl.load(sequences + 4 * sequence).to(tl.int64), tl.load(sequences + 4 * sequence + 1)
    source, target = tl.load(states + 4 * sequence).to(tl.int64), tl.load(states + 4 * sequence + 1).to(tl.int64)
    saved = tl.load(states + 4 * sequence + 2).to(tl.int64)
    middle = tl.where(saved >= 0, tl.load(states + 4 * sequence + 3), 0)
    SLOT: tl.constexpr = HEADS * KEY * STRIDE
    own, inside = matrices + (head * KEY + i[:, None]) * STRIDE + j[None, :], (i < KEY)[:, None] & (j < VALUE)[None, :]
    matrix = tl.load(own + source * SLOT, inside & (source >= 0), 0.0)
    for part in range(2):  # up to where the state is saved, and from there
        for t in tl.range(part * middle, tl.where(part == 0, middle, count), num_stages=3):
            row, raw = convolved + (first + t) * CHANNELS, projected + (first + t) * WIDTH
            query, key = tl.load(row + query_at, i < KEY, 0.0), tl.load(row + key_at, i < KEY, 0.0)
            value, step = tl.load(row + value_at, j < VALUE, 0.0), _softplus(tl.load(raw + step_at) + step_bias)
            matrix *= tl.exp(rate * step)
            if DELTA_RULE:
                query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY)
                key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
                update = tl.sigmoid(tl.load(raw + strength_at)) * (value - tl.sum(matrix * key[:, None], 0))
            else:
                update = step * value
            matrix += key[:, None] * update[None, :]
            result = tl.sum(matrix * query[:, None], 0) + skip * value
            tl.store(out + ((first + t) * HEADS + head) * VALUE + j, result, j < VALUE)
        slot = tl.where(part == 0, saved, target)
        tl.store(own + slot * SLOT, matrix, inside & (slot >= 0))


@triton.jit
def gate(
    x: tl.tensor,
    projected: tl.tensor,
    starts: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORM_FIRST: tl.constexpr,
    GROUPS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """GROUPS groups of one token."""
    t, i = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(GROUP))[None, :]
    channel = (tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[:, None]) * GROUP + i
    inside = (i < GROUP) & (channel < CHANNELS)
    column = _columns(starts, channel, inside, BLOCK)
    follow(CHAINED)
    values = tl.load(x + t * CHANNELS + channel, inside, 0.0).to(tl.float32)
    gates = tl.load(projected + t * WIDTH + column, inside, 0.0)
    gated = values * (tl.sigmoid(gates) if SIGMOID else gates * tl.sigmoid(gates))
    if gain is not None:
        measured = values if NORM_FIRST else gated
        scale = tl.rsqrt(tl.sum(measured * measured, 1, keep_dims=True) / GROUP + eps)
        gated *= scale * tl.load(gain + channel, inside, 0.0)
    tl.store(out + t * CHANNELS + channel, gated, inside)
