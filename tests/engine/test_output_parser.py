"""Reasoning, content and calls, from answers spelt as each family spells them."""

# ruff: noqa: RUF001  (DeepSeek writes its markers with full-width bars)

import itertools
import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpud.engine.text.chat_formats import CALLS, THINKING, ChatFormat
from gpud.engine.text.events import Content, Reasoning, ToolCall
from gpud.engine.text.output_parser import OutputParser, OutputSpec
from gpud.engine.text.scanner import Scanner, any_of
from tests.support.properties import STEADY

SCHEMAS = {"get": {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}}
GET, NOW = ("get", {"city": "12", "days": 3}), ("now", {})
JSON = '{"city": "12", "days": 3}'
LISTED = f'[{{"name": "get", "arguments": {JSON}}}, {{"name": "now", "arguments": {{}}}}]'
THOUGHT = "<think>\nHm.\n</think>\n\nWait."
DSML = (
    '\n\n<｜DSML｜{0}>\n<｜DSML｜invoke name="get">\n'
    '<｜DSML｜parameter name="city" string="true">12</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="days" string="false">3</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
    '<｜DSML｜invoke name="now">\n\n</｜DSML｜invoke>\n</｜DSML｜{0}>'
)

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
        "<|start_of_role|> <response></response>",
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
    "DeepSeek-V3.2": ("<｜DSML｜function_calls>", THOUGHT + DSML.format("function_calls")),
    "DeepSeek-V4": ("<｜DSML｜tool_calls>", THOUGHT + DSML.format("tool_calls")),
    "Gemma 4": (
        "<|channel> <|tool_call>",
        '<|channel>thought\nHm.\n<channel|>Wait.<|tool_call>call:get{city:<|"|>12<|"|>,days:3}<tool_call|>'
        "<|tool_call>call:now{}<tool_call|>",
    ),
    "MiniMax-M2": (
        "<minimax:tool_call> <response>",
        f'{THOUGHT}\n<minimax:tool_call>\n<invoke name="get">\n<parameter name="city">12</parameter>\n'
        '<parameter name="days">3</parameter>\n</invoke>\n<invoke name="now">\n</invoke>\n</minimax:tool_call>',
    ),
    "Nemotron Nano 2": ("<TOOLCALL>", f"{THOUGHT}<TOOLCALL>{LISTED}</TOOLCALL>"),
    "Llama 3": (
        '"parameters": dictionary',
        f'{THOUGHT}<|python_tag|>{{"name": "get", "parameters": {JSON}}}<|python_tag|>{{"name": "now"}}',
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


def parse(name, *chunks, schemas=SCHEMAS, cut_short=False, **options):
    parser = OutputParser(OutputSpec(ChatFormat.of(SAMPLES[name][0] if name in SAMPLES else name), schemas, **options))
    events = [event for n, chunk in enumerate(chunks, 1) for event in parser.feed(chunk, n == len(chunks), cut_short)]
    reasoning, content = ("".join(e.text for e in events if isinstance(e, kind)) for kind in (Reasoning, Content))
    return reasoning, content, [(e.name, json.loads(e.arguments)) for e in events if isinstance(e, ToolCall)]


def read(name, text, **options):
    whole = parse(name, text, **options)
    assert parse(name, *text, **options) == whole
    return whole


@pytest.mark.parametrize("row", CALLS, ids=lambda row: row.name)
def test_each_format_is_found_and_read(row):
    template, text = SAMPLES[row.name]
    assert ChatFormat.of(template).calls is row
    assert parse(row.name, text) == parse(row.name, *text) == ("Hm.", "Wait.", [GET, NOW])
    assert parse(row.name, *text, one_call=True) == ("Hm.", "Wait.", [GET])
    reasoning, content, calls = parse(row.name, text, schemas=None)
    assert (reasoning, calls) == ("Hm.", []) and "12" in content


@pytest.mark.parametrize("name", SAMPLES)
def test_a_forced_start_leads_into_the_models_own_words(name):
    template, text = SAMPLES[name]
    format = ChatFormat.of(template)
    starts = (JSON, "<parameter", "<arg_key>", "<｜DSML｜parameter", "city:")
    rest = text[min(found for word in starts if (found := text.find(word)) > 0) :]
    begun = format.thinking.opener + format.thinking.closer + format.call_start("get")
    assert parse(name, rest, begun=begun, one_call=True) == ("", "", [GET])


@pytest.mark.parametrize("name", SAMPLES)
def test_an_answer_that_is_cut_short_gives_whole_calls_or_text(name):
    text = SAMPLES[name][1]
    for end in range(text.index("get") + 3, len(text)):
        _, content, calls = parse(name, text[:end], cut_short=True)
        assert calls == [GET, NOW][: len(calls)]
        assert calls or content.endswith(text[text.index("get") : end])


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        (
            "Gemma 4",
            '<|tool_call>call:get{a-b:[<|"|>5" \\n, x:<tool_call|><|"|>,{c:null}],d e:true}<tool_call|>',
            {"a-b": ['5" \\n, x:<tool_call|>', {"c": None}], "d e": True},
        ),
        ("Gemma 4", '<|tool_call>call:get{"city": "a, b: c"}<tool_call|>', {"city": "a, b: c"}),
        ("MiniMax-M2", '<invoke name="get"><parameter name="city">\nx\n</parameter></invoke>', {"city": "\nx\n"}),
        (
            "DeepSeek-V4",
            '<｜DSML｜invoke name="get">'
            '<｜DSML｜parameter name="a" string="true">[1]</｜DSML｜parameter></｜DSML｜invoke>',
            {"a": "[1]"},
        ),
        ("Llama 3", '{"type": "function", "name": "get", "parameters": {"days": "3"}}', {"days": 3}),
    ],
)
def test_each_format_keeps_its_values_as_it_spells_them(name, text, arguments):
    assert read(name, text) == ("", "", [("get", arguments)])


