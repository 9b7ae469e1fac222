"""A network namespace for one outside engine, whose port no other user can then reach. Runs in the reaper."""

import contextlib
import ctypes
import fcntl
import os
import socket
import struct
import threading
from pathlib import Path

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def enter_own_network() -> None:
    """Leaves this process, which must have no other thread yet, and its children with nothing but a loopback."""
    try:
        _unshare(_CLONE_NEWNET)  # for root, whom a user namespace would cost the access to other users' files
    except PermissionError:
        user, group = os.geteuid(), os.getegid()
        _unshare(_CLONE_NEWUSER | _CLONE_NEWNET)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def forward(path: str, port: int) -> None:
    """From now on, join each connection to the Unix socket at `path` with one to `port` on the loopback."""
    listener = socket.create_server(path, family=socket.AF_UNIX, backlog=4096)

    def accept() -> None:
        while True:
            caller, _ = listener.accept()
            threading.Thread(target=_join, args=(caller, port), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


def _join(caller: socket.socket, port: int) -> None:
    with caller, contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as engine:
        engine.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        request = threading.Thread(target=_copy, args=(caller, engine), daemon=True)
        request.start()
        _copy(engine, caller)
        request.join()


def _copy(source: socket.socket, sink: socket.socket) -> None:
    """Passes the end on too, since that is how an engine learns that its client has left."""
    with contextlib.suppress(OSError):
        while data := source.recv(2**16):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def _unshare(flags: int) -> None:
    if ctypes.CDLL(None, use_errno=True).unshare(flags):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
