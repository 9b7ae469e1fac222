"""Turns a transformers checkpoint into GGUF as llama.cpp's converter would, and makes random quantised tensors."""

import json
import re
import shutil

import gguf
import numpy as np
from gguf import MODEL_ARCH, GGMLQuantizationType

from gpud.checkpoint.shards import read_tensors
from gpud.formats.format import STORED
from tests.support.daemons import CHECKPOINTS
from tests.support.quantised import E2M1, write_tensors

ARCHITECTURES = {
    "deepseek_v3": MODEL_ARCH.DEEPSEEK2,
    "glm4_moe": MODEL_ARCH.GLM4_MOE,
    "gpt_oss": MODEL_ARCH.GPT_OSS,
    "granitemoe": MODEL_ARCH.GRANITE_MOE,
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
        self.metadata = own | _vocabulary()
        self.tensors = {name: (array, "F32") for name, array in _rearranged(self._config, self._originals).items()}
        """Name -> (floats or bytes, type)."""

    def quantise(self, kinds, twin_folder):
        """Matrices get random weights in each of `kinds` in turn. The twin is the same model as plain safetensors."""
        rng, sizes = np.random.default_rng(0), [array.size for array in self._originals.values()]
        twin = np.concatenate([array.reshape(-1) for array in self._originals.values()])

        def like_originals(flat):
            parts = zip(self._originals.items(), np.split(flat, np.cumsum(sizes)), strict=False)
            return {name: part.reshape(array.shape) for (name, array), part in parts}

        places = _rearranged(self._config, like_originals(np.arange(twin.size)))
        matrices = [name for name in places if re.search(r"(?<!norm|inks|_inp)\.weight", name) and "inp_" not in name]
        for n, name in enumerate(matrices):
            kind, (array, _) = kinds[n % len(kinds)], self.tensors[name]
            if array.shape[-1] % gguf.GGML_QUANT_SIZES[GGMLQuantizationType[kind]][0] == 0:
                data, twin[places[name]] = random_blocks(rng, kind, array.shape, array.std())
                self.tensors[name] = data, kind
        twin_folder.mkdir()
        for file in ("config.json", "tokenizer.json"):
            shutil.copyfile(self._folder / file, twin_folder / file)
        write_tensors(twin_folder / "model.safetensors", like_originals(twin))
        return self

    def write(self, path, tensors_per_part=0):
        """Returns the first part."""
        writer = gguf.GGUFWriter(path, self.architecture, split_max_tensors=tensors_per_part)
        for key, value in self.metadata.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, (array, kind) in self.tensors.items():
            writer.add_tensor(name, np.ascontiguousarray(array), raw_dtype=GGMLQuantizationType[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]


def _read_floats(folder):
    arrays = {
        name: np.frombuffer(tensor.span.under(folder).read(), STORED[tensor.dtype]).reshape(tensor.shape)
        for name, tensor in read_tensors(folder).items()
    }
    for name in [name.removesuffix("_blocks") for name in arrays if name.endswith("_blocks")]:
        codes, powers = arrays.pop(f"{name}_blocks"), arrays.pop(f"{name}_scales").astype(int) - 127
        values = E2M1[np.stack([codes & 15, codes >> 4], -1)] * 2.0 ** powers[..., None, None]
        arrays[name] = values.reshape(*codes.shape[:2], -1).swapaxes(1, 2)
    return {name: array.astype(np.float32) for name, array in arrays.items()}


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


def _vocabulary():
    tokenizer = json.loads((CHECKPOINTS / "mixtral" / "tokenizer.json").read_text())
    plain, added = list(tokenizer["model"]["vocab"])[:256], [token["content"] for token in tokenizer["added_tokens"]]
    template = json.loads((CHECKPOINTS / "mixtral" / "tokenizer_config.json").read_text())["chat_template"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": plain + added,
        "tokenizer.ggml.token_type": [1] * len(plain) + [3] * len(added),
        "tokenizer.ggml.eos_token_id": 258,
        "tokenizer.chat_template": template,
    }


def _rearranged(config, originals):
    """It only moves numbers about, so it also tells where each one came from."""
    family, arrays, experts = config["model_type"], {}, {}
    names = gguf.get_tensor_name_map(ARCHITECTURES[family], config["num_hidden_layers"])
    for name, array in originals.items():
        layer = int(match[1]) if (match := re.search(r"layers\.(\d+)", name)) else 0
        block, leaf = f"blk.{layer}", "bias" if name.endswith("bias") else "weight"
        if layer >= config["num_hidden_layers"]:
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
            if family in ("granitemoe", "mixtral") and re.search("[qk]_proj", name):
                heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
                array = array.reshape(heads, 2, -1, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
            spelt = name.replace("correction_bias", "correction.bias").replace("sinks", "sinks.weight")
            if family in ("glm4_moe", "gpt_oss") and "post_attention" in name:
                arrays[f"{block}.post_attention_norm.weight"] = array
            else:
                arrays[names.get_name(spelt, try_suffixes=(".weight", ".bias"))] = array
    return arrays | {name: np.stack([each[n] for n in sorted(each)]) for name, each in experts.items()}
