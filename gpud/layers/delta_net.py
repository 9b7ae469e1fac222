"""Gated DeltaNet, the linear attention of Qwen3-Next and its successors."""

import numpy as np

from gpud.device.recurrence import Gate, HeadColumns
from gpud.layers.layer import Forward, Parts, Projection, Tensors, Vector
from gpud.layers.recurrent import Recurrent, Runs, upload_columns


class DeltaNet(Recurrent, frozen=True, kw_only=True):
    """Its projection gives queries, keys, values and gates z, and then each head's strength b and step a."""

    module: str = "linear_attn"
    sigmoid_gate: bool = False
    joined_qkvz: bool = False
    """Whether one matrix has the first four, with all that belongs to a key head together. Qwen3-Next's does."""
    joined_ba: bool = False
    """The same for the last two."""
    tiled: bool = False
    """Whether heads take the key heads in turn, as in GGUF's Qwen3.5. Otherwise neighbours share one."""

    def tensors(self) -> Tensors:
        values, heads = self.value_width, self.heads
        rows = {"qkvz": self.channels + values} if self.joined_qkvz else {"qkv": self.channels, "z": values}
        rows |= {"ba": 2 * heads} if self.joined_ba else {"b": heads, "a": heads}
        return super().tensors() | {
            "input": Projection({f"{self.module}.in_proj_{name}": count for name, count in rows.items()}, self.hidden),
            "output": Projection({f"{self.module}.out_proj": self.hidden}, values),
            "head_norm": Vector({f"{self.module}.norm.weight": self.value_size}),
        }

    def build(self, parts: Parts) -> Forward:
        convolved, gates = self._runs()
        gain = parts.device.upload(np.tile(parts.decoded("head_norm").reshape(-1), self.heads))
        gate = Gate(upload_columns(parts.device, gates), self.value_size, self.sigmoid_gate, gain, eps=self.norm_eps)
        columns = [self._head_columns(head) for head in range(self.heads)]
        scan = self._scan(parts, columns, skips=np.zeros(self.heads), delta_rule=True)
        return self._forward(parts, self._convolution(parts, convolved), scan, gate)

    def _runs(self) -> tuple[Runs, Runs]:
        """The convolution's inputs, and the gates."""
        if not self.joined_qkvz:
            return [(0, self.channels)], [(self.channels, self.value_width)]
        key, values = self.key_size, self.value_width // self.key_heads
        starts = range(0, self.channels + self.value_width, 2 * (key + values))
        inputs = [(start + at, count) for at, count in ((0, key), (key, key), (2 * key, values)) for start in starts]
        return inputs, [(start + 2 * key + values, values) for start in starts]

    def _head_columns(self, head: int) -> HeadColumns:
        served, first_strength = self.heads // self.key_heads, self.channels + self.value_width
        key_head = head % self.key_heads if self.tiled else head // served
        strength = first_strength + head + (key_head * served if self.joined_ba else 0)
        return HeadColumns(
            query=key_head * self.key_size,
            key=self.key_width + key_head * self.key_size,
            value=2 * self.key_width + head * self.value_size,
            step=strength + (served if self.joined_ba else self.heads),
            strength=strength,
        )
