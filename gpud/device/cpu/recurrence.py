"""`Recurrence` on the CPU."""

import math
from collections.abc import Callable

import numpy as np

from gpud.device.cpu import recurrence_kernels as kernels
from gpud.device.cpu.launcher import Launcher
from gpud.device.cpu.native import start_of
from gpud.device.cpu.rowwise import PIECE_TOKENS, ROW_COST
from gpud.device.interface import Batch
from gpud.device.recurrence import Columns, Convolution, Gate, Scan
from gpud.formats.format import ceil_div

_F32 = np.dtype(np.float32)


class CpuRecurrence:
    def __init__(self, launcher: Launcher, reserve: Callable[[int], np.ndarray]) -> None:
        """`reserve` gives bytes that take memory once they are used."""
        self._launcher, self._reserve = launcher, reserve

    def states(self, *shape: int) -> np.ndarray:
        return self._reserve(4 * math.prod(shape)).view(_F32).reshape(shape)

    def pick(self, x: np.ndarray, columns: Columns) -> np.ndarray:
        out = self._launcher.empty(_F32, len(x), columns.channels)
        call = kernels.PickCall(x=start_of(x), **_columns_of(x, columns), out=start_of(out))
        self._launcher.run(kernels.pick, call, ceil_div(len(x), PIECE_TOKENS), ROW_COST * out.size)
        return out

    def convolve(self, x: np.ndarray, convolution: Convolution, batch: Batch) -> np.ndarray:
        columns, taps, bias, history, dilation = convolution
        out, sequences = self._launcher.empty(_F32, len(x), columns.channels), len(batch.sequences)
        call = kernels.ConvolveCall(
            x=start_of(x),
            **_columns_of(x, columns),
            taps=start_of(taps),
            tap_count=len(taps),
            dilation=dilation,
            bias=0 if bias is None else start_of(bias),
            history=start_of(history),
            sequences=start_of(batch.sequences),
            sequence_count=sequences,
            states=start_of(batch.states),
            out=start_of(out),
        )
        blocks = len(columns.starts)
        self._launcher.run(kernels.convolve, call, ceil_div(len(x), PIECE_TOKENS) * blocks, ROW_COST * out.size)
        self._launcher.run(kernels.remember, call, sequences * blocks, ROW_COST * sequences * columns.channels)
        return out

    def scan(self, convolved: np.ndarray, projected: np.ndarray, scan: Scan, batch: Batch) -> np.ndarray:
        tokens, heads, head_floats = len(convolved), len(scan.columns), math.prod(scan.matrices.shape[2:])
        factors = self._launcher.empty(_F32, heads, tokens, 2)
        out = self._launcher.empty(_F32, tokens, heads * scan.value_size)
        call = kernels.ScanCall(
            convolved=start_of(convolved),
            channels=convolved.shape[1],
            projected=start_of(projected),
            width=projected.shape[1],
            tokens=tokens,
            columns=start_of(scan.columns),
            rates=start_of(scan.rates),
            heads=heads,
            key_heads=scan.key_heads,
            key_size=scan.key_size,
            value_size=scan.value_size,
            delta_rule=scan.delta_rule,
            matrices=start_of(scan.matrices),
            head_floats=head_floats,
            factors=start_of(factors),
            sequences=start_of(batch.sequences),
            states=start_of(batch.states),
            out=start_of(out),
        )
        self._launcher.run(kernels.prepare_scan, call, ceil_div(tokens, PIECE_TOKENS), ROW_COST * convolved.size)
        strips = len(batch.sequences) * heads * ceil_div(scan.value_size, kernels.STRIP)
        self._launcher.run(kernels.scan, call, strips, 4 * tokens * heads * head_floats)
        return out

    def gate(self, x: np.ndarray, projected: np.ndarray, gate: Gate, dtype: np.dtype) -> np.ndarray:
        out = self._launcher.empty(_F32, *x.shape)
        call = kernels.GateCall(
            x=start_of(x),
            projected=start_of(projected),
            **_columns_of(projected, gate.columns),
            group=gate.group,
            sigmoid=gate.sigmoid,
            gain=0 if gate.gain is None else start_of(gate.gain),
            norm_first=gate.norm_first,
            eps=gate.eps,
            out=start_of(out),
        )
        self._launcher.run(kernels.gate, call, ceil_div(len(x), PIECE_TOKENS), ROW_COST * out.size)
        return out


def _columns_of(x: np.ndarray, columns: Columns) -> dict[str, int]:
    """The fields of a call that reads these columns of x."""
    (tokens, width), (starts, block) = x.shape, columns
    return {"width": width, "tokens": tokens, "starts": start_of(starts), "block": block, "channels": columns.channels}
