"""The routes for a client that runs the rest of the model itself: `forward`, and the Python client's own two."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import flask
import numpy as np
import safetensors
import safetensors.numpy
from msgspec import Meta, Raw, Struct

from gpud.api.http.access import Interest, bearer_token, current_caller
from gpud.api.http.json_bodies import FRACTIONS, LIMITS, VALUES, parse, parse_field
from gpud.api.http.json_replies import respond_in_pieces
from gpud.api.http.quota import Quota
from gpud.api.http.request_limit import RequestLimit, held_until_sent
from gpud.api.http.routing import Routes, read_fields, read_message, respond, validate
from gpud.api.http.turns import InterpreterTurns
from gpud.api.usage.accounts import Accounts
from gpud.api.usage.receipt import Receipt
from gpud.control.gateway import Gateway
from gpud.engine.generation import TokenCounts
from gpud.errors import Forbidden, Invalid
from gpud.experts.lease import Origin, Renewal
from gpud.formats.format import DTYPES
from gpud.protocol.records import Body
from gpud.protocol.wire import PROTOCOL, check_protocol
from gpud.tokens import INFER

BINARY = "application/octet-stream"
COMPUTING_BYTES = 16 * 2**20
"""Of one caller's bodies are worked on at once, which takes several times that in memory. The others wait."""
RENEWALS = 32
MAX_HEADER_BYTES = 2**16
MAX_ROW_BYTES = 2**19
_JSON_LIMITS = LIMITS | {VALUES: 2**22, FRACTIONS: 2**23}
_FLOATS = DTYPES | {"F64": np.dtype(np.float64)}
_INTEGERS = {f"{sign.upper()}{8 * size}": np.dtype(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8)}
_INPUTS = {"hidden_states": _FLOATS, "topk_ids": _INTEGERS, "topk_weights": _FLOATS}

ExpertId = Annotated[int, Meta(ge=-(2**62), le=2**62)]


class ForwardRequest(Body, kw_only=True):
    """Also taken as a safetensors file with these three tensors, sent as application/octet-stream."""

    hidden_states: list[list[float]]
    topk_ids: list[list[ExpertId]]
    topk_weights: list[list[float]]


class ForwardReply(Struct):
    output: list[list[float]]


def add_forward(
    route: Routes,
    gateway: Gateway,
    resolve: Callable[[str], str],
    places: RequestLimit,
    turns: InterpreterTurns,
    accounts: Accounts,
) -> None:
    """`resolve` gives a model's own name for an alias."""
    path = "POST /api/v1/models/<name>/layers/<int:layer>/forward"
    computing, renewals = Quota(COMPUTING_BYTES), RequestLimit(RENEWALS, "renewals of leases")
    accounts.cover(path)

    def permitted_model(name: str) -> str:
        model = resolve(name)
        current_caller().check_may_use(name, model)
        return model

    @route(path, (ForwardReply, BINARY), body=(ForwardRequest, BINARY), roles=[INFER])
    def forward(name: str, layer: int) -> flask.Response:
        """The weighted sum over each token's routed experts"""
        caller, receipt = current_caller().id, accounts.open()
        receipt.asked_for = name
        receipt.model = permitted_model(name)
        accounts.admit()

        def answer_in_turn() -> flask.Response:
            cost = min(_cost(flask.request), computing.most)
            computing.wait_and_take(caller, cost, Interest().check)
            with contextlib.ExitStack() as stack:
                stack.callback(computing.give_back, caller, cost)
                return held_until_sent(_answer(gateway, receipt, layer, turns, caller), stack)

        return places.through(answer_in_turn, caller)

    @route("POST /api/v1/models/<name>/lease", dict[str, Any], body=Renewal, roles=[INFER])
    def lease(name: str) -> flask.Response:
        """For the Python client: the workers that hold the experts, with this token's keys to their channels"""
        caller, key = current_caller().id, current_caller().key
        if key and key.is_metered:
            raise Forbidden(
                f"the key {key.name} has max_concurrency or tokens_per_day, and the Python client's calls are not "
                "counted; use the forward route, or a key without these limits"
            )

        def renew() -> flask.Response:
            with turns.take(caller):
                # First, as another version may name the rest differently.
                check_protocol(parse_field(read_fields(), "protocol") or PROTOCOL)
                renewal = read_message(Renewal)
            return respond(gateway.lease(permitted_model(name), bearer_token(), renewal))

        return renewals.through(renew, caller)

    @route("GET /api/v1/models/<name>/origin", Origin, roles=[INFER])
    def origin(name: str) -> Origin:
        """Where the checkpoint came from, and the digests by which to know a copy of it"""
        return gateway.origin(permitted_model(name))


def _cost(request: flask.Request) -> int:
    """A number in JSON may be as short as two bytes, and becomes eight."""
    return (request.content_length or 0) * (1 if request.mimetype == BINARY else 4)


def _answer(gateway: Gateway, receipt: Receipt, layer: int, turns: InterpreterTurns, caller: str) -> flask.Response:
    # A safetensors file starts with a length that has zero bytes, and JSON has none.
    binary = flask.request.mimetype == BINARY and b"\0" in flask.request.get_data()[:8]
    arrays = _from_safetensors(flask.request.get_data()) if binary else _from_json(turns, caller)
    output = gateway.forward(receipt.model, layer, *(arrays[key] for key in _INPUTS))
    receipt.set_tokens(TokenCounts(prompt=len(output), cached=0, output=0))
    if binary:
        return flask.Response(safetensors.numpy.save({"output": output}), content_type=BINARY)
    return respond_in_pieces({"output": (row.tolist() for row in output)}, turns, caller)


def _from_json(turns: InterpreterTurns, caller: str) -> dict[str, Any]:
    """A row at a time, since millions of numbers in one call would hold the interpreter for seconds."""
    with turns.take(caller):
        fields = read_fields(_JSON_LIMITS)
        validate({name: [] for name in fields}, ForwardRequest)  # the names alone
    return {name: list(turns.paced(caller, _rows(name, fields[name]))) for name in _INPUTS}


def _rows(name: str, text: Raw) -> Iterator[np.ndarray]:
    kind, dtype = (list[ExpertId], np.int64) if name == "topk_ids" else (list[float], np.float64)
    for number, row in enumerate(parse(text, list[Raw], name)):
        if len(row) > MAX_ROW_BYTES:
            raise Invalid(f"{name}[{number}]: a row may have at most {MAX_ROW_BYTES} bytes; send a safetensors file")
        yield np.array(parse(row, kind, f"{name}[{number}]"), dtype)


def _from_safetensors(data: bytes) -> dict[str, np.ndarray]:
    if int.from_bytes(data[:8], "little") > MAX_HEADER_BYTES:
        raise Invalid(f"the body is not a safetensors file with a header of at most {MAX_HEADER_BYTES} bytes")
    try:
        tensors = dict(safetensors.deserialize(data))
    except safetensors.SafetensorError as error:
        raise Invalid(f"the body is not a safetensors file: {error}") from None
    if tensors.keys() != _INPUTS.keys():
        raise Invalid(f"the body must have the tensors {', '.join(_INPUTS)}, but has {', '.join(tensors) or 'none'}")
    for key, dtypes in _INPUTS.items():
        if tensors[key]["dtype"] not in dtypes:
            raise Invalid(f"{key} has dtype {tensors[key]['dtype']}; send one of {', '.join(dtypes)}")
        if len(tensors[key]["shape"]) != 2:
            raise Invalid(f"{key} must have two dimensions")
    return {key: np.frombuffer(t["data"], _INPUTS[key][t["dtype"]]).reshape(t["shape"]) for key, t in tensors.items()}
