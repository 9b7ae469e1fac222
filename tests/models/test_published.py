"""The dense families, Gemma 4, GLM-4.7-Flash, MiniMax-M2 and Kimi K2.5: at their published sizes, and as GGUF."""

import json
import math

import pytest

from gpud.checkpoint.finder import find_layout
from gpud.checkpoint.gguf.header import read_header
from gpud.checkpoint.gguf.vocabulary import derive_texts
from gpud.checkpoint.manifest import Manifest
from gpud.checkpoint.shards import Tensor
from gpud.checkpoint.spec import parse_spec
from gpud.control.placement.footprint import measure
from gpud.engine.text.tokenizer import Tokenizer
from gpud.formats.weight import Span
from tests.models import test_gemma, test_oracle
from tests.models.test_oracle import CASES, Case, build
from tests.support.llama_source import convert, source
from tests.support.oracle import Oracle, load, save_random

pytestmark = pytest.mark.slow

CUT = "\n__ggml_vocab_test__\n"
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
SIZES += ("num_attention_heads", "num_key_value_heads")


def sized(model_type, *sizes, **keys):
    return {"model_type": model_type, **dict(zip(SIZES, sizes, strict=True)), **keys}


LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA = {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 8192}, "rope_theta": 5e5, "rms_norm_eps": 1e-5}
LLAMA |= {"max_position_embeddings": 131072, "tie_word_embeddings": True}
QWEN = {"rope_theta": 1e6, "tie_word_embeddings": True}
GEMMA = {"attention_k_eq_v": True, "sliding_window": 1024, "final_logit_softcapping": 30.0, "global_head_dim": 512}
GEMMA |= {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision", "max_position_embeddings": 262144}
GEMMA_MOE = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
GLM = {"n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536, "rope_theta": 1e6}
MINIMAX = {"num_local_experts": 256, "num_experts_per_tok": 8, "rotary_dim": 64}
KIMI = {"n_routed_experts": 384, "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "first_k_dense_replace": 1}
KIMI |= {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827, "rope_theta": 5e4}

# A config, its billions of parameters without vision towers and drafting layers, and what cuts it to a test's size.
PUBLISHED = {
    "Llama-3.2-1B": (sized("llama", 128256, 2048, 8192, 16, 32, 8, **LLAMA), 1.24, {}),
    "Qwen2.5-0.5B": (sized("qwen2", 151936, 896, 4864, 24, 14, 2, **QWEN), 0.49, {}),
    "Qwen3-0.6B": (sized("qwen3", 151936, 1024, 3072, 28, 16, 8, **QWEN), 0.6, {}),
    "gemma-4-26B-A4B": (
        sized("gemma4_text", 262144, 2816, 2112, 30, 16, 8, num_global_key_value_heads=2, **GEMMA, **GEMMA_MOE),
        25.2,
        {"num_hidden_layers": 2, "num_experts": 3, "top_k_experts": 2},
    ),
    "gemma-4-31B": (
        sized("gemma4_text", 262144, 5376, 21504, 60, 32, 16, num_global_key_value_heads=4, **GEMMA),
        30.7,
        None,
    ),
    "GLM-4.7-Flash": (
        sized("glm4_moe_lite", 154880, 2048, 10240, 47, 20, 20, **GLM),
        30,
        {"mlp_layer_types": ["sparse"], "n_routed_experts": 5},
    ),
    "MiniMax-M2": (
        sized("minimax_m2", 200064, 3072, 1536, 62, 48, 8, **MINIMAX),
        229,
        {"num_local_experts": 3, "num_experts_per_tok": 2},
    ),
    "Kimi-K2.5": (sized("deepseek_v3", 163840, 7168, 18432, 61, 64, 64, **KIMI), 1026, None),
}


def manifest_without_weights(name):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = PUBLISHED[name][0]
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(json.dumps(config))))
    shapes = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}
    if model.config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    tensors = {key: Tensor(Span("shard", 0, 2 * math.prod(shape)), "BF16", shape) for key, shape in shapes.items()}
    if name == "Kimi-K2.5":
        config = {"model_type": "kimi_k25", "text_config": config | {"model_type": "kimi_k2"}}
        tensors = {f"language_model.{key}": tensor for key, tensor in tensors.items()}
    return Manifest(*find_layout(parse_spec(json.dumps(config)), tensors), {}, "", {})


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_has_its_number_of_parameters(name):
    manifest = manifest_without_weights(name)
    assert "builtin" in manifest.backends, manifest.spec.refusal
    assert manifest.parameters == pytest.approx(PUBLISHED[name][1] * 1e9, rel=0.01)


def test_gemmas_whole_context_takes_a_fifth_of_what_full_layers_would():
    footprint = measure(manifest_without_weights("gemma-4-26B-A4B"))
    assert round(262144 * footprint.kv_token_bytes / 1e9) == 59
    assert round(footprint.cache_bytes(8192) / 1e9, 1) == 12.5
    assert [footprint.cache_pages(footprint.cache_bytes(8192) - n) for n in (0, 1)] == [8192, 8191]


@pytest.mark.parametrize("name", [name for name, (_, _, cut) in PUBLISHED.items() if cut is not None])
def test_a_published_config_cut_to_a_layer_or_two(daemon, tmp_path, name):
    config, _, cut = PUBLISHED[name]
    config = config | {"vocab_size": 263, "num_hidden_layers": 1, "pad_token_id": 0} | cut
    save_random(tmp_path, config, "bfloat16", test_gemma.gentle_attention if "gemma" in name else lambda _: None)
    with_context = config | {"max_position_embeddings": 16384}
    Oracle(load(tmp_path, with_context)).check_alone(daemon, tmp_path, 20)


def test_what_llama_cpp_converts_gives_the_same_answers(daemon, tmp_path):
    cases = {name: CASES[name] for name in ("llama-3", "minimax-m2")}
    cases |= {"qwen2": Case("qwen2", "float32", {}), "qwen3": Case("qwen3", "float32", {})}
    cases["glm-flash"] = Case("glm4_moe_lite", "float32", {})
    gemmas = {"gemma-moe": test_gemma.CONFIGS["moe"], "gemma-dense": test_gemma.TEXT}
    folders = {name: tmp_path / name for name in (*cases, *gemmas, "kimi")}
    models = {}
    for name, folder in folders.items():
        folder.mkdir()
        if name in cases:
            build(folder, cases[name])
        elif name in gemmas:
            save_random(folder, gemmas[name], "float32", test_gemma.gentle_attention)
        models[name] = test_oracle.build_kimi_k25(folder) if name == "kimi" else load(folder)
    convert(*folders.values())
    for name, model in models.items():
        print(name)
        Oracle(model).check_alone(daemon, tmp_path / f"{name}.gguf", 70)


def test_gemmas_real_vocabulary_gives_llama_cpps_tokens():
    path = source() / "models" / "ggml-vocab-gemma-4.gguf"
    with path.open("rb") as stream:
        tokenizer = Tokenizer(derive_texts(read_header(stream, path.name).metadata, 262144), ())
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(CUT).split(CUT)
    wanted = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    assert len(texts) > 40 and [tokenizer.encode(text, add_special_tokens=False) for text in texts] == wanted
    assert tokenizer.token_id("<turn|>") in tokenizer.eos_tokens
