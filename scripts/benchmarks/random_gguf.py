"""GGUF files with a real model's shape and random weights, which llama.cpp and gpud both load. Only speed is real."""

import functools
import math
from collections.abc import Callable, Iterator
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


def _attention_and_experts(hidden: int, heads: int, kv_heads: int, head: int, experts: int, width: int) -> Tensors:
    yield from [("attn_norm", (hidden,)), ("ffn_norm", (hidden,)), ("ffn_gate_inp", (experts, hidden))]
    yield from [("attn_q", (heads * head, hidden)), ("attn_output", (hidden, heads * head))]
    yield from [(f"attn_{part}", (kv_heads * head, hidden)) for part in "kv"]
    yield from [(f"ffn_{part}_exps", (experts, width, hidden)) for part in ("gate", "up")]
    yield "ffn_down_exps", (experts, hidden, width)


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


def _qwen3_layer(_: int) -> Tensors:
    yield from _attention_and_experts(2048, 32, 4, 128, 128, 768)
    yield from [("attn_q_norm", (128,)), ("attn_k_norm", (128,))]


_GRANITE_SCALES = {"attention.scale": 0.125, "embedding_scale": 12.0, "residual_scale": 0.22, "logit_scale": 6.0}
SHAPES = {
    "granite": Shape(
        "granitemoe",
        layers=24,
        vocab=49155,
        hidden=1024,
        keys=_keys(16, 8, 64, 32, 8, 512) | _GRANITE_SCALES,
        layer_tensors=lambda _: _attention_and_experts(1024, 16, 8, 64, 32, 512),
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
}
"""Large models have only some of their layers."""


def write(path: Path, shape: Shape, kind: str) -> None:
    """`kind` is a type for every matrix, or Q4_K_M for that mix."""
    out = gguf.GGUFWriter(draft := path.with_suffix(".draft"), shape.architecture, use_temp_file=True)
    common = {"block_count": shape.layers, "embedding_length": shape.hidden, "context_length": 32768}
    common |= {"vocab_size": shape.vocab, "attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
    for key, value in (common | shape.keys).items():
        add = {int: out.add_uint32, float: out.add_float32, list: out.add_array}[type(value)]
        add(f"{shape.architecture}.{key}", value)
    _add_tokenizer(out, shape.vocab)

    table, rng = (shape.vocab, shape.hidden), np.random.default_rng(0)
    tensors = [("token_embd", table), ("output_norm", (shape.hidden,)), *([] if shape.tied else [("output", table)])]
    tensors += [(f"blk.{n}.{name}", size) for n in range(shape.layers) for name, size in shape.layer_tensors(n)]
    for name, size in tensors:
        full_name = name if name.endswith((".bias", ".scale", "ssm_a")) else f"{name}.weight"
        if len(size) == 1:
            out.add_tensor(full_name, np.full(size, -1 if name.endswith("ssm_a") else 1, np.float32))
        elif "gate_inp" in name or "conv1d" in name:
            out.add_tensor(full_name, rng.standard_normal(size, np.float32) / size[-1] ** 0.5)
        else:
            stored = _mixed_type(name, size[-1], shape) if kind == "Q4_K_M" else Type[kind]
            blocks = _blocks(stored, size[-1])
            picks = rng.integers(len(blocks), size=math.prod(size) // gguf.GGML_QUANT_SIZES[stored][0])
            out.add_tensor(full_name, blocks[picks].reshape(*size[:-1], -1), raw_dtype=stored)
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
