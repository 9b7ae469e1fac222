"""From a GGUF model's metadata and tensors to its spec and layout, by way of transformers' terms."""

import json
import re
from collections.abc import Mapping
from typing import Any

from gpud.checkpoint.finder import find_layout
from gpud.checkpoint.gguf.config import conversion_of, derive_config
from gpud.checkpoint.gguf.names import as_in_transformers, gguf_name, transformers_name
from gpud.checkpoint.gguf.types import PANELS
from gpud.checkpoint.layout import Layout
from gpud.checkpoint.refusal import Unsupported, for_experts_backend
from gpud.checkpoint.shards import Tensor
from gpud.checkpoint.spec import ModelSpec, parse_spec
from gpud.errors import BadCheckpoint
from gpud.formats.format import DTYPES

_WAY_OUT = "deploy it with the `llama.cpp` backend"


def find_model(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> tuple[ModelSpec, Layout]:
    """Refuses what gpud's decoder cannot run, since the transformers adapter reads no GGUF."""
    names = {transformers_name(name, tensors): name for name in tensors}
    try:
        return _find(metadata, tensors, names)
    except Unsupported as error:
        raise BadCheckpoint(f"{_in_gguf_terms(error.cause, names)}; {_WAY_OUT}") from None
    except BadCheckpoint as error:
        raise BadCheckpoint(_in_gguf_terms(str(error), names)) from None


def _find(
    metadata: Mapping[str, Any], tensors: Mapping[str, Tensor], names: Mapping[str, str]
) -> tuple[ModelSpec, Layout]:
    config = derive_config(metadata, tensors)
    spec = _with_decoder(parse_spec(json.dumps(config)))
    if shadowed := tensors.keys() - names.values():
        raise Unsupported(f"tensor {min(shadowed)} has the same part in the model as another")
    for name, tensor in tensors.items():
        if tensor.dtype not in PANELS and tensor.dtype not in DTYPES:
            known = ", ".join([*DTYPES, *PANELS])
            raise Unsupported(f"tensor {name} has type {tensor.dtype}, where gpud reads {known}")
    paired = config["head_dim"] if conversion_of(metadata).pairs_rows else 0
    spec, layout = find_layout(spec, {new: as_in_transformers(old, tensors[old], paired) for new, old in names.items()})
    return _with_decoder(spec), Layout("GGUF", layout.experts, layout.dense)


def _with_decoder(spec: ModelSpec) -> ModelSpec:
    if spec.architecture is None:
        raise Unsupported(spec.refusal.removesuffix(for_experts_backend("")))
    return spec


def _in_gguf_terms(message: str, names: Mapping[str, str]) -> str:
    message = re.sub(r"(?<=^tensor )\S+", lambda match: names.get(match[0]) or gguf_name(match[0]), message)
    return message.replace("config.json:", "GGUF metadata:").replace("config.json", "the metadata")
