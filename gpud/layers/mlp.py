"""A feed-forward network that every token passes through: a dense layer's, or the shared expert of an MoE layer."""

from dataclasses import dataclass

import numpy as np

from gpud.device.interface import Array, Device, ExpertTable, Linear, Routing
from gpud.formats.mlp import Activation, Clamp
from gpud.layers.layer import FeedForward, Layer, Parts, Projection, Step, Tensors

_SIGMOID = Routing(top_k=1, sigmoid=True)


class Mlp(Layer, frozen=True, kw_only=True):
    module: str
    width: int
    gate_module: str | None = None
    """A projection to one number, whose sigmoid multiplies the result."""
    activation: Activation = "silu"
    clamp: Clamp | None = None

    def tensors(self) -> Tensors:
        tensors: Tensors = {"mlp": FeedForward(self.module, self.hidden, self.width, self.activation, self.clamp)}
        if self.gate_module:
            tensors["mlp_gate"] = Projection({self.gate_module: 1}, self.hidden)
        return tensors

    def scratch_floats(self) -> int:
        return self.hidden + self.width

    def build(self, parts: Parts) -> "_OnlyExpert":
        device, (table, memory) = parts.device, parts.mlp("mlp")
        ids = device.upload(np.zeros((parts.step_tokens, 1), np.int32))
        weights = device.upload(np.ones((parts.step_tokens, 1), np.float32))
        return _OnlyExpert(device, table, memory, parts.linear("mlp_gate") if self.gate_module else None, ids, weights)


@dataclass(frozen=True)
class _OnlyExpert:
    """Kernels see it as a table of one expert, which every token picks."""

    device: Device
    table: ExpertTable
    memory: Array
    """What the table points to."""
    gate: Linear | None
    ids: Array
    weights: Array

    def __call__(self, x: Array, step: Step, plus: Array | None = None) -> Array:
        ids, weights = self.ids, self.weights
        if self.gate:
            ids, weights = self.device.route(self.device.linear(x, self.gate), _SIGMOID)
        return self.device.experts(x, ids, weights, self.table, plus)
