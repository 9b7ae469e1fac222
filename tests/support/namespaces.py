"""Hosts on one switch, as network namespaces, and a recording of what passes between them."""

import collections
import os
import shutil
import socket
import struct
import subprocess
import sys
import threading

import pytest

SWITCH = "10.86.20.1"
_ALL_PROTOCOLS, _IPV4, _TCP = 3, 0x800, 6
_SO_RCVBUFFORCE, _SOL_PACKET, _PACKET_STATISTICS = 33, 263, 6


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


def run_on_switch(module, hosts, *arguments):
    """Runs `module PREFIX ARGUMENTS` in the switch's namespace, so the machine's own network is never touched.

    The hosts' namespaces are PREFIX-HOST, their ports are to-HOST, and their addresses count up from 10.86.20.2.
    """
    prefix = f"gpud-test-{os.getpid()}"
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", prefix], capture_output=True).returncode:
        pytest.skip("this needs iproute2 and the right to make network namespaces")
    try:
        ip("-n", prefix, "link", "add", "switch", "type", "bridge")
        ip("-n", prefix, "address", "add", f"{SWITCH}/24", "dev", "switch")
        for link in ("lo", "switch"):
            ip("-n", prefix, "link", "set", link, "up")
        for n, host in enumerate(hosts, 2):
            ip("netns", "add", space := f"{prefix}-{host}")
            ip("-n", prefix, "link", "add", f"to-{host}", "type", "veth", "peer", "name", "eth0", "netns", space)
            ip("-n", prefix, "link", "set", f"to-{host}", "master", "switch", "up")
            ip("-n", space, "address", "add", f"10.86.20.{n}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                ip("-n", space, "link", "set", link, "up")
        ip("netns", "exec", prefix, sys.executable, "-m", module, prefix, *map(str, arguments))
    finally:
        for space in (prefix, *(f"{prefix}-{host}" for host in hosts)):
            subprocess.run(["ip", "netns", "delete", space], capture_output=True)


class Recording:
    """Of every frame on the hosts' ports. It must be made in the switch's namespace."""

    def __init__(self):
        self._frames, self._stopped = [], threading.Event()
        self._tap = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(_ALL_PROTOCOLS))
        self._tap.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 2**29)
        self._tap.settimeout(0.1)
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()

    def _listen(self):
        while True:
            try:
                frame, (port, protocol, *_) = self._tap.recvfrom(2**18)
            except TimeoutError:
                if self._stopped.is_set():
                    return
                continue
            if port.startswith("to-"):
                self._frames.append((protocol, frame))

    def finish(self):
        """Once the hosts are silent. Returns the bytes, with each TCP stream put together."""
        self._stopped.set()
        self._thread.join()
        with self._tap:
            _, dropped = struct.unpack("II", self._tap.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))
        assert not dropped
        streams, others = collections.defaultdict(dict), []
        for protocol, frame in self._frames:
            if protocol == _IPV4 and frame[9] == _TCP:
                segment = frame[4 * (frame[0] & 15) :]
                if payload := segment[4 * (segment[12] >> 4) :]:
                    streams[frame[12:20] + segment[:4]].setdefault((segment[4:8], len(payload)), payload)
            else:
                others.append(frame)
        return b"".join([*(piece for stream in streams.values() for piece in stream.values()), *others])
