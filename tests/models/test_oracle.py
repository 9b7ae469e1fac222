"""Small random models give the answers that transformers computes from the same files, in float32."""

import json
import shutil
from typing import NamedTuple

import numpy as np
import pytest

from gpud.checkpoint.manifest import read_manifest
from gpud.checkpoint.shards import SINGLE
from gpud.checkpoint.source import Repository, download_config, download_rest
from gpud.engine.text.tokenizer import Tokenizer
from tests.support.daemons import CHECKPOINTS, GRANITE, LOGPROB_TOLERANCE, Daemons
from tests.support.oracle import NEW_TOKENS, Oracle, Rig, load, logprobs_of, save_random
from tests.support.quantised import to_fp8, to_mxfp4, write_tensors

pytestmark = pytest.mark.slow

BASE = {"vocab_size": 263, "hidden_size": 72, "intermediate_size": 52, "num_hidden_layers": 2, "pad_token_id": None}
BASE |= {"num_attention_heads": 6, "num_key_value_heads": 2, "num_experts_per_tok": 3, "max_position_embeddings": 1024}
QWEN = {"num_experts": 7, "moe_intermediate_size": 37}
GROUPED = {
    "n_routed_experts": 12,
    "moe_intermediate_size": 37,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
LATENT = {"kv_lora_rank": 27, "q_lora_rank": 35, "qk_nope_head_dim": 13, "qk_rope_head_dim": 10, "v_head_dim": 17}
SIZES = {
    "deepseek_v3": GROUPED | LATENT | {"num_key_value_heads": 6},
    "glm4_moe": GROUPED | {"head_dim": 24},
    "glm4_moe_lite": GROUPED | LATENT | {"num_key_value_heads": 6},
    "gpt_oss": {"num_local_experts": 6, "head_dim": 20},
    "granitemoe": {"num_local_experts": 5},
    "llama": {},
    "minimax_m2": {"num_local_experts": 7, "head_dim": 24, "bos_token_id": 1, "eos_token_id": 2},
    "mixtral": {"num_local_experts": 6},
    "olmoe": {"num_experts": 9},
    "qwen2": {},
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": 45},
    "qwen3": {"head_dim": 20},
    "qwen3_moe": QWEN | {"head_dim": 20},
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 9}


class Case(NamedTuple):
    family: str
    dtype: str
    arithmetic: dict
    """Each of these keys is shown to change the answer."""
    rest: dict = {}
    saving: dict = {}
    prompt: int = 43
    coding: str = ""
    """How the matrices are quantised."""


CASES = {
    "granite-multipliers": Case(
        "granitemoe",
        "bfloat16",
        {"embedding_multiplier": 3, "attention_multiplier": 0.2, "residual_multiplier": 0.4, "logits_scaling": 2.5},
        {"tie_word_embeddings": True},
    ),
    "granite-biases-linear": Case(
        "granitemoe",
        "float32",
        {"rope_scaling": {"type": "linear", "factor": 3.0}, "rms_norm_eps": 0.5},
        {"attention_bias": True, "num_key_value_heads": 6},
        {"save_original_format": False},
    ),
    "mixtral-window-long": Case(
        "mixtral", "float16", {"sliding_window": 77, "rope_theta": 300.0}, {}, {"max_shard_size": "60kB"}, prompt=601
    ),
    "mixtral-llama3": Case(
        "mixtral",
        "float32",
        {"rope_parameters": LLAMA3 | {"rope_theta": 500.0, "original_max_position_embeddings": 64}},
        {"head_dim": 34, "num_key_value_heads": 1, "norm_topk_prob": False},
        {"save_original_format": False},
    ),
    "mixtral-both-rope-keys": Case(
        "mixtral",
        "float32",
        {"rope_scaling": {"type": "linear", "factor": 5.0}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    ),
    "olmoe-clipped": Case("olmoe", "bfloat16", {"clip_qkv": 0.7}, {"attention_bias": True, "num_key_value_heads": 6}),
    "olmoe-normalised-yarn": Case(
        "olmoe",
        "float16",
        {"norm_topk_prob": True, "rope_scaling": YARN | {"beta_fast": 8.0, "truncate": False, "attention_factor": 1.3}},
        {"num_key_value_heads": 3},
        {"save_original_format": False, "max_shard_size": "100kB"},
    ),
    "olmoe-outer-original-context": Case(
        "olmoe",
        "float32",
        {"original_max_position_embeddings": 16},
        {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 512}},
    ),
    "qwen2-window-layers": Case(
        "qwen2_moe", "float32", WINDOW | {"max_window_layers": 2}, {"num_hidden_layers": 4, "mlp_only_layers": [1]}
    ),
    "qwen2-layer-types": Case(
        "qwen2_moe",
        "float16",
        {"layer_types": ["full_attention", "sliding_attention"], "norm_topk_prob": True},
        WINDOW | {"qkv_bias": False, "tie_word_embeddings": True},
    ),
    "qwen2-unused-window": Case(
        "qwen2_moe",
        "bfloat16",
        {"rope_theta": 100.0},
        {"sliding_window": 4, "rope_scaling": {"type": "dynamic", "factor": 2.0}},
    ),
    "qwen3-yarn-long": Case(
        "qwen3_moe",
        "float32",
        {"rope_scaling": YARN, "norm_topk_prob": True},
        {"num_hidden_layers": 4, "decoder_sparse_step": 2},
        prompt=555,
    ),
    "qwen3-window-mscale": Case(
        "qwen3_moe",
        "float16",
        WINDOW | {"rope_parameters": YARN | {"rope_theta": 2000.0, "mscale": 3.0, "mscale_all_dim": 0.5}},
        {"attention_bias": True, "num_hidden_layers": 3, "mlp_only_layers": [2], "max_window_layers": 1},
        {"save_original_format": False},
    ),
    "qwen3-one-expert-each": Case("qwen3_moe", "bfloat16", {"rope_theta": 50.0}, {"num_experts_per_tok": 1}),
    "deepseek-groups-yarn": Case(
        "deepseek_v3",
        "bfloat16",
        {"topk_group": 2, "routed_scaling_factor": 1.3, "rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 2.0}},
        {"n_group": 4, "n_shared_experts": 2, "num_hidden_layers": 3},
        prompt=555,
    ),
    "deepseek-plain-queries": Case(
        "deepseek_v3",
        "float32",
        {"rope_interleave": False, "norm_topk_prob": False, "rms_norm_eps": 0.5},
        {"q_lora_rank": None, "attention_bias": True, "first_k_dense_replace": 0},
        {"save_original_format": False},
    ),
    "glm-norms-biases": Case(
        "glm4_moe",
        "float16",
        {"partial_rotary_factor": 0.25, "routed_scaling_factor": 2.5},
        {"use_qk_norm": True, "attention_bias": True, "n_group": 3, "topk_group": 1},
    ),
    "glm-yarn": Case("glm4_moe", "float32", {"rope_scaling": YARN, "norm_topk_prob": False}),
    "gpt-oss-transposed": Case(
        "gpt_oss",
        "bfloat16",
        {"sliding_window": 9, "swiglu_limit": 0.8, "swiglu_alpha": 0.7},
        {"intermediate_size": 72, "num_hidden_layers": 3},
    ),
    "gpt-oss-layer-types": Case(
        "gpt_oss",
        "float32",
        {"layer_types": ["full_attention", "sliding_attention"], "rope_theta": 100.0},
        {"sliding_window": 5, "attention_bias": False},
    ),
    "llama-3": Case(
        "llama",
        "bfloat16",
        {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}, "rope_theta": 500.0},
        {"attention_bias": True, "head_dim": 16},
        prompt=555,
    ),
    "dense-qwen2-late-windows": Case(
        "qwen2", "float16", WINDOW | {"max_window_layers": 1}, {"num_hidden_layers": 3, "tie_word_embeddings": True}
    ),
    "dense-qwen3-yarn": Case(
        "qwen3", "float32", {"rope_scaling": YARN, "layer_types": ["sliding_attention", "full_attention"]}, WINDOW
    ),
    "glm-flash": Case(
        "glm4_moe_lite",
        "bfloat16",
        {"routed_scaling_factor": 0.7, "rope_theta": 100.0},
        {"num_hidden_layers": 3, "mlp_layer_types": ["sparse", "dense", "sparse"], "v_head_dim": 23},
    ),
    "minimax-m2": Case("minimax_m2", "bfloat16", {"rotary_dim": 12, "rope_theta": 100.0}),
    "minimax-m2-fused": Case(
        "minimax_m2", "float32", {"partial_rotary_factor": 0.25}, {}, {"save_original_format": False}
    ),
}
WIDE = {"hidden_size": 138, "intermediate_size": 261, "moe_intermediate_size": 133}
QUANTISED = {
    "qwen3": Case("qwen3_moe", "float32", {}, WIDE | {"head_dim": 44, "mlp_only_layers": [0]}, coding="tiles"),
    "qwen2-fused": Case(
        "qwen2_moe", "float32", {}, WIDE | {"hidden_size": 156}, {"save_original_format": False}, coding="tiles"
    ),
    "deepseek": Case("deepseek_v3", "float32", {}, WIDE | {"kv_lora_rank": 140, "q_lora_rank": 150}, coding="tiles"),
    "glm": Case("glm4_moe", "float32", {}, WIDE | {"attention_bias": True, "use_qk_norm": True}, coding="rows"),
    "gpt-oss": Case("gpt_oss", "float32", {}, {"hidden_size": 96, "intermediate_size": 160}, coding="mxfp4"),
}
BY_ROW = {"weights": {"type": "float", "num_bits": 8, "strategy": "channel", "block_structure": None}}
CODINGS = {
    "tiles": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "rows": {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": BY_ROW}},
    "mxfp4": {"quant_method": "mxfp4"},
}


def build(folder, case):
    """Returns the config, spelt as the case spells it."""
    config = {"model_type": case.family} | BASE | SIZES[case.family] | case.rest | case.arithmetic
    save_random(folder, config, case.dtype, **case.saving)
    return config


def check(daemon, folder, model, length):
    return Oracle(model).check_alone(daemon, folder, length)


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_transformers(daemon, tmp_path, name):
    case = CASES[name]
    config = build(tmp_path, case)
    tokens = check(daemon, tmp_path, model := load(tmp_path, config), case.prompt)
    reference = logprobs_of(model, tokens[:-1])

    for key in case.arithmetic:
        without = load(tmp_path, {other: value for other, value in config.items() if other != key})
        change = (logprobs_of(without, tokens[:-1]) - reference)[range(NEW_TOKENS), tokens[-NEW_TOKENS:]]
        assert np.abs(change).max() > 2 * LOGPROB_TOLERANCE, f"this case would pass even if {key} were ignored"


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Daemons(tmp_path_factory.mktemp("rig")) as made:
        yield Rig(made)


@pytest.mark.parametrize("name", ["dense-qwen2-late-windows", "glm-flash", "minimax-m2", "gpt-oss-transposed"])
def test_the_answer_is_the_same_however_it_is_served(rig, tmp_path, name):
    config = build(tmp_path, CASES[name])
    Oracle(load(tmp_path, config)).check_every_way(rig, tmp_path, 530)


@pytest.mark.parametrize("name", QUANTISED)
def test_quantised_weights_give_what_their_values_give_in_transformers(daemon, tmp_path, name):
    from safetensors.numpy import load_file

    case, stored = QUANTISED[name], {}
    config, values = build(tmp_path, case), load_file(tmp_path / SINGLE)
    for key, tensor in values.items():
        if case.coding == "mxfp4" and key.endswith("_proj"):
            stored[f"{key}_blocks"], stored[f"{key}_scales"], exact = to_mxfp4(tensor.swapaxes(1, 2))
            values[key] = exact.swapaxes(1, 2)
        elif case.coding != "mxfp4" and "_proj" in key and tensor.ndim > 1:
            scales = key + ("_scale" if case.coding == "rows" else "_scale_inv")
            stored[key], stored[scales], values[key] = to_fp8(tensor, by_row=case.coding == "rows")
        else:
            stored[key] = tensor
    write_tensors(tmp_path / SINGLE, values)
    (folder := tmp_path / "quantised").mkdir()
    write_tensors(folder / SINGLE, stored)
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": CODINGS[case.coding]}))
    shutil.copy(tmp_path / "tokenizer.json", folder)
    assert read_manifest(folder).dtype == ("MXFP4" if case.coding == "mxfp4" else "FP8")
    check(daemon, folder, load(tmp_path, config), case.prompt)


def test_kimi_k2_is_deepseek_v3_by_another_name(daemon, tmp_path):
    yarn = {"type": "yarn", "factor": 32.0, "original_max_position_embeddings": 32, "beta_fast": 1.0, "beta_slow": 1.0}
    keys = {"rope_scaling": yarn | {"mscale": 1.0, "mscale_all_dim": 1.0}, "routed_scaling_factor": 2.827}
    model = load(tmp_path, config := build(tmp_path, Case("deepseek_v3", "bfloat16", keys, {"rope_theta": 50000.0})))
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "kimi_k2"}))
    check(daemon, tmp_path, model, 43)


