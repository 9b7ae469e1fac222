"""Turns a transformers checkpoint into GGUF as llama.cpp's converter would, and makes random quantised tensors."""

import json
import re
import shutil

import gguf
import numpy as np
from gguf import MODEL_ARCH, GGMLQuantizationType, GGUFValueType

from gpud.checkpoint.shards import read_tensors
from gpud.formats.format import STORED
from tests.support.daemons import CHECKPOINTS
from tests.support.oracle import NEW_TOKENS, Oracle, load, random_prompt, save_random
from tests.support.quantised import E2M1, write_tensors

INT8_TOLERANCE = 0.3
"""Of a logprob. Rounding costs these random models 0.04 to 0.19, since their heads are sharp."""
BF16 = STORED["BF16"]
ARCHITECTURES = {
    "deepseek_v3": MODEL_ARCH.DEEPSEEK2,
    "glm4_moe": MODEL_ARCH.GLM4_MOE,
    "gpt_oss": MODEL_ARCH.GPT_OSS,
    "granitemoe": MODEL_ARCH.GRANITE_MOE,
    "llama": MODEL_ARCH.LLAMA,
    "qwen2": MODEL_ARCH.QWEN2,
    "qwen3": MODEL_ARCH.QWEN3,
    "mixtral": MODEL_ARCH.LLAMA,
    "olmoe": MODEL_ARCH.OLMOE,
    "qwen2_moe": MODEL_ARCH.QWEN2MOE,
    "qwen3_moe": MODEL_ARCH.QWEN3MOE,
}
_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    "first_k_dense_replace": "leading_dense_block_count",
    "kv_lora_rank": "attention.kv_lora_rank",
    "q_lora_rank": "attention.q_lora_rank",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "rope_theta": "rope.freq_base",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
}
_FACTORS = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208}
"""Where a block's fp16 factor is, if not at its start."""
_OFFSETS = {"Q4_1": -7.5, "Q5_1": -15.5, "Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}
"""A second factor follows the first. At this ratio the weights are centred on 0."""


def random_blocks(rng, kind, shape, deviation=1.0):
    """(bytes, float32 values). All bytes are random but the factors."""
    weights, size = gguf.GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    blocks = rng.integers(256, size=(np.prod(shape) // weights, size), dtype=np.uint8)
    spread = rng.uniform(0.5, 1.5, (len(blocks), 1))

    def with_factors(scale):
        if kind == "MXFP4":
            blocks[:, :1] = np.rint(127 + np.log2(scale * spread))
        else:
            factors = (scale * spread * ([1, _OFFSETS[kind]] if kind in _OFFSETS else [1])).astype(np.float16)
            blocks[:, _FACTORS.get(kind, 0) :][:, : factors[0].nbytes] = factors.view(np.uint8)
        return gguf.dequantize(blocks, GGMLQuantizationType[kind])

    values = with_factors(deviation / with_factors(1.0).std())
    return blocks.reshape(*shape[:-1], -1), values.reshape(shape)


class Converted:
    """A model's GGUF metadata and tensors, which a test may change before it writes them."""

    def __init__(self, checkpoint):
        self._folder = CHECKPOINTS / checkpoint
        self._config = json.loads((self._folder / "config.json").read_text())
        self._originals = _read_floats(self._folder)
        self.architecture = gguf.MODEL_ARCH_NAMES[ARCHITECTURES[self._config["model_type"]]]
        own = {f"{self.architecture}.{key}": value for key, value in _settings(self._config).items()}
        self.metadata = own | _vocabulary(self._folder, self._config)
        self.tensors = {
            name: (array, "BF16") if _is_matrix(name) and array.dtype == BF16 else (array.astype(np.float32), "F32")
            for name, array in _rearranged(self._config, self._originals).items()
        }
        """Name -> (floats or bytes, type)."""

    def quantise(self, kinds, twin_folder):
        """Matrices get random weights in each of `kinds` in turn. The twin is the same model as plain safetensors."""
        rng, sizes = np.random.default_rng(0), [array.size for array in self._originals.values()]
        twin = np.concatenate([array.reshape(-1) for array in self._originals.values()], dtype=np.float32)

        def like_originals(flat):
            parts = zip(self._originals.items(), np.split(flat, np.cumsum(sizes)), strict=False)
            return {name: part.reshape(array.shape) for (name, array), part in parts}

        places = _rearranged(self._config, like_originals(np.arange(twin.size)))
        for n, name in enumerate(filter(_is_matrix, places)):
            kind, (array, _) = kinds[n % len(kinds)], self.tensors[name]
            if array.shape[-1] % gguf.GGML_QUANT_SIZES[GGMLQuantizationType[kind]][0] == 0:
                data, twin[places[name]] = random_blocks(rng, kind, array.shape, array.astype(float).std())
                self.tensors[name] = data, kind
        twin_folder.mkdir()
        for file in ("config.json", "tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(self._folder / file, twin_folder / file)
        write_tensors(twin_folder / "model.safetensors", like_originals(twin))
        return self

    def write(self, path, tensors_per_part=0):
        """Returns the first part."""
        writer = gguf.GGUFWriter(path, self.architecture, split_max_tensors=tensors_per_part)
        for key, value in self.metadata.items():
            is_size = type(value) is int and value >= 0  # llama.cpp takes no signed one
            writer.add_key_value(key, value, GGUFValueType.UINT32 if is_size else GGUFValueType.get_type(value))
        for name, (array, kind) in self.tensors.items():
            data = np.ascontiguousarray(array)
            writer.add_tensor(
                name, data.view(np.uint8) if kind == "BF16" else data, raw_dtype=GGMLQuantizationType[kind]
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]


def twins(folder, checkpoint, kinds, **changes):
    """A random model wide enough for any type, as GGUF, and an oracle that runs its dequantised twin.

    Each token picks every expert, or the rounding of activations would now and then change the choice.
    """
    config = json.loads((CHECKPOINTS / checkpoint / "config.json").read_text())
    config.pop("quantization_config", None)
    if "model_type" in changes:  # a dense relative
        config = {key: value for key, value in config.items() if not re.search("expert|moe|architectures", key)}
    widths = ("hidden_size", "intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size")
    counts = ("num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok")
    sizes = dict.fromkeys(widths, 256) | dict.fromkeys(counts, 4) | {"n_group": 1, "kv_lora_rank": 32}
    (original := folder / "original").mkdir()
    save_random(original, config | {key: size for key, size in sizes.items() if key in config} | changes, "bfloat16")
    shutil.copyfile(CHECKPOINTS / checkpoint / "tokenizer_config.json", original / "tokenizer_config.json")
    return Converted(original).quantise(kinds, folder / "twin"), Oracle(load(folder / "twin"))


def check_twin(daemon, name, oracle):
    """As `Oracle.check`, where activations are rounded to int8."""
    prompt = random_prompt(40)
    body = {"model": name, "prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
    (choice,) = daemon.call("POST", "/v1/completions", body | {"logprobs": 0, "return_token_ids": True})["choices"]
    reference = oracle.logprobs(*prompt, *choice["token_ids"][:-1])
    chosen = reference[range(NEW_TOKENS), choice["token_ids"]]
    worst = np.abs(chosen - choice["logprobs"]["token_logprobs"]).max()
    print(f"worst logprob error: {worst:.5f}")
    assert worst <= INT8_TOLERANCE and (reference.max(1) - chosen).max() <= INT8_TOLERANCE


def _is_matrix(name):
    """Of those that llama.cpp would quantise."""
    return name.endswith(".weight") and not re.search("norm|sinks|gate_inp", name)


def _read_floats(folder):
    arrays = {
        name: np.memmap(folder / tensor.span.file, STORED[tensor.dtype], "r", tensor.span.offset, tensor.shape)
        for name, tensor in read_tensors(folder).items()
    }
    for name in [name.removesuffix("_blocks") for name in arrays if name.endswith("_blocks")]:
        codes, powers = arrays.pop(f"{name}_blocks"), arrays.pop(f"{name}_scales").astype(int) - 127
        values = E2M1[np.stack([codes & 15, codes >> 4], -1)] * 2.0 ** powers[..., None, None]
        arrays[name] = values.reshape(*codes.shape[:2], -1).swapaxes(1, 2).astype(BF16)
    return arrays


def _settings(config):
    family, config = config["model_type"], config | (config.get("rope_parameters") or {})
    keys = {key: config[name] for name, key in _KEYS.items() if config.get(name)}
    if config.get("rope_type", "default") != "default":
        keys["rope.scaling.type"] = config["rope_type"]
    if family in ("deepseek_v3", "glm4_moe"):
        keys |= {"expert_gating_func": 2, "expert_weights_norm": config["norm_topk_prob"]}
    if family == "deepseek_v3":
        rank, rotary = config["kv_lora_rank"], config["qk_rope_head_dim"]
        keys |= {"attention.head_count_kv": 1, "attention.key_length": rank + rotary, "attention.value_length": rank}
        keys |= {"attention.key_length_mla": config["qk_nope_head_dim"] + rotary, "rope.dimension_count": rotary}
        keys["attention.value_length_mla"] = config["v_head_dim"]
        keys["rope.scaling.yarn_log_multiplier"] = 0.1 * config.get("mscale_all_dim", 0)
    if family == "glm4_moe":
        keys["rope.dimension_count"] = int(config["head_dim"] * config["partial_rotary_factor"])
        keys |= {"nextn_predict_layers": 1, "block_count": keys["block_count"] + 1}
    if family == "gpt_oss":
        keys["attention.sliding_window"] = config["sliding_window"]
        keys["expert_feed_forward_length"] = config["intermediate_size"]
    return keys


def _vocabulary(folder, config):
    """Of a byte-level tokenizer."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    added = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    tokens = {n: token for token, n in tokenizer["model"]["vocab"].items()} | added
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "refact" if config["model_type"] == "granitemoe" else "gpt-2",
        "tokenizer.ggml.tokens": [tokens[n] for n in range(len(tokens))],
        "tokenizer.ggml.token_type": [3 if n in added else 1 for n in range(len(tokens))],
        "tokenizer.ggml.eos_token_id": config["eos_token_id"],
        "tokenizer.chat_template": json.loads((folder / "tokenizer_config.json").read_text())["chat_template"],
    } | ({"tokenizer.ggml.merges": merges} if merges else {})


def _rearranged(config, originals):
    """It only moves numbers about, so it also tells where each one came from."""
    family, arrays, experts = config["model_type"], {}, {}
    names = gguf.get_tensor_name_map(ARCHITECTURES[family], config["num_hidden_layers"])
    for name, array in originals.items():
        layer = int(match[1]) if (match := re.search(r"layers\.(\d+)", name)) else 0
        block, leaf = f"blk.{layer}", "bias" if name.endswith("bias") else "weight"
        if layer >= config["num_hidden_layers"]:
            if family == "glm4_moe":  # DeepSeek's layer that predicts further tokens is dropped
                arrays[f"{block}.nextn.enorm.weight"] = array.reshape(-1)[:32]
        elif match := re.search(r"experts\.(\d+)\.(gate|up|down|w\d)", name):
            part = {"w1": "gate", "w3": "up", "w2": "down"}.get(match[2], match[2])
            experts.setdefault(f"{block}.ffn_{part}_exps.weight", {})[int(match[1])] = array
        elif "experts.gate_up_proj" in name or "input_linear" in name:
            if family == "gpt_oss":
                rows = array if leaf == "bias" else array.swapaxes(1, 2)
            gate, up = (rows[:, ::2], rows[:, 1::2]) if family == "gpt_oss" else np.split(array, 2, axis=1)
            arrays |= {f"{block}.ffn_gate_exps.{leaf}": gate, f"{block}.ffn_up_exps.{leaf}": up}
        elif ".experts.down_proj" in name or "output_linear" in name:
            arrays[f"{block}.ffn_down_exps.{leaf}"] = array.swapaxes(1, -1) if family == "gpt_oss" else array
        elif "kv_b_proj" in name:
            heads = array.reshape(config["num_attention_heads"], -1, array.shape[-1])
            keys, values = np.split(heads, [config["qk_nope_head_dim"]], axis=1)
            arrays |= {f"{block}.attn_k_b.weight": keys.swapaxes(1, 2), f"{block}.attn_v_b.weight": values}
        else:
            if family in ("granitemoe", "llama", "mixtral") and re.search("[qk]_proj", name):
                heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
                array = array.reshape(heads, 2, -1, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
            spelt = name.replace("correction_bias", "correction.bias").replace("sinks", "sinks.weight")
            if family in ("glm4_moe", "gpt_oss") and "post_attention" in name:
                arrays[f"{block}.post_attention_norm.weight"] = array
            else:
                arrays[names.get_name(spelt, try_suffixes=(".weight", ".bias"))] = array
    return arrays | {name: np.stack([each[n] for n in sorted(each)]) for name, each in experts.items()}
