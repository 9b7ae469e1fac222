"""A mixture of experts: the router, and the shared expert if there is one. The routed experts belong to the pool."""

from gpud.device.interface import Array, Routing
from gpud.layers.layer import Forward, Layer, Parts, Projection, Step, Tensors, Vector
from gpud.layers.mlp import Mlp


class Moe(Layer, frozen=True, kw_only=True):
    moe_index: int
    """Its place among the model's MoE layers."""
    experts: int
    expert_width: int
    routing: Routing
    router_bias: bool
    shared: Mlp | None

    def tensors(self) -> Tensors:
        tensors: Tensors = {"router": Projection({"mlp.gate": self.experts}, self.hidden, self.router_bias)}
        if self.routing.sigmoid:
            tensors["score_bias"] = Vector({"mlp.gate.e_score_correction_bias": self.experts})
        return tensors | (self.shared.tensors() if self.shared else {})

    def scratch_floats(self) -> int:
        routed = self.routing.top_k * (self.hidden + self.expert_width)
        return max(routed, self.shared.scratch_floats() if self.shared else 0)

    def build(self, parts: Parts) -> Forward:
        device, router = parts.device, parts.linear("router")
        score_bias = parts.vector("score_bias") if self.routing.sigmoid else None
        shared = self.shared.build(parts) if self.shared else None

        def forward(x: Array, step: Step) -> Array:
            plus = shared(x, step) if shared else None
            ids, weights = device.route(
                device.linear(x, router), self.routing, score_bias, step.tallies[self.moe_index]
            )
            return step.experts(self.moe_index, x, ids, weights, plus)

        return forward
