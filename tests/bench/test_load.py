import gzip
import itertools
import json

import numpy as np
import pytest

from gpud.bench.load import questions, schedule
from gpud.bench.sharegpt import read_openings
from gpud.errors import Invalid
from tests.bench.target import make_order
from tests.support.daemons import CHECKPOINTS

TOKENIZER = (CHECKPOINTS / "qwen3_moe" / "tokenizer.json").read_text()  # a token for each byte


def talk(*turns):
    return {"id": "x", "conversations": [{"from": speaker, "value": text} for speaker, text in turns]}


TALKS = [
    talk(("human", "Où?"), ("gpt", "Here."), ("human", "More"), ("gpt", "No")),
    talk(("system", "Be brief"), ("gpt", "Hello"), ("User ", "Two\u2028lines"), ("assistant", "Yes")),
    talk(),
    talk(("human", "Unanswered")),
]
OPENINGS = [("Où?", "Here."), ("Two\u2028lines", "Yes"), ("Unanswered", "")]
LINES = [json.dumps(entry, ensure_ascii=False) for entry in TALKS]


def asked(count, dataset=b"", tokenizer=TOKENIZER, **fields):
    return list(itertools.islice(questions(make_order(tokenizer=tokenizer, **fields), dataset), count))


def test_the_default_schedule_is_ten_a_second():
    assert schedule(make_order(total_requests=4).benchmark) == [0, 0.1, 0.2, 0.3]


def test_poisson_gaps_are_exponential_and_seeded():
    one, same, other = (
        schedule(make_order(arrival="poisson", request_rate=50, total_requests=20000, seed=n).benchmark)
        for n in (1, 1, 2)
    )
    assert one == same != other and one[0] == 0
    assert (np.diff(one).mean(), np.diff(one).std()) == pytest.approx((0.02, 0.02), rel=0.03)


@pytest.mark.parametrize("tokenizer", [TOKENIZER, None], ids=["tokenizer", "none"])
def test_random_prompts_are_exact_seeded_and_share_no_start(tokenizer):
    one, same, other = (asked(250, tokenizer=tokenizer, input_tokens=9, output_tokens=4, seed=n) for n in (5, 5, 6))
    assert one == same != other
    assert {(len(prompt), most) for prompt, most in one} == {(9, 4)}
    assert len({prompt[0] for prompt, _ in one}) == 250


def test_random_prompts_hold_no_special_token():
    used = {token for prompt, _ in asked(100) for token in prompt}
    assert len(used) == 256 and not used & {token["id"] for token in json.loads(TOKENIZER)["added_tokens"]}


@pytest.mark.parametrize(
    ("fields", "lengths"),
    [
        ({}, (128, 128)),
        ({"context": 100}, (50, 50)),
        ({"context": 100, "input_tokens": 90}, (90, 10)),
        ({"context": 100, "output_tokens": 90}, (10, 90)),
        ({"context": 4096, "profile": "Long context"}, (3968, 128)),
    ],
)
def test_lengths_that_are_left_out_fit_the_context(fields, lengths):
    benchmark = make_order(**fields).benchmark
    assert (benchmark.input_tokens, benchmark.output_tokens) == lengths


@pytest.mark.parametrize(
    "data",
    [
        json.dumps(TALKS).encode(),
        json.dumps(TALKS, indent=2, ensure_ascii=False).encode("utf-8-sig"),
        json.dumps(TALKS, ensure_ascii=False).encode("utf-16"),
        "\n".join(LINES).encode(),
        ("\r\n\r\n".join(LINES) + "\r\n").encode("utf-8-sig"),
        b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
        "\n".join(json.dumps(entry, indent=2) for entry in TALKS).encode(),
    ],
)
def test_sharegpt_as_people_save_it(data):
    assert read_openings(data) == OPENINGS


def test_half_an_emoji_is_replaced():
    assert read_openings(json.dumps(talk(("human", "cut \ud83d"))).encode()) == [("cut \ufffd", "")]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "no conversation"),
        (json.dumps(TALKS).encode()[:-1], "neither JSON nor JSON Lines"),
        (f"{LINES[0]}\n{{oops\n".encode(), "line 2 column 2"),
        (f'{LINES[0]}\n{{"prompt": "x"}}'.encode(), "entry 2 is not a conversation"),
        (b'[{"conversations": [{"from": "human", "value": 3}]}]', "entry 1 is not a conversation"),
        (json.dumps([TALKS[0], talk(("Mensch", "x"))]).encode(), "a turn from 'mensch'"),
        (LINES[0].encode("cp1252"), "save it as UTF-8"),
        (gzip.compress(LINES[0].encode(), mtime=1), "unpack it"),
        (b"[" * 100_000, "neither JSON nor JSON Lines"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (LINES[3].encode(), "set output_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_dataset_is_named_with_the_cause(data, cause):
    with pytest.raises(Invalid, match=f"^dataset talks.json: .*{cause}"):
        asked(1, data, dataset_path="talks.json")


def test_conversations_take_their_answers_lengths_and_repeat():
    found = asked(4, json.dumps(TALKS).encode(), dataset_path="x")
    assert found[:2] == found[2:] and sorted(found[:2]) == [("Où?", 5), ("Two\u2028lines", 3)]


def test_conversations_that_are_too_long_are_left_out():
    data = json.dumps(TALKS).encode()
    assert set(asked(3, data, dataset_path="x", context=10)) == {("Où?", 5)}
    assert set(asked(3, data, dataset_path="x", input_tokens=10, output_tokens=7)) == {("Où?", 7), ("Unanswered", 7)}
    with pytest.raises(Invalid, match=r"none of its 3 conversations fits the model's context \(5 tokens\)"):
        asked(1, data, dataset_path="x", context=5)
