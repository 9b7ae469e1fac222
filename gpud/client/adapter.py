"""The transformers adapter: transformers' own model, with a call to the pool in place of each layer's experts."""

import contextlib
import re
from pathlib import Path
from typing import Any

from gpud.checkpoint import source as sources
from gpud.checkpoint.manifest import read_manifest
from gpud.checkpoint.shards import read_tensors
from gpud.client.experts import ExpertClient
from gpud.errors import BadCheckpoint, GpudError, Invalid
from gpud.experts.lease import sample_experts

try:
    import torch
    import transformers
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"gpud.load_model needs {error.name}: install gpud's `transformers` extra") from None

_EXPERTS = re.compile(r"(?:^|\.)layers\.(\d+)\.(?:\w+\.)?experts$")
_IN_POOL = (r"\.experts\.", r"\.block_sparse_moe\.(input|output)_linear\.")
"""The experts' tensors, which transformers is to pass over."""
_QUANTISED_DTYPES = ("I32", "I8", "U8", "F8_E4M3")
_FIXED = (
    *("config", "gguf_file", "revision", "state_dict", "subfolder", "variant"),
    *("hidden_act", "swiglu_alpha", "swiglu_limit", "text_config"),
)
"""Options that would load another checkpoint than the pool's, or that the pool's experts would ignore."""
_FOR_LOADING = ("dtype", "quantization_config", "torch_dtype")
"""Options that are also keys of a config, but mean more to `from_pretrained`."""


class PoolExperts(torch.nn.Module):
    """One layer's routed experts. It has no parameters."""

    def __init__(self, client: ExpertClient, layer: int) -> None:
        super().__init__()
        self.client, self.layer = client, layer

    @torch.compiler.disable
    def forward(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        return _Call.apply(self, hidden_states, top_k_index, top_k_weights)

    def extra_repr(self) -> str:
        return f"{self.client}, layer={self.layer}"


class _Call(torch.autograd.Function):
    """Without this, a backward pass would leave the experts out and give wrong gradients."""

    @staticmethod
    def forward(_: Any, experts: PoolExperts, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Any:
        arrays = (tensor.numpy(force=True) for tensor in (x.float(), ids, weights.float()))
        return torch.from_numpy(experts.client.forward(experts.layer, *arrays)).to(x.device, x.dtype)

    @staticmethod
    def backward(*_: Any) -> Any:
        raise GpudError("no gradient passes through experts in a gpud pool")


def load_model(model: str | ExpertClient, source: str | Path | None = None, **options: Any) -> Any:
    """A transformers model whose routed experts are those of the deployed `model`: a name, or a client.

    `source` is this machine's copy of the checkpoint, a folder or a Hugging Face id; by default, where the pool got it.
    `options` go to `from_pretrained`.
    """
    if fixed := next((key for key in _FIXED if key in options), None):
        raise Invalid(f"`{fixed}` cannot be set, since the model must be the one whose experts the pool holds")
    with contextlib.ExitStack() as on_failure:
        client = on_failure.enter_context(ExpertClient(model)) if isinstance(model, str) else model
        loaded = _load(client, _checkpoint(client, source), options)
        on_failure.pop_all()
    return loaded


def _checkpoint(client: ExpertClient, source: str | Path | None) -> Path:
    """The folder of the checkpoint, once it is known to be the pool's."""
    origin = client.origin()
    found = sources.parse_source(origin.source if source is None else str(source))
    if isinstance(found, Path):
        folder = found
        if source is None and not folder.is_dir():
            raise BadCheckpoint(f"{client.name} came from {folder} on the controller; pass a copy of it as `source`")
    else:
        folder = sources.download_config(found)
        sources.download_rest(found.id, folder, lambda *_: None)
    manifest = read_manifest(folder)
    if manifest.layout.name == "GGUF":
        raise BadCheckpoint(f"{found} is GGUF; the adapter needs a model that was deployed from safetensors")
    if manifest.fingerprint != origin.fingerprint or sample_experts(manifest, folder) != origin.expert_samples:
        raise BadCheckpoint(
            f"{found} is not the checkpoint that the pool serves as {client.name}, {origin.source}: "
            "its config.json or its weights differ"
        )
    return folder


def _load(client: ExpertClient, folder: Path, options: dict[str, Any]) -> Any:
    settings, _ = transformers.PreTrainedConfig.get_config_dict(folder)
    plain = _model_class(settings)

    def build(self: Any, *arguments: Any, **keywords: Any) -> None:
        plain.__init__(self, *arguments, **keywords)  # on the meta device, where a weight takes no memory
        _swap_experts(self, client)

    # transformers' own patching is process-wide, and would reach a model that another thread loads meanwhile.
    hollow: Any = type(plain.__name__, (plain,), {"__init__": build, "__module__": plain.__module__})
    wants_report = options.pop("output_loading_info", False)
    known = plain.config_class.from_pretrained(folder)
    overrides = {key: options.pop(key) for key in [*options] if key not in _FOR_LOADING and hasattr(known, key)}
    config = plain.config_class.from_pretrained(folder, **overrides)
    _spare_experts(config, folder)
    model, report = hollow.from_pretrained(folder, config=config, output_loading_info=True, **options)
    if missing := report["missing_keys"]:  # transformers would make them up
        raise BadCheckpoint(f"{folder}: tensor {min(missing)} is missing")
    model.__class__ = plain
    return (model, report) if wants_report else model


def _model_class(settings: dict[str, Any]) -> Any:
    kind = settings["model_type"]
    causal = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)
    for name in filter(None, [*(settings.get("architectures") or ()), causal]):
        found = getattr(transformers, str(name), None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    raise BadCheckpoint(f"transformers {transformers.__version__} has no model of type {kind!r}")


def _swap_experts(model: Any, client: ExpertClient) -> None:
    layers = {name: int(match[1]) for name, _ in model.named_modules() if (match := _EXPERTS.search(name))}
    if sorted(layers.values()) != list(client.layers):
        raise BadCheckpoint(
            f"transformers' {type(model).__name__} has experts in layers {sorted(layers.values())}, "
            f"but the pool has them in {list(client.layers)}"
        )
    for name, layer in layers.items():
        model.set_submodule(name, PoolExperts(client, layer))
    model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *_IN_POOL}


def _spare_experts(config: Any, folder: Path) -> None:
    """Keep transformers' quantisers from putting their own experts in. Refuses what they would read wrongly."""
    quantisation = getattr(config, "quantization_config", None) or {}
    method = quantisation.get("quant_method")
    if method == "fp8" and quantisation.get("weight_block_size") == [128, 128]:
        kept = quantisation.get("modules_to_not_convert") or quantisation.get("ignored_layers") or []
        quantisation["modules_to_not_convert"] = [*kept, "lm_head", r".*\.experts$"]
        return
    quantised = {
        name: tensor.dtype
        for name, tensor in read_tensors(folder).items()
        if tensor.dtype in _QUANTISED_DTYPES and not re.search("|".join(_IN_POOL), name)
    }
    if not quantised:
        vars(config).pop("quantization_config", None)
    elif method != "compressed-tensors" or set(quantised.values()) != {"F8_E4M3"}:
        raise BadCheckpoint(
            f"{folder}: tensor {min(quantised)} is quantised, and outside the experts the adapter reads only "
            "floats, and FP8 in tiles of 128 or from compressed-tensors; use the `builtin` backend, or a build that "
            "quantises only the experts"
        )
