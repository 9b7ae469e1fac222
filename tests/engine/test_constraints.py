"""Grammars and their parser, with a model that writes at random whatever the masks allow, and one that recites."""

import decimal
import enum
import functools
import json
import re
import uuid
from datetime import datetime
from typing import Annotated, Any, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
import tokenizers

from gpud.engine.constraints.grammar import MAX_GRAMMAR_PARTS, AnswerGrammar
from gpud.engine.constraints.guide import BadGrammar, Guide, Vocabulary, refusal_of
from gpud.engine.constraints.json_schema import MAX_NAMES
from gpud.engine.constraints.kinds import Grammar, JsonSchema, OneOf, Regex
from gpud.engine.constraints.layout import AnswerLayout
from gpud.engine.constraints.parser import ConstrainedParser
from gpud.engine.text.chat import Conversation
from gpud.engine.text.chat_formats import CALLS, ChatFormat
from gpud.engine.text.detokenizer import Detokenizer
from gpud.engine.text.events import Content, MoreArguments, Reasoning, ToolCall
from gpud.engine.text.output_parser import OutputSpec
from gpud.engine.text.tokenizer import Tokenizer
from gpud.errors import Invalid
from tests.engine.test_output_parser import GET, NOW, SAMPLES, SCHEMAS
from tests.support.daemons import CHECKPOINTS
from tests.support.schemas import generated_schema

END, SIZE = 256, 400
"""The model has more ids than its tokenizer."""
ROWS = [row.name for row in CALLS]


@functools.cache
def model(row):
    """Its tokens are bytes, a special token for each marker, one that is no marker, and words that span markup."""
    template = SAMPLES[row][0]
    form = ChatFormat.of(template)
    tokenizer = tokenizers.Tokenizer.from_file(str(CHECKPOINTS / "mixtral" / "tokenizer.json"))
    markers = set(re.findall(r"<[^<>\0(=]+>|\[[A-Z_]+\]", form.markup))
    tokenizer.add_special_tokens(sorted(markers | {"<|noise|>"}))
    written = [form.calls.writing.around(is_text=True)[1], form.thinking.opener, form.thinking.closer]
    tokenizer.add_tokens([word for word in (*written, '"}', '",', "null", "}}", ">\n") if word])
    text = Tokenizer({"tokenizer.json": tokenizer.to_str(), "chat_template.jinja": template}, [END])
    return text, Vocabulary(text, SIZE)


def layout_of(row, schemas=None, content=None, begun="", **asked):
    one_call = isinstance(asked.get("must_call"), str) or not asked.get("parallel_calls", True)
    spec = OutputSpec(ChatFormat.of(SAMPLES[row][0]), schemas, begun, one_call, may_reason=True)
    return AnswerLayout.of_chat(Conversation([], **asked), spec, content)


def guide_of(row, layout):
    grammar = AnswerGrammar(layout)
    try:
        return Guide(model(row)[1], grammar.text, grammar.field)
    except BadGrammar as fault:
        raise refusal_of(grammar, str(fault)) from None


def allowed(guide):
    return np.unpackbits(guide.mask.view(np.uint8), bitorder="little")[:SIZE]


def summary(events):
    calls = []
    for event in events:
        if isinstance(event, ToolCall):
            calls.append([event.name, ""])
        elif isinstance(event, MoreArguments):
            calls[-1][1] += event.text
    reasoning, content = ("".join(e.text for e in events if isinstance(e, kind)) for kind in (Reasoning, Content))
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]


def read(row, layout, tokens):
    """Token by token, which must give the same as all at once."""
    decode = model(row)[0].spell
    assert decode(tokens) == model(row)[1].library.decode_str(tokens), "which is what the grammar saw"
    parser, text = ConstrainedParser(layout), Detokenizer(decode, (), ())
    events = [event for token in tokens for event in parser.feed(text.add(token, last=False))]
    events += parser.feed(text.add(None, last=True), last=True)
    assert not parser.in_call
    assert summary(events) == summary(ConstrainedParser(layout).feed(decode(tokens), last=True))
    return summary(events)


