"""usage: python -m tests.support.hybrid_fixtures LLAMA_CPP_SOURCE

Writes tests/data/hybrids: small random models as llama.cpp's own converter writes them, with transformers' answers.
"""

import json
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

from tests.support.daemons import CHECKPOINTS
from tests.support.hybrids import SMALL, save_hybrid

FOLDER = CHECKPOINTS.parent / "hybrids"
_MAMBA = {
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "num_hidden_layers": 5,
    "layer_norm_epsilon": 0.01,
    "norm_eps": 0.01,
}
CHANGES = {
    "qwen3.5": {},
    "qwen3.5-dense": {},
    "qwen3-next": {},
    "granite": {"mamba_d_head": 16, "mamba_expand": 2, "mamba_n_groups": 2, "mamba_d_conv": 4, "rms_norm_eps": 1e-5},
    "nemotron-latent": _MAMBA | {"n_group": 1, "conv_kernel": 4},
    "nemotron-dense": _MAMBA | {"use_bias": False},
}
"""The converter wants some keys spelt out, and drops a few variants."""


def narrowed(config):
    if "text_config" in config:
        return config | {"text_config": narrowed(config["text_config"])}
    return config | {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "eos_token_id": 257}


def convert(source, folder, path):
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    from conversion.base import ModelBase, TextModel

    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"  # it knows only published tokenizers
    if path.stem == "nemotron-dense":  # the last one. Read through transformers, its config would gain experts.
        ModelBase.load_hparams = staticmethod(lambda *_, **__: json.loads((folder / "config.json").read_text()))
    sys.argv = ["convert", str(folder), "--outtype", "bf16", "--outfile", str(path)]
    sys.argv += ["--no-mtp"] if "qwen" in path.name else []
    runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")


def greedy(model, prompt, count):
    import torch

    tokens, logprobs = list(prompt), []
    for _ in range(count):
        with torch.no_grad():
            best = model(torch.tensor([tokens]), use_cache=False).logits[0, -1].log_softmax(-1).max(-1)
        tokens.append(best.indices.item())
        logprobs.append(round(best.values.item(), 4))
    return {"prompt": prompt, "token_ids": tokens[len(prompt) :], "logprobs": logprobs}


def main(source):
    from tests.support.oracle import load, random_prompt

    FOLDER.mkdir(exist_ok=True)
    answers = {}
    for name, changes in CHANGES.items():
        with tempfile.TemporaryDirectory() as temporary:
            folder, config = Path(temporary), narrowed(SMALL[name] | changes)
            save_hybrid(folder, config, "bfloat16")
            model = load(folder, config)
            (folder / "config.json").write_text(json.dumps(config | {"architectures": [type(model).__name__]}))
            shutil.copy(CHECKPOINTS / "mixtral" / "tokenizer_config.json", folder)
            convert(source, folder, FOLDER / f"{name}.gguf")
            answers[name] = greedy(model, random_prompt(12), 4)
    (FOLDER / "expected.json").write_text(json.dumps(answers) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
