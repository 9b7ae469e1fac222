"""The daemon as a process: signals, reloading, and systemd."""

import contextlib
import functools
import gc
import logging
import queue
import resource
import signal
import sys
import time
from collections.abc import Callable

from msgspec import structs

from gpud.config import Settings
from gpud.daemon import logs
from gpud.daemon.certificates import load_operators_certificate
from gpud.daemon.daemon import Daemon
from gpud.daemon.systemd import Notifier
from gpud.errors import GpudError

log = logging.getLogger(__name__)

ADMISSION_SECONDS = 5.0
RELOADABLE = (
    *("log_level", "log_format", "stop_seconds", "max_events", "coordinator", "coordinators", "tls_cert", "tls_key"),
    *("heartbeat_seconds", "missed_heartbeats", "grace_seconds", "drain_seconds", "settle_seconds"),
)


def serve(settings: Settings, read_settings: Callable[[], Settings]) -> None:
    """Run until SIGTERM or SIGINT."""
    notifier = Notifier()
    news: queue.SimpleQueue[GpudError | int] = queue.SimpleQueue()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda received, _: news.put(received))
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65536), most_files))
    # A step takes the interpreter lock back after each kernel. Beside a busy thread, the default wait is 5 ms.
    sys.setswitchinterval(0.0002)
    certificate = load_operators_certificate(settings)
    daemon = Daemon(settings)
    daemon.certificates.operators = certificate
    if daemon.worker:
        daemon.worker.sync.on_refusal = news.put
    else:
        # A full collection stops every thread, and a large fleet's short-lived records would cause one each second.
        # A worker keeps the default, since a cycle there may hold weights.
        gc.freeze()
        gc.set_threshold(*gc.get_threshold()[:2], 100)
    daemon.start()
    # A worker that its controller refuses must not count as started. One whose controller is away must.
    deadline = time.monotonic() + ADMISSION_SECONDS
    while daemon.worker and news.empty() and time.monotonic() < deadline:
        if daemon.worker.sync.admitted.wait(0.05):
            break
    if news.empty():
        notifier.tell(READY=1, STATUS=f"listening on {daemon.url}")
    while (item := _await_news(news, daemon, notifier)) == signal.SIGHUP:
        notifier.tell(RELOADING=1, MONOTONIC_USEC=time.monotonic_ns() // 1000)
        settings, outcome = _reload(daemon, settings, read_settings)
        notifier.tell(READY=1, STATUS=f"listening on {daemon.url}; {outcome}")
    notifier.tell(STOPPING=1)
    daemon.wind_down(settings.stop_seconds, functools.partial(_is_told_again, news))
    daemon.stop()
    if isinstance(item, GpudError):
        hint = "" if settings.join else ". To reach the controller meanwhile, start it with --no-worker"
        raise GpudError(f"the controller refused this worker: {item}{hint}")
    log.info("stopped")


def _await_news(news: queue.SimpleQueue[GpudError | int], daemon: Daemon, notifier: Notifier) -> GpudError | int:
    """Meanwhile feeds the watchdog, for as long as every thread makes progress."""
    before: list[str] = []
    while True:
        if not (stalled := [loop.name for loop in daemon.loops() if loop.stalled]):
            notifier.tell(WATCHDOG=1)
        elif stalled != before:
            log.error("these threads have stalled: %s", ", ".join(stalled))
        before = stalled
        try:  # a signal that reaches another thread does not interrupt this wait
            return news.get(timeout=min(notifier.watchdog_seconds / 2, 0.5))
        except queue.Empty:
            continue


def _is_told_again(news: queue.SimpleQueue[GpudError | int], seconds: float) -> bool:
    """Waits so long for a second signal to stop."""
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        with contextlib.suppress(queue.Empty):
            if news.get(timeout=min(left, 0.1)) in (signal.SIGTERM, signal.SIGINT):
                return True
    return False


def _reload(daemon: Daemon, old: Settings, read_settings: Callable[[], Settings]) -> tuple[Settings, str]:
    try:
        wanted = structs.asdict(read_settings())
        changed = {key: value for key, value in wanted.items() if value != getattr(old, key)}
        applied = {key: value for key, value in changed.items() if key in RELOADABLE}
        new = Settings(**structs.asdict(old) | applied)
        certificate = load_operators_certificate(new)
        if daemon.deciding:
            daemon.deciding.reload(new)
    except GpudError as error:
        log.error("%s", outcome := f"nothing was reloaded: {error}")
        return old, outcome
    logs.configure(new)
    daemon.certificates.operators = certificate
    outcome = f"reloaded {', '.join(applied) or ('the certificate' if certificate else 'with no change')}"
    if waiting := [key for key in changed if key not in applied]:
        outcome += f"; a restart is needed for {', '.join(waiting)}"
    log.log(logging.WARNING if waiting else logging.INFO, "%s", outcome)
    return new, outcome