def babble(row, layout, seed):
    """What a random answer comes to, if it ends. Long tokens and punctuation are likelier, so that most do."""
    text, vocabulary = model(row)
    odds = [60 if len(word) > 1 or word in b'"]},' else 1 for word in text.spellings(SIZE)]
    guide, rng, tokens = guide_of(row, layout), np.random.default_rng(seed), []
    while len(tokens) < 1500:
        weights = np.cumsum(allowed(guide) * odds)
        token = int(weights.searchsorted(rng.random() * weights[-1], side="right"))
        if token in vocabulary.ends:
            return read(row, layout, tokens)
        assert vocabulary.library.decode_str([token]), "it has no spelling"
        tokens.append(token)
        guide.advance(token)
    return None


def recite(row, layout, answer):
    """None if the grammar stands in the way."""
    guide, tokens = guide_of(row, layout), model(row)[0].encode(answer, add_special_tokens=False)
    for token in tokens:
        if not allowed(guide)[token]:
            return None
        guide.advance(token)
    return read(row, layout, tokens) if allowed(guide)[END] else None


def check_random_calls(row, seeds):
    ended = 0
    for seed in seeds:
        schemas = {"get": generated_schema(seed), "get.more": generated_schema(-seed - 1), "now": None}
        asked = [{"must_call": True}, {"must_call": "get"}, {"strict": list(schemas)}, {"strict": ["get"]}][seed % 4]
        parallel = seed % 3 > 0
        answer = babble(row, layout_of(row, schemas, parallel_calls=parallel, **asked), seed)
        if answer is None:
            continue
        ended, calls = ended + 1, answer[2]
        assert calls or "must_call" not in asked
        assert len(calls) <= 1 or (parallel and asked.get("must_call") != "get")
        for name, arguments in calls:
            assert name in schemas and isinstance(arguments, dict)
            if name in asked.get("strict", schemas):
                jsonschema.validate(arguments, schemas[name] or {"maxProperties": 0 if "strict" in asked else 99})
    assert ended > len(seeds) / 2


def check_random_content(row, seeds):
    ended = 0
    for seed in seeds:
        schema, functions = generated_schema(seed), {"now": None} if seed % 4 == 3 else None
        begun = ChatFormat.of(SAMPLES[row][0]).thinking.opener if seed % 2 else ""
        if answer := babble(row, layout_of(row, functions, JsonSchema("it", schema), begun), seed):
            ended += 1
            if answer[2]:
                assert not answer[1]
            else:
                jsonschema.validate(json.loads(answer[1]), schema)
    assert ended > len(seeds) / 2


@pytest.mark.parametrize("row", ROWS)
def test_random_answers_fit_their_schemas(row):
    first = 4 * ROWS.index(row)
    check_random_calls(row, range(first, first + 4))
    check_random_content(row, range(first, first + 4))


@pytest.mark.slow
@pytest.mark.parametrize("row", ROWS)
def test_many_random_answers_fit_their_schemas(row):
    first = 100 + 40 * ROWS.index(row)
    check_random_calls(row, range(first, first + 40))
    check_random_content(row, range(first, first + 12))


# The other samples have slips, which a constrained answer cannot.
EXACT = {
    "Hermes": ('{"name": "now"}', '{"name": "now", "arguments": {}}'),
    "Qwen3-Coder": ("</tool_call>\n<function=now>", "</tool_call>\n<tool_call>\n<function=now>"),
    "Kimi-K2": ("begin|> <|", "begin|><|", "now:1", "now:0"),
}


@pytest.mark.parametrize("row", [row for row in ROWS if row not in ("gpt-oss", "Llama 3")])
@pytest.mark.parametrize("strict", [["get", "now"], ["now"]])
def test_a_model_may_write_its_calls_as_it_was_trained_to(row, strict):
    answer, slips = SAMPLES[row][1], EXACT.get(row, ())
    for slip, exact in zip(slips[::2], slips[1::2], strict=True):
        answer = answer.replace(slip, exact)
    layout = layout_of(row, SCHEMAS | {"now": None}, strict=strict)
    assert recite(row, layout, answer) == ("Hm.", "Wait.", [GET, NOW])
    assert recite(row, layout, answer.replace("get", "Oslo")) is None
    assert (recite(row, layout, re.sub(r"(?<=[ \n>:])3", "3.5", answer)) is None) == ("get" in strict)


