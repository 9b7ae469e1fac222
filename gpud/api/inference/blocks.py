"""An answer as a list of blocks, each of which is opened, grows and is closed. Responses and Messages are both so."""

import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from gpud.api.inference.dialect import KEEP_ALIVE
from gpud.engine.generation import PAUSE, Delta, EndOfChoice
from gpud.engine.text.events import Content, Event, MoreArguments, Reasoning, ToolCall
from gpud.protocol import wire

_PULSE_TOKENS = 32
"""While text is held back, an empty event after so many tokens keeps clients and proxies from giving up."""
_DATA = re.compile(rb"^data:(.*)", re.MULTILINE)


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    function: str = ""
    pieces: list[str] = field(default_factory=list)
    """Of its text, or of a call's arguments."""
    cut_short: bool = False
    key: str = field(default_factory=lambda: secrets.token_hex(12))
    """What its ids are made from."""

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(ABC):
    """Writes one reply. A whole one is made of the same `blocks` as a stream."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._is_open = False

    def stream(self, deltas: Iterable[Delta]) -> Iterator[bytes]:
        """Of one choice."""
        yield self._begin()
        count = 0
        for delta in deltas:
            if delta is PAUSE:
                yield KEEP_ALIVE
                continue
            count += 1
            for event in delta.events:
                yield from self._add(event)
            if delta.ending:
                in_call = self._is_open and self.blocks[-1].kind == "call"
                yield from self._close_last(cut_short=in_call or delta.ending.reason == "length")
                yield self._end(delta.ending)
            elif not delta.events and count % _PULSE_TOKENS == 0:
                yield self._pulse()

    def gather(self, events: Iterable[Reasoning | Content | ToolCall], ending: EndOfChoice) -> None:
        """Neighbours of one kind have been joined."""
        self.blocks = [_block_of(event) for event in events]
        if self.blocks and self.blocks[-1].kind != "call":
            self.blocks[-1].cut_short = ending.reason == "length"

    def _add(self, event: Event) -> Iterator[bytes]:
        if isinstance(event, MoreArguments):
            piece, is_last = event.text, event.is_last
        else:
            block = _block_of(event)
            piece, is_last = block.pieces.pop(), isinstance(event, ToolCall) and event.is_whole
            if not (self._is_open and self.blocks[-1].kind == block.kind):
                yield from self._close_last()
                self.blocks.append(block)
                self._is_open = True
                yield self._open(block)
        self.blocks[-1].pieces.append(piece)
        if piece and (grown := self._grow(self.blocks[-1], piece)):
            yield grown
        if is_last:
            yield from self._close_last()

    def _close_last(self, cut_short: bool = False) -> Iterator[bytes]:
        if self._is_open:
            self._is_open, self.blocks[-1].cut_short = False, cut_short
            yield self._close(self.blocks[-1])

    @abstractmethod
    def _begin(self) -> bytes: ...

    @abstractmethod
    def _open(self, block: Block) -> bytes: ...

    @abstractmethod
    def _grow(self, block: Block, piece: str) -> bytes: ...

    @abstractmethod
    def _close(self, block: Block) -> bytes: ...

    @abstractmethod
    def _end(self, ending: EndOfChoice) -> bytes: ...

    @abstractmethod
    def _pulse(self) -> bytes: ...


def _block_of(event: Reasoning | Content | ToolCall) -> Block:
    if isinstance(event, ToolCall):
        return Block("call", event.name, [event.arguments], cut_short=not event.is_whole)
    return Block("reasoning" if isinstance(event, Reasoning) else "text", pieces=[event.text])


def named_event(kind: str, **fields: object) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (kind.encode(), wire.encode({"type": kind, **fields}))


def read_seen(data: bytes, kind: type[Any]) -> Any:
    """A whole reply, or the first event in `data`. What is neither gives a `kind` with its defaults."""
    found = _DATA.search(data)
    try:
        return msgspec.json.decode(found[1] if found else data, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return kind()
