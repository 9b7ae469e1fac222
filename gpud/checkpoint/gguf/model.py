"""From a GGUF model's metadata and tensors to its spec, layout and text files, by way of transformers' terms."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from gpud.checkpoint.finder import find_layout
from gpud.checkpoint.gguf.config import conversion_of, derive_config
from gpud.checkpoint.gguf.names import (
    as_in_transformers,
    gguf_name,
    layer_of,
    transformers_name,
    with_delta_net_apart,
    with_qkv_apart,
)
from gpud.checkpoint.gguf.sparse import as_layers_declare
from gpud.checkpoint.gguf.types import PANELS
from gpud.checkpoint.gguf.vocabulary import check_pre_tokenizer, derive_texts
from gpud.checkpoint.layout import Layout
from gpud.checkpoint.mtp import with_mtp
from gpud.checkpoint.refusal import Unsupported, for_experts_backend
from gpud.checkpoint.shards import Tensor
from gpud.checkpoint.spec import ModelSpec, parse_spec
from gpud.errors import BadCheckpoint
from gpud.formats.format import DTYPES


class TextFiles(Mapping[str, str]):
    """Made when one is first asked for, since a worker that only holds experts needs none."""

    def __init__(self, metadata: dict[str, Any], vocabulary: str, embedding_rows: int) -> None:
        self._metadata, self._vocabulary, self._embedding_rows = metadata, vocabulary, embedding_rows

    @functools.cached_property
    def _files(self) -> dict[str, str]:
        with _errors_in_gguf_terms({}):
            return derive_texts(self._metadata | msgspec.json.decode(self._vocabulary), self._embedding_rows)

    def __getitem__(self, name: str) -> str:
        return self._files[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def find_model(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> tuple[ModelSpec, Layout]:
    """Refuses what gpud's decoder cannot run, since the transformers adapter reads no GGUF."""
    with _errors_in_gguf_terms({}):
        config = derive_config(metadata, tensors)
        spec = _with_decoder(parse_spec(json.dumps(config)))
        check_pre_tokenizer(metadata)
        queries, keys = (config["head_dim"] * config[key] for key in ("num_attention_heads", "num_key_value_heads"))
        tensors = with_qkv_apart(tensors, 2 * queries if config.get("attn_output_gate") else queries, keys)
        tensors = as_layers_declare(with_delta_net_apart(tensors), config)
    names = {transformers_name(name, tensors): name for name in tensors}
    with _errors_in_gguf_terms(names):
        if shadowed := tensors.keys() - names.values():
            raise Unsupported(f"tensor {min(shadowed)} has the same part in the model as another")
        _check_types({name: tensor for name, tensor in tensors.items() if layer_of(name) < spec.layers})
        paired = config["head_dim"] if conversion_of(metadata).pairs_rows else 0
        renamed = {new: as_in_transformers(old, tensors[old], paired) for new, old in names.items()}
        spec, layout = find_layout(spec, renamed)
        return _with_decoder(spec), with_mtp(spec, Layout("GGUF", layout.experts, layout.dense), renamed)


def _check_types(tensors: Mapping[str, Tensor]) -> None:
    known = [*DTYPES, *PANELS]
    for name, tensor in tensors.items():
        if tensor.dtype not in known and not name.endswith(".ffn_gate_tid2eid.weight"):
            raise Unsupported(f"tensor {name} has type {tensor.dtype}, where gpud reads {', '.join(known)}")


def _with_decoder(spec: ModelSpec) -> ModelSpec:
    if spec.architecture is None:
        raise Unsupported(spec.refusal.removesuffix(for_experts_backend("")))
    return spec


@contextlib.contextmanager
def _errors_in_gguf_terms(names: Mapping[str, str]) -> Iterator[None]:
    """Users never saw the derived config or names. `names` gives the file's name for each of transformers'."""

    def reworded(message: str) -> str:
        message = re.sub(r"(?<=^tensor )\S+", lambda match: names.get(match[0]) or gguf_name(match[0]), message)
        return message.replace("config.json:", "GGUF metadata:").replace("config.json", "the metadata")

    try:
        yield
    except Unsupported as error:
        raise BadCheckpoint(f"{reworded(error.cause)}; deploy it with the `llama.cpp` backend") from None
    except BadCheckpoint as error:
        raise BadCheckpoint(reworded(str(error))) from None
