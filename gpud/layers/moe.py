"""A mixture of experts: the router, and the shared expert if there is one. The routed experts belong to the pool."""

import numpy as np

from gpud.device.interface import Array, Routing
from gpud.errors import BadCheckpoint
from gpud.layers.layer import Forward, Integers, Layer, Parts, Pending, Projection, Step, Tensors, Vector, then
from gpud.layers.mlp import Mlp


class Moe(Layer, frozen=True, kw_only=True):
    moe_index: int
    """Its place among the model's MoE layers."""
    experts: int
    expert_width: int
    routing: Routing
    router_bias: bool
    shared: Mlp | None
    module: str = "mlp"
    latent: int | None = None
    """If the routed experts work on shorter vectors, between two projections: their length."""
    hashed_vocab: int = 0
    """If a table gives each token id its experts, and the router only weighs them: its rows."""

    @property
    def reads_token_ids(self) -> bool:
        return self.hashed_vocab > 0

    @property
    def _has_score_bias(self) -> bool:
        return (self.routing.sigmoid or self.routing.softplus_root) and not self.hashed_vocab

    def tensors(self) -> Tensors:
        tensors: Tensors = {"router": Projection({f"{self.module}.gate": self.experts}, self.hidden, self.router_bias)}
        if self.hashed_vocab:
            tensors["token_experts"] = Integers(f"{self.module}.gate.tid2eid", (self.hashed_vocab, self.routing.top_k))
        if self._has_score_bias:
            tensors["score_bias"] = Vector({f"{self.module}.gate.e_score_correction_bias": self.experts})
        if self.latent:
            tensors["to_latent"] = Projection({f"{self.module}.fc1_latent_proj": self.latent}, self.hidden)
            tensors["from_latent"] = Projection({f"{self.module}.fc2_latent_proj": self.hidden}, self.latent)
        return tensors | (self.shared.tensors() if self.shared else {})

    def scratch_floats(self) -> int:
        routed = self.routing.top_k * (self.hidden + self.expert_width)
        return max(routed, self.shared.scratch_floats() if self.shared else 0)

    def build(self, parts: Parts) -> Forward:
        device, router = parts.device, parts.linear("router")
        score_bias = parts.vector("score_bias") if self._has_score_bias else None
        by_token = device.upload(self._token_experts(parts)) if self.hashed_vocab else None
        shared = self.shared.build(parts) if self.shared else None

        def routed(x: Array, inputs: Array, step: Step, plus: Array | None) -> Array | Pending:
            tally = step.tallies[self.moe_index]
            given = None if by_token is None else device.gather(by_token, step.batch.tokens)
            logits = device.linear(x, router)
            ids, weights = device.route(logits, self.routing, score_bias, tally, given=given, real_rows=step.real_rows)
            return step.experts(self.moe_index, inputs, ids, weights, plus)

        if not self.latent:
            return lambda x, step: routed(x, x, step, shared(x, step) if shared else None)
        to_latent, from_latent = parts.linear("to_latent"), parts.linear("from_latent")

        def through_latent(x: Array, step: Step) -> Array | Pending:
            def widen(short: Array) -> Array:
                result = device.linear(short, from_latent)
                return shared(x, step, plus=result) if shared else result

            return then(routed(x, device.linear(x, to_latent), step, None), widen)

        return through_latent

    def _token_experts(self, parts: Parts) -> np.ndarray:
        ids = parts.integers("token_experts")
        if ids.min() < 0 or ids.max() >= self.experts or not np.diff(np.sort(ids)).all():
            raise BadCheckpoint(f"a tensor tid2eid gives a token one expert twice, or one beyond the {self.experts}")
        return ids.astype(np.float32)
