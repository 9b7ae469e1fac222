"""Writes the grammar of a constrained answer, in llguidance's dialect of Lark.

Its lexer is greedy and never goes back, so blanks always belong to the markup that follows them, and free text is ended
by a lazy rule. Markers are plain text here, as they are to the parser.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from gpud.engine.constraints.arguments import Arguments, Tag, Text
from gpud.engine.constraints.json_schema import MAX_PATTERN_CHARACTERS, PreparedSchema, Schema
from gpud.engine.constraints.kinds import Constraint, Grammar, JsonSchema, OneOf, Regex
from gpud.engine.constraints.layout import BLANKS, AnswerLayout, literal, markup
from gpud.errors import Invalid

MAX_CHARACTERS = 2**19
"""Of all of a request's constraints, without their remarks."""
MAX_GRAMMAR_CHARACTERS = 2**15
MAX_GRAMMAR_PARTS = 1000
"""Rules and brackets. llguidance compiles them by recursion, and some thousands overflow the stack."""
ANY_KEY = r"[A-Za-z0-9_$@.-]{1,128}"

_ANYTHING = "(?s:.*)"
_JSON_OPTIONS = {"x-guidance": {"whitespace_pattern": r" |\n[ \t]{0,40}"}}


def json_grammar(schema: PreparedSchema, part: Schema) -> dict[str, Any]:
    return {"json_schema": schema.standalone(part) | _JSON_OPTIONS}