def build_kimi_k25(folder):
    """Returns the model. Saving it misspells the layers' names, so they are given the published ones."""
    from safetensors.torch import load_file, save_file

    text = {"model_type": "kimi_k2"} | BASE | SIZES["deepseek_v3"] | {"routed_scaling_factor": 2.827}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {"model_type": "kimi_k25", "text_config": text, "vision_config": vision, "projection_hidden_size": 16}
    save_random(folder, config | {"tie_word_embeddings": False}, "bfloat16")
    tensors = load_file(folder / SINGLE)
    save_file(
        {name.replace(".model.blocks.", ".model.layers."): t.clone() for name, t in tensors.items()}, folder / SINGLE
    )
    written = json.loads((folder / "config.json").read_text())
    return load(folder, written | {"architectures": ["KimiK25ForConditionalGeneration"]})


def test_kimi_k25_is_kimi_k2_beside_a_vision_tower(daemon, tmp_path):
    check(daemon, tmp_path, build_kimi_k25(tmp_path), 43)


@pytest.mark.parametrize(
    "name",
    [
        "granite-biases-linear",
        "qwen2-window-layers",
        "qwen3-window-mscale",
        "deepseek-plain-queries",
        "glm-norms-biases",
    ],
)
def test_reads_the_config_that_transformers_writes(daemon, tmp_path, name):
    build(tmp_path, CASES[name])
    check(daemon, tmp_path, load(tmp_path), 29)


