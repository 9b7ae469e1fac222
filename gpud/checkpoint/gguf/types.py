"""GGUF's types of tensor, and the format that each quantised one has in memory."""

from typing import NamedTuple

from gpud.formats.panels import Panels


class TensorType(NamedTuple):
    """A row is stored as blocks of `weights` numbers in `size` bytes."""

    name: str
    weights: int
    size: int

    def bytes_of(self, count: int) -> int:
        return count // self.weights * self.size


BY_NUMBER = {
    0: TensorType("F32", 1, 4),
    1: TensorType("F16", 1, 2),
    2: TensorType("Q4_0", 32, 18),
    3: TensorType("Q4_1", 32, 20),
    6: TensorType("Q5_0", 32, 22),
    7: TensorType("Q5_1", 32, 24),
    8: TensorType("Q8_0", 32, 34),
    10: TensorType("Q2_K", 256, 84),
    11: TensorType("Q3_K", 256, 110),
    12: TensorType("Q4_K", 256, 144),
    13: TensorType("Q5_K", 256, 176),
    14: TensorType("Q6_K", 256, 210),
    16: TensorType("IQ2_XXS", 256, 66),
    17: TensorType("IQ2_XS", 256, 74),
    18: TensorType("IQ3_XXS", 256, 98),
    19: TensorType("IQ1_S", 256, 50),
    20: TensorType("IQ4_NL", 32, 18),
    21: TensorType("IQ3_S", 256, 110),
    22: TensorType("IQ2_S", 256, 82),
    23: TensorType("IQ4_XS", 256, 136),
    24: TensorType("I8", 1, 1),
    25: TensorType("I16", 1, 2),
    26: TensorType("I32", 1, 4),
    27: TensorType("I64", 1, 8),
    28: TensorType("F64", 1, 8),
    29: TensorType("IQ1_M", 256, 56),
    30: TensorType("BF16", 1, 2),
    34: TensorType("TQ1_0", 256, 54),
    35: TensorType("TQ2_0", 256, 66),
    39: TensorType("MXFP4", 32, 17),
    40: TensorType("NVFP4", 64, 36),
    41: TensorType("Q1_0", 128, 18),
    42: TensorType("Q2_0", 64, 18),
    43: TensorType("F8_E4M3", 1, 1),
}
"""Those that gpud can name. It reads the floats, and those of `PANELS`."""
TYPES = {kind.name: kind for kind in BY_NUMBER.values()}


def _signed(*magnitudes: int) -> tuple[int, ...]:
    """The levels of a code whose fourth bit is the sign."""
    return (*magnitudes, *(-magnitude for magnitude in magnitudes))


_CURVE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_E2M1 = _signed(0, 1, 2, 3, 4, 6, 8, 12)

PANELS = {
    form.title: form
    for form in (
        Panels(title="Q8_0", bits=8, block=32, group=32, zero=128),
        Panels(title="Q4_0", bits=4, block=32, group=32, zero=8),
        Panels(title="Q4_1", bits=4, block=32, group=32, offsets="float"),
        Panels(title="Q5_0", bits=5, block=32, group=32, zero=16),
        Panels(title="Q5_1", bits=5, block=32, group=32, offsets="float"),
        Panels(title="Q2_K", bits=2, block=256, group=16, offsets="packed minimum"),
        Panels(title="Q3_K", bits=3, block=256, group=16, zero=4),
        Panels(title="Q4_K", bits=4, block=256, group=32, offsets="minimum"),
        Panels(title="Q5_K", bits=5, block=256, group=32, offsets="minimum"),
        Panels(title="Q6_K", bits=6, block=256, group=16, zero=32),
        Panels(title="IQ4_NL", bits=4, block=32, group=32, levels=_CURVE),
        Panels(title="IQ4_XS", bits=4, block=256, group=32, levels=_CURVE),
        Panels(title="IQ3_S", bits=4, block=256, group=32, levels=_signed(1, 3, 5, 7, 9, 11, 13, 15)),
        Panels(title="IQ3_XXS", bits=4, block=256, group=32, levels=_signed(4, 12, 20, 28, 36, 44, 52, 62), gain=0.25),
        Panels(title="MXFP4", bits=4, block=32, group=32, levels=_TWICE_E2M1, gain=0.5, factor_dtype="F8_E8M0"),
    )
}
