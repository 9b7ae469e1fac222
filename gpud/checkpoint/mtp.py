"""Finds a checkpoint's multi-token head (MTP): one more decoder layer, which guesses the token after the next.

No answer depends on it, so a model is served all the same if its head is absent or cannot be read. Of several heads the
first is taken. Its experts stay with the instance and have no numbers in the pool.
"""

import re

from msgspec.structs import replace

from gpud.checkpoint.architecture import Architecture, DecoderLayer
from gpud.checkpoint.families import FAMILIES
from gpud.checkpoint.finder import LAYER, find_declared, find_experts
from gpud.checkpoint.layout import DenseWeight, Layout, Mtp, MtpMemory
from gpud.checkpoint.shards import Tensor
from gpud.checkpoint.spec import ModelSpec
from gpud.checkpoint.tensors import TensorTable
from gpud.device.interface import LOGIT_ROWS
from gpud.errors import BadCheckpoint
from gpud.layers.compressed_attention import CompressedAttention
from gpud.layers.indexer import Rotary
from gpud.layers.layer import MOST_SLOTS, Layer, Vector
from gpud.layers.moe import Moe
from gpud.layers.mtp import MtpInput
from gpud.layers.residual import GatedStreams
from gpud.layers.sparse_latent_attention import SparseLatentAttention

_PREFIX = "mtp.layers.0."
"""All of a head's tensors are looked for under this."""
_OWN_MODULE = re.compile(r"(model\.)?mtp\.((layers\.)?0\.|(?!layers\.|\d))")
_SPELLINGS = {
    "fc": "eh_proj",
    "fc_embedding": "e_proj",
    "fc_hidden": "h_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "shared_head.norm": "norm",
    "shared_head_norm": "norm",
    "hc_head_norm": "hyper_connection_mixer.hc_norm",
    "hc_head_down": "hyper_connection_mixer.input_mix_weight_down",
    "hc_head_up": "hyper_connection_mixer.input_mix_weight_up",
}


def with_mtp(spec: ModelSpec, layout: Layout, tensors: dict[str, Tensor]) -> Layout:
    """From what `find_layout` has made of these tensors."""
    family = FAMILIES[spec.family]
    own = _head_tensors(spec, family.rename(tensors)) if family.has_mtp else {}
    if not own or spec.architecture is None:
        return layout
    try:
        return replace(layout, mtp=_find(spec, spec.architecture, TensorTable(own, spec.quantisation)))
    except BadCheckpoint as error:
        return replace(layout, mtp_refusal=str(error))


def _head_tensors(spec: ModelSpec, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """They are in a module of their own, or else in the layer past the last."""
    own = {}
    for name, tensor in tensors.items():
        layer = LAYER.match(name)
        if start := layer if layer and int(layer[2]) == spec.layers else _OWN_MODULE.match(name):
            module, _, leaf = name[start.end() :].removeprefix("nextn.").rpartition(".")
            own[f"{_PREFIX}{_SPELLINGS.get(module, module)}.{leaf}"] = tensor
    return own


def _find(spec: ModelSpec, whole: Architecture, table: TensorTable) -> Mtp:
    layer, residual, hidden = _layer(spec, whole), whole.residual, whole.hidden
    start = MtpInput(
        hidden=hidden,
        streams=residual.count,
        norm_eps=whole.norm_eps,
        norm_offset=whole.norm_offset,
        gain_per_stream=isinstance(residual, GatedStreams),
        one_matrix=not table.shape_of(f"{_PREFIX}e_proj.weight"),
    )
    ends = start.tensors() | residual.tensors("norm", hidden, Vector({"norm.weight": hidden}, whole.norm_offset))
    in_layer = {f"0.{key}": tensor for key, tensor in layer.tensors(residual, whole.norm_offset).items()}
    weights = find_declared(table, _PREFIX, ends | in_layer)
    model = replace(whole, layers=(layer,))
    if model.moe_layers:
        found, _, experts = find_experts(replace(spec, moe_layers=(0,)), table, "mtp")
        weights |= {f"expert.{n}": DenseWeight(expert, found.expert_layouts[0]) for n, expert in enumerate(experts)}
    state, logit_bytes = model.state(spec.activation_dtype), LOGIT_ROWS * 4 * spec.vocab
    memory = MtpMemory(
        fixed_bytes=sum(one.size for one in weights.values()) + 2 * MOST_SLOTS * state.sequence_bytes + logit_bytes,
        step_token_bytes=4 * start.scratch_floats(),
        kv_token_bytes=state.token_bytes,
    )
    return Mtp(model, start, {f"mtp.{key}": weight for key, weight in weights.items()}, memory)


def _layer(spec: ModelSpec, whole: Architecture) -> DecoderLayer:
    """No config describes it. It is like the model's last layers, with attention that needs no layer before it."""

    def attends_alone(mixer: Layer) -> bool:
        borrows_picks = isinstance(mixer, SparseLatentAttention) and not mixer.indexer
        return mixer.state(spec.activation_dtype).token_bytes > 0 and not borrows_picks

    mixer = [layer.mixer for layer in whole.layers if layer.mixer and attends_alone(layer.mixer)][-1]
    if isinstance(mixer, CompressedAttention):  # DeepSeek-V4's head sees only its window
        rotary = Rotary(whole.rope.frequencies, whole.rope.gain, interleaved=True)
        mixer = replace(mixer, span=0, indexer=None, rotary=rotary)
    feed_forward = whole.layers[-1].feed_forward
    if isinstance(feed_forward, Moe):
        feed_forward = replace(feed_forward, moe_index=0, hashed_vocab=0)
    return DecoderLayer(mixer, feed_forward)
