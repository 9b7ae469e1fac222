"""Matrices and feed-forward networks, as constants for the GPU's kernels. Offsets are in bytes."""

import functools
from dataclasses import dataclass

import numpy as np
import triton.language as tl

from gpud.device.cuda.launch import TYPE_NAMES
from gpud.errors import GpudError
from gpud.formats.floats import Floats
from gpud.formats.format import DTYPES, ceil_div
from gpud.formats.fp8 import Fp8
from gpud.formats.matrix import Matrix, Placed
from gpud.formats.mlp import Activation, MlpLayout
from gpud.formats.mxfp4 import Mxfp4
from gpud.formats.panels import Offsets, Panels

EIGHT = 8
"""Kernels take the rows of `Panels` so many at a time: half a panel."""


@dataclass(frozen=True)
class PanelCoding:
    """What `decode` needs of `Panels`. Fields mean what they do there and in its `BlockLayout`."""

    block: int
    group: int
    chunk: int
    low_bits: int
    high_bits: int
    """The widths of the planes."""
    offsets: Offsets
    gain: float
    chunk_bytes: int
    block_bytes: int
    head_bytes: int
    panel_bytes: int
    scales: int
    minima: int
    factors: int
    offset_factors: int
    has_table: bool
    table: tuple[int, ...]
    """Four words, with the byte for each code."""
    zero: int
    """The byte whose level is 0."""
    centre: int
    """A byte whose weight is small."""
    wide: bool
    """Whether bytes use their eighth bit, which bf16's fraction cannot hold."""
    raised_by: int
    """See `decode.raised_level`."""
    turn: int
    """How many neighbouring columns Triton gives a thread: more where bytes are loaded. It matters for speed only."""


@dataclass(frozen=True)
class Storage:
    """A placed matrix."""

    coding: str
    """Picks its product in `products.stored`, and its tiles."""
    rows: int
    depth: int
    values: int
    scales: int
    element: tl.dtype | None = None
    """Of floats, or of scales as they are loaded."""
    scale_dtype: str = ""
    tile_rows: int = 1
    tile_depth: int = 1
    columns: int = 1
    """These three describe the grid of FP8's scales."""
    panels: PanelCoding | None = None
    run: int = 1
    """Its product takes runs of so many rows, and is told the first row of each."""


@dataclass(frozen=True)
class MlpStorage:
    top_k: int
    hidden: int
    width: int
    gate: Storage
    up: Storage | None
    """None if its rows are among `gate`'s, or follow them in the same format."""
    up_padded_row: int
    """Where up's rows start then, if gate's last band is counted as whole."""
    interleaved: bool
    down: Storage
    bias_type: tl.dtype | None
    gate_up_bias: int
    down_bias: int
    limit: float | None
    alpha: float
    up_offset: float
    activation: Activation


@functools.cache
def storage(placed: Placed) -> Storage:
    matrix, form = placed.matrix, placed.matrix.format
    place = (matrix.rows, matrix.depth, placed.values, placed.scales)
    if isinstance(form, Floats):
        return Storage(form.dtype, *place, element=_triton_type(form.dtype))
    if isinstance(form, Fp8):
        return Storage(
            "FP8",
            *place,
            element=_triton_type(form.scale_dtype),
            scale_dtype=form.scale_dtype,
            tile_rows=form.tile_rows,
            tile_depth=form.tile_depth,
            columns=form.grid(matrix.rows, matrix.depth)[1],
        )
    if isinstance(form, Mxfp4):
        return Storage("MXFP4", *place)
    element, coding = _triton_type(form.factor_dtype), _panel_coding(form, matrix.depth)
    return Storage("panels", *place, element, form.factor_dtype, panels=coding, run=EIGHT)


def _panel_coding(form: Panels, depth: int) -> PanelCoding:
    layout = form.layout
    if form.levels:
        wide = not all(-64 <= level < 64 for level in form.levels)
        zero = centre = 128 if wide else 64
    else:
        wide, zero, centre = form.bits == 8, form.zero, 2 ** (form.bits - 1)
    table = np.array([level + zero for level in form.levels], np.uint8).view(np.uint32)
    loads_bytes = layout.scales < layout.factors or form.factor_dtype not in DTYPES
    return PanelCoding(
        block=form.block,
        group=form.group,
        chunk=form.chunk,
        low_bits=form.planes[0],
        high_bits=form.bits - form.planes[0],
        offsets=form.offsets,
        gain=form.gain,
        chunk_bytes=form.chunk_bytes,
        block_bytes=layout.size,
        head_bytes=form.head_bytes,
        panel_bytes=form.panel_bytes(depth),
        scales=layout.scales,
        minima=layout.minima,
        factors=layout.factors,
        offset_factors=layout.offset_factors,
        has_table=bool(form.levels),
        table=tuple(table.tolist()),
        zero=zero,
        centre=centre,
        wide=wide,
        raised_by=0 if wide else 128,
        turn=8 if loads_bytes else 4,
    )


@functools.cache
def mlp_storage(layout: MlpLayout, top_k: int) -> MlpStorage:
    places, clamp = layout.places, layout.clamp
    gate, up = places.gate_up[0], places.gate_up[-1]
    band = gate.matrix.format.band
    if gate.matrix.rows > layout.width and not layout.interleaved and layout.width % storage(gate).run:
        raise GpudError(f"a GPU cannot run fused {gate.matrix.format.name} experts {layout.width} wide; use the CPU")
    return MlpStorage(
        top_k=top_k,
        hidden=layout.hidden,
        width=layout.width,
        gate=storage(gate),
        up=None if gate.matrix.format == up.matrix.format else storage(up),
        up_padded_row=layout.width if gate is up else ceil_div(layout.width, band) * band,
        interleaved=layout.interleaved,
        down=storage(places.down),
        bias_type=_triton_type(layout.bias) if layout.bias else None,
        gate_up_bias=places.gate_up_bias,
        down_bias=places.down_bias,
        limit=clamp.limit if clamp else None,
        alpha=clamp.alpha if clamp else 1.0,
        up_offset=clamp.offset if clamp else 0.0,
        activation=layout.activation,
    )


def input_dtype(matrices: tuple[Matrix, ...]) -> np.dtype:
    """For activations that all of them multiply. Unlike formats meet in bf16, which every kernel takes."""
    dtypes = {matrix.format.input_dtype for matrix in matrices}
    return dtypes.pop() if len(dtypes) == 1 else DTYPES["BF16"]


def _triton_type(dtype: str) -> tl.dtype:
    return tl.dtype(TYPE_NAMES[DTYPES[dtype]]) if dtype in DTYPES else tl.uint8
