"""A checkpoint as this release of gpud understands it. It is derived in each process, and never stored or sent."""

import math
from pathlib import Path

from msgspec import Struct

from gpud.checkpoint.architecture import Architecture
from gpud.checkpoint.finder import find_layout
from gpud.checkpoint.inventory import Inventory, Stamps, errors_in, read_inventory
from gpud.checkpoint.layout import Layout, Weight
from gpud.checkpoint.shards import Span, Tensor
from gpud.checkpoint.spec import ModelSpec, parse_spec
from gpud.errors import NotFound


class Manifest(Struct, frozen=True):
    spec: ModelSpec
    layout: Layout
    texts: dict[str, str]
    """The tokenizer, the chat template and the generation defaults."""
    fingerprint: str
    stamps: Stamps

    @property
    def dtype(self) -> str:
        """Of the experts' weights: BF16, F16, F32, FP8 or MXFP4."""
        return self.spec.expert.dtype

    @property
    def expert_bytes(self) -> int:
        return self.layout.experts[0].size

    @property
    def dense_bytes(self) -> int:
        """In memory, where vectors and scales are float32, and latent attention's `kv_up` is never quantised."""
        total = 0
        for name, weight in self.layout.dense.items():
            count = math.prod(weight.shape)
            widened = 4 * count if is_float32(name, weight) else 2 * count if name.endswith("kv_up") else 0
            total += max(weight.size, widened)
        return total

    @property
    def backends(self) -> list[str]:
        """Those of gpud's own that can serve it."""
        return ["builtin", "experts"] if self.spec.architecture else ["experts"]

    def check_decoder(self) -> Architecture:
        """Raises BadCheckpoint unless the `builtin` backend can serve it."""
        return self.spec.check_decoder()

    def weight(self, name: str) -> Weight:
        """A dense weight by its name, or `expert.NUMBER`."""
        kind, _, number = name.partition(".")
        try:
            return self.layout.experts[int(number)] if kind == "expert" else self.layout.dense[name]
        except (ValueError, LookupError):
            raise NotFound(f"the checkpoint has no weight named {name!r}") from None


def is_float32(name: str, weight: Weight) -> bool:
    """Whether a dense weight becomes float32 in memory."""
    return name.endswith("_scales") or (len(weight.shape) == 1 and weight.dtype != "U8")


def derive_manifest(inventory: Inventory) -> Manifest:
    """Reads no file."""
    tensors = {name: Tensor(Span(t.file, t.offset, t.size), t.dtype, t.shape) for name, t in inventory.tensors.items()}
    spec, layout = find_layout(parse_spec(inventory.config, inventory.texts.get("generation_config.json")), tensors)
    return Manifest(spec, layout, inventory.texts, inventory.fingerprint, inventory.stamps)


def read_manifest(folder: Path) -> Manifest:
    inventory = read_inventory(folder)
    with errors_in(folder):
        return derive_manifest(inventory)
