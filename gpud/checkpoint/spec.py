"""config.json -> the model's sizes and arithmetic, with the differences between families resolved."""

from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct

from gpud.checkpoint.architecture import Architecture
from gpud.checkpoint.configs.common import Count, CountOrZero, Positions, Size
from gpud.checkpoint.families import FAMILIES
from gpud.checkpoint.generation_config import check_generation
from gpud.checkpoint.quantisation import Quantisation, parse_quantisation
from gpud.checkpoint.refusal import Unsupported, for_experts_backend
from gpud.checkpoint.text_files import parse_object
from gpud.checkpoint.unhonoured import first_unhonoured
from gpud.errors import BadCheckpoint
from gpud.formats.mlp import Activation, Clamp, MlpLayout

EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_ACTIVATION_NAMES = {"silu": ("silu", "swish"), "gelu": ("gelu_pytorch_tanh",), "relu2": ("relu2",)}


class _Config(Struct, kw_only=True):
    """The keys of config.json that describe the experts."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size | None = None
    moe_intermediate_size: Size | None
    moe_latent_size: Size | None
    num_hidden_layers: Count
    num_experts: CountOrZero
    num_experts_per_tok: CountOrZero | Annotated[list[Count], Meta(min_length=1)] | None = None
    hidden_act: str = "silu"
    swiglu_limit: Annotated[float, Meta(gt=0)] | None
    swiglu_alpha: float = 1.702
    swiglu_offset: float
    max_position_embeddings: Positions = 4096
    eos_token_id: int | list[int] | None = None


class ModelSpec(Struct, frozen=True, kw_only=True):
    """A model's sizes and arithmetic."""

    family: str
    vocab: int
    hidden: int
    """Of what an expert takes and gives. Latent experts work on less than the residual stream."""
    layers: int
    moe_layers: tuple[int, ...]
    experts: int
    """In each MoE layer. 0 for a dense model, which has none of those."""
    top_k: int
    expert_width: int
    clamp: Clamp | None
    activation: Activation = "silu"
    quantisation: Quantisation = Quantisation()
    expert_layouts: tuple[MlpLayout, ...] = ()
    """For each MoE layer. Their formats and sizes may differ."""
    dense_layout: MlpLayout | None = None
    """Of a dense model's first MLP."""
    max_context: int
    eos_tokens: tuple[int, ...]
    architecture: Architecture | None
    """None if gpud can run only the experts."""
    refusal: str = ""
    """Why that is, and what to do."""

    @property
    def activation_dtype(self) -> np.dtype:
        """Where a device rounds activations, and for the KV cache."""
        return self.main_layouts[0].down.format.input_dtype

    @property
    def main_layouts(self) -> tuple[MlpLayout, ...]:
        """Of the networks that have most of the weights, and so speak for the model's format."""
        return (self.dense_layout,) if self.dense_layout else self.expert_layouts

    @property
    def expert_count(self) -> int:
        """Over all layers. Experts are numbered from 0 to this, layer by layer."""
        return len(self.moe_layers) * self.experts

    @property
    def largest_expert(self) -> int:
        """In bytes. 0 for a dense model."""
        return max((layout.size for layout in self.expert_layouts), default=0)

    def expert_bytes(self, number: int) -> int:
        """In memory."""
        return self.expert_layouts[number // self.experts].size

    def locate(self, number: int) -> tuple[int, int]:
        """The checkpoint's (layer, index) of an expert."""
        moe_index, index = divmod(number, self.experts)
        return self.moe_layers[moe_index], index

    def check_decoder(self) -> Architecture:
        if self.architecture is None:
            raise BadCheckpoint(self.refusal)
        return self.architecture

    def check_backend(self, backend: str) -> None:
        """One of gpud's own."""
        if backend == "builtin":
            self.check_decoder()
        elif not self.experts:
            raise BadCheckpoint("this is a dense model, with no experts; deploy it with the `builtin` backend")


def parse_spec(text: str | bytes, generation_config: str | None = None, modelopt_file: str | None = None) -> ModelSpec:
    """`find_layout` completes it: only tensors show how experts are stored and, for some families, in which layers."""
    try:
        return _resolve(parse_object("config.json", text), generation_config, modelopt_file)
    except (msgspec.ValidationError, RecursionError) as error:
        raise BadCheckpoint(f"config.json: {error}") from None


def _resolve(raw: dict[str, Any], generation_config: str | None, modelopt_file: str | None) -> ModelSpec:
    name = str(raw.get("model_type"))
    if isinstance(raw.get("text_config"), dict):
        tied = {"tie_word_embeddings": True} if raw.get("tie_word_embeddings") is True else {}  # the head is outside
        raw = raw | raw["text_config"] | tied
    quantisation = parse_quantisation(raw.get("quantization_config") or raw.get("compression_config"), modelopt_file)
    if name not in FAMILIES:
        raise Unsupported(f"config.json: model_type {name!r} is not supported")
    family = FAMILIES[name]
    counts = (raw[key] for key in EXPERT_COUNT_KEYS if raw.get(key) is not None)
    raw = raw | {"num_experts": next(counts, family.defaults.get("num_experts"))}
    if problem := first_unhonoured("config.json", raw, family.unhonoured_by_experts()):
        raise Unsupported(problem)
    config = msgspec.convert(family.read(raw), _Config)

    picks, eos = config.num_experts_per_tok, config.eos_token_id
    top_k = max(picks) if isinstance(picks, list) else picks or 0
    if config.hidden_act not in (names := _ACTIVATION_NAMES[family.activation]):
        raise Unsupported(f"config.json: hidden_act {config.hidden_act!r} is not supported, only {names[0]}")
    if config.num_experts and not top_k:
        raise BadCheckpoint("config.json: num_experts_per_tok is missing or 0")
    if 0 < config.num_experts < top_k:
        raise BadCheckpoint("config.json: num_experts_per_tok exceeds the number of experts")
    if not (width := config.moe_intermediate_size or config.intermediate_size):
        raise BadCheckpoint("config.json: there is neither moe_intermediate_size nor intermediate_size")

    architecture, refusal = None, f"gpud's decoder cannot run the attention of model_type {name!r}"
    if family.builtin:
        try:
            check_generation(generation_config, raw)
            architecture = family.architecture(raw)
        except BadCheckpoint as error:
            refusal = str(error)
    if not architecture and not config.num_experts:
        raise Unsupported(refusal)
    moe_layers = architecture.moe_layers if architecture else tuple(range(config.num_hidden_layers))
    clamp = Clamp(config.swiglu_limit, config.swiglu_alpha, config.swiglu_offset) if config.swiglu_limit else None
    return ModelSpec(
        family=name,
        vocab=config.vocab_size,
        hidden=config.moe_latent_size or config.hidden_size,
        layers=config.num_hidden_layers,
        moe_layers=moe_layers,
        experts=config.num_experts if moe_layers else 0,
        top_k=top_k if moe_layers else 0,
        expert_width=width,
        clamp=clamp,
        activation=family.activation,
        quantisation=quantisation,
        max_context=architecture.rope.max_context if architecture else config.max_position_embeddings,
        eos_tokens=(eos,) if isinstance(eos, int) else tuple(eos or ()),
        architecture=architecture,
        refusal="" if architecture else for_experts_backend(refusal),
    )
