"""A feed-forward network, such as an expert, as one run of memory. H is the hidden size and I its width."""

import functools
from typing import Literal, NamedTuple

from msgspec import Struct

from gpud.formats.format import DTYPES
from gpud.formats.matrix import Matrix, Placed, aligned, lay_out

Activation = Literal["silu", "gelu", "relu2"]
"""up * silu(gate); the same with GELU in its tanh form; or relu(up) squared, where there is no gate."""


class Clamp(Struct, frozen=True):
    """An activation: (up + offset) * gate * sigmoid(alpha * gate), with gate and up held within `limit`."""

    limit: float
    alpha: float
    offset: float = 1.0
    """gpt-oss has one, and DeepSeek-V4 none."""


class MlpPlaces(NamedTuple):
    """Where an MLP's parts lie. The numbers are byte offsets."""

    gate_up: tuple[Placed, ...]
    down: Placed
    gate_up_bias: int
    down_bias: int
    end: int


class MlpLayout(Struct, frozen=True, cache_hash=True):
    """It computes down(activation(gate(x), up(x))). Its bytes are its matrices, and then their biases."""

    gate_up: tuple[Matrix, ...]
    """Gate [I,H] and up [I,H], or one matrix [2I,H] for both. With no gate, up alone."""
    down: Matrix
    """[H,I]"""
    interleaved: bool = False
    """Whether the rows of that one matrix are gate's and up's in turn, rather than all of gate's first."""
    bias: str | None = None
    """The dtype of the biases, if there are any."""
    clamp: Clamp | None = None
    activation: Activation = "silu"
    """Unless there is a clamp."""

    @property
    def hidden(self) -> int:
        return self.down.rows

    @property
    def width(self) -> int:
        return self.down.depth

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return (*self.gate_up, self.down)

    @property
    def places(self) -> MlpPlaces:
        return _places(self)

    @property
    def size(self) -> int:
        return self.places.end


@functools.cache
def _places(layout: MlpLayout) -> MlpPlaces:
    placed, end = lay_out(layout.matrices)
    number_bytes = DTYPES[layout.bias].itemsize if layout.bias else 0
    gate_up_bias = aligned(end, number_bytes or 1)
    down_bias = gate_up_bias + 2 * layout.width * number_bytes
    return MlpPlaces(placed[:-1], placed[-1], gate_up_bias, down_bias, down_bias + layout.hidden * number_bytes)
