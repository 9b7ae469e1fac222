"""The model families whose arithmetic gpud knows. Tensor names do not fix it, so support is by allow-list."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any

from gpud.checkpoint.architecture import Architecture
from gpud.checkpoint.configs import common, deepseek_v4, mamba_hybrids, qwen3_5, qwen4, sparse_latent
from gpud.checkpoint.configs.common import Trait
from gpud.checkpoint.configs.gemma4 import read_gemma4
from gpud.checkpoint.shards import Tensor
from gpud.checkpoint.unhonoured import DECODER, EXPERTS, GENERIC, LATENT, Unhonoured, first_unhonoured
from gpud.errors import BadCheckpoint
from gpud.formats.mlp import Activation

Reader = Callable[[Mapping[str, Any], Mapping[str, Any], Collection[Trait]], Architecture]
"""(config.json, what `Family.read` makes of it, the family's traits). It raises BadCheckpoint for what it cannot do."""

# Keys that only some families read. Any other family gets this neutral value, whatever its config.json says,
# because that is what transformers computes. Where another engine would act on the key, it is in `unhonoured`.
NEUTRAL: Mapping[str, Any] = {
    "attention_bias": False,
    "attention_multiplier": None,
    "clip_qkv": None,
    "decoder_sparse_step": 1,
    "embedding_multiplier": 1.0,
    "first_k_dense_replace": 0,
    "kv_lora_rank": None,
    "layer_types": None,
    "logits_scaling": 1.0,
    "max_window_layers": None,
    "mlp_layer_types": None,
    "mlp_only_layers": None,
    "moe_intermediate_size": None,
    "moe_latent_size": None,
    "moe_layer_freq": 1,
    "n_group": 1,
    "n_shared_experts": 0,
    "norm_topk_prob": True,
    "qkv_bias": False,
    "residual_multiplier": 1.0,
    "rotary_dim": None,
    "routed_scaling_factor": 1.0,
    "scoring_func": "sigmoid",
    "shared_expert_intermediate_size": 0,
    "sliding_window": None,
    "swiglu_limit": None,
    "swiglu_offset": 1.0,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "use_qk_norm": False,
    "use_sliding_window": True,
}


@dataclass(frozen=True)
class Family:
    title: str
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The keys of NEUTRAL that the family reads, and common keys where its default differs."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Keys that the family does not read, and whose value for it is not the neutral one."""
    spelling: Mapping[str, str] = field(default_factory=dict)
    """A key -> the family's own name for it."""
    traits: tuple[Trait, ...] = ()
    builtin: bool = True
    """Whether gpud's decoder can run the layers around the experts."""
    unhonoured: Unhonoured = field(default_factory=dict)
    """Keys that other engines act on in this family alone. They concern the experts unless it is `builtin`."""
    reader: Reader = common.read_architecture
    activation: Activation = "silu"
    derive: Callable[[Mapping[str, Any]], dict[str, Any]] = dict
    """Adds the common keys that follow from its own."""
    rename: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict
    """Gives its tensors transformers' names, if they are published under others."""
    has_mtp: bool = False
    """Whether its checkpoints may have a multi-token head of the kind that `checkpoint/mtp.py` reads."""

    def architecture(self, raw: Mapping[str, Any]) -> Architecture:
        if problem := first_unhonoured("config.json", raw, self.unhonoured_by_decoder()):
            raise BadCheckpoint(problem)
        return self.reader(raw, self.read(raw), self.traits)

    def unhonoured_by_experts(self) -> Unhonoured:
        unhonoured = EXPERTS if self.builtin else {**EXPERTS, **self.unhonoured}
        return {key: harmless for key, harmless in unhonoured.items() if key not in self.defaults}

    def unhonoured_by_decoder(self) -> Unhonoured:
        return {key: harmless for key, harmless in {**DECODER, **self.unhonoured}.items() if key not in self.defaults}

    def read(self, raw: Mapping[str, Any]) -> dict[str, Any]:
        """The family's config.json, under the common keys and with every default filled in."""
        own = {key: value for key, value in raw.items() if key in self.defaults or key not in NEUTRAL}
        spelt = {key: raw[name] for key, name in self.spelling.items() if name in raw}
        return self.derive({**NEUTRAL, **self.defaults, **own, **spelt, **self.fixed})


def _experts_only(title: str, width: str = "moe_intermediate_size", **spelling: str) -> Family:
    return Family(title, spelling={"moe_intermediate_size": width, **spelling}, builtin=False)


_QWEN = {
    "decoder_sparse_step": 1,
    "max_position_embeddings": 32768,
    "mlp_only_layers": None,
    "moe_intermediate_size": None,
    "norm_topk_prob": False,
    "sliding_window": 4096,
    "use_sliding_window": False,
}
_DENSE_QWEN = {
    "layer_types": None,
    "max_position_embeddings": 32768,
    "max_window_layers": 28,
    "sliding_window": 4096,
    "use_sliding_window": False,
}
_DENSE = {"num_experts": 0, "num_experts_per_tok": 0}
_GROUPED = {
    "first_k_dense_replace": 1,
    "moe_intermediate_size": None,
    "n_group": 1,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "scoring_func": "sigmoid",
    "topk_group": 1,
    "topk_method": "noaux_tc",
}
_DEEPSEEK = _GROUPED | {
    "attention_bias": False,
    "first_k_dense_replace": 3,
    "kv_lora_rank": 512,
    "moe_layer_freq": 1,
    "n_group": 8,
    "routed_scaling_factor": 2.5,
    "topk_group": 4,
}
_GATED_ATTENTION = {
    "attention_bias": False,
    "head_dim": 256,
    "layer_types": None,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
}
_QWEN3_5 = Family(
    "Qwen3.5 and 3.6",
    _GATED_ATTENTION | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    fixed={"use_qk_norm": True},
    traits=("partly rotary",),
    unhonoured={
        "attn_output_gate": (True,),
        "decoder_sparse_step": (1,),
        "mlp_only_layers": ([],),
        "norm_topk_prob": (True,),
        "output_gate_type": ("silu", "swish"),
    },
    reader=qwen3_5.read_qwen3_5,
    has_mtp=True,
)
_QWEN3_5_DENSE = replace(_QWEN3_5, defaults=_GATED_ATTENTION, fixed=_DENSE | {"use_qk_norm": True})
_GRANITE = {
    "attention_bias": False,
    "attention_multiplier": 1.0,
    "embedding_multiplier": 1.0,
    "logits_scaling": 1.0,
    "max_position_embeddings": 2048,
    "residual_multiplier": 1.0,
}
_QWEN4_DENSE = Family(
    "Qwen4",
    _GATED_ATTENTION
    | {"partial_rotary_factor": 1.0, "indexer_budget": 2048, "indexer_compress_ratio": 4}
    | {"indexer_head_dim": 256, "indexer_kv_heads": 1, "indexer_n_heads": 16},
    fixed=_DENSE | {"use_qk_norm": True, "ple_layer_ids": None},
    traits=("partly rotary",),
    unhonoured={"attn_output_gate": (True,), "decoder_sparse_step": (1,), "mlp_only_layers": ([],)},
    reader=qwen4.read_architecture,
    has_mtp=True,
)
_QWEN4 = replace(
    _QWEN4_DENSE,
    defaults={**_QWEN4_DENSE.defaults, "indexer_n_heads": 4, "norm_topk_prob": True}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    fixed={"use_qk_norm": True},
)
_FLASH_NEXT = replace(_QWEN4, title="Qwen3.8-Flash-Next")
_SPARSE_LATENT = _DEEPSEEK | {"mlp_layer_types": None}
_ONLY_LATENT = {"index_kpool": (1,), "llama_4_scaling": (), "mlp_bias": (False,), "rope_interleave": (True,)}
_GPT_OSS_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def _gemma4(title: str, fixed: Mapping[str, Any] = MappingProxyType({})) -> Family:
    defaults: dict[str, Any] = {
        "attention_bias": False,
        "layer_types": None,
        "moe_intermediate_size": None,
        "num_experts": 0,
    }
    defaults |= {"hidden_act": "gelu_pytorch_tanh", "hidden_size_per_layer_input": 256, "per_layer_config": None}
    return Family(
        title,
        defaults | {"max_position_embeddings": 131072, "sliding_window": 512},
        fixed=fixed,
        spelling={"hidden_act": "hidden_activation", "num_experts_per_tok": "top_k_experts"},
        unhonoured={
            "attn_logit_softcapping": (0,),
            "num_kv_shared_layers": (0,),
            "use_bidirectional_attention": ("vision",),
        },
        reader=read_gemma4,
        activation="gelu",
    )


FAMILIES: Mapping[str, Family] = {
    "deepseek_v3": Family("DeepSeek-V3", _DEEPSEEK, traits=("sigmoid router",), unhonoured=LATENT, has_mtp=True),
    "deepseek_v32": Family(
        "DeepSeek-V3.2",
        _SPARSE_LATENT | {"index_n_heads": 64, "max_position_embeddings": 163840, "q_lora_rank": 1536},
        fixed={"indexer_rope_interleave": False},
        traits=("sigmoid router",),
        unhonoured=_ONLY_LATENT
        | {"index_topk_freq": (1,), "index_topk_pattern": (), "indexer_rope_interleave": (False,), "indexer_types": ()},
        reader=sparse_latent.read_architecture,
        has_mtp=True,
    ),
    "gemma4": _gemma4("Gemma 4"),
    "gemma4_text": _gemma4("Gemma 4, text only"),
    "gemma4_unified": _gemma4("Gemma 4 12B", fixed=_DENSE | {"hidden_size_per_layer_input": 0}),
    "deepseek_v4": Family(
        "DeepSeek-V4",
        {
            "layer_types": None,
            "max_position_embeddings": 1048576,
            "mlp_layer_types": None,
            "moe_intermediate_size": 2048,
        }
        | {"routed_scaling_factor": 1.5, "scoring_func": "sqrtsoftplus", "sliding_window": 128, "swiglu_limit": 10.0},
        fixed={"swiglu_alpha": 1.0, "swiglu_offset": 0.0},
        unhonoured={"attention_bias": (False,), "mlp_bias": (False,), "norm_topk_prob": (True,)}
        | {"n_group": (1,), "n_shared_experts": (1,), "num_key_value_heads": (1,), "topk_method": ("noaux_tc",)},
        reader=deepseek_v4.read_architecture,
        rename=deepseek_v4.as_in_transformers,
        has_mtp=True,
    ),
    "glm4_moe": Family(
        "GLM-4.5",
        _GROUPED
        | {"max_position_embeddings": 131072, "partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5, "use_qk_norm": False},
        traits=("partly rotary", "sigmoid router"),
        spelling={"qkv_bias": "attention_bias"},
        has_mtp=True,
    ),
    "glm4_moe_lite": Family(
        "GLM-4.7-Flash",
        _GROUPED
        | {"attention_bias": False, "kv_lora_rank": 512, "mlp_layer_types": None, "routed_scaling_factor": 1.8}
        | {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256}
        | {"max_position_embeddings": 202752, "rms_norm_eps": 1e-5},
        traits=("sigmoid router",),
        unhonoured=LATENT,
        has_mtp=True,
    ),
    "glm_moe_dsa": Family(
        "GLM-5",
        _SPARSE_LATENT
        | {"index_n_heads": 32, "n_group": 1, "topk_group": 1, "max_position_embeddings": 202752, "rms_norm_eps": 1e-5}
        | {"q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256},
        fixed={"indexer_rope_interleave": True},
        traits=("sigmoid router",),
        unhonoured=_ONLY_LATENT | {"indexer_rope_interleave": (True,)},
        reader=sparse_latent.read_architecture,
        has_mtp=True,
    ),
    "gpt_oss": Family(
        "gpt-oss",
        {
            "attention_bias": True,
            "head_dim": 64,
            "layer_types": None,
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "rope_parameters": _GPT_OSS_ROPE,
            "rope_theta": 150000.0,
            "sliding_window": 128,
            "swiglu_limit": 7.0,
        },
        fixed={"hidden_act": "silu", "max_window_layers": 2**31},
        traits=("router bias", "sinks"),
    ),
    "granitemoe": Family("Granite MoE", _GRANITE),
    "granitemoehybrid": Family("Granite 4.0 H", _GRANITE | {"layer_types": None}, reader=mamba_hybrids.read_granite),
    "kimi_k2": Family("Kimi-K2", _DEEPSEEK, traits=("sigmoid router",), unhonoured=LATENT),
    "kimi_k25": Family("Kimi K2.5", _DEEPSEEK, traits=("sigmoid router",), unhonoured=LATENT),
    "llama": Family(
        "Llama",
        {"attention_bias": False, "max_position_embeddings": 2048},
        fixed=_DENSE,
        unhonoured={"bias": (False,), "logit_scale": (1,), "mlp_bias": (False,), "qkv_bias": (False,)},
    ),
    "minimax_m2": Family(
        "MiniMax-M2",
        {"head_dim": 128, "max_position_embeddings": 196608, "rope_theta": 5e6, "rotary_dim": None}
        | {"scoring_func": "sigmoid"},
        fixed={"use_qk_norm": True},
        traits=("partly rotary", "sigmoid router", "whole norm"),
        unhonoured={"attention_bias": (False,), "use_qk_norm": (True,), "use_routing_bias": (True,)},
    ),
    "mixtral": Family(
        "Mixtral",
        {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None},
    ),
    "nemotron_h": Family(
        "Nemotron-H and Nemotron 3",
        mamba_hybrids.NEMOTRON_DEFAULTS,
        spelling={"hidden_act": "mlp_hidden_act", "rms_norm_eps": "layer_norm_epsilon"},
        traits=("sigmoid router",),
        unhonoured={"attention_bias": (False,), "mlp_bias": (False,), "n_shared_experts": (1,)},
        reader=mamba_hybrids.read_nemotron,
        activation="relu2",
        derive=mamba_hybrids.nemotron_keys,
    ),
    "olmoe": Family(
        "OLMoE",
        {"attention_bias": False, "clip_qkv": None, "norm_topk_prob": False, "rms_norm_eps": 1e-5},
        fixed={"use_qk_norm": True},
        traits=("whole norm",),
        unhonoured=GENERIC,
    ),
    "qwen2": Family("Qwen2", _DENSE_QWEN, fixed=_DENSE | {"qkv_bias": True}, traits=("late windows",)),
    "qwen2_moe": Family(
        "Qwen2-MoE",
        _QWEN
        | {"layer_types": None, "max_window_layers": 28, "qkv_bias": True, "shared_expert_intermediate_size": 5632},
        unhonoured=GENERIC,
    ),
    "qwen3": Family(
        "Qwen3",
        _DENSE_QWEN | {"attention_bias": False, "head_dim": 128},
        fixed=_DENSE | {"use_qk_norm": True},
        traits=("late windows",),
    ),
    "qwen3_5": replace(_QWEN3_5_DENSE, title="Qwen3.5 and 3.6, dense"),
    "qwen3_5_text": replace(_QWEN3_5_DENSE, title="Qwen3.5 and 3.6, dense, text only"),
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_5_moe_text": replace(_QWEN3_5, title="Qwen3.5 and 3.6, text only"),
    "qwen3_moe": Family(
        "Qwen3-MoE",
        _QWEN | {"attention_bias": False},
        fixed={"use_qk_norm": True},
        unhonoured={"shared_expert_intermediate_size": (0,)},
    ),
    "qwen3_next": replace(
        _QWEN3_5,
        title="Qwen3-Next",
        defaults={**_QWEN3_5.defaults, "decoder_sparse_step": 1, "mlp_only_layers": None, "norm_topk_prob": True},
        reader=qwen3_5.read_qwen3_next,
    ),
    "qwen4": _QWEN4_DENSE,
    "qwen4_exp": _FLASH_NEXT,
    "qwen4_exp_text": _FLASH_NEXT,
    "qwen4_moe": _QWEN4,
    "qwen4_moe_text": _QWEN4,
    "qwen4_text": _QWEN4_DENSE,
    "afmoe": _experts_only("Trinity"),
    "deepseek_v2": _experts_only("DeepSeek-V2"),
    "dots1": _experts_only("dots.llm1"),
    "ernie4_5_moe": _experts_only("ERNIE 4.5", num_experts="moe_num_experts", num_experts_per_tok="moe_k"),
    "exaone_moe": replace(_experts_only("K-EXAONE"), unhonoured={"swiglu_limits": ([],)}),
    "flex_olmo": _experts_only("FlexOlmo", "intermediate_size"),
    "glm4v_moe": _experts_only("GLM-4.5V"),
    "granitemoeshared": _experts_only("Granite MoE, shared experts", "intermediate_size"),
    "hunyuan_v1_moe": _experts_only("Hunyuan-A13B", "intermediate_size", num_experts_per_tok="moe_topk"),
    "minimax": _experts_only("MiniMax-M1", "intermediate_size"),
    "phimoe": _experts_only("Phi-3.5-MoE", "intermediate_size"),
    "qwen3_vl_moe": _experts_only("Qwen3-VL"),
    "solar_open": _experts_only("Solar Open"),
}
