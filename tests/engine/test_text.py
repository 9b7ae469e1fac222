"""The tokenizer, and the detokenizer that streams its text."""

import itertools
import json

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models

from gpud.engine.text.detokenizer import Detokenizer
from gpud.engine.text.tokenizer import Tokenizer
from gpud.errors import BadCheckpoint, Invalid
from tests.support.daemons import CHECKPOINTS
from tests.support.properties import STEADY

TOKENIZER = {"tokenizer.json": (CHECKPOINTS / "mixtral" / "tokenizer.json").read_text()}
LETTERS = "ab é€🙂"


@settings(STEADY, max_examples=300)
@given(st.text(LETTERS, min_size=1), st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=3), st.data())
def test_the_text_does_not_depend_on_how_tokens_cut_it(text, stops, data):
    raw = text.encode()
    cuts = sorted({0, len(raw)} | data.draw(st.sets(st.integers(0, len(raw)))))
    pieces = [raw[start:end] for start, end in itertools.pairwise(cuts)]
    detokenizer = Detokenizer(lambda tokens: b"".join(pieces[n] for n in tokens).decode(errors="replace"), [], stops)
    written = ""
    for n in range(len(pieces)):
        written += detokenizer.add(n, last=n == len(pieces) - 1)
        if detokenizer.stopped:
            break
    found = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    assert (written, detokenizer.stopped) == (text[: min(found)[1]] if found else text, bool(found))


@pytest.mark.parametrize("prompt", ["▁a", "<0xE2> <0x82> <0xAC> <0xE2> <0x82> <0xAC>"])
def test_sentencepiece_keeps_the_space_after_the_prompt(prompt):
    vocabulary = {piece: n for n, piece in enumerate(["▁a", "<0xE2>", "<0x82>", "<0xAC>"])}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    text = Tokenizer({"tokenizer.json": tokenizer.to_str()}, ())
    detokenizer = Detokenizer(text.decode, [vocabulary[piece] for piece in prompt.split()], ())
    assert [detokenizer.add(token, last=False) for token in (0, 1, 2, 3, 0)] == [" a", "", "", "€", " a"]
    assert b"".join(map(text.token_bytes, range(4))) == " a€".encode()


def test_what_a_template_changes_is_gone_by_the_next_prompt():
    chat, messages = Tokenizer(TOKENIZER, (), chat_template="{{ messages.append(1) or messages }}").chat(), []
    assert [chat.render(messages, {}) for _ in range(2)] == ["[1]", "[1]"] and messages == []


def test_a_missing_tokenizer_is_explained():
    with pytest.raises(BadCheckpoint, match=r"tokenizer\.json is missing.*save_pretrained"):
        Tokenizer({}, ())


def test_the_models_template_comes_first_and_gpuds_own_last():
    def prompt(files, *arguments):
        return Tokenizer(files, (), *arguments).chat(with_tools=True).render([], {})

    bare = {"tokenizer.json": TOKENIZER["tokenizer.json"]}
    assert prompt(bare, "qwen4_moe_text").endswith("<|im_start|>assistant\n<think>\n")
    assert prompt(bare | {"chat_template.jinja": "its own"}, "qwen4_moe") == "its own"
    assert prompt(bare | {"chat_template.jinja": "its own"}, "qwen4_moe", "given") == "given"


def test_tools_choose_the_template_for_them():
    templates = [{"name": name, "template": name} for name in ("rag", "tool_use", "default")]
    text = Tokenizer(TOKENIZER | {"tokenizer_config.json": json.dumps({"chat_template": templates})}, ())
    assert [text.chat(with_tools).render([], {}) for with_tools in (False, True)] == ["default", "tool_use"]


def test_every_file_may_name_an_end_token():
    files = {"generation_config.json": '{"eos_token_id": [1, 2]}'}
    files["tokenizer_config.json"] = '{"eos_token": {"content": "<|end|>"}, "model_max_length": Infinity}'
    assert Tokenizer(TOKENIZER | files, [3]).eos_tokens == {1, 2, 3, 258}


@pytest.mark.parametrize("config", ["{}", '{"eos_token": null}', '{"eos_token": {}}'])
def test_an_end_token_that_is_not_named_is_not_the_word_none(config):
    tokenizer = tokenizers.Tokenizer(models.BPE({"a": 0, "None": 1, "</s>": 2}, []))
    assert Tokenizer({"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": config}, [2]).eos_tokens == {2}


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "refuses these messages: roles must alternate"),
        ([{"name": "default", "template": "{% if %}"}], "the chat template failed"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_runs_in_a_sandbox_and_its_failure_is_explained(template, cause):
    text = Tokenizer(TOKENIZER | {"tokenizer_config.json": json.dumps({"chat_template": template})}, ())
    with pytest.raises(Invalid, match=cause):
        text.chat().render([], {})


@pytest.mark.parametrize("pieces", [[b"\xff"] * 500, [b"\xe2", *[b"\x82\xac\xe2"] * 500, b"\x82\xac"]])
def test_tokens_that_never_end_a_character_are_decoded_a_few_at_a_time(pieces):
    def decode(tokens):
        assert len(tokens) < 50
        return b"".join(pieces[n] for n in tokens).decode(errors="replace")

    detokenizer = Detokenizer(decode, [], ())
    texts = [detokenizer.add(n, last=n == len(pieces) - 1) for n in range(len(pieces))]
    assert "".join(texts) == b"".join(pieces).decode(errors="replace")


def test_a_huge_text_is_judged_by_small_pieces_of_its_start(monkeypatch):
    tokenizer, sizes = Tokenizer(TOKENIZER, ()), []
    encode = tokenizer._encode
    monkeypatch.setattr(
        tokenizer, "_encode", lambda text, **options: sizes.append(len(text)) or encode(text, **options)
    )
    assert tokenizer.is_far_longer("a" * 10**7, 20_000) and max(sizes) < 20_000 and sum(sizes) < 60_000
    assert not tokenizer.is_far_longer("<|end|>" * 1000, 1000)
