"""What a step reads, multiplies and sends, as far as a checkpoint says."""

from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from gpud.checkpoint.architecture import Architecture
from gpud.checkpoint.manifest import Manifest, count_numbers
from gpud.formats.panels import Panels


class Workload(NamedTuple):
    """An example of a kind of step."""

    name: Literal["one stream", "8 streams", "a prompt"]
    tokens: int
    sequences: int
    context: int
    """What a token attends to, on average."""


ONE_STREAM = Workload("one stream", tokens=1, sequences=1, context=64)
STREAMS = Workload("8 streams", tokens=8, sequences=8, context=64)
PROMPT = Workload("a prompt", tokens=512, sequences=1, context=256)


class Work(Struct, frozen=True, kw_only=True):
    """A model's arithmetic. The defaults are those of bf16 experts with nothing around them."""

    top_k: int = 1
    hidden: int = 1024
    """Of what an expert takes and gives."""
    weights_per_byte: float = 0.5
    """Of an expert."""
    integer: bool = False
    """Whether a CPU multiplies its weights as integers."""
    layers: int = 0
    dense_bytes: int = 0
    """Of all else that each step reads, with the head."""
    dense_weights: int = 0
    """That each token is multiplied by. Only a sequence's last token meets `head_weights`."""
    head_weights: int = 0
    attention_operations: int = 0
    kv_token_bytes: int = 0
    """These two are for each token of the context."""
    state_bytes: int = 0


def work_of(manifest: Manifest) -> Work:
    spec, model, dense = manifest.spec, manifest.spec.architecture, manifest.layout.dense
    layouts = spec.main_layouts
    experts = Work(
        top_k=spec.top_k,
        hidden=spec.hidden,
        weights_per_byte=sum(map(count_numbers, layouts)) / sum(layout.size for layout in layouts),
        integer=isinstance(layouts[0].down.format, Panels),
    )
    if model is None:
        return experts
    head = dense.get("head", dense["embedding"])
    # Of an embedding, and of a table that stays on disk, a token reads one row.
    body = [weight for name, weight in dense.items() if name not in ("head", "embedding") and weight.size]
    state = model.state(spec.activation_dtype)
    return replace(
        experts,
        layers=len(model.layers),
        dense_bytes=head.size + sum(weight.size for weight in body),
        dense_weights=sum(count_numbers(weight.layout) for weight in body),
        head_weights=count_numbers(head.layout),
        attention_operations=attention_operations(model),
        kv_token_bytes=state.token_bytes,
        state_bytes=state.sequence_bytes,
    )


def attention_operations(model: Architecture) -> int:
    """Of one token with one of its context: about two products as wide as the model, in each layer that attends."""
    mixers = [layer.mixer for layer in model.layers if layer.mixer]
    return 4 * model.hidden * sum(bool(mixer.state(np.dtype(np.float16)).token_bytes) for mixer in mixers)
