"""Finds a model's weights among a checkpoint's tensors, by their names and shapes."""

import re
from typing import NamedTuple

from msgspec.structs import replace

from gpud.checkpoint.architecture import Architecture, Latent
from gpud.checkpoint.block import MXFP4, Block
from gpud.checkpoint.layout import Layout, Weight
from gpud.checkpoint.refusal import Unsupported, for_experts_backend
from gpud.checkpoint.shards import Tensor
from gpud.checkpoint.spec import ModelSpec
from gpud.checkpoint.tensors import Tensors


class _Scheme(NamedTuple):
    name: str
    tensors: tuple[str, ...]

    def found(self, prefix: str, source: Tensors) -> bool:
        return any(prefix + name.format(0) + end in source.all for name in self.tensors for end in ("", "_blocks"))


_PROJECTIONS = ("gate_proj.weight", "up_proj.weight", "down_proj.weight")
_SCHEMES = (
    _Scheme("fused", ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")),
    _Scheme("fused", ("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight")),
    _Scheme("fused", ("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj")),
    _Scheme("per expert", tuple("mlp.experts.{}." + name for name in _PROJECTIONS)),
    _Scheme("per expert", tuple(f"block_sparse_moe.experts.{{}}.w{n}.weight" for n in (1, 3, 2))),
)
_ROUTERS = (
    "mlp.gate",
    "mlp.router",
    "block_sparse_moe.gate",
    "block_sparse_moe.router.layer",
    "block_sparse_moe.router",
)
_QUANTISED = {
    "qweight": "AWQ or GPTQ",
    "weight_packed": "compressed-tensors",
    "weight_scale_2": "NVFP4",
    "weight.absmax": "bitsandbytes",
}
_LAYER = re.compile(r"model\.(?:language_model\.)?layers\.(\d{1,9})\.")
_EXPERT = re.compile(r"\.(experts|block_sparse_moe\.(in|out)put_linear)\.")


def find_layout(spec: ModelSpec, tensors: dict[str, Tensor]) -> tuple[ModelSpec, Layout]:
    """Also returns `spec`, with what only the tensors can tell."""
    for suffix, method in _QUANTISED.items():
        if name := next((name for name in tensors if name.endswith(suffix)), None):
            raise Unsupported(f"tensor {name} is quantised ({method}), which is not supported")
    source = Tensors(tensors)
    spec, name, experts = _experts(spec, source)
    if stray := next((name for name in _unused(spec, source) if _EXPERT.search(name)), None):
        raise Unsupported(f"tensor {stray} has no part in the experts that config.json describes")
    if spec.architecture is None:
        return spec, Layout(name, experts, {}, {})

    try:
        dense, blocks = _dense(spec, spec.architecture, source)
        if strays := _unused(spec, source):
            raise Unsupported(f"tensor {strays[0]} has no part in the model that config.json describes")
    except Unsupported as error:
        return replace(spec, architecture=None, refusal=for_experts_backend(error.cause)), Layout(name, experts, {}, {})
    return spec, Layout(name, experts, dense, blocks)


def _unused(spec: ModelSpec, source: Tensors) -> list[str]:
    """Layers past the last one predict further tokens, and old files store the RoPE frequencies."""
    return sorted(
        name
        for name in source.unused
        if (match := _LAYER.match(name)) and int(match[1]) < spec.layers and not name.endswith("inv_freq")
    )


def _experts(spec: ModelSpec, source: Tensors) -> tuple[ModelSpec, str, list[Weight]]:
    nested = any(name.startswith("model.language_model.") for name in source.all)
    prefixes = {n: f"model.{'language_model.' * nested}layers.{n}." for n in spec.moe_layers}
    schemes = _SCHEMES[:1] if spec.expert.clamp else _SCHEMES
    scheme = next((s for s in schemes if any(s.found(prefix, source) for prefix in prefixes.values())), None)
    if scheme is None:
        raise Unsupported("there are no expert tensors in a layout that gpud knows")
    if spec.architecture is None:
        prefixes = {n: prefix for n, prefix in prefixes.items() if scheme.found(prefix, source)}

    experts: list[Weight] = []
    blocks: set[Block] = set()
    for prefix in prefixes.values():
        names = [prefix + name for name in scheme.tensors]
        if scheme.name == "fused":
            weights, block = source.fused(names, spec.expert, spec.experts)
            experts += weights
            blocks.add(block)
        else:
            for n in range(spec.experts):
                weight, block = source.block([name.format(n) for name in names], spec.expert)
                experts.append(weight)
                blocks.add(block)
    if len(blocks) > 1:
        dtypes = sorted(
            block.dtype + (f" with {block.scales.dtype} scales" if block.scales else "") for block in blocks
        )
        raise Unsupported(f"the experts differ in dtype: {', '.join(dtypes)}")
    name = MXFP4 if block.dtype == MXFP4 else scheme.name + ", transposed" * bool(experts[0].turned)
    return replace(spec, moe_layers=tuple(prefixes), expert=block), name, experts


def _dense(spec: ModelSpec, model: Architecture, source: Tensors) -> tuple[dict[str, Weight], dict[str, Block]]:
    dense = {
        "embedding": source.weight("model.embed_tokens.weight", spec.vocab, spec.hidden),
        "norm": source.weight("model.norm.weight", spec.hidden),
    }
    if not model.tied_embeddings or "lm_head.weight" in source.all:  # a fine-tune may untie it, and keep the config
        dense |= source.linear("head", {"lm_head.weight": spec.vocab}, spec.hidden)
    blocks = {}
    for n in range(spec.layers):
        prefix, sparse = f"model.layers.{n}.", n in spec.moe_layers
        found = {
            "attention_norm": source.weight(prefix + "input_layernorm.weight", spec.hidden),
            "mlp_norm": source.weight(prefix + "post_attention_layernorm.weight", spec.hidden),
            **_attention(spec.hidden, model, source, prefix + "self_attn."),
            **(_router(spec, model, source, prefix) if sparse else {}),
        }
        if width := model.shared_width if sparse else model.dense_width:
            mlp = "mlp." if not sparse else "mlp.shared_expert." if model.shared_gate else "mlp.shared_experts."
            names = [prefix + mlp + name for name in _PROJECTIONS]
            found["mlp"], blocks[f"{n}.mlp"] = source.block(names, Block(spec.hidden, width))
        dense |= {f"{n}.{name}": weight for name, weight in found.items()}
    return dense, blocks


def _attention(hidden: int, model: Architecture, source: Tensors, prefix: str) -> dict[str, Weight]:
    values = model.heads * (model.latent.value if model.latent else model.head_dim)
    found = source.linear("output", {prefix + "o_proj.weight": hidden}, values)
    if model.output_bias:
        found["output_bias"] = source.weight(prefix + "o_proj.bias", hidden)
    if model.latent:
        return found | _latent(hidden, model, model.latent, source, prefix)

    rows = {"q": values, "k": model.kv_heads * model.head_dim, "v": model.kv_heads * model.head_dim}
    found |= source.linear("qkv", {f"{prefix}{part}_proj.weight": count for part, count in rows.items()}, hidden)
    if model.qkv_bias:
        found["qkv_bias"] = source.stacked({f"{prefix}{part}_proj.bias": count for part, count in rows.items()})
    if model.qk_norm != "none":
        for part in "qk":
            width = model.head_dim if model.qk_norm == "head" else rows[part]
            found[f"{part}_norm"] = source.weight(f"{prefix}{part}_norm.weight", width)
    if model.sinks:
        found["sinks"] = source.weight(prefix + "sinks", model.heads)
    return found


def _latent(hidden: int, model: Architecture, latent: Latent, source: Tensors, prefix: str) -> dict[str, Weight]:
    queries, rank = model.heads * model.head_dim, latent.query_rank
    found = {
        **source.linear("q", {prefix + ("q_b_proj.weight" if rank else "q_proj.weight"): queries}, rank or hidden),
        **source.linear(
            "kv_up", {prefix + "kv_b_proj.weight": model.heads * (latent.plain + latent.value)}, latent.rank
        ),
    }
    for part, name, rows, normed in (
        ("q", "q_a_proj", rank, rank),
        ("kv", "kv_a_proj_with_mqa", latent.rank + latent.rotary, latent.rank),
    ):
        if rows and normed:
            found |= source.linear(f"{part}_down", {f"{prefix}{name}.weight": rows}, hidden)
            found[f"{part}_norm"] = source.weight(f"{prefix}{part}_a_layernorm.weight", normed)
            if model.qkv_bias:
                found[f"{part}_down_bias"] = source.weight(f"{prefix}{name}.bias", rows)
    return found


def _router(spec: ModelSpec, model: Architecture, source: Tensors, prefix: str) -> dict[str, Weight]:
    router = prefix + next((name for name in _ROUTERS if f"{prefix}{name}.weight" in source.all), _ROUTERS[0])
    found = source.linear("router", {f"{router}.weight": spec.experts}, spec.hidden)
    if model.router_bias:
        found["router_bias"] = source.weight(f"{router}.bias", spec.experts)
    if model.routing.sigmoid:
        found["preference"] = source.weight(f"{router}.e_score_correction_bias", spec.experts)
    if model.shared_gate:
        found |= source.linear("mlp_gate", {prefix + "mlp.shared_expert_gate.weight": 1}, spec.hidden)
    return found
