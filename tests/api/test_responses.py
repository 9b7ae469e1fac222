"""/v1/responses: through the real client, against its types, and with what Codex sends."""

import json

import openai
import pytest
from openai.types import responses
from pydantic import TypeAdapter

from gpud.api.inference.responses.dialect import ResponseDialect
from gpud.engine.constraints.kinds import JsonSchema
from gpud.engine.sampling.sampler import Sampling
from gpud.errors import Invalid, Unavailable
from tests.support.daemons import DATA
from tests.support.reciter import WORDS, steering

TOOLS = [{"type": "function", "name": name} for name in ("get", "now")]
GET, NOW = ("function_call", "get", '{"city": "Köln"}'), ("function_call", "now", "{}")
THOUGHT, SAID = ("reasoning", "Hm."), ("message", "Wait.")
EVENT = TypeAdapter(responses.ResponseStreamEvent)


def parsed(**fields):
    return ResponseDialect().parse({"model": "m", "input": "Q"} | fields, Sampling()).generation


def events_in(text):
    return [json.loads(line.removeprefix("data: ")) for line in text.splitlines() if line.startswith("data: ")]


def summary(item):
    if item.type in ("message", "reasoning"):
        return item.type, item.content[0].text
    return item.type, getattr(item, "name", None), item.input if item.type == "custom_tool_call" else item.arguments


@pytest.fixture(scope="module")
def respond(served, reciter):
    def create(words=WORDS, **fields):
        """The response and a summary of its output, which must be the same when streamed."""
        body = {"model": "reciter", "input": "Q", "tools": TOOLS} | steering(words) | fields
        whole = responses.Response.model_validate(served.call("POST", "/v1/responses", body), strict=True)
        sent = events_in(served.post("/v1/responses", body | {"stream": True}).text)
        events = [EVENT.validate_python(event, strict=True) for event in sent]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        done = [event.item for event in events if event.type == "response.output_item.done"]
        assert done == events[-1].response.output and events[-1].type == f"response.{whole.status}"
        assert [(summary(item), item.to_dict()["status"]) for item in done] == [
            (summary(item), item.to_dict()["status"]) for item in whole.output
        ]
        for item in (item for item in done if item.type != "tool_search_call"):
            deltas = (event for event in events if event.type.endswith(".delta") and event.item_id == item.id)
            assert "".join(event.delta for event in deltas) == summary(item)[-1]
        assert events[-1].response.usage.output_tokens_details == whole.usage.output_tokens_details
        return whole, [summary(item) for item in whole.output]

    return create


def test_reasoning_text_and_calls(respond):
    response, output = respond(metadata={"a": "b"})
    assert output == [THOUGHT, SAID, GET, NOW] and (response.status, response.metadata) == ("completed", {"a": "b"})
    usage = response.usage
    assert (usage.output_tokens, usage.output_tokens_details.reasoning_tokens) == (11, 1)
    assert usage.total_tokens == usage.input_tokens + 11
    assert respond(parallel_tool_calls=False)[1] == [THOUGHT, SAID, GET]
    assert respond(WORDS[:3], max_output_tokens=10**9)[1] == [THOUGHT, SAID]
    response, output = respond(max_output_tokens=3)
    assert output == [THOUGHT, SAID] and response.incomplete_details.reason == "max_output_tokens"
    assert [item.status for item in response.output] == ["completed", "incomplete"]


def test_the_clients_stream_and_its_output_sent_back(served, reciter):
    options = {"model": "reciter", "tools": TOOLS, "include": ["reasoning.encrypted_content"], "extra_body": steering()}
    with openai.OpenAI(base_url=served.url + "/v1", api_key="unused") as client:
        with client.responses.stream(input="Q", **options) as stream:
            output = [item.model_dump() for item in stream.get_final_response().output]
        with pytest.raises(openai.BadRequestError, match="stores nothing") as refusal:
            client.responses.create(input="Q", previous_response_id="resp_1", **options)
    assert refusal.value.param == "previous_response_id"
    result = {"type": "function_call_output", "call_id": output[2]["call_id"], "output": "R"}
    for reasoning in (output[0], output[0] | {"content": None}):
        answer, told = parsed(input=[reasoning, *output[1:], result]).prompts.messages
        assert (answer["reasoning_content"], answer["content"]) == ("Hm.", "Wait.")
        assert [call["function"]["arguments"] for call in answer["tool_calls"]] == [{"city": "Köln"}, {}]
        assert told == {"role": "tool", "content": "R", "tool_call_id": answer["tool_calls"][0]["id"]}


