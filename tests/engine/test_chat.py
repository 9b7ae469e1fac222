"""Conversations reach each kind of template in the shape that it takes. These templates have the real ones' habits."""

# ruff: noqa: RUF001  (DeepSeek writes its markers with full-width bars)

import pytest

from gpud.engine.text.chat import Chat, Conversation
from gpud.errors import Invalid

FUNCTIONS = [{"name": "f"}]
ASKED = [{"role": "user", "content": "Q"}]
CALLS = [{"id": f"id{n}", "type": "function", "function": {"name": "f", "arguments": {"a": n}}} for n in (1, 2)]
HISTORY = [
    *ASKED,
    {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": CALLS},
    *({"role": "tool", "content": f"r{n}", "tool_call_id": f"id{n}"} for n in (2, 1)),
]


def each(body, sign=""):
    return Chat(f"{{# {sign} #}}{{% for m in messages %}}{body};{{% endfor %}}", {})


def calls(body):
    return "{% for c in m.tool_calls %}{{ c.function.name }}" + body + "{% endfor %}"


@pytest.mark.parametrize(
    ("sign", "body", "prompt"),
    [
        (
            "<arg_key>",
            "{{ m.reasoning_content }}{{ m.content }}" + calls("{{ c.function.arguments.items() | list }}"),
            "Q;Hmf[('a', 1)]f[('a', 2)];r1;r2;",
        ),
        (
            "<｜tool▁sep｜>",
            "{% if m.content is none %}"
            + calls("{{ ' ' + c.function.arguments }}")
            + "{% endif %}{{ m.content or '' }}",
            'Q;f {"a": 1}f {"a": 2};r1;r2;',
        ),
        (
            "<|im_middle|>",
            "{{ m.tool_call_id }}{{ m.content }}" + calls("{{ ' ' + c.id }}({{ c.function.arguments.a }})"),
            "Q;f functions.f:0(1)f functions.f:1(2);functions.f:0r1;functions.f:1r2;",
        ),
        (
            "<|channel|>",
            "{{ m.thinking }}{{ m.content }}{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}{% endif %}",
            'Q;Hm{"name": "f", "arguments": {"a": 1}};r1;{"name": "f", "arguments": {"a": 2}};r2;',
        ),
        (
            "<|start_of_role|>",
            "{% if m.role != 'tool' %}{{ m.content }}{% endif %}",
            'Q;<|tool_call|>[{"name": "f", "arguments": {"a": 1}}, {"name": "f", "arguments": {"a": 2}}];r1;r2;',
        ),
    ],
    ids=["GLM", "DeepSeek", "Kimi", "gpt-oss", "Granite"],
)
def test_earlier_calls_and_their_results(sign, body, prompt):
    before = repr(HISTORY)
    assert each(body, sign).prompt(Conversation(HISTORY))[0] == prompt
    assert repr(HISTORY) == before


def test_what_a_template_would_leave_out_is_refused():
    chat = each("{% if m.role != 'tool' and m.role != 'tool_response' %}{{ m.content }} tools{% endif %}")
    for conversation, name in [
        (Conversation(ASKED, FUNCTIONS), "`tools`"),
        (Conversation(HISTORY[:2]), "`tool_calls`"),
        (Conversation(HISTORY[2:]), "the role tool"),
        (Conversation(ASKED, effort="low"), "`reasoning_effort`"),
    ]:
        with pytest.raises(Invalid, match=f"{name} is not supported"):
            chat.prompt(conversation)


def test_deepseek_is_told_of_tools_in_a_system_message():
    prompt, _ = each("{{ m.content }}", "<｜tool▁sep｜>").prompt(Conversation(ASKED, FUNCTIONS))
    assert prompt.startswith("## Tools") and '{"name": "f"}' in prompt and prompt.endswith("<｜tool▁calls▁end｜>;Q;")


def test_reasoning_effort_sets_what_the_template_has():
    def prompt(source, effort, **variables):
        chat = Chat("{{ messages[0].content }}" + source, {})
        return chat.prompt(Conversation(ASKED, effort=effort, variables=variables))[0].removeprefix("Q")

    assert [prompt("{{ enable_thinking }}", effort) for effort in (None, "none", "high")] == ["", "False", "True"]
    assert prompt("{{ thinking }}", "low", thinking="mine") == "mine"
    assert prompt("<|channel|>{{ reasoning_effort }}", "low") == "<|channel|>low"
    with pytest.raises(Invalid, match="one of low, medium, high"):
        prompt("<|channel|>{{ reasoning_effort }}", "none")
    with pytest.raises(Invalid, match="`reasoning_effort` is not supported"):
        prompt("{# </think> #}<think>", "none")


def test_a_forced_call_closes_the_reasoning_that_the_template_opened():
    chat = Chat("{{ messages[0].content }}{{ tools[0].function.name }}<think>\n\n", {})
    prompt, spec = chat.prompt(Conversation(ASKED, FUNCTIONS))
    assert (prompt, spec.begun, spec.one_call) == ("Qf<think>\n", "<think>", False)
    prompt, spec = chat.prompt(Conversation(ASKED, FUNCTIONS, must_call="f"))
    assert prompt == 'Qf<think>\n</think><tool_call>\n{"name": "f", "arguments":' and spec.one_call


def said(role, content, **more):
    return {"role": role, "content": content, **more}


PLAIN = "{{ m.role }}:{{ m.content }}"
FIRST_SYSTEM = "{% if m.role != 'system' or loop.first %}" + PLAIN + "{% endif %}"
ARGUMENTS = calls("{{ c.function.arguments }}")
TWO_SYSTEMS = [said("system", "A"), *ASKED, said("system", "B")]
WORDS = [*ASKED, said("assistant", "Wait.", tool_calls=CALLS[:1]), HISTORY[3]]


@pytest.mark.parametrize(
    ("body", "messages", "prompt"),
    [
        (PLAIN, TWO_SYSTEMS, "system:A;user:Q;system:B;"),
        (FIRST_SYSTEM, TWO_SYSTEMS, "system:A\n\nB;user:Q;"),
        (FIRST_SYSTEM, [*ASKED, said("system", "Q")], "system:Q;user:Q;"),
        (
            "{{ raise_exception('first') if m.role == 'system' and not loop.first }}" + PLAIN,
            TWO_SYSTEMS,
            "system:A\n\nB;user:Q;",
        ),
        ("{{ m.content if m.role == 'user' }}", TWO_SYSTEMS, "A\n\nB\n\nQ;"),
        ("{{ m.name }}>{{ m.content }}", [said("user", "Q", name="Ann")], "Ann>Q;"),
        (PLAIN, [said("user", "Q", name="Ann")], "user:Ann: Q;"),
        ("{{ m.content if loop.last }}", [*ASKED, said("user", "R")], "Q\n\nR;"),
        ("{{ m.content if not m.tool_calls }}" + ARGUMENTS, WORDS, "Q;Wait.;f{'a': 1};r1;"),
        (
            "{{ m.content }}{{ m.tool_calls[0].function.values() | join if m.tool_calls }}",
            HISTORY,
            "Q;f{'a': 1};r1;f{'a': 2};r2;",
        ),
        ("{{ m.content | trim | tojson }}", [said("user", ' "Q" ')], '"\\"Q\\"";'),
        ("{{ m.content.split('</think>')[-1] }}", [*ASKED, said("assistant", "<think>Hm</think>A")], "Q;A;"),
    ],
)
def test_a_conversation_is_reworded_only_where_the_template_would_leave_some_out(body, messages, prompt):
    before = repr(messages)
    assert each(body).prompt(Conversation(messages))[0] == prompt
    assert repr(messages) == before


@pytest.mark.parametrize(
    ("body", "messages", "error"),
    [
        ("{{ m.content if m.role != 'assistant' }}", [*TWO_SYSTEMS, said("assistant", "Q")], r"\[3\].* assistant"),
        ("{{ m.content[:20] }}", [said("user", "Q" * 30)], r"messages\[0\].*`content`"),
        ("{{ m.content }}" + calls(""), WORDS, r"messages\[1\].*`tool_calls`"),
        (
            "{{ raise_exception('alternate') if loop.index > 3 }}{{ m.content if not m.tool_calls }}" + ARGUMENTS,
            WORDS,
            r"messages\[1\].*`content` beside `tool_calls`",
        ),
        ("{{ raise_exception('no system') if m.role == 'system' }}", TWO_SYSTEMS, "refuses these messages: no system"),
    ],
)
def test_what_no_rewording_brings_into_the_prompt_is_refused_by_name(body, messages, error):
    with pytest.raises(Invalid, match=error):
        each(body).prompt(Conversation(messages))


def test_a_tool_that_is_left_out_is_refused_by_name():
    with pytest.raises(Invalid, match="leaves out second"):
        each("{{ m.content }}{{ tools[0] }}").prompt(Conversation(ASKED, [*FUNCTIONS, {"name": "second"}]))


def test_descriptions_that_are_left_out_go_into_the_system_message():
    chat = each(FIRST_SYSTEM + "{{ tools[0].function.name if loop.last }}")
    prompt, _ = chat.prompt(Conversation(TWO_SYSTEMS, [{"name": "f", "description": "Adds."}]))
    assert prompt == "system:A\n\nB\n\nWhat the tools do:\nf: Adds.;user:Qf;"


TYPESCRIPT = """{{ messages[0].content }}
{%- for tool in tools %} {{ '//' + tool.function.description }} {{ tool.function.name }}(
{%- for key, p in tool.function.parameters.properties.items() %}{{ key }}: {{ p.type + '' }}{{ p.enum | join('|') }}
{{- ' = ' + p.default if p.default is defined }}{% endfor %}){% endfor %}"""


@pytest.mark.parametrize(
    ("schema", "laid_out", "is_spelt_out"),
    [
        ({"type": "string", "title": "Speed"}, "string", False),
        ({"type": "integer", "enum": [1, 2], "default": 2}, "integer1|2 = 2", False),
        ({"type": "integer", "maximum": 3}, "integer", True),
        ({"type": "object", "properties": {"inner": {}}}, "object", True),
        ({"type": ["string", "null"], "enum": ["low", None], "default": None}, "any", True),
        ({"oneOf": [{"type": "string"}, {"type": "integer"}], "default": "0"}, "any", True),
        (True, "any", True),
    ],
)
def test_any_schema_reaches_the_prompt(schema, laid_out, is_spelt_out):
    functions = [{"name": "fan", "parameters": {"properties": {"speed": schema}}}, {"name": "now"}]
    prompt, spec = Chat(TYPESCRIPT, {}).prompt(Conversation(ASKED, functions))
    assert f" fan(speed: {laid_out}) //" in prompt and prompt.endswith(" now()")
    assert ('arguments: {"type": "object", "required": [], "properties": {"speed": ' in prompt) == is_spelt_out
    assert spec.schemas["fan"] == {"properties": {"speed": schema}}


@pytest.mark.parametrize(
    ("body", "start", "prompt", "begun"),
    [
        ("{{ m.content }}", "A ", "Q;A ", ""),
        ("{{ m.content | trim }}", "A ", "Q;A", ""),
        ("{{ m.content }}", "Q", "Q;Q", ""),
        ("{{ m.content }}", "<think>Hm", "Q;<think>Hm", "<think>"),
        ("{{ m.content }}", "<think>Hm</think>A", "Q;<think>Hm</think>A", ""),
    ],
)
def test_a_continued_message_ends_the_prompt(body, start, prompt, begun):
    made, spec = each(body).prompt(Conversation([*ASKED, {"role": "assistant", "content": start}], continues=True))
    assert (made, spec.begun) == (prompt, begun)


@pytest.mark.parametrize(("effort", "nearest"), [("none", "low"), ("medium", "medium"), ("max", "high")])
def test_an_effort_that_is_a_hint_becomes_the_nearest_or_nothing(effort, nearest):
    asked = Conversation(ASKED, effort=effort, effort_is_hint=True)
    assert each("{{ m.content }}{{ reasoning_effort }}", "<|channel|>").prompt(asked)[0] == f"Q{nearest};"
    assert each("{{ m.content }}").prompt(asked)[0] == "Q;"
    picky = "{{ reasoning_effort if reasoning_effort in ('low', 'medium', 'high') else raise_exception('no') }}"
    assert each("{{ m.content }}" + picky).prompt(asked)[0] == f"Q{nearest};"
