"""GGUF files with a real model's shape and random weights, which llama.cpp and gpud both load. Only speed is real."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

Tensors = Iterator[tuple[str, tuple[int, ...]]]
_FACTOR_OFFSETS = {Type.Q2_K: 80, Type.Q3_K: 108, Type.Q6_K: 208}
"""Where a block has its float16 factor, if not at its start."""
_SECOND_FACTORS = {Type.Q4_1: -7.5, Type.Q5_1: -15.5, Type.Q2_K: 1.5, Type.Q4_K: 7.5, Type.Q5_K: 15.5}
"""The multiple of the first that gives weights a mean of 0."""


class Shape(NamedTuple):
    architecture: str
    layers: int
    vocab: int
    hidden: int
    keys: dict[str, object]
    layer_tensors: Callable[[int], Tensors]
    tied: bool = False
    ends: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """The tensors outside the layers, if they are not just a last norm."""


def _attention(hidden: int, queries: int, keys: int, gated: bool = False) -> Tensors:
    yield from [("attn_q", (2 * queries if gated else queries, hidden)), ("attn_output", (hidden, queries))]
    yield from [(f"attn_{part}", (keys, hidden)) for part in "kv"]


def _mlp(ending: str, hidden: int, width: int, *experts: int) -> Tensors:
    yield from [(f"ffn_{part}{ending}", (*experts, width, hidden)) for part in ("gate", "up")]
    yield f"ffn_down{ending}", (*experts, hidden, width)


def _experts(hidden: int, width: int, experts: int) -> Tensors:
    yield "ffn_gate_inp", (experts, hidden)
    yield from _mlp("_exps", hidden, width, experts)


def _vectors(size: int, *names: str) -> Tensors:
    return ((name, (size,)) for name in names)


def _keys(heads: int, kv_heads: int, head: int, experts: int, top_k: int, width: int) -> dict[str, object]:
    return {
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head,
        "attention.value_length": head,
        "expert_count": experts,
        "expert_used_count": top_k,
        "feed_forward_length": width,
    }


def _granite_layer(_: int) -> Tensors:
    yield from _vectors(1024, "attn_norm", "ffn_norm")
    yield from _attention(1024, 1024, 512)
    yield from _experts(1024, 512, 32)


def _qwen3_layer(_: int) -> Tensors:
    yield from [*_vectors(2048, "attn_norm", "ffn_norm"), *_vectors(128, "attn_q_norm", "attn_k_norm")]
    yield from _attention(2048, 4096, 512)
    yield from _experts(2048, 768, 128)


def _qwen_hybrid_layer(number: int) -> Tensors:
    """What Qwen3.5 and Qwen4 have in common."""
    yield from [*_experts(2048, 512, 256), *_mlp("_shexp", 2048, 512), ("ffn_gate_inp_shexp", (1, 2048))]
    if number % 4 == 3:
        yield from [*_attention(2048, 4096, 512, gated=True), *_vectors(256, "attn_q_norm", "attn_k_norm")]
        return
    yield from [*_vectors(32, "ssm_a", "ssm_dt.bias"), ("ssm_norm", (128,)), ("ssm_conv1d", (8192, 4))]
    yield from [("attn_qkv", (8192, 2048)), ("attn_gate", (4096, 2048)), ("ssm_out", (2048, 4096))]
    yield from [("ssm_alpha", (32, 2048)), ("ssm_beta", (32, 2048))]


def _qwen35_layer(number: int) -> Tensors:
    yield from _vectors(2048, "attn_norm", "post_attention_norm")
    yield from _qwen_hybrid_layer(number)


def _qwen4_layer(number: int) -> Tensors:
    yield from _qwen_hybrid_layer(number)
    for half in ("hc_attn", "hc_ffn"):
        yield from [(f"{half}_norm", (8192,)), (f"{half}_down_inject", (260, 8192)), (f"{half}_up", (8192, 256))]
    if number % 4 == 3:
        yield from [("indexer.q_proj", (512, 2048)), ("indexer.k_proj", (128, 2048))]
        yield from _vectors(128, "indexer.q_norm", "indexer.k_norm")


def _gemma4_layer(number: int) -> Tensors:
    head, kv_heads = (512, 2) if number % 6 == 5 else (256, 8)
    attention = _attention(2816, 16 * head, kv_heads * head)
    yield from (tensor for tensor in attention if head == 256 or tensor[0] != "attn_v")
    yield from _vectors(head, "attn_q_norm", "attn_k_norm")
    yield from _vectors(2816, "attn_norm", "post_attention_norm", "ffn_norm", "pre_ffw_norm_2", "ffn_gate_inp.scale")
    yield from _vectors(2816, "post_ffw_norm", "post_ffw_norm_1", "post_ffw_norm_2")
    yield from [("ffn_gate_inp", (128, 2816)), ("ffn_gate_up_exps", (128, 1408, 2816)), *_mlp("", 2816, 2112)]
    yield from [("ffn_down_exps", (128, 2816, 704)), ("ffn_down_exps.scale", (128,)), ("layer_output_scale", (1,))]


_QWEN_HYBRID = _keys(16, 2, 256, 256, 8, 512) | {
    "expert_feed_forward_length": 512,
    "expert_shared_feed_forward_length": 512,
    "full_attention_interval": 4,
    "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0],
    "ssm.conv_kernel": 4,
    "ssm.group_count": 16,
    "ssm.inner_size": 4096,
    "ssm.state_size": 128,
    "ssm.time_step_rank": 32,
}
_QWEN4 = {
    "attention.compress_ratios": [0, 0, 0, 4] * 2,
    "attention.indexer.head_count": 4,
    "attention.indexer.key_length": 128,
    "attention.indexer.top_k": 2048,
    "hyper_connection.count": 4,
    "hyper_connection.low_rank": 256,
}
_GEMMA4 = _keys(16, 8, 512, 128, 8, 2112) | {
    "attention.head_count_kv": [8] * 5 + [2],
    "attention.key_length_swa": 256,
    "attention.shared_kv_layers": 0,
    "attention.sliding_window": 1024,
    "attention.sliding_window_pattern": [True] * 5 + [False],
    "attention.value_length_swa": 256,
    "embedding_length_per_layer_input": 0,
    "expert_feed_forward_length": 704,
    "final_logit_softcapping": 30.0,
    "rope.dimension_count": 512,
    "rope.dimension_count_swa": 256,
    "rope.freq_base_swa": 1e4,
}
_GRANITE_SCALES = {"attention.scale": 0.125, "embedding_scale": 12.0, "residual_scale": 0.22, "logit_scale": 6.0}
SHAPES = {
    "granite": Shape(
        "granitemoe",
        layers=24,
        vocab=49155,
        hidden=1024,
        keys=_keys(16, 8, 64, 32, 8, 512) | _GRANITE_SCALES,
        layer_tensors=_granite_layer,
        tied=True,
    ),
    "qwen3-30b": Shape(
        "qwen3moe",
        layers=8,
        vocab=151936,
        hidden=2048,
        keys=_keys(32, 4, 128, 128, 8, 768) | {"expert_feed_forward_length": 768},
        layer_tensors=_qwen3_layer,
    ),
    "qwen3.5-35b": Shape(
        "qwen35moe", layers=8, vocab=248320, hidden=2048, keys=_QWEN_HYBRID, layer_tensors=_qwen35_layer
    ),
    "qwen4-35b": Shape(
        "qwen4exp",
        layers=8,
        vocab=248320,
        hidden=2048,
        keys=_QWEN_HYBRID | _QWEN4,
        layer_tensors=_qwen4_layer,
        ends=(("output_hc_norm", (8192,)), ("output_hc_down", (256, 8192)), ("output_hc_up", (8192, 256))),
    ),
    "gemma4-26b": Shape(
        "gemma4",
        layers=6,
        vocab=262144,
        hidden=2816,
        keys=_GEMMA4,
        layer_tensors=_gemma4_layer,
        tied=True,
        ends=(("output_norm", (2816,)), ("rope_freqs", (256,))),
    ),
}
"""Large models have only some of their layers. Qwen4 has no n-gram table, and a guessed rank for its streams."""


def write(path: Path, shape: Shape, kind: str, given: Mapping[str, np.ndarray] = {}) -> None:
    """`kind` is a type for every matrix, or Q4_K_M for that mix. Those that are `given` are not random."""
    out = gguf.GGUFWriter(draft := path.with_suffix(".draft"), shape.architecture, use_temp_file=True)
    common = {"block_count": shape.layers, "embedding_length": shape.hidden, "context_length": 32768}
    common |= {"vocab_size": shape.vocab, "attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
    for key, value in (common | shape.keys).items():
        add = {int: out.add_uint32, float: out.add_float32, list: out.add_array}[type(value)]
        add(f"{shape.architecture}.{key}", value)
    _add_tokenizer(out, shape.vocab)

    table, rng = (shape.vocab, shape.hidden), np.random.default_rng(0)
    tensors = [
        ("token_embd", table),
        *(shape.ends or _vectors(shape.hidden, "output_norm")),
        *([] if shape.tied else [("output", table)]),
    ]
    tensors += [(f"blk.{n}.{name}", size) for n in range(shape.layers) for name, size in shape.layer_tensors(n)]
    for name, size in tensors:
        full_name = name if name.endswith((".bias", ".scale", "ssm_a")) else f"{name}.weight"
        if len(size) == 1:
            out.add_tensor(full_name, np.full(size, -1 if name.endswith("ssm_a") else 1, np.float32))
        elif name in given:
            stored = Type.F32 if "gate_inp" in name else Type.Q8_0
            out.add_tensor(full_name, gguf.quantize(given[name], stored), raw_dtype=stored)
        elif "gate_inp" in name or "conv1d" in name:
            out.add_tensor(full_name, rng.standard_normal(size, np.float32) / size[-1] ** 0.5)
        else:
            stored = _mixed_type(name, size[-1], shape) if kind == "Q4_K_M" else Type[kind]
            blocks = _blocks(stored, size[-1])
            picks = rng.integers(len(blocks), size=math.prod(size) // gguf.GGML_QUANT_SIZES[stored][0])
            out.add_tensor(full_name, blocks.take(picks, axis=0).reshape(*size[:-1], -1), raw_dtype=stored)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    draft.replace(path)


def _mixed_type(name: str, depth: int, shape: Shape) -> Type:
    """As in Q4_K_M: more bits for the head, and for v and down in half of the layers."""
    more = name == ("token_embd" if shape.tied else "output")
    if name.startswith("blk."):
        _, layer, part = name.split(".", 2)
        more = part.startswith(("attn_v", "attn_qkv", "ffn_down")) and int(layer) % 2 == 0
    if depth % 256:
        return Type.Q8_0 if more else Type.Q5_0
    return Type.Q6_K if more else Type.Q4_K


@functools.cache
def _blocks(kind: Type, depth: int) -> np.ndarray:
    """uint8 [count, bytes]: random blocks, whose weights keep the size of a vector that they multiply."""
    blocks = np.random.default_rng(0).integers(256, size=(4096, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)

    def set_factor(factor: float) -> None:
        if kind == Type.MXFP4:
            blocks[:, 0] = 127 + round(math.log2(factor))
            return
        factors = np.float16([factor, factor * _SECOND_FACTORS[kind]] if kind in _SECOND_FACTORS else [factor])
        blocks[:, _FACTOR_OFFSETS.get(kind, 0) :][:, : factors.nbytes] = factors.view(np.uint8)

    set_factor(1.0)
    set_factor(depth**-0.5 / gguf.dequantize(blocks, kind).std())
    return blocks


def _add_tokenizer(out: gguf.GGUFWriter, vocab: int) -> None:
    """The 256 bytes, one merge, words to fill it up, and an end token."""
    shown = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    tokens = [*map(chr, shown), *(chr(256 + n) for n in range(256 - len(shown))), "ab"]
    tokens += [f"w{n}" for n in range(vocab - len(tokens) - 1)] + ["<|endoftext|>"]
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("qwen2")
    out.add_token_list(tokens)
    out.add_token_types([gguf.TokenType.NORMAL] * (vocab - 1) + [gguf.TokenType.CONTROL])
    out.add_token_merges(["a b"])
    out.add_eos_token_id(vocab - 1)
    out.add_add_bos_token(False)
