"""What the products ask of the CPU's kernels for a format. Addresses are ints, and strides are in bytes."""

from typing import NamedTuple

import numpy as np

from gpud.device.cpu.native import address_of, kernel

PIECE_STEP = 32
"""Pieces of a product start on a multiple of so many rows."""


class Operand(NamedTuple):
    """A matrix as kernels see it: three routines of its format, and where it lies in some memory."""

    prepare: int
    """(floats, count, row, start): writes `count` floats into a row of inputs from column `start`, in the form that
    `multiply` reads."""
    multiply: int
    """(Product)"""
    read_row: int
    """(Operand, memory, row, out): a row's weights as floats."""
    input_bytes: int
    """Of a row of inputs."""
    input_step: int
    """`start` is a multiple of this."""
    rows: int
    depth: int
    row_bytes: int
    values: int
    scales: int
    """Both are offsets into the memory."""
    scale_kind: int = 0
    scale_columns: int = 0
    scale_row_shift: int = 0
    scale_depth_shift: int = 0
    """The scale of weight (r, c) is in row r >> scale_row_shift and column c >> scale_depth_shift of a grid."""


class Product(NamedTuple):
    """out [tokens, rows] = inputs @ matrix[first : first + rows].T. No sum depends on the other tokens."""

    operand: int
    memory: int
    first: int
    rows: int
    inputs: int
    """Points to the address of each token's prepared row."""
    tokens: int
    out: int
    out_stride: int
    then: int
    """The weights that this thread will probably read afterwards, or 0."""


@kernel
def input_rows(count: int, row_bytes: int) -> tuple[np.ndarray, np.ndarray]:
    """Memory for rows of inputs, and each row's address. An odd number of cache lines apart, they share no set."""
    stride = (-(-row_bytes // 64) | 1) * 64
    memory, addresses = np.empty(count * stride + 64, np.uint8), np.empty(count, np.int64)
    for n in range(count):
        addresses[n] = -(-address_of(memory) // 64) * 64 + n * stride
    return memory, addresses
