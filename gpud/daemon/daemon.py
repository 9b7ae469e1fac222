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
from gpud.api.inference.pool import Pool
from gpud.api.inference.relay import Relay
from gpud.api.usage.journal import JOURNAL, Journal
from gpud.api.usage.ledger import Ledger
from gpud.config import Settings, join_host
from gpud.control.controller import Controller
from gpud.control.local_link import LocalLink
from gpud.daemon.certificates import ServerCertificates
from gpud.daemon.stopping import wind_down
from gpud.errors import GpudError
from gpud.loop import Loop
from gpud.protocol.wire import KeyLimits
from gpud.sizes import format_size
from gpud.tokens import given_token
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
        self.controller = None if settings.join else Controller(settings)
        link: Link
        if self.controller:
            link, report_usage = LocalLink(self.controller), self.controller.usage.report
        else:
            link = HttpLink(settings.join, given_token(settings.token_file))
            report_usage = link.report_usage
        self.worker = self._build_worker(link, port) if settings.worker else None
        self.certificates = ServerCertificates(
            None,
            self.controller.authority if self.controller else None,
            self.worker.sync.certificate if self.worker else None,
        )
        self._ledger = Ledger(Journal(settings.folder / JOURNAL), report_usage, self._keys)
        self.pool = Pool(self.controller, self.worker)
        self._relay = Relay(lambda server: self.pool.directory.is_lost(server), self.pool.dialer)
        self._loops = [loop for part in (self.controller, self.worker) if part for loop in part.loops]
        self._loops += [self._relay.loop, self._ledger.loop]
        metrics = Metrics(self.controller, self.worker, self.loops)
        self._readiness = Readiness()
        app = build_app(
            settings, self.controller, self.worker, self._relay, self._ledger, metrics, self.loops, self._readiness
        )
        self._servers = [HttpServer("http", app, self._socket, settings.max_requests, self.certificates.context)]
        if self._metrics_socket:
            app = build_metrics_app(settings, self.controller, self.worker, metrics)
            self._servers.append(HttpServer("metrics-http", app, self._metrics_socket, 0, self.certificates.context))
        self._loops += [*metrics.loops, *(loop for server in self._servers for loop in server.loops)]

    def loops(self) -> list[Loop]:
        announcers = self.controller.coordinators.loops() if self.controller else []
        return self._loops + announcers + (self.worker.batchers() if self.worker else [])

    def start(self) -> None:
        if self.controller:
            self.controller.coordinators.follow(self._settings.all_coordinators)
        if self.controller and self._settings.model:
            self.controller.catalog.ensure(self._settings.model)
        for loop in self._loops:
            loop.start()
        log.info("gpud %s listens on %s", __version__, self.url)
        if self._settings.guarded and self.controller:
            log.info("callers need a token; those for admin, join and scrape are in %s", self._settings.folder)

    def wind_down(self, seconds: float, is_hurried: Callable[[float], bool]) -> None:
        """Lets the open requests finish. Everything else goes on meanwhile, since they may need it."""
        wind_down(self._readiness, self._servers[0], self.worker, seconds, is_hurried)

    def stop(self) -> None:
        if self.controller and self.worker and self.worker.target.worker_id:
            self.controller.coordinators.withdraw(self.worker.target.worker_id)
        if self.worker:
            self.worker.stop()
        if self.controller:
            self.controller.stop()
        self._servers[0].finish(1.0)
        self._ledger.close()
        if self.controller:
            self.controller.close()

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
