"""`Panels.pack` at the speed that a load needs. This imports Numba, so readers import it when they first repack."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpud.device.cpu.native import long_kernel
from gpud.formats.panels import ROWS, Panels, Unpacked

BAND_WEIGHTS = 2**19
"""So many are unpacked at a time. Their codes stay in the processor's cache until they are packed."""
_EACH_BYTE = 0x01010101


def bands(
    form: Panels, rows: int, depth: int, target: np.ndarray, step: int = ROWS
) -> Iterator[tuple[range, np.ndarray]]:
    """Cuts a matrix into bands: the rows of each, and its part of `target`. They start on multiples of `step`."""
    height = max(BAND_WEIGHTS // (depth * step), 1) * step
    for first in range(0, rows, height):
        band = range(first, min(first + height, rows))
        yield band, target[form.sizes(band.start, depth)[0] : form.sizes(band.stop, depth)[0]]


def pack(form: Panels, numbers: Unpacked, target: np.ndarray) -> None:
    """Fill uint8 `target` with a matrix, or with a band of one."""
    rows, depth = numbers.codes.shape
    layout, panels = form.layout, target.reshape(-1, form.panel_bytes(depth))
    if len(panels) != -(-rows // ROWS):
        raise ValueError(f"{rows} rows do not make {len(panels)} panels")
    if rows % ROWS:
        panels[-1] = 0

    quads = np.ascontiguousarray(numbers.codes).view(np.uint32).reshape(rows, depth // form.block, form.block // 4)
    pack_codes = _code_packer(form.planes, form.chunk // 4, form.block // form.chunk)
    pack_codes(quads, panels.view(np.uint32), form.head_bytes // 4, layout.size // 4)

    def place(array: np.ndarray | None, start: int, blocks: int) -> None:
        if array is not None:
            kind = np.dtype(f"u{array.itemsize}")
            by_block = np.ascontiguousarray(array).view(kind).reshape(rows, blocks, -1)
            _pack_array(by_block, panels.view(kind), start // kind.itemsize, layout.size // kind.itemsize)

    scales, minima = numbers.scales, numbers.minima
    if form.offsets == "packed minimum":
        assert scales is not None and minima is not None
        scales, minima = scales.view(np.uint8) | minima << 4, None
    place(numbers.row_factors, 0, 1)
    for array, start in (
        (scales, layout.scales),
        (minima, layout.minima),
        (numbers.factors, layout.factors),
        (numbers.offset_factors, layout.offset_factors),
    ):
        place(array, form.head_bytes + start, depth // form.block)


@long_kernel
def _pack_array(array: np.ndarray, panels: np.ndarray, start: int, block_step: int) -> None:
    """[rows, blocks, n] becomes [n, ROWS] in each block. Unsigned indices spare Numba's test for negative ones."""
    rows, blocks, count = array.shape
    for row in range(rows):
        panel = np.uint64(row // ROWS)
        for block in range(blocks):
            first = start + block * block_step + row % ROWS
            for n in range(count):
                panels[panel, np.uint64(first + n * ROWS)] = array[row, block, n]


@functools.cache
def _code_packer(planes: tuple[int, ...], chunk_quads: int, block_chunks: int) -> Any:
    """A kernel for one shape of block, whose loops the compiler unrolls. A word is four codes of a row."""
    low_bits, high_bits = planes[0], sum(planes[1:])
    low_words, high_words = chunk_quads * low_bits // 8, chunk_quads * high_bits // 8
    low_stack, high_stack = 8 // low_bits, 8 // (high_bits or 8)
    low_mask, high_mask = (2**low_bits - 1) * _EACH_BYTE, (2**high_bits - 1) * _EACH_BYTE

    def pack_codes(quads: np.ndarray, panels: np.ndarray, start: int, block_step: int) -> None:
        for row in range(quads.shape[0]):
            panel = np.uint64(row // ROWS)
            for block in range(quads.shape[1]):
                for chunk in range(block_chunks):
                    first = start + block * block_step + chunk * (low_words + high_words) * ROWS + row % ROWS
                    for n in range(low_words):
                        word = 0
                        for k in range(low_stack):
                            quad = quads[row, block, np.uint64(chunk * chunk_quads + n * low_stack + k)]
                            word |= (quad & low_mask) << (k * low_bits)
                        panels[panel, np.uint64(first + n * ROWS)] = word
                    for n in range(high_words):
                        word = 0
                        for k in range(high_stack):
                            quad = quads[row, block, np.uint64(chunk * chunk_quads + n * high_stack + k)]
                            word |= (quad >> low_bits & high_mask) << (k * high_bits)
                        panels[panel, np.uint64(first + (low_words + n) * ROWS)] = word

    pack_codes.__qualname__ += f"_{sum(planes)}_{chunk_quads}_{block_chunks}"  # its name in Numba's cache
    return long_kernel(pack_codes)
