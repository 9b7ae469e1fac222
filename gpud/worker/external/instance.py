"""One try at running an outside engine, from claiming its memory to its end."""

import contextlib
import logging
import math
import shlex
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from gpud.config import Backend
from gpud.device.interface import PAGE_TOKENS
from gpud.engine.meter import Meter
from gpud.errors import Gone, GpudError, Unavailable, describe
from gpud.experts.budget import Claim
from gpud.http import Client
from gpud.protocol.wire import DeviceInfo, InstanceReport, InstanceTarget, ModelTarget
from gpud.worker.external.files import EngineFiles
from gpud.worker.external.log import EngineLog, Secrets
from gpud.worker.external.process import EngineProcess, Launch, plan_launch
from gpud.worker.model import WorkerContext

log = logging.getLogger(__name__)

HEALTH_SECONDS = 5.0
LAST_LINES = 3
"""Of an engine that fails to start, in its state message."""


class EngineEndpoint(NamedTuple):
    """How requests reach a running engine."""

    name: str
    address: str
    key: str
    secrets: Secrets
    meter: Meter


class EngineInstance:
    def __init__(
        self, model: ModelTarget, target: InstanceTarget, context: WorkerContext, before: "EngineInstance | None"
    ):
        """It carries on the log and the counts of the try `before` it."""
        self.target = target
        self.log: EngineLog = before.log if before else EngineLog()
        self.meter: Meter = before.meter if before else Meter()
        self.failures: int = max(before.failures + 1 if before else 0, target.attempt)
        """Of the runs before this one."""
        self.failed_at = math.inf
        self.requests = 0
        self.ended = threading.Event()
        self._model, self._context = model, context
        self._lock = threading.Lock()
        self._stopped, self._woken = threading.Event(), threading.Event()
        self._endpoint: EngineEndpoint | None = None
        self._doing, self._failure, self._version = "starting", "", ""
        self._command: list[str] = []
        self._port: int | None = None

    def start(self, files: EngineFiles, devices: Mapping[str, DeviceInfo]) -> None:
        threading.Thread(
            target=self._run, args=(files, devices), name=f"engine-{self.target.name}", daemon=True
        ).start()

    def stop(self) -> None:
        self._stopped.set()
        self._woken.set()

    def report(self) -> InstanceReport:
        with self._lock:
            endpoint, failure, idle = self._endpoint, self._failure, self.target.retiring and not self.requests
        state: Literal["starting", "running", "error"] = "error" if failure else "running" if endpoint else "starting"
        return InstanceReport(
            id=self.target.id,
            attempt=self.target.attempt,
            state=state,
            message=failure or ("" if endpoint else self._doing),
            idle=idle,
            version=self._version,
            command=self._command,
            port=self._port,
        )

    @property
    def serving(self) -> bool:
        return self._endpoint is not None and not self.target.retiring

    @contextlib.contextmanager
    def serve(self) -> Iterator[EngineEndpoint]:
        """For the length of one request, which a retiring instance waits for."""
        with self._lock:
            if (endpoint := self._endpoint) is None or self.target.retiring or self._stopped.is_set():
                raise Unavailable(f"instance {self.target.name} is stopping")
            self.requests += 1
        try:
            yield endpoint
        finally:
            with self._lock:
                self.requests -= 1
            if self.target.retiring:
                self._context.on_change()

    def _run(self, files: EngineFiles, devices: Mapping[str, DeviceInfo]) -> None:
        claims: list[Claim] = []
        with contextlib.ExitStack() as stack:
            stack.callback(self.ended.set)
            stack.callback(self._context.on_change)
            stack.callback(claims.clear)  # after the processes, whose memory it stands for
            try:
                assert self._model.engine
                if (entry := self._context.settings.backends.get(self._model.engine.backend)) is None:
                    raise Unavailable(f"this worker's config has no backend named {self._model.engine.backend}")
                path = files.path(self._tell)
                for name in (self.target.device, *self.target.others):
                    budget = self._context.budgets[name]
                    claims.append(budget.await_claim(self.target.claim_bytes, name, self._stopped, self._tell))
                launch = self._plan(entry, str(path), devices)
                self._command = launch.command
                self._tell(f"waiting for {self._model.engine.backend} to become healthy")
                self.log.add(f"[gpud] starting {shlex.join(launch.command)}")
                first_line = self.log.read(tail=0).next
                process = stack.enter_context(contextlib.closing(EngineProcess(launch, self.log, self._woken.set)))
                self._supervise(entry, launch, process, first_line)
            except Exception as error:
                failure = "" if self._stopped.is_set() else describe(error)
                with self._lock:
                    self._endpoint, self._failure, self._doing = None, failure, "stopping"
                if failure:
                    self.failed_at = time.monotonic()
                    log.error("%s: %s", self.target.name, failure, exc_info=not isinstance(error, GpudError))
                    self.log.add(f"[gpud] {failure}")
                    self._context.on_change()

    def _tell(self, doing: str) -> None:
        """Also the point at which a stopped instance gives up."""
        if self._stopped.is_set():
            raise Gone(f"{self.target.name} was stopped")
        if doing != self._doing:
            self._doing = doing
            self._context.on_change()

    def _plan(self, entry: Backend, path: str, devices: Mapping[str, DeviceInfo]) -> Launch:
        assert self._model.engine
        target = self.target
        own = [devices[name] for name in (target.device, *target.others)]
        gpus = [device for device in own if device.name != "cpu"]
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        memory = max(device.memory_bytes or device.budget_bytes for device in own)
        values = {
            "path": path,
            "port": self._port,
            "name": self._model.name,
            "devices": ",".join(f"cuda:{n}" for n in range(len(gpus))) or "cpu",
            "gpus": len(gpus),
            "context": target.context,
            "kv_tokens": target.kv_pages * PAGE_TOKENS,
            "memory_fraction": f"{min(math.floor(1e4 * target.claim_bytes / memory) / 1e4, 1):.4f}",
            "threads": self._context.cpu.threads,
        }
        return plan_launch(entry, self._model.engine, values, gpus)

    def _supervise(self, entry: Backend, launch: Launch, process: EngineProcess, first_line: int) -> None:
        """Ends only by raising the reason."""
        assert self._port
        began, address = time.monotonic(), f"127.0.0.1:{self._port}"
        client, deadline = Client(address, launch.key, HEALTH_SECONDS), began + entry.start_seconds
        while not self._stopped.is_set():
            if process.ended.is_set():
                # Once it has served, its output may hold prompts, which must stay out of logs and events.
                last = [] if self._endpoint else [line for line in self.log.read(first_line).lines if line.strip()]
                words = " | ".join(line.strip()[:300] for line in last[-LAST_LINES:])
                raise Unavailable(
                    f"the engine {process.outcome}{words and ': '}{words}; see `gpud logs {self.target.name}`"
                )
            try:
                client.send("GET", entry.health)
            except GpudError as error:
                if time.monotonic() > deadline:
                    limit = f"for {entry.hang_seconds:g} s" if self._endpoint else f"in {entry.start_seconds:g} s"
                    cause = launch.secrets.hide(str(error))
                    raise Unavailable(f"the engine has not passed its health check {limit}: {cause}") from None
            else:
                deadline = time.monotonic() + entry.hang_seconds
                if self._endpoint is None:
                    if host := process.exposed_at(self._port):
                        raise Unavailable(f"the engine listens on {host}; make its entry's command use 127.0.0.1")
                    self._version = _version(client, entry)
                    self._endpoint = EngineEndpoint(self.target.name, address, launch.key, launch.secrets, self.meter)
                    log.info("%s runs on %s after %.2f s", self.target.name, address, time.monotonic() - began)
                    self._context.on_change()
            starting = min(0.05 + (time.monotonic() - began) / 20, 1.0)
            self._woken.wait(min(HEALTH_SECONDS, entry.hang_seconds / 4) if self._endpoint else starting)
        raise Gone(f"{self.target.name} was stopped")


def _version(client: Client, entry: Backend) -> str:
    """An engine that does not tell it serves all the same."""
    with contextlib.suppress(GpudError, LookupError, TypeError):
        if entry.version_route:
            return str(client.call("GET", entry.version_route)[entry.version_field])[:128]
    return ""
