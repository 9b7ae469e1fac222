"""Spreads the bit fields of GGUF's blocks into a byte for each number. `blocks` is always uint8 [count, size]."""

import functools
from typing import Any, NamedTuple

import numpy as np

from gpud.device.cpu.native import long_kernel

_BITS_AS_BYTES = np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little").view(np.uint64)


class Field(NamedTuple):
    """Numbers of so many `bits`, from byte `start` of a block.

    Its bytes come in runs. The lowest bits of each byte of a run are the first numbers, the next bits of each byte
    are the following numbers, and so on. Then the next run begins.
    """

    start: int
    bits: int
    run: int


def read_fields(blocks: np.ndarray, count: int, *fields: Field) -> np.ndarray:
    """uint8 [blocks, count]. The first field has each number's lowest bits, and the next one those above them."""
    numbers, lowest = np.zeros((len(blocks), count), np.uint8), 0
    for start, bits, run in fields:
        source = blocks[:, start : start + count * bits // 8]
        if (bits, run) == (1, 1):
            add_bits(source, lowest, numbers)
        else:
            word = np.dtype(np.uint8 if run % 8 else np.uint64)
            spread = _spreader(bits, run // word.itemsize, source.shape[1] // run, word.itemsize)
            spread(source.view(word), np.uint64(lowest), numbers.view(word))
        lowest += bits
    return numbers


def add_bits(source: np.ndarray, position: int, numbers: np.ndarray) -> None:
    """Each bit of `source` in turn goes to that position of one of the numbers."""
    add_entries(source, _BITS_AS_BYTES << np.uint64(position), numbers.view(np.uint64))


@long_kernel
def add_entries(indices: np.ndarray, table: np.ndarray, words: np.ndarray) -> None:
    for block in range(words.shape[0]):
        for n in range(words.shape[1]):
            words[block, n] |= table[indices[block, n]]


@functools.cache
def _spreader(bits: int, run_words: int, runs: int, word_bytes: int) -> Any:
    """A kernel for one shape of field, whose loops the compiler unrolls."""
    stacked, mask = 8 // bits, np.uint64(int.from_bytes(bytes([2**bits - 1] * word_bytes)))

    def spread(source: np.ndarray, lowest: np.uint64, words: np.ndarray) -> None:
        for block in range(words.shape[0]):
            for run in range(runs):
                for n in range(run_words):
                    word = np.uint64(source[block, np.uint64(run * run_words + n)])
                    for k in range(stacked):
                        place = np.uint64((run * stacked + k) * run_words + n)
                        words[block, place] |= (word >> np.uint64(k * bits) & mask) << lowest

    spread.__qualname__ += f"_{bits}_{run_words}_{runs}_{word_bytes}"  # its name in Numba's cache
    return long_kernel(spread)
