"""The routes by which workers give each other weights."""

import contextlib

import flask

from gpud.api.exchange import TRANSFERS
from gpud.api.http.request_limit import RequestLimit, held_until_sent
from gpud.api.http.routing import Routes
from gpud.protocol.weights import STOCK_PATH, WEIGHTS_PATH, Stock
from gpud.tokens import RELAY
from gpud.worker.weights.supply import Supply


def add_peer_weights(route: Routes, supply: Supply) -> None:
    gate = RequestLimit(TRANSFERS, "transfers of weights")

    @route(f"GET {STOCK_PATH}/<int:model>", roles=[RELAY])
    def stock(model: int) -> Stock:
        return supply.stock(model)

    @route(f"GET {WEIGHTS_PATH}/<int:model>/<name>/<sha256>", roles=[RELAY])
    def weight(model: int, name: str, sha256: str) -> flask.Response:
        def send() -> flask.Response:
            with contextlib.ExitStack() as stack:
                extent = stack.enter_context(supply.lend(model, name, sha256))
                headers = {"Content-Length": str(extent.size)}
                response = flask.Response(extent.chunks(), headers=headers, content_type="application/octet-stream")
                return held_until_sent(response, stack)

        return gate.through(send)
