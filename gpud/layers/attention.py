"""Attention with grouped queries and rotary positions, over the whole context or a sliding window."""

import math
from typing import Literal

import numpy as np

from gpud.device.interface import Array, AttentionParameters, padded_head
from gpud.layers.layer import Forward, Layer, Parts, Projection, State, Step, Tensors, Vector


class Attention(Layer, frozen=True, kw_only=True):
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int
    """How many tokens it sees; 0 for all."""
    qkv_bias: bool
    output_bias: bool
    qk_norm: Literal["none", "head", "whole"]
    norm_eps: float
    norm_offset: float = 0.0
    clip: float | None
    sinks: bool

    def tensors(self) -> Tensors:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        modules = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
        tensors: Tensors = {
            "output": Projection({"self_attn.o_proj": self.hidden}, queries, self.output_bias),
            "qkv": Projection(modules, self.hidden, self.qkv_bias),
        }
        if self.qk_norm != "none":
            for key, whole in (("q_norm", queries), ("k_norm", keys)):
                length = self.head_dim if self.qk_norm == "head" else whole
                tensors[key] = Vector({f"self_attn.{key}.weight": length}, self.norm_offset)
        if self.sinks:
            tensors["sinks"] = Vector({"self_attn.sinks": self.heads})
        return tensors

    def state(self, dtype: np.dtype) -> State:
        return State(token_bytes=2 * self.kv_heads * padded_head(self.head_dim) * dtype.itemsize)

    def scratch_floats(self) -> int:
        return 2 * (self.heads + self.kv_heads) * self.head_dim

    def build(self, parts: Parts) -> Forward:
        device, qkv, output = parts.device, parts.linear("qkv"), parts.linear("output")
        cache = device.cache(parts.kv_pages, self.kv_heads, self.head_dim, parts.dtype)
        parameters = AttentionParameters(
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            scale=self.scale,
            window=self.window,
            clip=self.clip or math.inf,
            q_norm=None if self.qk_norm == "none" else parts.vector("q_norm"),
            k_norm=None if self.qk_norm == "none" else parts.vector("k_norm"),
            eps=self.norm_eps,
            sinks=parts.vector("sinks") if self.sinks else None,
        )

        def forward(x: Array, step: Step) -> Array:
            return device.linear(device.attend(device.linear(x, qkv), parameters, cache, step.batch), output)

        return forward
