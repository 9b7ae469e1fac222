"""A GGUF model reads as the checkpoint that it was converted from, and a bad one is refused with its cause."""

import contextlib
import io
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpud.checkpoint.gguf import header
from gpud.checkpoint.gguf.config import derive_config
from gpud.checkpoint.inventory import Inventory, read_inventory
from gpud.checkpoint.manifest import derive_manifest, read_manifest
from gpud.engine.text.tokenizer import Tokenizer
from gpud.errors import BadCheckpoint
from gpud.formats.matrix import Stack
from tests.checkpoint.test_parsers import damaged, quick
from tests.support.daemons import CHECKPOINTS
from tests.support.gguf_files import Converted

FAMILIES = ["granitemoe", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe", "deepseek_v3", "glm4_moe", "gpt_oss_mxfp4"]


def deployable(path):
    manifest = read_manifest(path.parent, path.name)
    return manifest, Tokenizer(manifest.texts, ())


def numbers(manifest, folder):
    """Every matrix and vector, by the key that the decoder has for it."""
    spec = manifest.spec
    layouts = {key: dense.layout for key, dense in manifest.layout.dense.items()}
    layouts |= {f"expert.{n}": spec.expert_layouts[n // spec.experts] for n in range(spec.expert_count)}
    found = {}
    for key, layout in layouts.items():
        memory = manifest.weight(key).under(folder).read()
        if isinstance(layout, Stack):
            found[key] = layout.dequantise(memory)
        else:
            both = np.concatenate([placed.dequantise(memory) for placed in layout.places.gate_up])
            found[key] = np.concatenate([both[::2], both[1::2]]) if layout.interleaved else both
            found[f"{key}.down"] = layout.places.down.dequantise(memory)
    return found


def assert_same_weights(path, folder):
    ours, theirs = numbers(deployable(path)[0], path.parent), numbers(read_manifest(folder), folder)
    assert ours.keys() == theirs.keys()
    for key in ours:
        # Latent attention's quantised halves become bf16.
        np.testing.assert_allclose(ours[key], theirs[key], rtol=2**-8 if "kv_up" in key else 0, err_msg=key)


@pytest.mark.parametrize("family", FAMILIES)
def test_mixed_types_in_several_parts_have_the_weights_of_their_twin(tmp_path, family):
    model = Converted(family).quantise(["Q8_0", "Q4_1", "Q5_0", "MXFP4", "IQ4_NL"], tmp_path / "twin")
    if family == "gpt_oss_mxfp4":
        config = tmp_path / "twin" / "config.json"
        config.write_text(config.read_text().replace("quantization_config", "unused"))
    assert_same_weights(model.write(tmp_path / "m.gguf", tensors_per_part=9), tmp_path / "twin")


def test_gate_and_up_in_one_tensor(tmp_path):
    model = Converted("qwen3_moe")
    for layer in range(2):
        halves = [model.tensors.pop(f"blk.{layer}.ffn_{name}_exps.weight")[0] for name in ("gate", "up")]
        model.tensors[f"blk.{layer}.ffn_gate_up_exps.weight"] = np.concatenate(halves, axis=1), "BF16"
    assert_same_weights(model.write(tmp_path / "m.gguf"), CHECKPOINTS / "qwen3_moe")


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe"])
def test_q_k_and_v_in_one_tensor(tmp_path, family):
    model = Converted(family)
    for name in [name for name in model.tensors if ".attn_q." in name]:
        arrays, kinds = zip(*(model.tensors.pop(name.replace("_q.", f"_{one}.")) for one in "qkv"), strict=True)
        model.tensors[name.replace("_q.", "_qkv.")] = np.concatenate(arrays), kinds[0]
    assert_same_weights(model.write(tmp_path / "m.gguf"), CHECKPOINTS / family)


def test_the_inventory_is_enough_and_the_tokenizer_waits_until_it_is_needed(tmp_path):
    model = Converted("mixtral")
    model.metadata["tokenizer.ggml.model"] = "novel"
    packed = read_inventory(model.write(tmp_path / "m.gguf").parent).pack()
    (tmp_path / "m.gguf").unlink()
    manifest = derive_manifest(Inventory.unpack(packed))
    assert (manifest.spec.family, manifest.spec.expert_count) == ("mixtral", 16)
    with pytest.raises(BadCheckpoint, match=r"model 'novel' is not supported.*`llama\.cpp` backend"):
        dict(manifest.texts)


@pytest.mark.parametrize(
    ("family", "key", "value", "cause"),
    [
        ("mixtral", "tokenizer.ggml.pre", "novel", "pre-tokenizer 'novel' is not supported"),
        ("mixtral", "llama.block_count", None, "llama.block_count is missing"),
        ("mixtral", "llama.block_count", "two", "llama.block_count: Expected `int"),
        ("mixtral", "llama.block_count", 3, "tensor blk.2.ffn_gate_exps.weight is missing"),
        ("mixtral", "llama.block_count", 1, "tensor blk.1.* lies past the block_count of 1"),
        ("mixtral", "llama.expert_count", 4, r"blk.0.ffn_gate_exps.weight has shape \[8, 112, 64\], but the metadata"),
        ("mixtral", "llama.expert_used_count", 9, "GGUF metadata: .* exceeds the number of experts"),
        ("mixtral", "llama.attention.head_count_kv", [2, 4], r"head_count_kv \[2, 4\] is not supported"),
        ("mixtral", "llama.attention.value_length", 8, "value_length 8 is not supported"),
        ("mixtral", "llama.attention.causal", False, "causal False is not supported"),
        ("mixtral", "llama.final_logit_softcapping", 30.0, "softcapping 30.0 is not supported; .*`llama.cpp` backend$"),
        ("mixtral", "llama.rope.scaling.type", "longrope", "'longrope' is not supported"),
        ("mixtral", "prism.hadamard.version", 1, "prism.hadamard.version 1 is not supported"),
        ("mixtral", "general.type", "adapter", "general.type 'adapter' is not supported"),
        ("mixtral", "general.alignment", 3, "general.alignment is no power of two"),
        ("mixtral", "general.sampling.mirostat", 2, "mirostat 2 is not supported"),
        ("mixtral", "tokenizer.ggml.model", "bert", "tokenizer.ggml.model 'bert' is not supported"),
        ("mixtral", "tokenizer.ggml.token_type", [1], "token_type: Expected `array` of length"),
        ("mixtral", "tokenizer.ggml.eos_token_id", 259, "eos_token_id: Expected `int` <= 258"),
        ("mixtral", "tokenizer.ggml.merges", ["no such"], "out of vocabulary"),
        ("deepseek_v3", "deepseek2.expert_gating_func", 1, "softmax router"),
    ],
)
def test_bad_metadata_is_refused_by_name(tmp_path, family, key, value, cause):
    model = Converted(family)
    model.metadata = {name: one for name, one in (model.metadata | {key: value}).items() if one is not None}
    with pytest.raises(BadCheckpoint, match=cause):
        deployable(model.write(tmp_path / "m.gguf"))


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("blk.1.attn_k.weight", None, "tensor blk.1.attn_k.weight is missing"),
        ("blk.1.ffn_norm.weight", None, "tensor blk.1.ffn_norm.weight is missing"),
        ("rope_freqs.weight", (np.ones(8, np.float32), "F32"), "tensor rope_freqs.weight has no part"),
        ("blk.0.ffn_up_exps.scale", (np.ones(8, np.float32), "F32"), "tensor blk.0.ffn_up_exps.scale has no part"),
        ("blk.0.post_attention_norm.weight", (np.ones(64, np.float32), "F32"), "the same part in the model"),
        ("output.weight", (np.zeros((4, 66), np.uint8), "IQ2_XXS"), "output.weight has type IQ2_XXS.*`llama.cpp`"),
    ],
)
def test_a_bad_tensor_is_refused_by_its_own_name(tmp_path, name, tensor, cause):
    model = Converted("mixtral")
    model.tensors = {key: one for key, one in (model.tensors | {name: tensor}).items() if one}
    with pytest.raises(BadCheckpoint, match=cause):
        deployable(model.write(tmp_path / "m.gguf"))


def test_more_tokens_than_the_embedding_has_rows(tmp_path):
    model = Converted("granitemoe")
    model.tensors["token_embd.weight"] = np.zeros((200, 64), np.float32), "F32"
    with pytest.raises(BadCheckpoint, match=r"has 259 tokens, but token_embd\.weight only 200"):
        deployable(model.write(tmp_path / "m.gguf"))


def test_an_unknown_architecture(tmp_path):
    model = Converted("mixtral")
    model.architecture, model.metadata["novel.expert_count"] = "novel", 8
    with pytest.raises(BadCheckpoint, match="architecture 'novel' is not supported"):
        deployable(model.write(tmp_path / "m.gguf"))


def test_cut_and_foreign_files(tmp_path):
    data = (path := Converted("mixtral").write(tmp_path / "m.gguf")).read_bytes()
    type_at = data.index(b"output_norm.weight") + len(b"output_norm.weight") + 12
    for changed, cause in (
        (data[:-40], f"m.gguf is truncated: it has {len(data) - 40} of"),
        (data[:2000], "truncated at byte 2000"),
        (b"", "not a GGUF file"),
        (b"version https://git-lfs", "Git LFS pointer"),
        (b"GGUF\0\0\0\3" + data[8:], "little-endian"),
        (data[:type_at] + b"\x63" + data[type_at + 1 :], "output_norm.weight has the unknown type 99"),
        (data[: type_at + 4] + bytes(8) + data[type_at + 12 :], "overlaps another"),
        (b"GGUF" + struct.pack("<IQQ", 3, header.MAX_TENSORS + 1, 0), "over 65,536 tensors"),
    ):
        path.write_bytes(changed)
        with pytest.raises(BadCheckpoint, match=cause):
            deployable(path)


def test_missing_and_mixed_up_parts(tmp_path):
    Converted("mixtral").write(tmp_path / "m.gguf", tensors_per_part=9)
    first, second, third = sorted(tmp_path.iterdir())
    assert deployable(third)[0].stamps.keys() == {first.name, second.name, third.name}
    second.unlink()
    with pytest.raises(BadCheckpoint, match=f"part {second.name} is missing"):
        deployable(first)
    second.write_bytes(third.read_bytes())
    with pytest.raises(BadCheckpoint, match=rf"{second.name} has split\.no 2 .* part 2 of 3"):
        deployable(first)
    with pytest.raises(BadCheckpoint, match=r"split\.count 3, but its name makes it part 1 of 1"):
        deployable(first.rename(tmp_path / "alone.gguf"))


def test_a_long_header_takes_few_reads_and_little_else(tmp_path):
    model, sizes = Converted("mixtral"), []
    model.metadata["general.tags"] = [f"tag {n}" for n in range(30_000)]

    class Counted(io.BytesIO):
        def read(self, size):
            sizes.append(size)
            return super().read(size)

    found = header.read_header(Counted(model.write(tmp_path / "m.gguf").read_bytes()), "m.gguf")
    assert found.metadata["general.tags"] == model.metadata["general.tags"]
    assert len(sizes) < 10 and sum(sizes) <= 1.5 * found.size


def test_a_damaged_header_is_read_or_refused(tmp_path):
    data = (path := Converted("glm4_moe").write(tmp_path / "m.gguf")).read_bytes()
    size = header.read_header(io.BytesIO(data), "m.gguf").size

    @quick
    @given(damaged(data[:size], size))
    def check(changed):
        path.write_bytes(changed + data[size:])
        with contextlib.suppress(BadCheckpoint):
            assert all(weight.size for weight in deployable(path)[0].layout.experts)

    check()


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "glm4_moe"])
def test_any_value_of_any_key_is_read_or_refused(tmp_path, family):
    model = Converted(family)
    original = model.metadata
    values = st.integers(-1, 70) | st.just(2**31 - 1) | st.floats(width=32) | st.sampled_from([True, "x", [0], ["x"]])

    @quick
    @given(st.sampled_from(sorted(original)), values)
    def check(key, value):
        model.metadata = original | {key: value}
        with contextlib.suppress(BadCheckpoint):
            assert deployable(model.write(tmp_path / "m.gguf"))[0].spec.architecture

    check()


@pytest.mark.parametrize(("experts", "groups"), [(256, (8, 4)), (384, (1, 1))], ids=["DeepSeek-V3", "Kimi-K2"])
def test_an_older_file_that_names_no_expert_groups_routes_as_its_model_does(experts, groups):
    model = Converted("deepseek_v3")
    metadata = {key: value for key, value in model.metadata.items() if "expert_group" not in key}
    metadata |= {"general.architecture": "deepseek2", "deepseek2.expert_count": experts}
    tensors = {name: array for name, (array, _) in model.tensors.items()}
    config = derive_config(metadata | {"deepseek2.embedding_length": 7168}, tensors)
    assert (config["n_group"], config["topk_group"]) == groups
