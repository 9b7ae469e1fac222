"""Daemons on hosts of their own, with tokens and encryption on, and a link that is cut."""

import os
import shutil
import subprocess
import sys

import pytest

from gpud.config import Settings
from gpud.worker.hardware.address import advertised_host
from tests.support.cluster import ALL, FAULTY, HEAD, MODEL, Pool, Traffic
from tests.support.daemons import Daemons

HOSTS = ("head", "a", "b", "c")


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@pytest.mark.slow
def test_a_cut_link_fails_no_request(tmp_path):
    prefix = f"gpud-test-{os.getpid()}"
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", prefix], capture_output=True).returncode:
        pytest.skip("this needs iproute2 and the right to make network namespaces")
    try:
        # The controller and the test live in a namespace too, so the machine's own network is never touched.
        ip("-n", prefix, "link", "add", "switch", "type", "bridge")
        ip("-n", prefix, "address", "add", "10.86.20.1/24", "dev", "switch")
        for link in ("lo", "switch"):
            ip("-n", prefix, "link", "set", link, "up")
        for n, host in enumerate(HOSTS, 2):
            ip("netns", "add", space := f"{prefix}-{host}")
            ip("-n", prefix, "link", "add", f"to-{host}", "type", "veth", "peer", "name", "eth0", "netns", space)
            ip("-n", prefix, "link", "set", f"to-{host}", "master", "switch", "up")
            ip("-n", space, "address", "add", f"10.86.20.{n}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                ip("-n", space, "link", "set", link, "up")
        ip("netns", "exec", prefix, sys.executable, "-m", __name__, prefix, str(tmp_path))
    finally:
        for space in (prefix, *(f"{prefix}-{host}" for host in HOSTS)):
            subprocess.run(["ip", "netns", "delete", space], capture_output=True)


def scenario(prefix, folder):
    with Daemons(folder) as daemons:
        pool = Pool(daemons, listen="10.86.20.1:8620")
        controller = pool.controller
        assert controller.get("/api/v1/workers").status_code == 401
        controller.token = (controller.folder / "admin.token").read_text().strip()
        rooms = {host: dict(HEAD if host == "head" else ALL) for host in HOSTS}
        for n, host in enumerate(HOSTS, 2):
            rooms[host] |= {
                "listen": f"10.86.20.{n}:8620",
                "launcher": ("ip", "netns", "exec", f"{prefix}-{host}", *FAULTY),
            }
        assert advertised_host(Settings(listen="0.0.0.0:1")) == "10.86.20.1"
        head, *_ = pool.join("--token-file", controller.folder / "join.token", **rooms)
        pool.deploy(expert_copies=2)
        assert '"encrypted":true' in (head.folder / "target.json").read_text()
        with Traffic.greedy(controller), Traffic.forward(controller):
            for victim in pool.holders():
                ip("link", "set", f"to-{victim}", "down")
                controller.wait_state("workers", victim, "unreachable", "not_ready")
                pool.wait_copies(2, without=victim)
                ip("link", "set", f"to-{victim}", "up")
                controller.wait_state("workers", victim, "ready")
                pool.wait_copies(2)
        assert "routing around worker" in head.log
        assert controller.cli("verify", MODEL).returncode == 0


if __name__ == "__main__":
    scenario(*sys.argv[1:])
