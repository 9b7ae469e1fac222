"""DeepSeek's latent attention: all heads' keys and values are products of one short vector, so only that is cached."""

from collections.abc import Callable

import numpy as np

from gpud.device.interface import Array, LatentParameters, padded_head
from gpud.device.sparse import Picks
from gpud.layers.layer import Forward, Layer, Parts, Projection, State, Step, Tensors, Vector

NORM_EPS = 1e-6
"""Its inner norms do not follow rms_norm_eps."""

Select = Callable[[Array, Array, Step], Picks | None]
"""From the layer's input, and what its queries are made of, to the tokens that each attends to. None for all."""


class LatentAttention(Layer, frozen=True, kw_only=True):
    heads: int
    rank: int
    """The length of that vector."""
    query_rank: int | None
    plain: int
    """The part of a head's key that comes from that vector."""
    rotary: int
    """The part that is rotated, and the same for all heads."""
    value: int
    interleaved: bool
    """Whether neighbours are rotated together, and not the two halves."""
    scale: float
    down_bias: bool
    output_bias: bool

    def tensors(self) -> Tensors:
        hidden, queries = self.hidden, self.heads * (self.plain + self.rotary)
        tensors: Tensors = {
            "output": Projection({"self_attn.o_proj": hidden}, self.heads * self.value, self.output_bias),
            "kv_down": Projection({"self_attn.kv_a_proj_with_mqa": self.rank + self.rotary}, hidden, self.down_bias),
            "kv_norm": Vector({"self_attn.kv_a_layernorm.weight": self.rank}),
            "kv_up": Projection(
                {"self_attn.kv_b_proj": self.heads * (self.plain + self.value)}, self.rank, decoded=True
            ),
        }
        if not self.query_rank:
            return tensors | {"q": Projection({"self_attn.q_proj": queries}, hidden)}
        return tensors | {
            "q_down": Projection({"self_attn.q_a_proj": self.query_rank}, hidden, self.down_bias),
            "q_norm": Vector({"self_attn.q_a_layernorm.weight": self.query_rank}),
            "q": Projection({"self_attn.q_b_proj": queries}, self.query_rank),
        }

    def state(self, dtype: np.dtype) -> State:
        return State(token_bytes=padded_head(self.rank + self.rotary) * dtype.itemsize)

    def scratch_floats(self) -> int:
        return self.heads * (self.plain + self.rotary + 2 * (self.rank + self.rotary + self.value))

    def build(self, parts: Parts) -> Forward:
        device, dtype = parts.device, parts.dtype
        kv_down, q, output = parts.linear("kv_down"), parts.linear("q"), parts.linear("output")
        q_down, q_norm = (parts.linear("q_down"), parts.vector("q_norm")) if self.query_rank else (None, None)
        cache = device.cache(parts.kv_pages, 1, self.rank + self.rotary, dtype, parts=1)
        each_head = parts.decoded("kv_up").reshape(self.heads, self.plain + self.value, self.rank)
        parameters = LatentParameters(
            keys=device.upload(each_head[:, : self.plain].swapaxes(1, 2)),
            values=device.upload(each_head[:, self.plain :]),
            norm=parts.vector("kv_norm"),
            eps=NORM_EPS,
            scale=self.scale,
            interleaved=self.interleaved,
        )
        select = self._build_selection(parts)

        def forward(x: Array, step: Step) -> Array:
            kv, query_source = device.linear(x, kv_down), x
            if q_down:
                query_source = device.add_norm(device.linear(x, q_down), None, 1.0, q_norm, NORM_EPS, dtype)
            queries, picks = device.linear(query_source, q), select(x, query_source, step)
            return device.linear(device.attend_latent(queries, kv, parameters, cache, step.batch, picks), output)

        return forward

    def _build_selection(self, parts: Parts) -> Select:
        return lambda x, query_source, step: None
