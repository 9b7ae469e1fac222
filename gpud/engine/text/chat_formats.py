"""How models write their reasoning and their tool calls. A format is a row, found by a sign in the chat template."""

# ruff: noqa: RUF001  (DeepSeek writes its markers with full-width bars)

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

State = Literal["between", "reasoning", "content", "call"]
"""An answer starts `between` parts. There, a marker counts only if nothing but white space comes before it."""
Moves = Mapping[State, Mapping[str, State]]
"""In each state, the state that each marker leads to."""

NAME = r"[\w.:/-]{1,256}"
"""Of a function. OpenAI's own rule is narrower than what MCP servers send."""


@dataclass(frozen=True, eq=False)
class Thinking:
    sign: str
    opener: str
    closer: str
    moves: Moves


def _tags(sign: str, opener: str, closer: str, around_answer: tuple[str, str] | None = None) -> Thinking:
    between: dict[str, State] = {opener: "reasoning"}
    content: dict[str, State] = {}
    if around_answer:
        between[around_answer[0]], content[around_answer[1]] = "content", "between"
    return Thinking(sign, opener, closer, {"between": between, "reasoning": {closer: "between"}, "content": content})


_CHANNELS: dict[str, State] = {
    "<|start|>assistant": "between",
    "<|end|>": "between",
    "<|channel|>analysis<|message|>": "reasoning",
    "<|channel|>commentary<|message|>": "content",
    "<|channel|>final<|message|>": "content",
    "<|channel|>final <|constrain|>json<|message|>": "content",
    "<|channel|>final <|constrain|>JSON<|message|>": "content",
}
THINKING = (
    Thinking(  # gpt-oss
        "<|channel|>",
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        {"between": {**_CHANNELS, "to=": "call"}, "reasoning": _CHANNELS, "content": _CHANNELS},
    ),
    _tags("Here is my thought process:", "Here is my thought process:", "Here is my response:"),  # Granite 3.2
    _tags("<response>", "<think>", "</think>", ("<response>", "</response>")),  # Granite 3.3
    _tags("", "<think>", "</think>"),
)


@dataclass(frozen=True, eq=False)
class Calls:
    name: str
    sign: str
    """A pattern that the source of such a template has."""
    openers: tuple[str, ...]
    closer: str | None
    """Without one, the end of the answer closes a call."""
    pattern: str
    """Of a call with its markers. Its groups are `json`, a call or a list of calls; or `name` with `arguments`, a JSON
    object; or `name` with `pairs`. It ends with the closer unless it can tell without one that a call is whole."""
    start: str
    """What a call starts with, up to the function's name. `tool_choice` puts these words into the model's mouth."""
    named: str
    """What follows, with NAME for the name, up to the arguments."""
    pair: str = ""
    """The pattern of one of `pairs`, with a key and a value."""
    trailers: tuple[str, ...] = ()
    """Markers that follow the last call."""
    stop_token: str | None = None
    """It ends a call and the answer, although not every checkpoint lists it as an end."""
    id: str | None = None
    """The form of ids that the model was trained on. Earlier calls are renamed so."""
    listed_after: str | None = None
    """For a template that cannot write earlier calls: they are a JSON list after this marker."""
    instructions: str | None = None
    """For a template that does not read `tools`: this follows their list in a system message."""
    one_per_message: bool = False
    reasoning_key: str = "reasoning_content"
    function_defaults: Mapping[str, str] = field(default_factory=dict)
    efforts: tuple[str, ...] = ()
    """The values of `reasoning_effort` that the model knows, where its template would take any."""


def _section(begin: str, call: str, body: str, end: str) -> str:
    return rf"(?:{re.escape(begin)}\s*)?{re.escape(call)}\s*{body}{re.escape(end)}"


_NAME = f"(?P<name>{NAME})"
_SECTION, _CALL, _SEPARATOR = "<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>"
_CALL_END, _SECTION_END = "<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"
_DEEPSEEK_RULE = "To call tools, write exactly this, with one inner part for each call:\n"

