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
            "{{ m.tool_call_id }}{{ m.content }}" + calls("{{ ' ' + c.id }}"),
            "Q;f functions.f:0f functions.f:1;functions.f:0r1;functions.f:1r2;",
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
        return Chat(source, {}).prompt(Conversation(ASKED, effort=effort, variables=variables))[0]

    assert [prompt("{{ enable_thinking }}", effort) for effort in (None, "none", "high")] == ["", "False", "True"]
    assert prompt("{{ thinking }}", "low", thinking="mine") == "mine"
    assert prompt("<|channel|>{{ reasoning_effort }}", "low") == "<|channel|>low"
    with pytest.raises(Invalid, match="one of low, medium, high"):
        prompt("<|channel|>{{ reasoning_effort }}", "none")
    with pytest.raises(Invalid, match="`reasoning_effort` is not supported"):
        prompt("{# </think> #}<think>", "none")


def test_a_forced_call_closes_the_reasoning_that_the_template_opened():
    chat = Chat("{{ tools | length }}<think>\n\n", {})
    prompt, expectation = chat.prompt(Conversation(ASKED, FUNCTIONS))
    assert (prompt, expectation.begun, expectation.one_call) == ("1<think>\n", "<think>", False)
    prompt, expectation = chat.prompt(Conversation(ASKED, FUNCTIONS, must_call="f"))
    assert prompt == '1<think>\n</think><tool_call>\n{"name": "f", "arguments":' and expectation.one_call
