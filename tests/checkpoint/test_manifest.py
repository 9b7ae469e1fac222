import json

import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file

from gpud.checkpoint.inventory import changed_shard
from gpud.checkpoint.manifest import read_manifest
from gpud.checkpoint.shards import INDEX, SINGLE
from gpud.errors import BadCheckpoint
from tests.support.checkpoints import altered
from tests.support.daemons import CHECKPOINTS

SHARD = (CHECKPOINTS / "mixtral" / SINGLE).read_bytes()
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
NORM, EXPERT = "model.norm.weight", "model.layers.0.block_sparse_moe.experts.0.w1.weight"
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def with_header(change):
    end = 8 + int.from_bytes(SHARD[:8], "little")
    header = json.loads(SHARD[8:end])
    change(header)
    text = json.dumps(header).encode()
    return {SINGLE: len(text).to_bytes(8, "little") + text + SHARD[end:]}


def extra(name):
    return with_header(lambda header: header.update({name: {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}}))


@pytest.mark.parametrize(
    ("checkpoint", "layout", "names"),
    [
        ("mixtral", "per expert", ["block_sparse_moe.experts.{}.w" + n + ".weight" for n in "132"]),
        ("qwen3_moe", "per expert", ["mlp.experts.{}." + n + "_proj.weight" for n in ("gate", "up", "down")]),
        ("qwen3_moe_fused", "fused", ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]),
        ("granitemoe", "fused", [f"block_sparse_moe.{n}_linear.weight" for n in ("input", "output")]),
        (
            "qwen3_moe_fp8",
            "per expert",
            [f"mlp.experts.{{}}.{n}_proj.weight{end}" for end in ("", "_scale_inv") for n in ("gate", "up", "down")],
        ),
        (
            "gpt_oss_mxfp4",
            "MXFP4",
            [f"mlp.experts.{n}_proj_{end}" for end in ("blocks", "scales", "bias") for n in ("gate_up", "down")],
        ),
    ],
)
def test_an_expert_is_its_own_bytes_and_no_others(checkpoint, layout, names):
    folder = CHECKPOINTS / checkpoint
    manifest = read_manifest(folder)
    shards = (safetensors.deserialize(path.read_bytes()) for path in folder.glob("*.safetensors"))
    tensors = {name: bytes(tensor["data"]) for shard in shards for name, tensor in shard}
    assert manifest.layout.name == layout
    for number in range(manifest.spec.expert_count):
        layer, index = manifest.spec.locate(number)
        parts = [tensors[f"model.layers.{layer}." + name.format(index)] for name in names]
        if layout != "per expert":
            parts = [part[index * (size := len(part) // manifest.spec.experts) :][:size] for part in parts]
        assert [span.read() for span in manifest.weight(f"expert.{number}").under(folder).spans] == parts


@pytest.mark.parametrize(
    ("checkpoint", "cause"),
    [
        ("bitsandbytes", "quantisation 'bitsandbytes'.*`vllm` or `sglang`"),
        ("absent", "no such folder"),
        ("mixtral/config.json", "not a folder"),
    ],
)
def test_an_unsupported_checkpoint_is_refused_by_name(checkpoint, cause):
    with pytest.raises(BadCheckpoint, match=cause):
        read_manifest(CHECKPOINTS / checkpoint)


def test_a_folder_that_may_not_be_read_says_whose_permission_is_missing(monkeypatch):
    def denied(path):  # root, who may run these tests, is denied nothing
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr(type(CHECKPOINTS), "is_file", denied)
    with pytest.raises(BadCheckpoint, match=r"the user that gpud runs as may not read /.*/mixtral/\w+\.json; give it"):
        read_manifest(CHECKPOINTS / "mixtral")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"files": {SINGLE: SHARD[:-1]}}, f"truncated: it has {len(SHARD) - 1} of {len(SHARD)} bytes"),
        ({"files": {SINGLE: SHARD[:100]}}, "truncated inside its header"),
        ({"files": {SINGLE: b""}}, "truncated"),
        ({"files": {SINGLE: b"<!doctype html>"}}, "not a safetensors file"),
        ({"files": {SINGLE: POINTER}}, "Git LFS pointer"),
        ({"files": {"tokenizer.json": POINTER}}, "tokenizer.json is a Git LFS pointer"),
        ({"files": {SINGLE: None, "pytorch_model.bin": b""}}, "pickled"),
        ({"files": {SINGLE: None, "config.json": None, "model.gguf": b""}}, "model.gguf is not a GGUF file"),
        ({"files": {"config.json": None}}, "config.json is missing"),
        ({"files": {"config.json": b"{"}}, "config.json"),
        ({"files": {"config.json": {"model_type": "gpt2"}}}, "'gpt2' is not supported.*`vllm`"),
        ({"files": {INDEX: {"weight_map": {NORM: "../other/model.safetensors"}}}}, "outside"),
        ({"files": {INDEX: {"weight_map": {NORM: str(CHECKPOINTS / "mixtral" / SINGLE)}}}}, "outside"),
        ({"files": {INDEX: {"weight_map": {NORM: "part-2.safetensors"}}}}, "part-2.safetensors is missing"),
        ({"files": {INDEX: {"weight_map": {"stray": SINGLE}}}}, "does not hold it"),
        ({"files": with_header(lambda header: header.pop(NORM))}, f"{NORM} is missing"),
        ({"files": with_header(lambda header: header[NORM].update(shape=[65]))}, "byte range"),
        ({"files": with_header(lambda header: header[EXPERT].update(dtype="I16"))}, "dtype I16.*`vllm`"),
        ({"files": with_header(lambda header: header[EXPERT].update(dtype="F16"))}, "differ in dtype"),
        (
            {"files": extra("model.layers.0.block_sparse_moe.experts.0.w1.weight_packed")},
            "weight_packed has no part.*`vllm`",
        ),
        ({"files": extra("model.layers.0.mlp.experts.0.up_proj.weight_scale_2")}, "weight_scale_2 has no part.*`vllm`"),
        ({"files": extra("model.layers.0.mlp.experts.0.up_proj.weight.absmax")}, "bitsandbytes.*`vllm`"),
        ({"model_type": "deepseek_v41"}, "'deepseek_v41' is not supported.*`vllm`"),
        ({"model_type": "phimoe", "num_local_experts": 0}, "cannot run the attention[^;]*; [^;]*`vllm`"),
        ({"checkpoint": "deepseek_v3", "first_k_dense_replace": 2}, "has no part in the experts.*`vllm`"),
        (
            {"checkpoint": "deepseek_v3", "first_k_dense_replace": 0},
            "layers.0.mlp.experts.0.gate_proj.weight is missing",
        ),
        ({"checkpoint": "gpt_oss_mxfp4", "hidden_size": 80}, "that 32 divides"),
        ({"checkpoint": "gpt_oss_mxfp4", "model_type": "qwen3_moe"}, "down_proj_bias has no part"),
        ({"quantization_config": FP8 | {"weight_block_size": [96, 96]}}, r"weight_block_size \[96, 96\].*`vllm`"),
        ({"quantization_config": FP8 | {"fmt": "e5m2"}}, "fmt 'e5m2'"),
        ({"quantization_config": FP8 | {"activation_scheme": "other"}}, "activation_scheme 'other'"),
        ({"quantization_config": {"quant_method": "compressed-tensors", "format": "marlin-24"}}, "marlin-24"),
        ({"quantization_config": {"quant_method": "compressed-tensors", "format": "float-quantized"}}, "strategy"),
        ({"quantization_config": {"group_size": 64, "bits": 4}}, "quantisation 'mlx'"),
        ({"text_config": {"quantization_config": {"quant_method": "hqq"}}}, "quantisation 'hqq'"),
        ({"files": extra("model.layers.0.block_sparse_moe.experts.0.w1.bias")}, "w1.bias has no part.*vllm"),
        ({"checkpoint": "qwen3_moe_awq", "quantization_config": None}, "AWQ or GPTQ"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"intermediate_size": 113}, r"has shape \[112, 64\], but config.json implies \[113, 64\]"),
        ({"num_local_experts": 9}, "experts.8.w1.weight is missing"),
        ({"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_checkpoint_is_refused_with_its_cause(tmp_path, changes, cause):
    folder = altered(tmp_path / "model", **changes)
    with pytest.raises(BadCheckpoint) as caught:
        read_manifest(folder)
    assert str(caught.value).startswith(f"{folder}: ") and caught.match(f"/model: .*{cause}")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "phimoe"}, "attention of model_type 'phimoe'"),
        ({"files": extra("model.layers.0.self_attn.sinks")}, "sinks has no part"),
        ({"files": with_header(lambda header: header[NORM].update(dtype="I16"))}, "dtype I16"),
        ({"checkpoint": "deepseek_v3", "topk_method": "greedy"}, "topk_method"),
        ({"checkpoint": "deepseek_v3", "scoring_func": "softmax"}, "scoring_func"),
        ({"checkpoint": "deepseek_v3", "moe_layer_freq": 2}, "moe_layer_freq"),
        ({"checkpoint": "glm4_moe", "n_group": 3}, "n_group"),
        ({"checkpoint": "glm4_moe", "n_group": 4, "num_experts_per_tok": 3}, "too few experts"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"rope_type": "linear"}}, "needs `factor`"),
        ({"rope_scaling": {"rope_type": "yarn", "mrope_section": [1]}}, "mrope_section"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_only_the_decoder_cannot_honour_leaves_the_experts_backend(tmp_path, changes, cause):
    manifest = read_manifest(altered(tmp_path / "model", **changes))
    assert manifest.backends == ["experts"] and len(manifest.layout.experts) == manifest.spec.expert_count > 0
    with pytest.raises(BadCheckpoint, match=f"{cause}.*`experts` backend"):
        manifest.check_decoder()


@pytest.mark.parametrize(
    "name",
    [
        "mtp.fc.weight",
        "model.layers.2.x",
        "model.vision_embedder.pos_embedding",
        "model.layers.0.self_attn.rotary_emb.inv_freq",
    ],
)
def test_tensors_that_decoding_never_uses_are_skipped(tmp_path, name):
    assert read_manifest(altered(tmp_path / "model", files=extra(name))).spec.expert_count == 16


@pytest.mark.parametrize(
    "name",
    [
        "lm_head.bias",
        "lm_head.weight_global_scale",
        "model.embed_tokens.weight_scale",
        "model.norm.bias",
        "score.weight",
    ],
)
def test_a_stray_tensor_outside_the_layers_is_refused_by_name(tmp_path, name):
    with pytest.raises(BadCheckpoint, match=f"tensor {name} has no part"):
        read_manifest(altered(tmp_path / "model", files=extra(name))).check_decoder()


@pytest.mark.parametrize("name", ["model.layers.0.mlp.experts.1.up_proj.bias", "other.mlp.experts.0.scale"])
def test_an_experts_companion_counts_though_the_index_leaves_it_out(tmp_path, name):
    folder = altered(tmp_path / "model", "qwen3_moe")
    shard = next(iter(read_manifest(folder).stamps))
    tensors = load_file(folder / shard) | {name: np.zeros(3, np.float32)}
    (folder / shard).unlink()
    save_file(tensors, folder / shard)
    with pytest.raises(BadCheckpoint, match=f"tensor {name} has no part in the experts"):
        read_manifest(folder)


def test_the_index_wins_over_a_second_copy(tmp_path):
    folder = altered(tmp_path / "model", "qwen3_moe", files={SINGLE: SHARD})
    assert read_manifest(folder).layout == read_manifest(CHECKPOINTS / "qwen3_moe").layout


def test_changed_weights_are_noticed(tmp_path):
    folder = altered(tmp_path / "model")
    before = read_manifest(folder)
    assert changed_shard(folder, before.stamps) is None
    (folder / SINGLE).write_bytes(SHARD[:-1] + b"x")
    assert read_manifest(folder).fingerprint != before.fingerprint
    (folder / SINGLE).write_bytes(SHARD[:9000])
    assert changed_shard(folder, before.stamps) == SINGLE
    with pytest.raises(BadCheckpoint, match="inside a tensor"):
        before.weight("expert.15").under(folder).read()
