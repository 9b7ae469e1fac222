"""A JSON reply that may be far larger than what it is made from, written a piece at a time."""

import itertools
from collections.abc import Iterator

import flask
from msgspec import UNSET, Struct, structs

from gpud.api.http.turns import InterpreterTurns
from gpud.protocol import wire

PIECE_BYTES = 2**16


def respond_in_pieces(record: object, turns: InterpreterTurns, caller: str) -> flask.Response:
    """An iterator in `record` is written as a list, and is not read faster than the client reads."""
    pieces = _pieces(itertools.chain(_fragments(record), [b"\n"]))
    first = next(pieces)
    if len(first) < PIECE_BYTES:  # with its length known, the connection can be used again
        return flask.Response(first, content_type="application/json")
    return flask.Response(itertools.chain([first], turns.paced(caller, pieces)), content_type="application/json")


def _pieces(fragments: Iterator[bytes]) -> Iterator[bytes]:
    piece = bytearray()
    for fragment in fragments:
        piece += fragment
        if len(piece) >= PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece)


def _fragments(value: object) -> Iterator[bytes]:
    """Iterators are looked for in dicts and structs, and in the structs that an iterator gives."""
    if isinstance(value, Struct):
        value = {name: field for name, field in structs.asdict(value).items() if field is not UNSET}
    if isinstance(value, dict):
        yield b"{"
        for place, (name, field) in enumerate(value.items()):
            yield (b"," if place else b"") + wire.encode(name) + b":"
            yield from _fragments(field)
        yield b"}"
    elif isinstance(value, Iterator):
        yield b"["
        for place, item in enumerate(value):
            yield b"," if place else b""
            yield from _fragments(item) if isinstance(item, Struct) else [wire.encode(item)]
        yield b"]"
    else:
        yield wire.encode(value)
