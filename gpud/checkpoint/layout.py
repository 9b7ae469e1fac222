"""Finds a model's weights among a checkpoint's tensors, by their names and shapes."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from gpud.checkpoint.shards import DTYPES, Span, Tensor
from gpud.checkpoint.spec import ModelSpec
from gpud.errors import BadCheckpoint


class Weight(Struct, frozen=True, array_like=True):
    """An array whose bytes are these spans, one after another."""

    spans: tuple[Span, ...]
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans)

    def under(self, folder: Path) -> "Weight":
        return Weight(tuple(span.under(folder) for span in self.spans), self.dtype, self.shape)

    def chunks(self) -> Iterator[bytearray]:
        return (piece.read() for span in self.spans for piece in span.pieces(2**20))

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for chunk in self.chunks():
            digest.update(chunk)
        return digest.hexdigest()


class Layout(Struct, frozen=True):
    name: str
    experts: list[Weight]
    """By expert number. A feed-forward block is gate [I,H], up [I,H] and down [H,I], in that order."""
    dense: dict[str, Weight]
    """Everything else, under the decoder's names: `embedding`, `3.qkv` and so on."""


class _Scheme(NamedTuple):
    name: str
    tensors: tuple[str, ...]


_PROJECTIONS = ("gate_proj.weight", "up_proj.weight", "down_proj.weight")
_SCHEMES = (
    _Scheme("per expert", tuple("mlp.experts.{}." + name for name in _PROJECTIONS)),
    _Scheme("per expert", tuple(f"block_sparse_moe.experts.{{}}.w{n}.weight" for n in (1, 3, 2))),
    _Scheme("fused", ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")),
    _Scheme("fused", ("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight")),
    _Scheme("fused", ("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj")),
)
_ROUTERS = (
    "mlp.gate.weight",
    "block_sparse_moe.gate.weight",
    "block_sparse_moe.router.layer.weight",
    "block_sparse_moe.router.weight",
)
_QUANTISED = {
    "qweight": "AWQ or GPTQ",
    "weight_packed": "compressed-tensors",
    "weight_scale_2": "NVFP4",
    "weight_scale_inv": "block FP8",
    "weight.absmax": "bitsandbytes",
    "_proj_blocks": "MXFP4",
}
_LAYER = re.compile(r"model\.layers\.(\d{1,9})\.")


class _Tensors:
    """Hands out tensors after checking them against config.json, and remembers which were never asked for."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.all = tensors
        self.unused = set(tensors)

    def take(self, name: str, *shape: int) -> Tensor:
        tensor = self.all.get(name)
        if tensor is None:
            raise BadCheckpoint(f"tensor {name} is missing")
        if tensor.dtype not in DTYPES:
            raise BadCheckpoint(f"tensor {name} has dtype {tensor.dtype}; gpud reads {', '.join(DTYPES)}")
        if tensor.shape != shape:
            raise BadCheckpoint(f"tensor {name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        self.unused.discard(name)
        return tensor

    def weight(self, name: str, *shape: int) -> Weight:
        return _join([self.take(name, *shape)], name, shape)

    def stacked(self, rows: dict[str, int], *rest: int) -> Weight:
        parts = [self.take(name, count, *rest) for name, count in rows.items()]
        return _join(parts, next(iter(rows)), (sum(rows.values()), *rest))

    def block(self, names: list[str], width: int, hidden: int) -> Weight:
        gate, up, down = names
        parts = [self.take(gate, width, hidden), self.take(up, width, hidden), self.take(down, hidden, width)]
        return _join(parts, gate, (3, width * hidden))


def find_layout(spec: ModelSpec, tensors: dict[str, Tensor]) -> Layout:
    for suffix, method in _QUANTISED.items():
        if name := next((name for name in tensors if name.endswith(suffix)), None):
            raise BadCheckpoint(f"tensor {name} is quantised ({method}), which is not supported")
    source = _Tensors(tensors)
    prefix = f"model.layers.{spec.moe_layers[0]}."
    scheme = next((s for s in _SCHEMES if any(prefix + name.format(0) in tensors for name in s.tensors)), None)
    if scheme is None:
        raise BadCheckpoint(f"there are no expert tensors in a known layout under {prefix}")

    experts = [expert for n in spec.moe_layers for expert in _experts(spec, source, scheme, f"model.layers.{n}.")]
    if len(dtypes := {expert.dtype for expert in experts}) > 1:
        raise BadCheckpoint(f"the experts differ in dtype: {', '.join(sorted(dtypes))}")
    dense = {
        "embedding": source.weight("model.embed_tokens.weight", spec.vocab, spec.hidden),
        "norm": source.weight("model.norm.weight", spec.hidden),
    }
    if not spec.tied_embeddings or "lm_head.weight" in tensors:  # a fine-tune may untie it, and keep the config
        dense["head"] = source.weight("lm_head.weight", spec.vocab, spec.hidden)
    for n in range(spec.layers):
        dense |= {f"{n}.{name}": weight for name, weight in _layer(spec, source, n).items()}

    for name in sorted(source.unused):
        # Layers past the last one predict further tokens, and old files store the RoPE frequencies.
        if (match := _LAYER.match(name)) and int(match[1]) < spec.layers and not name.endswith("inv_freq"):
            raise BadCheckpoint(f"tensor {name} has no part in the model that config.json describes")
    return Layout(scheme.name, experts, dense)


def _experts(spec: ModelSpec, source: _Tensors, scheme: _Scheme, prefix: str) -> list[Weight]:
    count, width, hidden = spec.experts, spec.expert_width, spec.hidden
    names = [prefix + name for name in scheme.tensors]
    if scheme.name == "per expert":
        return [source.block([name.format(n) for name in names], width, hidden) for n in range(count)]
    parts = [source.take(names[0], count, 2 * width, hidden), source.take(names[1], count, hidden, width)]
    whole = _join(parts, names[0], (3, width * hidden))
    return [
        Weight(
            tuple(Span(s.file, s.offset + n * s.size // count, s.size // count) for s in whole.spans),
            whole.dtype,
            whole.shape,
        )
        for n in range(count)
    ]


def _layer(spec: ModelSpec, source: _Tensors, layer: int) -> dict[str, Weight]:
    prefix, hidden = f"model.layers.{layer}.", spec.hidden
    attention = prefix + "self_attn."
    rows = {"q": spec.heads * spec.head_dim, "k": spec.kv_heads * spec.head_dim, "v": spec.kv_heads * spec.head_dim}
    found = {
        "attention_norm": source.weight(prefix + "input_layernorm.weight", hidden),
        "qkv": source.stacked({f"{attention}{part}_proj.weight": count for part, count in rows.items()}, hidden),
        "output": source.weight(attention + "o_proj.weight", hidden, rows["q"]),
        "mlp_norm": source.weight(prefix + "post_attention_layernorm.weight", hidden),
    }
    if spec.qkv_bias:
        found["qkv_bias"] = source.stacked({f"{attention}{part}_proj.bias": count for part, count in rows.items()})
    if spec.output_bias:
        found["output_bias"] = source.weight(attention + "o_proj.bias", hidden)
    if spec.qk_norm != "none":
        for part in "qk":
            width = spec.head_dim if spec.qk_norm == "head" else rows[part]
            found[f"{part}_norm"] = source.weight(f"{attention}{part}_norm.weight", width)
    if layer not in spec.moe_layers:
        found["mlp"] = source.block([f"{prefix}mlp.{name}" for name in _PROJECTIONS], spec.dense_width, hidden)
        return found
    router = next((name for name in _ROUTERS if prefix + name in source.all), _ROUTERS[0])
    found["router"] = source.weight(prefix + router, spec.experts, hidden)
    if spec.shared_width:
        names = [f"{prefix}mlp.shared_expert.{name}" for name in _PROJECTIONS]
        found["mlp"] = source.block(names, spec.shared_width, hidden)
        found["mlp_gate"] = source.weight(prefix + "mlp.shared_expert_gate.weight", 1, hidden)
    return found


def _join(parts: list[Tensor], name: str, shape: tuple[int, ...]) -> Weight:
    if len(dtypes := {part.dtype for part in parts}) > 1:
        raise BadCheckpoint(f"tensor {name} and its companions differ in dtype: {', '.join(sorted(dtypes))}")
    return Weight(tuple(part.span for part in parts), parts[0].dtype, shape)
