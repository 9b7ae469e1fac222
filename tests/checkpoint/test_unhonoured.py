"""A config key that another engine acts on is honoured or refused by name. Any other is ignored."""

import inspect
import json
import re

import pytest

from gpud.checkpoint import generation_config
from gpud.checkpoint.generation_config import GenerationDefaults
from gpud.checkpoint.manifest import read_manifest
from gpud.checkpoint.refusal import Unsupported
from gpud.checkpoint.spec import parse_spec
from tests.support.checkpoints import altered
from tests.support.daemons import CHECKPOINTS

TILES = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
ROW = {"strategy": "channel", "type": "float", "num_bits": 8, "symmetric": True, "observer": "minmax"}


def rows(group=None, weights=None, **keys):
    groups = {"group_0": {"weights": ROW | (weights or {})} | (group or {})}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups, **keys}


def spec_of(checkpoint, generation=None, **keys):
    config = json.loads((CHECKPOINTS / checkpoint / "config.json").read_text())
    return parse_spec(json.dumps(config | keys), None if generation is None else json.dumps(generation))


@pytest.mark.parametrize(
    ("checkpoint", "key", "value"),
    [
        ("mixtral", "is_causal", False),
        ("mixtral", "attention_chunk_size", 8),
        ("mixtral", "layer_types", ["full_attention", "sliding_attention"]),
        ("qwen3_moe", "dual_chunk_attention_config", {"chunk_size": 131072, "local_size": 4096}),
        ("qwen3_moe", "shared_expert_intermediate_size", 64),
        ("granitemoe", "sliding_window", 4),
        ("glm4_moe", "sliding_window", 4),
        ("olmoe", "sliding_window", 4),
        ("olmoe", "final_logit_softcapping", 30.0),
        ("qwen2_moe", "routed_scaling_factor", 2.5),
        ("deepseek_v3", "llama_4_scaling", {"beta": 0.1}),
        ("deepseek_v3", "index_topk", 2048),
        ("mixtral", "repetition_penalty", 1.2),
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_a_key_that_the_decoder_cannot_honour_leaves_the_experts_backend(checkpoint, key, value, nested):
    spec = spec_of(checkpoint, **({"text_config": {key: value}} if nested else {key: value}))
    assert spec.architecture is None
    assert key in spec.refusal and "`experts` backend" in spec.refusal


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"per_layer_config": {"1": {"hidden_act": "gelu"}}}, "per_layer_config"),
        ({"model_type": "exaone_moe", "swiglu_limits": [0, 7.0]}, "swiglu_limits"),
        ({"compression_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"quantization_config": TILES | {"fmt": "e5m2"}}, "fmt"),
        ({"quantization_config": TILES | {"fmt": "float8_e4m3fnuz"}}, "fmt"),
        ({"quantization_config": TILES | {"expert_dtype": "int4"}}, "expert_dtype"),
        ({"quantization_config": TILES | {"store_dtype": "mxfp4"}}, "store_dtype"),
        ({"quantization_config": rows(sparsity_config={"format": "sparse-24-bitmask"})}, "sparsity_config"),
        ({"quantization_config": rows(group={"format": "pack-quantized"})}, "pack-quantized"),
        ({"quantization_config": rows(weights={"num_bits": 4})}, "num_bits"),
        ({"quantization_config": rows(weights={"symmetric": False})}, "symmetric"),
    ],
)
def test_a_key_that_changes_the_experts_refuses_the_checkpoint(keys, named):
    with pytest.raises(Unsupported, match=named):
        spec_of("qwen3_moe", **keys)


@pytest.mark.parametrize(
    ("plain", "more"),
    [
        (TILES, {"fmt": "float8_e4m3fn", "scale_fmt": "ue8m0", "made_by": "x"}),
        (rows(), {"sparsity_config": {}, "kv_cache_scheme": None}),
    ],
)
def test_quantisation_keys_that_change_nothing_are_ignored(plain, more):
    assert spec_of("mixtral", quantization_config=plain | more) == spec_of("mixtral", quantization_config=plain)


@pytest.mark.parametrize(
    "keys",
    [
        {"is_causal": True, "sliding_window": None, "per_layer_config": {}, "layer_types": ["full_attention"] * 2},
        {"router_aux_loss_coef": 0.5, "attention_dropout": 0.1, "made_by": {"is_causal": False}},
        {"final_logit_softcapping": 30.0, "llama_4_scaling": {"beta": 0.1}},
        {"max_length": 20, "top_k": 50, "do_sample": False, "num_beams": 1},
    ],
)
def test_keys_that_change_nothing_in_this_family_are_ignored(keys):
    assert spec_of("mixtral", **keys) == spec_of("mixtral")


@pytest.mark.parametrize(
    ("key", "value"), [("bad_words_ids", [[3]]), ("num_beams", 4), ("forced_bos_token_id", 0), ("temperature", "hot")]
)
def test_a_generation_default_that_cannot_be_honoured_is_named(tmp_path, key, value):
    manifest = read_manifest(altered(tmp_path / "model", files={"generation_config.json": {key: value}}))
    assert manifest.backends == ["experts"]
    assert "generation_config.json" in manifest.spec.refusal and key in manifest.spec.refusal


def test_harmless_generation_defaults_are_accepted_and_then_config_json_has_no_say():
    generation = {"do_sample": True, "top_k": 20, "max_length": 131072, "num_beams": 1, "use_cache": False, "x": 1}
    assert spec_of("mixtral", generation, num_beams=4) == spec_of("mixtral")


def test_max_length_counts_the_prompt_and_gives_way_to_max_new_tokens():
    assert [GenerationDefaults(max_length=20).max_tokens(prompt) for prompt in (5, 19, 20)] == [15, 1, None]
    assert GenerationDefaults(max_length=20, max_new_tokens=50).max_tokens(5) == 50


@pytest.mark.slow
def test_each_key_by_which_transformers_changes_logits_is_honoured_or_refused():
    from transformers import GenerationMixin

    source = inspect.getsource(GenerationMixin._get_logits_processor)
    acted_on = set(re.findall(r"generation_config\.([a-z]\w+)", source))
    harmless = {"remove_invalid_values", "renormalize_logits"}
    harmless |= {"use_cache", "num_return_sequences"}  # only passed on to guidance, and to a filter given in Python
    assert len(acted_on) > 20
    assert acted_on - harmless <= {*GenerationDefaults.__struct_fields__, *generation_config._UNHONOURED}
