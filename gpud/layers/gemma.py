"""Gemma 4's layers. Each result is normalised before it is added, and experts work beside a dense MLP."""

import numpy as np

from gpud.device.interface import Array
from gpud.layers.attention import Attention
from gpud.layers.layer import Forward, Layer, Parts, Pending, Projection, Step, Tensors, Vector, then
from gpud.layers.mlp import Mlp
from gpud.layers.moe import Moe
from gpud.layers.residual import Place, Read, Residual, Scales, Stream

_F32 = np.dtype(np.float32)


class GemmaResidual(Residual, frozen=True, kw_only=True):
    """One stream. A feed-forward part takes it as it is, since it reads it through several norms and scales it."""

    def tensors(self, place: Place, hidden: int, norm: Vector) -> Tensors:
        return {} if place == "mlp_norm" else {place: norm}

    def build(self, parts: Parts, place: Place, scales: Scales) -> Read:
        if place != "mlp_norm":
            return super().build(parts, place, scales)

        def read(stream: Stream, step: Step) -> tuple[Array, None]:
            return parts.device.add(stream.values, stream.delta), None

        return read


class GemmaAttention(Attention, frozen=True, kw_only=True):
    def tensors(self) -> Tensors:
        return super().tensors() | {"post_attention": Vector({"post_attention_layernorm.weight": self.hidden})}

    def build(self, parts: Parts) -> Forward:
        device, attend, gain = parts.device, super().build(parts), parts.vector("post_attention")
        return lambda x, step: device.add_norm(attend(x, step), None, 1.0, gain, self.norm_eps, _F32)


class GemmaMlp(Layer, frozen=True, kw_only=True):
    """With it the stream x becomes layer_scalar * (x + norm(mlp(norm(x))))."""

    mlp: Mlp
    norm_eps: float

    def tensors(self) -> Tensors:
        norms = _norms(self.hidden, "pre_feedforward_layernorm", "post_feedforward_layernorm")
        return self.mlp.tensors() | norms | {"layer_scalar": Vector({"layer_scalar": 1})}

    def scratch_floats(self) -> int:
        return 2 * self.hidden + self.mlp.scratch_floats()

    def build(self, parts: Parts) -> Forward:
        return self.build_beside(parts, None)

    def build_beside(self, parts: Parts, experts: Forward | None) -> Forward:
        """The experts' result is added to the MLP's, which first has a norm of its own."""
        device, mlp, eps = parts.device, self.mlp.build(parts), self.norm_eps
        scalar, before = parts.decoded("layer_scalar").item(), parts.vector("pre_feedforward_layernorm")
        after = device.upload(parts.decoded("post_feedforward_layernorm").reshape(-1) * scalar)
        own_after = parts.vector("post_feedforward_layernorm_1") if experts else None

        def forward(x: Array, step: Step) -> Array | Pending:
            def join(routed: Array | None) -> Array:
                return device.add(device.add_norm(dense, routed, 1.0, after, eps, _F32), x, scalar - 1)

            dense = mlp(device.add_norm(x, None, 1.0, before, eps, parts.dtype), step)
            if experts is None:
                return join(None)
            dense = device.add_norm(dense, None, 1.0, own_after, eps, _F32)
            return then(experts(x, step), join)

        return forward


class GemmaMoe(Moe, frozen=True, kw_only=True):
    """The router and the experts each read the stream through a norm of their own."""

    dense: GemmaMlp

    def tensors(self) -> Tensors:
        norms = ("post_feedforward_layernorm_1", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2")
        router: Tensors = {
            "router": Projection({"router.proj": self.experts}, self.hidden),
            "router_gain": Vector({"router.scale": self.hidden}),
            "expert_scales": Vector({"router.per_expert_scale": self.experts}),
        }
        return self.dense.tensors() | _norms(self.hidden, *norms) | router

    def scratch_floats(self) -> int:
        return 2 * self.hidden + super().scratch_floats() + self.dense.scratch_floats()

    def build(self, parts: Parts) -> Forward:
        device, dtype, eps = parts.device, parts.dtype, self.dense.norm_eps
        router, scales = parts.linear("router"), parts.vector("expert_scales")
        router_gain = device.upload(parts.decoded("router_gain").reshape(-1) * self.hidden**-0.5)
        before, after = parts.vector("pre_feedforward_layernorm_2"), parts.vector("post_feedforward_layernorm_2")

        def experts(x: Array, step: Step) -> Array | Pending:
            logits = device.linear(device.add_norm(x, None, 1.0, router_gain, eps, dtype), router)
            tally = step.tallies[self.moe_index]
            ids, weights = device.route(logits, self.routing, tally=tally, scales=scales, real_rows=step.real_rows)
            routed = step.experts(self.moe_index, device.add_norm(x, None, 1.0, before, eps, dtype), ids, weights, None)
            return then(routed, lambda total: device.add_norm(total, None, 1.0, after, eps, _F32))

        return self.dense.build_beside(parts, experts)


def _norms(hidden: int, *modules: str) -> Tensors:
    return {module: Vector({f"{module}.weight": hidden}) for module in modules}
