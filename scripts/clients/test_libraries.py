"""Client libraries and agent frameworks, with their default settings."""

import json
import os

import anthropic
import openai
import pytest
from pydantic import BaseModel
from tokenizers import Tokenizer

MODEL = "granite"
CAPITAL = "What is the capital of Norway? Give the city and its country."
WEATHER = "What is the weather in Oslo right now? Call the get_weather tool."
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_weather", "description": "Get the current weather in a city."}
FORECAST = "It is 17 degrees and sunny."


class Place(BaseModel):
    city: str
    country: str


def user(text):
    return [{"role": "user", "content": text}]


def recording_tool():
    cities = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        cities.append(city)
        return FORECAST

    return get_weather, cities


def test_openai_parse():
    client = openai.OpenAI()
    chat = client.chat.completions.parse(model=MODEL, messages=user(CAPITAL), response_format=Place)
    response = client.responses.parse(model=MODEL, input=CAPITAL, text_format=Place)
    assert "Oslo" in chat.choices[0].message.parsed.city and "Oslo" in response.output_parsed.city


def test_openai_suffix():
    """This model has the markers, but fills no gap well. So only its prompt is checked."""
    options = {"prompt": "a = ", "suffix": " + 1", "max_tokens": 1, "extra_body": {"return_token_ids": True}}
    (choice,) = openai.OpenAI().completions.create(model=MODEL, **options).choices
    tokenizer = Tokenizer.from_file(f"{os.environ['MODEL']}/tokenizer.json")
    assert tokenizer.decode(choice.prompt_token_ids, False) == "<fim_prefix>a = <fim_suffix> + 1<fim_middle>"
    assert tokenizer.decode(choice.prompt_token_ids) == "a =  + 1"


def test_openai_responses_stream_with_a_tool(until_it_calls):
    client, tools = openai.OpenAI(), [{"type": "function", "parameters": SCHEMA, **TOOL}]

    def respond(items):
        with client.responses.stream(model=MODEL, input=items, tools=tools) as stream:
            return stream.get_final_response()

    def attempt():
        output = respond(user(WEATHER)).output
        calls = [item for item in output if item.type == "function_call"]
        if not calls or "Oslo" not in json.loads(calls[0].arguments).values():
            return False
        results = [{"type": "function_call_output", "call_id": call.call_id, "output": FORECAST} for call in calls]
        return "17" in respond([*user(WEATHER), *output, *results]).output_text

    until_it_calls(attempt)


def test_anthropic_stream_count_prefill_and_parse():
    client, asked = anthropic.Anthropic(), {"model": MODEL, "messages": user(CAPITAL)}
    with client.messages.stream(**asked, max_tokens=10**6) as stream:
        text, message = "".join(stream.text_stream), stream.get_final_message()
    assert "Oslo" in text and (message.content[0].text, message.stop_reason) == (text, "end_turn")
    prompt_tokens = message.usage.input_tokens + message.usage.cache_read_input_tokens
    assert client.messages.count_tokens(**asked).input_tokens == prompt_tokens
    begun = [*user(CAPITAL), {"role": "assistant", "content": "The capital of Norway is"}]
    assert "Oslo" in client.messages.create(model=MODEL, messages=begun, max_tokens=8).content[0].text
    assert "Oslo" in client.messages.parse(**asked, max_tokens=200, output_format=Place).parsed_output.city


def test_anthropic_tool_loop(until_it_calls):
    def attempt():
        tool, cities = recording_tool()
        runner = anthropic.Anthropic().beta.messages.tool_runner(
            model=MODEL, max_tokens=1024, messages=user(WEATHER), tools=[anthropic.beta_tool(tool)]
        )
        last = runner.until_done()
        return "Oslo" in cities and "17" in last.content[0].text

    until_it_calls(attempt)


@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
def test_pydantic_ai(provider, until_it_calls):
    from pydantic_ai import Agent

    assert "Oslo" in Agent(f"{provider}:{MODEL}", output_type=Place).run_sync(CAPITAL).output.city

    def attempt():
        tool, cities = recording_tool()
        answer = Agent(f"{provider}:{MODEL}", tools=[tool]).run_sync(WEATHER).output
        return "Oslo" in cities and "17" in answer

    until_it_calls(attempt)


def test_openai_agents(until_it_calls):
    from agents import Agent, Runner, function_tool

    assert "Oslo" in Runner.run_sync(Agent("places", model=MODEL, output_type=Place), CAPITAL).final_output.city

    def attempt():
        tool, cities = recording_tool()
        answer = Runner.run_sync(Agent("weather", model=MODEL, tools=[function_tool(tool)]), WEATHER).final_output
        return "Oslo" in cities and "17" in answer

    until_it_calls(attempt)


def test_langchain_structured_output():
    from langchain_openai import ChatOpenAI

    assert "Oslo" in ChatOpenAI(model=MODEL).with_structured_output(Place).invoke(CAPITAL).city


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_litellm(provider):
    import litellm

    model = f"{provider}/{MODEL}"
    chunks = litellm.completion(model, user(CAPITAL), stream=True)
    assert "Oslo" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    reply = litellm.completion(model, user(CAPITAL), response_format=Place)
    assert "Oslo" in Place.model_validate_json(reply.choices[0].message.content).city
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(model, user("word " * 40000))