@pytest.mark.parametrize("text", ['{"name": "Ann", "age": 3}', '{"age": 3} is it', 'Say {"name": "get"}'])
def test_json_that_calls_no_given_tool_is_llamas_answer(text):
    assert read("Llama 3", text) == ("", text, [])


def fragments(name):
    """Markers, parts of them, and whole calls."""
    format, text = ChatFormat.of(SAMPLES[name][0]), SAMPLES[name][1]
    markers = sorted({marker for moves in format.moves(True).values() for marker in moves})
    ends = st.integers(0, len(text))
    return st.one_of(
        st.sampled_from([*markers, *re.split("(?=<)", text), text[text.index("Wait.") :], "word " * 60]),
        st.builds(lambda start, end: text[start:end], ends, ends),
        st.text(' \n<>|"{}[]\\té', max_size=3),
    )


@pytest.mark.parametrize("name", SAMPLES)
@settings(STEADY, max_examples=100)
@given(data=st.data(), schemas=st.sampled_from([SCHEMAS, SCHEMAS, None]), one_call=st.booleans(), cut=st.booleans())
def test_the_result_does_not_depend_on_how_the_text_is_cut(name, data, schemas, one_call, cut):
    text = "".join(data.draw(st.lists(fragments(name), max_size=10)))
    cuts = sorted([0, len(text), *data.draw(st.lists(st.integers(0, len(text)), max_size=8))])
    options = {"schemas": schemas, "one_call": one_call, "cut_short": cut}
    whole = parse(name, text, **options)
    for chunks in ([text[start:end] for start, end in itertools.pairwise(cuts)], [*text, ""]):
        assert parse(name, *chunks, **options) == whole
    if not whole[2] and name != "gpt-oss":  # nothing but markers is lost; a header is markup, whatever is in it
        markers = {marker for moves in ChatFormat.of(SAMPLES[name][0]).moves(True).values() for marker in moves}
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
        ({"type": "integer"}, "None", None),
        ({"type": "integer"}, '"3"', 3),
        ({"type": "object"}, "{'b': True}", {"b": True}),
        ({"enum": ["low"]}, '"low"', "low"),
        ({"type": "string"}, "a</parameter>b</function>c", "a</parameter>b</function>c"),
        ({"type": "string"}, "x\n</function>\n</tool_call>", "x\n</function>\n</tool_call>"),
        ({"type": "string"}, "a <parameter=b> c", "a <parameter=b> c"),
        ({"type": "string"}, "a\n<parameter=b>\n1\n</parameter>\nc", "a\n<parameter=b>\n1\n</parameter>\nc"),
    ],
)
def test_the_schema_says_what_a_bare_value_is(schema, written, value):
    schemas = {"f": {"properties": {"a": schema}, "$defs": {"Code": {"type": "string"}}}}
    text = f"<tool_call>\n<function=f>\n<parameter=a>\n{written}\n</parameter>\n</function>\n</tool_call>"
    assert parse("Qwen3-Coder", *text, schemas=schemas) == ("", "", [("f", {"a": value})])


