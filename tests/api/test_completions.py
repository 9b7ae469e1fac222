"""What evaluation harnesses, code editors and agents expect of /v1 beyond a plain answer."""

import json
from types import SimpleNamespace

import anthropic
import numpy as np
import pytest
from tokenizers import Tokenizer

from gpud.engine.text.fill_in import fill_in_prompt
from tests.support.daemons import CHECKPOINTS, LOGPROB_TOLERANCE, expected

GREEDY = expected("mixtral")["greedy"]
TOKENIZER = Tokenizer.from_file(str(CHECKPOINTS / "mixtral" / "tokenizer.json"))
SCORED = {"model": "mixtral", "echo": True, "logprobs": 1, "temperature": 0, "return_token_ids": True}


def test_a_prompt_is_scored_as_the_reference_scores_it(served):
    prompt, count = GREEDY["prompt"] + GREEDY["token_ids"][:-1], len(GREEDY["token_ids"])
    reply = served.call("POST", "/v1/completions", SCORED | {"prompt": [prompt, [7]], "max_tokens": 1})
    choice, short = reply["choices"]
    scores, likeliest = choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"]
    assert (len(scores), scores[0], likeliest[0]) == (len(prompt) + 1, None, None)
    assert np.abs(np.subtract(scores[-count:], GREEDY["logprobs"])).max() <= LOGPROB_TOLERANCE
    is_greedy = [score == max(top.values()) for score, top in zip(scores[1:], likeliest[1:], strict=True)]
    assert all(is_greedy[-count:]) and not all(is_greedy)
    assert choice["token_ids"] == GREEDY["token_ids"][-1:] and len(short["logprobs"]["tokens"]) == 2
    assert reply["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_a_cached_prompt_is_scored_too_streamed_or_not(served, max_tokens):
    text = "Grüße, " * 9
    body = SCORED | {"prompt": text, "max_tokens": max_tokens, "n": 2, "logit_bias": {"33": 100}}
    reply = served.call("POST", "/v1/completions", body)
    lines = served.post("/v1/completions", body | {"stream": True}).iter_lines()
    parts = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith(b"data: {")]
    assert reply["usage"]["completion_tokens"] == 2 * max_tokens
    for whole in reply["choices"]:
        own, logprobs = [part for part in parts if part["index"] == whole["index"]], whole["logprobs"]
        assert "".join(part["text"] for part in own) == whole["text"] == text + TOKENIZER.decode([33] * max_tokens)
        assert own[-1]["finish_reason"] == whole["finish_reason"] == "length"
        assert [token for part in own for token in part["token_ids"]] == whole["token_ids"] == [33] * max_tokens
        assert [part["logprobs"]["text_offset"][0] for part in own] == logprobs["text_offset"]
        assert logprobs["text_offset"][-1] == len(whole["text"]) - 1
        streamed = [part["logprobs"]["token_logprobs"][0] for part in own]
        assert streamed[1:] == pytest.approx(logprobs["token_logprobs"][1:], abs=LOGPROB_TOLERANCE)


def test_the_final_message_is_continued(served):
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "So"}]
    body = {"model": "mixtral", "messages": messages, "continue_final_message": True, "max_tokens": 1}
    (choice,) = served.call("POST", "/v1/chat/completions", body | {"return_token_ids": True})["choices"]
    assert TOKENIZER.decode(choice["prompt_token_ids"], False) == "<|start|>user\nQ<|end|>\n<|start|>assistant\nSo"
    assert served.post("/v1/chat/completions", body | {"add_generation_prompt": True}).status_code == 400


@pytest.mark.parametrize(
    ("markers", "prompt"),
    [
        (["<fim_prefix>", "<fim_middle>", "<fim_suffix>"], "<fim_prefix>{a<fim_suffix>{prefix}<fim_middle>"),
        (["<|fim_prefix|>", "[PREFIX]", "[SUFFIX]"], "[SUFFIX]{prefix}[PREFIX]{a"),
    ],
)
def test_a_gap_is_marked_as_the_tokenizer_has_it(markers, prompt):
    tokenizer = SimpleNamespace(token_id={marker: token for token, marker in enumerate(markers)}.get)
    assert fill_in_prompt(tokenizer, "{a", "{prefix}") == prompt


@pytest.mark.parametrize(
    ("route", "fields", "code", "param"),
    [
        ("completions", {"prompt": "x" * 5000}, "context_length_exceeded", "prompt"),
        ("completions", {"prompt": "x", "max_tokens": 5000}, "context_length_exceeded", "prompt"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": "x" * 50000}]},
            "context_length_exceeded",
            "messages",
        ),
        ("chat/completions", {"messages": [{"role": "robot"}]}, None, "messages[0].role"),
        ("completions", {"prompt": "x", "model": "absent"}, "model_not_found", "model"),
        ("completions", {"prompt": "x", "suffix": "y"}, None, "suffix"),
        ("embeddings", {"input": "x"}, None, "model"),
    ],
)
def test_an_error_has_a_code_and_a_param(served, route, fields, code, param):
    error = served.post(f"/v1/{route}", {"model": "mixtral"} | fields).json()["error"]
    assert (error.get("code"), error["param"]) == (code, param)


def test_a_model_shows_its_context(served):
    model = served.call("GET", "/v1/models/mixtral")
    assert model["max_model_len"] == model["context_length"] == 4096
    assert anthropic.types.ModelInfo.model_validate(model).max_input_tokens == 4096