def test_a_stored_head_beats_a_config_that_calls_it_tied(daemon, tmp_path):
    config = build(tmp_path, Case("mixtral", "float32", {}))
    check(daemon, tmp_path, load(tmp_path, config | {"tie_word_embeddings": True}), 29)


def test_weights_may_differ_in_dtype(daemon, tmp_path):
    from safetensors.torch import load_file, save_file

    config = build(tmp_path, Case("qwen2_moe", "float32", {}))
    tensors = load_file(tmp_path / "model.safetensors")
    halved = {name: t.half() for name, t in tensors.items() if ".experts." in name or "o_proj" in name}
    save_file({name: t.clone() for name, t in (tensors | halved).items()}, tmp_path / "model.safetensors")
    check(daemon, tmp_path, load(tmp_path, config), 29)


TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == "system" %}{% continue %}{% endif %}
    {%- generation -%} {{ message | tojson }} {{ message | tojson(indent=1, sort_keys=true) }}{% endgeneration %}
{{ eos_token }}
{% endfor %}
{% if tools is none and add_generation_prompt %}{{ strftime_now("%%") }}{{ extra }}{% endif %}
"""


@pytest.mark.parametrize("source", ["granite", "tiny", "intricate"])
def test_chat_template_and_tokens_agree_with_transformers(tmp_path, source):
    from transformers import AutoTokenizer

    if source == "granite":
        download_rest(GRANITE, folder := download_config(Repository(GRANITE, None)), lambda *_: None)
    else:
        folder = shutil.copytree(CHECKPOINTS / "mixtral", tmp_path / source)
    if source == "intricate":
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    text, tokenizer = Tokenizer(read_manifest(folder).texts, ()), AutoTokenizer.from_pretrained(folder)
    turns = [
        ("system", "Be brief."),
        ("user", " naïve <b> 世界 🙂\n\n12345"),
        ("assistant", "it's"),
        ("user", "\tand?"),
    ]
    messages = [{"role": role, "content": content} for role, content in turns]

    for chat in (messages, messages[1:2]):
        variables = {"tools": None, "documents": None, "add_generation_prompt": True, "extra": 7}
        prompt = text.chat(bool(variables.get("tools"))).render(chat, variables)
        assert prompt == tokenizer.apply_chat_template(chat, tokenize=False, **variables)
        tokens = text.encode(prompt, add_special_tokens=False)
        assert tokens == tokenizer.apply_chat_template(chat, **variables)["input_ids"]
        assert text.decode(tokens) == tokenizer.decode(tokens, skip_special_tokens=True)
    assert [text.encode(content) for _, content in turns] == tokenizer([content for _, content in turns])["input_ids"]