def test_calls_that_are_a_whole_answer():
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    call = '<|channel|>commentary to=functions.get <|constrain|>json<|message|>{"city": "12", "days": 3}'
    layout = layout_of("gpt-oss", SCHEMAS, strict=["get"])
    assert recite("gpt-oss", layout, thought + call) == ("Hm.", "", [GET])
    assert recite("gpt-oss", layout, thought + "<|channel|>final<|message|>No.") == ("Hm.", "No.", [])
    layout = layout_of("Llama 3", SCHEMAS, strict=["get"])
    for opener in ("", "<|python_tag|>"):
        call = opener + '{"name": "get", "parameters": {"city": "12", "days": 3}}'
        assert recite("Llama 3", layout, call) == ("", "", [GET])
        assert recite("Llama 3", layout, call.replace("get", "Oslo")) is None


@pytest.mark.parametrize("row", ["Hermes", "Qwen3-Coder", "Gemma 4", "DeepSeek-V4"])
def test_arguments_are_given_while_they_are_written(row):
    parser = ConstrainedParser(layout_of(row, SCHEMAS, strict=["get"]))
    *_, last = events = parser.feed(SAMPLES[row][1].partition("12")[0] + "Osl")
    assert "".join(event.text for event in events if isinstance(event, MoreArguments)) == '{"city": "Osl'
    assert parser.in_call and not last.is_last


@pytest.mark.parametrize(
    "constraint, fitting, other",
    [
        (JsonSchema("it", {"type": "array"}), '["</think>"]', "{}"),
        (Regex("it", r" \d+/\w\n"), " 12/a\n", "12/a\n"),
        (OneOf("it", ["yes", "yes.*", "nø"]), "yes.*", "yes."),
        (Grammar("it", 'root ::= "(" root* ")"'), "(()())", "(()"),
        (Grammar("it", 'start: WORD ("+" WORD)*\nWORD: /[a-z]+/'), "a+bc", "a+"),
    ],
)
def test_a_constraint_starts_after_the_reasoning(constraint, fitting, other):
    final = "<|channel|>final<|message|>"
    starts = [
        ("Hermes", "", "", ""),
        ("Hermes", "", "<think>\n{Hm}\n</think>\n\n", "{Hm}"),
        ("Hermes", "<think>", "{Hm}</think>\n\n", "{Hm}"),
        ("gpt-oss", "", final, ""),
        ("gpt-oss", "", "<|channel|>analysis<|message|>{Hm}<|end|><|start|>assistant" + final, "{Hm}"),
    ]
    for row, begun, start, reasoning in starts:
        layout = layout_of(row, content=constraint, begun=begun)
        assert recite(row, layout, start + fitting) == (reasoning, fitting, [])
        assert recite(row, layout, start + other) is None
        assert recite(row, layout, start) is None


class Colour(enum.Enum):
    RED = "red"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    colour: Colour = Colour.RED


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friend: "Dog | None" = None


class Owner(pydantic.BaseModel, extra="forbid"):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    id: uuid.UUID
    born: datetime
    money: decimal.Decimal
    price: Annotated[decimal.Decimal, pydantic.Field(max_digits=5, decimal_places=2)]
    site: pydantic.HttpUrl | None
    place: tuple[float, float]
    counts: dict[Colour, int]
    data: bytes
    other: Any


ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
ZOD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "mail": {"type": "string", "format": "email", "pattern": ZOD_EMAIL},
        "count": {"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1},
        "again": {"$ref": "#/properties/count"},
        "record": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "null"}},
        "maybe": {"anyOf": [{"not": {}}, {"type": "string", "nullable": True}]},
        "pair": {"type": "array", "items": [{"type": "null"}, {"const": 1}], "minItems": 2, "maxItems": 2},
    },
    "required": ["mail", "count", "again", "record", "maybe", "pair"],
    "additionalProperties": False,
    "x-guidance": {"lenient": True, "item_separator": ";"},
}


