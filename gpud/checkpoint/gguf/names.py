"""GGUF's tensors under transformers' names."""

import math
import re
from collections.abc import Mapping

from gpud.checkpoint.shards import Tensor
from gpud.errors import BadCheckpoint
from gpud.formats.weight import Span

_GATES = {
    "norm": "hc_norm",
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "inject": "block_inject_weight",
}
_MIXES = ("fn", "base", "scale")
"""The tensors that join a layer to Qwen4's residual streams, and to DeepSeek-V4's."""
_COMPRESSORS = {"attn_compressor": "self_attn.compressor", "indexer_compressor": "self_attn.compressor.indexer"}
_ENDS = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
    **{f"output_hc_{ours}.weight": f"model.hyper_connection_mixer.{theirs}.weight" for ours, theirs in _GATES.items()},
    **{f"output_hc_{part}.weight": f"model.hc_head.hc_{part}" for part in _MIXES},
}
_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    "attn_k_b": "self_attn.k_b_proj",
    "attn_v_b": "self_attn.v_b_proj",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_latent_down": "mlp.fc1_latent_proj",
    "ffn_latent_up": "mlp.fc2_latent_proj",
    "ssm_in": "linear_attn.in_proj",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
    "indexer.q_proj": "self_attn.indexer.index_q_proj",
    "indexer.k_proj": "self_attn.indexer.index_k_proj",
    "indexer.q_norm": "self_attn.indexer.q_layernorm",
    "attn_kv": "self_attn.kv_proj",
    "attn_output_a": "self_attn.o_a_proj",
    "attn_output_b": "self_attn.o_b_proj",
    "per_layer_token_embd": "ple.ple_embedding.ngram_embedding",
    "ple_key": "ple.key_proj",
    "ple_value": "ple.value_proj",
    **{f"ple_{name}": f"ple.{name}" for name in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    **{f"hc_attn_{ours}": f"attn_hyper_connection.{theirs}" for ours, theirs in _GATES.items()},
    **{f"hc_ffn_{ours}": f"mlp_hyper_connection.{theirs}" for ours, theirs in _GATES.items()},
    **{f"{ours}_{part}": f"{theirs}.{part}_proj" for ours, theirs in _COMPRESSORS.items() for part in ("kv", "gate")},
    **{f"{ours}_norm": f"{theirs}.kv_norm" for ours, theirs in _COMPRESSORS.items()},
}
_PROJECTIONS = ("gate", "up", "down")
_IN_A_LAYER = {
    **{f"{ours}.{leaf}": f"{theirs}.{leaf}" for ours, theirs in _MODULES.items() for leaf in ("weight", "bias")},
    **{f"ffn_{name}_shexp.weight": f"mlp.shared_experts.{name}_proj.weight" for name in _PROJECTIONS},
    **{f"ffn_{name}_exps.weight": f"mlp.experts.{name}" for name in _PROJECTIONS},
    **{f"ffn_{name}_exps.bias": f"mlp.experts.{name}_bias" for name in _PROJECTIONS},
    **{f"{ours}_ape.weight": f"{theirs}.position_bias" for ours, theirs in _COMPRESSORS.items()},
    **{f"hc_{half}_{part}.weight": f"{half}_hc.{part}" for half in ("attn", "ffn") for part in _MIXES},
    "ffn_gate_tid2eid.weight": "mlp.gate.tid2eid",
    "ssm_a": "linear_attn.A_log",
    "ssm_d": "linear_attn.D",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "attn_sinks.weight": "self_attn.sinks",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
}
"""After `blk.N.`, and after `model.layers.N.`."""
_WHEREVER = {
    "indexer.q_proj.weight": {"indexer.k_norm.weight": "self_attn.indexer.k_layernorm.weight"},
    "attn_kv.weight": {
        "attn_q_a_norm.weight": "self_attn.q_a_norm.weight",
        "attn_kv_a_norm.weight": "self_attn.kv_norm.weight",
        "indexer.attn_q_b.weight": "self_attn.compressor.indexer.q_b_proj.weight",
        "indexer.proj.weight": "self_attn.compressor.indexer.scorer.weights_proj.weight",
    },
    "ssm_a": {"attn_qkv.weight": "linear_attn.in_proj_qkv.weight", "attn_gate.weight": "linear_attn.in_proj_z.weight"},
    "ffn_gate_inp_shexp.weight": {
        f"ffn_{name}_shexp.weight": f"mlp.shared_expert.{name}_proj.weight" for name in _PROJECTIONS
    },
    "post_ffw_norm.weight": {
        "ffn_norm.weight": "pre_feedforward_layernorm.weight",
        "pre_ffw_norm_2.weight": "pre_feedforward_layernorm_2.weight",
        **{f"post_ffw_norm{n}.weight": f"post_feedforward_layernorm{n}.weight" for n in ("", "_1", "_2")},
        "ffn_gate_inp.weight": "router.proj.weight",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "layer_output_scale.weight": "layer_scalar",
    },
    "ffn_gate_up_exps.weight": {
        "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj",
        "ffn_down_exps.weight": "mlp.experts.down_proj",
    },
}
"""Names that differ in a layer that has some tensor."""
_LAYER = re.compile(r"blk\.(\d{1,9})\.(.*)", re.ASCII | re.DOTALL)


