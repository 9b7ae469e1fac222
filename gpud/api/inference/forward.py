"""The routes for a client that runs the rest of the model itself: `forward`, and the Python client's own two."""

from typing import Annotated, Any

import flask
import numpy as np
import safetensors
import safetensors.numpy
from msgspec import Meta, Struct, structs

from gpud.api.http.access import bearer_token
from gpud.api.http.request_limit import RequestLimit
from gpud.api.http.routing import Routes, read_body, read_json, respond
from gpud.checkpoint.shards import DTYPES
from gpud.control.gateway import Gateway
from gpud.errors import Invalid
from gpud.experts.lease import Lease, Origin, Renewal
from gpud.protocol.records import Body
from gpud.protocol.wire import PROTOCOL, check_protocol, decode
from gpud.tokens import INFER

BINARY = "application/octet-stream"
_FLOATS = DTYPES | {"F64": np.dtype(np.float64)}
_INTEGERS = {f"{sign.upper()}{8 * size}": np.dtype(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8)}
_INPUTS = {"hidden_states": _FLOATS, "topk_ids": _INTEGERS, "topk_weights": _FLOATS}


class ForwardRequest(Body, kw_only=True):
    """Also taken as a safetensors file with these three tensors, sent as application/octet-stream."""

    hidden_states: list[list[float]]
    topk_ids: list[list[Annotated[int, Meta(ge=-(2**62), le=2**62)]]]
    topk_weights: list[list[float]]


class ForwardReply(Struct):
    output: list[list[float]]


def add_forward(route: Routes, gateway: Gateway, gate: RequestLimit) -> None:
    path = "POST /api/v1/models/<name>/layers/<int:layer>/forward"

    @route(path, (ForwardReply, BINARY), body=(ForwardRequest, BINARY), roles=[INFER])
    def forward(name: str, layer: int) -> flask.Response:
        """The weighted sum over each token's routed experts"""
        return gate.through(lambda: _answer(gateway, name, layer))

    @route("POST /api/v1/models/<name>/lease", dict[str, Any], body=Renewal, roles=[INFER])
    def lease(name: str) -> Lease:
        """For the Python client: the workers that hold the experts, with this token's keys to their channels"""
        check_protocol(read_json().get("protocol", PROTOCOL))  # first, as another version may name the rest differently
        return gateway.lease(name, bearer_token(), decode(flask.request.get_data(), Renewal))

    @route("GET /api/v1/models/<name>/origin", Origin, roles=[INFER])
    def origin(name: str) -> Origin:
        """Where the checkpoint came from, and the digests by which to know a copy of it"""
        return gateway.origin(name)


def _answer(gateway: Gateway, name: str, layer: int) -> flask.Response:
    # A safetensors file starts with a length that has zero bytes, and JSON has none.
    binary = flask.request.mimetype == BINARY and b"\0" in flask.request.get_data()[:8]
    arrays = _from_safetensors(flask.request.get_data()) if binary else structs.asdict(read_body(ForwardRequest))
    output = gateway.forward(name, layer, *(arrays[key] for key in _INPUTS))
    if binary:
        return flask.Response(safetensors.numpy.save({"output": output}), content_type=BINARY)
    return respond(ForwardReply(output.tolist()))


def _from_safetensors(data: bytes) -> dict[str, np.ndarray]:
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
