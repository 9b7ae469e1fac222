"""Small integers with scales, laid out for integer dot products. GGUF's types, AWQ, GPTQ and others all become this.

A weight is     factor * scale * level - offset,     where
- `level` comes from the weight's own code;
- `scale` is a small integer for each `group` of columns in a row, or 1 where a block is one group;
- `factor` is a float for each `block` of columns in a row;
- `offset` depends on the format's `offsets`.

A panel is ROWS rows, stored block after block. Everything in a block is an array over those rows, so that one vector
register serves them all. Four columns of the ROWS rows, a byte for each code, would make a quad of 64 bytes. Codes are
narrower, so they are cut into planes of 8, 4, 2 or 1 bits, lowest first, and a plane of b bits stacks 8 / b
neighbouring quads into one vector, the first in the lowest bits. A block has the planes of its first CHUNK columns,
then those of the next, and ends with the arrays that `BlockLayout` names. A last panel is filled up with zeros.
"""

import functools
from typing import Literal, NamedTuple

import numpy as np

from gpud.formats.format import STORED, Format, ceil_div

ROWS = 16
CHUNK = 32
VECTOR_BYTES = 4 * ROWS
_PLANES = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}

Offsets = Literal["none", "float", "zero point", "minimum", "packed minimum"]
"""
float           a second factor for each block
zero point      the factor times a byte for each block
minimum         a second factor for each block, times a byte for each group
packed minimum  the same, but the scale is the low half of one byte and the minimum its high half
"""


class BlockLayout(NamedTuple):
    """Where each array starts in a block of a panel, in bytes. The codes start at 0."""

    scales: int
    """int8 [groups, ROWS]"""
    minima: int
    """uint8 [groups, ROWS]: minima or zero points."""
    factors: int
    offset_factors: int
    """Both are [ROWS], of the format's `factor_dtype`."""
    size: int


class Unpacked(NamedTuple):
    """The numbers of a matrix [rows, depth] as plain arrays. Those that its format lacks are None."""

    codes: np.ndarray
    """uint8 [rows, depth]"""
    factors: np.ndarray
    """[rows, blocks]"""
    scales: np.ndarray | None = None
    """int8 [rows, groups]"""
    minima: np.ndarray | None = None
    """uint8 [rows, groups]"""
    offset_factors: np.ndarray | None = None
    """[rows, blocks]"""
    row_factors: np.ndarray | None = None
    """float32 [rows]"""


