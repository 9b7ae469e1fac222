"""Attention with grouped queries and rotary positions, over the whole context or a sliding window."""

import math
from typing import Literal

import numpy as np

from gpud.device.interface import Array, AttentionParameters, padded_head
from gpud.device.recurrence import Gate
from gpud.layers.layer import Forward, Layer, Parts, Projection, State, Step, Tensors, Vector
from gpud.layers.recurrent import upload_columns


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
    v_norm: bool = False
    """Whether each value is normalised, with no gain."""
    keys_are_values: bool = False
    """Whether one projection gives both, before their norms and RoPE."""
    gated: bool = False
    """Whether each head's query is followed by a gate, whose sigmoid multiplies the head's result."""
    module: str = "self_attn"

    def tensors(self) -> Tensors:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        rows = {"q": 2 * queries if self.gated else queries, "k": keys} | ({} if self.keys_are_values else {"v": keys})
        modules = {f"{self.module}.{name}_proj": count for name, count in rows.items()}
        tensors: Tensors = {
            "output": Projection({f"{self.module}.o_proj": self.hidden}, queries, self.output_bias),
            "qkv": Projection(modules, self.hidden, self.qkv_bias),
        }
        if self.qk_norm != "none":
            for key, whole in (("q_norm", queries), ("k_norm", keys)):
                length = self.head_dim if self.qk_norm == "head" else whole
                tensors[key] = Vector({f"{self.module}.{key}.weight": length}, self.norm_offset)
        if self.sinks:
            tensors["sinks"] = Vector({f"{self.module}.sinks": self.heads})
        return tensors

    def state(self, dtype: np.dtype) -> State:
        return State(token_bytes=2 * self.kv_heads * padded_head(self.head_dim) * dtype.itemsize)

    def scratch_floats(self) -> int:
        return 2 * (self.heads + self.kv_heads) * self.head_dim * (3 if self.gated or self.keys_are_values else 1)

    def build(self, parts: Parts) -> Forward:
        device, qkv, output = parts.device, parts.linear("qkv"), parts.linear("output")
        cache = device.cache(
            parts.window_pages if self.window else parts.kv_pages, self.kv_heads, self.head_dim, parts.dtype
        )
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
            v_norm=device.upload(np.ones(self.head_dim, np.float32)) if self.v_norm else None,
        )

        def attend(projected: Array, step: Step) -> Array:
            return device.attend(projected, parameters, cache, step.window_batch if self.window else step.batch)

        mix = self._with_keys_twice(parts, attend) if self.keys_are_values else attend
        mix = self._gated(parts, mix) if self.gated else mix
        return lambda x, step: device.linear(mix(device.linear(x, qkv), step), output)

    def _with_keys_twice(self, parts: Parts, attend: Forward) -> Forward:
        queries, keys, recurrence = self.heads * self.head_dim, self.kv_heads * self.head_dim, parts.device.recurrence()
        qkv = upload_columns(parts.device, [(0, queries + keys), (queries, keys)])
        return lambda projected, step: attend(recurrence.pick(projected, qkv), step)

    def _gated(self, parts: Parts, attend: Forward) -> Forward:
        size, recurrence, dtype = self.head_dim, parts.device.recurrence(), parts.dtype
        queries = [(2 * size * head, size) for head in range(self.heads)]
        qkv = upload_columns(parts.device, [*queries, (2 * size * self.heads, 2 * size * self.kv_heads)])
        gate = Gate(upload_columns(parts.device, [(start + size, size) for start, _ in queries]), size, sigmoid=True)

        def gated(projected: Array, step: Step) -> Array:
            return recurrence.gate(attend(recurrence.pick(projected, qkv), step), projected, gate, dtype)

        return gated
