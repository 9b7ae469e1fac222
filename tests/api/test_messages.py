"""/v1/messages: through the real client, against its types, and with what Claude Code sends."""

import json

import anthropic
import pytest
from anthropic import types

from gpud.api.inference.anthropic.dialects import MessageDialect
from gpud.engine.constraints.kinds import JsonSchema
from gpud.engine.sampling.sampler import Sampling
from gpud.errors import Invalid, NoLiveCopy
from gpud.http import error_in
from gpud.protocol import wire
from tests.support.daemons import DATA
from tests.support.reciter import WORDS, steering

TOOLS = [{"name": name, "input_schema": {"type": "object"}} for name in ("get", "now")]
ASKED = [{"role": "user", "content": "Q"}]
THOUGHT, SAID, GET, NOW = ("thinking", "Hm."), ("text", "Wait."), ("get", {"city": "Köln"}), ("now", {})


def parsed(**fields):
    return MessageDialect().parse({"model": "m", "messages": ASKED, "max_tokens": 9} | fields, Sampling()).generation


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


def summary(message):
    blocks = [(b.name, b.input) if b.type == "tool_use" else (b.type, getattr(b, b.type)) for b in message.content]
    return blocks, message.stop_reason


@pytest.fixture(scope="module")
def client(served, reciter):
    with anthropic.Anthropic(base_url=served.url, api_key="unused", max_retries=0, timeout=300) as made:
        yield made


@pytest.fixture
def ask(client):
    def create(words=WORDS, **fields):
        """The message, which must be the same when streamed."""
        options = {"model": "reciter", "messages": ASKED, "tools": TOOLS, "max_tokens": 10**6} | fields
        raw = client.messages.with_raw_response.create(**options, extra_body=steering(words))
        whole = types.Message.model_validate(raw.http_response.json(), strict=True)
        with client.messages.stream(**options, extra_body=steering(words)) as stream:
            streamed = stream.get_final_message()
        assert (summary(streamed), streamed.stop_sequence) == (summary(whole), whole.stop_sequence)
        assert streamed.usage.output_tokens == whole.usage.output_tokens
        assert all(block.signature for block in (*whole.content, *streamed.content) if block.type == "thinking")
        return streamed

    return create


def test_thinking_text_and_calls_and_their_way_back(ask, client):
    message = ask(thinking={"type": "enabled", "budget_tokens": 1024})
    assert summary(message) == ([THOUGHT, SAID, GET, NOW], "tool_use") and message.usage.output_tokens == 11
    counted = client.messages.count_tokens(model="reciter", messages=ASKED, tools=TOOLS).input_tokens
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == counted
    assert message.usage.cache_read_input_tokens > 0

    first, second = (block.id for block in message.content[2:])
    results = [
        {"type": "text", "text": "Go on."},
        {"type": "tool_result", "tool_use_id": first, "content": [{"type": "text", "text": "R"}]},
        {"type": "tool_result", "tool_use_id": second, "content": "no", "is_error": True},
    ]
    history = [*ASKED, {"role": "assistant", "content": message.model_dump()["content"]}, *user(*results)["messages"]]
    _, answer, *told = parsed(messages=history).prompts.messages
    assert (answer["reasoning_content"], answer["content"], len(answer["tool_calls"])) == ("Hm.", "Wait.", 2)
    assert [(m.get("tool_call_id"), m["content"]) for m in told] == [
        (first, "R"),
        (second, "Error: no"),
        (None, "Go on."),
    ]


def test_the_clients_tool_runner_goes_on_without_a_thread(client, relayed):
    cities = []

    @anthropic.beta_tool
    def get(city: str) -> str:
        cities.append(city)
        return "R"

    options = {"model": "reciter", "messages": ASKED, "max_tokens": 20}
    client.beta.messages.tool_runner(
        **options, tools=[get], max_iterations=2, extra_body=steering(WORDS[:9])
    ).until_done()
    assert cities[0] == "Köln"
    error = relayed("/v1/messages", options | {"thread": {"type": "create"}}).json["error"]
    assert error["details"] == {"error_code": "thread_unsupported_request"}


def test_stop_reasons(ask):
    assert summary(ask(WORDS[:3])) == ([THOUGHT, SAID], "end_turn")
    assert summary(ask(max_tokens=3)) == ([THOUGHT, SAID], "max_tokens")
    stopped = ask(stop_sequences=["it."])
    assert (summary(stopped), stopped.stop_sequence) == (([THOUGHT, ("text", "Wa")], "stop_sequence"), "it.")
    one = {"type": "auto", "disable_parallel_tool_use": True}
    assert summary(ask(tool_choice=one)) == ([THOUGHT, SAID, GET], "tool_use")


