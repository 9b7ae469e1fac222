"""`Streams` on a GPU."""

import math

import numpy as np
from triton import next_power_of_2

from gpud.device.cuda import stream_kernels as kernels
from gpud.device.cuda.launch import Buffer, Driver, variant
from gpud.device.streams import Mixing
from gpud.formats.format import ceil_div

_F32 = np.dtype(np.float32)
_COLUMNS = 512


class CudaStreams:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def write(self, streams: Buffer, delta: Buffer, weights: Buffer | None) -> None:
        tokens, hidden = delta.shape
        sizes = {"COUNT": streams.shape[1] // hidden, "HIDDEN": hidden, "WEIGHTS": weights.shape[1] if weights else 0}
        kernel = variant(kernels.write_streams, **sizes, BC=_COLUMNS)
        self._driver.launch(kernel, (tokens, ceil_div(hidden, _COLUMNS)), streams, delta, weights)

    def silu(self, x: Buffer, width: int, dtype: np.dtype) -> Buffer:
        out = self._empty(dtype, x.shape[0], width)
        kernel = variant(kernels.silu, X_WIDTH=x.shape[1], WIDTH=width, BC=_COLUMNS)
        self._driver.launch(kernel, (x.shape[0], ceil_div(width, _COLUMNS)), x, out)
        return out

    def read_gated(
        self, streams: Buffer, gates: Buffer, logits: Buffer, count: int, dtype: np.dtype
    ) -> tuple[Buffer, Buffer]:
        tokens, hidden = streams.shape[0], streams.shape[1] // count
        out, weights = self._empty(dtype, tokens, hidden), self._empty(_F32, tokens, count)
        kernel = variant(kernels.read_gated, COUNT=count, HIDDEN=hidden, LOGITS=logits.shape[1], BC=_COLUMNS)
        self._driver.launch(kernel, (tokens, ceil_div(hidden, _COLUMNS)), streams, gates, logits, out, weights)
        return out, weights

    def read_mixed(self, streams: Buffer, logits: Buffer, mixing: Mixing) -> tuple[Buffer, Buffer]:
        count, scales, biases, iterations, eps, norm_eps = mixing
        tokens, hidden = streams.shape[0], streams.shape[1] // count
        out, weights = self._empty(_F32, tokens, hidden), self._empty(_F32, tokens, count + count * count)
        sizes = {"COUNT": count, "HIDDEN": hidden, "LOGITS": logits.shape[1], "BC": next_power_of_2(hidden)}
        inputs = (streams, logits, scales, biases, iterations, float(eps), float(norm_eps))
        self._driver.launch(variant(kernels.read_mixed, 16, 1, **sizes), (tokens,), *inputs, out, weights)
        return out, weights

    def match(self, keys: Buffer, queries: Buffer, values: Buffer, count: int) -> Buffer:
        (tokens, hidden), out = values.shape, self._empty(_F32, *keys.shape)
        kernel = variant(kernels.match, 16, COUNT=count, HIDDEN=hidden, BC=next_power_of_2(hidden))
        self._driver.launch(kernel, (tokens,), keys, queries, values, out)
        return out

    def _empty(self, dtype: np.dtype, *shape: int) -> Buffer:
        address, owner = self._driver.scratch(math.prod(shape) * dtype.itemsize)
        return Buffer(address, shape, dtype, owner)
