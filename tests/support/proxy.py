"""HAProxy with the shipped config, in front of a test's daemons."""

import contextlib
import re
import shutil
import socket
import subprocess
from pathlib import Path

from tests.support.daemons import Daemon, wait_for

CONFIG = Path(__file__).parents[2] / "conf" / "haproxy.cfg"
PROGRAM = shutil.which("haproxy") or "/usr/sbin/haproxy"


class Proxy(Daemon):
    """Takes the calls that a daemon does."""

    def wait_up(self, daemon):
        """Until the proxy sends requests there, which it tells on its socket for statistics."""

        def is_up():
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as line:
                line.connect(self.statistics)
                line.sendall(b"show stat\n")
                with line.makefile() as table:
                    return re.search(rf"^entrances,{daemon.name},.*,UP,.*,L7OK,", table.read(), re.MULTILINE)

        wait_for(is_up, explain=lambda: self.log)


@contextlib.contextmanager
def haproxy(controller, workers):
    """Only addresses and paths differ from the shipped file."""
    proxy = Proxy(controller.folder.with_name("haproxy"))
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket(socket.AF_UNIX) as statistics:
        statistics.bind("")
        statistics.listen()
        proxy.url, proxy.token = f"http://127.0.0.1:{listener.getsockname()[1]}", controller.token
        proxy.statistics = statistics.getsockname()
        servers = "".join(f"    server {worker.name} {worker.settings['listen']}\n" for worker in workers)
        text = re.sub(r"    server a .*\n    server b .*\n", servers, CONFIG.read_text())
        text = text.replace("10.0.0.1:8620", controller.settings["listen"])
        text = text.replace("/etc/haproxy/gpud-ca.pem", str(controller.folder / "ca.pem"))
        text = text.replace("bind :8600", f"bind fd@{listener.fileno()}")
        assert "10.0.0." not in text
        config = proxy.folder.with_suffix(".cfg")
        config.write_text(f"global\n    maxconn 256\n    stats socket fd@{statistics.fileno()}\n{text}")
        with proxy.folder.with_suffix(".log").open("w") as log:
            sockets = [listener.fileno(), statistics.fileno()]
            process = subprocess.Popen([PROGRAM, "-db", "-f", config], stdout=log, stderr=log, pass_fds=sockets)
    try:
        for daemon in (controller, *workers):
            proxy.wait_up(daemon)
        yield proxy
    finally:
        process.kill()
        process.wait()


def restart_in_turn(pool, proxy, between):
    """As the manual says to. `between` is called while each daemon is down, and once it is back."""
    for daemon in (*pool.workers.values(), pool.controller):
        assert daemon.stop() == 0, daemon.log
        between()
        proxy.wait_up(daemon.start())
        for name in pool.workers:
            pool.controller.wait_state("workers", name, "ready")
        pool.wait_model("ready")
        between()
