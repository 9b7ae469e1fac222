"""What a constrained answer is made of. `grammar.py` holds the model to it, and `parser.py` reads it."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from gpud.engine.constraints.arguments import Arguments
from gpud.engine.constraints.kinds import Constraint, JsonSchema
from gpud.engine.text.chat import Conversation
from gpud.engine.text.chat_formats import ChatFormat
from gpud.engine.text.output_parser import OutputSpec
from gpud.errors import Invalid

Place = Literal["start", "reasoning", "answer", "content", "name", "arguments"]
"""At the `start` the model may begin to reason. The `answer` follows the reasoning: content, calls, or both."""

BLANKS = r"[ \n]{0,8}"
"""Before a piece of markup. Without a bound, a model that may not say what it wants to writes blanks for ever."""


@dataclass(frozen=True)
class AnswerLayout:
    """Reasoning, and then constrained content or calls; or else free content, which calls may follow."""

    format: ChatFormat
    begins: Place
    """Where the prompt leaves off."""
    content: Constraint | None
    functions: Mapping[str, Arguments] = field(default_factory=dict)
    one_call: bool = False

    @classmethod
    def of_chat(cls, conversation: Conversation, spec: OutputSpec, content: Constraint | None) -> "AnswerLayout | None":
        """None if nothing in the answer is constrained."""
        must_call, given = conversation.must_call, spec.schemas or {}
        if not (content or must_call or given.keys() & conversation.strict):
            return None
        if content and conversation.continues:
            raise Invalid(f"{content.field}: a message that is continued cannot be constrained", content.field)
        held = {name for name, schema in given.items() if name in conversation.strict or (must_call and schema)}
        functions = {
            name: Arguments(name, schema, name in held, spec.format.calls.writing)
            for name, schema in given.items()
            if must_call in (True, False, name)
        }
        begins: Place
        if must_call:
            begins, content = "name" if must_call is True else "arguments", None
        elif spec.begun:
            begins = "reasoning"
        elif conversation.continues:
            begins = "content"
        else:
            begins = "start" if spec.may_reason else "answer"
        return cls(spec.format, begins, content, functions, spec.one_call)

    @functools.cached_property
    def openers(self) -> dict[str, str]:
        """Each begins a call wherever it stands in free content. With it is the markup up to the name."""
        row = self.format.calls
        if not self.functions or self.format.thinking.answer_start:  # there, a call is a message of its own
            return {}
        after_first = row.start.rpartition(row.openers[0])[2]
        return {
            opener: row.start.partition(opener)[2] if opener in row.start else after_first for opener in row.openers
        }

    @functools.cached_property
    def first_openers(self) -> dict[str, str]:
        """Those that begin a call before any content."""
        start = self.format.calls.start
        is_marked = any(opener in start for opener in self.openers)
        looks_like_content = self.content and not self.format.thinking.answer_start
        if not self.functions or is_marked or looks_like_content:
            return self.openers
        return self.openers | {start: ""}

    @property
    def gap(self) -> str:
        """Between the reasoning and content whose own blanks count, where the model expects some."""
        is_exact = self.content and not isinstance(self.content, JsonSchema)
        return "\n\n" if is_exact and not self.format.thinking.answer_start else ""

    def name_pattern(self, name: str) -> str:
        return markup(self.format.calls.named.replace("NAME", name)).removeprefix(BLANKS)


def markup(text: str) -> str:
    """A pattern for it. The releases of one model differ in their line breaks, so any blanks may stand for those."""
    return "".join(BLANKS + literal(line) for line in text.split("\n") if line)


def literal(text: str) -> str:
    """A pattern that means the same to Python and to llguidance."""
    return re.sub(r"(?![0-9A-Za-z])[\x00-\x7f]", lambda sign: f"\\x{ord(sign[0]):02x}", text)
