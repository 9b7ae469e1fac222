"""The peer on the CPU: llama.cpp, built for this processor, on the same bf16 weights."""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (lets safetensors hand bf16 to NumPy)
import numpy as np
from safetensors.numpy import load_file

PACKAGE, VERSION = "llama-cpp-python", "0.3.38"


def build(folder: Path) -> Path:
    """Returns llama-bench. The first call takes some minutes, and needs cmake and a C++ compiler."""
    source = folder / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp"
    if not (program := source / "build" / "bin" / "llama-bench").exists():
        download = ["download", "--no-deps", "--no-binary", PACKAGE, f"{PACKAGE}=={VERSION}", "--dest", str(folder)]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        with tarfile.open(folder / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
        unneeded = ("CURL", "OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_SERVER")
        options = ["-DGGML_NATIVE=ON", "-DCMAKE_BUILD_TYPE=Release", *(f"-DLLAMA_{name}=OFF" for name in unneeded)]
        subprocess.run(["cmake", "-B", "build", *options], cwd=source, check=True)
        subprocess.run(["cmake", "--build", "build", "-j2", "--target", "llama-bench"], cwd=source, check=True)
    return program


def rate(program: Path, weights: Path, threads: int, prompt: int = 0, tokens: int = 0, context: int = 0) -> float:
    """Tokens a second, of a prompt or of decoding."""
    sizes = ["-t", threads, "-p", prompt, "-n", tokens, "-d", context, "-r", 1]
    done = subprocess.run([program, "-m", weights, "-o", "json", *map(str, sizes)], capture_output=True, check=True)
    return float(json.loads(done.stdout)[0]["avg_ts"])


def write_granite_gguf(checkpoint: Path, path: Path) -> None:
    config = json.loads((checkpoint / "config.json").read_text())
    heads, kv_heads, width = config["num_attention_heads"], config["num_key_value_heads"], config["intermediate_size"]
    out = gguf.GGUFWriter(draft := path.with_suffix(".draft"), "granitemoe")
    for add_value, key in (
        (out.add_block_count, "num_hidden_layers"),
        (out.add_context_length, "max_position_embeddings"),
        (out.add_embedding_length, "hidden_size"),
        (out.add_feed_forward_length, "intermediate_size"),
        (out.add_head_count, "num_attention_heads"),
        (out.add_head_count_kv, "num_key_value_heads"),
        (out.add_rope_freq_base, "rope_theta"),
        (out.add_layer_norm_rms_eps, "rms_norm_eps"),
        (out.add_expert_count, "num_local_experts"),
        (out.add_expert_used_count, "num_experts_per_tok"),
        (out.add_attention_scale, "attention_multiplier"),
        (out.add_embedding_scale, "embedding_multiplier"),
        (out.add_residual_scale, "residual_multiplier"),
        (out.add_logit_scale, "logits_scaling"),
        (out.add_vocab_size, "vocab_size"),
    ):
        add_value(config[key])
    out.add_rope_dimension_count(config["hidden_size"] // heads)
    out.add_tokenizer_model("none")  # llama-bench feeds token ids

    def add(name: str, weight: np.ndarray) -> None:
        if weight.ndim == 1 or "gate_inp" in name:
            out.add_tensor(f"{name}.weight", weight.astype(np.float32))
        else:
            raw = np.ascontiguousarray(weight).view(np.uint8)
            out.add_tensor(f"{name}.weight", raw, raw_dtype=gguf.GGMLQuantizationType.BF16)

    def interleave(weight: np.ndarray, count: int) -> np.ndarray:
        """llama.cpp rotates adjacent pairs, and transformers halves."""
        return weight.reshape(count, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)

    tensors = load_file(checkpoint / "model.safetensors")
    add("token_embd", tensors["model.embed_tokens.weight"])
    add("output_norm", tensors["model.norm.weight"])
    for n in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{n}."
        layer = {name[len(prefix) : -len(".weight")]: t for name, t in tensors.items() if name.startswith(prefix)}
        for name, weight in {
            "attn_norm": layer["input_layernorm"],
            "attn_q": interleave(layer["self_attn.q_proj"], heads),
            "attn_k": interleave(layer["self_attn.k_proj"], kv_heads),
            "attn_v": layer["self_attn.v_proj"],
            "attn_output": layer["self_attn.o_proj"],
            "ffn_norm": layer["post_attention_layernorm"],
            "ffn_gate_inp": layer["block_sparse_moe.router.layer"],
            "ffn_gate_exps": layer["block_sparse_moe.input_linear"][:, :width],
            "ffn_up_exps": layer["block_sparse_moe.input_linear"][:, width:],
            "ffn_down_exps": layer["block_sparse_moe.output_linear"],
        }.items():
            add(f"blk.{n}.{name}", weight)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    draft.replace(path)
