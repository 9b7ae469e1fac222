"""The trials of a GPU's `Streams`, against plain NumPy. They are at the real sizes, with the kernels that serve."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from gpud.device.cuda.device import CudaDevice
from gpud.device.cuda.launch import Buffer, Driver
from gpud.device.cuda.streams import CudaStreams
from gpud.device.interface import Array
from gpud.device.streams import Mixing

_Trials = Iterator[tuple[str, Buffer, np.ndarray]]
_TOKENS = 3


class ProvenStreams(CudaStreams):
    def __init__(self, driver: Driver, require: Callable[[Any, Hashable], None]) -> None:
        """`require` runs some trials for a kind of layer, unless they have passed."""
        super().__init__(driver)
        self._require = require

    def write(self, streams: Buffer, delta: Buffer, weights: Buffer | None) -> None:
        hidden = delta.shape[1]
        self._require(_write_trials, (streams.shape[1] // hidden, hidden, weights.shape[1] if weights else 0))
        super().write(streams, delta, weights)

    def silu(self, x: Buffer, width: int, dtype: np.dtype) -> Buffer:
        self._require(_silu_trials, (x.shape[1], width, dtype))
        return super().silu(x, width, dtype)

    def read_gated(
        self, streams: Buffer, gates: Buffer, logits: Buffer, count: int, dtype: np.dtype
    ) -> tuple[Buffer, Buffer]:
        self._require(_gated_trials, (count, streams.shape[1] // count, logits.shape[1], dtype))
        return super().read_gated(streams, gates, logits, count, dtype)

    def read_mixed(self, streams: Buffer, logits: Buffer, mixing: Mixing) -> tuple[Buffer, Buffer]:
        settings = mixing._replace(scales=None, biases=None)
        self._require(_mixed_trials, (settings, streams.shape[1] // mixing.streams, logits.shape[1]))
        return super().read_mixed(streams, logits, mixing)

    def match(self, keys: Buffer, queries: Buffer, values: Buffer, count: int) -> Buffer:
        self._require(_match_trials, (count, values.shape[1]))
        return super().match(keys, queries, values, count)


def _write_trials(device: CudaDevice, rng: np.random.Generator, kind: tuple[int, int, int]) -> _Trials:
    count, hidden, width = kind
    streams, delta, weights = _noise(rng, count, hidden), _noise(rng, 1, hidden), _noise(rng, width)
    carried = weights[:, count:].reshape(-1, count, count).swapaxes(1, 2) @ streams if width > count else streams
    expected = carried + delta * (weights[:, :count, None] if width else 1)
    found = device.upload(_rows(streams))
    device.streams().write(found, device.upload(_rows(delta)), device.upload(weights) if width else None)
    yield "writes to residual streams", found, _rows(expected)


def _silu_trials(device: CudaDevice, rng: np.random.Generator, kind: tuple[int, int, np.dtype]) -> _Trials:
    given, width, dtype = kind
    x = _noise(rng, given)
    found = device.streams().silu(device.upload(x), width, dtype)
    yield "gates of residual streams", found, (x * _sigmoid(x))[:, :width]


def _gated_trials(device: CudaDevice, rng: np.random.Generator, kind: tuple[int, int, int, np.dtype]) -> _Trials:
    count, hidden, width, dtype = kind
    streams, gates, logits = _noise(rng, count, hidden), _noise(rng, count, hidden), _noise(rng, width)
    inputs = (device.upload(_rows(streams)), device.upload(_rows(gates)), device.upload(logits))
    mixed, weights = device.streams().read_gated(*inputs, count, dtype)
    yield "gated residual streams", mixed, (streams * _sigmoid(gates)).sum(1)
    yield "weights of residual streams", weights, 2 * _sigmoid(logits[:, -count:])


def _mixed_trials(device: CudaDevice, rng: np.random.Generator, kind: tuple[Mixing, int, int]) -> _Trials:
    mixing, hidden, width = kind
    count, eps = mixing.streams, mixing.eps
    streams, raw, (scales, biases, _) = 2 * _noise(rng, count, hidden), _noise(rng, width), _noise(rng, width)
    logits = raw / np.sqrt(np.square(_rows(streams)).mean(1, keepdims=True) + mixing.norm_eps) * scales + biases
    mixing = mixing._replace(scales=device.upload(scales), biases=device.upload(biases))
    mixed, weights = device.streams().read_mixed(device.upload(_rows(streams)), device.upload(raw), mixing)
    yield "mixed residual streams", mixed, ((_sigmoid(logits[:, :count, None]) + eps) * streams).sum(1)
    if width > count:
        carried = np.exp(logits[:, 2 * count :].reshape(-1, count, count))
        carried = carried / carried.sum(2, keepdims=True) + eps
        for axis in [1, *[2, 1] * (mixing.iterations - 1)]:
            carried /= carried.sum(axis, keepdims=True) + eps
        writing = 2 * _sigmoid(logits[:, count : 2 * count])
        yield "weights of residual streams", weights, np.hstack([writing, _rows(carried)])


def _match_trials(device: CudaDevice, rng: np.random.Generator, kind: tuple[int, int]) -> _Trials:
    count, hidden = kind
    keys, queries, values = _noise(rng, count, hidden), _noise(rng, count, hidden), _noise(rng, 1, hidden)
    products = (keys * queries).sum(2, keepdims=True) / hidden**0.5
    inputs = (device.upload(_rows(keys)), device.upload(_rows(queries)), device.upload(_rows(values)))
    expected = _sigmoid(np.sign(products) * np.sqrt(abs(products))) * values
    yield "lookups for residual streams", device.streams().match(*inputs, count), _rows(expected)


def _noise(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal((_TOKENS, *shape), np.float32)


def _rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(_TOKENS, -1)


def _sigmoid(x: np.ndarray) -> Array:
    return (1 + np.tanh(x / 2)) / 2
