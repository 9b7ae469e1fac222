"""Writes a checkpoint of Qwen3-30B-A3B's shape with random weights. The whole model has 48 layers."""

import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np

from gpud.checkpoint.shards import INDEX
from tests.support.daemons import CHECKPOINTS

HIDDEN, WIDTH, EXPERTS, TOP_K, VOCAB = 2048, 768, 128, 8, 151936
EXPERT_BYTES = 6 * HIDDEN * WIDTH
KV_BYTES = 2048
"""Of one token in one layer."""
_BF16, _SPREAD = ml_dtypes.bfloat16, 0.02
_LOUD = 2048
"""Embeddings are so many times larger than other weights, so that the token alone decides its experts."""
_LAYER = {
    "input_layernorm": (HIDDEN,),
    "post_attention_layernorm": (HIDDEN,),
    "self_attn.q_proj": (4096, HIDDEN),
    "self_attn.k_proj": (512, HIDDEN),
    "self_attn.v_proj": (512, HIDDEN),
    "self_attn.o_proj": (HIDDEN, 4096),
    "self_attn.q_norm": (128,),
    "self_attn.k_norm": (128,),
    "mlp.gate": (EXPERTS, HIDDEN),
}

Shapes = dict[str, tuple[int, ...]]


def expert_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("experts-*.safetensors"))


def write_checkpoint(folder: Path, layers: int, hollow: bool = False) -> None:
    """Tokens go to all experts alike. `hollow` files have only their headers, and then a hole."""
    shards: dict[str, Shapes] = {
        "embedding": {"model.embed_tokens.weight": (VOCAB, HIDDEN)},
        "head": {"lm_head.weight": (VOCAB, HIDDEN), "model.norm.weight": (HIDDEN,)},
    }
    for n in range(layers):
        shards[f"dense-{n:02}"] = {f"model.layers.{n}.{name}.weight": shape for name, shape in _LAYER.items()}
        shards[f"experts-{n:02}"] = {
            f"model.layers.{n}.mlp.experts.gate_up_proj": (EXPERTS, 2 * WIDTH, HIDDEN),
            f"model.layers.{n}.mlp.experts.down_proj": (EXPERTS, HIDDEN, WIDTH),
        }
    folder.mkdir()
    writer = _Writer(hollow)
    with ThreadPoolExecutor() as pool:
        list(pool.map(writer.write, [folder / f"{name}.safetensors" for name in shards], shards.values()))
    files = {tensor: f"{name}.safetensors" for name, shapes in shards.items() for tensor in shapes}
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "num_experts": EXPERTS, "vocab_size": VOCAB}
    sizes |= {"num_hidden_layers": layers, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    config = json.loads((CHECKPOINTS / "qwen3_moe" / "config.json").read_text()) | sizes
    (folder / "config.json").write_text(json.dumps(config | {"num_experts_per_tok": TOP_K}))
    shutil.copy(CHECKPOINTS / "qwen3_moe" / "tokenizer.json", folder)


class _Writer:
    def __init__(self, hollow: bool) -> None:
        self._hollow = hollow
        # Matrices are slices of one pool, since drawing tens of gigabytes would take longer than all the rest.
        self._pool = (_SPREAD * np.random.default_rng(0).standard_normal(5_000_000, np.float32)).astype(_BF16)

    def write(self, path: Path, shapes: Shapes) -> None:
        header, end = {}, 0
        for name, shape in shapes.items():
            header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
        text, rng = json.dumps(header).encode(), np.random.default_rng(list(path.name.encode()))
        with path.open("wb") as file:
            file.write((len(text) + -len(text) % 8).to_bytes(8, "little") + text + b" " * (-len(text) % 8))
            if self._hollow:
                file.truncate(file.tell() + end)
                return
            for name, shape in shapes.items():
                left = math.prod(shape)
                while left:
                    part = self._pool[rng.integers(10**6) :][: min(left, 1024 * HIDDEN)]
                    left -= file.write(self._shaped(name, part).view(np.uint8).data) // 2

    def _shaped(self, name: str, part: np.ndarray) -> np.ndarray:
        if "norm" in name:
            return np.ones_like(part)
        return part * _BF16(_LOUD) if "embed_tokens" in name else part
