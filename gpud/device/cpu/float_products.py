"""The CPU's kernels for weights that are multiplied as floats: unquantised ones, FP8 and gpt-oss's MXFP4."""

from typing import Any

import numpy as np

from gpud.device.cpu.float_tiles import (
    BF16_PAIRS,
    DOT_ROWS,
    DOT_TOKENS,
    FP8,
    MXFP4,
    dot_tile,
    put_evens_first,
    unpack_mxfp4,
)
from gpud.device.cpu.native import address_of, built_once, floats, keep_alive, kernel, pointer, read, specialised
from gpud.device.cpu.operand import Operand, Product, input_rows
from gpud.device.cpu.simd import BF16, F16, F32, FP8_GAIN, KINDS, LANES, reinterpret, stored_float
from gpud.formats import mxfp4
from gpud.formats.floats import Floats
from gpud.formats.format import ceil_div
from gpud.formats.fp8 import Fp8
from gpud.formats.matrix import Placed

BLOCK_BYTES = 32 * 1024
"""Of weights that stay in cache while the tokens pass by."""
RUN = 32
"""Rows of inputs are padded to a multiple of this."""


def operand(placed: Placed, bf16_inputs: bool) -> Operand:
    matrix, form, grid = placed.matrix, placed.matrix.format, {}
    if isinstance(form, Floats):
        kind = BF16_PAIRS if bf16_inputs and form.dtype == "BF16" else KINDS[form.dtype]
    elif isinstance(form, Fp8):
        kind = FP8
        grid = {
            "scale_kind": KINDS[form.scale_dtype],
            "scale_columns": form.grid(matrix.rows, matrix.depth)[1],
            "scale_row_shift": form.tile_rows.bit_length() - 1,
            "scale_depth_shift": form.tile_depth.bit_length() - 1,
        }
    else:
        kind, grid = MXFP4, {"scale_columns": matrix.depth // mxfp4.GROUP}
    return Operand(
        prepare=_preparer(kind).address,
        multiply=_multiplier(kind).address,
        read_row=_row_reader(kind).address if kind in (BF16, F16, F32) else 0,
        input_bytes=4 * RUN * ceil_div(matrix.depth, RUN),
        input_step=RUN,
        rows=matrix.rows,
        depth=matrix.depth,
        row_bytes=matrix.sizes[0] // matrix.rows,
        values=placed.values,
        scales=placed.scales,
        **grid,
    )


@kernel
def read_floats(kind: int, address: int, first: int, count: int, gain: int) -> np.ndarray:
    """`gain` times some elements of a stored array."""
    values = np.empty(count, np.float32)
    for i in range(count):
        values[i] = stored_float(kind, address, first + i) * np.float32(gain)
    return values


@built_once
def _row_reader(kind: int) -> Any:
    def read_row(operand: int, memory: int, row: int, out: int) -> None:
        matrix = read(operand, Operand, 0)
        start, target = memory + matrix.values + row * matrix.row_bytes, pointer(out, np.float32)
        for i in range(matrix.depth):
            target[i] = stored_float(kind, start, i)

    return specialised(read_row, kind)


@built_once
def _preparer(kind: int) -> Any:
    evens_first = kind in (BF16, MXFP4)

    def prepare(address: int, count: int, row: int, start: int) -> None:
        source, padded = floats(address, count), -(-count // RUN) * RUN
        if kind == BF16_PAIRS:
            halves = pointer(row + 2 * start, np.uint16)
            for i in range(count):
                bits = reinterpret(source[i], np.uint32)
                odd = (bits >> np.uint32(16)) & np.uint32(1)
                halves[i] = np.uint32(bits + np.uint32(0x7FFF) + odd) >> np.uint32(16)
            for i in range(count, padded):
                halves[i] = 0
            return
        target, whole = pointer(row + 4 * start, np.float32), count // RUN * RUN
        if evens_first:
            for first in range(0, whole, 2 * LANES):
                put_evens_first(address + 4 * first, row + 4 * (start + first))
        else:
            for i in range(whole):
                target[i] = source[i]
        for i in range(whole, padded):
            place = i - i % (2 * LANES) + i % 2 * LANES + i % (2 * LANES) // 2 if evens_first else i
            target[place] = source[i] if i < count else 0

    return specialised(prepare, kind)


@built_once
def _multiplier(kind: int) -> Any:
    """It is compiled when a model first needs it."""
    # Many tokens leave no registers for decoding MXFP4, so each block of it is unpacked for them first.
    tall = BF16 if kind == MXFP4 else kind

    def multiply(arguments: int) -> None:
        product = read(arguments, Product, 0)
        matrix = read(product.operand, Operand, 0)
        x, tokens, rows, depth, row_bytes = product.inputs, product.tokens, product.rows, matrix.depth, matrix.row_bytes
        out, stride, last, tiles = product.out, product.out_stride, rows - 1, -(-tokens // DOT_TOKENS)
        w, scales = product.memory + matrix.values + product.first * row_bytes, product.memory + matrix.scales
        columns, shift, phase = matrix.scale_columns, matrix.scale_row_shift, product.first
        if kind == FP8:
            band, bands = phase >> shift, ((phase + last) >> shift) + 1 - (phase >> shift)
            table = read_floats(matrix.scale_kind, scales, band * columns, bands * columns, FP8_GAIN)
            scales, phase = address_of(table), phase - (band << shift)
        grid = (scales, columns, phase, shift, matrix.scale_depth_shift)
        if tiles == 1:
            # Memory is the limit, and four long streams draw the most from it.
            gap = -(-rows // DOT_ROWS)
            for r in range(gap):
                numbers = (r, min(r + gap, last), min(r + 2 * gap, last), min(r + 3 * gap, last))
                dot_tile(kind, tokens, x, w, depth, numbers, grid, out, stride, x, 0)
        else:
            # Arithmetic is the limit. While one block of weights is in use, the next is prefetched at an even pace.
            tall_bytes = 2 * depth if kind == MXFP4 else row_bytes
            block = max(BLOCK_BYTES // tall_bytes // DOT_ROWS, 1) * DOT_ROWS
            pace, source = -(-64 * row_bytes // (tiles * tall_bytes)), w
            if kind == MXFP4:
                memory, unpacked = input_rows(1, block * tall_bytes)
            for first in range(0, rows, block):
                ahead = w + (first + block) * row_bytes if first + block < rows else product.then or w
                if kind == MXFP4:
                    count, source = min(block, rows - first) * depth, unpacked[0] - first * tall_bytes
                    unpack_mxfp4(w + first * row_bytes, scales + (phase + first) * columns, count, unpacked[0])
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

    return specialised(multiply, kind)
