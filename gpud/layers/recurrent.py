"""What Gated DeltaNet and Mamba-2 share: a projection, a convolution, a scan, a gated norm and another projection."""

from collections.abc import Iterable
from typing import Annotated

import numpy as np
from msgspec import Meta

from gpud.device.interface import Array, Device, padded_head
from gpud.device.recurrence import LONGEST_KEY, LONGEST_REACH, Columns, Convolution, Gate, HeadColumns, Scan, blocks_of
from gpud.layers.layer import Forward, Layer, Parts, State, Step, Tensors, Vector

Taps = Annotated[int, Meta(ge=2, le=LONGEST_REACH)]
KeySize = Annotated[int, Meta(gt=0, le=LONGEST_KEY)]
Runs = Iterable[tuple[int, int]]
"""Of a projection's columns, each as its start and its length."""


def upload_columns(device: Device, runs: Runs) -> Columns:
    starts, block = blocks_of(runs)
    return Columns(device.upload(starts), block)


class Recurrent(Layer, frozen=True, kw_only=True):
    """Its projections are `input` and `output`. See `Scan` for what a head computes."""

    module: str
    heads: int
    key_heads: int
    """Each has a query and a key, and serves several heads."""
    key_size: int
    value_size: int
    taps: int
    norm_eps: float
    stores_rates: bool = False
    """Whether `A_log` holds the rates themselves, as in GGUF, and not the logarithms of their negatives."""

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.heads * self.value_size

    @property
    def channels(self) -> int:
        """Of the convolution: all queries, keys and values."""
        return 2 * self.key_width + self.value_width

    def tensors(self) -> Tensors:
        return {
            "taps": Vector({f"{self.module}.conv1d.weight": (self.channels, 1, self.taps)}),
            "rates": Vector({f"{self.module}.A_log": self.heads}),
            "step_bias": Vector({f"{self.module}.dt_bias": self.heads}),
        }

    def state(self, dtype: np.dtype) -> State:
        matrices = self.heads * self.key_size * padded_head(self.value_size)
        return State(sequence_bytes=4 * ((self.taps - 1) * self.channels + matrices))

    def scratch_floats(self) -> int:
        return 2 * self.channels + 3 * self.value_width + 4 * self.heads

    def _convolution(self, parts: Parts, runs: Runs, bias: Array | None = None) -> Convolution:
        device, taps = parts.device, parts.decoded("taps").reshape(self.channels, self.taps)
        history = device.recurrence().states(parts.state_slots, self.taps - 1, self.channels)
        return Convolution(upload_columns(device, runs), device.upload(taps.T), bias, history)

    def _scan(self, parts: Parts, columns: list[HeadColumns], skips: np.ndarray, delta_rule: bool) -> Scan:
        device, stored = parts.device, parts.decoded("rates")
        rates = [stored if self.stores_rates else -np.exp(stored), parts.decoded("step_bias"), skips]
        return Scan(
            columns=device.upload(np.array(columns, np.int32)),
            rates=device.upload(np.column_stack(rates).astype(np.float32)),
            key_heads=self.key_heads,
            key_size=self.key_size,
            value_size=self.value_size,
            delta_rule=delta_rule,
            matrices=device.recurrence().states(
                parts.state_slots, self.heads, self.key_size, padded_head(self.value_size)
            ),
        )

    def _forward(self, parts: Parts, convolution: Convolution, scan: Scan, gate: Gate) -> Forward:
        device, recurrence, dtype = parts.device, parts.device.recurrence(), parts.dtype
        project, output = parts.linear("input"), parts.linear("output")

        def forward(x: Array, step: Step) -> Array:
            projected = device.linear(x, project)
            convolved = recurrence.convolve(projected, convolution, step.batch)
            scanned = recurrence.scan(convolved, projected, scan, step.batch)
            return device.linear(recurrence.gate(scanned, projected, gate, dtype), output)

        return forward
