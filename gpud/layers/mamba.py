"""Mamba-2. In the words of linear attention its x is the value, B the key, C the query, and a group a key head."""

from gpud.device.recurrence import Gate, HeadColumns
from gpud.layers.layer import Forward, Parts, Projection, Tensors, Vector
from gpud.layers.recurrent import Recurrent, upload_columns


class Mamba(Recurrent, frozen=True, kw_only=True):
    """Its projection gives gates, values, keys and queries, and then each head's step."""

    convolution_bias: bool
    projection_bias: bool

    def tensors(self) -> Tensors:
        module, values, bias = self.module, self.value_width, self.projection_bias
        tensors: Tensors = super().tensors() | {
            "input": Projection({f"{module}.in_proj": values + self.channels + self.heads}, self.hidden, bias),
            "output": Projection({f"{module}.out_proj": self.hidden}, values, bias),
            "skips": Vector({f"{module}.D": self.heads}),
            "group_norm": Vector({f"{module}.norm.weight": values}),
        }
        if self.convolution_bias:
            tensors["taps_bias"] = Vector({f"{module}.conv1d.bias": self.channels})
        return tensors

    def build(self, parts: Parts) -> Forward:
        values, bias = self.value_width, parts.vector("taps_bias") if self.convolution_bias else None
        gates, gain = upload_columns(parts.device, [(0, values)]), parts.vector("group_norm")
        gate = Gate(gates, values // self.key_heads, gain=gain, norm_first=False, eps=self.norm_eps)
        columns = [self._head_columns(head) for head in range(self.heads)]
        scan = self._scan(parts, columns, parts.decoded("skips"), delta_rule=False)
        return self._forward(parts, self._convolution(parts, [(values, self.channels)], bias), scan, gate)

    def _head_columns(self, head: int) -> HeadColumns:
        key = self.value_width + head // (self.heads // self.key_heads) * self.key_size
        step = self.value_width + self.channels + head
        return HeadColumns(query=key + self.key_width, key=key, value=head * self.value_size, step=step, strength=step)
