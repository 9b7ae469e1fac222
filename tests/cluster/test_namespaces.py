"""Daemons on hosts of their own, with tokens and encryption on, and a link that is cut."""

import sys

import pytest

from gpud.config import Settings
from gpud.worker.hardware.address import advertised_host
from tests.support.cluster import ALL, FAULTY, HEAD, MODEL, Pool, Traffic
from tests.support.daemons import Daemons
from tests.support.namespaces import ip, run_on_switch

HOSTS = ("head", "a", "b", "c")


@pytest.mark.slow
def test_a_cut_link_fails_no_request(tmp_path):
    run_on_switch(__name__, HOSTS, tmp_path)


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
