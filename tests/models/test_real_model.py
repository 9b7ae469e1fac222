"""The default model gives transformers' answers. The first run downloads its 2.7 GB."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.daemons import DATA, DEVICE, GRANITE, Daemons

pytestmark = pytest.mark.slow

NAME = GRANITE.split("/")[1]
CASES = json.loads((DATA / "granite" / "greedy.json").read_text())["cases"]


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    with Daemons(tmp_path_factory.mktemp("granite")) as made:
        daemon = made.start(devices=f"{DEVICE}=4GiB")
        assert len(daemon.deploy(GRANITE)["revision"]) == 40
        yield daemon


def check(granite, case):
    choice = granite.check_greedy(NAME, case)
    assert choice["text"] == case["completion"]
    print(
        f"worst logprob error: {np.abs(np.subtract(choice['logprobs']['token_logprobs'], case['logprobs'])).max():.4f}"
    )


def test_alone(granite):
    for case in CASES:
        check(granite, case)


def test_in_a_batch_with_other_requests(granite):
    endless = {"prompt": "Once upon a time", "n": 3, "max_tokens": 2000, "ignore_eos": True, "stream": True}
    long = {"prompt": list(range(1000, 1600)), "max_tokens": 2}
    with granite.post("/v1/completions", endless, stream=True) as stream, ThreadPoolExecutor(len(CASES) + 1) as pool:
        assert stream.ok
        other = pool.submit(granite.call, "POST", "/v1/completions", long)
        list(pool.map(lambda case: check(granite, case), CASES))
        assert other.result()["usage"]["prompt_tokens"] == 600


def test_a_chat_ends_by_itself(granite):
    messages = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
    body = {"messages": messages, "temperature": 0, "max_tokens": 100}
    (choice,) = granite.call("POST", "/v1/chat/completions", body)["choices"]
    assert "Paris" in choice["message"]["content"] and choice["finish_reason"] == "stop"


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_client_completes_a_tool_call_round_trip(granite, stream):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    weather = {"name": "get_weather", "description": "Get the current weather in a city", "parameters": city}
    options = {"model": NAME, "tools": [{"type": "function", "function": weather}], "temperature": 0, "max_tokens": 60}

    def ask(messages, **fields):
        reply = client.chat.completions.create(messages=messages, stream=stream, **options, **fields)
        if not stream:
            return reply.choices[0]
        state = ChatCompletionStreamState()
        for chunk in reply:
            state.handle_chunk(chunk)
        return state.get_final_completion().choices[0]

    with openai.OpenAI(base_url=granite.url + "/v1", api_key="unused", max_retries=0) as client:
        messages = [{"role": "user", "content": "What is the weather in Boston right now?"}]
        for choice in ("required", {"type": "function", "function": {"name": "get_weather"}}, "auto"):
            asked = ask(messages, tool_choice=choice)
            assert asked.finish_reason == "tool_calls", asked
            (call,) = asked.message.tool_calls
            assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Boston"})
        result = {"role": "tool", "tool_call_id": call.id, "content": '{"temperature": "17 C", "sky": "cloudy"}'}
        answer = ask([*messages, asked.message, result])
    assert "17" in answer.message.content and (answer.finish_reason, answer.message.tool_calls) == ("stop", None)


def test_a_required_call_is_to_a_tool_that_exists(granite):
    """Left to itself, this model calls a function that is named after the city."""
    fields = {"city": {"type": "string"}, "country": {"type": "string"}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    body = {"messages": [{"role": "user", "content": "What is the capital of Norway?"}], "temperature": 0}
    body |= {"tools": [{"function": {"name": "final_result", "parameters": schema}}], "tool_choice": "required"}
    (choice,) = granite.call("POST", "/v1/chat/completions", body | {"max_tokens": 80})["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert call["function"]["name"] == "final_result"
    assert json.loads(call["function"]["arguments"]) == {"city": "Oslo", "country": "Norway"}
