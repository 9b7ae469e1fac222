"""How models write their reasoning and their tool calls. A format is a row, found by a sign in the chat template."""

# ruff: noqa: RUF001  (DeepSeek writes its markers with full-width bars)

import re
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field, replace
from typing import Literal

from gpud.engine.text import harmony

State = Literal["between", "reasoning", "content", "header", "call"]
"""An answer starts `between` parts. There, a marker counts only if nothing but white space comes before it."""
Moves = Mapping[State, Mapping[str, State]]
"""In each state, the state that each marker leads to."""

NAME = r"[\w.:/-]{1,256}"
"""Of a function. OpenAI's own rule is narrower than what MCP servers send."""


@dataclass(frozen=True, eq=False)
class Thinking:
    """How a family of models sets its reasoning apart from its answer."""

    sign: str
    """Words that the source of such a template has."""
    opener: str
    closer: str
    moves: Moves
    answer_start: str = ""
    """What content must start with."""
    on_request: bool = False
    """The model reasons only where the prompt shows it these markers."""


def _enclosed(sign: str, opener: str, closer: str, around_answer: tuple[str, str] | None = None) -> Thinking:
    between: dict[str, State] = {opener: "reasoning", closer: "between"}
    reasoning: dict[str, State] = {opener: "reasoning", closer: "between"}
    content: dict[str, State] = {}
    if around_answer:
        start, end = around_answer
        between[start] = reasoning[start] = "content"
        between[end] = content[end] = "between"
    if closer.endswith(":"):  # markers that are phrases take the space after them
        between[opener + " "] = "reasoning"
        between[closer + " "] = reasoning[closer + " "] = "between"
    return Thinking(sign, opener, closer, {"between": between, "reasoning": reasoning, "content": content})


