"""Products of activations with stored matrices, in any format."""

from typing import NamedTuple

import numpy as np

from gpud.device.cpu import float_products, panel_products
from gpud.device.cpu.float_tiles import DOT_TOKENS
from gpud.device.cpu.native import (
    address_of,
    built_once,
    call,
    floats,
    ints,
    keep_alive,
    kernel,
    on_stack,
    pointer,
    read,
    routine,
)
from gpud.device.cpu.operand import PIECE_STEP, Operand, Product, input_rows
from gpud.device.cpu.rowwise import PIECE_TOKENS, ROW_COST, piece_tokens
from gpud.device.cpu.thread_pool import share, thread_count
from gpud.formats.floats import Floats
from gpud.formats.fp8 import Fp8
from gpud.formats.matrix import Placed
from gpud.formats.mxfp4 import Mxfp4
from gpud.formats.panels import Panels

_KERNELS = {Floats: float_products, Fp8: float_products, Mxfp4: float_products, Panels: panel_products}
"""The module with each format's kernels."""

PIECE_BYTES = 512 * 1024
"""The most weights for one piece of a job."""
TOKEN_BYTES = 384 * 1024
"""Of activations that stay in L2 while the weights pass by."""
OPERAND_BYTES = 8 * len(Operand._fields)


@built_once
def operands(matrices: tuple[Placed, ...], bf16_inputs: bool = False) -> np.ndarray:
    """An array of `Operand`s, which lives for good. The first call for a format compiles its kernels."""
    return np.array([_KERNELS[type(placed.matrix.format)].operand(placed, bf16_inputs) for placed in matrices])


@kernel
def piece_rows(pool: int, row_bytes: int, rows: int, step: int) -> int:
    """Long pieces stream best, but each thread needs a few of the job's `rows`, so that all finish together."""
    step = max(step, PIECE_STEP)
    return max(min(PIECE_BYTES // row_bytes, rows // (2 * thread_count(pool))) // step, 1) * step


@kernel
def token_batch(input_bytes: int) -> int:
    return max(TOKEN_BYTES // (input_bytes * DOT_TOKENS), 8) * DOT_TOKENS


class _Preparing(NamedTuple):
    prepare: int
    x: int
    tokens: int
    depth: int
    rows: int


@routine
def prepare_piece(arguments: int, piece: int) -> None:
    job = read(arguments, _Preparing, 0)
    for t in piece_tokens(piece, job.tokens):
        call(job.prepare, (job.x + 4 * t * job.depth, job.depth, pointer(job.rows, np.int64)[t], 0))


@kernel
def prepare_inputs(pool: int, piece: int, stack: int, count: int, x: int, tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows of inputs for `count` operands that all multiply x: their memory, and their addresses [count, tokens]."""
    row_bytes = 0
    for n in range(count):
        row_bytes = max(row_bytes, read(stack, Operand, n).input_bytes)
    memory, addresses = input_rows(count * tokens, row_bytes)
    rows = addresses.reshape(count, tokens)
    for n in range(count):
        matrix = read(stack, Operand, n)
        if n and matrix.prepare == read(stack, Operand, n - 1).prepare:
            for t in range(tokens):
                rows[n, t] = rows[n - 1, t]
        else:
            job = _Preparing(prepare=matrix.prepare, x=x, tokens=tokens, depth=matrix.depth, rows=address_of(rows[n]))
            share(pool, piece, on_stack(job), -(-tokens // PIECE_TOKENS), ROW_COST * tokens * matrix.depth)
    return memory, rows


class LinearCall(NamedTuple):
    """out [tokens, rows] = x @ the stacked matrices, transposed, + bias"""

    pool: int
    prepare_piece: int
    linear_piece: int
    operands: int
    operand_count: int
    memory: int
    bias: int
    """0 for none."""
    x: int
    tokens: int
    out: int
    rows: int


class _LinearJob(NamedTuple):
    linear: int
    inputs: int
    piece_rows: int
    batches: int
    batch: int


@routine
def linear_piece(arguments: int, piece: int) -> None:
    """Some rows of one matrix, for a batch of tokens."""
    job = read(arguments, _LinearJob, 0)
    linear = read(job.linear, LinearCall, 0)
    t, first = piece % job.batches * job.batch, piece // job.batches * job.piece_rows
    number, rows_before, matrix = 0, 0, read(linear.operands, Operand, 0)
    while first >= matrix.rows:
        first -= -(-matrix.rows // job.piece_rows) * job.piece_rows
        number, rows_before = number + 1, rows_before + matrix.rows
        matrix = read(linear.operands, Operand, number)
    column = rows_before + first
    product = Product(
        operand=linear.operands + number * OPERAND_BYTES,
        memory=linear.memory,
        first=first,
        rows=min(job.piece_rows, matrix.rows - first),
        inputs=job.inputs + 8 * (number * linear.tokens + t),
        tokens=min(job.batch, linear.tokens - t),
        out=linear.out + 4 * (t * linear.rows + column),
        out_stride=4 * linear.rows,
        then=0,
    )
    call(matrix.multiply, (on_stack(product),))
    if linear.bias:
        bias = floats(linear.bias + 4 * column, product.rows)
        for n in range(product.tokens):
            out = floats(product.out + n * product.out_stride, product.rows)
            for i in range(product.rows):
                out[i] += bias[i]


@routine
def linear(arguments: int, _: int) -> None:
    own = read(arguments, LinearCall, 0)
    matrix = read(own.operands, Operand, 0)
    memory, inputs = prepare_inputs(own.pool, own.prepare_piece, own.operands, own.operand_count, own.x, own.tokens)
    size, row_pieces = piece_rows(own.pool, matrix.row_bytes, own.rows, PIECE_STEP), 0
    for n in range(own.operand_count):
        row_pieces += -(-read(own.operands, Operand, n).rows // size)
    batches = -(-own.tokens // token_batch(matrix.input_bytes))
    batch = -(-own.tokens // (batches * DOT_TOKENS)) * DOT_TOKENS
    batches = -(-own.tokens // batch)
    job = _LinearJob(linear=arguments, inputs=address_of(inputs), piece_rows=size, batches=batches, batch=batch)
    share(own.pool, own.linear_piece, on_stack(job), batches * row_pieces, own.tokens * own.rows * matrix.depth)
    keep_alive(memory, inputs)


class GatherCall(NamedTuple):
    """out [tokens, depth] = scale * matrix[rows]"""

    operand: int
    memory: int
    rows: int
    tokens: int
    scale: float
    out: int


@routine
def gather(arguments: int, piece: int) -> None:
    own = read(arguments, GatherCall, 0)
    matrix, rows = read(own.operand, Operand, 0), ints(own.rows, own.tokens)
    for t in piece_tokens(piece, own.tokens):
        out = floats(own.out + 4 * t * matrix.depth, matrix.depth)
        call(matrix.read_row, (own.operand, own.memory, np.int64(rows[t]), address_of(out)))
        for i in range(matrix.depth):
            out[i] *= np.float32(own.scale)
