"""What an answer is made of. They come in the order in which the model wrote them."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Content:
    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: str
    """A JSON object, or its start."""
    is_whole: bool = True
    """If not, `MoreArguments` follow, until the last of them or the end of the answer."""


@dataclass(frozen=True, slots=True)
class MoreArguments:
    text: str
    is_last: bool = False


Event = Reasoning | Content | ToolCall | MoreArguments