@pytest.mark.parametrize("row", ["Hermes", "Qwen3-Coder"])
@pytest.mark.parametrize(
    "schema", [Owner.model_json_schema(), Dog.model_json_schema(), ZOD], ids=["all", "self", "zod"]
)
def test_schemas_as_libraries_write_them(row, schema):
    answers = (babble(row, layout_of(row, {"f": schema}, must_call="f"), seed) for seed in range(20))
    jsonschema.validate(next(filter(None, answers))[2][0][1], schema)


def inside(part):
    return JsonSchema("it", {"properties": {"a": {"items": {"$ref": "#/$defs/B"}}}, "$defs": {"B": part}})


def chain(length):
    rules = "".join(f'r{n}: "a" r{n + 1}\n' for n in range(length))
    return Grammar("it", f'start: r0\n{rules}r{length}: "b"')


@pytest.mark.parametrize(
    "constraint, words",
    [
        (inside({"uniqueItems": True}), "it.$defs.B.uniqueItems: no grammar"),
        (inside({"pattern": "(?=a)b"}), "it.$defs.B: regex parse error: error: look-around"),
        (inside({"oneOf": [{"type": "number"}, {"type": "integer"}]}), "it.$defs.B: the choices of `oneOf`"),
        (inside({"type": "strnig"}), "it.$defs.B: "),
        (inside({"minLength": "3"}), "it.$defs.B: "),
        (inside({"$ref": "other.json"}), "it.$defs.B.$ref: a reference must point into"),
        (inside({"$ref": "#/nothing"}), "there is nothing at #/nothing"),
        (inside({"properties": []}), "it.$defs.B.properties: must be an object"),
        (inside(3), "it.$defs.B: a schema must be"),
        (inside({"pattern": "a?" * 3000}), "may have 4096 characters"),
        (inside(functools.reduce(lambda part, _: {"items": part}, range(60), {})), "nested 48 deep"),
        (inside({"const": functools.reduce(lambda part, _: [part], range(200), [])}), "nested 48 deep"),
        (inside({"anyOf": [{}] * 10_001}), "may have 10000 parts"),
        (inside({"required": list(map(str, range(50_000)))}), "may name 5000 properties"),
        (inside({"enum": [dict.fromkeys(map(str, range(30_000)))]}), "may name 5000 properties"),
        (inside({"const": "a" * 2**19}), "may come to 524288 characters"),
        (JsonSchema("it", {"type": "integer", "minimum": 3, "maximum": 2}), "it: Unsatisfiable schema: minimum"),
        (JsonSchema("it", False), "it: Unsatisfiable"),
        (Regex("it", "(a"), "unclosed group"),
        (Grammar("it", "start: other"), "other"),
        (Grammar("it", "root ::= ("), "it: "),
        (Grammar("it", "start: %json {}"), "cannot hold a schema"),
        (chain(MAX_GRAMMAR_PARTS), "may have 1000 rules"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_its_place(constraint, words):
    with pytest.raises(Invalid, match=re.escape(words)):
        guide_of("Hermes", layout_of("Hermes", content=constraint))


def test_a_functions_schema_is_refused_by_its_name_and_only_if_it_is_held_to():
    schemas = {"f": {"properties": {"a": {"pattern": "(a"}}}, "g": {"anyOf": [{"required": ["a"]}]}, "h": None}
    guide_of("GLM-4.5", layout_of("GLM-4.5", schemas, strict=["h"]))
    for name, place in (("f", "tools[f].parameters.properties.a: "), ("g", "tools[g].parameters.anyOf: ")):
        with pytest.raises(Invalid, match=re.escape(place)):
            guide_of("GLM-4.5", layout_of("GLM-4.5", schemas, must_call=name))
    assert layout_of("GLM-4.5", schemas) is None


@pytest.mark.slow
def test_the_largest_that_are_accepted_compile():
    wide = {"properties": {str(n): {"type": "null"} for n in range(MAX_NAMES)}}
    deep = functools.reduce(lambda part, _: {"properties": {"a": part}}, range(45), {})
    for constraint in (chain(MAX_GRAMMAR_PARTS - 2), JsonSchema("it", wide), inside(deep)):
        assert allowed(guide_of("Hermes", layout_of("Hermes", content=constraint))).any()
