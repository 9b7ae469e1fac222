"""A tokenizer from a tiktoken vocabulary."""

import base64
import json
import unicodedata

import pytest

from gpud.checkpoint.gguf.header import read_header
from gpud.checkpoint.manifest import read_manifest
from gpud.engine.text.tiktoken import BYTE_OF
from gpud.engine.text.tokenizer import Tokenizer
from gpud.errors import BadCheckpoint
from tests.support.checkpoints import altered
from tests.support.llama_source import source

TOKENS = [*(bytes([n]) for n in range(256)), b"bc", b"ab", b"abc", b"12", b"1234", "世".encode() + b"a", b"xyz"]
ADDED = {300: {"content": "[EOS]", "special": True}, 305: {"content": "<think>", "special": False}}


def files(tokens=TOKENS, added=ADDED):
    lines = "".join(f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    return {"tiktoken.model": lines, "tokenizer_config.json": json.dumps({"added_tokens_decoder": added})}


def test_a_checkpoint_merges_by_rank_within_its_familys_pieces(tmp_path):
    own = {name: text.encode() for name, text in files().items()} | {"tokenizer.json": None}
    manifest = read_manifest(altered(tmp_path / "kimi", "deepseek_v3", own, model_type="kimi_k2"))
    kimi = Tokenizer(manifest.texts, (), manifest.spec.family)
    tokens = kimi.encode("abcab1234世a\nxyz<think>[EOS]")
    assert tokens == [258, 257, 259, *b"34", *"世a\n".encode(), 262, 305, 300]
    assert kimi.decode(tokens) == "abcab1234世a\nxyz<think>"
    assert Tokenizer(files(), (), "qwen4_moe").encode("12世a") == [*b"12", 261]


@pytest.mark.parametrize(
    ("given", "family", "cause"),
    [
        (files(), "mixtral", "how model_type 'mixtral' cuts a text"),
        (files(added={}), "kimi_k25", "its special tokens"),
        (files(TOKENS[:100]), "kimi_k25", "truncated"),
        (files([*TOKENS, b"a" * 2000]), "kimi_k25", "over 1024 bytes"),
        (files() | {"tiktoken.model": "YQ== 0\n<html>\n"}, "kimi_k25", "line 2"),
    ],
)
def test_what_cannot_be_known_is_refused(given, family, cause):
    with pytest.raises(BadCheckpoint, match=cause):
        Tokenizer(given, (), family)


@pytest.mark.slow
def test_qwens_real_vocabulary_gives_llama_cpps_tokens():
    path = source() / "models" / "ggml-vocab-qwen35.gguf"
    with path.open("rb") as stream:
        keys = read_header(stream, path.name).metadata
    kinds = zip(keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.token_type"], strict=True)
    ordinary = [bytes(map(BYTE_OF.get, token)) for token, kind in kinds if kind == 1]
    tokenizer = Tokenizer(files(ordinary, {len(ordinary): ADDED[300]}), (), "qwen4_moe")
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    wanted = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    # Unlike Qwen's own tokenizer, llama.cpp does not compose accents.
    cases = {text: ids for text, ids in zip(texts, wanted, strict=True) if unicodedata.is_normalized("NFC", text)}
    assert len(cases) > 40 and {text: tokenizer.encode(text) for text in cases} == cases
