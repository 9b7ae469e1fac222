"""Which `quantization_config` gpud can run, and what it says of the tensors. Only the weights' part of it matters."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from gpud.checkpoint.refusal import Unsupported
from gpud.checkpoint.text_files import parse_object
from gpud.formats.fp8 import WHOLE

MODELOPT_FILE = "hf_quant_config.json"
"""Where ModelOpt describes a checkpoint whose config.json does not."""
SMALLEST_GROUP = 16

Keys = dict[str, Any]
Tile = tuple[int, int]
"""The rows and columns that share an FP8 scale."""
PER_TENSOR, PER_ROW, MX_TILE = (WHOLE, WHOLE), (1, WHOLE), (1, 32)
_TILE_SIDES = (32, 64, 128, 256)


class IntegerScheme(NamedTuple):
    bits: int
    group: int
    """How many columns of a row share a scale. WHOLE for all of them."""
    zero_points: bool = True


class Quantisation(NamedTuple):
    """The schemes that a config names. Which one a module has, if any, its tensors show."""

    packing: str = ""
    """Of integers: awq, gptq, gptq_v2 or compressed-tensors. Their tensors alone cannot always tell these apart."""
    integers: tuple[IntegerScheme, ...] = ()
    tiles: tuple[Tile, ...] = ((128, 128), PER_ROW, PER_TENSOR, MX_TILE)


class _Section(NamedTuple):
    """An object in a config, with the words that name it in an error."""

    name: str
    keys: Keys

    def require(self, key: str, *allowed: Any) -> Any:
        """Its value. None among the `allowed` lets it be absent."""
        value = self.keys.get(key)
        if value not in allowed:
            raise self.refusal(key, " or ".join(repr(one) for one in allowed if one is not None) or "none")
        return allowed[allowed.index(value)]

    def refusal(self, key: str, supported: str) -> Unsupported:
        return Unsupported(f"{self.name} with {key} {self.keys.get(key)!r} is not supported, only with {supported}")

    def section(self, key: str) -> "_Section":
        inner = self.keys.get(key)
        return _Section(self.name, inner if isinstance(inner, dict) else {})

    def sections(self, key: str) -> list["_Section"]:
        outer = self.section(key)
        return [outer.section(name) for name in outer.keys]


def parse_quantisation(config: Any, modelopt_file: str | None = None) -> Quantisation:
    if not config and modelopt_file is not None:
        whole = _Section(f"{MODELOPT_FILE}: quantisation 'modelopt'", parse_object(MODELOPT_FILE, modelopt_file))
        return _modelopt(whole)
    if not config:
        return Quantisation()
    keys = config if isinstance(config, dict) else {"quant_method": config}
    method = keys.get("quant_method")
    if not method:
        method = "modelopt" if {"quant_algo", "quantization"} & set(keys) else "mlx" if "group_size" in keys else None
    name = f"config.json: quantisation {method!r}"
    if str(method).lower() not in _METHODS:
        raise Unsupported(f"{name} is not supported, only {', '.join(_METHODS)}")
    return _METHODS[str(method).lower()](_Section(name, keys))


def _awq(config: _Section) -> Quantisation:
    config.require("version", "gemm", "GEMM", None)
    config.require("format", "gemm", None)
    config.require("backend", "autoawq", "auto", "gemm", None)
    config.require("zero_point", True, None)
    return Quantisation("awq", (IntegerScheme(config.require("bits", 4, None) or 4, _group_size(config, 128)),))


def _gptq(config: _Section) -> Quantisation:
    config.require("is_marlin_format", False, None)
    config.require("pack_dtype", "int32", None)
    config.require("rotation", None)
    versions = [config.require(key, "gptq", "gptq_v2", None) for key in ("checkpoint_format", "format")]
    schemes = []
    for changes in [{}, *(override.keys for override in config.sections("dynamic"))]:
        some_modules = _Section(config.name, config.keys | changes)
        schemes.append(IntegerScheme(some_modules.require("bits", 4, 8), _group_size(some_modules, 128)))
        if schemes[-1].group != WHOLE:  # within one group, the order of the columns makes no difference
            some_modules.require("desc_act", False, None)
    return Quantisation(versions[0] or versions[1] or "gptq", _distinct(schemes))


def _fp8(config: _Section) -> Quantisation:
    config.require("fmt", "e4m3", "e4m3fn", "float8_e4m3fn", "fp8_e4m3", None)
    config.require("scale_fmt", "float", "ue8m0", None)
    config.require("expert_dtype", "fp8", "fp4", None)
    config.require("store_dtype", "fp8", None)
    config.require("activation_scheme", "dynamic", "static", None)
    if config.keys.get("weight_block_size") is None:
        return Quantisation(tiles=(PER_TENSOR, PER_ROW))
    return Quantisation(tiles=(_tile(config, "weight_block_size"),))


def _mxfp8(config: _Section) -> Quantisation:
    config.require("weight_block_size", list(MX_TILE), None)
    return Quantisation(tiles=(MX_TILE,))


_MODELOPT_ALGORITHMS = ("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8")


def _modelopt(config: _Section) -> Quantisation:
    if "quantization" in config.keys:
        config = config.section("quantization")
    mixed = config.require("quant_algo", *_MODELOPT_ALGORITHMS, "MIXED_PRECISION") == "MIXED_PRECISION"
    for part in config.sections("quantized_layers") if mixed else [config]:
        if "NVFP4" in part.require("quant_algo", *_MODELOPT_ALGORITHMS):
            part.require("group_size", 16, None)
    return Quantisation()


_ANY_NUMBERS = (("int", "float"), (4, 8))
_COMPRESSED_FORMATS: dict[str, tuple[tuple[str, ...], tuple[int, ...]]] = {
    "pack-quantized": (("int",), (4, 8)),
    "int-quantized": (("int",), (4, 8)),
    "float-quantized": (("float",), (8,)),
    "mxfp8-quantized": (("float",), (8,)),
    "nvfp4-pack-quantized": (("float",), (4,)),
    "mxfp4-pack-quantized": (("float",), (4,)),
    "naive-quantized": _ANY_NUMBERS,
    "mixed-precision": _ANY_NUMBERS,
}
"""The types and bit widths that each holds."""


def _compressed_tensors(config: _Section) -> Quantisation:
    common_format = config.require("format", *_COMPRESSED_FORMATS)
    config.require("transform_config", {}, None)
    sparsity = config.section("sparsity_config")._replace(name=f"{config.name} and sparsity_config")
    sparsity.require("format", "dense", None)
    integers, tiles = [], []
    for group in config.sections("config_groups") or [config.section("config_groups")]:
        own_format = group.require("format", *_COMPRESSED_FORMATS, None) or common_format
        weights = group.section("weights")._replace(name=f"{config.name} in format {own_format!r}")
        types, widths = _COMPRESSED_FORMATS[own_format]
        strategy = weights.require("strategy", "group", "channel", "tensor", "block", "tensor_group")
        bits = weights.require("num_bits", *widths, None) or widths[-1]
        weights.require("actorder", "weight", "static", False, None)
        if (weights.require("type", *types, None) or types[0]) == "int":
            weights.require("strategy", "group", "channel", "tensor")
            size = _group_size(weights, None) if strategy == "group" else WHOLE
            integers.append(IntegerScheme(bits, size, weights.require("symmetric", True, False, None) is False))
            continue
        weights.require("symmetric", True, None)
        if bits == 4:
            weights.require("group_size", 16, 32)
        elif strategy == "block":
            tiles.append(_tile(weights, "block_structure") if weights.keys.get("block_structure") else (128, 128))
        elif strategy == "group":
            tiles.append((1, weights.require("group_size", *_TILE_SIDES)))
        else:
            tiles.append(PER_ROW if weights.require("strategy", "channel", "tensor") == "channel" else PER_TENSOR)
    return Quantisation("compressed-tensors", _distinct(integers), _distinct(tiles))


_METHODS: dict[str, Callable[[_Section], Quantisation]] = {
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "fp8": _fp8,
    "mxfp8": _mxfp8,
    "mxfp4": lambda _: Quantisation(),
}


def _group_size(config: _Section, default: int | None) -> int:
    size = config.keys.get("group_size", default)
    if size == -1:
        return WHOLE
    if not isinstance(size, int) or not 0 < size <= WHOLE or size % SMALLEST_GROUP:
        raise config.refusal("group_size", f"a multiple of {SMALLEST_GROUP}, or -1 for whole rows")
    return size


def _tile(config: _Section, key: str) -> Tile:
    sides = config.keys.get(key)
    if (
        not isinstance(sides, list)
        or len(sides) != 2
        or sides[0] not in (1, *_TILE_SIDES)
        or sides[1] not in _TILE_SIDES
    ):
        raise config.refusal(key, "two sides of 32, 64, 128 or 256, of which the first may be 1")
    return int(sides[0]), int(sides[1])


def _distinct(values: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(values))
