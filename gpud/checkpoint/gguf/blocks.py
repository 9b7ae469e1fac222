"""Where each quantised type keeps its numbers in a block. This imports Numba, so it is imported at the first repack.

Each function takes uint8 [count, size], and returns the numbers as if each block were a row.
"""

from collections.abc import Callable

import numpy as np

from gpud.checkpoint.gguf import codebooks
from gpud.checkpoint.gguf.bit_fields import Field, add_bits, add_entries, read_fields
from gpud.checkpoint.gguf.types import TYPES
from gpud.formats.format import STORED
from gpud.formats.panels import Unpacked

_SIGN_BIT = 3
_WITH_PARITY = np.array([n | n.bit_count() % 2 << 7 for n in range(128)], np.uint8)


def unpack(kind: str, data: np.ndarray) -> Unpacked:
    """From uint8 [rows, bytes of a row]."""
    by_block = _UNPACKERS[kind](data.reshape(-1, TYPES[kind].size))
    return Unpacked._make(None if array is None else array.reshape(len(data), -1) for array in by_block)


def _half(blocks: np.ndarray, start: int) -> np.ndarray:
    return blocks[:, start : start + 2].view(np.float16)


def _negated_half(blocks: np.ndarray, start: int) -> np.ndarray:
    """GGUF adds such an offset, and `Panels` subtracts it."""
    return (_half(blocks, start).view(np.uint16) ^ np.uint16(0x8000)).view(np.float16)


def _scales_and_minima(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Q4_K's and Q5_K's, of six bits. The last four of each borrow the top bits of the bytes of the first four."""
    scales, minima, rest = blocks[:, 4:16].view(np.uint32).T
    both = np.empty((2, len(blocks), 2), np.uint32)
    for own, first, nibbles in ((both[0], scales, rest), (both[1], minima, rest >> 4)):
        own[:, 0] = first & 0x3F3F3F3F
        own[:, 1] = nibbles & 0x0F0F0F0F | first >> 2 & 0x30303030
    return both[0].view(np.int8), both[1].view(np.uint8)


def _from_codebook(codebook: np.ndarray, indices: np.ndarray, signs: np.ndarray) -> np.ndarray:
    codes = np.zeros((len(indices), 256), np.uint8)
    add_entries(indices, codebook, codes.view(np.uint32))
    add_bits(signs, _SIGN_BIT, codes)
    return codes


def _q8_0(blocks: np.ndarray) -> Unpacked:
    codes = read_fields(blocks, 32, Field(2, bits=8, run=32))
    codes ^= 0x80
    return Unpacked(codes, _half(blocks, 0))


def _q4_0(blocks: np.ndarray) -> Unpacked:
    return Unpacked(read_fields(blocks, 32, Field(2, bits=4, run=16)), _half(blocks, 0))


def _q4_1(blocks: np.ndarray) -> Unpacked:
    codes = read_fields(blocks, 32, Field(4, bits=4, run=16))
    return Unpacked(codes, _half(blocks, 0), offset_factors=_negated_half(blocks, 2))


def _q5_0(blocks: np.ndarray) -> Unpacked:
    return Unpacked(read_fields(blocks, 32, Field(6, bits=4, run=16), Field(2, bits=1, run=1)), _half(blocks, 0))


def _q5_1(blocks: np.ndarray) -> Unpacked:
    codes = read_fields(blocks, 32, Field(8, bits=4, run=16), Field(4, bits=1, run=1))
    return Unpacked(codes, _half(blocks, 0), offset_factors=_negated_half(blocks, 2))


def _q2_k(blocks: np.ndarray) -> Unpacked:
    codes, both = read_fields(blocks, 256, Field(16, bits=2, run=32)), blocks[:, :16].copy()
    return Unpacked(codes, _half(blocks, 80), (both & 15).view(np.int8), both >> 4, _half(blocks, 82))


def _q3_k(blocks: np.ndarray) -> Unpacked:
    codes = read_fields(blocks, 256, Field(32, bits=2, run=32), Field(0, bits=1, run=32))
    scales = read_fields(blocks, 16, Field(96, bits=4, run=8), Field(104, bits=2, run=4))
    return Unpacked(codes, _half(blocks, 108), scales.view(np.int8) - 32)


def _q4_k(blocks: np.ndarray) -> Unpacked:
    codes = read_fields(blocks, 256, Field(16, bits=4, run=32))
    return Unpacked(codes, _half(blocks, 0), *_scales_and_minima(blocks), _half(blocks, 2))


def _q5_k(blocks: np.ndarray) -> Unpacked:
    codes = read_fields(blocks, 256, Field(48, bits=4, run=32), Field(16, bits=1, run=32))
    return Unpacked(codes, _half(blocks, 0), *_scales_and_minima(blocks), _half(blocks, 2))


def _q6_k(blocks: np.ndarray) -> Unpacked:
    codes = read_fields(blocks, 256, Field(0, bits=4, run=64), Field(128, bits=2, run=32))
    return Unpacked(codes, _half(blocks, 208), blocks[:, 192:208].view(np.int8))


def _iq4_xs(blocks: np.ndarray) -> Unpacked:
    scales = read_fields(blocks, 8, Field(4, bits=4, run=1), Field(2, bits=2, run=1))
    return Unpacked(read_fields(blocks, 256, Field(8, bits=4, run=16)), _half(blocks, 0), scales.view(np.int8) - 32)


def _iq3_s(blocks: np.ndarray) -> Unpacked:
    ninth_bits = read_fields(blocks, 64, Field(66, bits=1, run=1))
    indices = ninth_bits.astype(np.uint16) << 8 | blocks[:, 2:66]
    scales = 2 * read_fields(blocks, 8, Field(106, bits=4, run=1)).view(np.int8) + 1
    return Unpacked(_from_codebook(codebooks.IQ3_S, indices, blocks[:, 74:106]), _half(blocks, 0), scales)


def _iq3_xxs(blocks: np.ndarray) -> Unpacked:
    """A word for each group has four times seven signs, and then its scale. An eighth sign makes their number even."""
    words = blocks[:, 66:].copy().view(np.uint32)
    signs = np.stack([_WITH_PARITY.take(words >> shift & 127) for shift in (0, 7, 14, 21)], axis=-1)
    codes = _from_codebook(codebooks.IQ3_XXS, blocks[:, 2:66], signs.reshape(len(blocks), -1))
    return Unpacked(codes, _half(blocks, 0), 2 * (words >> 28).astype(np.int8) + 1)


def _mxfp4(blocks: np.ndarray) -> Unpacked:
    return Unpacked(read_fields(blocks, 32, Field(1, bits=4, run=16)), blocks[:, :1].view(STORED["F8_E8M0"]))


_UNPACKERS: dict[str, Callable[[np.ndarray], Unpacked]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": _q4_0,
    "IQ4_XS": _iq4_xs,
    "IQ3_S": _iq3_s,
    "IQ3_XXS": _iq3_xxs,
    "MXFP4": _mxfp4,
}
