"""PyInstaller's bootloader unpacks the executable into a temporary folder, and stays as the parent of Python.

This makes the pair act as one process.
"""

import contextlib
import ctypes
import fcntl
import os
import shutil
import signal
import sys
import time
from pathlib import Path

UNPACKED = Path(vars(sys)["_MEIPASS"])
_CLAIM = "claimed-by-gpud"
_PR_SET_PDEATHSIG = 1
_ECHO_SECONDS = 0.1


def settle_in() -> None:
    first = not (UNPACKED / _CLAIM).exists()  # gpud's children use their parent's folder, and have no bootloader
    _move_library_path()
    _hold_folder()
    if first:
        _follow_parent()
        _sweep()


def _move_library_path() -> None:
    """The loader has read LD_LIBRARY_PATH. An outside engine must not inherit the bundled libraries through it."""
    path = os.environ.pop("LD_LIBRARY_PATH", "")
    if not path.startswith(str(UNPACKED)):  # a child of gpud, which needs them after all
        os.environ["LD_LIBRARY_PATH"] = f"{UNPACKED}:{path}".rstrip(":")
        os.execv(sys.executable, sys.argv)
    if own := path.removeprefix(str(UNPACKED)).removeprefix(":"):
        os.environ["LD_LIBRARY_PATH"] = own


def _hold_folder() -> None:
    """The lock lasts as long as the process. It keeps both `_sweep` and systemd-tmpfiles away."""
    fcntl.flock(os.open(UNPACKED, os.O_RDONLY), fcntl.LOCK_SH)
    (UNPACKED / _CLAIM).touch()


def _sweep() -> None:
    """Remove the folders of bootloaders that were killed."""
    for claim in UNPACKED.parent.glob(f"_MEI*/{_CLAIM}"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            folder = os.open(claim.parent, os.O_RDONLY | os.O_NOFOLLOW | os.O_DIRECTORY)
            stack.callback(os.close, folder)
            if os.fstat(folder).st_uid == os.geteuid():
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(claim.parent)


def _follow_parent() -> None:
    # The bootloader passes on every signal but SIGKILL, which would leave a daemon that holds the port and the GPU.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    last = -_ECHO_SECONDS

    def interrupt(*_: object) -> None:
        """Ctrl-C comes twice: from the terminal, and by way of the bootloader."""
        nonlocal last
        if time.monotonic() - last >= _ECHO_SECONDS:
            last = time.monotonic()
            raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)
