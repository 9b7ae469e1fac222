"""config.json -> the model's sizes and arithmetic, with the differences between families resolved."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from gpud.checkpoint import rope
from gpud.checkpoint.families import FAMILIES, NEUTRAL, QkNorm
from gpud.errors import BadCheckpoint

Size = Annotated[int, Meta(gt=0, le=2**24)]
Count = Annotated[int, Meta(gt=0, le=4096)]
EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")


class _Config(Struct, kw_only=True):
    """The keys of config.json that gpud reads."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    num_experts: Count
    num_experts_per_tok: Count
    hidden_act: str = "silu"
    max_position_embeddings: Annotated[int, Meta(gt=1, lt=2**31)] = 4096
    rms_norm_eps: Annotated[float, Meta(ge=0)] = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: int | None = None
    eos_token_id: int | list[int] | None = None
    attention_bias: bool
    attention_multiplier: float | None
    clip_qkv: Annotated[float, Meta(gt=0)] | None
    decoder_sparse_step: Count
    embedding_multiplier: float
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None
    logits_scaling: Annotated[float, Meta(gt=0)]
    max_window_layers: int | None
    mlp_only_layers: list[int] | None
    moe_intermediate_size: Size | None
    norm_topk_prob: bool
    qkv_bias: bool
    residual_multiplier: float
    shared_expert_intermediate_size: Annotated[int, Meta(ge=0, le=2**24)]
    sliding_window: Annotated[int, Meta(ge=0, lt=2**31)] | None
    use_sliding_window: bool


class ModelSpec(Struct, frozen=True, kw_only=True):
    family: str
    vocab: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int, ...]
    """For each layer, how many tokens attention sees; 0 for all."""
    moe_layers: tuple[int, ...]
    experts: int
    """In each MoE layer."""
    top_k: int
    normalise_top_k: bool
    expert_width: int
    dense_width: int
    shared_width: int
    qkv_bias: bool
    output_bias: bool
    qk_norm: QkNorm
    clip_qkv: float | None
    attention_scale: float
    embedding_scale: float
    residual_scale: float
    logit_scale: float
    norm_eps: float
    tied_embeddings: bool
    rope: rope.Rope
    eos_tokens: tuple[int, ...]

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def expert_count(self) -> int:
        """Over all layers. Experts are numbered from 0 to this, layer by layer."""
        return len(self.moe_layers) * self.experts

    def locate(self, number: int) -> tuple[int, int]:
        """The checkpoint's (layer, index) of an expert."""
        row, index = divmod(number, self.experts)
        return self.moe_layers[row], index


def parse_spec(text: bytes) -> ModelSpec:
    try:
        return _resolve(msgspec.json.decode(text.decode("utf-8-sig"), type=dict[str, Any]))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadCheckpoint(f"config.json: {error}") from None


def _resolve(raw: dict[str, Any]) -> ModelSpec:
    name = _supported_family(raw)
    family = FAMILIES[name]
    own = {key: value for key, value in raw.items() if key in family.defaults or key not in NEUTRAL}
    own["num_experts"] = next((raw[key] for key in EXPERT_COUNT_KEYS if key in raw), None)
    config = msgspec.convert({**NEUTRAL, **family.defaults, **own}, _Config)

    heads = config.num_attention_heads
    kv_heads = config.num_key_value_heads or heads
    head_dim = config.head_dim or config.hidden_size // heads
    dense = set(config.mlp_only_layers or ())
    layers = range(config.num_hidden_layers)
    moe_layers = tuple(n for n in layers if n not in dense and (n + 1) % config.decoder_sparse_step == 0)
    for wrong, problem in (
        (config.hidden_act not in ("silu", "swish"), f"hidden_act {config.hidden_act!r} is not supported, only silu"),
        (heads % kv_heads, "num_key_value_heads does not divide num_attention_heads"),
        (head_dim % 2 or not 0 < head_dim <= 256, f"head_dim {head_dim} is not an even number up to 256"),
        (config.num_experts_per_tok > config.num_experts, "num_experts_per_tok exceeds the number of experts"),
        (not moe_layers, "every layer is dense; gpud serves Mixture-of-Experts models"),
    ):
        if wrong:
            raise BadCheckpoint(f"config.json: {problem}")

    eos = config.eos_token_id
    return ModelSpec(
        family=name,
        vocab=config.vocab_size,
        hidden=config.hidden_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=_windows(config),
        moe_layers=moe_layers,
        experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        normalise_top_k=config.norm_topk_prob,
        expert_width=config.moe_intermediate_size or config.intermediate_size,
        dense_width=config.intermediate_size,
        shared_width=config.shared_expert_intermediate_size,
        qkv_bias=config.qkv_bias or config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm=family.qk_norm,
        clip_qkv=config.clip_qkv,
        attention_scale=head_dim**-0.5 if config.attention_multiplier is None else config.attention_multiplier,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
        norm_eps=config.rms_norm_eps,
        tied_embeddings=config.tie_word_embeddings,
        rope=rope.build_rope(_rope_config(config), head_dim, config.max_position_embeddings),
        eos_tokens=(eos,) if isinstance(eos, int) else tuple(eos or ()),
    )


def _supported_family(raw: dict[str, Any]) -> str:
    name = str(raw.get("model_type"))
    if quantisation := raw.get("quantization_config"):
        method = quantisation.get("quant_method") if isinstance(quantisation, dict) else quantisation
        raise BadCheckpoint(
            f"config.json: quantisation {method!r} is not supported; use the model's bf16, fp16 or fp32 checkpoint"
        )
    if name not in FAMILIES:
        sparse = "text_config" in raw or any(raw.get(key) for key in EXPERT_COUNT_KEYS)
        verdict = "is not supported" if sparse else "is a dense model, with no experts"
        raise BadCheckpoint(f"config.json: model_type {name!r} {verdict}; gpud serves {', '.join(FAMILIES)}")
    return name


def _windows(config: _Config) -> tuple[int, ...]:
    layers = config.num_hidden_layers
    window = (config.sliding_window or 0) if config.use_sliding_window else 0
    if config.layer_types is not None:
        if len(config.layer_types) != layers:
            raise BadCheckpoint(f"config.json: layer_types has {len(config.layer_types)} entries for {layers} layers")
        if not window and "sliding_attention" in config.layer_types:
            raise BadCheckpoint("config.json: layer_types has sliding_attention, but no sliding_window is in use")
        return tuple(window * (kind == "sliding_attention") for kind in config.layer_types)
    if config.max_window_layers is not None:
        return tuple(window * (n % 2 == 0 and n < config.max_window_layers) for n in range(layers))
    return (window,) * layers


def _rope_config(config: _Config) -> rope.RopeConfig:
    keys = {
        "rope_theta": config.rope_theta,
        "partial_rotary_factor": config.partial_rotary_factor or 1.0,
        **{key: value for key, value in (config.rope_parameters or {}).items() if key == "rope_theta"},
        # Model cards say to add `rope_scaling`, so it wins over the `rope_parameters` that are there already.
        **(config.rope_scaling or config.rope_parameters or {}),
    }
    if config.original_max_position_embeddings:
        keys["original_max_position_embeddings"] = config.original_max_position_embeddings
    kind = keys.get("rope_type") or keys.get("type") or "default"
    if kind not in rope.KINDS:
        raise BadCheckpoint(f"config.json: rope_type {kind!r} is not supported, only {', '.join(rope.KINDS)}")
    try:
        return msgspec.convert(keys, rope.RopeConfig)
    except msgspec.ValidationError as error:
        raise BadCheckpoint(f"config.json: RoPE parameters: {error}") from None