def _channels() -> Thinking:
    """gpt-oss's answer is a list of messages, each with a header that `harmony.py` reads."""
    ends: dict[str, State] = dict.fromkeys(harmony.ENDS, "between")
    headers: dict[str, State] = dict.fromkeys(harmony.HEADER_STARTS, "header")
    slipped: dict[str, State] = dict.fromkeys(harmony.LOOSE_HEADER_STARTS, "header")
    moves: Moves = {
        "between": ends | headers | slipped,
        "reasoning": ends | headers,
        "content": ends | headers,
        "header": ends | {harmony.BODY: "content"},
    }
    final = "<|channel|>final<|message|>"
    return Thinking("<|channel|>", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", moves, final)


_THOUGHT_PHRASE = "Here is my thought process:"
THINKING = (
    _channels(),
    replace(_enclosed(_THOUGHT_PHRASE, _THOUGHT_PHRASE, "Here is my response:"), on_request=True),  # Granite 3.2
    _enclosed("<|channel>", "<|channel>thought", "<channel|>"),  # Gemma 4
    replace(  # Granite 3.3
        _enclosed("<response></response>", "<think>", "</think>", ("<response>", "</response>")), on_request=True
    ),
    _enclosed("", "<think>", "</think>"),
)


@dataclass(frozen=True)
class Tags:
    """A way to write arguments that is not JSON: each is a key and a bare value."""

    key_start: str
    key: str
    """The pattern of all that comes before a value. Its group is the key; a second one says that the value is text."""
    value_end: str
    padding: str
    """What stands on both sides of a value, and is no part of it."""


TAGS = (
    Tags("<parameter", r"""<parameter(?:=| name=)["']?([^<>"'\n]{1,256})["']?(?:>|(?=\n))""", "</parameter>", "\n"),
    Tags("<arg_key>", r"<arg_key>([^<]{1,256})(?:(?:</arg_key>\s*+)?<arg_value>|</arg_key>)", "</arg_value>", ""),
    Tags(
        "<｜DSML｜parameter",
        r'<｜DSML｜parameter name="([^<>"\n]{1,256})"(?: string="(?:(true)|false)")?>',
        "</｜DSML｜parameter>",
        "",
    ),
)


@dataclass(frozen=True)
class Writing:
    """The rest of a call as its model was trained to write it. A constrained call is held to exactly this."""

    after: str
    """What follows the arguments."""
    again: str | None
    """What follows that, up to the next call's name. None if an answer has only one."""
    last: str = ""
    """What follows instead, after the last call."""
    argument: str = ""
    """One argument, with KEY and VALUE, where they are not a JSON object."""
    text_argument: str = ""
    """The same for a string, if that differs."""
    comma: str = ""
    """Between two such arguments."""

    def around(self, is_text: bool) -> tuple[str, str]:
        """What stands before a value, and after it."""
        head, _, closer = (self.text_argument if is_text and self.text_argument else self.argument).partition("VALUE")
        return head, closer


@dataclass(frozen=True, eq=False)
class Calls:
    """The markers around a family's tool calls, and how its template wants earlier ones.

    Between the markers, `tool_calls.py` reads the syntax of any family, because models mix them up.
    """

    name: str
    sign: str
    """A pattern that the source of such a template has."""
    openers: tuple[str, ...]
    """Any of them begins a call, and several may stand in a row."""
    closers: tuple[str, ...]
    """Any of them ends a call, and more may follow."""
    start: str
    """What a call starts with, up to the function's name. `tool_choice` puts these words into the model's mouth."""
    named: str
    """What follows, with NAME for the name, up to the arguments."""
    writing: Writing
    separators: tuple[str, ...] = ()
    """Markers beside the function's name."""
    namespace: str = "functions."
    """It may stand before the name."""
    quote: str | None = None
    """A marker on both sides of each string, in what is otherwise JSON with bare keys. Nothing is escaped."""
    pads_values: bool = True
    """Whether values between tags have those tags' padding."""
    unmarked_start: str | None = None
    """How a call begins whose opener is missing. It counts only between parts, and only with a closer if it has any."""
    ends_with_json: bool = False
    """Whole JSON makes a whole call, even in an answer that was cut short before the closer."""
    stop_token: str | None = None
    """It ends a call and the answer, although not every checkpoint lists it as an end."""
    id: str | None = None
    """The form of ids that the model was trained on. Earlier calls are renamed so."""
    listed_after: str | None = None
    """For a template that cannot write earlier calls: they are a JSON list after this marker."""
    instructions: str | None = None
    """For a template that does not read `tools`: this follows their list in a system message."""
    one_per_message: bool = False
    words_as_reasoning: bool = False
    """For a template that would put the words beside a call after its result, and end the model's turn there."""
    reasoning_key: str = "reasoning_content"
    function_defaults: Mapping[str, str] = field(default_factory=dict)
    efforts: tuple[str, ...] = ()
    """The values of `reasoning_effort` that the model knows, where its template would take any."""


_SECTION, _CALL, _SEPARATOR = "<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>"
_CALL_END, _SECTION_END = "<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"
_JSON_LIST = Writing(after="}", again=',\n{"name": "', last="\n]")
_DEEPSEEK_RULE = "To call tools, write exactly this, with one inner part for each call:\n"


def _dsml(name: str, sign: str, section: str) -> Calls:
    invoke = "<｜DSML｜invoke name="
    argument = '<｜DSML｜parameter name="KEY" string="{}">VALUE</｜DSML｜parameter>'
    return Calls(
        name,
        sign=sign,
        openers=(f"<｜DSML｜{section}>", invoke),
        closers=("</｜DSML｜invoke>", f"</｜DSML｜{section}>"),
        start=f'\n\n<｜DSML｜{section}>\n{invoke}"',
        named='NAME">\n',
        writing=Writing(
            after="</｜DSML｜invoke>",
            again=f'\n{invoke}"',
            last=f"\n</｜DSML｜{section}>",
            argument=argument.format("false"),
            text_argument=argument.format("true"),
        ),
    )


CALLS = (
    Calls(
        "gpt-oss",
        sign=r"<\|channel\|>",
        openers=harmony.HEADER_STARTS,
        closers=harmony.ENDS,
        start="<|channel|>commentary to=functions",
        named=".NAME <|constrain|>json<|message|>",
        writing=Writing(after="", again=None),
        ends_with_json=True,
        stop_token="<|call|>",
        one_per_message=True,
        reasoning_key="thinking",
        efforts=("low", "medium", "high"),
        function_defaults={"description": ""},
    ),
    Calls(
        "Gemma 4",
        sign=r"<\|tool_call>",
        openers=("<|tool_call>",),
        closers=("<tool_call|>",),
        start="<|tool_call>call:",
        named="NAME{",
        writing=Writing(
            after="}<tool_call|>",
            again="<|tool_call>call:",
            argument="KEY:VALUE",
            text_argument='KEY:<|"|>VALUE<|"|>',
            comma=",",
        ),
        namespace="call:",
        quote='<|"|>',
        ends_with_json=True,
        stop_token="<|tool_response>",
        words_as_reasoning=True,
    ),
    _dsml("DeepSeek-V3.2", r"(?s)\A(?=.*｜DSML｜).*function_calls>", "function_calls"),
    _dsml("DeepSeek-V4", "｜DSML｜", "tool_calls"),
    Calls(
        "DeepSeek-V3",
        sign=f"(?s){_SEPARATOR}.{{0,200}}```json",
        openers=(_SECTION, _CALL),
        closers=(_CALL_END, _SECTION_END),
        start=f"{_SECTION}{_CALL}function{_SEPARATOR}",
        named="NAME\n```json\n",
        writing=Writing(after=f"\n```{_CALL_END}", again=f"\n{_CALL}function{_SEPARATOR}", last=_SECTION_END),
        separators=(_SEPARATOR,),
        instructions=f"{_DEEPSEEK_RULE}{_SECTION}{_CALL}function{_SEPARATOR}NAME\n```json\nARGUMENTS\n```"
        f"{_CALL_END}{_SECTION_END}",
    ),
    Calls(
        "DeepSeek-V3.1",
        sign=_SEPARATOR,
        openers=(_SECTION, _CALL),
        closers=(_CALL_END, _SECTION_END),
        start=_SECTION + _CALL,
        named="NAME" + _SEPARATOR,
        writing=Writing(after=_CALL_END, again=_CALL, last=_SECTION_END),
        separators=(_SEPARATOR,),
        instructions=f"{_DEEPSEEK_RULE}{_SECTION}{_CALL}NAME{_SEPARATOR}JSON_ARGUMENTS{_CALL_END}{_SECTION_END}",
    ),
    Calls(
        "Kimi-K2",
        sign=r"<\|im_middle\|>",
        openers=("<|tool_calls_section_begin|>", "<|tool_call_begin|>"),
        closers=("<|tool_call_end|>", "<|tool_calls_section_end|>"),
        start="<|tool_calls_section_begin|><|tool_call_begin|>functions",
        named=".NAME:0<|tool_call_argument_begin|>",
        writing=Writing(
            after="<|tool_call_end|>", again="\n<|tool_call_begin|>functions", last="\n<|tool_calls_section_end|>"
        ),
        separators=("<|tool_call_argument_begin|>",),
        id="functions.{name}:{number}",
    ),
    Calls(
        "GLM-4.5",
        sign="<arg_key>",
        openers=("<tool_call>",),
        closers=("</tool_call>",),
        start="<tool_call>",
        named="NAME\n",
        writing=Writing(
            after="</tool_call>", again="\n<tool_call>", argument="<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>"
        ),
    ),
    Calls(
        "MiniMax-M2",
        sign="<minimax:tool_call>",
        openers=("<minimax:tool_call>", "<invoke name="),
        closers=("</invoke>", "</minimax:tool_call>"),
        start='<minimax:tool_call>\n<invoke name="',
        named='NAME">\n',
        writing=Writing(
            after="</invoke>",
            again='\n<invoke name="',
            last="\n</minimax:tool_call>",
            argument='<parameter name="KEY">VALUE</parameter>',
        ),
        pads_values=False,
    ),
    Calls(
        "Qwen3-Coder",
        sign="<parameter=",
        openers=("<tool_call>", "<function="),
        closers=("</function>", "</tool_call>"),
        start="<tool_call>\n<function=",
        named="NAME>\n",
        writing=Writing(
            after="</function>\n</tool_call>",
            again="\n<tool_call>\n<function=",
            argument="<parameter=KEY>\nVALUE\n</parameter>",
        ),
    ),
    Calls(
        "Granite 3",
        sign=r"(?s)\A(?!.*</tool_call>).*<\|start_of_role\|>",
        openers=("<|tool_call|>", "<tool_call>"),
        closers=(),
        start='<|tool_call|>[{"name": "',
        named='NAME", "arguments":',
        writing=_JSON_LIST,
        ends_with_json=True,
        listed_after="<|tool_call|>",
    ),
    Calls(
        "Mistral",
        sign=r"\[TOOL_CALLS\]",
        openers=("[TOOL_CALLS]",),
        closers=(),
        start='[TOOL_CALLS] [{"name": "',
        named='NAME", "arguments":',
        writing=_JSON_LIST,
        separators=("[ARGS]",),
        ends_with_json=True,
        id="{number:09}",  # its template refuses any other length
    ),
    Calls(
        "Nemotron Nano 2",
        sign="<TOOLCALL>",
        openers=("<TOOLCALL>",),
        closers=("</TOOLCALL>",),
        start='<TOOLCALL>[{"name": "',
        named='NAME", "arguments":',
        writing=replace(_JSON_LIST, last="\n]</TOOLCALL>"),
        ends_with_json=True,
    ),
    Calls(
        "Llama 3",
        sign='"parameters": dictionary',
        openers=("<|python_tag|>",),
        closers=(),
        start='{"name": "',
        named='NAME", "parameters":',
        writing=Writing(after="}", again=None),
        unmarked_start='{"',
        ends_with_json=True,
    ),
    Calls(
        "Hermes",
        sign="",  # the commonest format, and so the best guess
        openers=("<tool_call>",),
        closers=("</tool_call>",),
        start='<tool_call>\n{"name": "',
        named='NAME", "arguments":',
        writing=Writing(after="}\n</tool_call>", again='\n<tool_call>\n{"name": "'),
        unmarked_start='{"name"',
        ends_with_json=True,
    ),
)


@dataclass(frozen=True)
class ChatFormat:
    """All the markup of one model's answers."""

    thinking: Thinking
    calls: Calls

    @classmethod
    def of(cls, template: str) -> "ChatFormat":
        """The first rows whose signs the template has. The last of each table fits any."""
        return cls(
            next(row for row in THINKING if row.sign in template),
            next(row for row in CALLS if re.search(row.sign, template)),
        )

    def moves(self, with_calls: bool) -> Moves:
        moves = {state: dict(table) for state, table in self.thinking.moves.items()}
        if not with_calls:
            return moves
        if "header" not in moves:  # or else a header says whether a call follows
            for state in ("between", "reasoning", "content"):
                moves[state] |= dict.fromkeys(self.calls.openers, "call")
            moves["between"] |= dict.fromkeys(self.calls.closers, "between")
            moves["reasoning"] |= dict.fromkeys(self.calls.closers, "reasoning")
        if self.calls.unmarked_start:
            moves["between"][self.calls.unmarked_start] = "call"
        tags = [marker for tags in TAGS for marker in (tags.key_start, tags.value_end)]
        quotes = [self.calls.quote] if self.calls.quote else []
        moves["call"] = dict.fromkeys([*self.calls.openers, *self.calls.closers, *(quotes or tags)], "call")
        return moves

    def spelling(self, with_calls: bool) -> str:
        """Has every marker. A special token that occurs in it must reach the parser."""
        words = [marker for table in self.moves(with_calls).values() for marker in table]
        if with_calls:
            words += [*self.calls.separators, *(tags.key for tags in TAGS)]
        return "\0".join(words)

    @property
    def markup(self) -> str:
        """Has all that a constrained answer may hold beside its words."""
        thinking, calls = self.thinking, self.calls
        written = [thinking.opener, thinking.closer, thinking.answer_start, calls.start, calls.named]
        return "\0".join([self.spelling(with_calls=True), *written, *filter(None, astuple(calls.writing))])

    def call_start(self, name: str | None) -> str:
        return self.calls.start + (self.calls.named.replace("NAME", name) if name else "")
