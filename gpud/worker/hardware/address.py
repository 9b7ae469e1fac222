"""The address that a worker gives out."""

import contextlib
import socket
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from gpud.config import Settings, base_url, is_loopback
from gpud.errors import Invalid


def advertised_host(settings: Settings) -> str:
    """For a wildcard, an address and not the host's name, which other machines often cannot resolve."""
    host = settings.advertise.strip("[]") or settings.address[0]
    if host.count(":") == 1 or "/" in host:
        raise Invalid(f"advertise: {host!r} must be a host's name or address, with no port")
    if host not in ("0.0.0.0", "::"):
        return host
    found = [*_towards([*settings.join_urls, *settings.etcd_urls, ""][0], host), *_own_addresses()]
    return next((address for address in found if not is_loopback(address)), "127.0.0.1")


def _towards(url: str, wildcard: str) -> list[str]:
    """The address from which this machine would reach the controller, or etcd."""
    if url:
        with contextlib.suppress(OSError, ValueError):
            controller = urlsplit(base_url(url)).hostname
            family, *_, address = socket.getaddrinfo(controller, 1, socket.AF_INET if wildcard == "0.0.0.0" else 0)[0]
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(address)  # which picks a route, and sends nothing
                return [probe.getsockname()[0]]
    return []


def _own_addresses() -> list[str]:
    """IPv4, with those of the default route's interface first."""
    routes = map(str.split, Path("/proc/net/route").read_text().splitlines())
    default = {route[0] for route in routes if route[1] == "00000000"}
    interfaces = sorted(psutil.net_if_addrs().items(), key=lambda interface: interface[0] not in default)
    return [entry.address for _, entries in interfaces for entry in entries if entry.family == socket.AF_INET]
