"""Constrained output through the real client, from a model whose weights are random."""

import json
import re
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from tokenizers import Tokenizer

from tests.support.checkpoints import altered
from tests.support.daemons import CHECKPOINTS
from tests.support.schemas import generated_schema

TEMPLATE = """{# <parameter= #}{% for tool in tools or () %}{{ tool.function | tojson }}{% endfor %}
{% for m in messages %}{{ m.content }}{% endfor %}"""
ASKED = {"model": "random", "messages": [{"role": "user", "content": "Q"}], "max_tokens": 200, "seed": 1}
TOKENS = Tokenizer.from_file(str(CHECKPOINTS / "mixtral" / "tokenizer.json")).get_vocab()
BRIEF = {"logit_bias": {str(TOKENS[sign]): 4 for sign in '"]},'}}


class Verdict(pydantic.BaseModel):
    mood: Literal["good", "bad"]
    stars: int = pydantic.Field(ge=1, le=5)
    word: str = pydantic.Field(max_length=3)


@pytest.fixture(scope="module")
def client(served, tmp_path_factory):
    folder = tmp_path_factory.mktemp("constraints") / "random"
    files = {"chat_template.jinja": TEMPLATE.encode()}
    served.deploy(altered(folder, files=files, max_position_embeddings=1024))
    with openai.OpenAI(base_url=served.url + "/v1", api_key="unused", max_retries=0) as made:
        yield made
    served.call("DELETE", "/api/v1/models/random")


def summary(choice):
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
    return choice.message.content or "", calls, choice.finish_reason


def both_ways(client, **fields):
    """The choices, which must be the same when streamed; and the stream's chunks."""
    choices, state = client.chat.completions.create(**ASKED | fields).choices, ChatCompletionStreamState()
    chunks = list(client.chat.completions.create(**ASKED | fields, stream=True))
    for chunk in chunks:
        state.handle_chunk(chunk)
    assert list(map(summary, state.current_completion_snapshot.choices)) == list(map(summary, choices))
    return choices, chunks


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0, "logprobs": True, "top_logprobs": 3},
        {"top_p": 0.5, "presence_penalty": 1, "extra_body": {"top_k": 50}},
        {"temperature": 2, "logit_bias": {"258": 100}, "extra_body": {"min_p": 0.1, "top_k": 257, "ignore_eos": True}},
    ],
)
def test_the_clients_own_parsing(client, sampling):
    choices = client.chat.completions.parse(**ASKED, **sampling, n=4, response_format=Verdict).choices
    assert [type(choice.message.parsed) for choice in choices] == 4 * [Verdict]


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 30), marks=pytest.mark.slow)])
def test_every_answer_that_ends_by_itself_is_valid(client, seeds):
    ended = 0
    for seed in seeds:
        schema = generated_schema(seed)
        asked = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}
        for choice in both_ways(client, response_format=asked, n=2, seed=seed, **BRIEF)[0]:
            if choice.finish_reason == "stop":
                jsonschema.validate(json.loads(choice.message.content), schema)
                ended += 1
    assert ended >= len(seeds)


@pytest.mark.parametrize(
    "asked, pattern",
    [
        ({"structured_outputs": {"regex": r" é\d{3}"}}, r" é\d{3}"),
        ({"structured_outputs": {"choice": ["a.b", "no"]}}, r"a\.b|no"),
        ({"structured_outputs": {"grammar": 'root ::= "x" [0-9] "y"'}}, r"x\dy"),
        ({"structured_outputs": {"json": '{"type": "boolean"}'}}, "true|false"),
        ({"response_format": {"type": "json_object"}, "logit_bias": {TOKENS["{"]: 90, TOKENS["}"]: 100}}, r"\{\}"),
    ],
)
@pytest.mark.filterwarnings("ignore:deprecated")
def test_each_kind_in_a_chat_and_in_a_completion(client, asked, pattern):
    assert re.fullmatch(pattern, both_ways(client, extra_body=asked)[0][0].message.content)
    for choice in client.completions.create(model="random", prompt=["a", "b"], extra_body=asked).choices:
        assert re.fullmatch(pattern, choice.text) and choice.finish_reason == "stop"


TOOL = {"type": "function", "function": {"name": "judge", "parameters": Verdict.model_json_schema()}}
FORCED = {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}


def test_a_required_call_fits_its_schema_and_streams(client):
    (choice,), chunks = both_ways(client, **FORCED)
    content, [(name, arguments)], reason = summary(choice)
    assert (content, name, reason) == ("", "judge", "tool_calls") and Verdict.model_validate_json(arguments)
    parts = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert len(parts) > 5 and [bool(part.id) for part in parts] == [True] + [False] * (len(parts) - 1)

    for cut in ({"stop": "stars"}, {"max_tokens": choice_tokens(client) - 30}):
        _, [(_, start)], reason = summary(both_ways(client, **FORCED, **cut)[0][0])
        assert arguments.startswith(start) and start != arguments and reason != "tool_calls"


def choice_tokens(client):
    return client.chat.completions.create(**ASKED, **FORCED).usage.completion_tokens


def test_the_other_dialects_stream_the_same_call(client):
    asked = {"model": "random", "tool_choice": {"type": "function", "name": "judge"}, "extra_body": {"seed": 1}}
    asked |= {"input": "Q", "tools": [{"type": "function", **TOOL["function"]}]}
    (call,) = client.responses.create(**asked).output
    events = list(client.responses.create(**asked, stream=True))
    parts = [event.delta for event in events if event.type == "response.function_call_arguments.delta"]
    assert len(parts) > 5 and "".join(parts) == call.arguments == events[-1].response.output[0].arguments

    asked = ASKED | {"tools": [{"name": "judge", "input_schema": Verdict.model_json_schema()}]}
    asked["tool_choice"] = {"type": "tool", "name": "judge"}
    (block,) = client.post("/messages", body=asked, cast_to=object)["content"]
    stream = client.post("/messages", body=asked | {"stream": True}, cast_to=str)
    deltas = [json.loads(data)["delta"] for data in re.findall(r"content_block_delta\ndata: (.*)", stream)]
    assert json.loads("".join(delta["partial_json"] for delta in deltas)) == block["input"]
    assert Verdict(**block["input"]) == Verdict.model_validate_json(call.arguments)
    cut = client.post("/messages", body=asked | {"max_tokens": 30}, cast_to=object)
    assert (cut["stop_reason"], cut["content"][0]["input"]) == ("max_tokens", {})


def test_a_grammar_that_leads_nowhere_ends_only_its_own_request(client):
    dead_end = {"structured_outputs": {"grammar": 'start: "x" "y" never\nnever: never "z"'}}
    with client.chat.completions.create(**ASKED, stream=True, extra_body={"ignore_eos": True}) as other:
        with pytest.raises(openai.BadRequestError, match="grammar: the answer cannot be held to this: no text fits"):
            client.chat.completions.create(**ASKED, extra_body=dead_end)
        assert list(other)[-1].choices[0].finish_reason == "length"


@pytest.mark.parametrize(
    "asked, words",
    [
        ({"response_format": {"type": "json_schema"}}, "needs `json_schema.schema`"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "one constraint"),
        ({"structured_outputs": {"json": "{"}}, "not a JSON object"),
        ({"structured_outputs": {"json": {"items": {"contains": {}}}}}, "structured_outputs.json.items.contains"),
        ({"structured_outputs": {"regex": "a"}, "continue_final_message": True}, "cannot be constrained"),
    ],
)
def test_refusals(client, asked, words):
    with pytest.raises(openai.BadRequestError, match=re.escape(words)):
        client.chat.completions.create(**ASKED, extra_body=asked)
