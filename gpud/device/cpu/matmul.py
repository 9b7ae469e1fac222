"""Products of activations with stored weights."""

import functools
from typing import Any

import numpy as np
from numba import carray

from gpud.device.cpu.native import address_of, call, keep_alive, kernel, long_kernel, pointer, routine, task
from gpud.device.cpu.simd import (
    BF16,
    BF16_PAIRS,
    DOT_ROWS,
    DOT_TOKENS,
    F16,
    F32,
    FP8,
    FP8_GAIN,
    LANES,
    MXFP4,
    dot_tile,
    from_half,
    put_evens_first,
    reinterpret,
    unpack_mxfp4,
)
from gpud.device.cpu.thread_pool import share, team_size

PIECE_BYTES = 512 * 1024
"""The most weights for one piece of a job."""
BLOCK_BYTES = 32 * 1024
"""Of weights that stay in cache while the tokens pass by."""
TOKEN_BYTES = 384 * 1024
"""Of activations that stay in L2 while the weights pass by."""
RUN = 32
"""Rows of inputs are padded to a multiple of this, and pieces start on one."""
Coding = tuple[int, int]
"""A kind of weights, and the address of its `multiplier`."""
NO_SCALES = (0, 0, 0, 0, 0)
f32 = np.float32


@kernel
def bytes_in_row(kind: int, depth: int) -> int:
    return depth // 2 if kind == MXFP4 else depth * (4 if kind == F32 else 1 if kind == FP8 else 2)


