"""Which certificate a daemon shows to whom."""

import ssl

from gpud.api.http.encryption import choosing
from gpud.control.fleet.authority import PoolAuthority
from gpud.tls import CONTROLLER, DOMAIN, daemon_name
from gpud.worker.certificate import WorkerCertificate


class ServerCertificates:
    """Other daemons ask for this one's name in the pool. Anybody else gets the operator's certificate, if any."""

    def __init__(
        self, operators: ssl.SSLContext | None, controller: PoolAuthority | None, worker: WorkerCertificate | None
    ) -> None:
        self.operators, self._controller, self._worker = operators, controller, worker
        self.context = choosing(self._context_for)

    def _context_for(self, name: str) -> ssl.SSLContext | None:
        controllers = self._controller.context if self._controller else None
        workers = self._worker.context if self._worker else None
        if name == daemon_name(CONTROLLER):
            return controllers or workers  # a worker then says where its controller is
        if name.endswith(DOMAIN):
            return workers
        return self.operators or controllers or workers
