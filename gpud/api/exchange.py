"""The routes that workers call."""

from collections.abc import Callable

import flask

from gpud import tls
from gpud.api.http.access import bearer_token
from gpud.api.http.request_limit import RequestLimit
from gpud.api.http.routing import PUBLIC, Routes, read_message, respond
from gpud.bench.messages import BenchmarkOrder, Update
from gpud.control.benchmarks.datasets import read_pieces
from gpud.control.controller import Controller
from gpud.protocol import wire
from gpud.protocol.seals import KEYS_PATH, to_pass_on
from gpud.protocol.weights import WeightSource
from gpud.tokens import JOIN, WORKER
from gpud.worker.worker import WorkerAgent

TRANSFERS = 16


def add_peer_keys(route: Routes, worker: WorkerAgent) -> None:
    @route(f"GET {KEYS_PATH}", roles=[WORKER])
    def keys() -> wire.Credentials:
        worker.check_joined()
        return to_pass_on(worker.target.credentials)


def add_exchange(route: Routes, controller: Controller) -> None:
    fleet, checkpoints, benchmarks = controller.fleet, controller.checkpoints, controller.benchmarks
    gate = RequestLimit(TRANSFERS, "transfers of weights")
    records = RequestLimit(TRANSFERS, "transfers of records")  # apart, since a disk that hangs fills the other

    def transfer(model: int, answer: Callable[[], flask.Response]) -> flask.Response:
        fleet.check_assigned(bearer_token(), model)
        return gate.through(answer)

    @route(f"GET {tls.AUTHORITY_PATH}", roles=[PUBLIC])
    def authority() -> tls.ProvenAuthority:
        """The pool's certificate authority, with a proof for the token that `hint` points to"""
        hint = flask.request.args.get("hint", "")
        return tls.prove(controller.authority.certificate, hint, controller.credentials.stored_hashes)

    @route("POST /api/v1/enrol", roles=[JOIN])
    def enrol() -> wire.Admission:
        return fleet.enrol(read_message(wire.Enrolment))

    @route("POST /api/v1/exchange", roles=[WORKER])
    def exchange() -> wire.Reply:
        return controller.exchange(bearer_token(), read_message(wire.Report))

    @route("GET /api/v1/checkpoints/<int:model>/inventory", roles=[WORKER])
    def inventory(model: int) -> flask.Response:
        fleet.check_assigned(bearer_token(), model)
        return records.through(lambda: respond(checkpoints.inventory(model)))

    @route("GET /api/v1/checkpoints/<int:model>/hashes/<int:skip>", roles=[WORKER])
    def hashes(model: int, skip: int) -> flask.Response:
        fleet.check_assigned(bearer_token(), model)
        return records.through(lambda: respond(controller.hashes.recorded(model, skip)))

    @route("GET /api/v1/checkpoints/<int:model>/sources", roles=[WORKER])
    def sources(model: int) -> list[WeightSource]:
        fleet.check_assigned(bearer_token(), model)
        return controller.weight_sources.for_worker(fleet.worker_of(bearer_token()), model)

    @route("GET /api/v1/checkpoints/<int:model>/digests/<name>", roles=[WORKER])
    def digest(model: int, name: str) -> flask.Response:
        return transfer(model, lambda: respond(controller.hashes.digest(model, name)))

    @route("GET /api/v1/checkpoints/<int:model>/weights/<name>", roles=[WORKER])
    def weight(model: int, name: str) -> flask.Response:
        def send() -> flask.Response:
            chunks, size, digest = controller.weight(model, name)
            headers = {"Content-Length": str(size), wire.DIGEST_HEADER: digest}
            return flask.Response(chunks, headers=headers, content_type="application/octet-stream")

        return transfer(model, send)

    @route("POST /api/v1/runs", roles=[WORKER])
    def take_benchmarks() -> None:
        benchmarks.take(fleet.worker_of(bearer_token()), read_message(set[int]))

    @route("POST /api/v1/runs/<int:number>/start", roles=[WORKER])
    def start_benchmark(number: int) -> BenchmarkOrder | None:
        return benchmarks.start(fleet.worker_of(bearer_token()), number)

    @route("GET /api/v1/runs/<int:number>/dataset", roles=[WORKER])
    def benchmark_dataset(number: int) -> flask.Response:
        pieces = read_pieces(benchmarks.dataset(fleet.worker_of(bearer_token()), number))
        return gate.through(lambda: flask.Response(pieces, content_type="application/octet-stream"))

    @route("POST /api/v1/runs/<int:number>", roles=[WORKER])
    def update_benchmark(number: int) -> None:
        # The bulk of an update is kept as text, so it needs no bound on its values.
        benchmarks.update(fleet.worker_of(bearer_token()), number, wire.decode(flask.request.get_data(), Update))
