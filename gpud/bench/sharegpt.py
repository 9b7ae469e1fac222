"""Reads conversations in the ShareGPT format, as JSON or JSON Lines."""

import json
import re
from typing import Any, NamedTuple

from gpud.errors import Invalid

_ASKERS, _ANSWERERS = ("human", "user"), ("gpt", "assistant", "chatgpt", "bard", "bing", "model")
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte order marks
_HALF_CHARACTER = re.compile(r"[\ud800-\udfff]")
_EXAMPLE = '{"conversations": [{"from": "human", "value": "..."}, {"from": "gpt", "value": "..."}]}'


class Opening(NamedTuple):
    """A conversation's first question and the answer to it. Either may be empty."""

    question: str
    answer: str


def read_openings(data: bytes) -> list[Opening]:
    """Of the conversations that have a question."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise Invalid(f"it is not Unicode text (byte {error.start}); unpack it, or save it as UTF-8") from None
    if text.startswith("version https://git-lfs"):
        raise Invalid("it is a Git LFS pointer; run `git lfs pull`")
    decoder, entries, position = json.JSONDecoder(object_hook=_shorten), [], 0
    try:
        while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
            value, position = decoder.raw_decode(text, position)
            entries += value if isinstance(value, list) else [value]
    except (ValueError, RecursionError) as error:
        raise Invalid(f"it is neither JSON nor JSON Lines: {error}") from None
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, Opening):
            raise Invalid(f"entry {number} is not a conversation like {_EXAMPLE}")
    if not (openings := [entry for entry in entries if entry.question.strip()]):
        raise Invalid("it has no conversation with a turn from `human`")
    return openings


def _shorten(fields: dict[str, Any]) -> Any:
    """Drops each conversation's later turns as it is parsed, which are most of a large file."""
    turns = fields.get("conversations")
    if not isinstance(turns, list) or not all(map(_is_turn, turns)):
        return fields
    speakers = [turn["from"].strip().lower() for turn in turns]
    if (strangers := set(speakers) - {"system", *_ANSWERERS}) and strangers.isdisjoint(_ASKERS):
        raise Invalid(f"a conversation has a turn from {min(strangers)[:24]!r}, and none from `human` or `user`")
    rest = zip(speakers, turns, strict=True)
    question = next((turn["value"] for speaker, turn in rest if speaker in _ASKERS), "")
    answer = next((turn["value"] for speaker, turn in rest if speaker in _ANSWERERS), "")
    return Opening(_HALF_CHARACTER.sub("\ufffd", question), _HALF_CHARACTER.sub("\ufffd", answer))


def _is_turn(turn: object) -> bool:
    return isinstance(turn, dict) and isinstance(turn.get("from"), str) and isinstance(turn.get("value"), str)
