"""Qwen3-Next and Qwen3.5: Gated DeltaNet in most layers, gated attention in the rest, and norms of 1 + weight."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from gpud.checkpoint.architecture import Architecture
from gpud.checkpoint.configs import common
from gpud.checkpoint.configs.common import Count, Trait, convert, require
from gpud.layers.attention import Attention
from gpud.layers.delta_net import DeltaNet
from gpud.layers.recurrent import KeySize, Taps


class _Config(Struct, kw_only=True):
    hidden_size: int
    num_hidden_layers: Count
    rms_norm_eps: Annotated[float, Meta(ge=0)] = 1e-6
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: Taps = 4
    linear_key_head_dim: KeySize = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    output_gate_type: Literal["silu", "swish", "sigmoid"] | None = None
    from_gguf: bool = False


def read_qwen3_5(raw: Mapping[str, Any], keys: Mapping[str, Any], traits: Collection[Trait]) -> Architecture:
    return _read(keys, traits, read_delta_net(keys))


def read_qwen3_next(raw: Mapping[str, Any], keys: Mapping[str, Any], traits: Collection[Trait]) -> Architecture:
    """llama.cpp's converter takes its first projection apart, and leaves the heads in their order."""
    delta_net = read_delta_net(keys)
    return _read(keys, traits, replace(delta_net, joined_qkvz=not delta_net.stores_rates, joined_ba=True, tiled=False))


def read_delta_net(keys: Mapping[str, Any]) -> DeltaNet:
    config = convert(keys, _Config)
    heads, key_heads = config.linear_num_value_heads, config.linear_num_key_heads
    require((heads % key_heads, "linear_num_key_heads does not divide linear_num_value_heads"))
    return DeltaNet(
        hidden=config.hidden_size,
        heads=heads,
        key_heads=key_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
        norm_eps=config.rms_norm_eps,
        sigmoid_gate=config.output_gate_type == "sigmoid",
        stores_rates=config.from_gguf,
        tiled=config.from_gguf,
    )


def read_attends(keys: Mapping[str, Any]) -> list[bool]:
    """For each layer, whether it has attention."""
    config = convert(keys, _Config)
    layers, kinds = config.num_hidden_layers, config.layer_types
    if kinds is None:
        return check_attends([(n + 1) % config.full_attention_interval == 0 for n in range(layers)], layers)
    return check_attends([kind == "full_attention" for kind in kinds], layers)


def check_attends(attends: list[bool], layers: int) -> list[bool]:
    require(
        (len(attends) != layers, f"layer_types has {len(attends)} entries for {layers} layers"),
        (not any(attends), "a model with no layer of attention is not supported"),
    )
    return attends


def with_plain_rope(keys: Mapping[str, Any]) -> dict[str, Any]:
    """A text's position is the same on each of an image's three axes, so how RoPE is split between them is moot."""
    plain = dict(keys)
    for name in ("rope_parameters", "rope_scaling"):
        if isinstance(keys.get(name), dict):
            plain[name] = {key: value for key, value in keys[name].items() if not key.startswith("mrope_")}
    return plain


def _read(keys: Mapping[str, Any], traits: Collection[Trait], delta_net: DeltaNet) -> Architecture:
    sizes = {"layer_types": None, "intermediate_size": keys.get("intermediate_size") or keys["moe_intermediate_size"]}
    model, layers = common.read_architecture({}, with_plain_rope(keys) | sizes, traits), []
    offset = 0.0 if keys.get("from_gguf") else 1.0  # llama.cpp's converter has added it
    for layer, attends in zip(model.layers, read_attends(keys), strict=True):
        assert isinstance(layer.mixer, Attention)
        layers.append(
            replace(layer, mixer=replace(layer.mixer, gated=True, norm_offset=offset) if attends else delta_net)
        )
    return replace(model, layers=tuple(layers), norm_offset=offset)
