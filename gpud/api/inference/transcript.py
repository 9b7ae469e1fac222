"""Makes a conversation of the items or blocks that an API lists one by one."""

from dataclasses import dataclass, field
from typing import Any

from gpud.api.http.json_bodies import JsonAllowance
from gpud.api.inference.conversation import MAX_MESSAGES, MAX_TOOLS, check_nesting, earlier_call
from gpud.engine.text.chat import Conversation
from gpud.engine.text.history import Function, Message
from gpud.errors import Invalid


@dataclass
class _Answer:
    """One turn of the assistant."""

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)

    def message(self) -> Message:
        extras = {"reasoning_content": join(self.thoughts), "tool_calls": self.calls}
        return {"role": "assistant", "content": join(self.texts)} | {key: part for key, part in extras.items() if part}


class Transcript:
    """Collects messages and functions. All that the assistant wrote in a row becomes one message, as templates want."""

    def __init__(self, field: str) -> None:
        """`field` is the request's name for the list, for errors."""
        self.functions: dict[str, Function] = {}
        """By name."""
        self._field = field
        self._strict: set[str] = set()
        self._turns: list[Message | _Answer] = []
        self._allowance = JsonAllowance(what=f"the `arguments` of all calls in `{field}`")

    def add_text(self, role: str, text: str) -> None:
        if role == "assistant":
            self._answer().texts.append(text)
        else:
            self._turns.append({"role": role, "content": text})

    def add_reasoning(self, text: str) -> None:
        self._answer().thoughts.append(text)

    def add_call(self, call_id: str, name: str, arguments: str | dict[str, Any] | None) -> None:
        calls = self._answer().calls
        if len(calls) == MAX_TOOLS:
            raise Invalid(f"{self._field} may have at most {MAX_TOOLS} calls in a row", self._field)
        calls.append(earlier_call(call_id, name, arguments, self._allowance))

    def add_result(self, call_id: str, text: str) -> None:
        self._turns.append({"role": "tool", "content": text, "tool_call_id": call_id})

    def add_function(self, name: str, description: str | None, parameters: dict[str, Any] | None, strict: bool) -> None:
        """It takes the place of an earlier one with its name."""
        fields = {"name": name, "description": description, "parameters": parameters}
        self.functions[name] = {key: value for key, value in fields.items() if value is not None}
        (self._strict.add if strict else self._strict.discard)(name)

    def _answer(self) -> _Answer:
        last = self._turns[-1] if self._turns else None
        if isinstance(last, _Answer):
            return last
        answer = _Answer()
        self._turns.append(answer)
        return answer

    def conversation(
        self, must_call: str | bool, parallel_calls: bool, effort: str | None, variables: dict[str, Any]
    ) -> Conversation:
        """Agents ask every model for an `effort`, so here it is a hint."""
        if not 0 < len(self._turns) <= MAX_MESSAGES:
            raise Invalid(f"{self._field} must make between 1 and {MAX_MESSAGES} messages", self._field)
        if len(self.functions) > MAX_TOOLS:
            raise Invalid(f"there may be at most {MAX_TOOLS} tools", "tools")
        if must_call is True and not self.functions:
            raise Invalid("this `tool_choice` needs `tools` that gpud can offer to the model", "tool_choice")
        if isinstance(must_call, str) and must_call not in self.functions:
            offered = "the `tools` that gpud can offer to the model"
            raise Invalid(f"`tool_choice` names {must_call}, which is not among {offered}", "tool_choice")
        functions = list(self.functions.values())
        check_nesting("tools", functions)
        check_nesting("chat_template_kwargs", variables)
        return Conversation(
            [turn.message() if isinstance(turn, _Answer) else turn for turn in self._turns],
            functions,
            must_call,
            parallel_calls,
            effort,
            variables,
            strict=self._strict & self.functions.keys(),
            effort_is_hint=True,
        )


def join(texts: list[str]) -> str:
    """The parts of one message, as a chat's are joined."""
    return "\n".join(text for text in texts if text)
