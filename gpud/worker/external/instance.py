"""One try at running an outside engine, from claiming its memory to its end."""

import contextlib
import http.client
import json
import logging
import math
import shlex
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from gpud.config import Backend
from gpud.device.interface import PAGE_TOKENS
from gpud.engine.meter import Meter
from gpud.errors import Gone, GpudError, Unavailable, describe
from gpud.experts.budget import Claim
from gpud.http import open_connection
from gpud.protocol.wire import DeviceInfo, InstanceReport, InstanceTarget, ModelTarget
from gpud.worker.external.address import EngineAddress, reserve_address
from gpud.worker.external.files import EngineFiles
from gpud.worker.external.log import EngineLog, Secrets
from gpud.worker.external.process import EngineProcess, Launch, plan_launch
from gpud.worker.model import WorkerContext
from gpud.worker.open_requests import OpenRequests
from gpud.worker.weights.read_watch import HANG_SECONDS

log = logging.getLogger(__name__)

HEALTH_SECONDS = 5.0
LAST_LINES = 3
"""Of an engine that fails to start, in its state message."""
SLOT_ROUNDING = 256
"""llama.cpp rounds the context of each slot up to a multiple of this."""
_FILES = "engine files"
"""Stands for the device in a watched read, since all of a model's instances share its files."""
_HANG = f"fetching its files has stood still for {HANG_SECONDS:g} s; check the worker's disks, mounts and network"


class EngineEndpoint(NamedTuple):
    """How requests reach a running engine."""

    name: str
    address: str
    key: str
    secrets: Secrets
    meter: Meter


