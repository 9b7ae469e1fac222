"""Matrices in memory, without a checkpoint."""

import numpy as np

from gpud.device.interface import Linear
from gpud.device.samples import random_memory as random_memory
from gpud.device.samples import random_numbers as random_numbers
from gpud.formats.floats import Floats
from gpud.formats.format import DTYPES
from gpud.formats.matrix import Matrix, Stack
from gpud.formats.mlp import MlpLayout
from gpud.formats.panels import Panels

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