CALLS = (
    Calls(
        "gpt-oss",
        sign=r"<\|channel\|>",
        openers=("<|channel|>commentary to=", "<|channel|>analysis to="),
        closer="<|call|>",
        pattern=rf"(?:<\|channel\|>\w+ )?to=functions\.(?P<name>{NAME}+)(?:<\|channel\|>|<\|constrain\|>|[ \w]){{0,64}}"
        r"<\|message\|>(?P<arguments>.*\})\s*(?:<\|call\|>)?",
        start="<|channel|>commentary to=functions",
        named=".NAME <|constrain|>json<|message|>",
        stop_token="<|call|>",
        one_per_message=True,
        reasoning_key="thinking",
        function_defaults={"description": ""},
        efforts=("low", "medium", "high"),
    ),
    Calls(
        "DeepSeek-V3",
        sign=f"(?s){_SEPARATOR}.{{0,200}}```json",
        openers=(_SECTION, _CALL),
        closer=_CALL_END,
        pattern=_section(
            _SECTION, _CALL, rf"function{_SEPARATOR}{_NAME}\s*```(?:json)?(?P<arguments>.*)```\s*", _CALL_END
        ),
        start=f"{_SECTION}{_CALL}function{_SEPARATOR}",
        named="NAME\n```json\n",
        trailers=(_SECTION_END,),
        instructions=f"{_DEEPSEEK_RULE}{_SECTION}{_CALL}function{_SEPARATOR}NAME\n```json\nARGUMENTS\n```"
        f"{_CALL_END}{_SECTION_END}",
    ),
    Calls(
        "DeepSeek-V3.1",
        sign=_SEPARATOR,
        openers=(_SECTION, _CALL),
        closer=_CALL_END,
        pattern=_section(_SECTION, _CALL, rf"{_NAME}\s*{_SEPARATOR}(?P<arguments>.*)", _CALL_END),
        start=_SECTION + _CALL,
        named="NAME" + _SEPARATOR,
        trailers=(_SECTION_END,),
        instructions=f"{_DEEPSEEK_RULE}{_SECTION}{_CALL}NAME{_SEPARATOR}JSON_ARGUMENTS{_CALL_END}{_SECTION_END}",
    ),
    Calls(
        "Kimi-K2",
        sign=r"<\|im_middle\|>",
        openers=("<|tool_calls_section_begin|>", "<|tool_call_begin|>"),
        closer="<|tool_call_end|>",
        pattern=_section(
            "<|tool_calls_section_begin|>",
            "<|tool_call_begin|>",
            rf"(?:functions\.)?{_NAME}:\d+\s*<\|tool_call_argument_begin\|>(?P<arguments>.*)",
            "<|tool_call_end|>",
        ),
        start="<|tool_calls_section_begin|><|tool_call_begin|>functions",
        named=".NAME:0<|tool_call_argument_begin|>",
        trailers=("<|tool_calls_section_end|>",),
        id="functions.{name}:{number}",
    ),
    Calls(
        "GLM-4.5",
        sign="<arg_key>",
        openers=("<tool_call>",),
        closer="</tool_call>",
        pair=r"<arg_key>([^<]*)</arg_key>\s*<arg_value>((?:(?!<arg_key>).)*?)</arg_value>(?=\s*(?:<arg_key>|\Z))",
        pattern=rf"<tool_call>\s*(?P<name>{NAME}+)(?P<pairs>.*)</tool_call>",
        start="<tool_call>",
        named="NAME\n",
    ),
    Calls(
        "Qwen3-Coder",
        sign="<parameter=",
        openers=("<tool_call>", "<function="),
        closer="</function>",
        pattern=rf"(?:<tool_call>\s*)?<function={_NAME}>(?P<pairs>.*)</function>",
        pair=r"<parameter=([^<>]*)>\n?((?:(?!<parameter=).)*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))",
        start="<tool_call>\n<function=",
        named="NAME>\n",
        trailers=("</tool_call>",),
    ),
    Calls(
        "Granite 3",
        sign=r"(?s)\A(?!.*</tool_call>).*<\|start_of_role\|>",
        openers=("<|tool_call|>", "<tool_call>"),
        closer=None,
        pattern=r"<\|?tool_call\|?>(?P<json>.*[\]}])",
        start='<|tool_call|>[{"name": "',
        named='NAME", "arguments":',
        listed_after="<|tool_call|>",
    ),
    Calls(
        "Mistral",
        sign=r"\[TOOL_CALLS\]",
        openers=("[TOOL_CALLS]",),
        closer=None,
        pattern=r"\[TOOL_CALLS\](?P<json>.*\])",
        start='[TOOL_CALLS] [{"name": "',
        named='NAME", "arguments":',
        id="{number:09}",  # its template refuses any other length
    ),
    Calls(
        "Hermes",
        sign="",  # the commonest format, and so the best guess
        openers=("<tool_call>",),
        closer="</tool_call>",
        pattern=r"<tool_call>(?P<json>.*[\]}])\s*(?:</tool_call>|\Z)",
        start='<tool_call>\n{"name": "',
        named='NAME", "arguments":',
    ),
)


@dataclass(frozen=True)
class Format:
    thinking: Thinking
    calls: Calls

    @classmethod
    def of(cls, template: str) -> "Format":
        """The first rows whose signs the template has. The last of each table fits any."""
        return cls(
            next(row for row in THINKING if row.sign in template),
            next(row for row in CALLS if re.search(row.sign, template)),
        )

    def moves(self, with_calls: bool) -> Moves:
        moves = {state: dict(table) for state, table in self.thinking.moves.items()}
        if not with_calls:
            return {state: {key: to for key, to in table.items() if to != "call"} for state, table in moves.items()}
        moves["between"] |= dict.fromkeys(self.calls.trailers, "between")
        for state in moves:
            if state != "reasoning":  # where a model may think about a call without making it
                moves[state] |= dict.fromkeys(self.calls.openers, "call")
        return moves

    def spelling(self, with_calls: bool) -> str:
        """Has every marker. A special token that occurs in it must reach the parser."""
        words = [marker for table in self.moves(with_calls).values() for marker in table]
        return "\0".join(words + [self.calls.pattern.replace("\\", "")] * with_calls)

    def call_start(self, name: str | None) -> str:
        return self.calls.start + (self.calls.named.replace("NAME", name) if name else "")
