"""Tells systemd how the daemon is (sd_notify)."""

import contextlib
import math
import os
import socket


class Notifier:
    def __init__(self) -> None:
        """Takes systemd's variables out of the environment, so that no child process speaks for the daemon."""
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        os.environ.pop("WATCHDOG_PID", None)
        self.watchdog_seconds = int(os.environ.pop("WATCHDOG_USEC", 0)) / 1e6 or math.inf

    def tell(self, **fields: object) -> None:
        if self._address:
            message = "\n".join(f"{key}={' '.join(str(value).splitlines())}" for key, value in fields.items())
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line:
                line.settimeout(1.0)
                line.sendto(message.encode(errors="replace"), self._address)
