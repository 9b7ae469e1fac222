"""What a daemon does between being told to stop and stopping, so that no request fails."""

import logging
import time
from collections.abc import Callable

from gpud.api.http.readiness import Readiness
from gpud.api.http.server import HttpServer
from gpud.worker.worker import WorkerAgent

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.02


def wind_down(
    readiness: Readiness,
    server: HttpServer,
    worker: WorkerAgent | None,
    seconds: float,
    is_hurried: Callable[[float], bool],
) -> None:
    """Returns once no request is open, or after `seconds`. `is_hurried` waits so long for an order to stop at once."""
    deadline = time.monotonic() + seconds

    def wait_until(condition: Callable[[], bool]) -> bool:
        while not condition():
            if time.monotonic() >= deadline or is_hurried(_LOOK_SECONDS):
                log.warning("stopping with %d requests still open", server.open_requests())
                server.end_inference()
                return False
        return True

    readiness.withdraw()
    if worker:
        worker.prepare_to_stop()
    if not wait_until(readiness.is_withdrawal_known):
        return
    server.refuse_inference()
    if worker:
        worker.hand_over()
    if count := server.open_requests():
        log.info("waiting up to %g s for %d open requests; a second signal stops at once", seconds, count)
    wait_until(lambda: not (server.open_requests() or (worker and worker.streams_to_coordinator())))
