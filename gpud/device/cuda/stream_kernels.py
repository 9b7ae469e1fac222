"""The kernels of `Streams`. A program has one token, and BC columns of its COUNT streams."""

import triton
import triton.language as tl

from gpud.device.cuda.chain import follow


@triton.jit
def _tile(COUNT: tl.constexpr, HIDDEN: tl.constexpr, BC: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The program's token, streams and columns, their offsets in [T, COUNT * HIDDEN], and which of those exist."""
    t, c = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(COUNT))
    i = tl.program_id(1) * BC + tl.arange(0, BC)
    return t, c, i, (t * COUNT + c[:, None]) * HIDDEN + i[None, :], (c < COUNT)[:, None] & (i < HIDDEN)[None, :]


@triton.jit
def write_streams(
    streams: tl.tensor,
    delta: tl.tensor,
    weights: tl.tensor,
    COUNT: tl.constexpr,
    HIDDEN: tl.constexpr,
    WEIGHTS: tl.constexpr,
    BC: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    follow(CHAINED)
    t, c, i, at, inside = _tile(COUNT, HIDDEN, BC)
    values, added = tl.load(streams + at, inside, 0.0), tl.load(delta + t * HIDDEN + i, i < HIDDEN)[None, :]
    if weights is not None:
        weights += t * WEIGHTS
        added *= tl.load(weights + c, c < COUNT, 0.0)[:, None]
    if WEIGHTS > COUNT:
        square = (c < COUNT)[:, None] & (c < COUNT)[None, :]
        carried = tl.load(weights + COUNT + c[:, None] * COUNT + c[None, :], square, 0.0)
        values = tl.sum(carried[:, :, None] * values[:, None, :], 0)
        tl.debug_barrier()  # every thread has read the streams before one writes them
    tl.store(streams + at, values + added, inside)


@triton.jit
def silu(
    x: tl.tensor, out: tl.tensor, X_WIDTH: tl.constexpr, WIDTH: tl.constexpr, BC: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    follow(CHAINED)
    t, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BC + tl.arange(0, BC)
    values = tl.load(x + t * X_WIDTH + i, i < WIDTH, 0.0)
    tl.store(out + t * WIDTH + i, values * tl.sigmoid(values), i < WIDTH)


@triton.jit
def read_gated(
    streams: tl.tensor,
    gates: tl.tensor,
    logits: tl.tensor,
    out: tl.tensor,
    weights: tl.tensor,
    COUNT: tl.constexpr,
    HIDDEN: tl.constexpr,
    LOGITS: tl.constexpr,
    BC: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    follow(CHAINED)
    t, c, i, at, inside = _tile(COUNT, HIDDEN, BC)
    mixed = tl.sum(tl.load(streams + at, inside, 0.0) * tl.sigmoid(tl.load(gates + at, inside, 0.0)), 0)
    tl.store(out + t * HIDDEN + i, mixed, i < HIDDEN)
    if tl.program_id(1) == 0:
        last = tl.load(logits + (t + 1) * LOGITS - COUNT + c, c < COUNT, 0.0)
        tl.store(weights + t * COUNT + c, 2 * tl.sigmoid(last), c < COUNT)


@triton.jit
def _logits(
    logits: tl.tensor, scales: tl.tensor, biases: tl.tensor, n: tl.tensor, live: tl.tensor, root: tl.tensor
) -> tl.tensor:
    return tl.load(logits + n, live, 0.0) / root * tl.load(scales + n, live, 0.0) + tl.load(biases + n, live, -1e30)


@triton.jit
def read_mixed(
    streams: tl.tensor,
    logits: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    iterations: tl.tensor,
    eps: tl.tensor,
    norm_eps: tl.tensor,
    out: tl.tensor,
    weights: tl.tensor,
    COUNT: tl.constexpr,
    HIDDEN: tl.constexpr,
    LOGITS: tl.constexpr,
    BC: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """BC covers a whole stream."""
    follow(CHAINED)
    t, c, i, at, inside = _tile(COUNT, HIDDEN, BC)
    values = tl.load(streams + at, inside, 0.0)
    root = tl.sqrt(tl.sum(values * values) / (COUNT * HIDDEN) + norm_eps)
    logits += t * LOGITS
    shares = tl.sigmoid(_logits(logits, scales, biases, c, c < COUNT, root)) + eps
    tl.store(out + t * HIDDEN + i, tl.sum(values * shares[:, None], 0), i < HIDDEN)
    if LOGITS > COUNT:
        weights += t * (COUNT + COUNT * COUNT)
        tl.store(weights + c, 2 * tl.sigmoid(_logits(logits, scales, biases, COUNT + c, c < COUNT, root)), c < COUNT)
        n, square = c[:, None] * COUNT + c[None, :], (c < COUNT)[:, None] & (c < COUNT)[None, :]
        carried = _logits(logits, scales, biases, 2 * COUNT + n, square, root)
        carried = tl.exp(carried - tl.max(carried, 1, keep_dims=True))
        carried = tl.where(square, carried / tl.sum(carried, 1, keep_dims=True) + eps, 0.0)
        carried /= tl.sum(carried, 0, keep_dims=True) + eps
        for _ in range(iterations - 1):
            carried /= tl.sum(carried, 1, keep_dims=True) + eps
            carried /= tl.sum(carried, 0, keep_dims=True) + eps
        tl.store(weights + COUNT + n, carried, square)


@triton.jit
def match(
    keys: tl.tensor,
    queries: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    COUNT: tl.constexpr,
    HIDDEN: tl.constexpr,
    BC: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """BC covers a whole stream."""
    follow(CHAINED)
    t, _, i, at, inside = _tile(COUNT, HIDDEN, BC)
    products = tl.sum(tl.load(keys + at, inside, 0.0) * tl.load(queries + at, inside, 0.0), 1, keep_dims=True)
    roots = tl.sqrt(tl.maximum(tl.abs(products) * HIDDEN**-0.5, 1e-6, tl.PropagateNan.ALL))
    gates = tl.sigmoid(tl.where(products == 0, 0.0, tl.where(products < 0, -roots, roots)))
    tl.store(out + at, gates * tl.load(values + t * HIDDEN + i, i < HIDDEN)[None, :], inside)
