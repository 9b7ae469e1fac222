"""What an outside engine has written. Its worker keeps that, and the controller asks there."""

from msgspec.structs import asdict

from gpud.api.http.access import current_caller
from gpud.api.http.routing import Routes, read_query
from gpud.control.controller import Controller
from gpud.control.fleet.credentials import LOGS, logs_token
from gpud.errors import GpudError, Unavailable
from gpud.protocol import wire
from gpud.protocol.records import Logs, LogsQuery
from gpud.worker.worker import WorkerAgent


def add_logs(route: Routes, controller: Controller | None, worker: WorkerAgent | None) -> None:
    @route("GET /api/v1/instances/<name>/logs", Logs, query=LogsQuery, roles=[LOGS])
    def logs(name: str) -> Logs:
        """Read the last lines that an instance's outside engine has written"""
        query = read_query(LogsQuery)
        supervisor = controller.reader.supervisor(name) if controller and current_caller().role != LOGS else None
        try:
            if worker and (supervisor is None or supervisor.id == worker.target.worker_id):
                return worker.engine_log(name).read(query.after, query.tail)
            assert controller and supervisor
            client = controller.dialer.client(supervisor.info.address, supervisor.id, logs_token(supervisor), 10)
            return wire.decode(client.send("GET", f"/api/v1/instances/{name}/logs", params=asdict(query)).content, Logs)
        except GpudError as error:
            if supervisor is None:
                raise
            raise Unavailable(f"worker {supervisor.name} cannot give the logs of {name}: {error}") from None
