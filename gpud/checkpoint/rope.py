"""Rotary position embeddings: from a config's RoPE keys to frequencies."""

import math
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from gpud.errors import BadCheckpoint

Positive = Annotated[float, Meta(ge=1e-15, le=1e15)]
Gain = Annotated[float, Meta(ge=0, le=1e3)]


class RopeConfig(Struct, forbid_unknown_fields=True):
    """`rope_parameters`, or the older `rope_scaling`. Any key here changes the arithmetic, so none may be unknown."""

    rope_theta: Annotated[float, Meta(gt=1, le=1e15)]
    rope_type: str | None = None
    type: str | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Annotated[int, Meta(gt=0, lt=2**31)] | None = None
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    attention_factor: Positive | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    mscale: Gain | None = None
    mscale_all_dim: Gain | None = None
    truncate: bool = True
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None

    @property
    def kind(self) -> str:
        return self.rope_type or self.type or "default"


class Rope(Struct, frozen=True):
    frequencies: tuple[float, ...]
    """Radians per position, for each pair that is rotated."""
    gain: float
    """Multiplies both cosine and sine."""
    max_context: int


KINDS = ("default", "linear", "dynamic", "yarn", "llama3")


def build_rope(config: RopeConfig, head_dim: int, max_positions: int) -> Rope:
    """`head_dim` counts only the numbers of a head that are rotated."""
    kind = config.kind
    plain = config.rope_theta ** -(np.arange(0, head_dim, 2) / head_dim)
    original = config.original_max_position_embeddings or max_positions
    # Dynamic scaling starts past max_position_embeddings, where gpud's context ends.
    if kind in ("default", "dynamic"):
        return Rope(tuple(plain.tolist()), 1.0, max_positions)

    gain, context = 1.0, max_positions
    if kind == "yarn":
        factor = config.factor or max_positions / original
        stretched = _yarn_ramp(config, head_dim, original)
        gain = config.attention_factor or _yarn_gain(config, factor)
        context = min(max(max_positions, int(original * factor)), 2**31 - 1)
    elif kind == "llama3":
        factor = _required(config, "factor")
        low, high = _required(config, "low_freq_factor"), _required(config, "high_freq_factor")
        turns = original * plain / (2 * math.pi)
        stretched = 1 - np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    else:
        factor = _required(config, "factor")
        stretched = np.ones_like(plain)
    return Rope(tuple((plain * (1 - stretched + stretched / factor)).tolist()), gain, context)


def build_proportional(config: RopeConfig, head_dim: int, max_positions: int) -> Rope:
    """Gemma 4's: the frequencies of a whole head, of which only the first `partial_rotary_factor` turn."""
    frequencies = config.rope_theta ** -(np.arange(0, head_dim, 2) / head_dim) / (config.factor or 1)
    frequencies[int(config.partial_rotary_factor * head_dim // 2) :] = 0
    return Rope(tuple(frequencies.tolist()), 1.0, max_positions)


def _required(config: RopeConfig, key: str) -> float:
    value: float | None = getattr(config, key)
    if value is None:
        raise BadCheckpoint(f"config.json: this RoPE scaling needs `{key}`")
    return value


def _yarn_ramp(config: RopeConfig, head_dim: int, original: int) -> np.ndarray:
    """How far each pair is stretched: 0 for those that turn often within the original context, 1 for the slow ones."""

    def pair_with(turns: float) -> float:
        return head_dim * math.log(original / (turns * 2 * math.pi)) / (2 * math.log(config.rope_theta))

    low, high = pair_with(config.beta_fast or 32), pair_with(config.beta_slow or 1)
    if config.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_dim - 1)
    return np.clip((np.arange(head_dim // 2) - low) / (high - low or 0.001), 0, 1)


def _yarn_gain(config: RopeConfig, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if config.mscale and config.mscale_all_dim:
        return (1 + growth * config.mscale) / (1 + growth * config.mscale_all_dim)
    return 1 + growth