class Panels(Format, frozen=True, cache_hash=True, kw_only=True):
    title: str
    """What users call it, such as Q4_K."""
    bits: int
    block: int
    """16, 32, 64, 128 or 256. It divides the depth. The CPU rounds activations to int8 in blocks of the same size."""
    group: int
    """16, 32, or the same as `block`."""
    zero: int = 0
    """A level is the code less this, unless there is a table of `levels`."""
    levels: tuple[int, ...] = ()
    """The int8 that each 4-bit code stands for."""
    factor_dtype: str = "F16"
    gain: float = 1.0
    """Multiplies every weight. It lets E2M1's halves be whole levels."""
    offsets: Offsets = "none"
    row_factors: bool = False
    """Whether each panel starts with float32 [ROWS], which multiply its rows."""

    @property
    def name(self) -> str:
        return self.title

    @property
    def band(self) -> int:
        return ROWS

    @property
    def alignment(self) -> tuple[int, int]:
        return 16, 1

    @property
    def planes(self) -> tuple[int, ...]:
        return _PLANES[self.bits]

    @property
    def chunk(self) -> int:
        return min(CHUNK, self.block)

    @property
    def chunk_bytes(self) -> int:
        return ROWS * self.chunk * self.bits // 8

    @property
    def groups(self) -> int:
        """In a block."""
        return self.block // self.group

    @property
    def head_bytes(self) -> int:
        """Before a panel's first block."""
        return 4 * ROWS if self.row_factors else 0

    @property
    def layout(self) -> BlockLayout:
        return _block_layout(self)

    def panel_bytes(self, depth: int) -> int:
        return self.head_bytes + depth // self.block * self.layout.size

    def sizes(self, rows: int, depth: int) -> tuple[int, int]:
        return ceil_div(rows, ROWS) * self.panel_bytes(depth), 0

    def dequantise(self, values: np.ndarray, scales: np.ndarray, rows: int, depth: int) -> np.ndarray:
        return self.decode(self.unpack(values, rows, depth))

    def decode(self, numbers: Unpacked) -> np.ndarray:
        """float32 [rows, depth]"""

        def for_each_column(array: np.ndarray) -> np.ndarray:
            return array.astype(np.float32).repeat(numbers.codes.shape[1] // array.shape[1], axis=1)

        table = np.array(self.levels or np.arange(256) - self.zero, np.float32)
        factors, levels = for_each_column(numbers.factors) * np.float32(self.gain), table[numbers.codes]
        if self.offsets == "zero point":
            assert numbers.minima is not None
            levels -= for_each_column(numbers.minima)
        if numbers.scales is not None:
            factors *= for_each_column(numbers.scales)
        weights: np.ndarray = factors * levels
        if numbers.offset_factors is not None:
            minima = np.float32(1) if numbers.minima is None else for_each_column(numbers.minima)
            weights -= for_each_column(numbers.offset_factors) * minima * np.float32(self.gain)
        if numbers.row_factors is not None:
            weights *= numbers.row_factors[:, None]
        return weights

    def pack(self, numbers: Unpacked) -> np.ndarray:
        """The matrix's bytes."""
        rows, depth = numbers.codes.shape
        panels, blocks = ceil_div(rows, ROWS), depth // self.block

        def by_panel(array: np.ndarray, *shape: int) -> np.ndarray:
            """[rows, ...] -> [panels, ROWS, *shape]"""
            padded = np.zeros((panels * ROWS, *array.shape[1:]), array.dtype)
            padded[:rows] = array
            return padded.reshape(panels, ROWS, *shape)

        def by_block(array: np.ndarray) -> np.ndarray:
            """[rows, blocks * n] -> bytes [panels, blocks, n * ROWS * itemsize]"""
            turned = np.ascontiguousarray(by_panel(array, blocks, -1).transpose(0, 2, 3, 1))
            return turned.view(np.uint8).reshape(panels, blocks, -1)

        quads = by_panel(numbers.codes, depth // self.chunk, self.chunk // 4, 4).transpose(0, 2, 3, 1, 4)
        quads, planes = quads.reshape(panels, -1, self.chunk // 4, VECTOR_BYTES), []
        for width, lowest in zip(self.planes, (0, self.planes[0]), strict=False):
            stacked = ((quads >> lowest) & (2**width - 1)).reshape(*quads.shape[:2], -1, 8 // width, VECTOR_BYTES)
            shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
            planes.append(np.bitwise_or.reduce(stacked << shifts, axis=3))
        scales, minima = numbers.scales, numbers.minima
        if self.offsets == "packed minimum":
            assert scales is not None and minima is not None
            scales, minima = scales.view(np.uint8) | minima << 4, None
        arrays = [by_block(a) for a in (scales, minima, numbers.factors, numbers.offset_factors) if a is not None]
        body = np.concatenate([np.concatenate(planes, axis=2).reshape(panels, blocks, -1), *arrays], axis=2)
        heads = [] if numbers.row_factors is None else [by_panel(numbers.row_factors).view(np.uint8)]
        return np.concatenate([*heads, body.reshape(panels, -1)], axis=1).reshape(-1)

    def unpack(self, values: np.ndarray, rows: int, depth: int) -> Unpacked:
        layout, panels = self.layout, values.reshape(ceil_div(rows, ROWS), -1)
        blocks = panels[:, self.head_bytes :].reshape(len(panels), -1, layout.size)

        def by_row(start: int, end: int, dtype: np.dtype) -> np.ndarray | None:
            if start == end:
                return None
            array = np.ascontiguousarray(blocks[:, :, start:end]).view(dtype).reshape(len(panels), -1, ROWS)
            return array.transpose(0, 2, 1).reshape(len(panels) * ROWS, -1)[:rows]

        vectors = blocks[:, :, : layout.scales].reshape(len(panels), depth // self.chunk, -1, 1, VECTOR_BYTES)
        quads, first = np.zeros((*vectors.shape[:2], self.chunk // 4, VECTOR_BYTES), np.uint8), 0
        for width, lowest in zip(self.planes, (0, self.planes[0]), strict=False):
            count, shifts = self.chunk * width // 32, np.arange(0, 8, width, dtype=np.uint8)[:, None]
            quads |= ((vectors[:, :, first : first + count] >> shifts) & (2**width - 1)).reshape(quads.shape) << lowest
            first += count
        codes = quads.reshape(len(panels), -1, ROWS, 4).transpose(0, 2, 1, 3).reshape(-1, depth)[:rows]

        floats = STORED[self.factor_dtype]
        scales = by_row(layout.scales, layout.minima, STORED["I8"])
        minima = by_row(layout.minima, layout.factors, STORED["U8"])
        if self.offsets == "packed minimum":
            assert scales is not None
            scales, minima = scales & 15, scales.view(np.uint8) >> 4
        factors = by_row(layout.factors, layout.offset_factors, floats)
        assert factors is not None
        heads = np.ascontiguousarray(panels[:, : self.head_bytes]).view(np.float32).reshape(-1)[:rows]
        offset_factors = by_row(layout.offset_factors, layout.size, floats)
        return Unpacked(codes, factors, scales, minima, offset_factors, heads if self.row_factors else None)


@functools.cache
def _block_layout(form: Panels) -> BlockLayout:
    byte_array, float_array = form.groups * ROWS, ROWS * STORED[form.factor_dtype].itemsize
    scales = form.block // form.chunk * form.chunk_bytes
    minima = scales + (byte_array if form.groups > 1 else 0)
    factors = minima + (byte_array if form.offsets in ("zero point", "minimum") else 0)
    offset_factors = factors + float_array
    size = offset_factors + (0 if form.offsets in ("none", "zero point") else float_array)
    return BlockLayout(scales, minima, factors, offset_factors, size)
