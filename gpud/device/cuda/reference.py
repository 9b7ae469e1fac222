"""Layers in plain NumPy, which a GPU's kernels must equal. Row t of an input is the token at position t."""

import numpy as np

from gpud.device.interface import Array, AttentionParameters, LatentParameters
from gpud.formats.format import DTYPES
from gpud.formats.mlp import MlpLayout


def mlp(x: np.ndarray, layout: MlpLayout, memory: np.ndarray) -> np.ndarray:
    places = layout.places
    both = x @ np.vstack([placed.dequantise(memory) for placed in places.gate_up]).T
    if layout.bias:
        both += memory[places.gate_up_bias : places.down_bias].view(DTYPES[layout.bias])
    out: np.ndarray = _activated(both, layout) @ places.down.dequantise(memory).T
    if layout.bias:
        out += memory[places.down_bias : places.end].view(DTYPES[layout.bias])
    return out


def _activated(both: np.ndarray, layout: MlpLayout) -> Array:
    if layout.activation == "relu2":
        return np.maximum(both, 0) ** 2
    gate, up = (both[:, ::2], both[:, 1::2]) if layout.interleaved else np.split(both, 2, axis=1)
    if layout.activation == "gelu":
        return gate * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) / 2 * up
    if clamp := layout.clamp:
        gate, up = np.minimum(gate, clamp.limit), np.clip(up, -clamp.limit, clamp.limit) + clamp.offset
    return gate * _sigmoid(gate * (clamp.alpha if clamp else 1)) * up


def _sigmoid(x: np.ndarray) -> Array:
    return (1 + np.tanh(x / 2)) / 2


def attention(qkv: np.ndarray, layer: AttentionParameters, frequencies: np.ndarray) -> np.ndarray:
    """The layer's arrays are on the host."""
    tokens, depth = len(qkv), layer.head_dim
    q, k, v = np.split(qkv, [layer.heads * depth, (layer.heads + layer.kv_heads) * depth], axis=1)
    if layer.q_norm is not None and layer.k_norm is not None:
        q, k = _rms_norm(q, layer.q_norm, layer.eps), _rms_norm(k, layer.k_norm, layer.eps)
    if layer.v_norm is not None:
        v = _rms_norm(v, layer.v_norm, layer.eps)
    q, k, v = (np.clip(x, -layer.clip, layer.clip).reshape(tokens, -1, depth).swapaxes(0, 1) for x in (q, k, v))
    k, v = (x.repeat(layer.heads // layer.kv_heads, axis=0) for x in (k, v))
    scores = _rotated(q, frequencies) @ _rotated(k, frequencies).swapaxes(1, 2)
    return _mixed(layer.scale * scores, v, layer.window, layer.sinks)


def latent_attention(q: np.ndarray, kv: np.ndarray, layer: LatentParameters, frequencies: np.ndarray) -> np.ndarray:
    """With each head's keys and values written out, which the kernels never do."""
    (heads, rank, plain), rotary = layer.keys.shape, 2 * len(frequencies)
    q, latent = q.reshape(len(q), heads, -1).swapaxes(0, 1), _rms_norm(kv[:, :rank], layer.norm, layer.eps)
    order = np.r_[0:rotary:2, 1:rotary:2] if layer.interleaved else np.arange(rotary)
    q_end, k_end = _rotated(q[..., plain + order], frequencies), _rotated(kv[:, rank + order], frequencies)
    keys, values = latent @ layer.keys.astype(np.float32), latent @ layer.values.astype(np.float32).swapaxes(1, 2)
    return _mixed(layer.scale * (q[..., :plain] @ keys.swapaxes(1, 2) + q_end @ k_end.T), values)


def _rms_norm(x: np.ndarray, gain: np.ndarray, eps: float) -> np.ndarray:
    """Of each run of numbers that is as long as the gain."""
    runs = x.reshape(-1, len(gain))
    normed: np.ndarray = runs / np.sqrt((runs * runs).mean(axis=1, keepdims=True) + eps) * gain
    return normed.reshape(x.shape)


def _rotated(x: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """[..., tokens, depth]"""
    half, angles = len(frequencies), np.arange(x.shape[-2])[:, None] * frequencies
    turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag, x[..., 2 * half :]], axis=-1)


def _mixed(scores: np.ndarray, values: np.ndarray, window: int = 0, sinks: np.ndarray | None = None) -> np.ndarray:
    """[tokens, heads * depth], from scores [heads, tokens, tokens] and values [heads, tokens, depth]."""
    tokens = scores.shape[1]
    age = np.arange(tokens)[:, None] - np.arange(tokens)
    shares = np.where((age >= 0) & (age < (window or tokens)), np.exp(scores), 0)
    totals = shares.sum(axis=2, keepdims=True)
    if sinks is not None:
        totals += np.exp(sinks)[:, None, None]
    mixed: np.ndarray = shares / totals @ values
    return mixed.swapaxes(0, 1).reshape(tokens, -1)
