"""Config entries and checkpoints for outside engines."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
import psutil

FAKE = [sys.executable, "-S", str(Path(__file__).with_name("fake_engine.py")), "{path}", "--port", "{port}"]


def write_config(path, **entries):
    def value(field):
        pairs = (
            ", ".join(f"{key} = {json.dumps(text)}" for key, text in field.items()) if isinstance(field, dict) else ""
        )
        return f"{{{pairs}}}" if isinstance(field, dict) else json.dumps(field)

    tables = (
        f'[backends."{name}"]\n' + "".join(f"{key} = {value(field)}\n" for key, field in entry.items())
        for name, entry in entries.items()
    )
    path.write_text("".join(tables))
    return path


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def write_gguf(path):
    """A dense Llama with random weights: 2 layers, 2 KV heads of 16, and a context of 512."""
    hidden, width, random = 64, 128, np.random.default_rng(0)
    letters = [*"▁abcdefghijklmnopqrstuvwxyz"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *letters]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(512)
    writer.add_embedding_length(hidden)
    writer.add_block_count(2)
    writer.add_feed_forward_length(width)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types([2, 3, 3, *[6] * 256, *[1] * len(letters)])
    writer.add_chat_template("{% for message in messages %}{{ message.content }} {% endfor %}")
    shapes = {"attn_q": (hidden, hidden), "attn_k": (32, hidden), "attn_v": (32, hidden)}
    shapes |= {"attn_output": (hidden, hidden), "attn_norm": (hidden,), "ffn_norm": (hidden,)}
    shapes |= {"ffn_gate": (width, hidden), "ffn_up": (width, hidden), "ffn_down": (hidden, width)}
    shapes = {f"blk.{layer}.{name}": shape for layer in range(2) for name, shape in shapes.items()}
    shapes |= {"token_embd": (len(tokens), hidden), "output_norm": (hidden,), "output": (len(tokens), hidden)}
    for name, shape in shapes.items():
        weight = random.normal(size=shape).astype(np.float32)
        if name == "output":  # so that only letters come out, and every token is text
            weight[: -len(letters)] = 0
            weight *= 4
        writer.add_tensor(f"{name}.weight", weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
