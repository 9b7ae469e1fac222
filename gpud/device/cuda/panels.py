"""Products with `Panels`, for one token, a few and many. Rows come in `eights`: number n is rows 8n to 8n + 7."""

import triton
import triton.language as tl

from gpud.device.cuda import decode
from gpud.device.cuda.chain import follow

FEW = tl.constexpr(32)
"""The most tokens of a tile whose weights go from registers straight into the tensor cores."""


@triton.jit
def embed(
    memory: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    STORAGE: tl.constexpr,
    BK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """out[t] = scale * the matrix's row rows[t]."""
    follow(CHAINED)
    CODING: tl.constexpr = STORAGE.panels
    t, done = tl.program_id(0), tl.program_id(1) * BK
    row, columns = tl.load(rows + t), tl.arange(0, BK // CODING.chunk) * CODING.chunk
    memory += STORAGE.values
    words, scales, offsets = decode.load_chunks(memory, row // 8, row % 8, done, columns, STORAGE, BK)
    if CODING.head_bytes > 0:
        scale *= decode.row_factors(memory, row // 8, row % 8, STORAGE)
    quads = decode.quads(words, CODING)
    weights: tl.tuple = ()
    for n in tl.static_range(4 * len(quads)):
        level = decode.raised_level(quads[n // 4], n % 4, CODING) - (CODING.raised_by + CODING.zero)
        weights += (level * scales[n // CODING.group] - offsets[n // CODING.group],)
    k = done + tl.arange(0, BK)
    values = scale * tl.reshape(decode.joined(weights), [BK])
    tl.store(out + t.to(tl.int64) * STORAGE.depth + k, values, k < STORAGE.depth)


@triton.jit
def _chunk_dots(x: tl.tensor, columns: tl.tensor, chunks: tl.tuple, STORAGE: tl.constexpr) -> tl.tensor:
    """Each chunk's product with its inputs. Scales and offsets apply to sums, so no weight is rounded."""
    CODING: tl.constexpr = STORAGE.panels
    words, scales, offsets = chunks
    quads = decode.quads(words, CODING)
    QUADS: tl.constexpr = len(quads) // len(scales)
    fours = x.to(tl.pointer_type(tl.uint64)) + tl.minimum(columns, STORAGE.depth - CODING.chunk) // 4
    total = tl.zeros(words[0].shape, tl.float32)
    for group in tl.static_range(len(scales)):
        dots, sums = tl.zeros(total.shape, tl.float32), tl.zeros(columns.shape, tl.float32)
        for quad in tl.static_range(group * QUADS, (group + 1) * QUADS):
            four = tl.load(fours + quad)
            for n in tl.static_range(4):
                pair = (four >> n // 2 * 32).to(tl.uint32)
                value = (pair & 0xFFFF0000 if n % 2 else pair << 16).to(tl.float32, bitcast=True)
                dots += decode.raised_level(quads[quad], n, CODING) * value
                sums += value
        total += (dots - sums * (CODING.raised_by + CODING.zero)) * scales[group]
        if CODING.offsets != "none":
            total -= sums * offsets[group]
    return total


@triton.jit
def one_token(
    x: tl.tensor, memory: tl.tensor, eights: tl.tensor, STORAGE: tl.constexpr, BK: tl.constexpr, CHAINED: tl.constexpr
) -> tl.tensor:
    """float32 [BN]. The threads share out the depth, and each step's weights are fetched during the step before."""
    CHUNK: tl.constexpr = STORAGE.panels.chunk
    columns, rows = tl.arange(0, BK // CHUNK)[:, None, None] * CHUNK, tl.arange(0, 8)[None, None, :]
    chunks = decode.load_chunks(memory, eights[None, :, None], rows, 0, columns, STORAGE, BK)
    follow(CHAINED)
    total = tl.zeros([BK // CHUNK, eights.shape[0], 8], tl.float32)
    LAST: tl.constexpr = (STORAGE.depth - 1) // BK * BK
    for done in range(0, LAST, BK):
        following = decode.load_chunks(memory, eights[None, :, None], rows, done + BK, columns, STORAGE, BK)
        total += _chunk_dots(x, done + columns, chunks, STORAGE)
        chunks = following
    total += _chunk_dots(x, LAST + columns, chunks, STORAGE)
    return _with_row_factors(tl.sum(total, 0), memory, eights, STORAGE)


@triton.jit
def _with_row_factors(total: tl.tensor, memory: tl.tensor, eights: tl.tensor, STORAGE: tl.constexpr) -> tl.tensor:
    """[tokens, BN], from numbers in that order."""
    total = tl.reshape(total, [total.numel // eights.numel // 8, eights.numel, 8])
    if STORAGE.panels.head_bytes > 0:
        total *= decode.row_factors(memory, eights[None, :, None], tl.arange(0, 8)[None, None, :], STORAGE)
    return tl.reshape(total, [total.shape[0], eights.numel * 8])


@triton.jit
def _weights(
    memory: tl.tensor, eights: tl.tensor, done: tl.tensor, STORAGE: tl.constexpr, BK: tl.constexpr
) -> tl.tensor:
    """bf16, in the order [eights, chunks, 8 rows, columns].

    Triton lays out shared memory by the shape of a load. With this one, the copies into it are 16 bytes wide, and
    neither they nor the reads meet in a bank.
    """
    CODING: tl.constexpr = STORAGE.panels
    CHUNKS: tl.constexpr = BK // CODING.chunk
    COUNT: tl.constexpr = eights.shape[0] * CHUNKS
    each = tl.reshape(tl.broadcast_to(eights[:, None], [eights.shape[0], CHUNKS]), [COUNT])[:, None, None]
    columns, rows = tl.arange(0, COUNT)[:, None, None] % CHUNKS * CODING.chunk, tl.arange(0, 8)[None, None, :]
    words, scales, offsets = decode.load_chunks(memory, each, rows, done, columns, STORAGE, BK)
    return decode.bfloat16_weights(words, scales, offsets, CODING)


@triton.jit
def few_tokens(
    x: tl.tensor, live: tl.tensor, memory: tl.tensor, eights: tl.tensor, STORAGE: tl.constexpr, BK: tl.constexpr
) -> tl.tensor:
    """The tensor cores have four threads share a row, in turns of a few columns. The order of a sum's terms is free,
    so the turns are dealt to four chunks, for inputs and weights alike. Then no decoded weight leaves its thread."""
    CHUNK: tl.constexpr = STORAGE.panels.chunk
    TURN: tl.constexpr = STORAGE.panels.turn
    BN: tl.constexpr = 8 * eights.shape[0]
    i = tl.arange(0, BK)
    k = i // (4 * CHUNK) * (4 * CHUNK) + i // TURN % 4 * CHUNK + i % (4 * CHUNK) // (4 * TURN) * TURN + i % TURN
    k = tl.max_contiguous(tl.multiple_of(k, TURN), TURN)[:, None]
    total = tl.zeros([BN, x.shape[0]], tl.float32)
    for done in range(0, STORAGE.depth, BK):
        inside = live[None, :] if STORAGE.depth % BK == 0 else live[None, :] & (k < STORAGE.depth - done)
        inputs = tl.load(x[None, :] + k + done, inside, 0)
        weights = _weights(memory, eights, done, STORAGE, BK)
        weights = tl.reshape(weights, [BN // 8, BK // CHUNK // 4, 4, 8, CHUNK // TURN, TURN])
        total = tl.dot(tl.reshape(tl.permute(weights, [0, 3, 1, 4, 2, 5]), [BN, BK]), inputs, total)
    return _with_row_factors(tl.trans(total), memory, eights, STORAGE)


@triton.jit
def many_tokens(
    x: tl.tensor, live: tl.tensor, memory: tl.tensor, eights: tl.tensor, STORAGE: tl.constexpr, BK: tl.constexpr
) -> tl.tensor:
    """Each weight is decoded once, into shared memory, where all the warps' tensor cores read it."""
    CHUNK: tl.constexpr = STORAGE.panels.chunk
    BN: tl.constexpr = 8 * eights.shape[0]
    k = tl.arange(0, BK)[None, :]
    total = tl.zeros([x.shape[0], BN], tl.float32)
    for done in range(0, STORAGE.depth, BK):
        inside = live[:, None] if STORAGE.depth % BK == 0 else live[:, None] & (k < STORAGE.depth - done)
        inputs = tl.load(x[:, None] + k + done, inside, 0)
        weights = tl.reshape(_weights(memory, eights, done, STORAGE, BK), [BN // 8, BK // CHUNK, 8, CHUNK])
        total = tl.dot(inputs, tl.trans(tl.reshape(tl.permute(weights, [0, 2, 1, 3]), [BN, BK])), total)
    return _with_row_factors(total, memory, eights, STORAGE)