@kernel
def piece_rows(board: int, kind: int, depth: int, rows: int) -> int:
    """Long pieces stream best, but each thread needs a few of the job's `rows`, so that all finish together."""
    return max(min(PIECE_BYTES // bytes_in_row(kind, depth), rows // (4 * team_size(board))) // RUN, 1) * RUN


@kernel
def token_batch(depth: int) -> int:
    return max(TOKEN_BYTES // (4 * depth * DOT_TOKENS), 8) * DOT_TOKENS


@kernel
def input_rows(count: int, depth: int) -> tuple[np.ndarray, np.ndarray]:
    """Memory for rows of inputs, and each row's address. An odd number of cache lines apart, they share no set."""
    stride = -(-depth // RUN) * 4 * RUN + 64
    memory, addresses = np.empty(count * stride + 64, np.uint8), np.empty(count, np.int64)
    for n in range(count):
        addresses[n] = -(-address_of(memory) // 64) * 64 + n * stride
    return memory, addresses


@kernel
def put(kind: int, values: np.ndarray, row: int, start: int) -> None:
    """Write `values`, padded to a whole RUN, into a row of inputs from column `start`, as `dot_tile` reads it."""
    count, padded = len(values), -(-len(values) // RUN) * RUN
    if kind == BF16_PAIRS:
        halves = pointer(row + 2 * start, np.uint16)
        for i in range(count):
            bits = reinterpret(values[i], np.uint32)
            halves[i] = np.uint32(bits + np.uint32(0x7FFF) + ((bits >> np.uint32(16)) & np.uint32(1))) >> np.uint32(16)
        for i in range(count, padded):
            halves[i] = 0
        return
    floats, source = pointer(row + 4 * start, np.float32), pointer(address_of(values), np.float32)
    whole = count // RUN * RUN
    evens_first = kind in (BF16, MXFP4)
    if evens_first:
        for first in range(0, whole, 2 * LANES):
            put_evens_first(address_of(values) + 4 * first, row + 4 * (start + first))
    else:
        for i in range(whole):
            floats[i] = source[i]
    for i in range(whole, padded):
        place = i - i % (2 * LANES) + i % 2 * LANES + i % (2 * LANES) // 2 if evens_first else i
        floats[place] = source[i] if i < count else 0


@kernel
def read_floats(kind: int, address: int, first: int, count: int, gain: int) -> np.ndarray:
    """`gain` times some elements of a stored array."""
    values, halves = np.empty(count, np.float32), pointer(address, np.uint16)
    for i in range(count):
        if kind == BF16:
            value = reinterpret(np.uint32(np.uint32(halves[first + i]) << np.uint32(16)), np.float32)
        else:
            value = from_half(halves[first + i]) if kind == F16 else pointer(address, np.float32)[first + i]
        values[i] = value * f32(gain)
    return values


@functools.cache
def multiplier(kind: int) -> Any:
    """The routine for one kind of weights. It is compiled when a model first needs it."""
    # Many tokens leave no registers for decoding MXFP4, so each block of it is unpacked for them first.
    tall = BF16 if kind == MXFP4 else kind

    def multiply(
        x: int, tokens: int, w: int, rows: int, depth: int, out: int, stride: int, then: int,
        scales: int, scale_kind: int, columns: int, row: int, shift: int,
    ) -> None:  # fmt: skip
        """out [tokens, rows] = x @ w.T.

        `x` points to the inputs' addresses, and `then` to the weights that this thread will probably read afterwards.
        The last five describe the stored scales, of which row r of w has row (row + r) >> shift.
        """
        row_bytes, last, tiles = bytes_in_row(kind, depth), rows - 1, -(-tokens // DOT_TOKENS)
        if kind == FP8:
            band, bands = row >> shift, ((row + last) >> shift) + 1 - (row >> shift)
            table = read_floats(scale_kind, scales, band * columns, bands * columns, FP8_GAIN)
            scales, row = address_of(table), row - (band << shift)
        grid = (scales, columns, row, shift)
        if tiles == 1:
            # Memory is the limit, and four long streams draw the most from it.
            gap = -(-rows // DOT_ROWS)
            for r in range(gap):
                numbers = (r, min(r + gap, last), min(r + 2 * gap, last), min(r + 3 * gap, last))
                dot_tile(kind, tokens, x, w, depth, numbers, grid, out, stride, x, 0)
        else:
            # Arithmetic is the limit. While one block of weights is in use, the next is prefetched at an even pace.
            tall_bytes = bytes_in_row(tall, depth)
            block = max(BLOCK_BYTES // tall_bytes // DOT_ROWS, 1) * DOT_ROWS
            pace, source = -(-64 * row_bytes // (tiles * tall_bytes)), w
            if kind == MXFP4:
                memory, unpacked = input_rows(1, block * depth // 2)
            for first in range(0, rows, block):
                ahead = w + (first + block) * row_bytes if first + block < rows else then
                if kind == MXFP4:
                    count, source = min(block, rows - first) * depth, unpacked[0] - first * tall_bytes
                    unpack_mxfp4(w + first * row_bytes, scales + (row + first) * columns, count, unpacked[0])
                for tile in range(tiles):
                    t = tile * tokens // tiles
                    height, target = (tile + 1) * tokens // tiles - t, out + t * stride
                    for r in range(first, min(first + block, rows), DOT_ROWS):
                        numbers = (r, min(r + 1, last), min(r + 2, last), min(r + 3, last))
                        dot_tile(tall, height, x + 8 * t, source, depth, numbers, grid, target, stride, ahead, pace)
                        ahead += DOT_ROWS * row_bytes // tiles
            if kind == MXFP4:
                keep_alive(memory)
        if kind == FP8:
            keep_alive(table)

    multiply.__qualname__ += f"_{kind}"
    return routine(multiply)


@task
def linear_piece(arguments: int, piece: int) -> None:
    kind, multiply, x, tokens, w, rows, depth, out, size, scales, columns, shift = carray(
        pointer(arguments, np.int64), 12
    )
    batch = token_batch(depth)
    t, first = piece // -(-rows // size) * batch, piece % -(-rows // size) * size
    w, out = w + first * bytes_in_row(kind, depth), out + 4 * (t * rows + first)
    product = (x + 8 * t, min(batch, tokens - t), w, min(size, rows - first), depth, out, 4 * rows, w)
    call(multiply, (*product, scales, F32, columns, first, shift))


@long_kernel
def linear(
    board: int, piece: int, coding: Coding, x: np.ndarray, w: int, scales: tuple[int, ...], out: np.ndarray
) -> None:
    """`scales` are the address, columns and shift of float32 ones."""
    (tokens, depth), rows = x.shape, out.shape[1]
    memory, inputs = input_rows(tokens, depth)
    for t in range(tokens):
        put(coding[0], x[t], inputs[t], 0)
    size = piece_rows(board, coding[0], depth, rows)
    job = np.array((*coding, address_of(inputs), tokens, w, rows, depth, address_of(out), size, *scales))
    share(board, piece, address_of(job), -(-tokens // token_batch(depth)) * -(-rows // size), tokens * rows * depth)
    keep_alive(memory, inputs, job)