def test_the_context_caps_max_tokens_but_not_a_count(client):
    def asked(length):
        return {"model": "reciter", "messages": [{"role": "user", "content": "x" * length}]}

    around = client.messages.count_tokens(**asked(9000)).input_tokens - 9000
    message = client.messages.create(**asked(4094 - around), max_tokens=10**6, extra_body=steering())
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 2)


def test_a_prefilled_answer_is_continued(ask):
    assert summary(ask(WORDS[2:3], messages=[*ASKED, {"role": "assistant", "content": "So"}])) == ([SAID], "end_turn")
    assert parsed(messages=[*ASKED, {"role": "assistant", "content": ""}]) == parsed()


def test_what_claude_code_sends(served, reciter):
    body = json.loads((DATA / "agents/claude-code.json").read_text()) | {"model": "reciter"}
    reply = served.post("/v1/messages?beta=true", body | steering(WORDS[:3]))
    assert '"text":"Wait."' in reply.text and reply.text.endswith('{"type":"message_stop"}\n\n')
    assert served.call("POST", "/v1/messages/count_tokens?beta=true", body)["input_tokens"] > 1000
    conversation = parsed(**body).prompts
    assert [message["role"] for message in conversation.messages] == ["system", "user", "system"]
    assert (conversation.messages[0]["content"], conversation.effort) == ("Text.\nText.", "high")


def test_tools_effort_documents_and_formats():
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TOOLS[1] | {"strict": True}}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "get"}},
    ]
    tools = [TOOLS[0], {"type": "web_search_20250305", "name": "web_search"}]
    messages = [*ASKED, {"role": "system", "content": changes}]
    conversation = parsed(tools=tools, messages=messages, tool_choice={"type": "tool", "name": "now"}).prompts
    assert conversation.functions == [{"name": "now", "parameters": {"type": "object"}}]
    assert (conversation.messages, conversation.must_call, conversation.strict) == (ASKED, "now", {"now"})
    efforts = [parsed(thinking=choice).prompts.effort for choice in (None, {"type": "disabled"}, {"type": "adaptive"})]
    assert efforts == ["none", "none", "medium"]
    document = {"type": "document", "title": "T", "source": {"type": "text", "data": "D"}}
    assert parsed(**user(document)).prompts.messages == [{"role": "user", "content": "T\nD"}]
    schema = {"type": "json_schema", "schema": {}}
    assert parsed(output_config={"format": schema}).constraint == JsonSchema("output_config.format.schema", {})
    assert parsed(output_format=schema).constraint == JsonSchema("output_format.schema", {})
    names = types.beta.message_create_params.MessageCreateParamsStreaming.__annotations__
    assert parsed(**dict.fromkeys(names.keys() - {"messages", "max_tokens"})) == parsed()


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"max_tokens": None}, "max_tokens"),
        (user({"type": "image"}), "messages[0].content[0]"),
        (user({"type": "document", "source": {"type": "base64"}}), "messages[0].content[0].source"),
        (user({"type": "tool_use", "id": "a", "name": "f"}), "messages[0].content[0]"),
        (user({"type": "text", "text": 7}), "messages[0].content[0].text"),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"stop": ["a"]}, "stop"),
    ],
)
def test_a_refusal_names_its_field(fields, param):
    with pytest.raises(Invalid) as refusal:
        parsed(**fields)
    assert refusal.value.param == param


def test_through_the_relay_with_its_errors(relayed):
    dialect, body = MessageDialect(), {"messages": ASKED, "tools": TOOLS, "max_tokens": 20} | steering()
    chunks = [chunk.encode() for chunk in relayed("/v1/messages", body | {"stream": True}).text.split("\n\n")[:-1]]
    assert [dialect.ends_stream(chunk) for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    counted = relayed("/v1/messages/count_tokens", body).json["input_tokens"]
    prompt, _, output = dialect.measure(chunks[-2]).counts
    assert (prompt, output) == (counted, 11) and dialect.measure(chunks[0]).counts.prompt == counted

    for reply, status, kind, words in (
        (relayed("/v1/messages", body, key="other"), 401, "authentication_error", "token"),
        (relayed("/v1/messages", body | {"model": "absent"}), 404, "not_found_error", "absent"),
        (relayed("/v1/messages", body | {"system": "x" * 5000}), 400, "invalid_request_error", "prompt is too long"),
    ):
        error = types.ErrorResponse.model_validate(reply.json, strict=True).error
        assert (reply.status, error.type) == (status, kind) and words in error.message
    lost = NoLiveCopy("expert 1")
    assert isinstance(error_in(503, wire.encode(dialect.render_error(lost))), NoLiveCopy)
    ending = dialect.render_stream_error(lost, chunks[0], chunks[1])
    assert ending.startswith(b"event: error\n") and dialect.ends_stream(ending) and dialect.measure(ending).failed
