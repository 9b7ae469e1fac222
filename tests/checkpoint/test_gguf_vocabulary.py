"""Tokenizers that are built from GGUF metadata."""

import pytest

from gpud.checkpoint.gguf.vocabulary import derive_texts
from gpud.engine.text.tiktoken import BYTE_OF
from gpud.engine.text.tokenizer import Tokenizer
from gpud.errors import BadCheckpoint

SPELLING = {byte: character for character, byte in BYTE_OF.items()}
TEXT = "It's getHTTP  12345 中文abc!\n/x"


def build(tokens, types, architecture="llama", others=None, **keys):
    keys = {"tokens": tokens, "token_type": types} | keys
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    texts = derive_texts({"general.architecture": architecture} | metadata | (others or {}), len(tokens))
    return Tokenizer(texts, ())


def merging_everything(pre, architecture="llama"):
    """Each stretch of TEXT is a token, so only the pre-tokenizer cuts it."""
    spelt = "".join(SPELLING[byte] for byte in TEXT.encode())
    longer = sorted({spelt[a:b] for b in range(len(spelt) + 1) for a in range(b - 1)}, key=lambda t: (len(t), t))
    merges = [f"{token[:n]} {token[n:]}" for token in longer for n in range(1, len(token))]
    tokens = [*BYTE_OF, *longer]
    return build(tokens, [1] * len(tokens), architecture, model="gpt2", pre=pre, merges=merges)


@pytest.mark.parametrize(
    ("pre", "architecture", "pieces"),
    [
        ("gpt-2", "llama", "It|'s| getHTTP| | 12345| 中文abc|!|\n|/|x"),
        ("olmo", "olmoe", "It|'s| getHTTP| | 12345| 中文abc|!|\n|/|x"),
        ("refact", "llama", "It|'s| getHTTP|  |1|2|3|4|5| 中文abc|!|\n|/|x"),
        ("refact", "granitemoe", "It|'s| getHTTP| | 12345| 中文abc|!|\n|/|x"),
        ("qwen2", "qwen3moe", "It|'s| getHTTP| | |1|2|3|4|5| 中文abc|!\n|/x"),
        ("glm4", "glm4moe", "It|'s| getHTTP| | |123|45| 中文abc|!\n|/x"),
        ("llama-bpe", "llama", "It|'s| getHTTP| | |123|45| 中文abc|!\n|/x"),
        ("dbrx", "granitehybrid", "It|'s| getHTTP| | |123|45| 中文abc|!\n|/x"),
        ("deepseek-r1-qwen", "qwen2", "It|'s| getHTTP| | |1|2|3|4|5| 中文abc|!\n|/x"),
        ("pixtral", "nemotron_h_moe", "It|'s| get|HTTP| | |1|2|3|4|5| 中文abc|!\n/|x"),
        ("gpt-4o", "gpt-oss", "It's| get|HTTP| | |123|45| 中文abc|!\n/|x"),
        ("tekken", "llama", "It|'s| get|HTTP| | |1|2|3|4|5| 中文abc|!\n/|x"),
        ("kimi-k2", "deepseek2", "It's| get|HTTP| | |123|45| |中文|abc|!\n|/x"),
        ("deepseek-v3", "deepseek2", "It|'s| getHTTP|  |123|45| |中文|abc|!\n|/x"),
    ],
)
def test_where_each_pre_tokenizer_cuts(pre, architecture, pieces):
    tokenizer = merging_everything(pre, architecture)
    assert "|".join(tokenizer.decode([token]) for token in tokenizer.encode(TEXT)) == pieces


def test_sentence_piece_merges_by_score_and_falls_back_to_bytes():
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc", "▁a"]
    scores = [0.0] * 9 + [-2.0, -1.0, -3.0]
    tokenizer = build(tokens, [2, 3, 3, 6, 6] + [1] * 7, model="llama", scores=scores, bos_token_id=1, eos_token_id=2)
    ids = tokenizer.encode("abc é")
    assert [tokens[n] for n in ids] == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert (tokenizer.decode(ids), tokenizer.eos_tokens) == ("abc é", {2})


def test_added_tokens_end_tokens_and_sampling_defaults():
    tokens = [*BYTE_OF, "[PAD256]", "<think>", "<|user|>", "<|endoftext|>", "<|end|>", "<stop>"]
    sampling = {"general.sampling.temp": 0.699999988079071, "general.sampling.top_k": 20}
    ends = {"eos_token_id": 261, "eot_token_id": 258}
    tokenizer = build(tokens, [1] * 256 + [5, 4, 3, 3, 3, 3], others=sampling, model="gpt2", pre="qwen2", **ends)
    assert tokenizer.encode("<think><|user|><stop>") == [257, 258, 261]
    assert tokenizer.decode([256, 257, 258]) == "<think>"
    assert tokenizer.eos_tokens == {258, 259, 261}
    assert (tokenizer.defaults.temperature, tokenizer.defaults.top_k) == (0.7, 20)
    assert tokenizer.decode(tokenizer.encode("e\u0301")) == "é"


def test_suppressed_tokens_become_a_generation_default():
    tokenizer = build([*BYTE_OF], [1] * 256, model="gpt2", pre="qwen2", suppress_tokens=[7, 5])
    assert tokenizer.defaults.suppress_tokens == [7, 5]


def test_a_vocabulary_without_its_merges():
    with pytest.raises(BadCheckpoint, match="merges is missing"):
        build([*BYTE_OF, "ab"], [1] * 257, model="gpt2", pre="qwen2")
