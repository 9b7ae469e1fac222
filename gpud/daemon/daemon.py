"""Builds the parts, and starts and stops their threads."""

import fcntl
import logging
import os
import socket
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

from gpud import __version__
from gpud.api.admin.metrics import Metrics
from gpud.api.app import build_app, build_metrics_app
from gpud.api.http.readiness import Readiness
from gpud.api.http.server import HttpServer
from gpud.api.inference.dispatch import Dispatcher
from gpud.api.inference.pool import Pool
from gpud.api.leader import LeaderRoutes
from gpud.api.usage.journal import JOURNAL, Journal
from gpud.api.usage.ledger import Ledger
from gpud.config import Settings, join_host
from gpud.control.controller import Controller
from gpud.control.etcd.elected import ElectedController
from gpud.control.etcd.membership import go_back
from gpud.control.local_link import LocalLink
from gpud.daemon.certificates import ServerCertificates
from gpud.daemon.stopping import wind_down
from gpud.errors import GpudError
from gpud.loop import Loop
from gpud.protocol.usage import UsageReply, UsageReport
from gpud.protocol.wire import KeyLimits
from gpud.sizes import format_size
from gpud.tokens import JOIN, given_token, read_token
from gpud.worker.hardware.address import advertised_host
from gpud.worker.hardware.hardware import offer_devices
from gpud.worker.link import HttpLink, Link
from gpud.worker.worker import WorkerAgent

log = logging.getLogger(__name__)


class Daemon:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = lock_folder(settings.folder)
        self._socket = _listen(*settings.address)
        port = self._socket.getsockname()[1]
        self.url = f"http://{join_host(settings.address[0], port)}"
        (settings.folder / "url").write_text(self.url + "\n")
        self._metrics_socket = _listen(*settings.metrics_address) if settings.metrics_address else None
        self._elected = None
        if settings.etcd:
            self._elected = ElectedController(settings, f"http://{join_host(advertised_host(settings), port)}")
            self.controller: Controller | None = self._elected.controller
        else:
            self.controller = None if settings.join else _single_controller(settings)
        self.deciding = self._elected or self.controller
        """What starts and stops the controller's threads."""
        link, report_usage = self._connect(port)
        self.worker = self._build_worker(link, port) if settings.worker else None
        self.certificates = ServerCertificates(
            self.controller.authority if self.controller else None,
            self.worker.sync.certificate if self.worker else None,
        )
        self._ledger = Ledger(Journal(settings.folder / JOURNAL), report_usage, self._keys)
        self.pool = Pool(self.controller, self.worker)
        self._dispatcher = Dispatcher(settings, self.pool, self.worker)
        self._loops = list(self.worker.loops) if self.worker else []
        self._loops += [*self._dispatcher.loops, self._ledger.loop]
        metrics = Metrics(self.controller, self.worker, self.loops, self._elected)
        leader_routes = LeaderRoutes(self._elected) if self._elected else None
        self._loops += [leader_routes.loop] if leader_routes else []
        self._readiness = Readiness()
        app = build_app(
            settings,
            self.controller,
            self.worker,
            self._dispatcher,
            self._ledger,
            metrics,
            self.loops,
            self._readiness,
            leader_routes,
        )
        self._servers = [HttpServer("http", app, self._socket, settings.max_requests, self.certificates.context)]
        if self._metrics_socket:
            app = build_metrics_app(settings, self.controller, self.worker, metrics, leader_routes)
            self._servers.append(HttpServer("metrics-http", app, self._metrics_socket, 0, self.certificates.context))
        self._loops += [*metrics.loops, *(loop for server in self._servers for loop in server.loops)]

    def loops(self) -> list[Loop]:
        controllers = self.deciding.all_loops() if self.deciding else []
        return controllers + self._loops + (self.worker.batchers() if self.worker else [])

    def start(self) -> None:
        if self.controller and self._settings.model and not self._elected:
            self.controller.catalog.ensure(self._settings.model)
        if self.deciding:
            self.deciding.start()
        for loop in self._loops:
            loop.start()
        if self._elected and self._settings.model:
            self._elected.ensure(self._settings.model)
        log.info("gpud %s listens on %s", __version__, self.url)
        if self._settings.guarded and self.controller:
            log.info("callers need a token; those for admin, join and scrape are in %s", self._settings.folder)

    def wind_down(self, seconds: float, is_hurried: Callable[[float], bool]) -> None:
        """Lets the open requests finish. Everything else goes on meanwhile, since they may need it."""
        if self._elected:
            self._elected.hand_over()
            if self.worker:
                self.worker.sync.outlives_controller = not self._elected.leads
        wind_down(self._readiness, self._servers[0], self.worker, seconds, is_hurried)

    def stop(self) -> None:
        self._dispatcher.stop()
        if self.controller and self.controller.is_deciding and self.worker and self.worker.target.worker_id:
            self.controller.coordinators.withdraw(self.worker.target.worker_id)
        if self.worker:
            self.worker.stop()
        if self.deciding:
            self.deciding.stop()
        self._servers[0].finish(1.0)
        self._ledger.close()
        if self.deciding:
            self.deciding.close()

    def _connect(self, port: int) -> tuple[Link, Callable[[UsageReport], UsageReply]]:
        """The worker's way to its controller, and the ledger's."""
        settings = self._settings
        if self._elected:  # its own daemon may not lead, but knows which does
            host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.address[0], settings.address[0])
            token = read_token(settings.folder / f"{JOIN}.token")
            return HttpLink([f"http://{join_host(host, port)}"], token, settings.folder), self._elected.report_usage
        if self.controller:
            return LocalLink(self.controller), self.controller.usage.report
        link = HttpLink(settings.join_urls, given_token(settings.token_file), settings.folder)
        return link, link.report_usage

    def _keys(self) -> Iterable[KeyLimits]:
        if self.controller:
            return self.controller.credentials.keys.values()
        assert self.worker
        return self.worker.target.credentials.keys.values()

    def _build_worker(self, link: Link, port: int) -> WorkerAgent:
        settings = self._settings
        devices = offer_devices(settings.budgets, cpu_threads=settings.cpu_threads)
        summary = ", ".join(f"{d.name} ({format_size(d.budget_bytes)})" for d in devices if not d.failure)
        log.info("worker %s has %s", settings.worker_name, summary or "no usable device")
        host, metrics_port = advertised_host(settings), None
        if self._metrics_socket and self._metrics_socket.getsockname()[0] in (host, "0.0.0.0", "::"):
            metrics_port = self._metrics_socket.getsockname()[1]
        return WorkerAgent(settings, link, devices, host, port, metrics_port)


def _single_controller(settings: Settings) -> Controller:
    go_back(settings.folder)
    return Controller(settings)


def lock_folder(folder: Path) -> IO[str]:
    """The kernel lets go of the lock however the process ends."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        lock = (folder / "lock").open("a+")
    except OSError as error:
        raise GpudError(f"cannot use the data folder {folder}: {error.strerror}") from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise GpudError(
            f"the data folder {folder} is in use by another gpud; stop it, or name another --data-dir"
        ) from None
    return lock


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=4096, dualstack_ipv6=host == "::")
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise GpudError(f"cannot listen on {join_host(host, port)}: {cause}") from None
