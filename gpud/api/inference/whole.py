"""Gathers the tokens of a reply that is not streamed, in little more memory than their numbers take."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator

from gpud.api.http.quota import Holding
from gpud.engine.generation import Delta, EndOfChoice
from gpud.engine.sampling.sampler import SampledToken
from gpud.engine.text.events import Content, Event, Reasoning, ToolCall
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
        self._runs: list[tuple[type[Reasoning | Content], bytearray] | ToolCall] = []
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
            self._runs.append(event)
            return _EVENT_BYTES + len(event.name) + len(event.arguments)
        text, last = event.text.encode(), self._runs[-1] if self._runs else None
        if isinstance(last, tuple) and last[0] is type(event):
            last[1].extend(text)
            return len(text)
        self._runs.append((type(event), bytearray(text)))
        return _EVENT_BYTES + len(text)

    def events(self) -> list[Event]:
        """In the order in which they were written, with neighbours of one kind joined."""
        return [run if isinstance(run, ToolCall) else run[0](run[1].decode()) for run in self._runs]

    def __iter__(self) -> Iterator[tuple[SampledToken, int]]:
        """Each token, with its offset in the choice's text."""
        start = 0
        for offset, count in zip(self._offsets, self._alternatives, strict=True):
            end = start + 1 + count
            own, *likeliest = zip(self._ids[start:end], self._logprobs[start:end], strict=True)
            yield SampledToken(*own, likeliest), offset
            start = end


def gather(deltas: Iterable[Delta], memory: Holding) -> list[WholeChoice]:
    """By choice."""
    choices: dict[int, WholeChoice] = defaultdict(WholeChoice)
    size = 0
    for delta in deltas:
        size += choices[delta.choice].add(delta)
        if not memory.grow_to(size - size % _STEP_BYTES):
            most = memory.quota.most // 2**20
            raise Busy(f"this caller's replies fill its share of memory, at most {most} MiB; ask for a stream instead")
    return [choices[number] for number in sorted(choices)]
