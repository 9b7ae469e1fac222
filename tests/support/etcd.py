"""Real etcd members, as separate processes on loopback."""

import itertools
import os
import random
import socket
import subprocess
from pathlib import Path

from gpud.config import Settings
from gpud.control.etcd.client import Etcd, EtcdFailure, Get
from tests.support.daemons import ServerProcess, wait_for

_PORTS = itertools.cycle(random.Random().sample(range(12000, 30000), 4000))
"""Below those that the kernel gives out, so that none is taken while its member is down."""


def free_port():
    for port in _PORTS:
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port


class EtcdMember(ServerProcess):
    def __init__(self, folder, scheme):
        super().__init__(folder)
        self.flags = []
        self.url, self.peer_url = f"{scheme}://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"

    def launch(self):
        command = ["etcd", "--name", self.name, "--data-dir", str(self.folder), "--logger", "zap", *self.flags]
        command += ["--listen-client-urls", self.url, "--advertise-client-urls", self.url]
        command += ["--listen-peer-urls", self.peer_url, "--initial-advertise-peer-urls", self.peer_url]
        environment = {"PATH": os.environ["PATH"], "ETCD_UNSUPPORTED_ARCH": "arm64"}
        with self._log.open("a") as log:
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        return self

    def stop(self):
        self.process.terminate()
        self.process.wait(60)


class EtcdCluster:
    """Starts when it is entered. `flags` are etcd's, and `settings` what gpud needs to reach it."""

    def __init__(self, folder, *flags, size=1, name="etcd", **settings):
        scheme = "https" if settings else "http"
        self.members = [EtcdMember(Path(folder) / f"{name}{n}", scheme) for n in range(1, size + 1)]
        peers = ",".join(f"{member.name}={member.peer_url}" for member in self.members)
        for member in self.members:
            member.flags = ["--initial-cluster", peers, "--pre-vote", *map(str, flags)]
        self.urls = ",".join(member.url for member in self.members)
        self.settings = {"etcd": self.urls} | {name: str(value) for name, value in settings.items()}

    def client(self, **settings):
        return Etcd(Settings(**self.settings | settings))

    def contents(self):
        (found,) = self.client().transact({}, [Get("\0", "\0")], patience=60).found
        return {stored.key: stored.value for stored in found}

    def start(self):
        for member in self.members:
            member.launch()
        for member in self.members:
            self.wait_ready(member)
        return self

    def wait_ready(self, member):
        client = self.client(etcd=member.url)

        def answers():
            assert member.process.poll() is None, member.log
            try:
                return client.transact({}, [Get("ready")], patience=0.01)
            except EtcdFailure:
                return False

        wait_for(answers, explain=lambda: member.log)

    def kill(self):
        for member in self.members:
            member.kill()

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *_):
        self.kill()
