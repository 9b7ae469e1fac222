"""A checkpoint as this release of gpud understands it. It is derived in each process, and never stored or sent."""

import math
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from gpud.checkpoint.architecture import Architecture
from gpud.checkpoint.finder import find_layout
from gpud.checkpoint.gguf.model import TextFiles, find_model
from gpud.checkpoint.inventory import GGUF_TOKENIZER, Inventory, Stamps, errors_in, read_inventory
from gpud.checkpoint.layout import AsStored, Layout
from gpud.checkpoint.mtp import with_mtp
from gpud.checkpoint.quantisation import MODELOPT_FILE
from gpud.checkpoint.shards import Tensor
from gpud.checkpoint.spec import ModelSpec, parse_spec
from gpud.errors import NotFound
from gpud.formats.matrix import Stack
from gpud.formats.mlp import MlpLayout
from gpud.formats.weight import Span, Weight


class Manifest(Struct, frozen=True):
    spec: ModelSpec
    layout: Layout
    texts: Mapping[str, str]
    """The tokenizer, the chat template and the generation defaults."""
    fingerprint: str
    stamps: Stamps

    @property
    def dtype(self) -> str:
        """The formats of the experts' weights, such as BF16, FP8 or MXFP4."""
        names = (matrix.format.name for layout in self.spec.main_layouts for matrix in layout.matrices)
        return ", ".join(dict.fromkeys(names))

    @property
    def parameters(self) -> int:
        """Of the weights that gpud loads, without the biases of experts."""
        dense = sum(count_numbers(weight.layout) for weight in self.layout.dense.values())
        return dense + self.spec.experts * sum(map(count_numbers, self.spec.expert_layouts))

    @property
    def expert_bytes(self) -> int:
        """Of all the experts, in memory."""
        return self.spec.experts * sum(layout.size for layout in self.spec.expert_layouts)

    @property
    def dense_bytes(self) -> int:
        """In memory."""
        return sum(weight.size for weight in self.layout.dense.values())

    @property
    def kv_token_bytes(self) -> int:
        """What one token takes in the caches of all layers, on any device."""
        return self.check_decoder().state(self.spec.activation_dtype).token_bytes

    @property
    def backends(self) -> list[str]:
        """Those of gpud's own that can serve it."""
        return [name for name, can in (("builtin", self.spec.architecture), ("experts", self.spec.experts)) if can]

    def check_decoder(self) -> Architecture:
        """Raises BadCheckpoint unless the `builtin` backend can serve it."""
        return self.spec.check_decoder()

    def weight(self, name: str) -> Weight:
        """A dense weight by its name, or `expert.NUMBER`."""
        kind, _, number = name.partition(".")
        dense = self.layout.mtp_weights if kind == "mtp" else self.layout.dense
        try:
            return self.layout.experts[int(number)] if kind == "expert" else dense[name].weight
        except (ValueError, LookupError):
            raise NotFound(f"the checkpoint has no weight named {name!r}") from None


def count_numbers(layout: Stack | MlpLayout | AsStored) -> int:
    if isinstance(layout, AsStored):
        return math.prod(layout.shape)
    return sum(matrix.rows * matrix.depth for matrix in layout.matrices)


def derive_manifest(inventory: Inventory) -> Manifest:
    """Reads no file."""
    tensors = {name: Tensor(Span(t.file, t.offset, t.size), t.dtype, t.shape) for name, t in inventory.tensors.items()}
    if inventory.format == "gguf":
        metadata = msgspec.json.decode(inventory.config)
        spec, layout = find_model(metadata, tensors)
        texts = TextFiles(metadata, inventory.texts[GGUF_TOKENIZER], spec.vocab)
        return Manifest(spec, layout, texts, inventory.fingerprint, inventory.stamps)
    spec = parse_spec(
        inventory.config, inventory.texts.get("generation_config.json"), inventory.texts.get(MODELOPT_FILE)
    )
    spec, layout = find_layout(spec, tensors)
    return Manifest(spec, with_mtp(spec, layout, tensors), inventory.texts, inventory.fingerprint, inventory.stamps)


def read_manifest(folder: Path, choice: str = "") -> Manifest:
    inventory = read_inventory(folder, choice)
    with errors_in(folder):
        return derive_manifest(inventory)
