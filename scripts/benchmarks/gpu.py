"""Loading and serving through HTTP, on random weights of Qwen3-30B-A3B's shape. The whole model has 48 layers."""

import argparse
import json
import math
import re
import shutil
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

from scripts.benchmarks.timing import decode_rate, prefill_rate, spread
from tests.support.daemons import CHECKPOINTS, DEVICE, Daemons, wait_for

HIDDEN, WIDTH, EXPERTS, VOCAB = 2048, 768, 128, 151936


def write_checkpoint(folder: Path, layers: int) -> None:
    shapes = {
        "model.embed_tokens.weight": (VOCAB, HIDDEN),
        "lm_head.weight": (VOCAB, HIDDEN),
        "model.norm.weight": (HIDDEN,),
    }
    layer = {
        "input_layernorm.weight": (HIDDEN,),
        "post_attention_layernorm.weight": (HIDDEN,),
        "self_attn.q_proj.weight": (4096, HIDDEN),
        "self_attn.k_proj.weight": (512, HIDDEN),
        "self_attn.v_proj.weight": (512, HIDDEN),
        "self_attn.o_proj.weight": (HIDDEN, 4096),
        "self_attn.q_norm.weight": (128,),
        "self_attn.k_norm.weight": (128,),
        "mlp.gate.weight": (EXPERTS, HIDDEN),
        "mlp.experts.gate_up_proj": (EXPERTS, 2 * WIDTH, HIDDEN),
        "mlp.experts.down_proj": (EXPERTS, HIDDEN, WIDTH),
    }
    shapes |= {f"model.layers.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    # Each tensor is a slice of one pool, since drawing tens of gigabytes would take longer than all the rest.
    rng, text = np.random.default_rng(0), json.dumps(header).encode()
    pool = (0.02 * rng.standard_normal(10_000_019, np.float32)).astype(ml_dtypes.bfloat16).view(np.uint16)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for shape in shapes.values():
            left = math.prod(shape)
            while left:
                part = (
                    np.ones(left, ml_dtypes.bfloat16).view(np.uint16)
                    if len(shape) == 1
                    else pool[rng.integers(10**6) :][:left]
                )
                left -= file.write(part.data) // 2
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "num_experts": EXPERTS, "vocab_size": VOCAB}
    sizes |= {"num_hidden_layers": layers, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    config = json.loads((CHECKPOINTS / "qwen3_moe" / "config.json").read_text()) | sizes | {"num_experts_per_tok": 8}
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(CHECKPOINTS / "qwen3_moe" / "tokenizer.json", folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8, help="each takes 1.25 GB of TMPDIR and of the device")
    parser.add_argument("--device", default=DEVICE if DEVICE != "cpu" else "cuda:0")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Daemons(folder) as daemons:
        (checkpoint := Path(folder) / "random").mkdir()
        write_checkpoint(checkpoint, options.layers)
        daemon = daemons.start(devices=options.device)
        print(f"{daemon.record('workers', 'solo')['devices'][0]['product']}, {options.layers} layers")
        daemon.deploy(checkpoint, kv_cache_bytes=options.layers * 2048 * 32768)
        wait_for(lambda: " runs on " in daemon.log)
        print("first deploy:", re.findall(r"runs on .*", daemon.log)[0])
        for name, measure in {
            "decode, 1 stream": lambda: decode_rate(daemon, 16, 200, VOCAB),
            "decode, 1 stream at 2,048 of context": lambda: decode_rate(daemon, 2048, 200, VOCAB),
            "decode, 32 streams": lambda: decode_rate(daemon, 16, 100, VOCAB, streams=32),
            "prefill, 2,048 tokens": lambda: prefill_rate(daemon, 2048, VOCAB),
        }.items():
            print(f"{name}: {spread((measure() for _ in range(3)), 0)} tokens a second", flush=True)

        daemon.call("DELETE", "/api/v1/models/random")
        wait_for(lambda: not daemon.record("workers", "solo")["devices"][0]["used_bytes"])
        daemon.deploy(checkpoint, backend="experts")
        wait_for(lambda: daemon.log.count(" experts (") == 2)
        seconds = float(re.findall(r"experts \(.*\) in (\S+) s", daemon.log)[1])
        size = options.layers * EXPERTS * 6 * HIDDEN * WIDTH
        print(f"loading experts from the page cache: {size / seconds / 1e9:.1f} GB/s")


if __name__ == "__main__":
    main()
