"""Matrices in memory, without a checkpoint."""

import numpy as np

from gpud.device.interface import Linear
from gpud.formats.floats import Floats
from gpud.formats.format import DTYPES, STORED
from gpud.formats.fp8 import Fp8
from gpud.formats.matrix import Matrix, Stack, lay_out
from gpud.formats.mlp import MlpLayout
from gpud.formats.mxfp4 import Mxfp4
from gpud.formats.panels import Panels, Unpacked

_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_CURVE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_HALVES = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

PANELS = {
    form.title: form
    for form in (
        Panels(title="2 bits", bits=2, block=256, group=16, offsets="packed minimum"),
        Panels(title="3 bits", bits=3, block=256, group=16, zero=4),
        Panels(title="4 bits", bits=4, block=32, group=32, zero=8),
        Panels(title="4 bits, minima", bits=4, block=256, group=32, offsets="minimum"),
        Panels(title="4 bits, curve", bits=4, block=256, group=32, levels=_CURVE),
        Panels(title="4 bits, powers", bits=4, block=32, group=32, levels=_HALVES, gain=0.5, factor_dtype="F8_E8M0"),
        Panels(
            title="4 bits, rows", bits=4, block=16, group=16, levels=_HALVES, factor_dtype="F8_E4M3", row_factors=True
        ),
        Panels(title="4 bits, zeros", bits=4, block=128, group=128, offsets="zero point", factor_dtype="BF16"),
        Panels(title="5 bits", bits=5, block=32, group=32, offsets="float"),
        Panels(title="6 bits", bits=6, block=256, group=16, zero=32),
        Panels(title="8 bits", bits=8, block=32, group=32, zero=128),
        Panels(title="8 bits, zeros", bits=8, block=64, group=64, offsets="zero point", factor_dtype="F32"),
    )
}
"""Between them, every feature of the format."""


def float_linear(device, weight, bias=None):
    stack = Stack((Matrix(Floats(_NAMES[weight.dtype]), *weight.shape),))
    return Linear(
        stack, device.upload(weight.reshape(-1).view(np.uint8)), None if bias is None else device.upload(bias)
    )


def mlp_layout(hidden, width, gate, up=None, down=None):
    return MlpLayout(
        (Matrix(gate, width, hidden), Matrix(up or gate, width, hidden)), Matrix(down or gate, hidden, width)
    )


def float_mlp(hidden, width, dtype):
    return mlp_layout(hidden, width, Floats(_NAMES[dtype]))


def random_numbers(rng, form, rows, depth):
    """Any codes and scales, with factors that make the weights about as large as a trained model's."""
    blocks, groups, packed = (rows, depth // form.block), (rows, depth // form.group), form.offsets == "packed minimum"
    scale = 1 if form.groups == 1 else 15 if packed else 127
    level = max(form.levels) * form.gain if form.levels else 2 ** (form.bits - 1)
    size = 1 if form.row_factors else 2 / (scale * level * depth**0.5)
    minima = {"zero point": 2**form.bits, "minimum": 64, "packed minimum": 16}.get(form.offsets)

    def factors(size):
        return (size * rng.uniform(0.5, 2, blocks)).astype(np.float32).astype(STORED[form.factor_dtype])

    return Unpacked(
        codes=rng.integers(2**form.bits, size=(rows, depth), dtype=np.uint8),
        factors=factors(size),
        scales=rng.integers(0 if packed else -128, scale + 1, groups, np.int8) if form.groups > 1 else None,
        minima=rng.integers(minima, size=groups, dtype=np.uint8) if minima else None,
        offset_factors=None if form.offsets in ("none", "zero point") else factors(depth**-0.5 / (minima or 1)),
        row_factors=rng.uniform(0.5, 2, rows).astype(np.float32) / (level * depth**0.5) if form.row_factors else None,
    )


def random_memory(rng, matrices):
    """uint8, for matrices in any formats."""
    placed, size = lay_out(matrices)
    memory = np.zeros(size, np.uint8)
    for matrix, *starts in placed:
        for start, array in zip(starts, _random_runs(rng, matrix), strict=False):
            memory[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
    return memory


def _random_runs(rng, matrix):
    form, shape = matrix.format, (matrix.rows, matrix.depth)
    if isinstance(form, Panels):
        return [form.pack(random_numbers(rng, form, *shape))]
    if isinstance(form, Mxfp4):
        return [
            rng.integers(256, size=matrix.sizes[0], dtype=np.uint8),
            rng.integers(117, 121, matrix.sizes[1], np.uint8),
        ]
    values = rng.standard_normal(shape, np.float32)
    if isinstance(form, Fp8):
        scales = np.full(form.grid(*shape), matrix.depth**-0.5 / 64, np.float32)
        return [(64 * values).astype(STORED["F8_E4M3"]), scales.astype(STORED[form.scale_dtype])]
    return [(values * matrix.depth**-0.5).astype(DTYPES[form.dtype])]
