"""The trials of a GPU's `Recurrence`, against plain NumPy. They are at the real sizes, with the kernels that serve."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gpud.device.batch import Packer, Run, StateSlots
from gpud.device.cuda.device import CudaDevice
from gpud.device.cuda.launch import Buffer, Driver
from gpud.device.cuda.recurrence import CudaRecurrence
from gpud.device.interface import Array, Batch, Phase, padded_head
from gpud.device.recurrence import Columns, Convolution, Gate, HeadColumns, Scan

_Trials = Iterator[tuple[str, Buffer, np.ndarray]]
_TOKENS, _SAVED_AFTER = 19, 5


class _ColumnsKind(NamedTuple):
    width: int
    block: int
    channels: int


class ProvenRecurrence(CudaRecurrence):
    def __init__(self, driver: Driver, require: Callable[[Any, Hashable], None]) -> None:
        """`require` runs some trials for a kind of layer, unless they have passed."""
        super().__init__(driver)
        self._require = require

    def pick(self, x: Buffer, columns: Columns) -> Buffer:
        self._require(_pick_trials, _kind(x, columns))
        return super().pick(x, columns)

    def convolve(self, x: Buffer, convolution: Convolution, batch: Batch) -> Buffer:
        columns, taps, bias, _, dilation = convolution
        self._require(_convolution_trials, (_kind(x, columns), taps.shape[0], dilation, bias is not None))
        return super().convolve(x, convolution, batch)

    def scan(self, convolved: Buffer, projected: Buffer, scan: Scan, batch: Batch) -> Buffer:
        sizes = scan._replace(columns=None, rates=None, matrices=None)
        self._require(_scan_trials, (sizes, scan.columns.shape[0], projected.shape[1]))
        return super().scan(convolved, projected, scan, batch)

    def gate(self, x: Buffer, projected: Buffer, gate: Gate, dtype: np.dtype) -> Buffer:
        settings = (gate.group, gate.sigmoid, gate.gain is not None, gate.norm_first)
        self._require(_gate_trials, (_kind(projected, gate.columns), *settings, x.dtype, dtype))
        return super().gate(x, projected, gate, dtype)


def _kind(x: Buffer, columns: Columns) -> _ColumnsKind:
    return _ColumnsKind(x.shape[1], columns.block, columns.channels)


def _inputs(device: CudaDevice, rng: np.random.Generator, kind: _ColumnsKind) -> tuple[np.ndarray, Columns, np.ndarray]:
    """An array, its first blocks in reverse, and what those hold."""
    x = rng.standard_normal((_TOKENS, kind.width), np.float32)
    starts = np.arange(0, kind.channels, kind.block, dtype=np.int32)[::-1]
    return x, Columns(device.upload(starts), kind.block), x[:, (starts[:, None] + np.arange(kind.block)).reshape(-1)]


def _pick_trials(device: CudaDevice, rng: np.random.Generator, kind: _ColumnsKind) -> _Trials:
    x, columns, picked = _inputs(device, rng, kind)
    yield "gated attention", device.recurrence().pick(device.upload(x), columns), picked


def _convolution_trials(
    device: CudaDevice, rng: np.random.Generator, kind: tuple[_ColumnsKind, int, int, bool]
) -> _Trials:
    (sizes, count, dilation, has_bias), recurrence = kind, device.recurrence()
    (x, columns, picked), reach = _inputs(device, rng, sizes), (count - 1) * dilation
    taps, bias = (rng.standard_normal(shape, np.float32) for shape in ((count, sizes.channels), (sizes.channels,)))
    padded = np.pad(picked, ((reach, 0), (0, 0)))
    total = np.sum([taps[n] * padded[n * dilation :][:_TOKENS] for n in range(count)], axis=0)
    total += bias if has_bias else 0
    history = recurrence.states(2, reach, sizes.channels)
    layer = Convolution(columns, device.upload(taps), device.upload(bias) if has_bias else None, history, dilation)
    for rows, batch in _steps(device):
        found = recurrence.convolve(device.upload(x[rows]), layer, batch)
        yield "convolutions", found, total[rows] * _sigmoid(total[rows])


def _scan_trials(device: CudaDevice, rng: np.random.Generator, kind: tuple[Scan, int, int]) -> _Trials:
    (scan, heads, width), recurrence = kind, device.recurrence()
    key, value, keys = scan.key_size, scan.value_size, scan.key_heads * scan.key_size
    x, raw = (rng.standard_normal((_TOKENS, count), np.float32) for count in (2 * keys + heads * value, width))
    shared = [head % scan.key_heads for head in range(heads)]
    columns = [
        HeadColumns(at * key, keys + at * key, 2 * keys + n * value, n, heads + n) for n, at in enumerate(shared)
    ]
    rates = rng.uniform((-0.3, -1, 0), (0, 1, 0.1), (heads, 3)).astype(np.float32)
    q, k = (x[:, start : start + keys].reshape(_TOKENS, -1, key)[:, shared] for start in (0, keys))
    v, steps = x[:, 2 * keys :].reshape(_TOKENS, heads, value), np.logaddexp(0, raw[:, :heads] + rates[:, 1])
    strengths = _sigmoid(raw[:, heads : 2 * heads]) if scan.delta_rule else steps
    if scan.delta_rule:
        q, k = q / np.linalg.norm(q, axis=2, keepdims=True) / key**0.5, k / np.linalg.norm(k, axis=2, keepdims=True)
    expected, matrices = rates[:, 2:] * v, np.zeros((heads, key, value))
    for t in range(_TOKENS):
        matrices *= np.exp(rates[:, 0] * steps[t])[:, None, None]
        update = v[t, :, None] - (k[t, :, None] @ matrices if scan.delta_rule else 0)
        matrices += k[t, :, :, None] * strengths[t, :, None, None] * update
        expected[t] += (q[t, :, None] @ matrices)[:, 0]
    states = recurrence.states(2, heads, key, padded_head(value))
    scan = scan._replace(
        columns=device.upload(np.array(columns, np.int32)), rates=device.upload(rates), matrices=states
    )
    for rows, batch in _steps(device):
        found = recurrence.scan(device.upload(x[rows]), device.upload(raw[rows]), scan, batch)
        yield "recurrent states", found, expected.reshape(_TOKENS, -1)[rows]


def _gate_trials(
    device: CudaDevice, rng: np.random.Generator, kind: tuple[_ColumnsKind, int, bool, bool, bool, np.dtype, np.dtype]
) -> _Trials:
    sizes, group, is_sigmoid, has_norm, norm_first, given, wanted = kind
    projected, columns, gates = _inputs(device, rng, sizes)
    x, gain = rng.standard_normal(gates.shape, np.float32), rng.uniform(0.5, 1.5, sizes.channels).astype(np.float32)
    expected = x * _sigmoid(gates) * (1 if is_sigmoid else gates)
    if has_norm:
        squares = np.square(x if norm_first else expected).reshape(_TOKENS, -1, group).mean(axis=2)
        expected *= gain / np.sqrt(squares.repeat(group, axis=1) + 1e-6)
    gate = Gate(columns, group, is_sigmoid, device.upload(gain) if has_norm else None, norm_first, 1e-6)
    found = device.recurrence().gate(device.upload(x.astype(given)), device.upload(projected), gate, wanted)
    yield "gates", found, expected


def _steps(device: CudaDevice) -> Iterator[tuple[slice, Batch]]:
    """A prompt that saves a state, one token after it, and one after that state."""
    packer, pages = Packer([0.0], 1.0), np.zeros(1, np.int32)
    for run in (
        Run([0] * (_TOKENS - 1), 0, pages, Phase.PREFILL, state=StateSlots(0, 0, 1, _SAVED_AFTER)),
        Run([0], _TOKENS - 1, pages, Phase.DECODE),
        Run([0], _SAVED_AFTER, pages, Phase.DECODE, state=StateSlots(1, 0)),
    ):
        batch = packer.unpack(device, device.upload(packer.pack([run])), [run])
        yield slice(run.start, run.start + len(run.tokens)), batch


def _sigmoid(x: np.ndarray) -> Array:
    return (1 + np.tanh(x / 2)) / 2