class EngineInstance:
    """An instance that an outside engine serves. Its thread gets files and memory, then supervises the engine."""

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
        self.requests = OpenRequests(lambda: self.target, context.on_change)
        self.ended = threading.Event()
        self._model, self._context = model, context
        self._lock = threading.Lock()
        self._stopped, self._woken = self.requests.stopped, threading.Event()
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
            endpoint, failure = self._endpoint, self._failure
        if not (endpoint or failure) and self._files_hang:
            failure = _HANG
        state: Literal["starting", "running", "error"] = "error" if failure else "running" if endpoint else "starting"
        return InstanceReport(
            id=self.target.id,
            attempt=self.target.attempt,
            state=state,
            message=failure or ("" if endpoint else self._doing),
            idle=self.requests.idle,
            streaming=self.requests.streaming,
            version=self._version,
            command=self._command,
            port=self._port,
        )

    @property
    def serving(self) -> bool:
        return self._endpoint is not None and not self.target.retiring

    @contextlib.contextmanager
    def serve(self, late: bool = False) -> Iterator[EngineEndpoint]:
        """For the length of one request. See `OpenRequests.admit`."""
        with self.requests.admit(late):
            if (endpoint := self._endpoint) is None:
                raise Unavailable(f"instance {self.target.name} is stopping")
            yield endpoint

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
                path = self._get_files(files)
                for name in (self.target.device, *self.target.others):
                    budget = self._context.budgets[name]
                    claims.append(budget.await_claim(self.target.claim_bytes, name, self._stopped, self._tell))
                address = stack.enter_context(reserve_address(entry))
                launch = self._plan(entry, str(path), devices, address)
                self._command, self._port = launch.command, address.port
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

    @property
    def _files_hang(self) -> bool:
        return (self._model.id, _FILES) in self._context.reads.hung

    def _get_files(self, files: EngineFiles) -> Path:
        if self._files_hang:  # a read cannot be called off, so each try would lose another thread
            raise Unavailable(_HANG)
        with self._context.reads.reading(self._model.id, _FILES):
            return files.path(self._tell)

    def _tell(self, doing: str) -> None:
        """Also the point at which a stopped instance gives up."""
        if self._stopped.is_set():
            raise Gone(f"{self.target.name} was stopped")
        if doing != self._doing:
            self._doing = doing
            self._context.on_change()

    def _plan(self, entry: Backend, path: str, devices: Mapping[str, DeviceInfo], address: EngineAddress) -> Launch:
        assert self._model.engine
        target = self.target
        own = [devices[name] for name in (target.device, *target.others)]
        gpus = [device for device in own if device.name != "cpu"]
        memory = max(device.memory_bytes or device.budget_bytes for device in own)
        kv_tokens = target.kv_pages * PAGE_TOKENS
        slot_tokens = math.ceil(target.context / SLOT_ROUNDING) * SLOT_ROUNDING
        slots = min(max(kv_tokens // slot_tokens, 1), self._context.settings.max_batch)
        values = {
            "path": path,
            "name": self._model.name,
            "devices": ",".join(f"cuda:{n}" for n in range(len(gpus))) or "cpu",
            "gpus": len(gpus),
            "context": target.context,
            "kv_tokens": kv_tokens,
            "slots": slots,
            "slots_context": slots * target.context,
            "memory_fraction": f"{min(math.floor(1e4 * target.claim_bytes / memory) / 1e4, 1):.4f}",
            "threads": self._context.cpu.threads,
        }
        return plan_launch(entry, self._model.engine, values, gpus, address)

    def _supervise(self, entry: Backend, launch: Launch, process: EngineProcess, first_line: int) -> None:
        """Ends only by raising the reason."""
        began = time.monotonic()
        deadline = began + entry.start_seconds
        while not self._stopped.is_set():
            if process.ended.is_set():
                raise Unavailable(self._explain_end(process, first_line))
            try:
                _get(launch, entry.health)
            except Unavailable as error:
                if time.monotonic() > deadline:
                    limit = f"for {entry.hang_seconds:g} s" if self._endpoint else f"in {entry.start_seconds:g} s"
                    raise Unavailable(f"the engine has not passed its health check {limit}: {error}") from None
            else:
                deadline = time.monotonic() + entry.hang_seconds
                if self._endpoint is None:
                    self._begin_serving(entry, launch, process, began)
            starting = min(0.05 + (time.monotonic() - began) / 20, 1.0)
            self._woken.wait(min(HEALTH_SECONDS, entry.hang_seconds / 4) if self._endpoint else starting)
        raise Gone(f"{self.target.name} was stopped")

    def _begin_serving(self, entry: Backend, launch: Launch, process: EngineProcess, began: float) -> None:
        name, address = self.target.name, launch.address.for_gpud
        host = process.exposed_at(self._port) if self._port else None
        if host:
            raise Unavailable(f"the engine listens on {host}; make its entry's command use 127.0.0.1")
        self._version = _version(launch, entry)
        self._endpoint = EngineEndpoint(name, address, launch.key, launch.secrets, self.meter)
        log.info("%s runs on %s after %.2f s", name, address, time.monotonic() - began)
        self._context.on_change()

    def _explain_end(self, process: EngineProcess, first_line: int) -> str:
        cause = f"the engine {process.outcome}"
        output = [line.strip()[:300] for line in self.log.read(first_line).lines if line.strip()]
        # Once it has served, its output may hold prompts, which must stay out of logs and events.
        if output and not self._endpoint:
            cause += ": " + " | ".join(output[-LAST_LINES:])
        return f"{cause}; see `gpud logs {self.target.name}`"


def _get(launch: Launch, route: str) -> bytes:
    headers = {"Authorization": f"Bearer {launch.key}"} if launch.key else {}
    try:
        with contextlib.closing(open_connection(launch.address.for_gpud, HEALTH_SECONDS)) as connection:
            connection.request("GET", route, headers=headers)
            reply = connection.getresponse()
            body = reply.read()
    except (OSError, http.client.HTTPException) as error:
        raise Unavailable(f"it does not answer ({launch.secrets.hide(str(error))})") from None
    if reply.status >= 400:
        raise Unavailable(f"HTTP {reply.status}: {launch.secrets.hide(body.decode(errors='replace'))[:200]}")
    return body


def _version(launch: Launch, entry: Backend) -> str:
    """An engine that does not tell it serves all the same."""
    with contextlib.suppress(Unavailable, ValueError, LookupError, TypeError):
        if entry.version_route:
            return str(json.loads(_get(launch, entry.version_route))[entry.version_field])[:128]
    return ""
