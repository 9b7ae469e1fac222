"""The arithmetic around the experts, which only gpud's own decoder needs."""

import numpy as np
from msgspec import Struct

from gpud.checkpoint.rope import Rope
from gpud.layers.attention import Attention
from gpud.layers.layer import Layer, Sliding, State, Tensors, Vector
from gpud.layers.moe import Moe
from gpud.layers.residual import Place, Residual


class DecoderLayer(Struct, frozen=True):
    """Each half reads the residual stream through a norm, and adds its result to it. One of them may be absent."""

    mixer: Layer | None
    feed_forward: Layer | None
    mixer_norm: str = "input_layernorm"
    feed_forward_norm: str = "post_attention_layernorm"
    lookup: Layer | None = None
    """Comes first, and takes all the residual streams as they are."""

    @property
    def places(self) -> list[tuple[Place, str, Layer]]:
        """Each half, with the name of its norm."""
        both: list[tuple[Place, str, Layer | None]] = [
            ("attention_norm", self.mixer_norm, self.mixer),
            ("mlp_norm", self.feed_forward_norm, self.feed_forward),
        ]
        return [(place, norm, half) for place, norm, half in both if half]

    @property
    def sublayers(self) -> list[Layer]:
        return [one for one in (self.lookup, self.mixer, self.feed_forward) if one]

    def tensors(self, residual: Residual, norm_offset: float) -> Tensors:
        tensors = self.lookup.tensors() if self.lookup else {}
        for place, norm, half in self.places:
            tensors |= residual.tensors(place, half.hidden, Vector({f"{norm}.weight": half.hidden}, norm_offset))
            tensors |= half.tensors()
        return tensors


class Architecture(Struct, frozen=True, kw_only=True):
    """All that the decoder computes, but for the routed experts."""

    layers: tuple[DecoderLayer, ...]
    embedding_scale: float
    residual_scale: float
    logit_scale: float
    logit_cap: float | None = None
    """Logits become cap * tanh(logit / cap)."""
    norm_eps: float
    norm_offset: float = 0.0
    """1 where the norms of the residual stream multiply by 1 + weight."""
    tied_embeddings: bool
    rope: Rope
    window_rope: Rope | None = None
    """If the layers with a sliding window have another."""
    residual: Residual = Residual()

    @property
    def hidden(self) -> int:
        return self.layers[0].sublayers[0].hidden

    @property
    def moe_layers(self) -> tuple[int, ...]:
        return tuple(n for n, layer in enumerate(self.layers) if isinstance(layer.feed_forward, Moe))

    def state(self, dtype: np.dtype) -> State:
        """Of all layers together."""
        sublayers = [one for layer in self.layers for one in layer.sublayers]
        scratch = State(token_bytes=max(one.scratch_token_bytes() for one in sublayers))
        return State(*map(sum, zip(scratch, *(one.state(dtype) for one in sublayers), strict=True)))

    def sliding(self, dtype: np.dtype) -> Sliding:
        mixers = [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention) and layer.mixer.window]
        window = max((mixer.window for mixer in mixers), default=0)
        return Sliding(window, sum(mixer.state(dtype).token_bytes for mixer in mixers))

    def step_token_bytes(self) -> int:
        """The activations of one token of a step."""
        lookups = sum(layer.lookup.scratch_floats() for layer in self.layers if layer.lookup)
        mixer = max((layer.mixer.scratch_floats() for layer in self.layers if layer.mixer), default=0)
        feed_forward = max((one.feed_forward.scratch_floats() for one in self.layers if one.feed_forward), default=0)
        return 4 * (5 * self.residual.count * self.hidden + lookups + mixer + feed_forward)