@pytest.mark.parametrize("row", THINKING, ids=lambda row: row.sign)
def test_reasoning_streams_and_may_begin_in_the_prompt(row):
    parser = OutputParser(OutputSpec(ChatFormat.of(row.sign), begun=row.opener))
    assert [parser.feed(text) for text in ("\n", "a", " ", "b")] == [[], [Reasoning("a")], [], [Reasoning(" b")]]
    answer = "<|channel|>final<|message|>d" if row.sign == "<|channel|>" else "\nd"
    assert parser.feed(f"\n{row.closer}{answer}") == [Content("d")]


def test_events_come_in_the_order_of_the_text():
    parser = OutputParser(OutputSpec(ChatFormat.of(""), SCHEMAS))
    events = parser.feed('<think>a</think>b<tool_call>{"name": "now"}</tool_call>c', last=True)
    assert events == [Reasoning("a"), Content("b"), ToolCall("now", "{}"), Content("c")]


TAGGED = [name for name in SAMPLES if name != "gpt-oss"]
BOTH = SCHEMAS | {"now": None}


def calls_of(name):
    text = SAMPLES[name][1]
    return text[text.index("Wait.") + 5 :].removeprefix("</response>")


@pytest.mark.parametrize("name", TAGGED)
def test_calls_in_the_reasoning_count_only_if_the_answer_ends_on_them(name):
    calls, thinking = calls_of(name), ChatFormat.of(SAMPLES[name][0]).thinking
    think, done = thinking.opener, thinking.closer
    for end in ("", "\n", f"{done}\n"):
        assert read(name, f"{think}Hm.{calls}{end}") == ("Hm.", "", [GET, NOW])
    assert read(name, f"Hm.{calls}", begun=think, one_call=True) == ("Hm.", "", [GET])
    assert read(name, f"{think}Hm.{calls}", cut_short=True) == (f"Hm.{calls}", "", [])
    assert read(name, f"{think}Hm.{calls} No.") == (f"Hm.{calls} No.", "", [])
    assert read(name, f"{think}Hm.{calls}{done}No.") == (f"Hm.{calls}", "No.", [])
    assert read(name, f"{think}Hm.{calls}{done}{calls}") == (f"Hm.{calls}", "", [GET, NOW])


def test_reasoning_goes_on_streaming_after_it_mentions_a_marker():
    text = "I could write <tool_call> now. " + "Or not. " * 100 + "So."
    assert OutputParser(OutputSpec(ChatFormat.of(""), SCHEMAS, begun="<think>")).feed(text) == [Reasoning(text)]


@pytest.mark.parametrize("name", SAMPLES)
def test_any_one_closing_tag_may_be_missing_or_doubled(name):
    text, row = SAMPLES[name][1], ChatFormat.of(SAMPLES[name][0]).calls
    tags = [*row.closers, "</parameter>", "</arg_value>", "</response>"]
    for tag in re.finditer(any_of(tags) + "\n?", text):
        for times in (0, 2):
            slipped = text[: tag.start()] + tag[0] * times + text[tag.end() :]
            assert read(name, slipped, schemas=BOTH) == ("Hm.", "Wait.", [GET, NOW]), slipped


