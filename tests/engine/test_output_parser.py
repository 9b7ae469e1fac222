"""Reasoning, content and calls, from answers spelt as each family spells them."""

# ruff: noqa: RUF001  (DeepSeek writes its markers with full-width bars)

import itertools
import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpud.engine.text.chat_formats import CALLS, THINKING, Format
from gpud.engine.text.output_parser import OutputParser, OutputSpec
from tests.support.properties import STEADY

SCHEMAS = {"get": {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}}
GET, NOW = ("get", {"city": "12", "days": 3}), ("now", {})
JSON = '{"city": "12", "days": 3}'
LISTED = f'[{{"name": "get", "arguments": {JSON}}}, {{"name": "now", "arguments": {{}}}}]'
THOUGHT = "<think>\nHm.\n</think>\n\nWait."

# By the row's name: a piece of its template, and an answer with "Hm.", "Wait.", GET and NOW.
SAMPLES = {
    "Hermes": (
        "<|start_of_role|> <tool_call></tool_call>",
        f'{THOUGHT}\n<tool_call>\n{{"name": "get", "arguments": {JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "now"}\n</tool_call>',
    ),
    "Qwen3-Coder": (
        "<tool_call><function=f><parameter=p>",
        f"{THOUGHT}\n<tool_call>\n<function=get>\n<parameter=city>\n12\n</parameter>\n<parameter=days>\n3\n</parameter>"
        "\n</function>\n</tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    "GLM-4.5": (
        "<tool_call><arg_key>",
        f"\n{THOUGHT}\n<tool_call>get\n<arg_key>city</arg_key>\n<arg_value>12</arg_value>\n<arg_key>days</arg_key>\n"
        "<arg_value>3</arg_value>\n</tool_call>\n<tool_call>now</tool_call>",
    ),
    "Granite 3": (
        "<|start_of_role|> <response>",
        f"<think>Hm.</think><response>Wait.</response><|tool_call|>{LISTED}",
    ),
    "Mistral": ("[TOOL_CALLS]", f"{THOUGHT}[TOOL_CALLS] {LISTED}"),
    "DeepSeek-V3": (
        "'<｜tool▁sep｜>' + name + '\n' + '```json'",
        f"{THOUGHT}<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get\n```json\n{JSON}\n```"
        "<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{}\n```<｜tool▁call▁end｜>"
        "<｜tool▁calls▁end｜>",
    ),
    "DeepSeek-V3.1": (
        "<｜tool▁sep｜>",
        f"{THOUGHT}<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get<｜tool▁sep｜>{JSON}<｜tool▁call▁end｜>"
        "<｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    "Kimi-K2": (
        "<|im_middle|>",
        f"{THOUGHT}<|tool_calls_section_begin|> <|tool_call_begin|>functions.get:0<|tool_call_argument_begin|>{JSON}"
        "<|tool_call_end|><|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>",
    ),
    "gpt-oss": (
        "<|channel|>",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
        f"<|start|>assistant<|channel|>commentary to=functions.get <|constrain|>json<|message|>{JSON}<|call|>"
        "<|start|>assistant to=functions.now<|channel|>commentary json<|message|>{}",
    ),
}


def parse(name, *chunks, schemas=SCHEMAS, **options):
    answer = OutputParser(OutputSpec(Format.of(SAMPLES[name][0] if name in SAMPLES else name), schemas, **options))
    parts = [answer.add(chunk, last=n == len(chunks)) for n, chunk in enumerate(chunks, 1)]
    calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


@pytest.mark.parametrize("row", CALLS, ids=lambda row: row.name)
def test_each_format_is_found_and_read(row):
    template, text = SAMPLES[row.name]
    assert Format.of(template).calls is row
    assert parse(row.name, text) == parse(row.name, *text) == ("Hm.", "Wait.", [GET, NOW])
    assert parse(row.name, *text, one_call=True) == ("Hm.", "Wait.", [GET])
    reasoning, content, calls = parse(row.name, text, schemas=None)
    assert (reasoning, calls) == ("Hm.", []) and "get" in content and "now" in content


@pytest.mark.parametrize("name", SAMPLES)
def test_a_forced_start_leads_into_the_models_own_words(name):
    template, text = SAMPLES[name]
    format = Format.of(template)
    rest = text[min(found for word in (JSON, "<parameter=", "<arg_key>") if (found := text.find(word)) > 0) :]
    begun = format.thinking.opener + format.thinking.closer + format.call_start("get")
    assert parse(name, rest, begun=begun, one_call=True) == ("", "", [GET])


@pytest.mark.parametrize("name", SAMPLES)
def test_an_answer_that_is_cut_short_gives_whole_calls_or_text(name):
    text = SAMPLES[name][1]
    for end in range(text.index("get") + 3, len(text)):
        _, content, calls = parse(name, text[:end])
        assert calls == [GET, NOW][: len(calls)]
        assert calls or content.endswith(text[text.index("get") : end])


