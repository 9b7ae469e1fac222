"""What a model with several residual streams asks of a device. T tokens, C streams, H hidden size.

Streams are float32 [T, C * H]. A layer reads one mix of them, and its result is written to each with a weight.
"""

from typing import NamedTuple, Protocol

import numpy as np

from gpud.device.interface import Array

MOST_STREAMS = 8


class Mixing(NamedTuple):
    """From logits to weights. A logit is first divided by the streams' root mean square, then scaled and biased.

    for reading    sigmoid + eps
    for writing    2 * sigmoid
    for carrying   a softmax of each row, made doubly stochastic by Sinkhorn's iteration
    """

    streams: int
    scales: Array
    biases: Array
    """Both are float32, for each logit."""
    iterations: int
    eps: float
    norm_eps: float


class Streams(Protocol):
    """A device's operations for such a model. Arrays are float32 unless there is a `dtype` for a product's input."""

    def write(self, streams: Array, delta: Array, weights: Array | None) -> None:
        """Add delta [T,H] to each stream, times weights [T,C] if there are any.

        With weights [T, C + C * C], stream j first becomes the sum over i of weights[C + i * C + j] * stream i.
        """

    def silu(self, x: Array, width: int, dtype: np.dtype) -> Array:
        """Of the first `width` columns."""

    def read_gated(
        self, streams: Array, gates: Array, logits: Array, count: int, dtype: np.dtype
    ) -> tuple[Array, Array]:
        """The sum of sigmoid(gates) * streams [T,H], and weights [T,C]: 2 * sigmoid of the last columns of `logits`."""

    def read_mixed(self, streams: Array, logits: Array, mixing: Mixing) -> tuple[Array, Array]:
        """A weighted sum [T,H] by the first C logits. C + C * C more, if they are there, give `write` its weights."""

    def match(self, keys: Array, queries: Array, values: Array, count: int) -> Array:
        """[T, C * H]: values [T,H] times a gate for each stream: sigmoid(the signed root of key · query / sqrt(H))."""
