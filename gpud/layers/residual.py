"""How layers are joined: by one residual stream, or by several that each layer reads and writes with learnt weights."""

from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from gpud.device.interface import Array, Device
from gpud.device.sparse import HeadNorm, Heads
from gpud.device.streams import MOST_STREAMS, Mixing
from gpud.layers.layer import Parts, Projection, Step, Tensors, Vector
from gpud.layers.recurrent import upload_columns

StreamCount = Annotated[int, Meta(ge=2, le=MOST_STREAMS)]
Place = Literal["attention_norm", "mlp_norm", "norm"]
"""Who reads: a layer's mixer, its feed-forward part, or the head. It is also the key of that norm's weight."""


class Stream(NamedTuple):
    """What passes from one half of a layer to the next."""

    values: Array
    """float32 [T, streams * H]"""
    delta: Array | None = None
    """The last result. The next reader writes it to `values`, which spares one stream a pass over them."""
    weights: Array | None = None
    """With which it is written."""


class Scales(NamedTuple):
    norm_eps: float
    delta: float = 1.0
    gain: float = 1.0
    """Multiplies what is read."""


Read = Callable[[Stream, Step], tuple[Array, Array | None]]
"""Writes the stream's delta, and returns a layer's input [T,H] and the weights for writing its result."""


class Residual(Struct, frozen=True, tag=True, kw_only=True):
    """One stream. A layer reads it through an RMS norm, and its result is added to it."""

    count: int = 1

    def tensors(self, place: Place, hidden: int, norm: Vector) -> Tensors:
        return {place: norm}

    def build_start(self, device: Device, hidden: int) -> Callable[[Array], Array]:
        """From the embeddings to the streams' values."""
        return lambda embeddings: embeddings

    def build(self, parts: Parts, place: Place, scales: Scales) -> Read:
        device, dtype = parts.device, parts.dtype
        gain = device.upload(parts.decoded(place).reshape(-1) * scales.gain)

        def read(stream: Stream, step: Step) -> tuple[Array, None]:
            return device.add_norm(stream.values, stream.delta, scales.delta, gain, scales.norm_eps, dtype), None

        return read


class SeveralStreams(Residual, frozen=True, kw_only=True):
    """Each starts as the embedding. No family with them scales its results or its logits."""

    def build_start(self, device: Device, hidden: int) -> Callable[[Array], Array]:
        recurrence, copies = device.recurrence(), upload_columns(device, [(0, hidden)] * self.count)
        return lambda embeddings: recurrence.pick(embeddings, copies)


def build_whole_read(device: Device) -> Read:
    """For a layer that takes all the streams as they are, and whose result is as wide."""
    streams = device.streams()

    def read(stream: Stream, step: Step) -> tuple[Array, None]:
        if stream.delta is not None:
            streams.write(*stream)
        return stream.values, None

    return read


class GatedStreams(SeveralStreams, frozen=True, kw_only=True):
    """Qwen4's. A layer reads the mean of the normalised streams, each gated by a small network over them all."""

    rank: int

    def tensors(self, place: Place, hidden: int, norm: Vector) -> Tensors:
        modules = {"attention_norm": "attn_hyper_connection", "mlp_norm": "mlp_hyper_connection"}
        module, width = modules.get(place, "hyper_connection_mixer"), self.count * hidden
        rows = {"input_mix_weight_down": self.rank}
        if place != "norm":
            rows["block_inject_weight"] = self.count
        return {
            place: Vector({f"{module}.hc_norm.weight": width}, norm.offset),
            f"{place}_down": Projection({f"{module}.{name}": count for name, count in rows.items()}, width),
            f"{place}_up": Projection({f"{module}.input_mix_weight_up": width}, self.rank),
        }

    def build(self, parts: Parts, place: Place, scales: Scales) -> Read:
        device, dtype, sparse, streams = parts.device, parts.dtype, parts.device.sparse(), parts.device.streams()
        down, up, read_whole = parts.linear(f"{place}_down"), parts.linear(f"{place}_up"), build_whole_read(device)
        # All that is made of the normalised streams is divided by their count, so their gain can be.
        norm = HeadNorm(scales.norm_eps, device.upload(parts.decoded(place).reshape(-1) / self.count))
        each = Heads(self.count, up.stack.rows // self.count)

        def read(stream: Stream, step: Step) -> tuple[Array, Array]:
            normalised = sparse.prepare(read_whole(stream, step)[0], each, norm, None, step.batch)
            logits = device.linear(normalised, down)
            gates = device.linear(streams.silu(logits, self.rank, dtype), up)
            return streams.read_gated(normalised, gates, logits, self.count, dtype)

        return read


class MixedStreams(SeveralStreams, frozen=True, kw_only=True):
    """DeepSeek-V4's hyper-connections. A layer reads a weighted sum of the streams, through a norm. Before its result
    is written, the streams are mixed by a doubly stochastic matrix. See `Mixing`."""

    iterations: int
    eps: float

    def tensors(self, place: Place, hidden: int, norm: Vector) -> Tensors:
        module = {"attention_norm": "attn_hc.", "mlp_norm": "ffn_hc.", "norm": "hc_head.hc_"}[place]
        kinds = self._logits(place)
        return {
            place: norm,
            f"{place}_mix": Projection({f"{module}fn": sum(kinds)}, self.count * hidden),
            f"{place}_mix_offsets": Vector({f"{module}base": sum(kinds)}),
            f"{place}_mix_scales": Vector({f"{module}scale": len(kinds)}),
        }

    def build(self, parts: Parts, place: Place, scales: Scales) -> Read:
        device, streams, project = parts.device, parts.device.streams(), parts.linear(f"{place}_mix")
        each_scale = device.upload(parts.decoded(f"{place}_mix_scales").repeat(self._logits(place)))
        biases = parts.vector(f"{place}_mix_offsets")
        mixing = Mixing(self.count, each_scale, biases, self.iterations, self.eps, scales.norm_eps)
        read_whole, normalise = build_whole_read(device), super().build(parts, place, scales)

        def read(stream: Stream, step: Step) -> tuple[Array, Array]:
            values, _ = read_whole(stream, step)
            mixed, weights = streams.read_mixed(values, device.linear(values, project), mixing)
            return normalise(Stream(mixed), step)[0], weights

        return read

    def _logits(self, place: Place) -> list[int]:
        """How many are for reading, for writing and for carrying. The head only reads."""
        return [self.count] if place == "norm" else [self.count, self.count, self.count**2]
