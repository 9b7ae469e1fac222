"""Gathers the tokens of a reply that is not streamed, in little more memory than their numbers take."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from gpud.api.http.quota import Holding
from gpud.engine.generation import PAUSE, Delta, EndOfChoice
from gpud.engine.sampling.sampler import SampledToken
from gpud.engine.text.events import Content, Event, MoreArguments, Reasoning, ToolCall
from gpud.errors import Busy

WHOLE_REPLY_BYTES = 128 * 2**20
"""What one caller's replies may hold together. A token takes about 30 bytes, and 12 more for each alternative."""
_STEP_BYTES = 2**16
_EVENT_BYTES = 200
"""What Python takes for one, beside its text."""


class WholeChoice:
    """All the deltas of one choice."""

    def __init__(self) -> None:
        self.ending: EndOfChoice | None = None
        self._runs: list[tuple[Reasoning | Content | ToolCall, bytearray]] = []
        """The event that began each, and all its text."""
        self._offsets, self._alternatives = array("i"), array("i")
        self._ids, self._logprobs = array("i"), array("d")
        """Of each token, followed by those of its alternatives."""

    def add(self, delta: Delta) -> int:
        """Returns the bytes that it takes."""
        token, self.ending = delta.token, delta.ending
        self._offsets.append(delta.offset)
        self._alternatives.append(len(token.likeliest))
        for number, logprob in ((token.token, token.logprob), *token.likeliest):
            self._ids.append(number)
            self._logprobs.append(logprob)
        return 20 + 12 * len(token.likeliest) + sum(map(self._add_event, delta.events))

    def _add_event(self, event: Event) -> int:
        if isinstance(event, ToolCall):
            self._runs.append((ToolCall(event.name, "", event.is_whole), bytearray(event.arguments.encode())))
            return _EVENT_BYTES + len(event.name) + len(event.arguments)
        text = event.text.encode()
        if not isinstance(event, MoreArguments) and not (self._runs and type(self._runs[-1][0]) is type(event)):
            self._runs.append((type(event)(""), bytearray(text)))
            return _EVENT_BYTES + len(text)
        first, joined = self._runs[-1]
        joined.extend(text)
        if isinstance(event, MoreArguments) and isinstance(first, ToolCall) and event.is_last:
            self._runs[-1] = ToolCall(first.name, ""), joined
        return len(text)

    def events(self) -> list[Reasoning | Content | ToolCall]:
        """In the order in which they were written, with the parts of each joined."""
        return [
            replace(first, arguments=text.decode()) if isinstance(first, ToolCall) else type(first)(text.decode())
            for first, text in self._runs
        ]

    def __iter__(self) -> Iterator[tuple[SampledToken, int]]:
        """Each token, with its offset in the choice's text."""
        start = 0
        for offset, count in zip(self._offsets, self._alternatives, strict=True):
            end = start + 1 + count
            own, *likeliest = zip(self._ids[start:end], self._logprobs[start:end], strict=True)
            yield SampledToken(*own, likeliest), offset
            start = end


class WholeReply:
    """The choices of one request, held within its caller's share of memory."""

    def __init__(self, memory: Holding) -> None:
        self._memory, self._size = memory, 0
        self._choices: dict[int, WholeChoice] = defaultdict(WholeChoice)

    @property
    def choices(self) -> list[WholeChoice]:
        return [self._choices[number] for number in sorted(self._choices)]

    def gather(self, deltas: Iterable[Delta]) -> bool:
        """Up to the next pause. Returns whether it is whole."""
        for delta in deltas:
            if delta is PAUSE:
                return False
            self._size += self._choices[delta.choice].add(delta)
            if not self._memory.grow_to(self._size - self._size % _STEP_BYTES):
                share = f"its share of memory, at most {self._memory.quota.most // 2**20} MiB"
                raise Busy(f"this caller's replies fill {share}; ask for a stream instead")
        return True
