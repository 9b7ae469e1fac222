"""Reasoning and tool calls through the real client, from a small model that is made to recite an answer."""

import json

import click
import openai
import pytest
from click.testing import CliRunner
from openai.lib.streaming.chat import ChatCompletionStreamState
from tokenizers import Tokenizer

from gpud.cli import main
from tests.support.daemons import CHECKPOINTS
from tests.support.reciter import WORDS, recital

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("get", "now")]
ASKED = [{"role": "user", "content": "Q"}]


@pytest.fixture(scope="module")
def ask(served, reciter):
    with openai.OpenAI(base_url=served.url + "/v1", api_key="unused", max_retries=0) as client:

        def create(words=WORDS, **fields):
            """The one choice, which must be the same when streamed."""
            options = (
                {"model": "reciter", "messages": ASKED, "tools": TOOLS, "max_tokens": 20} | recital(words) | fields
            )
            (choice,), state = client.chat.completions.create(**options).choices, ChatCompletionStreamState()
            for chunk in client.chat.completions.create(**options, stream=True):
                state.handle_chunk(chunk)
            assert summary(state.current_completion_snapshot.choices[0]) == summary(choice)
            return choice

        yield create


def summary(choice):
    message = choice.message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    return getattr(message, "reasoning_content", ""), message.content or "", calls, choice.finish_reason


GET, NOW = ("get", {"city": "Köln"}), ("now", {})


def test_a_round_trip(ask):
    choice = ask()
    assert summary(choice) == ("Hm.", "Wait.", [GET, NOW], "tool_calls")
    first, second = choice.message.tool_calls
    assert first.id != second.id and choice.message.reasoning == "Hm."

    results = [{"role": "tool", "tool_call_id": call.id, "content": call.function.name} for call in (second, first)]
    answer = ask(WORDS[2:3], messages=[*ASKED, choice.message, *results])
    tokenizer = Tokenizer.from_file(str(CHECKPOINTS / "mixtral" / "tokenizer.json"))
    assert tokenizer.decode(answer.prompt_token_ids) == (
        f"{json.dumps(TOOLS)}\nQ;Hm.Wait.get(Köln)now();getfunctions.get:0;nowfunctions.now:1;<think>"
    )
    assert summary(answer) == ("Wait.", "", [], "stop")


def test_the_choice_of_tools(ask):
    assert summary(ask(parallel_tool_calls=False)) == ("Hm.", "Wait.", [GET], "tool_calls")
    assert summary(ask(WORDS[:4], tool_choice="none")) == ("Hm.", "Wait.", [], "stop")
    named = ask(WORDS[7:], tool_choice={"type": "function", "function": {"name": "get"}})
    assert summary(named) == ("", "", [GET], "tool_calls") and named.message.content is None


def test_a_call_that_is_cut_short_is_content(ask):
    assert summary(ask(max_tokens=8)) == ("Hm.", "Wait." + "".join(WORDS[4:8]), [], "length")
    assert summary(ask(max_tokens=9)) == ("Hm.", "Wait.", [GET], "length")


def test_an_answer_that_stops_on_a_call_inside_its_reasoning_gives_the_call(ask):
    words = [WORDS[0], *WORDS[4:9]]
    assert summary(ask(words)) == ("Hm.", "", [GET], "tool_calls")
    assert summary(ask(words[:-1])) == ("Hm.", "", [GET], "tool_calls")
    assert summary(ask(words, max_tokens=len(words))) == ("".join(words), "", [], "length")


@pytest.mark.parametrize("arguments", ['{"city": "Os', "[1]"])
def test_a_conversation_goes_on_after_a_malformed_call(ask, arguments):
    call = {"id": "1", "type": "function", "function": {"name": "get", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "1", "content": "Try again."}
    answer = ask(WORDS[2:3], messages=[*ASKED, {"role": "assistant", "tool_calls": [call]}, result])
    tokenizer = Tokenizer.from_file(str(CHECKPOINTS / "mixtral" / "tokenizer.json"))
    assert f"get({arguments});Try again." in tokenizer.decode(answer.prompt_token_ids)


def test_the_chat_command_dims_reasoning_and_keeps_it_out_of_a_pipe(ask, served):
    arguments = ["chat", "reciter", "Q", "--temperature", "0", "--max-tokens", "30"]
    result = CliRunner().invoke(main, arguments, env={"GPUD_URL": served.url}, color=True)
    body = {"model": "reciter", "messages": ASKED, "temperature": 0, "max_tokens": 30}
    message = served.call("POST", "/v1/chat/completions", body)["choices"][0]["message"]
    assert result.stdout == message["content"] + "\n"
    assert result.stderr.startswith("\x1b[2m") and click.unstyle(result.stderr).strip() == message["reasoning"]
