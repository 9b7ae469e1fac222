"""`Recurrence` on a GPU."""

import math

import numpy as np
from triton import next_power_of_2

from gpud.device.cuda import recurrence_kernels as kernels
from gpud.device.cuda.launch import Buffer, Driver, variant
from gpud.device.interface import Batch, Phase
from gpud.device.recurrence import LONGEST_REACH, Columns, Convolution, Gate, Scan
from gpud.formats.format import ceil_div

_F32 = np.dtype(np.float32)
_STRIP = 16
"""Columns of a matrix for one program. That is one warp, so that a token's sums need no barrier."""


class CudaRecurrence:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def states(self, *shape: int) -> Buffer:
        address, owner = self._driver.reserve(4 * math.prod(shape))
        return Buffer(address, shape, _F32, owner)

    def pick(self, x: Buffer, columns: Columns) -> Buffer:
        tokens, out = x.shape[0], self._empty(_F32, x.shape[0], columns.channels)
        kernel = variant(kernels.pick, **_columns_of(x, columns), BC=1024)
        self._driver.launch(kernel, (tokens, ceil_div(columns.channels, 1024)), x, columns.starts, out)
        return out

    def convolve(self, x: Buffer, convolution: Convolution, batch: Batch) -> Buffer:
        columns, taps, bias, history, dilation = convolution
        out = self._empty(_F32, x.shape[0], columns.channels)
        rows = next_power_of_2(history.shape[1]) if batch.phase is Phase.DECODE else LONGEST_REACH
        sizes = _columns_of(x, columns) | {"TAPS": taps.shape[0], "DILATION": dilation, "BT": rows, "BC": 128}
        grid = (ceil_div(columns.channels, 128), ceil_div(batch.longest_run, rows), batch.sequences.shape[0])
        inputs = (x, columns.starts, taps, bias, history, batch.sequences, batch.states)
        self._driver.launch(variant(kernels.convolve, 4, 1, **sizes), grid, *inputs, out)
        return out

    def scan(self, convolved: Buffer, projected: Buffer, scan: Scan, batch: Batch) -> Buffer:
        (tokens, channels), (_, heads, _, stride) = convolved.shape, scan.matrices.shape
        out = self._empty(_F32, tokens, heads * scan.value_size)
        kernel = variant(
            kernels.scan,
            warps=1,
            CHANNELS=channels,
            WIDTH=projected.shape[1],
            HEADS=heads,
            KEY=scan.key_size,
            VALUE=scan.value_size,
            STRIDE=stride,
            DELTA_RULE=scan.delta_rule,
            BV=_STRIP,
        )
        grid = (ceil_div(scan.value_size, _STRIP), heads, batch.sequences.shape[0])
        inputs = (convolved, projected, scan.columns, scan.rates, scan.matrices, batch.sequences, batch.states)
        self._driver.launch(kernel, grid, *inputs, out)
        return out

    def gate(self, x: Buffer, projected: Buffer, gate: Gate, dtype: np.dtype) -> Buffer:
        (tokens, channels), groups = x.shape, max(1024 // next_power_of_2(gate.group), 1)
        out = self._empty(dtype, tokens, channels)
        constants = {"GROUP": gate.group, "SIGMOID": gate.sigmoid, "NORM_FIRST": gate.norm_first, "GROUPS": groups}
        kernel = variant(kernels.gate, 8, **_columns_of(projected, gate.columns), **constants)
        grid = (tokens, ceil_div(channels, groups * gate.group))
        self._driver.launch(kernel, grid, x, projected, gate.columns.starts, gate.gain, float(gate.eps), out)
        return out

    def _empty(self, dtype: np.dtype, *shape: int) -> Buffer:
        address, owner = self._driver.scratch(math.prod(shape) * dtype.itemsize)
        return Buffer(address, shape, dtype, owner)


def _columns_of(x: Buffer, columns: Columns) -> dict[str, int]:
    """The constants of a kernel that reads these columns of x."""
    return {"WIDTH": x.shape[1], "BLOCK": columns.block, "CHANNELS": columns.channels}