HERMES = f'{{"name": "get", "arguments": {JSON}}}'
CITY, DAYS = "<parameter=city>\n12\n", "<parameter=days>\n3\n"
CODER = f"<function=get>\n{CITY}</parameter>\n{DAYS}</parameter>\n"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Hermes", f"<tool_call>\n<tool_call>{HERMES}<tool_call>"),
        ("Hermes", f"{HERMES}\n</tool_call>"),
        ("Hermes", f"<tool_call>{HERMES[:-1]}</tool_call>"),
        ("Hermes", f"<tool_call>{HERMES}}}</toolcall>"),
        ("Hermes", f"<tool_call>\n```json\n{HERMES}\n```\n</tool_call>"),
        ("Hermes", f'<tool_call>{{"type": "function", "function": {HERMES}}}</tool_call>'),
        ("Hermes", '<tool_call>{"name": "functions.get", "city": 12, "days": "3"}</tool_call>'),
        ("Hermes", "<tool_call>{'name': 'get', arguments: {'city': '12', 'days': 3,},}</tool_call>"),
        ("Hermes", f"<tool_call>{CODER}</function></tool_call>"),
        ("Qwen3-Coder", CODER),
        ("Qwen3-Coder", f"<tool_call>\n<function=get>\n{CITY}{DAYS}</tool_call>"),
        ("Qwen3-Coder", f'<function="get">\n{CITY}</city>\n<parameter name="days">3</parameter\n</function>'),
        ("Qwen3-Coder", f"<tool_call>\n<function=get\n{JSON}</function>"),
        ("Qwen3-Coder", f"<tool_call>{HERMES}</tool_call>"),
        ("GLM-4.5", "<tool_call>get<arg_key>city<arg_value>12</arg_key><arg_key>days</arg_key>3</tool_call>"),
        ("GLM-4.5", f"<tool_call>get\n{JSON}\n</tool_call>"),
        ("Granite 3", f"<|tool_call|>[{HERMES}"),
        ("Granite 3", f"<tool_call>{HERMES}</tool_call>"),
        ("Mistral", f"[TOOL_CALLS]get[ARGS]{JSON}"),
        ("DeepSeek-V3", f"<｜tool▁calls▁begin｜>get<｜tool▁sep｜>{JSON}<｜tool▁calls▁end｜>"),
        ("DeepSeek-V3.1", f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>get\n```json\n{JSON}<｜tool▁call▁end｜>"),
        ("Kimi-K2", f"<|tool_call_begin|> get {JSON}"),
        ("gpt-oss", f"<|channel|>commentary<|channel|>commentary to=functions.get <|constrain|>json<|message|>{JSON}"),
        ("gpt-oss", f"<|channel|>analysis to=get<|channel|>commentary code<|message|>{JSON}<|end|>"),
        ("gpt-oss", f"<|channel|>commentary to=functions.get json{JSON}"),
    ],
)
def test_a_slip_with_one_meaning_is_read_so(name, text):
    assert read(name, text) == ("", "", [GET])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Hermes", HERMES),
        ("Hermes", '<tool_call>{"name": "get", "arguments": {"city": "Os'),
        ("Hermes", '<tool_call>{"name": "get", "arguments": {"days": 1</tool_call>'),
        ("Hermes", '<tool_call>{"name": "get", "arguments": {"city": "C:\\new\\dir"}}</tool_call>'),
        ("Hermes", "Put it between <tool_call></tool_call>"),
        ("Kimi-K2", '<|tool_call_begin|>functions.get:0<|tool_call_argument_begin|>{"city": "a"}, "days": 3}'),
        ("Qwen3-Coder", f"<tool_call>\n<function=get>\n{CITY}"),
        ("Qwen3-Coder", "It begins with <function=get>"),
        ("GLM-4.5", "Write <tool_call>name"),
        ("gpt-oss", "to=be or not"),
    ],
)
def test_a_slip_with_no_plain_meaning_is_text(name, text):
    assert read(name, text) == ("", text, [])


def test_the_next_call_ends_one_that_closes_nothing():
    assert read("Qwen3-Coder", f"<function=get>\n{CITY}{DAYS}<tool_call>\n{CODER}</function>") == ("", "", [GET, GET])


def test_words_after_a_call_without_its_closer_are_content():
    assert read("Hermes", f"<tool_call>{HERMES}{HERMES}\nDone.") == ("", "Done.", [GET, GET])
    assert read("Qwen3-Coder", f"<function=get>\n{CITY}{DAYS}</function>\nDone.") == ("", "Done.", [GET])


@pytest.mark.parametrize(
    ("text", "reasoning"),
    [
        ("<|channel|>commentary 3?<|end|><|start|>assistant<|channel|>analysis<|message|>Hm.<|end|>FINAL", "Hm."),
        ("<|channel|>commentary to=assistant<|channel|>final<|message|>Kept.", ""),
        ("<|channel|>analysis<|message|>Hm.<|channel|>final <|constrain|>text<|message|>Kept.", "Hm."),
        ("<|channel|>analysis Hm.<|end|>assistant<|channel|>final Kept.", "Hm."),
        ("analysis<|message|>Hm.<|end|><|start|>final<|message|>Kept.<|return|>", "Hm."),
        ("<|channel|>final?<|end|><|channel|>??<|message|>Kept.", ""),
        ("<|channel|>analysis to=browser.search<|message|>{}<|call|>FINAL", "{}"),
        ("<|channel|>" + "Hm. " * 200 + "<|end|>FINAL", "Hm. " * 199 + "Hm."),
    ],
    ids=lambda value: value[:50],
)
@pytest.mark.parametrize("schemas", [SCHEMAS, None])
def test_a_header_never_shows_in_content(text, reasoning, schemas):
    text = text.replace("FINAL", "<|start|>assistant<|channel|>final<|message|>Kept.")
    assert read("gpt-oss", text, schemas=schemas) == (reasoning, "Kept.", [])


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("Hermes", " <think>\nHm.\n</think>\n \n"),
        ("Hermes", "<think><think>Hm.</think>\n</think>"),
        ("Granite 3", "<think>Hm.<response>\n"),
        ("Here is my thought process:", "Here is my thought process: Hm.\nHere is my response: "),
        ("gpt-oss", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_the_first_line_keeps_its_indentation(name, start):
    assert read(name, start + "    a += 1\n    b += 1\n") == ("Hm.", "    a += 1\n    b += 1\n", [])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "integer"}, '" 007"', 7),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, '"3.5"', "3.5"),
        ({"type": "number"}, '"1e999"', "1e999"),
        ({"type": "string"}, "1.10", "1.10"),
        ({"type": "string"}, '{"b": true}', '{"b": true}'),
        ({"type": "string"}, "null", None),
        ({"type": "string"}, r'"\d+ it\'s"', r"\d+ it's"),
        ({"type": "boolean"}, '"FALSE"', False),
        ({"type": "boolean"}, "1", True),
        ({"enum": [1, 2]}, '"2"', 2),
        ({"type": ["integer", "null"]}, '"None"', None),
        ({"type": ["integer", "string"]}, '"2"', "2"),
        ({"type": "array", "items": {"type": "integer"}}, "\"['1', 2]\"", [1, 2]),
        ({"type": "array"}, '"one"', ["one"]),
        ({"type": "array"}, '"one, two"', "one, two"),
        ({"allOf": [{"properties": {"b": {"type": "number"}}}]}, '{"b": ".5", "c": "1"}', {"b": 0.5, "c": "1"}),
    ],
)
def test_a_json_value_gets_its_schemas_type(schema, written, value):
    text = f'<tool_call>{{"name": "f", "arguments": {{"a": {written}}}}}</tool_call>'
    assert repr(read("Hermes", text, schemas={"f": {"properties": {"a": schema}}})) == repr(
        ("", "", [("f", {"a": value})])
    )


@pytest.mark.parametrize(
    ("name", "unit"),
    [
        ("Hermes", "<tool_call>"),
        ("Hermes", '<tool_call>{"\\"'),
        ("Hermes", '<tool_call>{"name": "now"} \\" "'),
        ("Qwen3-Coder", "<function=get><parameter=city>"),
        ("GLM-4.5", "<tool_call>get<arg_key>a</arg_key>b</arg_value>c"),
        ("gpt-oss", "<|channel|>to=functions.get x"),
        ("gpt-oss", "to=<|end|>"),
    ],
)
def test_the_text_that_is_looked_at_grows_linearly(name, unit, monkeypatch):
    taken, take = [], Scanner.take
    monkeypatch.setattr(Scanner, "take", lambda *args: taken.append(None) or take(*args))

    def steps(times):
        taken.clear()
        parse(name, unit * times)
        return len(taken)

    assert steps(400) < 2.3 * steps(200)


def test_the_manual_lists_each_format():
    manual = (Path(__file__).parents[2] / "docs" / "tool-calls.md").read_text()
    assert [row.name for row in CALLS if f"\n| {row.name} |" not in manual] == []
