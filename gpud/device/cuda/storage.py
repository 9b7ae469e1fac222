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
from gpud.formats.mlp import MlpLayout
from gpud.formats.mxfp4 import Mxfp4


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
    """Of floats, or of FP8's scales."""
    tile_rows: int = 1
    tile_depth: int = 1
    columns: int = 1
    """These three describe the grid of FP8's scales."""


@dataclass(frozen=True)
class MlpStorage:
    top_k: int
    hidden: int
    width: int
    gate: Storage
    up: Storage | None
    """None if its rows are among `gate`'s, or follow them in the same format."""
    up_grid_row: int
    """Where up's rows start then, in the grid of FP8's scales."""
    interleaved: bool
    down: Storage
    bias_type: tl.dtype | None
    gate_up_bias: int
    down_bias: int
    limit: float | None
    alpha: float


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
            tile_rows=form.tile_rows,
            tile_depth=form.tile_depth,
            columns=form.grid(matrix.rows, matrix.depth)[1],
        )
    if isinstance(form, Mxfp4):
        return Storage("MXFP4", *place)
    raise GpudError(f"a GPU cannot run {form.name} weights")


@functools.cache
def mlp_storage(layout: MlpLayout, top_k: int) -> MlpStorage:
    places, clamp = layout.places, layout.clamp
    gate, up = places.gate_up[0], places.gate_up[-1]
    band = gate.matrix.format.band
    return MlpStorage(
        top_k=top_k,
        hidden=layout.hidden,
        width=layout.width,
        gate=storage(gate),
        up=None if gate.matrix.format == up.matrix.format else storage(up),
        up_grid_row=layout.width if gate is up else ceil_div(layout.width, band) * band,
        interleaved=layout.interleaved,
        down=storage(places.down),
        bias_type=_triton_type(layout.bias) if layout.bias else None,
        gate_up_bias=places.gate_up_bias,
        down_bias=places.down_bias,
        limit=clamp.limit if clamp else None,
        alpha=clamp.alpha if clamp else 1.0,
    )


def input_dtype(matrices: tuple[Matrix, ...]) -> np.dtype:
    """For activations that all of them multiply. Unlike formats meet in bf16, which every kernel takes."""
    dtypes = {matrix.format.input_dtype for matrix in matrices}
    return dtypes.pop() if len(dtypes) == 1 else DTYPES["BF16"]


def _triton_type(dtype: str) -> tl.dtype:
    return tl.dtype(TYPE_NAMES[DTYPES[dtype]])
