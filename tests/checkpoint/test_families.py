"""The table of families, and the published models' configs and tensors, without their weights."""

import json
import math
import re
from pathlib import Path

import pytest

from gpud.checkpoint.families import FAMILIES
from gpud.checkpoint.finder import find_layout
from gpud.checkpoint.gguf.config import CONVERSIONS
from gpud.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from gpud.checkpoint.gguf.types import PANELS
from gpud.checkpoint.manifest import Manifest
from gpud.checkpoint.shards import Tensor
from gpud.checkpoint.spec import parse_spec
from gpud.control.placement.footprint import measure
from gpud.formats.format import STORED
from gpud.formats.weight import Span

TILES = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
ROWS = {"quant_method": "compressed-tensors", "format": "float-quantized"}
ROWS |= {"config_groups": {"group_0": {"weights": {"strategy": "channel", "type": "float", "num_bits": 8}}}}
YARN = {"type": "yarn", "original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1}
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size", "num_hidden_layers")
SIZES += (
    "num_attention_heads",
    "num_key_value_heads",
    "n_routed_experts",
    "num_experts_per_tok",
    "first_k_dense_replace",
)


def config(model_type, *sizes, **keys):
    return {"model_type": model_type, **dict(zip(SIZES, sizes, strict=True)), **keys}


DEEPSEEK = {"quantization_config": TILES, "scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
DEEPSEEK |= {"rope_scaling": YARN | {"factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0}, "kv_lora_rank": 512}
GLM = {"head_dim": 128, "attention_bias": True, "partial_rotary_factor": 0.5, "quantization_config": ROWS}
GPT_OSS = {"head_dim": 64, "rope_scaling": YARN | {"factor": 32.0}, "quantization_config": {"quant_method": "mxfp4"}}
PUBLISHED = {
    "DeepSeek-V3": config("deepseek_v3", 129280, 7168, 18432, 2048, 61, 128, 128, 256, 8, 3, **DEEPSEEK),
    "Kimi-K2": config("kimi_k2", 163840, 7168, 18432, 2048, 61, 64, 64, 384, 8, 1, n_group=1, topk_group=1, **DEEPSEEK),
    "GLM-4.5-Air-FP8": config("glm4_moe", 151552, 4096, 10944, 1408, 46, 96, 8, 128, 8, 1, **GLM),
    "gpt-oss-120b": config("gpt_oss", 201088, 2880, 2880, 2880, 36, 64, 8, 128, 4, 0, **GPT_OSS),
}


def tensors_of(keys):
    vocab, hidden, dense, width, layers, heads, kv_heads, experts, _, first = (keys[key] for key in SIZES)
    found, method = {}, keys["quantization_config"]["quant_method"]

    def add(name, *shape, dtype="BF16"):
        found[name] = Tensor(Span("shard", 0, math.prod(shape) * STORED[dtype].itemsize), dtype, shape)

    def linear(name, rows, depth):
        add(f"{name}.weight", rows, depth, dtype="BF16" if method == "mxfp4" else "F8_E4M3")
        if method == "fp8":
            add(f"{name}.weight_scale_inv", math.ceil(rows / 128), math.ceil(depth / 128), dtype="F32")
        elif method == "compressed-tensors":
            add(f"{name}.weight_scale", rows, 1, dtype="F32")

    def block(name, width):
        for part, shape in {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}.items():
            linear(f"{name}.{part}_proj", *shape)

    for name in ("model.embed_tokens", "lm_head"):
        add(f"{name}.weight", vocab, hidden)
    add("model.norm.weight", hidden)
    for n in range(layers):
        attention, mlp = f"model.layers.{n}.self_attn", f"model.layers.{n}.mlp"
        for name in ("input", "post_attention"):
            add(f"model.layers.{n}.{name}_layernorm.weight", hidden)
        linear(f"{attention}.o_proj", hidden, heads * keys.get("head_dim", 128))
        if "kv_lora_rank" in keys:
            for part, rank, name, extra, size in (("q", 1536, "", 0, 192), ("kv", 512, "_with_mqa", 64, 256)):
                linear(f"{attention}.{part}_a_proj{name}", rank + extra, hidden)
                add(f"{attention}.{part}_a_layernorm.weight", rank)
                linear(f"{attention}.{part}_b_proj", heads * size, rank)
        else:
            for part, count in (("q", heads), ("k", kv_heads), ("v", kv_heads)):
                linear(f"{attention}.{part}_proj", count * keys["head_dim"], hidden)
                add(f"{attention}.{part}_proj.bias", count * keys["head_dim"])
        if method == "mxfp4":
            add(f"{attention}.o_proj.bias", hidden)
            add(f"{attention}.sinks", heads)
            add(f"{mlp}.router.weight", experts, hidden)
            add(f"{mlp}.router.bias", experts)
            for name, rows in (("gate_up", 5760), ("down", 2880)):
                add(f"{mlp}.experts.{name}_proj_blocks", experts, rows, 90, 16, dtype="U8")
                add(f"{mlp}.experts.{name}_proj_scales", experts, rows, 90, dtype="U8")
                add(f"{mlp}.experts.{name}_proj_bias", experts, rows)
        elif n < first:
            block(mlp, dense)
        else:
            add(f"{mlp}.gate.weight", experts, hidden)
            add(f"{mlp}.gate.e_score_correction_bias", experts, dtype="F32")
            for name in ("shared_experts", *(f"experts.{index}" for index in range(experts))):
                block(f"{mlp}.{name}", width)
    return found


@pytest.mark.parametrize(
    ("name", "gigabytes", "kv_token_bytes"),
    [
        pytest.param("DeepSeek-V3", 673, 61 * 576 * 2, marks=pytest.mark.slow),
        pytest.param("Kimi-K2", 1029, 61 * 576 * 2, marks=pytest.mark.slow),
        ("GLM-4.5-Air-FP8", 108, 46 * 2 * 8 * 128 * 2),
        ("gpt-oss-120b", 65, 36 * 2 * 8 * 64 * 2),
    ],
)
def test_a_published_model_is_resident_at_its_stored_size(name, gigabytes, kv_token_bytes):
    tensors = tensors_of(PUBLISHED[name])
    manifest = Manifest(*find_layout(parse_spec(json.dumps(PUBLISHED[name]).encode()), tensors), {}, "", {})
    assert manifest.backends == ["builtin", "experts"], manifest.spec.refusal
    stored, footprint = sum(tensor.span.size for tensor in tensors.values()), measure(manifest)
    assert round(stored / 1e9) == gigabytes
    assert stored <= manifest.dense_bytes + footprint.layer_experts * sum(footprint.expert_sizes) <= 1.005 * stored
    assert (
        set(footprint.expert_sizes) == {weight.size for weight in manifest.layout.experts}
        and footprint.kv_token_bytes == kv_token_bytes
    )


def manual_section(title):
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    return re.search(rf"^## {title}\n(.*?)^#", page, re.MULTILINE | re.DOTALL)[1]


def family_rows(title):
    """Each row's model types, and the cell after them."""
    rows = re.findall(r"^\| [^|]+ \| (`[^|]+`) \|([^|\n]*)", manual_section(title), re.MULTILINE)
    return [(names_in(types), cell) for types, cell in rows if types != "`model_type`"]


def names_in(text):
    return re.findall(r"`([^`]+)`", text)


@pytest.mark.parametrize(
    ("title", "chats"), [("Families that can chat", True), ("Families whose experts alone are served", False)]
)
def test_the_manual_lists_each_family_once_and_says_whether_it_can_chat(title, chats):
    listed = [name for types, _ in family_rows(title) for name in types]
    assert sorted(listed) == sorted(name for name, family in FAMILIES.items() if family.builtin == chats)


def test_the_manual_lists_what_is_read_from_gguf():
    listed = [(types, name) for types, formats in family_rows("Families that can chat") for name in names_in(formats)]
    assert {name for _, name in listed} == set(CONVERSIONS)
    assert {name for types, name in listed if CONVERSIONS[name].model_type in types} == set(CONVERSIONS)
    rows = dict(re.findall(r"^\| (\w+)[^|]* \| (.+) \|$", manual_section("GGUF"), re.MULTILINE))
    assert set(names_in(rows["Tokenizers"])) == set(PRE_TOKENIZERS)
    assert set(rows["Types"].split(", ")) == {"F32", "F16", "BF16", *PANELS}