def test_a_custom_tool_gets_text_and_the_vendors_are_left_out(respond):
    response, output = respond(tools=[{"type": "web_search"}, {"type": "custom", "name": "get"}, TOOLS[1]])
    assert output[2:] == [("custom_tool_call", "get", "Köln"), NOW]
    assert [tool.type for tool in response.tools] == ["custom", "function"]


def test_what_codex_sends(respond):
    plain, own_model = json.loads((DATA / "agents/codex.json").read_text())
    for body in (plain, own_model):
        assert respond(WORDS[:3], **body | {"model": "reciter", "stream": False})[1] == [THOUGHT, SAID]
    assert "goals__get_goal" in [function["name"] for function in parsed(**plain).prompts.functions]
    found = [{"type": "namespace", "name": "mcp__x__", "description": "", "tools": TOOLS[:1]}]
    history = [
        {"type": "web_search_call", "id": "ws_1"},
        {"type": "tool_search_call", "call_id": "a", "execution": "client", "arguments": {"query": "get"}},
        {"type": "tool_search_output", "call_id": "a", "execution": "client", "tools": found},
        {"type": "function_call", "call_id": "b", "namespace": "mcp__x__", "name": "get", "arguments": "{"},
        {"type": "custom_tool_call", "call_id": "c", "name": "apply_patch", "input": "*** Begin"},
        {"type": "custom_tool_call_output", "call_id": "c", "output": [{"type": "input_text", "text": "Done"}]},
    ]
    conversation = parsed(**own_model | {"input": history}).prompts
    assert [function["name"] for function in conversation.functions][-2:] == ["tool_search", "mcp__x__get"]
    assert [tuple(call["function"].values()) for m in conversation.messages for call in m.get("tool_calls", ())] == [
        ("tool_search", {"query": "get"}),
        ("mcp__x__get", {"malformed_arguments": "{"}),
        ("apply_patch", {"input": "*** Begin"}),
    ]


def test_choices_of_tools_and_formats():
    def chosen(choice):
        conversation = parsed(tools=[TOOLS[0] | {"strict": True}, TOOLS[1]], tool_choice=choice).prompts
        return [function["name"] for function in conversation.functions], conversation.must_call, conversation.strict

    assert chosen("none") == ([], False, set())
    assert chosen("required") == (["get", "now"], True, {"get"})
    assert chosen(TOOLS[1]) == (["get", "now"], "now", {"get"})
    assert chosen({"type": "allowed_tools", "mode": "required", "tools": TOOLS[1:]}) == (["now"], True, set())
    text = {"format": {"type": "json_schema", "name": "n", "schema": {"type": "null"}}, "verbosity": "low"}
    assert parsed(text=text).constraint == JsonSchema("text.format.schema", {"type": "null"})


def test_every_parameter_of_the_client_may_be_null_and_new_ones_are_ignored():
    names = responses.response_create_params.ResponseCreateParamsStreaming.__annotations__
    assert parsed(**dict.fromkeys(names.keys() - {"input"}), of_tomorrow={"a": 1}) == parsed()


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0]"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id"),
        ({"input": [{"type": ["message"]}]}, "input[0].type"),
        ({"tools": [{"type": "function", "name": "a b"}]}, "tools[0].name"),
        ({"tools": [TOOLS[0], {"type": "custom", "name": "get"}]}, "tools"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        *(({name: 1}, name) for name in ("background", "conversation", "max_tokens", "temprature", "top_logprobs")),
    ],
)
def test_a_refusal_names_its_field(fields, param):
    with pytest.raises(Invalid) as refusal:
        parsed(**fields)
    assert refusal.value.param == param


def test_through_the_relay_and_a_stream_that_fails(relayed):
    dialect, body = ResponseDialect(), {"input": "Q", "tools": TOOLS, "stream": True} | steering()
    chunks = [f"{chunk}\n\n".encode() for chunk in relayed("/v1/responses", body).text.split("\n\n")[:-1]]
    assert [dialect.ends_stream(chunk) for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert dialect.measure(chunks[-1]).counts.output == 11 and not dialect.measure(chunks[-1]).failed

    ending = dialect.render_stream_error(Unavailable("lost"), chunks[0], chunks[4])
    error, failed = (EVENT.validate_python(event, strict=True) for event in events_in(ending.decode()))
    assert (error.sequence_number, failed.sequence_number, failed.response.error.message) == (5, 6, "lost")
    assert failed.response.id.encode() in chunks[0] and dialect.measure(ending).failed

    too_long = relayed("/v1/responses", {"input": "x" * 5000})
    assert (too_long.status, too_long.json["error"]["code"]) == (400, "context_length_exceeded")
    assert too_long.json["error"]["param"] == "input"
    assert relayed("/v1/responses", body, key="other").json["error"]["code"] == "invalid_api_key"