class PairedRows(Tensor, frozen=True, array_like=True, gc=False):
    """q or k, where a head's rows 2n and 2n + 1 are row n of the first and of the second half of transformers' head."""

    head_rows: int


def layer_of(name: str) -> int:
    """-1 for a tensor outside the layers."""
    match = _LAYER.fullmatch(name)
    return int(match[1]) if match else -1


def transformers_name(name: str, tensors: Mapping[str, Tensor]) -> str:
    """A name that is not known is kept, at least in part, so that the tensor is refused as a stray."""
    match = _LAYER.fullmatch(name)
    if not match:
        return _ENDS.get(name, name)
    layer, rest = match.groups()
    special = (names[rest] for sign, names in _WHEREVER.items() if rest in names and f"blk.{layer}.{sign}" in tensors)
    return f"model.layers.{layer}.{next(special, _IN_A_LAYER.get(rest, rest))}"


def gguf_name(name: str) -> str:
    """The other way, for a tensor that a file lacks."""
    ends = {theirs: ours for ours, theirs in _ENDS.items()}
    tables = (_IN_A_LAYER, *_WHEREVER.values())
    in_a_layer = {theirs: ours for names in tables for ours, theirs in reversed(names.items())}  # the first one wins
    match = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)
    return f"blk.{match[1]}.{in_a_layer.get(match[2], match[2])}" if match else ends.get(name, name)


def with_qkv_apart(tensors: Mapping[str, Tensor], query_rows: int, key_rows: int) -> dict[str, Tensor]:
    """The converter may join the three. A layer without attn_output has no attention, and keeps its attn_qkv."""
    apart = dict(tensors)
    for name, joined in tensors.items():
        if ".attn_qkv." not in name or f"blk.{layer_of(name)}.attn_output.weight" not in tensors:
            continue
        rows = query_rows + 2 * key_rows
        if joined.shape[0] != rows:
            raise BadCheckpoint(f"tensor {name} has {joined.shape[0]} rows, but the metadata implies {rows}")
        del apart[name]
        parts = {"q": query_rows, "k": key_rows, "v": key_rows}
        apart |= cut_rows(joined, {name.replace("qkv", letter): count for letter, count in parts.items()})
    return apart


def with_delta_net_apart(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The converter may join Gated DeltaNet's four projections in pairs."""
    apart = dict(tensors)
    for name, joined in tensors.items():
        block, rows = f"blk.{layer_of(name)}.", joined.shape[0]
        if name == f"{block}ssm_beta_alpha.weight":
            parts = {"ssm_beta": rows // 2, "ssm_alpha": rows - rows // 2}
        elif name == f"{block}attn_qkv_gate.weight" and f"{block}ssm_conv1d.weight" in tensors:
            channels = min(tensors[f"{block}ssm_conv1d.weight"].shape[0], rows)
            parts = {"attn_qkv": channels, "attn_gate": rows - channels}
        else:
            continue
        del apart[name]
        apart |= cut_rows(joined, {f"{block}{part}.weight": count for part, count in parts.items()})
    return apart


def cut_rows(joined: Tensor, rows: Mapping[str, int]) -> dict[str, Tensor]:
    parts, offset = {}, joined.span.offset
    for name, count in rows.items():
        span = Span(joined.span.file, offset, joined.span.size // max(joined.shape[0], 1) * count)
        parts[name] = Tensor(span, joined.dtype, (count, *joined.shape[1:]))
        offset += span.size
    return parts


def as_in_transformers(name: str, tensor: Tensor, paired_head_rows: int) -> Tensor:
    """`paired_head_rows` is 0 unless the converter has reordered q and k."""
    if paired_head_rows and re.search(r"\.attn_[qk]\.(weight|bias)$", name):
        return PairedRows(tensor.span, tensor.dtype, tensor.shape, paired_head_rows)
    if name.endswith(".ffn_gate_inp_shexp.weight") and len(tensor.shape) == 1:  # ggml drops a leading 1
        return Tensor(tensor.span, tensor.dtype, (1, *tensor.shape))
    if name.endswith((".ssm_conv1d.weight", ".ple_conv1d.weight")):
        return Tensor(tensor.span, tensor.dtype, (*tensor.shape[:1], 1, *tensor.shape[1:]))
    if name.endswith((".ssm_a", ".ssm_d", ".ssm_norm.weight")):
        return Tensor(tensor.span, tensor.dtype, (math.prod(tensor.shape),))
    return tensor