def fragments(name):
    """Markers, parts of them, and whole calls."""
    format, text = Format.of(SAMPLES[name][0]), SAMPLES[name][1]
    markers = sorted({marker for moves in format.moves(True).values() for marker in moves})
    ends = st.integers(0, len(text))
    return st.one_of(
        st.sampled_from([*markers, *re.split("(?=<)", text), text[text.index("Wait.") :]]),
        st.builds(lambda start, end: text[start:end], ends, ends),
        st.text(' \n<>|"{}[]\\té', max_size=3),
    )


@pytest.mark.parametrize("name", SAMPLES)
@settings(STEADY, max_examples=100)
@given(data=st.data(), schemas=st.sampled_from([SCHEMAS, SCHEMAS, None]), one_call=st.booleans())
def test_the_result_does_not_depend_on_how_the_text_is_cut(name, data, schemas, one_call):
    text = "".join(data.draw(st.lists(fragments(name), max_size=10)))
    cuts = sorted([0, len(text), *data.draw(st.lists(st.integers(0, len(text)), max_size=8))])
    whole = parse(name, text, schemas=schemas, one_call=one_call)
    for chunks in ([text[start:end] for start, end in itertools.pairwise(cuts)], [*text, ""]):
        assert parse(name, *chunks, schemas=schemas, one_call=one_call) == whole
    if not whole[2]:  # nothing but markers is lost
        markers = {marker for moves in Format.of(SAMPLES[name][0]).moves(True).values() for marker in moves}
        spelling = set("".join(marker for marker in markers if marker in text))
        assert all((whole[0] + whole[1]).count(c) == text.count(c) for c in set(text) - spelling if not c.isspace())


@pytest.mark.parametrize(
    "text",
    [
        " \n plain, with <think> and </think> in it \n",
        "<thin",
        "<tool_call>\nnot JSON\n</tool_call> and more",
        '<tool_call>{"name": "get", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": 1}</tool_call><tool_call>["get"]</tool_call><tool_call>[]</tool_call>',
        '<tool_call>{"name": "get", "arguments": {"a": NaN}}</tool_call>',
        '<tool_call>{"name": "get", "arguments": {"a": "\\ud800"}}</tool_call>',
        "<tool_call>" + "[" * 100_000 + "]</tool_call>",
        "<tool_call>{}</tool_call>" * 5_000,
    ],
    ids=lambda text: text[:40],
)
def test_what_does_not_parse_is_content_as_it_was_written(text):
    assert parse("Hermes", text) == ("", text, [])


def test_markers_in_arguments_and_calls_in_reasoning_are_text():
    call = '<tool_call>{"name": "get", "arguments": {"city": "}</tool_call>\n<think>"}}</tool_call>'
    meant = [("get", {"city": "}</tool_call>\n<think>"})]
    assert parse("Hermes", *f"a\n{call} b") == ("", "a\n b", meant)
    assert parse("Hermes", *f"<tool_call>{{</tool_call>{call}") == ("", "<tool_call>{</tool_call>", meant)
    assert parse("Hermes", *f"\n{call}</think>b", begun="<think>") == (call, "b", [])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, " true\n", " true\n"),
        ({"type": "string"}, "a</function>b</parameter>c", "a</function>b</parameter>c"),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Code"}, "75001", "75001"),
        ({"$ref": "#/properties/a"}, "1", 1),
        ({"type": "array"}, '[1, {"b": null}]', [1, {"b": None}]),
        (True, "1.5", 1.5),
    ],
)
def test_the_schema_says_what_a_bare_value_is(schema, written, value):
    schemas = {"f": {"properties": {"a": schema}, "$defs": {"Code": {"type": "string"}}}}
    text = f"<tool_call>\n<function=f>\n<parameter=a>\n{written}\n</parameter>\n</function>\n</tool_call>"
    assert parse("Qwen3-Coder", *text, schemas=schemas) == ("", "", [("f", {"a": value})])


@pytest.mark.parametrize("row", THINKING, ids=lambda row: row.sign)
def test_reasoning_streams_and_may_begin_in_the_prompt(row):
    answer = OutputParser(OutputSpec(Format.of(row.sign), begun=row.opener))
    assert [answer.add(text, last=False).reasoning for text in ("\n", "a", " ", "b")] == ["", "a", "", " b"]
    assert answer.add(f"\n{row.closer}\nc", last=False).content == "c"


def test_the_manual_lists_each_format():
    manual = (Path(__file__).parents[2] / "docs" / "tool-calls.md").read_text()
    assert [row.name for row in CALLS if f"\n| {row.name} |" not in manual] == []
