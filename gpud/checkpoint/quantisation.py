"""Which `quantization_config` gpud can run. Only weights are quantised here; activations keep their precision."""

from typing import Any

from gpud.checkpoint.readers.fp8 import TILE
from gpud.checkpoint.refusal import Unsupported

_BLOCK = [TILE, TILE]


def check_quantisation(config: Any) -> None:
    if not config:
        return
    keys = config if isinstance(config, dict) else {"quant_method": config}
    method = keys.get("quant_method") or keys.get("quant_algo") or ("mlx" if "group_size" in keys else None)
    name = f"config.json: quantisation {method!r}"
    if method == "fp8":
        _require(name, keys, "weight_block_size", _BLOCK)
        _require(name, keys, "fmt", "e4m3", "e4m3fn", "float8_e4m3fn", "fp8_e4m3", None)
        _require(name, keys, "scale_fmt", "float", "ue8m0", None)
        _require(name, keys, "expert_dtype", "fp8", None)
        _require(name, keys, "store_dtype", "fp8", None)
        _require(name, keys, "activation_scheme", "dynamic", None)
    elif method == "compressed-tensors":
        _check_compressed_tensors(name, keys)
    elif method != "mxfp4":
        raise Unsupported(f"{name} is not supported, only FP8 and MXFP4")


def _check_compressed_tensors(name: str, keys: dict[str, Any]) -> None:
    _require(name, keys, "format", "float-quantized")
    _require(name, keys, "transform_config", {}, None)
    _require(f"{name} and sparsity_config", _section(keys, "sparsity_config"), "format", "dense", None)
    groups = _section(keys, "config_groups")
    for group in [_section(groups, key) for key in groups] or [{}]:
        _require(name, group, "format", "float-quantized", None)
        weights = _section(group, "weights")
        _require(name, weights, "strategy", "channel", "block")
        _require(name, weights, "block_structure", _BLOCK, None)
        _require(name, weights, "type", "float", None)
        _require(name, weights, "num_bits", 8, None)
        _require(name, weights, "symmetric", True, None)


def _section(keys: dict[str, Any], key: str) -> dict[str, Any]:
    section = keys.get(key)
    return section if isinstance(section, dict) else {}


def _require(name: str, keys: dict[str, Any], key: str, *allowed: object) -> None:
    if keys.get(key) not in allowed:
        raise Unsupported(f"{name} with {key} {keys.get(key)!r} is not supported, only with {allowed[0]!r}")