class AnswerGrammar:
    """The rules for one request. Each method adds those of one part of the answer, and returns an expression for it."""

    def __init__(self, layout: AnswerLayout) -> None:
        self.schemas = [function.schema for function in layout.functions.values()]
        self.field = layout.content.field if layout.content else "tools"
        self._layout, self._writing = layout, layout.format.calls.writing
        self._rules: dict[tuple[str, bool], str] = {}
        self._inner: dict[str, str] = {}
        """The name of each grammar that the rules refer to, by its JSON."""
        self._size = 0
        self._call = ""
        """The rule for a name and its arguments, once there is one."""
        start = self._start()
        # Forcing would allow only the tokens that the tokenizer makes of a fixed text, and call Python to find them.
        lines = ['%llguidance {"no_forcing": true}', f"start: {start}"]
        lines += [f"{name}{'[lazy]' if lazy else ''}: {body}" for (body, lazy), name in self._rules.items()]
        inner = [json.loads(grammar) | {"name": name} for grammar, name in self._inner.items()]
        self.text = json.dumps({"grammars": [{"lark_grammar": "\n".join(lines)}, *inner]})

    def _rule(self, body: str, lazy: bool = False) -> str:
        self._count(body)
        return self._rules.setdefault((body, lazy), f"r{len(self._rules)}")

    def _refer(self, grammar: dict[str, Any]) -> str:
        text = json.dumps(grammar)
        if text not in self._inner:
            self._count(text)
        return self._rule("@" + self._inner.setdefault(text, f"g{len(self._inner)}"))

    def _count(self, text: str) -> None:
        self._size += len(text)
        if self._size > MAX_CHARACTERS:
            why = f"a request's constraints may come to {MAX_CHARACTERS} characters, without descriptions"
            raise Invalid(f"{self.field}: {why}", self.field)

    def _either(self, choices: Iterable[str]) -> str:
        return self._rule(" | ".join(choices))

    def _up_to(self, marker: str) -> str:
        return self._rule(f"/{_ANYTHING}{literal(marker)}/", lazy=True)

    def _at_once(self, marker: str) -> str:
        blanks = BLANKS if self._layout.content else r"[ \n]*"  # free content may begin with any number
        return self._rule(f"/{blanks}{literal(marker)}/", lazy=True)

    # Reasoning and content

    def _start(self) -> str:
        layout, thinking = self._layout, self._layout.format.thinking
        match layout.begins:
            case "arguments":
                (function,) = layout.functions.values()
                return self._arguments(function) + self._ending()
            case "name":
                return self._calls()
            case "content":
                return self._content()
            case "answer":
                return self._answer(gap="")
        reasoned = f"{self._up_to(thinking.closer)} {self._answer(layout.gap)}"
        if layout.begins == "reasoning":
            return reasoned
        return f"{self._at_once(thinking.opener)} {reasoned} | {self._answer(gap='')}"

    def _answer(self, gap: str) -> str:
        layout = self._layout
        before = _exactly(layout.format.thinking.answer_start + gap)
        if isinstance(layout.content, JsonSchema):
            before += r" /[ \n]{1,8}/?"
        calls = [
            f"{self._at_once(opener)} {_markup(rest)} {self._calls()}"
            for opener, rest in layout.first_openers.items()
            if layout.content or opener not in layout.openers
        ]
        return self._either([f"{before} {self._content()}", *calls])

    def _content(self) -> str:
        if self._layout.content:
            return self._constrained(self._layout.content)
        calls = [f"{self._up_to(mark)} {_markup(rest)} {self._calls()}" for mark, rest in self._layout.openers.items()]
        return self._either(["/(?s:.+)/?", *calls])

    def _constrained(self, constraint: Constraint) -> str:
        match constraint:
            case JsonSchema(field, given):
                if not any(schema.field == field for schema in self.schemas):
                    self.schemas.append(PreparedSchema(given, field))
                return self._refer(json_grammar(self.schemas[-1], self.schemas[-1].root))
            case Regex(field, pattern):
                if len(pattern) > MAX_PATTERN_CHARACTERS:
                    raise Invalid(f"{field}: a pattern may have {MAX_PATTERN_CHARACTERS} characters", field)
                return self._rule(f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""')
            case OneOf(_, texts):
                return self._rule("/" + "|".join(map(literal, texts)) + "/" if any(texts) else '""')
        assert isinstance(constraint, Grammar)
        return self._refer({"lark_grammar": _as_lark(constraint)})

    # Calls

    def _calls(self) -> str:
        """From the first one's name on."""
        layout, writing = self._layout, self._writing
        if not self._call:
            named = (f"/{layout.name_pattern(name)}/ {self._arguments(f)}" for name, f in layout.functions.items())
            self._call = self._either(named)
        if layout.one_call or writing.again is None:
            return self._call + self._ending()
        return f"{self._call} ({_markup(writing.after + writing.again)} {self._call})*{self._ending()}"

    def _ending(self) -> str:
        return " " + _markup(self._writing.after + self._writing.last)

    def _arguments(self, function: Arguments) -> str:
        if not self._writing.argument:
            return r"/[ \n]{1,8}/? " + self._refer(json_grammar(function.schema, function.schema.root))
        comma = _exactly(self._writing.comma)
        first = later = '""'  # the tags from here on, if none stands before them and if some do
        for tag in reversed(function.tags):
            own = self._tag(function, tag)
            if tag.key is None:
                first = self._rule(f"({own} ({comma} {own})*)?")
            elif tag.required:
                first, later = self._rule(f"{own} {later}"), self._rule(f"{comma} {own} {later}")
            else:
                first, later = self._rule(f"{own} {later} | {first}"), self._rule(f"({comma} {own})? {later}")
        return first

    def _tag(self, function: Arguments, tag: Tag) -> str:
        value, writing = tag.value, self._writing
        if value is None:
            as_json = [self._json_tag(function, tag, True)] if writing.text_argument else []
            return self._either([self._text_tag(tag, Text()), *as_json])
        if not isinstance(value, Text):
            return self._json_tag(function, tag, value)
        if not value.or_null:
            return self._text_tag(tag, value)
        if writing.text_argument:
            return self._either([self._text_tag(tag, value), self._json_tag(function, tag, {"type": "null"})])
        return self._either([self._text_tag(tag, value), self._text_tag(tag, Text(["null"]))])

    def _text_tag(self, tag: Tag, text: Text) -> str:
        head, closer = self._writing.around(is_text=True)
        if text.choices:
            value = self._rule(f"/({'|'.join(map(literal, text.choices))}){literal(closer)}/", lazy=True)
        elif text.shortest or text.longest is not None:
            lengths = f"{text.shortest},{'' if text.longest is None else text.longest}"
            without_closer = f"~/{_ANYTHING}{literal(closer)}{_ANYTHING}/"
            value = self._rule(f"(/(?s:.{{{lengths}}})/ & {without_closer}) /{literal(closer)}/", lazy=True)
        else:
            value = self._up_to(closer)
        return self._rule(f"/{head_pattern(head, _key_pattern(tag))}/ {value}")

    def _json_tag(self, function: Arguments, tag: Tag, schema: Schema) -> str:
        head, closer = self._writing.around(is_text=False)
        value = self._refer(json_grammar(function.schema, schema))
        return self._rule(f"/{head_pattern(head, _key_pattern(tag))}/ {value} {_markup(closer)}")


def head_pattern(head: str, key: str) -> str:
    """Of all that comes before a value. A line break at its end is exact, since the value may begin with more."""
    before, after = head.split("KEY")
    padding = after[len(after.rstrip("\n")) :]
    return (markup(before) or BLANKS) + key + markup(after).removeprefix(BLANKS) + literal(padding)


def _key_pattern(tag: Tag) -> str:
    return ANY_KEY if tag.key is None else literal(tag.key)


def _markup(text: str) -> str:
    return f"/{markup(text)}/" if text.strip("\n") else ""


def _exactly(text: str) -> str:
    return f"/{literal(text)}/" if text else ""


def _as_lark(grammar: Grammar) -> str:
    def refusal(why: str) -> Invalid:
        return Invalid(f"{grammar.field}: {why}", grammar.field)

    if len(grammar.text) > MAX_GRAMMAR_CHARACTERS:
        raise refusal(f"a grammar may have {MAX_GRAMMAR_CHARACTERS} characters")
    try:
        lark: str = any_to_lark(grammar.text)
    except Exception as error:  # the library raises no narrower class
        raise refusal(f"this is neither Lark nor GBNF: {str(error)[:300]}") from None
    if len(re.findall(r"[:(\[]", lark)) > MAX_GRAMMAR_PARTS:
        raise refusal(f"a grammar may have {MAX_GRAMMAR_PARTS} rules and brackets")
    if max(map(len, re.findall(r"/(?:[^/\\\n]|\\.)*+", lark)), default=0) > MAX_PATTERN_CHARACTERS:
        raise refusal(f"a pattern may have {MAX_PATTERN_CHARACTERS} characters")
    if re.search(r"%(json|lark)\b", lark):
        raise refusal("a grammar cannot hold a schema, or another grammar")
    return lark
