"""Checkpoints for outside engines."""

import json
import shutil

import pytest

from gpud.checkpoint.external import checkpoint
from gpud.checkpoint.external.checkpoint import ExternalCheckpoint, choose_gguf, read_external
from gpud.checkpoint.external.source import parse_external_source
from gpud.errors import BadCheckpoint
from tests.support.daemons import CHECKPOINTS
from tests.support.engines import write_gguf

BOTH = ("safetensors", "gguf")
SPLIT = [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
NAMES = ["README.md", "m-Q4_K.gguf", "m-Q4_K_M.gguf", "m.f16.gguf", "m-BF16.gguf", "mmproj-f16.gguf", *SPLIT[::-1]]


@pytest.mark.parametrize(
    ("names", "choice", "formats", "chosen"),
    [
        (NAMES, "q4_k", BOTH, ["m-Q4_K.gguf"]),
        (NAMES, "F16", BOTH, ["m.f16.gguf"]),
        (NAMES, "Q8_0", BOTH, SPLIT),
        (NAMES, SPLIT[1], BOTH, SPLIT),
        (["m.gguf", "mmproj.gguf", "imatrix.gguf"], "", BOTH, ["m.gguf"]),
        (["m-MTP-Q8_0.gguf", "MTP/mtp-m-Q8_0.gguf", "eagle3-m-Q8_0.gguf"], "Q8_0", BOTH, ["m-MTP-Q8_0.gguf"]),
        (["m.gguf", "model.safetensors"], "", BOTH, []),
        (["m.gguf", "model.safetensors"], "", ["gguf"], ["m.gguf"]),
        (NAMES, "", BOTH, "choose one .*m-Q4_K.gguf"),
        (NAMES, "Q2_K", BOTH, "choose one"),
        (SPLIT[:1], "", BOTH, "part .*00002-of-00002.gguf is missing"),
        (NAMES, "", ["safetensors"], "takes only safetensors, and the source has GGUF"),
        (["model.safetensors"], "", ["gguf"], "takes gguf, and the source has no such weights"),
    ],
)
def test_one_model_is_chosen(names, choice, formats, chosen):
    if isinstance(chosen, str):
        with pytest.raises(BadCheckpoint, match=chosen):
            choose_gguf(names, choice, formats)
    else:
        assert choose_gguf(names, choice, formats) == chosen


@pytest.mark.parametrize(
    ("text", "stored", "name"),
    [
        ("org/m-GGUF:Q4_K_M", "org/m-GGUF:Q4_K_M", "m-GGUF"),
        ("org/m@v1:a.gguf", "org/m@v1:a.gguf", "a"),
        ("org/m/Q8/a-00001-of-00002.gguf", "org/m:Q8/a-00001-of-00002.gguf", "a"),
        ("https://huggingface.co/org/m/resolve/main/a.gguf?download=true", "org/m@main:a.gguf", "a"),
        ("https://huggingface.co/org/m", "org/m", "m"),
    ],
)
def test_sources_as_people_write_them(text, stored, name):
    source = parse_external_source(text)
    assert (str(source), source.default_name) == (stored, name)


def test_a_gguf_gives_its_sizes_or_its_fault(tmp_path):
    data = (path := write_gguf(tmp_path / "a: model.gguf")).read_bytes()
    found, stamps = read_external(*parse_external_source(str(path)), BOTH)
    assert (found, list(stamps)) == (
        ExternalCheckpoint("gguf", path.name, len(data), 2, 2 * 2 * 2 * 16 * 2, 512),
        [path.name],
    )
    for broken, cause in ((data[:500], "truncated"), (b"version https://git-lfs", "Git LFS"), (b"", "not a GGUF")):
        path.write_bytes(broken)
        with pytest.raises(BadCheckpoint, match=cause):
            read_external(tmp_path, "", BOTH)


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        ({"num_attention_heads": 8, "num_key_value_heads": 2, "hidden_size": 512}, (2, 3 * 2 * 128 * 2, 4096)),
        ({"text_config": {"num_attention_heads": 4, "head_dim": 16, "max_position_embeddings": 99}}, (4, 768, 99)),
        ({"num_attention_heads": 8, "kv_lora_rank": 512, "qk_rope_head_dim": 64}, (1, 3 * 576 * 2, 4096)),
        ({"num_attention_heads": "many", "head_dim": None}, (1, 1, 4096)),
    ],
)
def test_any_architecture_is_sized(tmp_path, monkeypatch, config, sizes):
    weights = shutil.copy(CHECKPOINTS / "qwen3_moe_awq" / "model.safetensors", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"num_hidden_layers": 3} | config))
    (tmp_path / "pytorch_model.bin").write_text("a second copy")
    found, stamps = read_external(tmp_path, "", BOTH)
    assert (found.kv_heads, found.kv_token_bytes, found.max_context) == sizes
    assert stamps.keys() == {"config.json", "model.safetensors"}
    monkeypatch.setattr(checkpoint, "PIECE_BYTES", 1000)
    pieces = [piece.under(tmp_path) for _, file, piece in checkpoint.pieces(stamps) if file == "model.safetensors"]
    with open(weights, "rb") as stream:
        assert b"".join(chunk for piece in pieces for chunk in piece.chunks()) == stream.read()
